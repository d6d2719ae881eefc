//! One run of each kind: the programs that it starts, and the figures read from what they print.

use std::time::Instant;

use serde_json::Value;

use super::child::{Child, CommandLine, pause};
use super::network::{self, ADDRESSES, Bridge, CLIENT, Hosts, INTERFACE, SERVER};
use super::peer::Peer;
use super::printed::{self, parse_bench, parse_ceiling, parse_iperf};
use super::probe::{CLEAN_RUN_FACTOR, Miss, ONE_CORE_WRITES, Outcome, Probe, Sample, TcpPath, sample};
use super::rows::BULK;
use super::stock;
use super::tools::Tools;
use crate::error::{Result, ensure};
use crate::exchange::tcp::USUAL_PORT;

pub struct Runner {
    pub tools: Tools,
    /// The length of a run.
    pub seconds: f64,
    pub peer: Option<Peer>,
}

impl Runner {
    pub fn run(&mut self, probe: &Probe) -> Outcome {
        let obstacle = self.tools.obstacle(probe);
        if let (Some(reason), None) = (&obstacle, &self.peer) {
            return Err(Miss::Skipped(reason.clone()));
        }
        let seconds = self.seconds;
        Ok(match probe {
            Probe::Remote(_) | Probe::RemoteBaseline { .. } | Probe::RemoteTcp => {
                return self.with_peer(probe, obstacle);
            }
            Probe::Veth(arguments) => self.finish(self.local("veth", arguments, seconds)?)?,
            Probe::Memory(arguments) => self.finish(self.local("memory", arguments, seconds)?)?,
            Probe::LinkCeiling(arguments) => {
                // Its two ends start unsynchronised, and in a shorter run they can miss each other.
                let seconds = seconds.max(1.0);
                let line = self.tools.ceiling("link-ceiling").words(format!("{arguments} {seconds}"));
                parse_ceiling(&line.spawn()?.finish(seconds)?)?
            }
            Probe::MemoryCeiling(arguments) => {
                const FIRST_BUILD_SECONDS: f64 = 120.0;
                let line = self.tools.ceiling("memory-ceiling").words(arguments);
                parse_ceiling(&line.spawn()?.finish(FIRST_BUILD_SECONDS)?)?
            }
            Probe::Tcp(path) => self.tcp(*path)?,
            Probe::TwoMemoryPairs => self.two_memory_pairs()?,
            Probe::Loss { per_million } => {
                let bridge = Bridge::new()?;
                bridge.lose(*per_million)?;
                self.across(&bridge.hosts, &format!("write-bw -D {seconds:.3} {}", timeline(seconds)))?
            }
            Probe::Resends { test, per_million } => self.resends(test, *per_million)?,
            Probe::Queue { test, message_bytes, queue_pairs } => {
                let bridge = Bridge::new()?;
                bridge.throttle()?;
                // A timed run would go on until a send queue of large messages had drained.
                let messages = (seconds * 1e9 / 8.0 / (message_bytes * queue_pairs) as f64).ceil();
                self.across(
                    &bridge.hosts,
                    &format!("{test} -s {message_bytes} -q {queue_pairs} -n {messages}"),
                )?
            }
            Probe::Clean => {
                let seconds = seconds * CLEAN_RUN_FACTOR;
                let arguments = format!("write-bw {}", timeline(seconds));
                parse_bench(&self.local("veth", &arguments, seconds)?.finish(seconds)?)?
            }
            Probe::Marking => self.marking()?,
            Probe::Idle => self.idle()?,
            &Probe::Stock { program, bytes, options, route } => {
                stock::perftest(&self.tools, (program, bytes, options), route, seconds)?
            }
            Probe::Ucx { test, bytes } => stock::ucx(test, *bytes, seconds)?,
        })
    }

    fn bench(&self, start: CommandLine, arguments: &str) -> CommandLine {
        start.word(&self.tools.bench).words(arguments).word("--json")
    }

    fn finish(&self, bench: Child) -> Result<Sample> {
        parse_bench(&bench.finish(3.0 * self.seconds)?)
    }

    fn local(&self, link: &str, arguments: &str, seconds: f64) -> Result<Child> {
        let arguments = format!("{} --local --link {link}", timed(arguments, seconds));
        self.bench(CommandLine::default(), &arguments).spawn()
    }

    fn two_memory_pairs(&self) -> Result<Sample> {
        let start = |core| self.local("memory", &format!("{ONE_CORE_WRITES} --cpus {core}"), self.seconds);
        let mut gbps = 0.0;
        for pair in [start(0)?, start(1)?] {
            gbps += self.finish(pair)?.get("gbps").unwrap_or(&f64::NAN);
        }
        Ok(sample([("gbps", gbps)]))
    }

    fn start_end(&self, hosts: &Hosts, end: usize, arguments: &str) -> Result<Child> {
        let line = self.bench(hosts[end].line(), &format!("{arguments} -d {INTERFACE} --cpus {end}"));
        if end == CLIENT {
            return line.word(ADDRESSES[SERVER]).spawn();
        }
        let mut server = line.spawn()?;
        server.wait_for_listener(USUAL_PORT)?;
        Ok(server)
    }

    fn across(&self, hosts: &Hosts, arguments: &str) -> Result<Sample> {
        let _server = self.start_end(hosts, SERVER, arguments)?;
        self.finish(self.start_end(hosts, CLIENT, arguments)?)
    }

