//! Copies a file over a stream, with a progress bar. `copy IFACE FILE` receives one, and `copy IFACE FILE HOST` sends it.

use std::io::{Error, Result};

use indicatif::{ProgressBar, ProgressStyle};
use tokio::fs::{self, File};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use xroce::tokio::{Host, Stream};

const PORT: u16 = 7473;

#[tokio::main]
async fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [interface, path] => receive(Host::open(interface)?, path).await,
        [interface, path, server] => send(Host::open(interface)?, path, server).await,
        _ => Err(Error::other(
            "usage: copy IFACE FILE [HOST], such as `copy lo new` and `copy lo old localhost`",
        )),
    }
}

async fn send(host: Host, path: &str, server: &str) -> Result<()> {
    let file = File::open(path).await.map_err(about(path))?;
    let bytes = file.metadata().await?.len();
    let mut stream = Stream::new(host.connect((server, PORT)).await?)?;
    stream.write_u64(bytes).await?;
    copy(file, &mut stream, bytes).await?;
    // The receiver answers once the file is on its disk.
    stream.read_u8().await.map(drop).map_err(about("the receiver did not store the file"))
}

async fn receive(host: Host, path: &str) -> Result<()> {
    let listener = host.listen(("::", PORT))?;
    let mut file = File::create_new(path).await.map_err(about(path))?;
    let stored = async {
        let mut stream = Stream::new(listener.accept().await?)?;
        let bytes = stream.read_u64().await?;
        copy(&mut stream, &mut file, bytes).await?;
        file.sync_all().await.map(|()| stream)
    };
    match stored.await {
        Ok(mut stream) => stream.write_u8(0).await.and(stream.shutdown().await),
        Err(error) => fs::remove_file(path).await.and(Err(error)),
    }
}

async fn copy(source: impl AsyncRead + Unpin, target: impl AsyncWrite + Unpin, bytes: u64) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}");
    let bar = ProgressBar::new(bytes).with_style(style.map_err(Error::other)?);
    let mut source = BufReader::with_capacity(1 << 20, source.take(bytes));
    let copied = tokio::io::copy_buf(&mut source, &mut bar.wrap_async_write(target)).await?;
    bar.abandon();
    if copied == bytes { Ok(()) } else { Err(Error::other(format!("only {copied} of {bytes} bytes came"))) }
}

fn about(subject: &str) -> impl Fn(Error) -> Error {
    move |error| Error::new(error.kind(), format!("{subject}: {error}"))
}
