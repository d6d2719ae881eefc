//! The flags that each end chooses for itself.

use clap::{Args, ValueEnum};
use xroce::{Limits, Mtu, parse};

use crate::error::{Error, Result, ensure};
use crate::few::Few;
use crate::tuning::{RateLimit, Tuning};
use crate::workload::{Metric, Test, Verb};

#[derive(Args)]
#[command(next_help_heading = "Queues")]
pub struct TuningOptions {
    /// Requests in flight on each queue pair
    #[arg(short = 't', long, value_name = "COUNT", value_parser = parse::count, default_value = "128")]
    tx_depth: u64,
    /// Receives posted on each queue pair
    #[arg(short = 'r', long, value_name = "COUNT", value_parser = parse::count, default_value = "512")]
    rx_depth: u64,
    /// Requests for each completion [default: as -l if given, else 100, or 1 above 8 KiB]
    #[arg(short = 'Q', long, value_name = "COUNT", value_parser = parse::count)]
    cq_mod: Option<u64>,
    /// Requests for each doorbell
    #[arg(short = 'l', long = "post_list", alias = "post-list", value_name = "COUNT", value_parser = parse::count, default_value = "1")]
    post_list: u64,
    /// Post messages up to this size as inline data
    #[arg(short = 'I', long = "inline_size", alias = "inline-size", value_name = "SIZE", value_parser = parse::size, default_value = "0")]
    inline_size: u64,
    /// READs and atomics in flight on each queue pair [default: the device's limit]
    #[arg(short = 'o', long, value_name = "COUNT", value_parser = parse::count)]
    outs: Option<u64>,
    /// Retransmit after 4.096 µs times two to this power
    #[arg(short = 'u', long, value_name = "POWER", default_value_t = 14, value_parser = clap::value_parser!(u8).range(..32))]
    qp_timeout: u8,
    /// Path MTU: 256, 512, 1024, 2048 or 4096 [default: the largest that both links carry]
    #[arg(short, long, value_parser = parse::size)]
    mtu: Option<u64>,
    /// The source GID [default: that of the address that reaches the peer]
    #[arg(short = 'x', long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// Sleep on completion events instead of polling
    #[arg(short, long)]
    events: bool,
    /// Timeouts in a row after which a queue pair tries again
    #[arg(long = "retry_count", alias = "retry-count", value_name = "COUNT", default_value_t = 7, value_parser = clap::value_parser!(u8).range(..8))]
    retries: u8,
    /// The service level, which is the priority on a VLAN
    #[arg(short = 'S', long = "sl", value_name = "LEVEL", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..16))]
    service_level: u8,
    /// The flow label, which also chooses the UDP source port; queue pairs take those of a list in turn
    #[arg(long = "flow_label", alias = "flow-label", value_name = "LABELS", value_parser = flow_labels, default_value = "0")]
    flow_labels: Few,
    /// Send no faster than this
    #[arg(long = "rate_limit", alias = "rate-limit", value_name = "RATE", value_parser = positive)]
    rate_limit: Option<f64>,
    /// The unit of that: g for Gb/s, M for MiB/s, p for messages a second
    #[arg(
        long = "rate_units",
        alias = "rate-units",
        value_name = "UNIT",
        default_value = "g",
        ignore_case = true
    )]
    rate_unit: RateUnit,
    /// SW limits the payload that each thread posts; HW and PP have the device pace each queue pair's frames
    #[arg(
        long = "rate_limit_type",
        alias = "rate-limit-type",
        value_name = "TYPE",
        default_value = "SW",
        ignore_case = true
    )]
    limiter: Limiter,
    /// Fill each send queue once before measuring one-sided bandwidth
    #[arg(long = "perform_warm_up", alias = "perform-warm-up")]
    warms_up: bool,
    /// Give each queue pair a memory region of its own
    #[arg(long = "mr_per_qp", alias = "mr-per-qp")]
    has_region_for_each: bool,
    /// Receive through one shared queue of depth -r
    #[arg(long = "use-srq", alias = "use_srq")]
    shares_receives: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum RateUnit {
    G,
    M,
    P,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "UPPER")]
enum Limiter {
    Sw,
    Hw,
    Pp,
}

