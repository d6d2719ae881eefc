//! The BTH and its extension headers (IBA 9.2, 9.3), read into and written from one plain value.

use zerocopy::byteorder::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::opcode::{BTH_BYTES, extension};
use super::{Kind, Malformed, Opcode, Psn, Qpn};
use crate::port::Frame;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Bth {
    /// The opcode, the flags and the partition. Written in parts, it would stall the ICRC's load of it.
    front: U32,
    /// The congestion bits, then the destination QP.
    destination: U32,
    /// The request for an acknowledgement, then the PSN.
    psn: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Deth {
    queue_key: U32,
    source: U32,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Reth {
    pub address: U64,
    pub key: U32,
    pub length: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AtomicEth {
    address: U64,
    key: U32,
    operand: U64,
    compare: U64,
}

const SOLICITED: u8 = 0x80;
/// With no alternate path a queue pair is always in the migrated state, and says so.
const MIGRATED: u8 = 0x40;
const PAD_SHIFT: u8 = 4;
const VERSION: u8 = 0x0f;
const ACK_REQUEST: u32 = 1 << 31;
const BACKWARD_CONGESTION: u32 = 1 << 30;
const DEFAULT_PARTITION: u16 = 0xffff;
const FULL_MEMBER: u16 = 0x8000;

impl Bth {
    /// The template of a run, whose packets differ only in what [`numbered`](Self::numbered) sets.
    #[inline]
    pub fn new(opcode: Opcode, destination: Qpn, solicited: bool, payload_bytes: usize) -> Self {
        let (migrated, congestion) =
            if opcode.kind == Kind::Congestion { (0, BACKWARD_CONGESTION) } else { (MIGRATED, 0) };
        let pad_bytes = (payload_bytes.wrapping_neg() % 4) as u8;
        let flags = if solicited { SOLICITED } else { 0 } | migrated | pad_bytes << PAD_SHIFT;
        Self {
            front: (u32::from(opcode.code) << 24 | u32::from(flags) << 16 | u32::from(DEFAULT_PARTITION))
                .into(),
            destination: (congestion | destination.get()).into(),
            psn: U32::ZERO,
        }
    }

    #[inline]
    pub fn numbered(self, psn: Psn, ack_request: bool) -> Self {
        Self { psn: (if ack_request { ACK_REQUEST } else { 0 } | psn.get()).into(), ..self }
    }

    /// Writes it at the start of `packet`, and returns the rest.
    #[inline]
    pub fn write(self, mut packet: &mut [u8]) -> &mut [u8] {
        put(&mut packet, self);
        packet
    }

    /// The one that `packet` starts with.
    #[inline]
    pub fn of(packet: &[u8]) -> Option<&Self> {
        Self::split(packet).map(|(bth, _)| bth)
    }

    /// The same, and the rest of the packet.
    #[inline]
    pub fn split(packet: &[u8]) -> Option<(&Self, &[u8])> {
        Self::ref_from_prefix(packet).ok()
    }

    #[inline]
    fn flags(&self) -> u8 {
        self.front.as_bytes()[1]
    }

    #[inline]
    pub fn is_solicited(&self) -> bool {
        self.flags() & SOLICITED != 0
    }

    #[inline]
    pub fn opcode(&self) -> Opcode {
        Opcode::from_code(self.front.as_bytes()[0])
    }

    #[inline]
    pub fn destination(&self) -> Qpn {
        Qpn::new(self.destination.get())
    }

    #[inline]
    pub fn psn(&self) -> Psn {
        Psn::new(self.psn.get())
    }

    #[inline]
    pub fn ack_request(&self) -> bool {
        self.psn.get() & ACK_REQUEST != 0
    }

    /// Checks the version, the partition and the size of its packet, and returns that of the payload.
    #[inline]
    pub fn payload_bytes(&self, packet_bytes: usize) -> Result<usize, Malformed> {
        if self.flags() & VERSION != 0 {
            return Err(Malformed::UnknownVersion);
        }
        if self.front.get() as u16 | FULL_MEMBER != DEFAULT_PARTITION {
            return Err(Malformed::WrongPartition);
        }
        let pad_bytes = usize::from(self.flags() >> PAD_SHIFT & 3);
        packet_bytes.checked_sub(self.opcode().header_bytes() + pad_bytes).ok_or(Malformed::Truncated)
    }
}

impl Reth {
    #[inline]
    pub fn new(Remote { address, key }: Remote, length: u32) -> Self {
        Self { address: address.into(), key: key.into(), length: length.into() }
    }

    #[inline]
    pub fn remote(&self) -> Remote {
        Remote { address: self.address.get(), key: self.key.get() }
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The address, as the peer's region or window counts it.
    pub address: u64,
    /// The remote key of that region or window.
    pub key: u32,
}

impl Remote {
    /// The place `bytes` further on.
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), key: self.key }
    }
}

/// Why a responder refuses a request (IBA 9.7.5.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

/// The verdict in an AETH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syndrome {
    /// Accepted. End-to-end credits are neither offered nor heeded: RNR covers the same ground.
    #[default]
    Ack,
    /// No receive was posted; try again after the time that this five-bit code stands for.
    ReceiverNotReady(u8),
    /// Refused.
    Nak(Nak),
    /// A code with no meaning on a reliable connection.
    Reserved,
}

