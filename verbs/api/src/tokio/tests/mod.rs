//! Two hosts that are joined in memory, on one runtime.

mod cancelling;
mod channels;
mod connections;

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Buffer, Channel, Connection, Host, Listener};
use crate::{Config, Device};

const SERVER: &str = "198.18.0.2:7471";

fn hosts_with(faults: Option<&str>) -> [Host; 2] {
    let config = Config { inject: faults.map(|faults| faults.parse().unwrap()), ..Config::default() };
    Device::memory_pair(&config, &config).unwrap().map(|device| Host::new(&device).unwrap())
}

pub(super) fn hosts() -> [Host; 2] {
    hosts_with(None)
}

fn listen(host: &Host) -> Listener {
    host.listen((host.0.domain.device().gid(0).unwrap().gid.ip(), 0)).unwrap()
}

pub(super) async fn connections([client, server]: &[Host; 2]) -> [Connection; 2] {
    let listener = listen(server);
    tokio::try_join!(client.connect(listener.local_address()), listener.accept()).unwrap().into()
}

pub(super) async fn channels(hosts: &[Host; 2]) -> [Channel; 2] {
    connections(hosts).await.map(|connection| Channel::new(connection).unwrap())
}

fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    let mut pattern = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut pattern);
    pattern
}

fn buffer_of(host: &Host, bytes: &[u8]) -> Buffer {
    let mut buffer = host.buffer(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

fn lent(host: &Host) -> usize {
    host.0.pool.lent.load(Ordering::Relaxed)
}

/// Makes a hang a failure.
pub(super) async fn bounded<T>(test: impl Future<Output = T>) -> T {
    tokio::time::timeout(xroce_lab::LIMIT, test).await.expect("the test hangs")
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Whether a future is still waiting after far more than a round trip.
async fn waits(future: impl Future) -> bool {
    tokio::time::timeout(Duration::from_millis(50), future).await.is_err()
}