pub fn positive(text: &str) -> std::result::Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|&value: &f64| value > 0.0 && value.is_finite())
        .ok_or("give a number above 0, such as 2.5")
}

fn flow_labels(text: &str) -> std::result::Result<Few, String> {
    Few::parse(text, |part| {
        let (digits, base) = part.trim().strip_prefix("0x").map_or((part.trim(), 10), |digits| (digits, 16));
        u64::from_str_radix(digits, base).ok().filter(|label| *label < 1 << 20).ok_or("use 0 to 0xfffff")
    })
}

pub fn roce_mtu(bytes: u64) -> Result<Mtu> {
    let mtu = bytes.try_into().ok().and_then(Mtu::from_bytes);
    mtu.ok_or_else(|| Error::new(format!("-m {bytes} is not a RoCE MTU; use 256, 512, 1024, 2048 or 4096")))
}

impl TuningOptions {
    /// Refuses what does not apply to a test that the user named.
    pub fn check_for(&self, test: Test) -> Result<()> {
        for (is_used, flag) in [(self.post_list > 1, "-l"), (self.rate_limit.is_some(), "--rate_limit")] {
            ensure!(
                !is_used || test.metric == Metric::Bandwidth,
                "{test} has one message in flight, so {flag} does not apply; leave it out"
            );
        }
        ensure!(
            !(self.events && test.is_ping_pong() && test.verb == Verb::Write),
            "{test} watches memory, so there is no event to sleep on; leave out -e, or use send-lat"
        );
        ensure!(
            self.rate_limit.is_none()
                || self.limiter == Limiter::Sw
                || matches!(test.verb, Verb::Write | Verb::Send),
            "the device paces only what it sends, and {test} sends no payload; use --rate_limit_type=SW"
        );
        Ok(())
    }

    fn rate_limit(&self) -> Result<Option<RateLimit>> {
        let Some(rate) = self.rate_limit else { return Ok(None) };
        let bytes = rate * if self.rate_unit == RateUnit::G { 1e9 / 8.0 } else { f64::from(1 << 20) };
        Ok(Some(match (self.limiter, self.rate_unit) {
            (Limiter::Sw, RateUnit::P) => RateLimit::Messages(rate),
            (Limiter::Sw, _) => RateLimit::Bytes(bytes),
            (_, RateUnit::P) => {
                return Err(Error::new("the device paces bits; use --rate_units=g, or --rate_limit_type=SW"));
            }
            _ => RateLimit::Paced((bytes / 125.0).ceil() as u32),
        }))
    }

    pub fn check(&self) -> Result<Tuning> {
        let Self { tx_depth, rx_depth, cq_mod, post_list, mtu, .. } = *self;
        let limits = Limits::DEVICE;
        for (flag, value) in
            [("-t", tx_depth), ("-r", rx_depth), ("-Q", cq_mod.unwrap_or(1)), ("-l", post_list)]
        {
            let most = limits.work_requests.into();
            ensure!((1..=most).contains(&value), "{flag} {value} is out of range; use 1 to {most}");
        }
        let (inline_bytes, most) = (self.inline_size, limits.inline_bytes.into());
        ensure!(inline_bytes <= most, "-I {inline_bytes} is out of range; use 0 to {most}");
        let (outstanding_reads, most) = (self.outs.unwrap_or(limits.reads.into()), limits.reads.into());
        ensure!(
            (1..=most).contains(&outstanding_reads),
            "-o {outstanding_reads} is out of range; use 1 to {most}"
        );
        ensure!(
            post_list <= tx_depth,
            "-l {post_list} does not fit a send queue of {tx_depth}; raise -t or lower -l"
        );
        Ok(Tuning {
            send_depth: tx_depth,
            receive_depth: rx_depth,
            signal_interval: cq_mod,
            batch: post_list,
            inline_bytes,
            outstanding_reads: outstanding_reads as u8,
            timeout_exponent: self.qp_timeout,
            mtu: mtu.map(roce_mtu).transpose()?,
            gid_index: self.gid_index,
            events: self.events,
            retries: self.retries,
            service_level: self.service_level,
            flow_labels: self.flow_labels,
            rate_limit: self.rate_limit()?,
            window_bytes: None,
            warms_up: self.warms_up,
            has_region_for_each: self.has_region_for_each,
            shares_receives: self.shares_receives,
        })
    }
}
