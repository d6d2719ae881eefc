//! One table says what every opcode means and which headers follow its BTH (IBA 9.2.1, 9.3).

use std::fmt;

/// The transport service of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Service {
    /// RC: every operation, acknowledged and in order.
    ReliableConnected = 0x00,
    /// UC: sends and writes; a message that loses a packet is dropped.
    UnreliableConnected = 0x20,
    /// UD: sends of one packet, to any address.
    UnreliableDatagram = 0x60,
    /// XRC's sending end: as RC, but each request names a shared receive queue of the peer's.
    #[doc(hidden)]
    XrcInitiator = 0xa0,
    /// XRC's receiving end, which only responds.
    #[doc(hidden)]
    XrcTarget = 0xa1,
}

impl Service {
    /// Whether its requests are acknowledged.
    #[inline]
    pub const fn is_reliable(self) -> bool {
        !matches!(self, Self::UnreliableConnected | Self::UnreliableDatagram)
    }

    /// The top three bits of its opcodes.
    const fn bits(self) -> u8 {
        self as u8 & SERVICE_BITS
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReliableConnected => "RC",
            Self::UnreliableConnected => "UC",
            Self::UnreliableDatagram => "UD",
            Self::XrcInitiator => "XRC_SEND",
            Self::XrcTarget => "XRC_RECV",
        })
    }
}

/// What a packet asks for or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    AtomicWrite,
    Flush,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
    /// A congestion notification packet (RoCEv2 annex A17.9.3).
    Congestion,
    /// A code that is reserved, or whose operation xroce lacks.
    Unsupported,
}

impl Kind {
    /// Whether a request of this kind is answered by an ACK, and not by a response of its own.
    pub const fn is_acknowledged(self) -> bool {
        matches!(self, Self::Send | Self::Write)
    }

    const fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::Acknowledge | Self::AtomicAcknowledge)
    }

    /// Whether a request of this kind brings data back.
    pub const fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::CompareSwap | Self::FetchAdd)
    }
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Position {
    Middle,
    First,
    Last,
    Only,
}

