//! The round trip of the echo example with 8 bytes, beside the same service on the polling API and on tokio's TCP.
//!
//! Each end has one core. A figure is in microseconds: the median, over alternating rounds, of a round's median.
//! The links on veth need root, for namespaces of their own.

#[allow(dead_code)]
#[path = "../examples/echo.rs"]
mod echo;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_setaffinity};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use xroce::tokio::{Channel, Host};
use xroce::{
    Access, Backend, CompletionKind, Config, Data, Device, MemoryRegion, PrivateLink, QueuePair,
    QueuePairOptions, SendRequest, cm,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Many short ones, since the speed of a shared machine changes from one second to the next.
const ROUNDS: usize = 45;
const ROUND: Duration = Duration::from_millis(60);
const MESSAGE: [u8; 8] = *b"8 bytes.";
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Service {
    Polling,
    Tcp,
    /// As the example is.
    Example,
    /// With `set_spin` at zero, so that it sleeps as TCP does.
    Sleeping,
    /// On the runtime of several threads, with two workers.
    Threaded,
}

const SERVICES: [Service; 5] =
    [Service::Polling, Service::Tcp, Service::Example, Service::Sleeping, Service::Threaded];

struct Link {
    name: &'static str,
    /// None for `lo`.
    veth: Option<(PrivateLink, Backend)>,
}

fn main() -> Result {
    let mut links = vec![Link { name: "`lo`, between two devices", veth: None }];
    for (name, backend) in [("veth, AF_XDP", Backend::Xdp), ("veth, UDP sockets", Backend::Udp)] {
        match PrivateLink::new(4200, 1) {
            Ok(link) => links.push(Link { name, veth: Some((link, backend)) }),
            Err(error) => eprintln!("skipping {name}: {error}"),
        }
    }
    println!("| Link | Echo example | Polling API | Ratio | tokio's TCP | Never spinning | Two workers |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for link in links.into_iter().map(Arc::new) {
        let mut rounds = SERVICES.map(|_| Vec::new());
        for service in SERVICES.repeat(ROUNDS) {
            rounds[service as usize].push(link.measure(service)?);
        }
        let [polling, tcp, example, sleeping, threaded] = rounds.map(|it| median(it).as_secs_f64() * 1e6);
        let (name, ratio) = (link.name, example / polling);
        println!(
            "| {name} | {example:.1} | {polling:.1} | {ratio:.2} | {tcp:.1} | {sleeping:.1} | {threaded:.1} |"
        );
    }
    Ok(())
}

impl Link {
    fn measure(self: &Arc<Self>, service: Service) -> Result<Duration> {
        let ip = if self.veth.is_some() { PrivateLink::ADDRESSES[1] } else { Ipv4Addr::LOCALHOST };
        let ((tell, told), (running, stopped)) = (mpsc::channel(), tokio::sync::oneshot::channel::<()>());
        std::thread::scope(|scope| {
            let server = scope.spawn(move || {
                self.runtime(1, service)?.block_on(async {
                    tokio::select! {
                        outcome = self.serve(service, ip.into(), tell) => outcome,
                        _ = stopped => Ok(()),
                    }
                })
            });
            let client = scope.spawn(move || {
                let (_running, runtime) = (running, self.runtime(0, service)?);
                runtime.block_on(runtime.spawn(Arc::clone(self).ask(service, told.recv()?)))?
            });
            server.join().expect("the server does not panic")?;
            client.join().expect("the client does not panic")
        })
    }

    /// Moves this thread to one side's core and namespace, which the threads that it starts inherit.
    fn runtime(&self, side: usize, service: Service) -> Result<Runtime> {
        let mut core = CpuSet::new();
        core.set(side);
        sched_setaffinity(None, &core)?;
        self.veth.iter().try_for_each(|(link, _)| link.enter(side))?;
        let mut builder = match service {
            Service::Threaded => Builder::new_multi_thread(),
            _ => Builder::new_current_thread(),
        };
        Ok(builder.worker_threads(2).enable_all().build()?)
    }

    fn host(&self, service: Service) -> Result<Host> {
        let host = Host::new(&self.device()?)?;
        if let Service::Sleeping = service {
            host.set_spin(Duration::ZERO);
        }
        Ok(host)
    }

    fn device(&self) -> Result<Device> {
        let mut config = Config::default();
        config.backend = self.veth.as_ref().map_or(Backend::Auto, |(_, backend)| *backend);
        Ok(Device::open(if self.veth.is_some() { PrivateLink::INTERFACE } else { "lo" }, &config)?)
    }

    async fn serve(&self, service: Service, ip: IpAddr, tell: mpsc::Sender<SocketAddr>) -> Result {
        match service {
            Service::Polling => {
                let device = self.device()?;
                let (listener, mut end) = (cm::Listener::bind(&device, (ip, 0))?, PollingEnd::new(&device)?);
                tell.send(listener.local_address())?;
                let _connection = listener.accept(&end.queue_pair)?;
                while let Ok(message) = end.receive() {
                    end.send(&message)?;
                }
                Ok(())
            }
            Service::Example | Service::Sleeping | Service::Threaded => {
                let listener = self.host(service)?.listen((ip, 0))?;
                tell.send(listener.local_address())?;
                Ok(echo::serve(listener).await?)
            }
            Service::Tcp => {
                let listener = TcpListener::bind((ip, 0)).await?;
                tell.send(listener.local_addr()?)?;
                let (mut stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                let mut buffer = [0; 1024];
                loop {
                    match stream.read(&mut buffer).await? {
                        0 => return Ok(()),
                        bytes => stream.write_all(&buffer[..bytes]).await?,
                    }
                }
            }
        }
    }

    async fn ask(self: Arc<Self>, service: Service, server: SocketAddr) -> Result<Duration> {
        let mut laps = Laps { ends: Vec::with_capacity(1 << 20) };
        match service {
            Service::Polling => {
                let mut end = PollingEnd::new(&self.device()?)?;
                let _connection = cm::connect(&end.queue_pair, server)?;
                while laps.go_on() {
                    end.send(&MESSAGE)?;
                    assert_eq!(end.receive()?, MESSAGE);
                }
            }
            Service::Example | Service::Sleeping | Service::Threaded => {
                let channel = Channel::new(self.host(service)?.connect(server).await?)?;
                while laps.go_on() {
                    channel.send(&MESSAGE).await?;
                    assert_eq!(*channel.receive().await?.ok_or("the server hung up")?, MESSAGE);
                }
            }
            Service::Tcp => {
                let mut stream = TcpStream::connect(server).await?;
                stream.set_nodelay(true)?;
                let mut buffer = [0; 1024];
                while laps.go_on() {
                    stream.write_all(&MESSAGE).await?;
                    let bytes = stream.read(&mut buffer).await?;
                    assert_eq!(buffer[..bytes], MESSAGE);
                }
            }
        }
        Ok(median(laps.ends.windows(2).map(|lap| lap[1] - lap[0]).collect()))
    }
}

struct Laps {
    ends: Vec<Instant>,
}

impl Laps {
    fn go_on(&mut self) -> bool {
        let now = Instant::now();
        self.ends.push(now);
        now - self.ends[0] < ROUND
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    let middle = times.len() / 2;
    *times.select_nth_unstable(middle).1
}

/// The polling API at its fastest: inline sends that are seldom signalled, and a receive posted after the reply.
struct PollingEnd {
    queue_pair: QueuePair,
    inbox: MemoryRegion,
    sent: u32,
}

impl PollingEnd {
    fn new(device: &Device) -> Result<Self> {
        let (domain, completions) = (device.create_domain()?, device.create_completion_queue(64)?);
        let queue_pair = domain.create_queue_pair(&QueuePairOptions::reliable(&completions))?;
        let inbox = domain.register(vec![0; MESSAGE.len()], Access::LOCAL_WRITE)?;
        queue_pair.initialize()?;
        (0..16).try_for_each(|_| queue_pair.post_receive(0, &[inbox.slice(..)]))?;
        Ok(Self { queue_pair, inbox, sent: 0 })
    }

    fn send(&mut self, message: &[u8; 8]) -> Result {
        let request = SendRequest::send(Data::Inline(message));
        self.sent += 1;
        self.queue_pair.post_send(if self.sent.is_multiple_of(32) { request.signaled() } else { request })?;
        Ok(self.queue_pair.post_receive(0, &[self.inbox.slice(..)])?)
    }

    fn receive(&self) -> Result<[u8; 8]> {
        while self.queue_pair.options().receive_completions.wait(PATIENCE)?.kind != CompletionKind::Receive {}
        let mut message = [0; 8];
        self.inbox.read_at(0, &mut message);
        Ok(message)
    }
}
