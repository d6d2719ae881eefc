//! What reliable and unreliable traffic have in common. Both go in rounds, one at a time in each direction.

use std::fmt;

use xroce::{AddressHandle, Completion, MemoryRegion, QueuePair};

use super::ledger::Ledger;
use crate::control::Contact;
use crate::error::Result;
use crate::tally::Counts;

/// Completions with a lower id are the send queue's.
pub const FIRST_RECEIVE_ID: u64 = 1 << 62;

/// A queue pair, what is outstanding on it, and how far each direction has come.
pub struct Queues {
    pub queue_pair: QueuePair,
    /// For UD, the way to the peer and the Q_Key that both ends have.
    pub destination: Option<(AddressHandle, u32)>,
    pub sends: Ledger,
    pub receives: Ledger,
    pub rounds_begun: u64,
    pub rounds_sent: u64,
    pub rounds_received: u64,
}

impl Queues {
    pub fn new(queue_pair: QueuePair) -> Self {
        let (sends, receives) = (Ledger::new(0), Ledger::new(FIRST_RECEIVE_ID));
        Self {
            queue_pair,
            destination: None,
            sends,
            receives,
            rounds_begun: 0,
            rounds_sent: 0,
            rounds_received: 0,
        }
    }
}

/// One end's requests and memory, and the checks on both. `table` is what all messages are cut from.
pub trait Traffic {
    fn region(&self) -> &MemoryRegion;

    /// Posts the receives that are due.
    fn expect(&mut self, queues: &mut Queues) -> Result;

    fn post_round(&mut self, queues: &mut Queues, peer: &Contact, table: &[u8]) -> Result;

    /// Called while a round is unfinished, although all its requests have completed.
    fn persist(&mut self, _queues: &mut Queues, _peer: &Contact) -> Result {
        Ok(())
    }

    /// Checks what a successful completion vouches for, once its ledger has taken it.
    fn check(
        &mut self,
        queues: &mut Queues,
        completion: &Completion,
        peer: &Contact,
        table: &[u8],
        counts: &mut Counts,
    ) -> Result;
}

pub struct WrongByte {
    pub offset: usize,
    found: u8,
    expected: u8,
}

/// Compares the bytes of `region` from `start` on with `expected`.
pub fn find_wrong_byte(region: &MemoryRegion, start: usize, expected: &[u8]) -> Option<WrongByte> {
    let mut found = vec![0; expected.len()];
    region.read_at(start, &mut found);
    // Far quicker than the search.
    if found == expected {
        return None;
    }
    let offset = found.iter().zip(expected).position(|(found, expected)| found != expected)?;
    Some(WrongByte { offset, found: found[offset], expected: expected[offset] })
}

impl fmt::Display for WrongByte {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a wrong byte: {:#04x} for {:#04x} at {}", self.found, self.expected, self.offset)
    }
}
