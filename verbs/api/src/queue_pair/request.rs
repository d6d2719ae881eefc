//! Work requests for the send queue.

use std::ops::RangeBounds;

use xroce_datapath::memory::{Access, Bind, Slice};
use xroce_datapath::queue::{Flags, Operation};
use xroce_datapath::wire::{Feth, Kind, Qpn, Remote, Trailer};

use crate::{AddressHandle, FrameBuffer, MemoryRegion};

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Data<'a> {
    /// One piece of registered memory.
    Piece(Slice),
    /// Several, gathered or scattered in order.
    #[doc(alias = "sg_list")]
    Pieces(&'a [Slice]),
    /// Any bytes, copied during the post, up to the queue pair's inline capacity.
    #[doc(alias = "IBV_SEND_INLINE")]
    Inline(&'a [u8]),
    /// Eight bytes in the host's order, copied during the post.
    Word(u64),
    /// Lent frames, which are out of reach until the request completes.
    Frames(&'a FrameBuffer),
}

impl<'a> From<&'a FrameBuffer> for Data<'a> {
    #[inline]
    fn from(buffer: &'a FrameBuffer) -> Self {
        Self::Frames(buffer)
    }
}

impl From<Slice> for Data<'_> {
    #[inline]
    fn from(piece: Slice) -> Self {
        Self::Piece(piece)
    }
}

impl<'a> From<&'a [Slice]> for Data<'a> {
    #[inline]
    fn from(pieces: &'a [Slice]) -> Self {
        Self::Pieces(pieces)
    }
}

impl<'a, const N: usize> From<&'a [Slice; N]> for Data<'a> {
    #[inline]
    fn from(pieces: &'a [Slice; N]) -> Self {
        Self::Pieces(pieces)
    }
}

/// One operation to [post](crate::QueuePair::post_send). It has id 0 and completes silently unless
/// told otherwise; a failure always completes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SendRequest<'a> {
    pub(super) id: u64,
    pub(super) operation: Operation,
    pub(super) data: Data<'a>,
    pub(super) destination: Option<(&'a AddressHandle, Qpn, u32)>,
    pub(super) flags: Flags,
    pub(super) srq: u32,
}

impl<'a> SendRequest<'a> {
    #[inline]
    fn new(operation: Operation, data: impl Into<Data<'a>>) -> Self {
        Self { id: 0, operation, data: data.into(), destination: None, flags: Flags::empty(), srq: 0 }
    }

    /// A SEND, into the peer's next receive.
    #[inline]
    #[doc(alias("IBV_WR_SEND", "ibv_wr_send"))]
    pub fn send(data: impl Into<Data<'a>>) -> Self {
        Self::new(Operation::send(Trailer::NONE), data)
    }

    /// A SEND with four more bytes, which show in the peer's completion.
    #[inline]
    #[doc(alias("IBV_WR_SEND_WITH_IMM", "ibv_wr_send_imm", "imm_data"))]
    pub fn send_with_immediate(data: impl Into<Data<'a>>, immediate: u32) -> Self {
        Self::new(Operation::send((Trailer::Immediate, immediate)), data)
    }

    /// A SEND that also invalidates one of the peer's type 2 windows.
    #[doc(alias("IBV_WR_SEND_WITH_INV", "ibv_wr_send_inv"))]
    pub fn send_with_invalidate(data: impl Into<Data<'a>>, key: u32) -> Self {
        Self::new(Operation::send((Trailer::Invalidate, key)), data)
    }

    /// A WRITE into the peer's memory, of which the peer is not told.
    #[inline]
    #[doc(alias("IBV_WR_RDMA_WRITE", "ibv_wr_rdma_write"))]
    pub fn write(data: impl Into<Data<'a>>, remote: Remote) -> Self {
        Self::new(Operation::write(remote, Trailer::NONE), data)
    }

    /// A WRITE that also completes the peer's next receive, with four bytes.
    #[inline]
    #[doc(alias("IBV_WR_RDMA_WRITE_WITH_IMM", "ibv_wr_rdma_write_imm", "imm_data"))]
    pub fn write_with_immediate(data: impl Into<Data<'a>>, remote: Remote, immediate: u32) -> Self {
        Self::new(Operation::write(remote, (Trailer::Immediate, immediate)), data)
    }

    /// A READ from the peer's memory into `target`.
    #[inline]
    #[doc(alias("IBV_WR_RDMA_READ", "ibv_wr_rdma_read"))]
    pub fn read(target: impl Into<Data<'a>>, remote: Remote) -> Self {
        Self::new(Operation::read(remote), target)
    }

