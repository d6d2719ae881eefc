//! Packet capture by tcpdump, and the independent checks of what it caught.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{LIMIT, Namespace, Process, eventually, poll, tool};

/// A running tcpdump.
#[derive(Debug)]
pub struct Capture {
    tcpdump: Process,
    pcap: Pcap,
    /// Frames that came before its filter was set. It counts them as received, and never captures them.
    strays: u64,
}

/// A finished capture, deleted on drop.
#[derive(Debug)]
pub struct Pcap {
    dir: TempDir,
    /// Frames that matched but found tcpdump's buffer full.
    pub dropped_frames: u64,
}

impl Capture {
    /// Captures what matches `filter` (empty for everything) from the moment that this returns.
    /// tcpdump cannot see what AF_XDP sends or takes, so capture between the ends.
    pub fn start(namespace: &Namespace, interface: &str, filter: &str) -> Self {
        let pcap = Pcap { dir: TempDir::new().expect("make a directory"), dropped_frames: 0 };
        let mut command = namespace.command("tcpdump");
        command.args(["-n", "-Z", "root", "--immediate-mode", "-s", "4400", "-B", "65536", "-i", interface]);
        let mut tcpdump = Process::spawn(command.arg("-w").arg(pcap.path()).arg(filter));
        tcpdump.wait_for_line("listening on", LIMIT);
        let [unread, _] = unread_and_dropped(&mut tcpdump).expect("tcpdump gives its counts");
        Self { tcpdump, pcap, strays: unread }
    }

    /// Stops once tcpdump has read every frame so far; interrupted earlier, it would discard them.
    pub fn finish(self) -> Pcap {
        let Self { mut tcpdump, mut pcap, strays } = self;
        eventually("tcpdump to catch up", || {
            let Some([unread, dropped]) = unread_and_dropped(&mut tcpdump) else { return false };
            pcap.dropped_frames = dropped;
            unread <= strays
        });
        tcpdump.signal(Signal::INT);
        tcpdump.succeed(LIMIT);
        pcap
    }
}

/// By a report that it makes after this is called.
fn unread_and_dropped(tcpdump: &mut Process) -> Option<[u64; 2]> {
    let earlier = tcpdump.stderr().len();
    tcpdump.signal(Signal::USR1);
    let is_whole = |report: &String| report.contains("captured") && report.ends_with('\n');
    let report = poll(LIMIT, || Some(tcpdump.stderr()[earlier..].to_owned()).filter(is_whole))?;
    let counts: Vec<u64> = report.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let [captured, received, dropped, ..] = counts[..] else { return None };
    Some([received.saturating_sub(captured + dropped), dropped])
}

impl Pcap {
    /// The file, which lasts as long as this does.
    pub fn path(&self) -> PathBuf {
        self.dir.path().join("capture.pcap")
    }

    /// What tshark prints for this file with `arguments`.
    #[track_caller]
    pub fn tshark(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("tshark");
        Process::spawn(command.args(["-n", "-r"]).arg(self.path()).args(arguments)).succeed(LIMIT).stdout
    }

    /// Panics unless there is a RoCE frame, and `ci/tools/check-icrc` accepts every one.
    #[track_caller]
    pub fn check_icrc(&self) {
        Process::spawn(Command::new(tool("check-icrc")).arg(self.path())).succeed(LIMIT);
    }
}
