//! The terms of a connection's other end, which no packet carries.
//!
//! Each checked process leaves a file for each of its connected queue pairs, in a directory of the user's own. So an end
//! knows its peer's terms if that is checked too, for the same user and with the same `TMPDIR`.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use rustix::process::{Pid, geteuid, test_kill_process};
use xroce::{Device, QueuePair};

use xroce_share::is_own_directory;

#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub mtu_bytes: u32,
    /// The READs and atomics that it serves at once.
    pub reads: u32,
}

/// One end's file, until it is dropped.
pub(super) struct Card {
    path: PathBuf,
    peers_path: PathBuf,
    pub terms: Terms,
}

impl Card {
    /// None if the queue pair has no peer.
    pub fn leave(pair: &QueuePair, device: &Device) -> Option<Self> {
        let attributes = pair.attributes();
        let address = attributes.address?;
        let source = device.gid(address.source_index?).ok()?.gid;
        let [own, peer] = [(source, pair.number()), (address.destination, attributes.peer?)]
            .map(|(gid, number)| format!("{}.{}", gid.ip(), number.get()));
        let terms = Terms {
            mtu_bytes: attributes.mtu?.bytes(),
            reads: attributes.max_peer_reads.map_or(0, u32::from),
        };

        let directory = std::env::temp_dir().join(format!("xroce-check-{}", geteuid().as_raw()));
        // It is usually there already.
        let _ = DirBuilder::new().mode(0o700).create(&directory);
        is_own_directory(&directory).then_some(())?;
        static SWEPT: Once = Once::new();
        SWEPT.call_once(|| {
            fs::read_dir(&directory).into_iter().flatten().flatten().for_each(|it| _ = read(&it.path()))
        });
        let [path, peers_path] =
            [format!("{own}-{peer}"), format!("{peer}-{own}")].map(|it| directory.join(it));
        fs::write(&path, format!("{} {} {}\n", std::process::id(), terms.mtu_bytes, terms.reads)).ok()?;
        Some(Self { path, peers_path, terms })
    }

    pub fn peers_terms(&self) -> Option<Terms> {
        read(&self.peers_path)
    }
}

/// A card that a killed process has left does not count, and is removed.
fn read(path: &Path) -> Option<Terms> {
    let text = fs::read_to_string(path).ok()?;
    let mut numbers = text.strip_suffix('\n')?.split(' ').map(|it| it.parse::<u32>().ok());
    let owner = Pid::from_raw(numbers.next()??.try_into().ok()?)?;
    test_kill_process(owner).inspect_err(|_| _ = fs::remove_file(path)).ok()?;
    Some(Terms { mtu_bytes: numbers.next()??, reads: numbers.next()?? })
}

impl Drop for Card {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