impl Position {
    /// The place of a packet that starts or ends its message, or both, or neither.
    pub const fn new(starts: bool, ends: bool) -> Self {
        match (starts, ends) {
            (false, false) => Self::Middle,
            (true, false) => Self::First,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    /// Whether a message begins here.
    pub const fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    /// Whether a message ends here.
    pub const fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// The four bytes that a message's last packet may carry beside its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trailer {
    /// The payload alone.
    None,
    /// Immediate data, for the receive completion.
    Immediate,
    /// A key that the responder is to invalidate.
    Invalidate,
}

impl Trailer {
    /// No trailer, with its value.
    pub const NONE: (Self, u32) = (Self::None, 0);
}

/// The extension headers, as bits in the order that they take on the wire.
pub(super) mod extension {
    pub const DETH: u16 = 1 << 0;
    pub const XRCETH: u16 = 1 << 1;
    pub const FETH: u16 = 1 << 2;
    pub const RETH: u16 = 1 << 3;
    pub const ATOMIC: u16 = 1 << 4;
    pub const AETH: u16 = 1 << 5;
    pub const ATOMIC_ACK: u16 = 1 << 6;
    pub const TRAILER: u16 = 1 << 7;
    pub const RESERVED: u16 = 1 << 8;
    pub const BYTES: [u8; 9] = [8, 4, 4, 16, 28, 4, 8, 4, 16];
}

pub(super) const BTH_BYTES: usize = 12;

/// The first byte of the BTH, with its row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(align(8))]
pub struct Opcode {
    /// The byte on the wire.
    pub code: u8,
    /// What the packet asks for or answers.
    pub kind: Kind,
    /// Its place in the message.
    pub position: Position,
    /// What it carries beside the payload.
    pub trailer: Trailer,
    pub(super) extensions: u16,
    header_bytes: u8,
}

/// The reliable opcodes that have fast paths.
pub(crate) mod code {
    pub const SEND_MIDDLE: u8 = 0x01;
    pub const SEND_ONLY: u8 = 0x04;
    pub const SEND_ONLY_WITH_IMMEDIATE: u8 = 0x05;
    pub const WRITE_MIDDLE: u8 = 0x07;
    pub const WRITE_ONLY: u8 = 0x0a;
    pub const READ_RESPONSE_MIDDLE: u8 = 0x0e;
    pub const ACKNOWLEDGE: u8 = 0x11;
}

/// The reliable service's rows. UC uses the sends and writes, and UD the sends of one packet. XRC uses all, with an
/// XRCETH in every packet of a request.
const OPERATIONS: [(u8, Kind, Position, Trailer, u16); 25] = {
    use extension::{AETH, ATOMIC, ATOMIC_ACK, FETH, RETH};
    use {Kind::*, Position::*, Trailer::*};
    [
        (0x00, Send, First, None, 0),
        (0x01, Send, Middle, None, 0),
        (0x02, Send, Last, None, 0),
        (0x03, Send, Last, Immediate, 0),
        (0x04, Send, Only, None, 0),
        (0x05, Send, Only, Immediate, 0),
        (0x06, Write, First, None, RETH),
        (0x07, Write, Middle, None, 0),
        (0x08, Write, Last, None, 0),
        (0x09, Write, Last, Immediate, 0),
        (0x0a, Write, Only, None, RETH),
        (0x0b, Write, Only, Immediate, RETH),
        (0x0c, Read, Only, None, RETH),
        (0x0d, ReadResponse, First, None, AETH),
        (0x0e, ReadResponse, Middle, None, 0),
        (0x0f, ReadResponse, Last, None, AETH),
        (0x10, ReadResponse, Only, None, AETH),
        (0x11, Acknowledge, Only, None, AETH),
        (0x12, AtomicAcknowledge, Only, None, AETH | ATOMIC_ACK),
        (0x13, CompareSwap, Only, None, ATOMIC),
        (0x14, FetchAdd, Only, None, ATOMIC),
        (0x16, Send, Last, Invalidate, 0),
        (0x17, Send, Only, Invalidate, 0),
        (0x1c, Flush, Only, None, FETH | RETH),
        (0x1d, AtomicWrite, Only, None, RETH),
    ]
};

const CNP: u8 = 0x81;
const SERVICE_BITS: u8 = 0xe0;

static BY_CODE: [Opcode; 256] = {
    let mut table = [Opcode::row(0, Kind::Unsupported, Position::Only, Trailer::None, 0); 256];
    let mut code = 0;
    while code < table.len() {
        table[code].code = code as u8;
        code += 1;
    }
    let mut row = 0;
    while row < OPERATIONS.len() {
        let (code, kind, position, trailer, extensions) = OPERATIONS[row];
        table[code as usize] = Opcode::row(code, kind, position, trailer, extensions);
        let xrceth = if kind.is_response() { 0 } else { extension::XRCETH };
        let xrc = code | Service::XrcInitiator.bits();
        table[xrc as usize] = Opcode::row(xrc, kind, position, trailer, extensions | xrceth);
        if code <= 0x0b {
            let code = code | Service::UnreliableConnected.bits();
            table[code as usize] = Opcode::row(code, kind, position, trailer, extensions);
        }
        if code == 0x04 || code == 0x05 {
            let code = code | Service::UnreliableDatagram.bits();
            table[code as usize] = Opcode::row(code, kind, position, trailer, extension::DETH);
        }
        row += 1;
    }
    table[CNP as usize] =
        Opcode::row(CNP, Kind::Congestion, Position::Only, Trailer::None, extension::RESERVED);
    table
};

/// The low five bits of each code, by kind, position and trailer.
static BY_MEANING: [[[u8; 3]; 4]; Kind::Unsupported as usize + 1] = {
    let mut table = [[[!SERVICE_BITS; 3]; 4]; Kind::Unsupported as usize + 1];
    let mut row = 0;
    while row < OPERATIONS.len() {
        let (code, kind, position, trailer, _) = OPERATIONS[row];
        table[kind as usize][position as usize][trailer as usize] = code;
        row += 1;
    }
    table
};

impl Opcode {
    const fn row(code: u8, kind: Kind, position: Position, trailer: Trailer, mut extensions: u16) -> Self {
        if !matches!(trailer, Trailer::None) {
            extensions |= extension::TRAILER;
        }
        let (mut header_bytes, mut bit) = (BTH_BYTES as u8, 0);
        while bit < extension::BYTES.len() {
            header_bytes += (extensions >> bit & 1) as u8 * extension::BYTES[bit];
            bit += 1;
        }
        Self { code, kind, position, trailer, extensions, header_bytes }
    }

    /// The row of a byte from the wire.
    #[inline]
    pub fn from_code(code: u8) -> Self {
        BY_CODE[usize::from(code)]
    }

    /// The opcode with this meaning; its kind is [`Kind::Unsupported`] if there is none.
    #[inline]
    pub fn new(service: Service, kind: Kind, position: Position, trailer: Trailer) -> Self {
        Self::from_code(service.bits() | BY_MEANING[kind as usize][position as usize][trailer as usize])
    }

    /// The reliable service's opcode for a message of one packet and no trailer.
    #[inline]
    pub fn reliable(kind: Kind) -> Self {
        Self::new(Service::ReliableConnected, kind, Position::Only, Trailer::None)
    }

    /// The opcode of a reliable service's ACKs and NAKs.
    #[inline]
    pub fn acknowledge(service: Service) -> Self {
        Self::from_code(service.bits() | code::ACKNOWLEDGE)
    }

    /// The opcode of a congestion notification.
    pub fn congestion() -> Self {
        Self::from_code(CNP)
    }

    /// Whether the opcode is in this service's range.
    #[inline]
    pub fn belongs_to(self, service: Service) -> bool {
        self.code & SERVICE_BITS == service.bits()
    }

    /// Whether a queue pair of this service has a role that takes it.
    #[inline]
    pub(crate) fn is_taken_by(self, service: Service) -> bool {
        self.belongs_to(service) && (service != Service::XrcInitiator || self.is_response())
    }

    /// Whether the packet goes from a responder to a requester.
    #[inline]
    pub fn is_response(self) -> bool {
        self.kind.is_response()
    }

    /// The size of the BTH and its extensions.
    #[inline]
    pub fn header_bytes(self) -> usize {
        usize::from(self.header_bytes)
    }

    /// The size of a packet from its BTH through its padding.
    #[inline]
    pub fn packet_bytes(self, payload_bytes: usize) -> usize {
        self.header_bytes() + ((payload_bytes + 3) & !3)
    }

    #[inline]
    pub(crate) fn has_reth(self) -> bool {
        self.has(extension::RETH)
    }

    #[inline]
    pub(crate) fn has_xrceth(self) -> bool {
        self.has(extension::XRCETH)
    }

    #[inline]
    pub(super) fn has(self, extension: u16) -> bool {
        self.extensions & extension != 0
    }
}
