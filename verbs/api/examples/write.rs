//! Writes five bytes from one device into the memory of another.

use std::time::Duration;

use xroce::{Access, Config, ConnectOptions, Device, QueuePairOptions, SendRequest};

fn main() -> xroce::Result<()> {
    // On a real network, each host calls `Device::open("eth0", &Config::default())`.
    let [here, there] = Device::memory_pair(&Config::default(), &Config::default())?;
    let (our_domain, their_domain) = (here.create_domain()?, there.create_domain()?);
    let (our_queue, their_queue) = (here.create_completion_queue(16)?, there.create_completion_queue(16)?);
    let ours = our_domain.create_queue_pair(&QueuePairOptions::reliable(&our_queue))?;
    let theirs = their_domain.create_queue_pair(&QueuePairOptions::reliable(&their_queue))?;
    ours.connect(theirs.endpoint()?, &ConnectOptions::default())?;
    theirs.connect(ours.endpoint()?, &ConnectOptions::default())?;

    let source = our_domain.register(b"hello".to_vec(), Access::empty())?;
    let target = their_domain.register(vec![0; 5], Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    ours.post_send(SendRequest::write(source.slice(..), target.remote(0)).signaled())?;
    our_queue.wait(Duration::from_secs(5))?;

    assert_eq!(target.deregister(), b"hello");
    Ok(())
}
