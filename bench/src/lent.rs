//! `--zero-copy`: the frame buffers that messages leave from.
//!
//! A buffer can be in one request at a time, so a queue pair has one for each place in its send queue
//! and uses them in turn. Where the pool holds fewer, it keeps only that many messages in flight.

use xroce::{ErrorKind, FrameBuffer, FrameUse, MemoryRegion, QueuePair};

use crate::error::{Result, ensure};
use crate::round::Round;
use crate::workload::Verb;

/// One queue pair's buffers.
#[derive(Default)]
pub struct Rotation {
    buffers: Vec<FrameBuffer>,
    next: usize,
    /// How many bytes at the end of a message differ from one to the next.
    changing_bytes: usize,
}

impl Rotation {
    /// Buffers for each queue pair's messages of this round, equally many and no more than it needs.
    pub fn lend(round: &Round, queue_pairs: &[&QueuePair]) -> Result<Vec<Self>> {
        let (test, bytes) = (round.workload.test, round.message_bytes);
        let is_watched = test.is_ping_pong() && test.verb == Verb::Write;
        let usage = match (test.verb, round.label(0).is_some() && !is_watched) {
            (Verb::Write, false) => FrameUse::Write,
            (Verb::Write, true) => FrameUse::WriteWithImmediate,
            (_, false) => FrameUse::Send,
            (_, true) => FrameUse::SendWithImmediate,
        };
        let changing_bytes = if round.workload.verify { bytes } else { is_watched.into() };
        let mut qps: Vec<_> =
            queue_pairs.iter().map(|_| Self { changing_bytes, ..Self::default() }).collect();
        for depth in 0..round.tuning.send_depth {
            match queue_pairs.iter().map(|it| it.lend_frames(usage, bytes)).collect::<xroce::Result<Vec<_>>>()
            {
                Ok(buffers) => qps.iter_mut().zip(buffers).for_each(|(qp, buffer)| qp.buffers.push(buffer)),
                Err(error) if error.kind() == ErrorKind::Exhausted => {
                    ensure!(
                        depth >= round.tuning.batch,
                        "the frame pool is too small for messages of {bytes} bytes; raise it with --zero-copy=SIZE, or lower -s, -q or -l"
                    );
                    break;
                }
                Err(error) => return Err(error.into()),
            }
        }
        ensure!(
            qps[0].buffers[0].is_zero_copy(),
            "--zero-copy needs this process's own AF_XDP sockets between the ends; use --link veth, or a peer on another host"
        );
        Ok(qps)
    }

    /// How many messages it can have in flight.
    pub fn depth(&self) -> u64 {
        self.buffers.len() as u64
    }

    /// The next buffer, with whatever is new in the message that was prepared at `offset` of `region`.
    #[inline]
    pub fn take(&mut self, region: &MemoryRegion, offset: usize) -> Result<&FrameBuffer> {
        let following = if self.next + 1 == self.buffers.len() { 0 } else { self.next + 1 };
        let buffer = &mut self.buffers[std::mem::replace(&mut self.next, following)];
        if self.changing_bytes != 0 {
            let (first, mut at) = (buffer.len() - self.changing_bytes, 0);
            for part in buffer.parts_mut()? {
                let same = first.saturating_sub(at).min(part.len());
                region.read_at(offset + at + same, &mut part[same..]);
                at += part.len();
            }
        }
        Ok(buffer)
    }
}