impl Syndrome {
    const NO_CREDIT_COUNT: u8 = 0x1f;

    #[inline]
    pub(crate) fn from_code(code: u8) -> Self {
        match code {
            0x00..=0x1f => Self::Ack,
            0x20..=0x3f => Self::ReceiverNotReady(code & 0x1f),
            0x60 => Self::Nak(Nak::Sequence),
            0x61 => Self::Nak(Nak::InvalidRequest),
            0x62 => Self::Nak(Nak::RemoteAccess),
            0x63 => Self::Nak(Nak::RemoteOperation),
            _ => Self::Reserved,
        }
    }

    fn code(self) -> u8 {
        match self {
            Self::Ack => Self::NO_CREDIT_COUNT,
            Self::ReceiverNotReady(timer) => 0x20 | timer & 0x1f,
            Self::Nak(nak) => 0x60 | nak as u8,
            Self::Reserved => 0x40,
        }
    }
}

/// The acknowledgement header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Aeth {
    /// Whether it is an ACK, an RNR NAK or a NAK.
    pub syndrome: Syndrome,
    /// How many messages the responder has taken, modulo 2^24.
    pub msn: u32,
}

impl Aeth {
    #[inline]
    pub(crate) fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.syndrome.code()) << 24 | self.msn << 8 >> 8).to_be_bytes()
    }
}

/// The FLUSH header: what is to become of earlier WRITEs, and of which.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feth(pub u8);

impl Feth {
    /// A placement: they are visible to all that reads the responder's memory.
    pub const GLOBAL: u8 = 1;
    /// A placement: they outlast a loss of power.
    pub const PERSISTENT: u8 = 1 << 1;
    /// The selectivity that means the whole region, whatever range the RETH names.
    pub const WHOLE_REGION: u8 = 1 << 4;
    /// Four bits of placements and two of selectivity. The rest of the header's word is reserved.
    const BITS: u8 = 0x3f;

    /// Whether it has a placement, and nothing that is reserved.
    pub fn is_valid(self) -> bool {
        const PLACEMENTS: u8 = Feth::GLOBAL | Feth::PERSISTENT;
        self.has(PLACEMENTS) && !self.has(!(PLACEMENTS | Self::WHOLE_REGION))
    }

    /// Whether it has any of these bits.
    pub fn has(self, bits: u8) -> bool {
        self.0 & bits != 0
    }
}

/// Every transport header of one packet. Fields that the opcode does not carry are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the packet is.
    pub opcode: Opcode,
    /// The queue pair that it goes to.
    pub destination: Qpn,
    /// A response has that of the request packet that it answers.
    pub psn: Psn,
    /// Whether its receive completion should raise a solicited event.
    pub solicited: bool,
    /// Whether the requester wants it acknowledged.
    pub ack_request: bool,
    /// RETH and AtomicETH: the target.
    pub remote: Remote,
    /// RETH: the length of the whole message.
    pub message_bytes: u32,
    /// AtomicETH: the value to add or swap in. AtomicAckETH: the value found.
    pub operand: u64,
    /// AtomicETH: the value to compare with.
    pub compare: u64,
    /// AETH: in ACKs, NAKs, and all responses but the middle ones of a READ.
    pub aeth: Aeth,
    /// FETH: only in a FLUSH.
    pub feth: Feth,
    /// ImmDt or IETH.
    pub trailer: u32,
    /// DETH: the Q_Key.
    pub queue_key: u32,
    /// DETH: the sending queue pair.
    pub source: Qpn,
    /// XRCETH: the number of the shared receive queue, in 24 bits.
    pub srq: u32,
}

#[inline]
fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

#[inline]
fn put<T: IntoBytes + Immutable>(bytes: &mut &mut [u8], value: T) {
    let (room, rest) = std::mem::take(bytes).split_at_mut(size_of::<T>());
    room.copy_from_slice(value.as_bytes());
    *bytes = rest;
}

