//! Writes patterns into the region and checks them there, a cache-sized piece at a time.

use crate::endpoint::Endpoint;
use crate::error::{Error, Result, ensure};
use crate::pattern::Patterns;
use crate::round::Round;
use crate::workload::Role;

const PIECE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct MessageId {
    pub qp: usize,
    pub sequence: u64,
}

/// For the messages of one requester.
pub struct Checker {
    pub patterns: Patterns,
    message_bytes: usize,
    /// The leading bytes of a message that hold its pattern.
    patterned_bytes: usize,
    expected: Vec<u8>,
    found: Vec<u8>,
    pub verified_messages: u64,
}

impl Checker {
    /// `None` unless the round is verified.
    pub fn new(round: &Round, requester: Role, slots: u64, patterned_bytes: usize) -> Option<Self> {
        round.workload.verify.then(|| Self {
            patterns: Patterns::new(requester, round.message_bytes, slots),
            message_bytes: round.message_bytes,
            patterned_bytes,
            expected: vec![0; PIECE_BYTES],
            found: vec![0; PIECE_BYTES],
            verified_messages: 0,
        })
    }

    pub fn fill(&mut self, endpoint: &Endpoint, offset: usize, message: MessageId) {
        let pattern = self.patterns.message(message.qp, message.sequence);
        for start in (0..self.patterned_bytes).step_by(PIECE_BYTES) {
            let piece = &mut self.expected[..PIECE_BYTES.min(self.patterned_bytes - start)];
            pattern.fill(start, piece);
            endpoint.write(offset + start, piece);
        }
    }

    pub fn check(&mut self, endpoint: &Endpoint, offset: usize, message: MessageId) -> Result<()> {
        let pattern = self.patterns.message(message.qp, message.sequence);
        for start in (0..self.patterned_bytes).step_by(PIECE_BYTES) {
            let length = PIECE_BYTES.min(self.patterned_bytes - start);
            let (expected, found) = (&mut self.expected[..length], &mut self.found[..length]);
            pattern.fill(start, expected);
            endpoint.read(offset + start, found);
            if expected != found {
                let at = std::iter::zip(&*expected, &*found).take_while(|(a, b)| a == b).count();
                let (found, expected) = (found[at], expected[at]);
                let size = self.message_bytes;
                return Err(damaged(
                    message,
                    &format!("byte {} of {size} is {found:#04x}, not {expected:#04x}", start + at),
                ));
            }
        }
        self.verified_messages += 1;
        Ok(())
    }

    pub fn check_length(&self, bytes: usize, message: MessageId) -> Result<()> {
        let size = self.message_bytes;
        ensure!(bytes == size, "{}", damaged(message, &format!("its length is {bytes} bytes, not {size}")));
        Ok(())
    }

    /// Checks that the word at `offset` is what `message.sequence` operations leave behind.
    pub fn check_atomic(
        &self,
        endpoint: &Endpoint,
        offset: usize,
        message: MessageId,
        what: &str,
    ) -> Result<()> {
        let mut word = [0; 8];
        endpoint.read(offset, &mut word);
        let (found, expected) =
            (u64::from_ne_bytes(word), self.patterns.atomic_value(message.qp, message.sequence));
        ensure!(
            found == expected,
            "{}",
            damaged(message, &format!("{what} is {found:#018x}, not {expected:#018x}"))
        );
        Ok(())
    }
}

pub fn damaged(MessageId { qp, sequence }: MessageId, how: &str) -> Error {
    Error::new(format!(
        "verification failed at message {sequence} of queue pair {qp}: {how}; suspect the memory of either host, or a device between them that rewrites packets"
    ))
}
