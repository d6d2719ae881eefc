//! Frame-backed regions: messages that the application writes straight into the frames that carry them.

use xroce_datapath::limits::MAX_MESSAGE_BYTES;
use xroce_datapath::memory::{FrameLayout, FrameRegion, PostedFrames};
use xroce_datapath::port::FramePool;
use xroce_datapath::queue::Operation;
use xroce_datapath::wire::{Kind, Trailer};

use crate::{Device, Error, ErrorKind, QueuePair, Result};

/// The operation that a [`FrameBuffer`] is for. Its headers decide where the payload lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FrameUse {
    /// A SEND with no immediate data.
    Send,
    /// A SEND with immediate data, or with a key to invalidate.
    SendWithImmediate,
    /// A WRITE with no immediate data.
    Write,
    /// A WRITE with immediate data.
    WriteWithImmediate,
}

impl FrameUse {
    fn of(operation: &Operation) -> Option<Self> {
        Some(match (operation.opcode.kind, operation.opcode.trailer) {
            (Kind::Send, Trailer::None) => Self::Send,
            (Kind::Send, _) => Self::SendWithImmediate,
            (Kind::Write, Trailer::None) => Self::Write,
            (Kind::Write, _) => Self::WriteWithImmediate,
            _ => return None,
        })
    }

    fn headers(self) -> (Kind, Trailer) {
        match self {
            Self::Send => (Kind::Send, Trailer::None),
            Self::SendWithImmediate => (Kind::Send, Trailer::Immediate),
            Self::Write => (Kind::Write, Trailer::None),
            Self::WriteWithImmediate => (Kind::Write, Trailer::Immediate),
        }
    }
}

/// One message in frames that the device lends. It is filled in place, and sent and resent with no
/// copy of its payload. Keep it and use it again: that costs nothing, while lending one does.
///
/// ```
/// # use xroce::{CompletionQueue, FrameUse, QueuePair, Remote, SendRequest};
/// # fn f(queue_pair: QueuePair, completions: CompletionQueue, remote: Remote) -> xroce::Result<()> {
/// let mut buffer = queue_pair.lend_frames(FrameUse::Write, 65536)?;
/// for value in 0..10 {
///     buffer.parts_mut()?.for_each(|part| part.fill(value));
///     queue_pair.post_send(SendRequest::write(&buffer, remote).signaled())?;
///     completions.wait(std::time::Duration::from_secs(1))?;
/// }
/// # Ok(()) }
/// ```
///
/// While it is posted, [`parts_mut`](Self::parts_mut) fails, and no part outlasts a post:
///
/// ```compile_fail,E0502
/// # fn f(queue_pair: xroce::QueuePair, mut buffer: xroce::FrameBuffer) {
/// let part = buffer.parts_mut().unwrap().next().unwrap();
/// queue_pair.post_send(xroce::SendRequest::send(&buffer));
/// part[0] = 1;
/// # }
/// ```
///
/// It may be dropped at any time. A posted message is still sent, and then its frames go back.
pub struct FrameBuffer {
    region: FrameRegion,
    usage: FrameUse,
    bytes: u32,
    capacity_bytes: u32,
    zero_copy: bool,
    device: Device,
}

impl QueuePair {
    /// Borrows frames for a message of `bytes` zeros, from the pool that
    /// [`Config::frame_pool_bytes`](crate::Config::frame_pool_bytes) sizes. The queue pair must be
    /// connected. The buffer also suits others with the same path MTU, IP version and VLAN tagging.
    pub fn lend_frames(&self, usage: FrameUse, bytes: usize) -> Result<FrameBuffer> {
        let device = self.domain().device();
        Error::check_limit("bytes in a message", bytes.try_into().unwrap_or(u32::MAX), MAX_MESSAGE_BYTES)?;
        let settings = self.on_worker(|it| it.settings().clone());
        let path = settings.path.ok_or_else(|| {
            Error::invalid("frames are cut to fit a connection; connect an RC or UC queue pair first")
        })?;
        let ((kind, trailer), bytes) = (usage.headers(), bytes as u32);
        let (layout, pool) =
            (FrameLayout::new(&path.envelope, settings.mtu, kind, trailer), &device.adapter.frames);
        let region = FrameRegion::new(pool, layout, bytes).map_err(|free| {
            let [needed, free, all] =
                [layout.chunks(bytes), free, pool.capacity()].map(|chunks| chunks * FramePool::CHUNK_BYTES / 1024);
            let message = format!(
                "a frame buffer of {bytes} bytes needs {needed} KiB, and {free} of the frame pool's {all} KiB \
                 are free; drop buffers, or raise Config::frame_pool_bytes (XROCE_FRAME_POOL)"
            );
            Error::new(ErrorKind::Exhausted, message)
        })?;
        let zero_copy = device.adapter.link.frame_pool().is_some() && !path.local;
        Ok(FrameBuffer { region, usage, bytes, capacity_bytes: bytes, zero_copy, device: device.clone() })
    }
}

impl FrameBuffer {
    /// The size of the message.
    pub fn len(&self) -> usize {
        self.bytes as usize
    }

    /// Whether the message has no bytes.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The size that it was lent with.
    pub fn capacity(&self) -> usize {
        self.capacity_bytes as usize
    }

    /// Changes the size of the next message, within the capacity. Fill it afterwards, since its
    /// bytes may have moved.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        Error::check_limit(
            "bytes in this frame buffer",
            bytes.try_into().unwrap_or(u32::MAX),
            self.capacity_bytes,
        )?;
        self.bytes = bytes as u32;
        Ok(())
    }

    /// Whether its frames go to the interface as they are. Where they cannot, as on the memory link
    /// or to a peer on this host, each is copied once and counted in
    /// [`copied_bytes`](crate::Counters::copied_bytes).
    pub fn is_zero_copy(&self) -> bool {
        self.zero_copy
    }

    /// Whether it can be filled. It can once its request, or a later one, has completed with success.
    /// After a failure or a reset, the driver may keep its frames a moment longer.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.region.is_idle()
    }

    /// The message's bytes in order, in one or two parts for each packet. Sending leaves them as
    /// they are. Fails with `Busy` unless the buffer [is idle](Self::is_idle).
    #[inline]
    pub fn parts_mut(&mut self) -> Result<impl Iterator<Item = &mut [u8]>> {
        if self.device.is_inherited() {
            return Err(Error::invalid(
                "a forked child has none of its parent's frames; open the device again",
            ));
        }
        self.region.parts_mut(self.bytes).ok_or_else(in_flight)
    }

    /// Puts it out of reach for a request that does `operation`.
    #[inline(never)]
    pub(crate) fn post(&self, operation: &Operation) -> Result<PostedFrames> {
        match FrameUse::of(operation) {
            Some(usage) if usage == self.usage => self.region.post().ok_or_else(in_flight),
            Some(usage) => Err(Error::invalid(format!(
                "the frame buffer was lent for {:?}, whose headers are of another size; lend one for {usage:?}",
                self.usage
            ))),
            None => Err(Error::invalid("a frame buffer can only be sent or written; use registered memory")),
        }
    }
}

fn in_flight() -> Error {
    Error::new(ErrorKind::Busy, "the frame buffer is still in flight; wait for its request to complete")
}

impl std::fmt::Debug for FrameBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "FrameBuffer({} bytes for {:?})", self.bytes, self.usage)
    }
}