    fn resends(&self, test: &str, per_million: u32) -> Result<Sample> {
        let (bridge, arguments) = (Bridge::new()?, timed(test, self.seconds));
        bridge.lose(per_million)?;
        let server = self.start_end(&bridge.hosts, SERVER, &arguments)?;
        let document =
            |end: Child| Result::Ok(serde_json::from_str::<Value>(&end.finish(3.0 * self.seconds)?)?);
        let ends = [document(self.start_end(&bridge.hosts, CLIENT, &arguments)?)?, document(server)?];
        let resent = |end: &Value| end["counters"]["retransmitted_packets"].as_f64().unwrap_or(f64::NAN);
        let (resent, lost) = (ends.iter().map(resent).sum::<f64>(), bridge.stop_filtering()?);
        ensure!(lost > 0.0, "the run was too short to lose a frame; raise --seconds");
        let mut figures = printed::loss(&ends[CLIENT]);
        figures.extend(sample([("lost_frames", lost), ("resent_per_lost", resent / lost)]));
        Ok(figures)
    }

    /// One connection, whose rate is read at the bridge before, during and after the marking.
    fn marking(&self) -> Result<Sample> {
        let bridge = Bridge::new()?;
        let _server = self.start_end(&bridge.hosts, SERVER, "write-bw")?;
        let mut client = self.start_end(&bridge.hosts, CLIENT, "write-bw -D 10min")?;
        client.wait_until("send", |_| Ok(bridge.client_bytes()? > 1e6))?;
        let mut settled_gbps = || -> Result<f64> {
            pause(self.seconds / 2.0)?;
            let (bytes, start) = (bridge.client_bytes()?, Instant::now());
            pause(self.seconds / 2.0)?;
            client.wait_until("keep running", |_| Ok(true))?;
            Ok((bridge.client_bytes()? - bytes) * 8e-9 / start.elapsed().as_secs_f64())
        };
        let before = settled_gbps()?;
        bridge.start_marking()?;
        let marked = settled_gbps()?;
        let cnps = bridge.stop_filtering()?;
        let after = settled_gbps()?;
        Ok(sample([("before_gbps", before), ("marked_gbps", marked), ("after_gbps", after), ("cnps", cnps)]))
    }

    /// A server that has opened its device and waits for a client.
    fn idle(&self) -> Result<Sample> {
        let hosts = network::back_to_back()?;
        let server = self.start_end(&hosts, SERVER, "write-bw")?;
        let (before, start) = (server.processor_time()?, Instant::now());
        pause(self.seconds)?;
        let used = server.processor_time()?.saturating_sub(before);
        Ok(sample([("core_percent", 100.0 * used.div_duration_f64(start.elapsed()))]))
    }

    fn tcp(&self, path: TcpPath) -> Result<Sample> {
        let hosts = network::back_to_back()?;
        if path == TcpPath::NoOffload {
            for host in &hosts {
                host.line().words(format!("ethtool -K {INTERFACE} tso off gso off gro off")).run()?;
            }
        }
        let (far, address) =
            if path == TcpPath::Loopback { (CLIENT, "127.0.0.1") } else { (SERVER, ADDRESSES[SERVER]) };
        let [client, server] =
            iperf([hosts[CLIENT].line().on_core(0), hosts[far].line().on_core(1)], USUAL_PORT, self.seconds);
        let mut server = server.spawn()?;
        server.wait_for_listener(USUAL_PORT)?;
        parse_iperf(&client.word(address).spawn()?.finish(self.seconds)?)
    }

    fn with_peer(&mut self, probe: &Probe, obstacle: Option<String>) -> Outcome {
        let (seconds, bench) = (self.seconds, CommandLine::default().word(&self.tools.bench));
        let peer = self.peer.as_mut().expect("these runs are only in the table for two hosts");
        let (Probe::Remote(arguments) | Probe::RemoteBaseline { arguments, .. }) = probe else {
            return peer.converse(
                iperf(Default::default(), peer.port, seconds),
                obstacle,
                seconds,
                parse_iperf,
            );
        };
        let timeline = if arguments.ends_with(BULK) { timeline(seconds) } else { String::new() };
        let arguments = format!("{} {timeline} --json -p {} -d", timed(arguments, seconds), peer.port);
        let line = bench.words(arguments).word(&peer.interface);
        peer.converse([line.clone(), line], obstacle, 3.0 * seconds, parse_bench)
    }
}

/// A sweep has 23 sizes, so each gets a tenth of the time.
fn timed(arguments: &str, seconds: f64) -> String {
    let sweeps = arguments.split(' ').any(|word| word == "-a");
    format!("{arguments} -D {:.3}", if sweeps { seconds / 10.0 } else { seconds })
}

/// The option that gives a run its points on the timeline. No interval may be shorter than 50 ms.
fn timeline(seconds: f64) -> String {
    format!("--interval {:.3}", (seconds / 20.0).max(0.05))
}

/// The client's line, which lacks only the server's name, and the server's.
fn iperf([client, server]: [CommandLine; 2], port: u16, seconds: f64) -> [CommandLine; 2] {
    [
        client.words(format!("iperf3 --json -p {port} -t {} -c", seconds.ceil())),
        server.words(format!("iperf3 --server --one-off -p {port}")),
    ]
}
