//! What the report compares, and the targets. Rows that share a baseline stand together.

use serde::Serialize;

use super::network::{CLIENT, SERVER};
use super::probe::{ARRIVED_GBPS, CLEAN_RUN_FACTOR, LOST_PERCENT, ONE_CORE_WRITES, Probe, Route, TcpPath};
use crate::error::{Result, ensure};

use self::Target::{AtLeast, AtMost, Under};

/// How the arguments of a bulk run between two hosts end.
pub const BULK: &str = "-bw -s 64K";
/// What a healthy link loses or resends at most.
const CLEAN_PERCENT: Target = Under(0.01);

/// A bound on the ratio, or on the figure itself in a row without a baseline.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

pub enum Baseline {
    /// A run, and the name of one of its figures.
    Measured(Probe, &'static str),
    /// The rate that a link was set to.
    LinkGbps(f64),
}

pub struct Row {
    pub name: String,
    pub work: String,
    pub probe: Probe,
    /// The name of one of the run's figures, which ends in its unit.
    pub figure: &'static str,
    pub baseline: Option<Baseline>,
    pub target: Option<Target>,
}

pub fn row(name: impl Into<String>, work: impl Into<String>, probe: Probe, figure: &'static str) -> Row {
    Row { name: name.into(), work: work.into(), probe, figure, baseline: None, target: None }
}

impl Row {
    /// Compares with the same figure of another run.
    pub fn against(self, probe: Probe) -> Self {
        let figure = self.figure;
        self.against_figure(probe, figure)
    }

    fn against_figure(self, probe: Probe, figure: &'static str) -> Self {
        Self { baseline: Some(Baseline::Measured(probe, figure)), ..self }
    }

    pub fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    /// The baseline's run, if there is one, and then the row's own.
    pub fn probes(&self) -> Vec<&Probe> {
        match &self.baseline {
            Some(Baseline::Measured(baseline, _)) => vec![baseline, &self.probe],
            _ => vec![&self.probe],
        }
    }
}

/// The rows that `names` ask for, or all if there are none.
pub fn select(mut rows: Vec<Row>, names: &[String]) -> Result<Vec<Row>> {
    let selects = |name: &str, row: &Row| format!("{}-", row.name).starts_with(&format!("{name}-"));
    for name in names {
        ensure!(rows.iter().any(|row| selects(name, row)), "no row is named {name:?}; --list names them");
    }
    rows.retain(|row| names.is_empty() || names.iter().any(|name| selects(name, row)));
    Ok(rows)
}

pub fn local(seconds: f64) -> Vec<Row> {
    let mut rows = veth_bandwidth();
    rows.extend(beside_tcp());
    rows.extend(udp());
    rows.extend(small_messages());
    rows.extend(served());
    rows.extend(memory());
    rows.extend(same_host());
    rows.extend(bridged());
    rows.extend(plotted(Probe::Veth, "veth: "));
    let clean = format!("A clean link at full rate for {:.0} s: retransmitted", seconds * CLEAN_RUN_FACTOR);
    rows.extend([
        row("idle", "An idle device, inline mode: share of a core", Probe::Idle, "core_percent")
            .target(Under(1.0)),
        row("clean", clean, Probe::Clean, "retransmitted_percent").target(CLEAN_PERCENT),
    ]);
    rows
}

pub fn between_hosts() -> Vec<Row> {
    let (writes, sends) = (remote_bulk("write"), Probe::Remote(latency_test("send")));
    let mut rows = plotted(Probe::Remote, "");
    rows.extend([
        row("latency-send-p50", "8-byte send latency, p50", sends.clone(), "p50_us"),
        row("latency-send-p99", "8-byte send latency, p99", sends.clone(), "p99_us"),
        row("write", "64 KiB writes", writes.clone(), "gbps"),
        row("tcp", "64 KiB writes beside one TCP stream", writes, "gbps").against(Probe::RemoteTcp),
        row("raw-latency", "8-byte send latency, p50, beside datagrams", sends, "p50_us")
            .against(datagram_latency()),
    ]);
    rows.extend(["write", "read"].map(|verb| {
        row(
            format!("raw-{verb}"),
            format!("64 KiB {verb}s beside writes with no ACKs"),
            remote_bulk(verb),
            "gbps",
        )
        .against_figure(unacknowledged_writes(), ARRIVED_GBPS)
    }));
    rows.extend(["write", "send", "read"].map(|verb| {
        row(format!("loss-{verb}"), format!("64 KiB {verb}s: packets lost"), remote_bulk(verb), LOST_PERCENT)
            .target(CLEAN_PERCENT)
    }));
    rows
}

/// Which of its run's figures the row of this name shows.
pub fn figure_of(name: &str) -> Option<&'static str> {
    local(1.0).into_iter().chain(between_hosts()).find(|row| row.name == name).map(|row| row.figure)
}

