//! Who holds what on an interface: which blocks are alive, and their ports and multicast groups.
//!
//! The kernel keeps the table. A claim is a read lock on one byte of an empty file. The byte's offset spells
//! out the claim, so one descriptor holds any number of them, and all vanish when their process dies.
//!
//! The kernel searches its locks one by one, but joins those of neighbouring bytes. So the ports that are
//! chosen for port 0, which may be thousands, have a row of their own with a byte for each.
//!
//! Whoever has the file can claim anything. So a claim may keep others from a port, but where two blocks
//! claim to listen on one, neither is believed. An interface's owner has a private file, and gives it to its
//! members. Where there is no owner, the file is the network namespace's own, which every process can open.
//! A server and its members use neither.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use xroce_datapath::fork::{self, NotInherited};
use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::Gid;

use crate::blocks::{BLOCKS, Blocks};
use crate::service_port::{BindMode, Cover, ServicePort};

// An offset is, from the top: interface, kind, subject, block.
const INTERFACE_BITS: u32 = 20;
const KIND_BITS: u32 = 2;
const SUBJECT_BITS: u32 = 33;
const _: () = assert!(INTERFACE_BITS + KIND_BITS + SUBJECT_BITS + u8::BITS < i64::BITS);

// A port's subject is: number, cover, mode.
const MODE_BITS: u32 = 2;
const _: () = assert!(u16::BITS + Cover::BITS + MODE_BITS == SUBJECT_BITS);

/// The most questions that one look-up puts to the kernel: enough for a claim by every block.
const MAX_QUESTIONS: u32 = 1024;
/// How often a device tries for a port that another is trying for at the same moment.
const CLAIM_ATTEMPTS: usize = 8;

#[derive(Clone, Copy)]
enum Kind {
    Device,
    Group,
    ConnectedPort,
    DatagramPort,
}

/// One device's access to an interface's table.
#[derive(Debug)]
pub(crate) struct Directory {
    holder: NotInherited<File>,
    /// The kernel hides a descriptor's own locks from it, so this one, which has none, sees them all.
    reader: NotInherited<File>,
    interface: u64,
    block: u8,
    /// How many claims stand behind each locked byte.
    held: Mutex<HashMap<u64, usize>>,
}

/// An entry of the table, which is withdrawn on drop.
#[derive(Debug)]
pub(crate) struct Lock {
    directory: Arc<Directory>,
    offset: u64,
}

impl Directory {
    /// Opens the table of an interface that everyone in the calling thread's namespace shares, and enters
    /// `block` as alive.
    pub fn public(ifindex: u32, block: u8) -> io::Result<Arc<Self>> {
        Self::open("/proc/thread-self/ns/net", ifindex, block)
    }

    /// The same with a new table, for those with whom it is [shared](Self::share).
    pub fn private(block: u8) -> io::Result<Arc<Self>> {
        let _forks = fork::postpone();
        Self::open_again(&memfd_create("xroce-directory", MemfdFlags::CLOEXEC)?, block)
    }

    /// A descriptor by which another process can [join](Self::join) a private table.
    pub fn share(&self) -> io::Result<NotInherited<OwnedFd>> {
        let _forks = fork::postpone();
        Ok(NotInherited::new(self.reader.try_clone()?.into()))
    }

    /// Enters this one's block in the table that another process has shared. `None` if that is this table.
    pub fn join(&self, shared: &OwnedFd) -> io::Result<Option<Arc<Self>>> {
        let is_another = rustix::fs::fstat(shared)?.st_ino != self.reader.metadata()?.ino();
        is_another.then(|| Self::open_again(shared, self.block)).transpose()
    }

    /// Locks belong to an open file, so a copy of the descriptor would not do.
    fn open_again(file: &OwnedFd, block: u8) -> io::Result<Arc<Self>> {
        Self::open(&format!("/proc/thread-self/fd/{}", file.as_raw_fd()), 0, block)
    }

    fn open(path: &str, ifindex: u32, block: u8) -> io::Result<Arc<Self>> {
        let _forks = fork::postpone();
        let open = || File::open(path).map(NotInherited::new);
        let interface = u64::from(ifindex) % (1 << INTERFACE_BITS);
        let directory = Self { holder: open()?, reader: open()?, interface, block, held: Mutex::default() };
        directory.set(directory.offset(Kind::Device, 0) | u64::from(block), libc::F_RDLCK)?;
        Ok(Arc::new(directory))
    }

    /// The blocks of the other devices that have the interface open.
    pub fn others(&self) -> Blocks {
        let mut blocks = self.holders(self.offset(Kind::Device, 0));
        blocks.remove(self.block);
        blocks
    }

    pub fn is_alive(&self, block: u8) -> bool {
        let offset = self.offset(Kind::Device, 0) | u64::from(block);
        BLOCKS.contains(&block) && find(&self.reader, &(offset..offset + 1)).is_some()
    }

    /// Enters this device as wanting a multicast group's datagrams.
    pub fn claim_group(self: &Arc<Self>, group: Gid) -> io::Result<Lock> {
        self.lock(self.group_offset(group) | u64::from(self.block))
    }

