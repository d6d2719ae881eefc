//! Frames for a queue pair 1, which an owner's workers set aside for its thread to [judge](crate::sorting).

use xroce_datapath::port::Frame;

/// A connection manager's message fits, behind any headers.
pub(super) const SHORT_FRAME_BYTES: usize = 384;
/// What may wait from the network, beyond which frames are dropped, and from a member, which then waits.
pub(super) const FROM_NETWORK: usize = 1024;
pub(super) const FROM_MEMBER: usize = 64;
/// A member's lane that is being emptied has its quota renewed until this many wait in all.
pub(super) const WHILE_DRAINING: usize = 4096;

pub(crate) struct Deferred {
    /// A member's block and user. `None` is the network.
    pub sender: Option<(u8, u32)>,
    contents: [u8; SHORT_FRAME_BYTES],
    bytes: usize,
}

impl Deferred {
    /// `frame` must be short.
    pub(super) fn new(sender: Option<(u8, u32)>, frame: Frame<'_>) -> Self {
        let mut contents = [0; SHORT_FRAME_BYTES];
        frame.copy_to(&mut contents[..frame.len()]);
        Self { sender, contents, bytes: frame.len() }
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