pub fn remote_bulk(verb: &str) -> Probe {
    Probe::Remote(format!("{verb}{BULK}"))
}

/// The nearest to raw frames that needs no other program: no ACK, window or CNP holds the sender back.
pub fn unacknowledged_writes() -> Probe {
    Probe::RemoteBaseline {
        name: "xroce's UC writes, as they arrived",
        arguments: "write-bw -s 64K -c UC --dcqcn off".into(),
    }
}

pub fn datagram_latency() -> Probe {
    Probe::RemoteBaseline { name: "xroce's UD sends", arguments: latency_test("send") + " -c UD" }
}

pub fn sweep_test(verb: &str) -> String {
    format!("{verb}-bw -a -t 64")
}

pub fn latency_test(verb: &str) -> String {
    format!("{verb}-lat -s 8")
}

pub fn raw_stream(payload_bytes: u32) -> Probe {
    Probe::LinkCeiling(format!("stream {payload_bytes}"))
}

pub fn raw_latency() -> Probe {
    Probe::LinkCeiling("pingpong 8".into())
}

fn bulk(verb: &str, mtu: u32) -> Probe {
    Probe::Veth(format!("{verb}-bw -s 64K -m {mtu}"))
}

fn stock(program: &'static str, bytes: u32, options: &'static str, route: Route) -> Probe {
    Probe::Stock { program, bytes, options, route }
}

fn stock_writes(route: Route) -> Probe {
    stock("ib_write_bw", 65536, "", route)
}

/// Rows with no target, whose runs fill the plots.
fn plotted(link: fn(String) -> Probe, place: &str) -> Vec<Row> {
    let rows = ["write", "read"].into_iter().flat_map(|verb| {
        let (sweep, latency) = (link(sweep_test(verb)), link(latency_test(verb)));
        [
            row(
                format!("sizes-{verb}"),
                format!("{place}1 MiB {verb}s, from the sweep of sizes"),
                sweep,
                "gbps@1048576",
            ),
            row(format!("latency-{verb}"), format!("{place}8-byte {verb} latency, p50"), latency, "p50_us"),
        ]
    });
    rows.collect()
}

fn veth_bandwidth() -> Vec<Row> {
    let mut rows = Vec::new();
    for mtu in [1024, 2048, 4096] {
        rows.extend(["write", "send", "read"].map(|verb| {
            row(
                format!("veth-{verb}-{mtu}"),
                format!("veth: 64 KiB {verb}s, MTU {mtu}"),
                bulk(verb, mtu),
                "gbps",
            )
            .against(raw_stream(mtu))
            .target(AtLeast(0.9))
        }));
    }
    let stock = row("stock-write-bw", "veth: stock ib_write_bw", stock_writes(Route::Direct), "gbps");
    rows.push(stock.against(raw_stream(4096)).target(AtLeast(0.75)));
    rows
}

fn beside_tcp() -> [Row; 2] {
    [("tcp-offload", TcpPath::Offload), ("tcp-no-offload", TcpPath::NoOffload)].map(|(name, path)| {
        row(name, "veth: 64 KiB writes beside one TCP stream", bulk("write", 4096), "gbps")
            .against(Probe::Tcp(path))
    })
}

fn udp() -> Vec<Row> {
    let mut rows = Vec::new();
    for mtu in [1024, 4096] {
        rows.extend(["write", "send", "read"].map(|verb| {
            let probe = Probe::Veth(format!("{verb}-bw -s 64K -m {mtu} --backend udp"));
            let row =
                row(format!("udp-{verb}-{mtu}"), format!("UDP: 64 KiB {verb}s, MTU {mtu}"), probe, "gbps");
            Row { target: (mtu == 4096).then_some(AtLeast(1.0)), ..row.against(Probe::Tcp(TcpPath::Offload)) }
        }));
    }
    let beside_xdp = |name, work, test: &str, figure| {
        row(name, work, Probe::Veth(format!("{test} --backend udp")), figure)
            .against(Probe::Veth(test.into()))
    };
    rows.push(beside_xdp("udp-small-writes", "UDP: 8-byte writes, beside AF_XDP", "write-bw -s 8", "mpps"));
    rows.push(beside_xdp(
        "udp-latency",
        "UDP: 8-byte send latency, p50, beside AF_XDP",
        &latency_test("send"),
        "p50_us",
    ));
    rows
}

