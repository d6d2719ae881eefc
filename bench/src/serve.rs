//! `xroce-bench serve`: one device, and a thread for each client or order, for as long as the process lives.
//!
//! Anyone who reaches the port may run a test against it, within its limits. A client names the address that the traffic
//! goes to, so without the secret that must be the one that the client itself comes from.

use std::ffi::c_int;
use std::io::Read;
use std::net::{IpAddr, TcpStream};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use xroce::{Device, RoceVersion, parse};

use crate::cli::{DeviceOptions, List, TuningOptions, roce_mtu};
use crate::conductor::Conductor;
use crate::end::{End, MAX_MEMORY_BYTES};
use crate::error::{Error, Result, ensure, remark};
use crate::exchange::{Channel, Client, Greeting, JsonLines, Lobby, Peer, tcp};
use crate::host::{self, Host};
use crate::launch;
use crate::meeting::Meeting;
use crate::orders::{self, Done, Go, Order, Reply, Request, Welcome};
use crate::output::{self, Record, Recorder};
use crate::plan::{Place, Plan};
use crate::secret::{self, Challenge, Purpose, Secret};
use crate::task;
use crate::tuning::Tuning;
use crate::workload::{Length, Role, Workload};

/// What an order keeps posted on each queue pair. It fills 100 Gb/s over 40 µs, and a slow link drains it soon.
const ORDER_WINDOW_BYTES: u64 = 512 << 10;
/// How long the other orders of a common start may take to get ready.
const START_PATIENCE: Duration = Duration::from_secs(28);

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Options {
    /// The network interface
    #[arg(short = 'd', long = "ib-dev", alias = "device", value_name = "IFACE")]
    #[arg(required_unless_present = "lone_interface")]
    interface: Option<String>,
    /// The same, without the flag
    #[arg(value_name = "IFACE", conflicts_with = "interface")]
    lone_interface: Option<String>,
    /// The TCP port on which clients come
    #[arg(short, long, default_value_t = tcp::USUAL_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// A secret. Whoever knows it may have this server send to other hosts, as `fabric` does
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Cores to run on, such as 2-5,8
    #[arg(long, value_name = "LIST", value_parser = parse::list)]
    cpus: Option<List>,
    /// The most memory for the workloads of all clients together [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    max_memory: Option<u64>,
    /// The most clients at once; each thread of one counts
    #[arg(long, value_name = "COUNT", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    max_clients: u16,
    /// The longest that one client may stay [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    max_time: Option<Duration>,
    #[command(flatten)]
    tuning: TuningOptions,
    #[command(flatten)]
    device: DeviceOptions,
}

pub struct Terms {
    plan: Plan,
    interface: String,
    port: u16,
    max_clients: usize,
    max_time: Option<Duration>,
}

impl Options {
    pub fn check(self) -> Result<Terms> {
        let interface = self.interface.or(self.lone_interface).expect("clap requires one");
        ensure!(
            self.device.zero_copy.is_none(),
            "clients would compete for the frames; leave out --zero-copy"
        );
        let plan = Plan {
            place: Place::Network { interface: interface.clone(), server: None, port: self.port },
            cpus: self.cpus.unwrap_or_default(),
            workload: None,
            tuning: self.tuning.check()?,
            max_memory_bytes: self.max_memory,
            device: self.device.config,
            style: Default::default(),
            limits: Default::default(),
            secret: self.token_file.as_deref().map(Secret::read).transpose()?,
            may_meet_over_rdma: false,
        };
        let Self { port, max_time, .. } = self;
        Ok(Terms { plan, interface, port, max_clients: self.max_clients.into(), max_time })
    }
}

struct Server<'a> {
    terms: &'a Terms,
    device: Device,
    host: Host,
    identity: Challenge,
    clients: AtomicUsize,
    memory_bytes: AtomicU64,
}

