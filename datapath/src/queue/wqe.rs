//! Work queue entries of a send queue, compiled when they are posted into what the wire needs of them.

use std::mem::offset_of;
use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use super::completion::CompletionKind;
use super::ring::{Consumer, Producer, ring};
use crate::memory::{Access, Bind, PostedFrames, Slice};
use crate::path::Path;
use crate::wire::{Feth, Kind, Mtu, Opcode, Position, Qpn, Remote, Reth, Service, Trailer};

/// What a request does, in the terms of its packets.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// How its completion names it.
    pub kind: CompletionKind,
    /// That of a reliable message of one packet. An operation that sends none has none of the wire's.
    pub opcode: Opcode,
    /// A [`Remote`] has a hole, and copying around that stalls each post.
    address: u64,
    key: u32,
    trailer: u32,
    operands: [u64; 2],
}

#[allow(missing_docs)]
impl Operation {
    #[inline]
    fn new(kind: CompletionKind, wire: Kind, remote: Remote, trailer: (Trailer, u32)) -> Self {
        let opcode = Opcode::new(Service::ReliableConnected, wire, Position::Only, trailer.0);
        Self { kind, opcode, address: remote.address, key: remote.key, trailer: trailer.1, operands: [0; 2] }
    }

    #[inline]
    pub fn send(trailer: (Trailer, u32)) -> Self {
        Self::new(CompletionKind::Send, Kind::Send, Remote::default(), trailer)
    }

    #[inline]
    pub fn write(remote: Remote, trailer: (Trailer, u32)) -> Self {
        Self::new(CompletionKind::Write, Kind::Write, remote, trailer)
    }

    #[inline]
    pub fn read(remote: Remote) -> Self {
        Self::new(CompletionKind::Read, Kind::Read, remote, Trailer::NONE)
    }

    #[inline]
    pub fn compare_swap(remote: Remote, compare: u64, swap: u64) -> Self {
        let operation = Self::new(CompletionKind::CompareSwap, Kind::CompareSwap, remote, Trailer::NONE);
        Self { operands: [swap, compare], ..operation }
    }

    #[inline]
    pub fn fetch_add(remote: Remote, add: u64) -> Self {
        Self {
            operands: [add, 0],
            ..Self::new(CompletionKind::FetchAdd, Kind::FetchAdd, remote, Trailer::NONE)
        }
    }

    pub fn atomic_write(remote: Remote) -> Self {
        Self::new(CompletionKind::AtomicWrite, Kind::AtomicWrite, remote, Trailer::NONE)
    }

    /// [`Wqe::flush`] reads it back.
    pub fn flush(remote: Remote, bytes: u32, feth: Feth) -> Self {
        let operation = Self::new(CompletionKind::Flush, Kind::Flush, remote, Trailer::NONE);
        Self { operands: [bytes.into(), feth.0.into()], ..operation }
    }

    pub fn invalidate(key: u32) -> Self {
        Self::new(CompletionKind::Invalidate, Kind::Unsupported, Remote { address: 0, key }, Trailer::NONE)
    }

    /// [`Wqe::bind`] reads it back.
    pub fn bind(Bind { key, region_key, address, length, access }: Bind) -> Self {
        let (window, region) = (Remote { address, key }, (Trailer::None, region_key));
        let operation = Self::new(CompletionKind::Bind, Kind::Unsupported, window, region);
        Self { operands: [length, access.bits().into()], ..operation }
    }

    /// Whether the service has this operation.
    #[inline]
    pub fn suits(&self, service: Service) -> bool {
        let Opcode { kind, trailer, .. } = self.opcode;
        match service {
            Service::ReliableConnected | Service::XrcInitiator => true,
            Service::XrcTarget => false,
            _ if trailer == Trailer::Invalidate => false,
            Service::UnreliableConnected => matches!(kind, Kind::Send | Kind::Write | Kind::Unsupported),
            Service::UnreliableDatagram => kind == Kind::Send,
        }
    }
}

