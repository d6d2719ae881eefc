//! The bytes of the management datagrams that the connection manager exchanges (InfiniBand 12.6, 12.11).
//!
//! Fields narrower than a byte share one named after all of them, most significant first.
#![allow(missing_docs)]

use zerocopy::byteorder::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The size of every management datagram.
pub const DATAGRAM_BYTES: usize = 256;
const BODY_BYTES: usize = DATAGRAM_BYTES - 24;

/// Base version 1, the communication management class, its version 2, and the method Send.
pub const PREAMBLE: [u8; 4] = [1, 7, 2, 3];

pub const REQ: u16 = 0x10;
pub const MRA: u16 = 0x11;
pub const REJ: u16 = 0x12;
pub const REP: u16 = 0x13;
pub const RTU: u16 = 0x14;
pub const DREQ: u16 = 0x15;
pub const DREP: u16 = 0x16;
pub const SIDR_REQ: u16 = 0x17;
pub const SIDR_REP: u16 = 0x18;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Mad {
    pub preamble: [u8; 4],
    pub status: U32,
    pub transaction: U64,
    pub attribute: U16,
    pub reserved: U16,
    /// In a REQ or a REP, the options of enhanced connection establishment.
    pub attribute_modifier: U32,
    pub body: [u8; BODY_BYTES],
}

const _: () = assert!(size_of::<Mad>() == DATAGRAM_BYTES);

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Req {
    pub sender: U32,
    pub vendor: U32,
    pub service_id: U64,
    pub guid: U64,
    pub reserved: U32,
    pub qkey: U32,
    pub qpn: [u8; 3],
    pub responder_resources: u8,
    pub local_eecn: [u8; 3],
    pub initiator_depth: u8,
    pub remote_eecn: [u8; 3],
    pub remote_timeout_transport_flow_control: u8,
    pub psn: [u8; 3],
    pub local_timeout_retry: u8,
    pub pkey: U16,
    pub mtu_rdc_rnr_retry: u8,
    pub retries_srq_extended_transport: u8,
    pub primary: PathRecord,
    pub alternate: PathRecord,
    pub ip: IpHeader,
    pub private_data: [u8; 56],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct PathRecord {
    pub lids: [U16; 2],
    pub sender_gid: [u8; 16],
    pub receiver_gid: [u8; 16],
    pub flow_label_rate: U32,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub service_level_subnet_local: u8,
    pub ack_timeout: u8,
}

/// What the IP connection service puts in front of a request's private data (annex A11).
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct IpHeader {
    pub version: u8,
    pub ip_version: u8,
    pub source_port: U16,
    pub source: [u8; 16],
    pub destination: [u8; 16],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct IdPair {
    pub sender: U32,
    pub receiver: U32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Mra {
    pub ids: IdPair,
    pub subject: u8,
    pub service_timeout: u8,
    pub private_data: [u8; 222],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Rej {
    pub ids: IdPair,
    pub subject: u8,
    pub detail_length: u8,
    pub reason: U16,
    pub detail: [u8; 8],
    pub further_detail: [u8; 64],
    pub private_data: [u8; 148],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Rep {
    pub ids: IdPair,
    pub qkey: U32,
    pub qpn: [u8; 3],
    pub vendor_high: u8,
    pub eecn: [u8; 3],
    pub vendor_middle: u8,
    pub psn: [u8; 3],
    pub vendor_low: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub ack_delay_failover_flow_control: u8,
    pub rnr_retry_srq: u8,
    pub guid: U64,
    pub private_data: [u8; 196],
}

/// RTU and DREP, which say nothing beyond their kind.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Confirmation {
    pub ids: IdPair,
    pub private_data: [u8; 224],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Dreq {
    pub ids: IdPair,
    pub receiver_qpn: [u8; 3],
    pub reserved: u8,
    pub private_data: [u8; 220],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct SidrReq {
    pub sender: U32,
    pub pkey: U16,
    pub reserved: U16,
    pub service_id: U64,
    pub ip: IpHeader,
    pub private_data: [u8; 180],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct SidrRep {
    pub receiver: U32,
    pub status: u8,
    pub detail_length_vendor: [u8; 3],
    pub qpn: [u8; 3],
    pub reserved: u8,
    pub service_id: U64,
    pub qkey: U32,
    pub detail: [u8; 72],
    pub private_data: [u8; 136],
}
