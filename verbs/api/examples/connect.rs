//! Connects two queue pairs by address and port, and sends one message.

use std::time::Duration;

use xroce::{Access, Config, Data, Device, QueuePairOptions, SendRequest, cm};

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> xroce::Result<()> {
    // On a real network, each host calls `Device::open("eth0", &Config::default())`.
    let [here, there] = Device::memory_pair(&Config::default(), &Config::default())?;
    let listener = cm::Listener::bind(&there, "0.0.0.0:7471")?;
    let client = std::thread::spawn(move || greet(&here, "198.18.0.2:7471"));

    let (domain, completions) = (there.create_domain()?, there.create_completion_queue(16)?);
    let queue_pair = domain.create_queue_pair(&QueuePairOptions::reliable(&completions))?;
    let inbox = domain.register(vec![0; 5], Access::LOCAL_WRITE)?;
    queue_pair.initialize()?;
    queue_pair.post_receive(0, &[inbox.slice(..)])?;
    let connection = listener.accept(&queue_pair)?;
    completions.wait(PATIENCE)?;

    assert_eq!(inbox.deregister(), b"hello");
    assert!(connection.wait_for_disconnect(Some(PATIENCE)));
    client.join().expect("the client does not panic")
}

fn greet(device: &Device, server: &str) -> xroce::Result<()> {
    let completions = device.create_completion_queue(16)?;
    let queue_pair = device.create_domain()?.create_queue_pair(&QueuePairOptions::reliable(&completions))?;
    let connection = cm::connect(&queue_pair, server)?;
    queue_pair.post_send(SendRequest::send(Data::Inline(b"hello")).signaled())?;
    completions.wait(PATIENCE)?;
    connection.disconnect()
}