impl Header {
    /// A header with nothing but the BTH filled in.
    #[inline]
    pub fn new(opcode: Opcode, destination: Qpn, psn: Psn) -> Self {
        Self {
            opcode,
            destination,
            psn,
            solicited: false,
            ack_request: false,
            remote: Remote::default(),
            message_bytes: 0,
            operand: 0,
            compare: 0,
            aeth: Aeth::default(),
            feth: Feth::default(),
            trailer: 0,
            queue_key: 0,
            source: Qpn::default(),
            srq: 0,
        }
    }

    /// Parses a packet from its BTH through its padding, into its headers and its payload.
    #[inline]
    pub fn read(packet: Frame<'_>) -> Result<(Self, Frame<'_>), Malformed> {
        // A copy, since another process may be rewriting the packet.
        let bth = *Bth::of(packet.head).ok_or(Malformed::Truncated)?;
        let (opcode, payload_bytes) = (bth.opcode(), bth.payload_bytes(packet.len())?);
        let mut header = Self {
            solicited: bth.is_solicited(),
            ack_request: bth.ack_request(),
            ..Self::new(opcode, bth.destination(), bth.psn())
        };
        if opcode.extensions != 0 {
            header.read_extensions(&packet.head[BTH_BYTES..]).ok_or(Malformed::Truncated)?;
        }
        Ok((header, packet.slice(opcode.header_bytes()..opcode.header_bytes() + payload_bytes)))
    }

    /// `None` if `bytes` end too soon. Inlined, it would have every field take a register or a spill,
    /// whatever the opcode.
    #[inline(never)]
    fn read_extensions(&mut self, mut bytes: &[u8]) -> Option<()> {
        let (bytes, opcode) = (&mut bytes, self.opcode);
        if opcode.has(extension::DETH) {
            let deth: Deth = take(bytes)?;
            (self.queue_key, self.source) = (deth.queue_key.get(), Qpn::new(deth.source.get()));
        }
        if opcode.has(extension::XRCETH) {
            self.srq = take::<U32>(bytes)?.get() << 8 >> 8;
        }
        if opcode.has(extension::FETH) {
            self.feth = Feth(take::<U32>(bytes)?.get() as u8 & Feth::BITS);
        }
        if opcode.has(extension::RETH) {
            let reth: Reth = take(bytes)?;
            (self.remote, self.message_bytes) = (reth.remote(), reth.length.get());
        }
        if opcode.has(extension::ATOMIC) {
            let atomic: AtomicEth = take(bytes)?;
            self.remote = Remote { address: atomic.address.get(), key: atomic.key.get() };
            (self.operand, self.compare) = (atomic.operand.get(), atomic.compare.get());
        }
        if opcode.has(extension::AETH) {
            let word = take::<U32>(bytes)?.get();
            self.aeth = Aeth { syndrome: Syndrome::from_code((word >> 24) as u8), msn: word << 8 >> 8 };
        }
        if opcode.has(extension::ATOMIC_ACK) {
            self.operand = take::<U64>(bytes)?.get();
        }
        if opcode.has(extension::TRAILER) {
            self.trailer = take::<U32>(bytes)?.get();
        }
        (!opcode.has(extension::RESERVED) || bytes.len() >= 16).then_some(())
    }

    /// Writes to the start of `bytes`, which must hold [`Opcode::header_bytes`].
    #[inline]
    pub(super) fn write(&self, mut bytes: &mut [u8], payload_bytes: usize) {
        let (bytes, opcode) = (&mut bytes, self.opcode);
        let bth = Bth::new(opcode, self.destination, self.solicited, payload_bytes);
        put(bytes, bth.numbered(self.psn, self.ack_request));
        if opcode.extensions == 0 {
            return;
        }
        let (address, key) = (self.remote.address.into(), self.remote.key.into());
        if opcode.has(extension::DETH) {
            put(bytes, Deth { queue_key: self.queue_key.into(), source: self.source.get().into() });
        }
        if opcode.has(extension::XRCETH) {
            put(bytes, U32::new(self.srq << 8 >> 8));
        }
        if opcode.has(extension::FETH) {
            put(bytes, U32::new(self.feth.0.into()));
        }
        if opcode.has(extension::RETH) {
            put(bytes, Reth::new(self.remote, self.message_bytes));
        }
        if opcode.has(extension::ATOMIC) {
            put(
                bytes,
                AtomicEth { address, key, operand: self.operand.into(), compare: self.compare.into() },
            );
        }
        if opcode.has(extension::AETH) {
            put(bytes, self.aeth.to_bytes());
        }
        if opcode.has(extension::ATOMIC_ACK) {
            put(bytes, U64::new(self.operand));
        }
        if opcode.has(extension::TRAILER) {
            put(bytes, U32::new(self.trailer));
        }
        if opcode.has(extension::RESERVED) {
            put(bytes, [0u8; 16]);
        }
    }
}