    /// The blocks that want a group's datagrams.
    pub fn group(&self, group: Gid) -> Blocks {
        self.holders(self.group_offset(group))
    }

    /// Takes a port, unless another device holds it on any of the same addresses.
    pub fn claim_port(self: &Arc<Self>, port: ServicePort, mode: BindMode) -> io::Result<Option<Lock>> {
        let chosen = self.chosen_offset(port);
        let port = port.held_as(mode);
        let offset = |mode: BindMode| {
            let subject = u64::from(port.cover.0) << MODE_BITS | mode as u64;
            let own = self.port_range(port).start | subject << u8::BITS | u64::from(self.block);
            if mode == BindMode::Chosen { chosen } else { own }
        };
        let has_rival = || {
            // The holder is shown only the locks of others.
            let mut found = find(&self.holder, &(chosen..chosen + 1)).is_some();
            self.visit_port(port, |block, theirs| found |= block != self.block && theirs.excludes(mode));
            found
        };
        if mode == BindMode::Former {
            return self.lock(offset(mode)).map(Some);
        }
        // Each claims and then looks, so of two at once at most one wins. If neither does, both go again.
        for _ in 0..CLAIM_ATTEMPTS {
            if has_rival() {
                break;
            }
            let attempt =
                self.lock(offset(if mode == BindMode::Listening { BindMode::Exclusive } else { mode }))?;
            if !has_rival() {
                return self.lock(offset(mode)).map(Some);
            }
            drop(attempt);
            std::thread::sleep(Duration::from_micros(xroce_datapath::random().u64(100..1000)));
        }
        Ok(None)
    }

    /// The block that requests for a port go to. Of two that claim to listen, neither is believed.
    pub fn listener(&self, port: ServicePort) -> Option<u8> {
        let (mut listeners, mut former) = (Blocks::default(), None);
        self.visit_port(port, |block, mode| match mode {
            BindMode::Listening => listeners.insert(block),
            BindMode::Former => former = Some(block),
            BindMode::Shared | BindMode::Exclusive | BindMode::Chosen => {}
        });
        match (listeners.next(), listeners.next()) {
            (None, _) => former.or_else(|| self.listener(port.forerunner()?)),
            (only, None) => only,
            (Some(_), Some(_)) => None,
        }
    }

    fn offset(&self, kind: Kind, subject: u64) -> u64 {
        ((self.interface << KIND_BITS | kind as u64) << SUBJECT_BITS | subject) << u8::BITS
    }

    /// Two groups with one digest merely get each other's datagrams, and drop them.
    fn group_offset(&self, group: Gid) -> u64 {
        self.offset(Kind::Group, digest(group) % (1 << SUBJECT_BITS))
    }

    /// Among the subjects that a device's own claim leaves unused.
    fn chosen_offset(&self, port: ServicePort) -> u64 {
        self.offset(Kind::Device, 1) + (u64::from(port.datagram) << u16::BITS | u64::from(port.number))
    }

    fn port_range(&self, port: ServicePort) -> Range<u64> {
        let kind = if port.datagram { Kind::DatagramPort } else { Kind::ConnectedPort };
        let start = self.offset(kind, u64::from(port.number) << (Cover::BITS + MODE_BITS));
        start..start + (1 << (Cover::BITS + MODE_BITS + u8::BITS))
    }

    fn visit_port(&self, port: ServicePort, mut visit: impl FnMut(u8, BindMode)) {
        self.visit(self.port_range(port), &mut { MAX_QUESTIONS }, &mut |offset| {
            let subject = offset >> u8::BITS;
            let modes = [BindMode::Shared, BindMode::Exclusive, BindMode::Listening, BindMode::Former];
            if Cover((subject >> MODE_BITS) as u16 % (1 << Cover::BITS)).overlaps(port.cover) {
                visit(offset as u8, modes[subject as usize % modes.len()]);
            }
        });
    }

    fn holders(&self, start: u64) -> Blocks {
        let mut blocks = Blocks::default();
        self.visit(start..start + 256, &mut { MAX_QUESTIONS }, &mut |offset| blocks.insert(offset as u8));
        blocks
    }

    /// Shows `visit` every locked byte in `range`. The kernel names one lock at a time, in no order.
    /// Once the questions run out, what is left counts as claimed in every way by no real block, so that
    /// a flood of claims cannot hide one.
    fn visit(&self, mut range: Range<u64>, questions: &mut u32, visit: &mut impl FnMut(u64)) {
        while !range.is_empty() {
            let Some(left) = questions.checked_sub(1) else {
                return visit((BindMode::Listening as u64) << u8::BITS);
            };
            *questions = left;
            let Some(found) = find(&self.reader, &range) else { return };
            visit(found);
            self.visit(range.start..found, questions, visit);
            range.start = found + 1;
        }
    }

    fn lock(self: &Arc<Self>, offset: u64) -> io::Result<Lock> {
        let mut held = self.held.lock();
        if !held.contains_key(&offset) {
            self.set(offset, libc::F_RDLCK)?;
        }
        *held.entry(offset).or_default() += 1;
        Ok(Lock { directory: Arc::clone(self), offset })
    }

