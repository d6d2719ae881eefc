//! The round trip of the echo example with 8 bytes, beside the same service on the polling API and on tokio's TCP.
//!
//! Each end has a core and a runtime of one thread. A figure is the median, over alternating rounds, of a round's median.
//! The links on veth need root, for namespaces of their own.

#[allow(dead_code)]
#[path = "../examples/echo.rs"]
mod echo;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_setaffinity};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use xroce::tokio::{Channel, Host};
use xroce::{
    Access, Backend, CompletionKind, Config, Data, Device, MemoryRegion, PrivateLink, QueuePair,
    QueuePairOptions, SendRequest, cm,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(300);
const MESSAGE: [u8; 8] = *b"8 bytes.";
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Service {
    Polling,
    Tokio,
    Tcp,
}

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
    println!(
        "| Link | Echo example | Polling API | Ratio | tokio's TCP | Ratio |\n|---|--:|--:|--:|--:|--:|"
    );
    for link in links {
        let mut rounds = [const { Vec::new() }; 3];
        for service in [Service::Polling, Service::Tokio, Service::Tcp].repeat(ROUNDS) {
            rounds[service as usize].push(link.measure(service)?);
        }
        let [polling, tokio, tcp] = rounds.map(|rounds| median(rounds).as_secs_f64() * 1e6);
        let (to_polling, to_tcp) = (tokio / polling, tokio / tcp);
        println!(
            "| {} | {tokio:.2} µs | {polling:.2} µs | {to_polling:.2} | {tcp:.2} µs | {to_tcp:.2} |",
            link.name
        );
    }
    Ok(())
}

impl Link {
    fn measure(&self, service: Service) -> Result<Duration> {
        let ip = if self.veth.is_some() { PrivateLink::ADDRESSES[1] } else { Ipv4Addr::LOCALHOST };
        let ((tell, told), (_running, stopped)) = (mpsc::channel(), tokio::sync::oneshot::channel::<()>());
        std::thread::scope(|scope| {
            let server = scope.spawn(move || {
                self.run_on(1, async {
                    tokio::select! {
                        outcome = self.serve(service, ip.into(), tell) => outcome,
                        _ = stopped => Ok(()),
                    }
                })
            });
            let client = scope.spawn(move || {
                let _running = _running;
                self.run_on(0, self.ask(service, told.recv()?))
            });
            server.join().expect("the server does not panic")?;
            client.join().expect("the client does not panic")
        })
    }

    fn run_on<T>(&self, side: usize, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut core = CpuSet::new();
        core.set(side);
        sched_setaffinity(None, &core)?;
        self.veth.iter().try_for_each(|(link, _)| link.enter(side))?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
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
            Service::Tokio => {
                let listener = Host::new(&self.device()?)?.listen((ip, 0))?;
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

    async fn ask(&self, service: Service, server: SocketAddr) -> Result<Duration> {
        match service {
            Service::Polling => {
                let mut end = PollingEnd::new(&self.device()?)?;
                let _connection = cm::connect(&end.queue_pair, server)?;
                time(async || end.send(&MESSAGE).and_then(|()| end.receive())).await
            }
            Service::Tokio => {
                let channel = Channel::new(Host::new(&self.device()?)?.connect(server).await?)?;
                time(async || {
                    channel.send(&MESSAGE).await?;
                    Ok(channel.receive().await?.ok_or("the server hung up")?[..].try_into()?)
                })
                .await
            }
            Service::Tcp => {
                let mut stream = TcpStream::connect(server).await?;
                stream.set_nodelay(true)?;
                let mut buffer = [0; 1024];
                time(async || {
                    stream.write_all(&MESSAGE).await?;
                    let bytes = stream.read(&mut buffer).await?;
                    Ok(buffer[..bytes].try_into()?)
                })
                .await
            }
        }
    }
}

async fn time(mut exchange: impl AsyncFnMut() -> Result<[u8; 8]>) -> Result<Duration> {
    let (mut times, start) = (Vec::with_capacity(1 << 20), Instant::now());
    let mut last = start;
    while last - start < ROUND {
        assert_eq!(exchange().await?, MESSAGE);
        let now = Instant::now();
        times.push(now - std::mem::replace(&mut last, now));
    }
    Ok(median(times))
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