bitflags::bitflags! {
    /// What a poster asks of a WQE, and what compiling it found.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// Success yields a completion.
        const SIGNALED = 1;
        /// The receiver gets a solicited event.
        const SOLICITED = 1 << 1;
        /// It waits for earlier READs and atomics.
        const FENCED = 1 << 2;
        /// Its data was copied when it was posted.
        const INLINE = 1 << 3;
        /// It has an [`Attachment`].
        const ATTACHED = 1 << 4;
        /// A SEND or WRITE with one SGE at most, no fence and no attachment, which the fast path can send.
        const SIMPLE = 1 << 5;
    }
}

/// What a WQE keeps alive.
#[derive(Debug)]
pub enum Attachment {
    /// Where a datagram goes.
    Destination {
        /// The way to its host.
        path: Arc<Path>,
        /// The queue pair there.
        queue_pair: Qpn,
        /// The key that it expects. With the top bit set, the sender's own is used (IBA 10.2.5).
        queue_key: u32,
    },
    /// The lent frames that hold the message, in place of any SGEs.
    Frames(PostedFrames),
}

/// Where a message's bytes are.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// In registered memory.
    Sges(&'a [Slice]),
    /// Copied when the request is posted.
    Inline(&'a [u8]),
}

/// One work request. Its first cache line is plain data, and all that a SEND, WRITE or READ touches.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Wqe {
    pub(crate) id: u64,
    pub(crate) reth: Reth,
    /// Its only SGE, or as many inline bytes. Anything longer lies in the slot's spare bytes.
    pub(crate) sge: Slice,
    pub(crate) opcode: Opcode,
    /// The size of the message.
    pub(crate) bytes: u32,
    /// The PSNs that it takes.
    pub(crate) packets: u32,
    pub(crate) trailer: u32,
    pub(crate) flags: Flags,
    sges: u8,
    pub(crate) kind: CompletionKind,
    /// The value to add or swap in, and that to compare with.
    pub(crate) operands: [u64; 2],
    /// The shared receive queue that it names. Only XRC sets or reads it.
    pub srq: u32,
    attachment: Option<Attachment>,
}

const _: () = assert!(offset_of!(Wqe, operands) == 64 && size_of::<Wqe>() == 128);

impl Default for Wqe {
    fn default() -> Self {
        let Operation { kind, opcode, trailer, operands, .. } = Operation::send(Trailer::NONE);
        let (id, reth, sge, bytes, packets, flags, sges, srq, attachment) = Default::default();
        Self { id, reth, sge, opcode, bytes, packets, trailer, flags, sges, kind, operands, srq, attachment }
    }
}

/// A request that has passed the poster's checks.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Request<'a> {
    pub id: u64,
    pub operation: &'a Operation,
    pub flags: Flags,
    pub payload: Payload<'a>,
    /// The size of the message.
    pub bytes: u32,
}

impl Wqe {
    /// Compiles a request over the one that last had this slot. Most of it folds away where the
    /// payload's form is known.
    #[inline(always)]
    pub fn compile(&mut self, spare: &mut [u8], request: Request<'_>, mtu: Mtu) {
        let Request { id, operation, mut flags, payload, bytes } = request;
        let Operation { kind, opcode, address, key, trailer, operands } = *operation;
        let remote = Remote { address, key };
        if self.flags.contains(Flags::ATTACHED) {
            self.attachment = None;
        }
        let is_pushed = matches!(kind, CompletionKind::Send | CompletionKind::Write);
        flags.set(Flags::SIMPLE, is_pushed && !flags.contains(Flags::FENCED));
        self.sges = match payload {
            Payload::Sges(&[sge]) => {
                self.sge = sge;
                1
            }
            Payload::Sges(sges) => {
                spare[..size_of_val(sges)].copy_from_slice(sges.as_bytes());
                flags.set(Flags::SIMPLE, flags.contains(Flags::SIMPLE) && sges.is_empty());
                sges.len() as u8
            }
            Payload::Inline(data) => {
                let room = if data.len() <= size_of::<Slice>() { self.sge.as_mut_bytes() } else { spare };
                room[..data.len()].copy_from_slice(data);
                flags |= Flags::INLINE;
                0
            }
        };
        (self.id, self.reth, self.opcode, self.trailer) = (id, Reth::new(remote, bytes), opcode, trailer);
        (self.bytes, self.packets, self.flags, self.kind) = (bytes, mtu.packets(bytes), flags, kind);
        if !is_pushed && kind != CompletionKind::Read {
            (self.operands, self.packets) = (operands, (opcode.kind != Kind::Unsupported).into());
        }
    }

