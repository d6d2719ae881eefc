//! `echo IFACE` sends every message back. `echo IFACE HOST TEXT` is its client.

use xroce::tokio::{Channel, Host, Listener};
use xroce::{ErrorKind, Result};

const PORT: u16 = 7471;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [interface] => serve(Host::open(interface)?.listen(("::", PORT))?).await?,
        [interface, server, text] => {
            let channel = Channel::new(Host::open(interface)?.connect((&**server, PORT)).await?)?;
            channel.send(text.as_bytes()).await?;
            channel.receive().await?.inspect(|reply| println!("{}", String::from_utf8_lossy(reply)));
        }
        _ => {
            eprintln!("usage: echo IFACE [HOST TEXT], such as `echo lo` and `echo lo localhost hello`");
            std::process::exit(2);
        }
    }
    Ok(())
}

pub(crate) async fn serve(listener: Listener) -> Result<()> {
    loop {
        let channel = match listener.accept().await.and_then(Channel::new) {
            Err(error) if error.kind() == ErrorKind::Exhausted => continue, // That client is refused.
            outcome => outcome?,
        };
        tokio::spawn(async move {
            while let Some(message) = channel.receive().await? {
                channel.send(&message).await?;
            }
            Result::<()>::Ok(())
        });
    }
}
