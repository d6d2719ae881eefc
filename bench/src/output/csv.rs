//! `--csv`: a line for each interval, and one with no time for each whole round.

use super::record::{Row, Setup};
use crate::text::csv_field;

pub const HEAD: &str = "seconds,host,peer,test,bytes,iterations,gbps,mpps,p50_us,p99_us,max_us,\
                        lost_percent,naks,timeouts,rnr_waits,cnps";

pub fn line(setup: &Setup, seconds: Option<f64>, row: &Row) -> String {
    let (rate, latency, loss) = (row.findings.rate, row.findings.latency, row.loss);
    let number =
        |value: Option<f64>, decimals: usize| value.map_or(String::new(), |it| format!("{it:.decimals$}"));
    let peer = setup.peer_host.as_ref().map_or(setup.addresses[1].to_string(), |host| host.name.clone());
    let iterations = rate.map(|it| it.messages).or(latency.map(|it| it.iterations)).unwrap_or(0);
    let mut fields = vec![number(seconds, 3), csv_field(&setup.host.name), csv_field(&peer)];
    fields.extend([setup.workload.test.to_string(), row.message_bytes.to_string(), iterations.to_string()]);
    fields.extend([row.gbps(), rate.map(|it| it.per_second / 1e6)].map(|it| number(it, 6)));
    fields.extend(
        latency.map_or([None; 3], |it| [it.p50_us, it.p99_us, it.max_us].map(Some)).map(|it| number(it, 2)),
    );
    fields.push(number(Some(loss.percent), 4));
    fields.extend(
        [loss.signs.naks, loss.signs.timeouts, loss.signs.rnr_waits, loss.signs.cnps]
            .map(|it| it.to_string()),
    );
    fields.join(",")
}