    /// Adds to what was compiled.
    #[inline]
    pub fn attach(&mut self, attachment: Attachment) {
        (self.attachment, self.flags) = (Some(attachment), (self.flags | Flags::ATTACHED) - Flags::SIMPLE);
    }

    #[inline]
    pub(crate) fn attachment(&self) -> Option<&Attachment> {
        self.flags.contains(Flags::ATTACHED).then_some(self.attachment.as_ref()).flatten()
    }

    #[inline]
    pub(crate) fn frames(&self) -> Option<&PostedFrames> {
        if let Some(Attachment::Frames(frames)) = self.attachment() { Some(frames) } else { None }
    }

    #[inline]
    pub(crate) fn is_signaled(&self) -> bool {
        self.flags.contains(Flags::SIGNALED)
    }

    /// Whether it sends no packet.
    #[inline]
    pub(crate) fn is_local(&self) -> bool {
        self.packets == 0
    }

    /// Whether only its own response completes it, and no later ACK.
    #[inline]
    pub(crate) fn needs_response(&self) -> bool {
        self.opcode.kind.fetches() || matches!(self.opcode.kind, Kind::AtomicWrite | Kind::Flush)
    }

    /// Whether it can leave behind the WQE before it with no ACK in between. One that needs a response may not fit
    /// the window until everything before it is acknowledged.
    #[inline]
    pub(crate) fn follows_at_once(&self) -> bool {
        !self.is_local() && !self.needs_response()
    }

    /// The length of the range, and the header.
    pub(crate) fn flush(&self) -> (u32, Feth) {
        (self.operands[0] as u32, Feth(self.operands[1] as u8))
    }

    pub(crate) fn bind(&self) -> Bind {
        let (Remote { address, key }, [length, access]) = (self.reth.remote(), self.operands);
        Bind {
            key,
            region_key: self.trailer,
            address,
            length,
            access: Access::from_bits_retain(access as u32),
        }
    }

    #[inline]
    pub(crate) fn payload<'a>(&'a self, spare: &'a [u8]) -> Payload<'a> {
        match self.sges {
            _ if self.flags.contains(Flags::INLINE) => Payload::Inline(self.inline(spare)),
            1 => Payload::Sges(std::slice::from_ref(&self.sge)),
            count => Payload::Sges(sges(spare, count)),
        }
    }

    #[inline]
    pub(crate) fn inline<'a>(&'a self, spare: &'a [u8]) -> &'a [u8] {
        self.sge.as_bytes().get(..self.bytes as usize).unwrap_or_else(|| &spare[..self.bytes as usize])
    }
}

#[inline]
pub(super) fn sges(spare: &[u8], count: u8) -> &[Slice] {
    <[Slice]>::ref_from_prefix_with_elems(spare, count.into())
        .expect("slots are aligned and sized for their SGEs")
        .0
}

/// A send queue for WQEs up to these sizes.
pub fn send_queue(depth: u32, max_sges: u32, max_inline_bytes: u32) -> (Producer<Wqe>, Consumer<Wqe>) {
    let longest = (max_sges as usize * size_of::<Slice>()).max(max_inline_bytes as usize);
    ring(depth, if longest > size_of::<Slice>() { longest } else { 0 })
}
