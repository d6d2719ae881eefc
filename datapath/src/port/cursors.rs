//! How a sender tells whether a process on this host is reading.

/// How far a ring has been written and read, in bytes that wrap.
#[derive(Clone, Copy, Debug)]
pub struct Cursors {
    /// The end of what was sent.
    pub sent: u32,
    /// The end of what the other end has dealt with, by its own word.
    pub read: u32,
}

impl Cursors {
    /// Whether the other end has yet to read something.
    #[inline]
    pub fn has_unread(self) -> bool {
        self.sent != self.read
    }

    /// Whether the other end has yet to read as far as `sent` once was.
    #[inline]
    pub fn is_behind(self, mark: u32) -> bool {
        (1..=self.sent.wrapping_sub(self.read)).contains(&mark.wrapping_sub(self.read))
    }
}