    fn set(&self, offset: u64, kind: i32) -> io::Result<()> {
        control(&self.holder, libc::F_OFD_SETLK, kind, &(offset..offset + 1)).map(drop)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.directory.holder.is_in_child() {
            return;
        }
        let mut held = self.directory.held.lock();
        let count = held.entry(self.offset).or_insert(1);
        *count -= 1;
        if *count == 0 {
            held.remove(&self.offset);
            // This fails only if the kernel has no memory to split a lock, and then the claim stays.
            let _ = self.directory.set(self.offset, libc::F_UNLCK);
        }
    }
}

/// FNV-1a, spelled out because every build must agree on it.
fn digest(group: Gid) -> u64 {
    let mix = |digest: u64, &byte: &u8| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    group.octets().iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// A byte in `range` that is locked through any descriptor but `file`.
fn find(file: &File, range: &Range<u64>) -> Option<u64> {
    let lock = control(file, libc::F_OFD_GETLK, libc::F_WRLCK, range).ok()?;
    (i32::from(lock.l_type) != libc::F_UNLCK).then(|| range.start.max(lock.l_start as u64))
}

/// None of the commands used here waits.
fn control(file: &File, command: i32, kind: i32, range: &Range<u64>) -> io::Result<libc::flock> {
    let (l_start, l_len) = (range.start as _, (range.end - range.start) as _);
    let mut lock = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    // SAFETY: the kernel reads and writes only `lock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    /// Three devices on an interface that no other test uses.
    fn devices() -> [Arc<Directory>; 3] {
        let ifindex = fastrand::u32(1 << 16..1 << INTERFACE_BITS);
        [1, 77, 254].map(|block| Directory::public(ifindex, block).unwrap())
    }

    fn port(cover: Cover) -> ServicePort {
        ServicePort { datagram: false, number: u16::MAX, cover }
    }

    fn host(number: u8) -> Cover {
        Cover::address([198, 18, 0, number].into())
    }

    #[test]
    fn a_port_is_taken_only_where_addresses_overlap_and_only_until_drop() {
        let [first, second, _] = devices();
        let held = first.claim_port(port(host(1)), BindMode::Exclusive).unwrap().unwrap();
        let is_free = |port| second.claim_port(port, BindMode::Shared).unwrap().is_some();
        let covers = [host(1), Cover::ANY_IPV4, Cover::ANY, host(2), Cover::ANY_IPV6];
        assert_eq!(covers.map(|cover| is_free(port(cover))), [false, false, false, true, true]);
        assert!(is_free(ServicePort { datagram: true, ..port(host(1)) }));
        drop(held);
        assert!(is_free(port(Cover::ANY)));
    }

    #[test]
    fn a_chosen_port_excludes_every_other_claim_whichever_comes_first() {
        let [first, second, _third] = devices();
        for (earlier, later) in
            [BindMode::Shared, BindMode::Listening, BindMode::Chosen].map(|it| (it, BindMode::Chosen))
        {
            for (earlier, later) in [(earlier, later), (later, earlier)] {
                let _held = first.claim_port(port(host(1)), earlier).unwrap().unwrap();
                assert!(second.claim_port(port(host(2)), later).unwrap().is_none());
                assert_eq!(Vec::from_iter(second.others()).len(), 2);
            }
        }
    }

    #[test]
    fn a_shared_port_can_be_listened_on_once_the_others_leave() {
        let [first, second, third] = devices();
        let share =
            |device: &Arc<Directory>| device.claim_port(port(Cover::ANY), BindMode::Shared).unwrap().unwrap();
        let (_ours, theirs, theirs_again) = (share(&first), share(&second), share(&second));
        let listen = || first.claim_port(port(Cover::ANY), BindMode::Listening).unwrap();
        drop(theirs);
        assert!(listen().is_none() && third.listener(port(host(1))).is_none());
        drop(theirs_again);
        let _listening = listen().unwrap();
        assert_eq!(third.listener(port(host(1))), Some(1));

        let _former = second.claim_port(port(Cover::ANY), BindMode::Former).unwrap();
        assert_eq!(third.listener(port(host(1))), Some(1));
        let _forged =
            third.lock(third.port_range(port(Cover::ANY)).start | (BindMode::Listening as u64) << 8 | 254);
        assert_eq!(third.listener(port(host(1))), None);
    }

    #[test]
    fn devices_and_groups_are_listed_until_they_go() {
        let [first, second, third] = devices();
        let [group, other] = [1, 2].map(|last| Gid::from(IpAddr::from([239, 0, 0, last])));
        let claims = [&third, &first].map(|device| device.claim_group(group).unwrap());
        assert_eq!((Vec::from_iter(second.group(group)), second.group(other).count()), (vec![1, 254], 0));
        assert_eq!(Vec::from_iter(second.others()), [1, 254]);
        drop((claims, first));
        assert_eq!((second.group(group).count(), second.others()), (0, Blocks::only(254)));
    }
}
