//! Devices that share an interface. Each is to the others what a process is, and may have its own user.

mod claims;
mod isolation;
mod mock;
mod one_host;
mod switching;

use rustix::thread::{Gid as GroupId, Uid};
use xroce::*;
use xroce_lab::{Host, INTERFACE, LIMIT};

use crate::support::{contents, pattern, pinned, succeed};

const ROOT: u32 = 0;
const GROUP: u32 = 61000;
const QUEUE_KEY: u32 = 7;

/// Runs `body` on a thread of `user` in [`GROUP`], which has no capabilities unless it is root.
fn as_user<T: Send>(host: &Host, user: u32, body: impl FnOnce() -> T + Send) -> T {
    as_user_in(host, user, GROUP, body)
}

fn as_outsider<T: Send>(host: &Host, body: impl FnOnce() -> T + Send) -> T {
    as_user_in(host, 61099, 61099, body)
}

fn as_user_in<T: Send>(host: &Host, user: u32, group: u32, body: impl FnOnce() -> T + Send) -> T {
    host.run(|| {
        let (user, group) = (Uid::from_raw(user), GroupId::from_raw(group));
        rustix::thread::set_thread_res_gid(group, group, group).unwrap();
        rustix::thread::set_thread_res_uid(user, user, user).unwrap();
        body()
    })
}

fn open(host: &Host, user: u32) -> Result<Device> {
    as_user(host, user, || Device::open(INTERFACE, &Config::default()))
}

fn serve(host: &Host) -> Server {
    host.run(|| Server::start(INTERFACE, &GROUP.to_string(), &pinned(1))).unwrap()
}

/// A queue pair, with its queue and some memory.
struct End {
    queue_pair: QueuePair,
    queue: CompletionQueue,
    region: MemoryRegion,
}

impl End {
    fn new(device: &Device, service: Service) -> Self {
        let (domain, queue) = (device.create_domain().unwrap(), device.create_completion_queue(64).unwrap());
        let queue_pair = domain.create_queue_pair(&QueuePairOptions::new(service, &queue)).unwrap();
        Self { queue_pair, queue, region: domain.register(vec![0; 1 << 20], Access::FULL).unwrap() }
    }

    fn reliable(device: &Device) -> Self {
        Self::new(device, Service::ReliableConnected)
    }

    fn connected(one: &Device, other: &Device) -> [Self; 2] {
        let ends = [one, other].map(Self::reliable);
        ends[0].connect(&ends[1]).and_then(|()| ends[1].connect(&ends[0])).unwrap();
        ends
    }

    /// A datagram queue pair with a receive posted.
    fn datagram(device: &Device) -> Self {
        let end = Self::new(device, Service::UnreliableDatagram);
        end.queue_pair.activate(QUEUE_KEY).unwrap();
        end.expect();
        end
    }

    fn connect(&self, peer: &Self) -> Result<()> {
        // A loaded machine may leave a worker waiting for a long time.
        let mut options = ConnectOptions::default();
        options.timeout = 21;
        self.queue_pair.connect(peer.queue_pair.endpoint()?, &options)
    }

    #[track_caller]
    fn write_to(&self, peer: &Self, seed: u64) {
        let bytes = pattern(seed, self.region.len());
        self.region.write_at(0, &bytes);
        self.queue_pair
            .post_send(SendRequest::write(self.region.slice(..), peer.region.remote(0)).signaled())
            .unwrap();
        succeed(&self.queue);
        assert!(contents(&peer.region) == bytes);
    }

    fn expect(&self) {
        self.queue_pair.post_receive(0, &[self.region.slice(..8192)]).unwrap();
    }

    fn send_datagram(&self, host: impl Into<Gid>, to: Qpn, bytes: usize) {
        let address = self.queue_pair.domain().create_address_handle(&Address::new(host)).unwrap();
        let request = SendRequest::send(self.region.slice(8192..8192 + bytes)).to(&address, to, QUEUE_KEY);
        self.queue_pair.post_send(request.signaled().id(1)).unwrap();
    }

    /// The size of the next datagram, after which another is expected.
    #[track_caller]
    fn next_datagram(&self) -> usize {
        let arrival = std::iter::repeat_with(|| succeed(&self.queue)).find(|it| it.id == 0).unwrap();
        self.expect();
        arrival.bytes as usize - GRH_BYTES
    }
}

/// Connects to a port on `host` that `server` listens on, and writes over the connection.
#[track_caller]
fn meet(client: &Device, server: &Device, host: &Host) {
    let listener = cm::Listener::bind(server, "0.0.0.0:0").unwrap();
    let (ours, theirs, port) =
        (End::reliable(client), End::reliable(server), listener.local_address().port());
    std::thread::scope(|scope| {
        let connecting = scope.spawn(|| cm::connect(&ours.queue_pair, (host.ipv4, port)).unwrap());
        let accepted = listener
            .next_request(Some(LIMIT))
            .unwrap()
            .accept(&theirs.queue_pair, &ConnectOptions::default(), &[])
            .unwrap();
        let connection = connecting.join().unwrap();
        ours.write_to(&theirs, 1);
        connection.disconnect().unwrap();
        assert!(accepted.wait_for_disconnect(Some(LIMIT)));
    });
}

/// Has each device send to a group that all are in, and checks that each gets every datagram once.
#[track_caller]
fn multicast_among(devices: &[&Device]) {
    let group = Gid::from(std::net::IpAddr::from([239, 1, 2, 3]));
    let ends: Vec<_> = devices.iter().map(|device| End::datagram(device)).collect();
    for end in &ends {
        end.queue_pair.attach(group).unwrap();
        // Room for a second copy, should one come.
        end.expect();
    }
    for (index, sender) in ends.iter().cycle().take(ends.len() + 1).enumerate() {
        sender.send_datagram(group, Qpn::MULTICAST, 100 + index);
        ends.iter().for_each(|end| assert_eq!(end.next_datagram(), 100 + index));
    }
}
