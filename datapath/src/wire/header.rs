//! The BTH and its extension headers (IBA 9.2, 9.3), read into and written from one plain value.

use zerocopy::byteorder::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::opcode::{BTH_BYTES, extension};
use super::{Kind, Malformed, Opcode, Psn, Qpn};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Bth {
    opcode: u8,
    flags: u8,
    partition: U16,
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

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Reth {
    address: U64,
    key: U32,
    length: U32,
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

    fn from_code(code: u8) -> Self {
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
    /// The verdict.
    pub syndrome: Syndrome,
    /// How many messages the responder has taken, modulo 2^24.
    pub msn: u32,
}

/// Every transport header of one packet. Fields that the opcode does not carry are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the packet is.
    pub opcode: Opcode,
    /// The queue pair that it goes to.
    pub destination: Qpn,
    /// Its sequence number.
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
    /// AETH.
    pub aeth: Aeth,
    /// ImmDt or IETH.
    pub trailer: u32,
    /// DETH: the Q_Key.
    pub queue_key: u32,
    /// DETH: the sending queue pair.
    pub source: Qpn,
}

#[inline(always)]
fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

#[inline(always)]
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
            trailer: 0,
            queue_key: 0,
            source: Qpn::default(),
        }
    }

    /// Reads a BTH, and how many bytes pad the payload.
    #[inline(always)]
    pub(super) fn from_bth(bytes: &[u8; BTH_BYTES]) -> Result<(Self, usize), Malformed> {
        let bth: &Bth = zerocopy::transmute_ref!(bytes);
        if bth.flags & VERSION != 0 {
            return Err(Malformed::UnknownVersion);
        }
        if bth.partition.get() | FULL_MEMBER != DEFAULT_PARTITION {
            return Err(Malformed::WrongPartition);
        }
        let header = Self {
            solicited: bth.flags & SOLICITED != 0,
            ack_request: bth.psn.get() & ACK_REQUEST != 0,
            ..Self::new(
                Opcode::from_code(bth.opcode),
                Qpn::new(bth.destination.get()),
                Psn::new(bth.psn.get()),
            )
        };
        Ok((header, usize::from(bth.flags >> PAD_SHIFT & 3)))
    }

    /// Fills in the rest from what follows the BTH; `None` if that ends too soon. Inlined, it would
    /// have every field take a register or a spill, whatever the opcode.
    #[inline(never)]
    pub(super) fn read_extensions(&mut self, mut bytes: &[u8]) -> Option<()> {
        let (bytes, opcode) = (&mut bytes, self.opcode);
        if opcode.has(extension::DETH) {
            let deth: Deth = take(bytes)?;
            (self.queue_key, self.source) = (deth.queue_key.get(), Qpn::new(deth.source.get()));
        }
        if opcode.has(extension::RETH) {
            let reth: Reth = take(bytes)?;
            self.remote = Remote { address: reth.address.get(), key: reth.key.get() };
            self.message_bytes = reth.length.get();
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
        Some(())
    }

    /// Writes to the start of `bytes`, which must hold [`Opcode::header_bytes`].
    #[inline(always)]
    pub(super) fn write(&self, mut bytes: &mut [u8], pad_bytes: usize) {
        let (bytes, opcode) = (&mut bytes, self.opcode);
        let (migrated, congestion) =
            if opcode.kind == Kind::Congestion { (0, BACKWARD_CONGESTION) } else { (MIGRATED, 0) };
        let bth = Bth {
            opcode: opcode.code,
            flags: if self.solicited { SOLICITED } else { 0 } | migrated | (pad_bytes as u8) << PAD_SHIFT,
            partition: DEFAULT_PARTITION.into(),
            destination: (congestion | self.destination.get()).into(),
            psn: (if self.ack_request { ACK_REQUEST } else { 0 } | self.psn.get()).into(),
        };
        put(bytes, bth);
        if opcode.extensions == 0 {
            return;
        }
        let (address, key) = (self.remote.address.into(), self.remote.key.into());
        if opcode.has(extension::DETH) {
            put(bytes, Deth { queue_key: self.queue_key.into(), source: self.source.get().into() });
        }
        if opcode.has(extension::RETH) {
            put(bytes, Reth { address, key, length: self.message_bytes.into() });
        }
        if opcode.has(extension::ATOMIC) {
            put(
                bytes,
                AtomicEth { address, key, operand: self.operand.into(), compare: self.compare.into() },
            );
        }
        if opcode.has(extension::AETH) {
            put(bytes, U32::new(u32::from(self.aeth.syndrome.code()) << 24 | self.aeth.msn << 8 >> 8));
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
