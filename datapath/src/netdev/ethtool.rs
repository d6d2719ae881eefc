//! The ethtool ioctl, whose structures are read here as 32-bit words.
//!
//! `/sys/class/net` would show the network namespace of whoever mounted it, which need not be the calling thread's.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use zerocopy::IntoBytes;

// From linux/ethtool.h.
pub(super) const GSET: u32 = 0x01;
pub(super) const GDRVINFO: u32 = 0x03;
pub(super) const GCOALESCE: u32 = 0x0e;
pub(super) const GRINGPARAM: u32 = 0x10;
const GSTRINGS: u32 = 0x1b;
pub(super) const GRXFH: u32 = 0x29;
pub(super) const GRXRINGS: u32 = 0x2d;
const GRXCLSRLCNT: u32 = 0x2e;
const GRXCLSRULE: u32 = 0x2f;
const GRXCLSRLALL: u32 = 0x30;
const GSSET_INFO: u32 = 0x37;
const GFEATURES: u32 = 0x3a;
const SFEATURES: u32 = 0x3b;
pub(super) const GCHANNELS: u32 = 0x3c;
const GRSSH: u32 = 0x46;
const ETH_SS_FEATURES: u32 = 4;
const ETH_GSTRING_LEN: usize = 32;

/// `ethtool_rxnfc.fs.location`, and `rule_cnt`, which for one rule is its RSS context.
const RULE_LOCATION: usize = 44;
pub(super) const RULE_COUNT: usize = 46;
/// The words of `ethtool_rxfh` before its table.
const RSS_HEADER: usize = 6;

/// Room for any reply of a fixed size. The command goes in the first word.
pub(super) type Reply = [u32; 64];

/// A feature that is on.
pub(super) struct Feature {
    /// Unlike the index, it is the same in every kernel.
    pub name: String,
    pub is_changeable: bool,
    index: usize,
}

/// An interface in the namespace of a socket, which may be of any family.
pub(super) struct Ethtool<'a> {
    pub socket: BorrowedFd<'a>,
    pub interface: &'a str,
}

impl Ethtool<'_> {
    /// Runs one of the commands above, with `argument` in the word behind it.
    pub fn ask(&self, command: u32, argument: u32) -> io::Result<Reply> {
        let mut reply: Reply = [0; _];
        (reply[0], reply[1]) = (command, argument);
        // SAFETY: each command's structure is shorter than the reply. Tables are asked for their size only.
        unsafe { self.exchange(&mut reply) }.map(|()| reply)
    }

    pub fn features(&self) -> io::Result<Vec<Feature>> {
        let [low, high]: [u32; 2] = zerocopy::transmute!(1_u64 << ETH_SS_FEATURES);
        let mut sets = [GSSET_INFO, 0, low, high, 0];
        // SAFETY: there is a word for the length of the one set that is asked about.
        unsafe { self.exchange(&mut sets) }?;
        let count = sets[4] as usize;
        let mut names = vec![0; 3 + count * ETH_GSTRING_LEN / 4];
        let mut states = vec![0; 2 + 4 * count.div_ceil(32)];
        names[..2].copy_from_slice(&[GSTRINGS, ETH_SS_FEATURES]);
        states[..2].copy_from_slice(&[GFEATURES, count.div_ceil(32) as u32]);
        // SAFETY: both have room for every feature, whose number is fixed when the kernel is built.
        unsafe { self.exchange(&mut names).and_then(|()| self.exchange(&mut states)) }?;

        // For each 32 features, words of those that are changeable, requested, active and never changed.
        let has = |word: usize, index: usize| states[2 + 4 * (index / 32) + word] & 1 << (index % 32) != 0;
        let names =
            names[3..].as_bytes().chunks(ETH_GSTRING_LEN).enumerate().filter(|&(index, _)| has(2, index));
        Ok(names
            .map(|(index, name)| Feature { name: text(name), is_changeable: has(0, index), index })
            .collect())
    }

    pub fn turn_off(&self, features: &[Feature]) -> io::Result<()> {
        // For each 32 features, a word of those to change and a word of their new values.
        let mut request = self.ask(GFEATURES, 0)?;
        request[0] = SFEATURES;
        features.iter().for_each(|it| request[2 + 2 * (it.index / 32)] |= 1 << (it.index % 32));
        // SAFETY: the kernel only reads, and no more words than it has just said that it has.
        unsafe { self.exchange(&mut request) }
    }

    /// The queues of an RSS context, in order.
    pub fn rss_queues(&self, context: u32) -> io::Result<Vec<u32>> {
        let entries = self.ask(GRSSH, context)?[2];
        let mut reply = vec![0; RSS_HEADER + entries as usize];
        reply[..3].copy_from_slice(&[GRSSH, context, entries]);
        // SAFETY: the kernel refuses a table of any size but `entries`, and the key is not asked for.
        unsafe { self.exchange(&mut reply) }?;
        let mut queues = reply.split_off(RSS_HEADER);
        queues.sort_unstable();
        queues.dedup();
        Ok(queues)
    }

    /// The ntuple rules, each an `ethtool_rxnfc`.
    pub fn rules(&self) -> io::Result<Vec<Reply>> {
        let count = self.ask(GRXCLSRLCNT, 0)?[RULE_COUNT];
        let mut list = vec![0; RULE_COUNT + 2 + count as usize];
        (list[0], list[RULE_COUNT]) = (GRXCLSRLALL, count);
        // SAFETY: the kernel lists no more than `count`, behind the structure.
        unsafe { self.exchange(&mut list) }?;
        let rule = |&location: &u32| {
            let mut rule: Reply = [0; _];
            (rule[0], rule[RULE_LOCATION]) = (GRXCLSRULE, location);
            // SAFETY: the structure is shorter than the reply.
            unsafe { self.exchange(&mut rule) }.map(|()| rule)
        };
        list[RULE_COUNT + 1..].iter().take(count.min(list[RULE_COUNT]) as usize).map(rule).collect()
    }

    /// # Safety
    ///
    /// `message` has room for the reply to the command that it starts with.
    unsafe fn exchange(&self, message: &mut [u32]) -> io::Result<()> {
        if self.interface.len() >= libc::IFNAMSIZ || self.interface.contains('\0') {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        // SAFETY: it is plain data. The kernel reads all of the union, not only the pointer.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_ifru.ifru_data = message.as_mut_ptr().cast();
        request.ifr_name.as_mut_bytes()[..self.interface.len()].copy_from_slice(self.interface.as_bytes());
        // SAFETY: the name ends in a zero, and the caller answers for the room.
        match unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

pub(super) fn text(field: &[u8]) -> String {
    CStr::from_bytes_until_nul(field).unwrap_or_default().to_string_lossy().into_owned()
}