/// Returns only if it cannot serve.
pub fn run(terms: &Terms) -> Result<()> {
    give_back_buffers();
    let (device, _) = launch::open(&terms.plan, &terms.interface)?;
    let is_client = |greeting: &Greeting| Peer::is_version(greeting) || *greeting == orders::GREETING;
    let mut lobby = Lobby::new(tcp::listen(terms.port)?, is_client)?;
    let (host, identity) = (Host::this(Some(&terms.interface)), secret::challenge()?);
    let server = &Server { terms, device, host, identity, clients: 0.into(), memory_bytes: 0.into() };
    let interface = xroce_console::plain(&terms.interface);
    output::print(format_args!(
        "Serving on {interface}, and waiting for clients on TCP port {}",
        terms.port
    ))?;
    std::thread::scope(|scope| {
        while !server.device.is_removed() {
            match lobby.turn(None, Some(Instant::now() + Duration::from_secs(1))) {
                Ok(Some(client)) => {
                    let guest = Guest::new(server, client.address);
                    if guest.number > terms.max_clients {
                        guest.turn_away(client);
                    } else if let Err(error) =
                        std::thread::Builder::new().spawn_scoped(scope, || guest.serve(client))
                    {
                        remark(format_args!("cannot start a client's thread: {error}; lower --max-clients"));
                    }
                }
                Ok(None) => {}
                // Its clients have the descriptors, and will give them back.
                Err(error) => {
                    remark(error);
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
        }
        Err(Error::new(format!("{interface} was deleted; start the server again when it is back")))
    })
}

/// Left to itself, glibc takes ever larger blocks from each thread's heap, and keeps them there when they are freed.
#[allow(unsafe_code, reason = "no library has this setting")]
fn give_back_buffers() {
    const M_MMAP_THRESHOLD: c_int = -3;
    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
}

/// A client's or an order's share of the server, until it is dropped.
struct Guest<'a> {
    server: &'a Server<'a>,
    address: IpAddr,
    /// How many guests there were once it had come.
    number: usize,
    since: Instant,
    memory_bytes: AtomicU64,
    /// Only an order has one.
    fabric: Option<Mutex<Fabric>>,
}

/// Whoever gave an order.
struct Fabric {
    line: JsonLines,
    has_said_go: bool,
}

/// What came of a test. One that fails may have measured something first.
struct Outcome {
    record: Option<Record>,
    error: Option<Error>,
}

impl<'a> Guest<'a> {
    fn new(server: &'a Server, address: IpAddr) -> Self {
        let number = server.clients.fetch_add(1, Ordering::Relaxed) + 1;
        Self { server, address, number, since: Instant::now(), memory_bytes: 0.into(), fabric: None }
    }

    fn turn_away(&self, mut client: Client) {
        let most = self.server.terms.max_clients;
        let error =
            Error::new(format!("the server has its {most} clients; try later, or raise its --max-clients"));
        // Unread bytes would have the connection reset, and the reason lost with it.
        let _ = client.stream.read_exact(&mut Greeting::default());
        if client.greeting == orders::GREETING {
            let refusal = Reply::Refused(error.to_string());
            let _ =
                JsonLines::new(client.stream, orders::MAX_REQUEST_BYTES).and_then(|line| line.send(&refusal));
        } else if let Ok(mut channel) = Channel::new(client.stream) {
            channel.say_farewell(&error);
        }
        self.log(None, Some(&error));
    }

    fn serve(mut self, client: Client) {
        let outcome = match client.greeting {
            orders::GREETING => self.obey(client.stream),
            _ => tcp::keep_alive(&client.stream).and_then(|()| Meeting::over_tcp(client.stream)).map(
                |meeting| {
                    self.perform(&self.server.terms.plan, Role::Server, meeting, None);
                },
            ),
        };
        if let Err(error) = outcome {
            self.log(None, Some(&error));
        }
    }

    fn perform(&self, plan: &Plan, role: Role, meeting: Meeting, interval: Option<Duration>) -> Outcome {
        let (Server { device, host, .. }, recorder) = (self.server, &Recorder::silent(interval));
        let end =
            End { plan, role, device, host, thread: 0, shares_thread: false, conductor: self, recorder };
        let error = task::run(end.run(meeting)).err();
        let record = recorder.finish().unwrap_or_default();
        self.log(record.as_ref(), error.as_ref());
        Outcome { record, error }
    }

    fn log(&self, record: Option<&Record>, error: Option<&Error>) {
        let mut line = format!("{} {}", host::date(), self.address);
        line.extend(record.map(|it| format!(" {} with {}", it.setup.workload.test, it.setup.addresses[1])));
        if let Some((record, row)) = record.and_then(|record| Some((record, record.rows.last()?))) {
            line += &format!(", {} bytes: ", row.message_bytes);
            line.extend(row.gbps().map(|gbps| format!("{gbps:.2} Gb/s")));
            line.extend(row.findings.latency.map(|it| format!("{:.2} us", it.p50_us)));
            line += &format!(", {:.3}% lost", record.loss().percent);
        }
        line.extend(error.map(|error| format!(": {error}")));
        // A full disk is no reason to stop serving.
        let _ = output::print(line);
    }

    /// Hears a fabric, and carries out its order if it has one.
    fn obey(&mut self, mut stream: TcpStream) -> Result<()> {
        stream.read_exact(&mut Greeting::default())?;
        let reached = stream.local_addr()?.ip().to_canonical();
        let (mut line, challenge) =
            (JsonLines::new(stream, orders::MAX_REQUEST_BYTES)?, secret::challenge()?);
        line.send(&Reply::Challenge(challenge))?;
        let Request { proof, order } = line.receive(orders::PROMPTLY)?;
        let welcome = self.server.welcome(reached, &challenge, &proof);
        line.send(
            &welcome
                .as_ref()
                .map_or_else(|error| Reply::Refused(error.to_string()), |it| Reply::Welcome(it.clone())),
        )?;
        let Some(order) = welcome.map(|_| order)? else { return Ok(()) };
        self.fabric = Some(Mutex::new(Fabric { line, has_said_go: false }));
        let Outcome { record, error } =
            self.carry_out(&order).unwrap_or_else(|error| Outcome { record: None, error: Some(error) });
        let (rows, intervals) =
            record.map(|record| (record.rows, record.intervals.into())).unwrap_or_default();
        let error = error
            .filter(|error| !(error.is_interrupt() && self.is_called_off()))
            .map(|error| error.to_string());
        self.with_fabric(|it| it.line.send(&Reply::Done(Done { rows, intervals, error }))).unwrap_or(Ok(()))
    }

    fn carry_out(&self, order: &Order) -> Result<Outcome> {
        let Terms { plan, interface, .. } = self.server.terms;
        let workload = Workload { threads: 1, ..order.workload };
        workload.check()?;
        let mtu = order.mtu_bytes.map(roce_mtu).transpose()?.or(plan.tuning.mtu);
        let tuning = Tuning { mtu, window_bytes: Some(ORDER_WINDOW_BYTES), ..plan.tuning };
        let stream = tcp::Server::find(&order.server.to_string(), order.port, Some(interface))?
            .connect(Duration::ZERO)?;
        tcp::keep_alive(&stream)?;
        let plan = Plan { workload: Some(workload), tuning, ..plan.clone() };
        Ok(self.perform(&plan, Role::Client, Meeting::over_tcp(stream)?, order.interval))
    }

    fn with_fabric<R>(&self, body: impl FnOnce(&mut Fabric) -> R) -> Option<R> {
        Some(body(&mut *self.fabric.as_ref()?.lock().ok()?))
    }

    fn is_called_off(&self) -> bool {
        self.with_fabric(|it| it.line.is_readable()) == Some(true)
    }
}

impl Server<'_> {
    /// Other servers are sent to the address that the fabric `reached`, if that is the device's.
    fn welcome(&self, reached: IpAddr, challenge: &Challenge, proof: &secret::Proof) -> Result<Welcome> {
        let secret = self.terms.plan.secret.as_ref();
        let secret =
            secret.ok_or_else(|| Error::new("its server takes no orders; start that with --token-file"))?;
        ensure!(
            secret.accepts(Purpose::Order, challenge, proof),
            "its server has another secret; give every host the same --token-file"
        );
        self.device.check_port()?;
        let is_own =
            self.device.gids().iter().any(|it| it.version == RoceVersion::V2 && it.gid.ip() == reached);
        let index = self.terms.plan.tuning.gid_index;
        let address = if is_own && index.is_none() {
            reached
        } else {
            self.device.gid(index.unwrap_or(0).into())?.gid.ip()
        };
        Ok(Welcome { host: self.host.clone(), address, identity: self.identity })
    }
}

