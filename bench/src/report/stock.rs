//! Runs of programs that are not ours: perftest under `xroce run`, and UCX on its own shared memory.

use serde_json::Value;

use super::child::{Child, CommandLine};
use super::network::{self, ADDRESSES, CLIENT, INTERFACE, Namespace, SERVER};
use super::probe::{PULLED_SHARE, RELAYED_PACKETS, Route, Sample, sample};
use super::tools::Tools;
use crate::error::{Result, ensure};
use crate::exchange::tcp::USUAL_PORT;
use crate::measure::gbps;

const LOOPBACK: &str = "127.0.0.1";

/// Each end is confined to one core, which it shares with its `xroce serve` if it has one.
pub fn perftest(
    tools: &Tools,
    (program, bytes, options): (&str, u32, &str),
    route: Route,
    seconds: f64,
) -> Result<Sample> {
    let (hosts, is_rate) = (network::back_to_back()?, program.ends_with("_bw"));
    let xroce = |start: CommandLine| start.word(&tools.xroce);
    let _daemon = match route {
        Route::Served(end) => {
            let mut daemon = xroce(hosts[end].line())
                .words(format!("serve {INTERFACE} --group 0 --cpus {end}"))
                .spawn()?;
            daemon.wait_until("serve", |daemon| Ok(daemon.has_said("serving")))?;
            Some(daemon)
        }
        Route::Direct | Route::SameHost { .. } => None,
    };
    // perftest's timed runs last whole seconds, and give no percentiles. A server on this host stays to be asked.
    let (far, interface, address, messages, stay) = match route {
        Route::SameHost { .. } => {
            (CLIENT, "lo", LOOPBACK, messages_in_memory(bytes, is_rate, seconds), "--wait_destroy=60")
        }
        _ => (SERVER, INTERFACE, ADDRESSES[SERVER], (seconds * 20_000.0).ceil(), ""),
    };
    let setting = if route == (Route::SameHost { may_pull: false }) { "env XROCE_PULL=off" } else { "" };
    let style = if is_rate { "--report_gbits --noPeak" } else { "" };
    let run = format!("run -d {interface} -- {program} -s {bytes} {options} -F -n {messages} {style}");
    let end = |host: usize, core| xroce(hosts[host].line().on_core(core).words(setting)).words(&run);
    let _server = listening(end(far, SERVER).words(stay))?;
    let mut figures = parse_perftest(&end(CLIENT, CLIENT).word(address).spawn()?.finish(seconds)?)?;

    let count = |host: &Namespace| {
        let document: Value = serde_json::from_str(&xroce(host.line()).words("stats --json").run()?)?;
        let devices = document["devices"].as_array().cloned().unwrap_or_default();
        Result::Ok(move |name: &str| {
            devices.iter().filter_map(|it| it["counters"][name].as_f64()).sum::<f64>()
        })
    };
    figures.extend(match route {
        Route::Direct => None,
        Route::Served(end) => Some((RELAYED_PACKETS.into(), count(&hosts[end])?("relayed_packets"))),
        Route::SameHost { .. } => {
            let count = count(&hosts[far])?;
            ensure!(count("received_bytes") > 0.0, "{program} ended before its counters could be read");
            Some((PULLED_SHARE.into(), count("pulled_bytes") / count("received_bytes")))
        }
    });
    Ok(figures)
}

/// `ucx_perftest` between two processes, with a core each.
pub fn ucx(test: &str, bytes: u32, seconds: f64) -> Result<Sample> {
    let [host, _] = network::back_to_back()?;
    let end =
        |core| host.line().on_core(core).words(format!("env UCX_TLS=posix,cma ucx_perftest -p {USUAL_PORT}"));
    let messages = messages_in_memory(bytes, test.ends_with("_bw"), seconds);
    let _server = listening(end(SERVER))?;
    let run = format!("{LOOPBACK} -t {test} -s {bytes} -n {messages} -w {} -f -v", (messages / 10.0).ceil());
    parse_ucx(&end(CLIENT).words(run).spawn()?.finish(seconds)?, bytes)
}

/// About as many as shared memory carries in that time.
fn messages_in_memory(bytes: u32, is_rate: bool, seconds: f64) -> f64 {
    (seconds * if is_rate { (1e10 / f64::from(bytes)).min(1e7) } else { 5e5 }).ceil()
}

fn listening(line: CommandLine) -> Result<Child> {
    let mut server = line.spawn()?;
    server.wait_for_listener(USUAL_PORT).map(|()| server)
}

fn parse_perftest(text: &str) -> Result<Sample> {
    let row = text.lines().skip_while(|line| !line.contains("#bytes")).nth(1).unwrap_or_default();
    let columns: Vec<f64> = row.split_whitespace().map_while(|word| word.parse().ok()).collect();
    if let [_bytes, _count, _least, _most, p50, _mean, _deviation, p99, _p999] = columns[..] {
        return Ok(sample([("p50_us", p50), ("p99_us", p99)]));
    }
    ensure!(columns.len() == 5, "perftest printed {row:?}, which is not a row of its usual table");
    Ok(sample([("gbps", columns[3]), ("mpps", columns[4])]))
}

/// Its last line has the count, the median latency, and then averages, each over the last interval and over all.
fn parse_ucx(text: &str, bytes: u32) -> Result<Sample> {
    let row = text.lines().last().unwrap_or_default().trim();
    let columns: Vec<f64> = row.split(',').map_while(|word| word.parse().ok()).collect();
    ensure!(columns.len() == 8, "ucx_perftest printed {row:?}, which is not a row of its usual table");
    let (p50, rate) = (columns[1], columns[7]);
    Ok(sample([("p50_us", p50), ("mpps", rate / 1e6), ("gbps", gbps(rate, bytes as usize))]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perftests_tables_give_the_average_rate_and_the_percentiles() {
        let rate = parse_perftest("---\n #bytes #iterations\n 65536 5000 9.5 9.25 0.017\n---").unwrap();
        assert_eq!(rate, sample([("gbps", 9.25), ("mpps", 0.017)]));
        let latency = parse_perftest(" #bytes\n 8 1000 1.0 90.0 2.5 3.0 0.4 7.5 30.0").unwrap();
        assert_eq!(latency, sample([("p50_us", 2.5), ("p99_us", 7.5)]));
        assert!(parse_perftest("Couldn't connect").is_err());
    }

    #[test]
    fn ucxs_row_gives_the_median_and_the_overall_rate() {
        let figures =
            parse_ucx("iterations,50.0_percentile_lat\n 999,0.135,0.2,0.25,1,2,5000000,4000000\n", 1000);
        assert_eq!(figures.unwrap(), sample([("p50_us", 0.135), ("mpps", 4.0), ("gbps", 32.0)]));
        assert!(parse_ucx("UCX  ERROR", 8).is_err());
    }
}