fn small_messages() -> [Row; 6] {
    let sends = || Probe::Veth(latency_test("send"));
    let direct = |program| stock(program, 8, "", Route::Direct);
    let batches = Probe::Memory("write-bw -s 8 -l 32".into());
    [
        row("veth-small-writes", "veth: 8-byte writes", Probe::Veth("write-bw -s 8".into()), "mpps")
            .against(raw_stream(8))
            .target(AtLeast(0.85)),
        row("memory-small-writes", "Memory link, a core for each end: 8-byte writes, -l 32", batches, "mpps")
            .against(raw_stream(8))
            .target(AtLeast(25.0)),
        row("veth-latency-p50", "veth: 8-byte send latency, p50", sends(), "p50_us")
            .against(raw_latency())
            .target(AtMost(1.25)),
        row("veth-latency-p99", "veth: 8-byte send latency, p99", sends(), "p99_us")
            .against(raw_latency())
            .target(AtMost(2.0)),
        row("stock-send-lat", "veth: stock ib_send_lat, p50", direct("ib_send_lat"), "p50_us")
            .against(raw_latency())
            .target(AtMost(1.6)),
        row(
            "stock-write-lat",
            "veth: stock ib_write_lat, p99 against the raw p50",
            direct("ib_write_lat"),
            "p99_us",
        )
        .against_figure(raw_latency(), "p50_us")
        .target(AtMost(25.0)),
    ]
}

/// The served program shares its core with the server's spinning worker.
fn served() -> [Row; 4] {
    let sends = |route| stock("ib_send_bw", 65536, "-e", route);
    let latency = |route| stock("ib_send_lat", 8, "-e", route);
    [
        row(
            "serve-write-bw",
            "xroce serve at the target: ib_write_bw",
            stock_writes(Route::Served(SERVER)),
            "gbps",
        )
        .against(stock_writes(Route::Direct))
        .target(AtLeast(0.8)),
        row(
            "serve-write-sender",
            "xroce serve at the sender: ib_write_bw",
            stock_writes(Route::Served(CLIENT)),
            "gbps",
        )
        .against(stock_writes(Route::Direct))
        .target(AtLeast(0.8)),
        row(
            "serve-send-bw",
            "xroce serve at the sender: ib_send_bw -e",
            sends(Route::Served(CLIENT)),
            "gbps",
        )
        .against(sends(Route::Direct)),
        row(
            "serve-send-lat",
            "xroce serve at one end: ib_send_lat -e, p50",
            latency(Route::Served(CLIENT)),
            "p50_us",
        )
        .against(latency(Route::Direct)),
    ]
}

fn memory() -> [Row; 5] {
    let link = |arguments: &str| Probe::Memory(arguments.into());
    let one_core = |mtu: u32, arguments, share| {
        let work = format!("Memory link, both ends on one core: 64 KiB writes, MTU {mtu}");
        row(format!("memory-write-{mtu}"), work, link(arguments), "gbps")
            .against(Probe::MemoryCeiling(format!("1 {mtu}")))
            .target(AtLeast(share))
    };
    [
        one_core(1024, "write-bw -s 64K -m 1024 --cpus 0", 0.7),
        one_core(2048, "write-bw -s 64K -m 2048 --cpus 0", 0.8),
        one_core(4096, ONE_CORE_WRITES, 0.9),
        row(
            "memory-two-workers",
            "Two workers, each driving its own pair of ends",
            Probe::TwoMemoryPairs,
            "gbps",
        )
        .against(link(ONE_CORE_WRITES))
        .target(AtLeast(1.8)),
        row(
            "memory-many-qps",
            "Memory link: 10,000 busy QPs, 4 KiB writes",
            link("write-bw -s 4K -q 10k -t 16"),
            "gbps",
        )
        .against(link("write-bw -s 4K"))
        .target(AtLeast(0.6)),
    ]
}