impl Conductor for Guest<'_> {
    fn admit(&self, workload: &Workload, memory_bytes: u64) -> Result<()> {
        let Terms { plan, max_time, .. } = self.server.terms;
        if let Some(most) = max_time {
            let rounds = workload.message_sizes(usize::MAX)?.len() as u32;
            let time = workload.length.duration().map(|round| round.saturating_mul(rounds));
            ensure!(
                workload.length != Length::Endless && time <= Some(*most),
                "the server allows a client {}; give a shorter -D, or raise its --max-time",
                humantime::format_duration(*most)
            );
        }
        let most = plan.max_memory_bytes.unwrap_or(MAX_MEMORY_BYTES);
        let add = |taken: u64| taken.checked_add(memory_bytes).filter(|&all| all <= most);
        ensure!(
            self.server.memory_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok(),
            "the workload needs {} MiB, and that much of the server's {} MiB is not free; try later, or raise its --max-memory",
            memory_bytes.div_ceil(1 << 20),
            most >> 20
        );
        self.memory_bytes.store(memory_bytes, Ordering::Relaxed);
        Ok(())
    }

    fn may_send_to(&self, peer: IpAddr, knows_secret: bool) -> Result<()> {
        let client = self.address;
        ensure!(
            peer == client || knows_secret || self.fabric.is_some(),
            "the client comes from {client}, and the server sends to {peer} only for one that knows its secret; \
             name the server by its RoCE address, or give both the same --token-file"
        );
        Ok(())
    }

    fn may_start(&self, _: usize, _: u8) -> Result<bool> {
        let start = |Fabric { line, has_said_go }: &mut Fabric| {
            if std::mem::replace(has_said_go, true) {
                return Ok(true);
            }
            line.send(&Reply::Ready)?;
            line.receive(START_PATIENCE)
                .map(|Go| true)
                .map_err(|_| Error::new("the fabric did not say to start"))
        };
        self.with_fabric(start).unwrap_or(Ok(true))
    }

    fn wants_stop(&self) -> bool {
        // A run of just the longest time needs a moment more, to connect and to finish.
        let is_late = |most| self.since.elapsed() > most + Duration::from_secs(2);
        self.server.terms.max_time.is_some_and(is_late) || self.is_called_off()
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.server.memory_bytes.fetch_sub(*self.memory_bytes.get_mut(), Ordering::Relaxed);
        self.server.clients.fetch_sub(1, Ordering::Relaxed);
    }
}
