//! What the devices that are open on the interface have seen of loss.

use xroce::LossSigns;

use super::finding::Finding;
use crate::tool::{Holder, count};

/// Less than this costs a go-back-N adapter little.
const TOLERABLE_PERCENT: f64 = 0.01;

/// Devices that are another user's, or that do not answer, are left out.
pub fn check(interface_index: u32) -> Finding {
    let holders = Holder::all().unwrap_or_default();
    let here = holders.iter().filter(|holder| holder.running.interface_index == interface_index);
    let totals: Vec<_> =
        here.filter_map(|holder| Some(holder.running.snapshot().ok()?.total().counters)).collect();
    judge(LossSigns::new(|name| {
        totals.iter().map(|counters| count(counters, name)).fold(0, u64::saturating_add)
    }))
}

fn judge(signs: LossSigns) -> Finding {
    if signs.packets == 0 {
        return Finding::ok(
            "not measured, since no program of yours has sent here; `xroce-bench` measures it",
        );
    }
    let detail = format!("about {:.3}% of {} packets were lost; {signs}", signs.percent(), signs.packets);
    if signs.percent() < TOLERABLE_PERCENT && signs.timeouts == 0 {
        return Finding::ok(detail);
    }
    Finding::warning(
        detail,
        "find the link with `xroce-bench fabric`, and look at the drops in `xroce stats`",
    )
}
