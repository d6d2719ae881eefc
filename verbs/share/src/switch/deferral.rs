//! Frames for a queue pair 1, which an owner's workers set aside for its thread to [judge](crate::sorting).

use xroce_datapath::port::Frame;

/// A connection manager's message fits, behind any headers.
pub(super) const SHORT_FRAME_BYTES: usize = 384;
/// What may wait from the network, beyond which frames are dropped, and from a member, which then waits.
pub(super) const FROM_NETWORK: usize = 1024;
pub(super) const FROM_MEMBER: usize = 64;
/// A member's lane that is being emptied has its quota renewed until this many wait in all.
pub(super) const WHILE_DRAINING: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Network,
    Member { block: u8, user: u32 },
}

pub(crate) struct Deferred {
    pub origin: Origin,
    contents: [u8; SHORT_FRAME_BYTES],
    bytes: usize,
}

impl Deferred {
    /// `frame` must be short.
    pub(super) fn new(origin: Origin, frame: Frame<'_>) -> Self {
        let mut contents = [0; SHORT_FRAME_BYTES];
        frame.copy_to(&mut contents[..frame.len()]);
        Self { origin, contents, bytes: frame.len() }
    }

    pub fn frame(&self) -> Frame<'_> {
        self.contents[..self.bytes].into()
    }
}

/// Where one goes.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Forbidden,
    Network,
    Member(u8),
    Ours,
}