fn same_host() -> [Row; 7] {
    let on_lo = |name: &str, work: &str, (program, bytes), may_pull, figure| {
        let probe = stock(program, bytes, "", Route::SameHost { may_pull });
        row(format!("same-host-{name}"), format!("One host: {program}, {work}"), probe, figure)
    };
    let bulk = |name| on_lo(name, "64 KiB", ("ib_write_bw", 65536), true, "gbps");
    let ucx = |test, bytes| Probe::Ucx { test, bytes };
    [
        bulk("ceiling").against(Probe::MemoryCeiling("2 4096".into())).target(AtLeast(0.7)),
        bulk("tcp").against(Probe::Tcp(TcpPath::Loopback)).target(AtLeast(1.0)),
        bulk("ucx").against(ucx("tag_bw", 65536)).target(AtLeast(1.0)),
        on_lo("ring", "64 KiB, pulling forbidden", ("ib_write_bw", 65536), false, "gbps")
            .against(ucx("tag_bw", 65536))
            .target(AtLeast(0.7)),
        on_lo("long", "1 MiB", ("ib_write_bw", 1 << 20), true, "gbps").against(ucx("tag_bw", 1 << 20)),
        on_lo("rate", "8 bytes", ("ib_write_bw", 8), true, "mpps")
            .against(ucx("tag_bw", 8))
            .target(AtLeast(1.0)),
        on_lo("latency", "8 bytes, p50", ("ib_send_lat", 8), true, "p50_us")
            .against(ucx("tag_lat", 8))
            .target(AtMost(1.3)),
    ]
}

fn bridged() -> Vec<Row> {
    let losses = [("0.1", 1000, 0.9), ("1", 10_000, 0.6)].map(|(percent, per_million, share)| {
        let work = format!("Through a bridge: 64 KiB writes, {percent}% random loss");
        row(format!("loss-{percent}"), work, Probe::Loss { per_million }, "gbps")
            .against(Probe::Loss { per_million: 0 })
            .target(AtLeast(share))
    });
    let mut rows = Vec::from(losses);
    for (verb, work, test) in [
        ("write", "64 KiB writes", "write-bw"),
        ("send", "64 KiB sends", "send-bw"),
        ("read", "64 KiB reads", "read-bw"),
        ("atomic", "atomics", "atomic-bw"),
    ] {
        rows.extend([("0.1", 1000), ("1", 10_000), ("5", 50_000)].map(|(percent, per_million)| {
            let work = format!("Through a bridge: {work}, {percent}% random loss: resent for each one lost");
            let probe = Probe::Resends { test, per_million };
            row(format!("resends-{verb}-{percent}"), work, probe, "resent_per_lost").target(AtMost(2.0))
        }));
    }
    for (verb, test) in [("write", "write-bw"), ("read", "read-bw")] {
        let queue = |name: String, work: String, kib: u64, queue_pairs| {
            let probe = Probe::Queue { test, message_bytes: kib << 10, queue_pairs };
            let row = row(name, format!("Through a 1 Gb/s queue of 256 KiB: {work}"), probe, "gbps");
            Row { baseline: Some(Baseline::LinkGbps(1.0)), ..row }.target(AtLeast(0.85))
        };
        rows.extend(
            [(64, "64 KiB"), (256, "256 KiB"), (1024, "1 MiB"), (8192, "8 MiB")]
                .map(|(kib, size)| queue(format!("queue-{verb}-{kib}k"), format!("{size} {verb}s"), kib, 1)),
        );
        rows.extend([16, 256].map(|count| {
            queue(format!("queue-shared-{verb}-{count}"), format!("64 KiB {verb}s on {count} QPs"), 64, count)
        }));
    }
    let rate = |name, work, figure| {
        row(name, work, Probe::Marking, figure).against_figure(Probe::Marking, "before_gbps")
    };
    rows.extend([
        row("ecn-cnps", "CE marking: CNPs on the wire", Probe::Marking, "cnps").target(AtLeast(1.0)),
        rate("ecn-falls", "CE marking: the rate during it, against before", "marked_gbps")
            .target(AtMost(0.5)),
        rate("ecn-recovers", "CE marking: the rate after it, against before", "after_gbps")
            .target(AtLeast(0.8)),
    ]);
    rows
}