    /// Sets the peer's aligned word to `swap` if it is `compare`. `target` gets its former value.
    #[inline]
    #[doc(alias("IBV_WR_ATOMIC_CMP_AND_SWP", "ibv_wr_atomic_cmp_swp"))]
    pub fn compare_swap(target: impl Into<Data<'a>>, remote: Remote, compare: u64, swap: u64) -> Self {
        Self::new(Operation::compare_swap(remote, compare, swap), target)
    }

    /// Adds to the peer's aligned word. `target` gets its former value.
    #[inline]
    #[doc(alias("IBV_WR_ATOMIC_FETCH_AND_ADD", "ibv_wr_atomic_fetch_add"))]
    pub fn fetch_add(target: impl Into<Data<'a>>, remote: Remote, add: u64) -> Self {
        Self::new(Operation::fetch_add(remote, add), target)
    }

    /// Writes the peer's aligned word in one indivisible store.
    #[doc(alias("IBV_WR_ATOMIC_WRITE", "ibv_wr_atomic_write"))]
    pub fn atomic_write(value: u64, remote: Remote) -> Self {
        Self::new(Operation::atomic_write(remote), Data::Word(value))
    }

    /// Completes once earlier WRITEs to this range are visible to every processor of the peer.
    #[doc(alias("ibv_wr_flush", "IBV_WR_FLUSH"))]
    pub fn flush(remote: Remote, bytes: u32) -> Self {
        Self::flush_as(remote, bytes, Feth(Feth::GLOBAL))
    }

    /// A FLUSH of any placement and selectivity.
    #[doc(hidden)]
    pub fn flush_as(remote: Remote, bytes: u32, feth: Feth) -> Self {
        Self::new(Operation::flush(remote, bytes, feth), &[])
    }

    /// Opens the window with this [key](crate::MemoryWindow::key) onto a range of a region that has
    /// `BIND_WINDOW`. Panics if the range reaches outside the region.
    #[doc(alias("IBV_WR_BIND_MW", "ibv_wr_bind_mw", "ibv_bind_mw"))]
    pub fn bind(key: u32, region: &MemoryRegion, range: impl RangeBounds<usize>, access: Access) -> Self {
        let (address, bytes) = region.locate(range);
        Self::bind_raw(key, region.key(), address, bytes as u64, access)
    }

    /// The same, with the region named by key. A type 1 window is revoked by a bind of no bytes.
    pub fn bind_raw(key: u32, region_key: u32, address: u64, length: u64, access: Access) -> Self {
        Self::new(Operation::bind(Bind { key, region_key, address, length, access }), &[])
    }

    /// Revokes a local type 2 window.
    #[doc(alias("IBV_WR_LOCAL_INV", "ibv_wr_local_inv"))]
    pub fn invalidate(key: u32) -> Self {
        Self::new(Operation::invalidate(key), &[])
    }

    /// Gives it other data, if its operation takes any from the caller.
    #[doc(hidden)]
    #[inline]
    pub fn with_data(self, data: Data<'a>) -> Self {
        let takes_data =
            !matches!(self.operation.opcode.kind, Kind::Unsupported | Kind::AtomicWrite | Kind::Flush);
        Self { data: if takes_data { data } else { self.data }, ..self }
    }

    /// Sets the id that its completion carries.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Asks for a completion on success too. It vouches for every request before it.
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub fn signaled(self) -> Self {
        Self { flags: self.flags | Flags::SIGNALED, ..self }
    }

    /// Wakes a peer that waits for solicited completions only.
    #[inline]
    #[doc(alias = "IBV_SEND_SOLICITED")]
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | Flags::SOLICITED, ..self }
    }

    /// Holds it back until earlier READs and atomics have completed.
    #[inline]
    #[doc(alias = "IBV_SEND_FENCE")]
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | Flags::FENCED, ..self }
    }

    /// Names the peer's shared receive queue, as every XRC request must.
    #[doc(hidden)]
    #[inline]
    pub fn to_srq(self, srq: u32) -> Self {
        Self { srq, ..self }
    }

    /// Addresses a datagram. For a multicast group the queue pair is [`Qpn::MULTICAST`].
    #[inline]
    #[doc(alias = "ibv_wr_set_ud_addr")]
    pub fn to(self, address: &'a AddressHandle, queue_pair: Qpn, queue_key: u32) -> Self {
        Self { destination: Some((address, queue_pair, queue_key)), ..self }
    }
}
