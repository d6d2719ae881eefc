//! The order in which each perftest program meets its peer, once the queue pairs are connected.
//!
//! The eight programs differ for no deep reason, and a barrier too many or too few leaves the two ends
//! waiting for each other.

use crate::workload::{Length, Metric, Verb, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    /// Swap this queue pair's key record again.
    Barrier(usize),
    /// Run the test with messages of this many bytes.
    Round(usize),
    /// Swap the bandwidth figures of the last round.
    Reports,
    /// The client and the server each write `done`, which neither reads.
    Done,
}

pub fn script(workload: &Workload, sizes: &[usize]) -> Vec<Act> {
    const BARRIER: Act = Act::Barrier(0);
    let Workload { test, bidirectional, .. } = *workload;
    let (send, latency) = (test.verb == Verb::Send, test.metric == Metric::Latency);
    let all = workload.has_several_sizes();
    let timed = !matches!(workload.length, Length::Iterations(_));

    let mut acts = Vec::new();
    acts.extend((send || latency).then_some(BARRIER));
    acts.extend((0..workload.queue_pairs).map(Act::Barrier));
    acts.extend((!send).then_some(BARRIER));
    for &bytes in sizes {
        acts.extend((send || bidirectional).then_some(BARRIER));
        acts.push(Act::Round(bytes));
        if send {
            acts.extend((bidirectional && !timed).then_some(Act::Reports));
            acts.extend((all && !latency).then_some(BARRIER));
        } else if bidirectional {
            acts.extend(all.then_some(BARRIER));
            acts.push(Act::Reports);
        }
    }
    if !send && !latency && !bidirectional {
        acts.extend([BARRIER, Act::Reports]);
    }
    if !(latency && test.verb == Verb::Write) {
        acts.extend([BARRIER, Act::Done]);
    }
    acts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::Command;

    /// A digit for each key record, `*` for a round, `R` for reports and `.` for `done`.
    fn spell(command_line: &str) -> String {
        let workload = Command::parse_line(&format!("{command_line} --local")).workload.unwrap();
        let sizes: &[usize] = if workload.has_several_sizes() { &[2, 4] } else { &[8] };
        let letter = |act| match act {
            Act::Barrier(qp) => char::from(b'0' + qp as u8),
            Act::Round(_) => '*',
            Act::Reports => 'R',
            Act::Done => '.',
        };
        script(&workload, sizes).into_iter().map(letter).collect()
    }

    #[test]
    fn each_script_is_what_perftest_4_5_was_captured_doing() {
        for (command_line, captured) in [
            ("write-bw", "00*0R0."),
            ("read-bw -q 3", "0120*0R0."),
            ("atomic-bw -b", "000*R0."),
            ("write-bw -b -D 1", "000*R0."),
            ("write-bw -a -b", "000*0R0*0R0."),
            ("send-bw -q 3", "00120*0."),
            ("send-bw -b", "000*R0."),
            ("send-bw -b -D 1", "000*0."),
            ("send-bw -a", "000*00*00."),
            ("send-bw -a -b", "000*R00*R00."),
            ("write-lat -a", "000**"),
            ("read-lat", "000*0."),
            ("atomic-lat", "000*0."),
            ("send-lat -a", "000*0*0."),
        ] {
            assert_eq!(spell(command_line), captured, "{command_line}");
        }
    }
}
