//! Messages to bytes and back. Decoding accepts any bytes, and ignores what xroce has no use for:
//! alternate paths, and the private data of messages that rdma_cm gives none.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use xroce_datapath::wire::{Gid, Mtu, Psn, Qpn};
use xroce_share::mad_layout::{self as layout, DATAGRAM_BYTES};
use zerocopy::{FromBytes, FromZeros, transmute};

use super::mad::{
    Addressing, Body, CommunicationId, Detail, Ece, Ids, LookupStatus, Mad, Offer, PortSpace, Rej,
    RejectReason, Rep, Req, Route, SidrRep, SidrReq, Subject, Timeout,
};

const DEFAULT_PKEY: u16 = 0xffff;
/// RoCE has no LIDs, and Linux writes the permissive one.
const PERMISSIVE_LID: u16 = 0xffff;

impl Mad {
    /// `None` unless `bytes` is a well-formed message of a kind that xroce takes part in.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mad = layout::Mad::ref_from_bytes(bytes).ok().filter(|mad| mad.preamble == layout::PREAMBLE)?;
        let confirmed = || {
            let confirmation: layout::Confirmation = transmute!(mad.body);
            confirmation.ids.into()
        };
        let body = match mad.attribute.get() {
            layout::REQ => Body::Req(Req::decode(transmute!(mad.body), mad.attribute_modifier.get())?),
            layout::MRA => {
                let mra: layout::Mra = transmute!(mad.body);
                let service_timeout = Timeout(mra.service_timeout >> 3);
                Body::Mra { ids: mra.ids.into(), subject: Subject::decode(mra.subject), service_timeout }
            }
            layout::REJ => Body::Rej(Rej::decode(transmute!(mad.body))),
            layout::REP => Body::Rep(Rep::decode(transmute!(mad.body), mad.attribute_modifier.get())),
            layout::RTU => Body::Rtu { ids: confirmed() },
            layout::DREQ => {
                let dreq: layout::Dreq = transmute!(mad.body);
                let receiver_queue_pair = Qpn::new(from_24(dreq.receiver_qpn));
                Body::Dreq { ids: dreq.ids.into(), receiver_queue_pair }
            }
            layout::DREP => Body::Drep { ids: confirmed() },
            layout::SIDR_REQ => Body::SidrReq(SidrReq::decode(transmute!(mad.body))),
            layout::SIDR_REP => Body::SidrRep(SidrRep::decode(transmute!(mad.body))),
            _ => return None,
        };
        Some(Self { transaction: mad.transaction.get(), body })
    }

    pub fn encode(&self) -> [u8; DATAGRAM_BYTES] {
        let confirm = |ids: Ids| transmute!(layout::Confirmation { ids: ids.into(), private_data: [0; _] });
        let (attribute, body) = match self.body {
            Body::Req(ref request) => (layout::REQ, transmute!(request.encode())),
            Body::Mra { ids, subject, service_timeout } => {
                let (subject, service_timeout) = (subject.encode(), service_timeout.0 << 3);
                let mra = layout::Mra { ids: ids.into(), subject, service_timeout, private_data: [0; _] };
                (layout::MRA, transmute!(mra))
            }
            Body::Rej(ref reject) => (layout::REJ, transmute!(reject.encode())),
            Body::Rep(ref reply) => (layout::REP, transmute!(reply.encode())),
            Body::Rtu { ids } => (layout::RTU, confirm(ids)),
            Body::Dreq { ids, receiver_queue_pair } => {
                let receiver_qpn = to_24(receiver_queue_pair.get());
                let dreq = layout::Dreq { ids: ids.into(), receiver_qpn, ..FromZeros::new_zeroed() };
                (layout::DREQ, transmute!(dreq))
            }
            Body::Drep { ids } => (layout::DREP, confirm(ids)),
            Body::SidrReq(ref lookup) => (layout::SIDR_REQ, transmute!(lookup.encode())),
            Body::SidrRep(ref reply) => (layout::SIDR_REP, transmute!(reply.encode())),
        };
        let options = match &self.body {
            Body::Req(Req { offer, .. }) | Body::Rep(Rep { offer, .. }) => offer.ece.options,
            _ => 0,
        };
        transmute!(layout::Mad {
            preamble: layout::PREAMBLE,
            transaction: self.transaction.into(),
            attribute: attribute.into(),
            attribute_modifier: options.into(),
            body,
            ..FromZeros::new_zeroed()
        })
    }
}

impl Req {
    fn decode(req: layout::Req, options: u32) -> Option<Self> {
        let path = &req.primary;
        Some(Self {
            sender: CommunicationId(req.sender.get()),
            addressing: Addressing::decode(req.service_id.get(), &req.ip),
            guid: req.guid.get(),
            reliable: req.remote_timeout_transport_flow_control & 0b110 == 0
                && req.retries_srq_extended_transport & 0b111 == 0,
            offer: Offer {
                queue_pair: Qpn::new(from_24(req.qpn)),
                responder_resources: req.responder_resources,
                initiator_depth: req.initiator_depth,
                flow_control: req.remote_timeout_transport_flow_control & 1 != 0,
                retry_count: req.local_timeout_retry & 7,
                rnr_retry_count: req.mtu_rdc_rnr_retry & 7,
                shared_receive_queue: req.retries_srq_extended_transport & 8 != 0,
                private_data: req.private_data.to_vec(),
                ece: Ece { vendor: req.vendor.get() & 0xff_ffff, options },
            },
            psn: Psn::new(from_24(req.psn)),
            sender_gid: Gid::new(path.sender_gid).ip(),
            receiver_gid: Gid::new(path.receiver_gid).ip(),
            route: Route {
                mtu: Mtu::from_code((req.mtu_rdc_rnr_retry >> 4).into())?,
                flow_label: path.flow_label_rate.get() >> 12,
                traffic_class: path.traffic_class,
                hop_limit: path.hop_limit,
                service_level: path.service_level_subnet_local >> 4,
                ack_timeout: path.ack_timeout >> 3,
            },
            receiver_timeout: Timeout(req.remote_timeout_transport_flow_control >> 3),
            sender_timeout: Timeout(req.local_timeout_retry >> 3),
            retries: req.retries_srq_extended_transport >> 4,
        })
    }

    fn encode(&self) -> layout::Req {
        let Self { offer, route, .. } = self;
        let (service_id, ip) = Addressing::encode(self.addressing);
        layout::Req {
            sender: self.sender.0.into(),
            vendor: (offer.ece.vendor & 0xff_ffff).into(),
            service_id: service_id.into(),
            guid: self.guid.into(),
            qpn: to_24(offer.queue_pair.get()),
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            remote_timeout_transport_flow_control: self.receiver_timeout.0 << 3
                | u8::from(!self.reliable) << 1
                | u8::from(offer.flow_control),
            psn: to_24(self.psn.get()),
            local_timeout_retry: self.sender_timeout.0 << 3 | offer.retry_count.min(7),
            pkey: DEFAULT_PKEY.into(),
            mtu_rdc_rnr_retry: (route.mtu as u8) << 4 | offer.rnr_retry_count.min(7),
            retries_srq_extended_transport: self.retries << 4 | u8::from(offer.shared_receive_queue) << 3,
            primary: layout::PathRecord {
                lids: [PERMISSIVE_LID.into(); 2],
                sender_gid: Gid::from(self.sender_gid).octets(),
                receiver_gid: Gid::from(self.receiver_gid).octets(),
                flow_label_rate: (route.flow_label << 12).into(),
                traffic_class: route.traffic_class,
                hop_limit: route.hop_limit,
                service_level_subnet_local: route.service_level << 4,
                ack_timeout: route.ack_timeout.min(31) << 3,
            },
            ip,
            private_data: padded(&offer.private_data),
            ..FromZeros::new_zeroed()
        }
    }
}

impl Rep {
    fn decode(rep: layout::Rep, options: u32) -> Self {
        Self {
            ids: rep.ids.into(),
            guid: rep.guid.get(),
            offer: Offer {
                queue_pair: Qpn::new(from_24(rep.qpn)),
                responder_resources: rep.responder_resources,
                initiator_depth: rep.initiator_depth,
                flow_control: rep.ack_delay_failover_flow_control & 1 != 0,
                retry_count: 0,
                rnr_retry_count: rep.rnr_retry_srq >> 5,
                shared_receive_queue: rep.rnr_retry_srq & 0x10 != 0,
                private_data: rep.private_data.to_vec(),
                ece: Ece { vendor: from_24([rep.vendor_high, rep.vendor_middle, rep.vendor_low]), options },
            },
            psn: Psn::new(from_24(rep.psn)),
            ack_delay: Timeout(rep.ack_delay_failover_flow_control >> 3),
        }
    }

    fn encode(&self) -> layout::Rep {
        let (offer, [vendor_high, vendor_middle, vendor_low]) = (&self.offer, to_24(self.offer.ece.vendor));
        layout::Rep {
            vendor_high,
            vendor_middle,
            vendor_low,
            ids: self.ids.into(),
            qpn: to_24(offer.queue_pair.get()),
            psn: to_24(self.psn.get()),
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            ack_delay_failover_flow_control: self.ack_delay.0 << 3 | u8::from(offer.flow_control),
            rnr_retry_srq: offer.rnr_retry_count.min(7) << 5 | u8::from(offer.shared_receive_queue) << 4,
            guid: self.guid.into(),
            private_data: padded(&offer.private_data),
            ..FromZeros::new_zeroed()
        }
    }
}

impl Rej {
    fn decode(rej: layout::Rej) -> Self {
        let reason = RejectReason(rej.reason.get());
        let detail = match (reason, rej.detail_length >> 1) {
            (RejectReason::TIMEOUT, 8..) => Detail::SenderGuid(u64::from_be_bytes(rej.detail)),
            (RejectReason::INVALID_MTU, 1..) => {
                Mtu::from_code((rej.detail[0] >> 4).into()).map_or(Detail::None, Detail::LargestMtu)
            }
            _ => Detail::None,
        };
        let (subject, private_data) = (Subject::decode(rej.subject), rej.private_data.to_vec());
        Self { ids: rej.ids.into(), subject, reason, detail, private_data }
    }

    fn encode(&self) -> layout::Rej {
        let (detail_bytes, detail) = match self.detail {
            Detail::None => (0, [0; 8]),
            Detail::SenderGuid(guid) => (8, guid.to_be_bytes()),
            Detail::LargestMtu(mtu) => (1, padded(&[(mtu as u8) << 4])),
        };
        layout::Rej {
            ids: self.ids.into(),
            subject: self.subject.encode(),
            detail_length: detail_bytes << 1,
            reason: self.reason.0.into(),
            detail,
            further_detail: [0; _],
            private_data: padded(&self.private_data),
        }
    }
}

impl SidrReq {
    fn decode(req: layout::SidrReq) -> Self {
        Self {
            sender: CommunicationId(req.sender.get()),
            addressing: Addressing::decode(req.service_id.get(), &req.ip),
            private_data: req.private_data.to_vec(),
        }
    }

    fn encode(&self) -> layout::SidrReq {
        let (service_id, ip) = Addressing::encode(self.addressing);
        layout::SidrReq {
            sender: self.sender.0.into(),
            pkey: DEFAULT_PKEY.into(),
            reserved: 0.into(),
            service_id: service_id.into(),
            ip,
            private_data: padded(&self.private_data),
        }
    }
}

impl SidrRep {
    fn decode(rep: layout::SidrRep) -> Self {
        Self {
            receiver: CommunicationId(rep.receiver.get()),
            status: LookupStatus(rep.status),
            port: rep.service_id.get() as u16,
            queue_pair: Qpn::new(from_24(rep.qpn)),
            qkey: rep.qkey.get(),
            private_data: rep.private_data.to_vec(),
        }
    }

    fn encode(&self) -> layout::SidrRep {
        layout::SidrRep {
            receiver: self.receiver.0.into(),
            status: self.status.0,
            qpn: to_24(self.queue_pair.get()),
            service_id: PortSpace::Udp.service_id(self.port).into(),
            qkey: self.qkey.into(),
            private_data: padded(&self.private_data),
            ..FromZeros::new_zeroed()
        }
    }
}

impl PortSpace {
    /// The prefix of the IP connection service, the IP protocol's number, and the port.
    fn service_id(self, port: u16) -> u64 {
        let protocol = match self {
            Self::Tcp => 6,
            Self::Udp => 17,
        };
        1 << 24 | protocol << 16 | u64::from(port)
    }
}

impl Addressing {
    fn decode(service_id: u64, header: &layout::IpHeader) -> Option<Self> {
        let port = service_id as u16;
        let space =
            [PortSpace::Tcp, PortSpace::Udp].into_iter().find(|it| it.service_id(port) == service_id)?;
        let ip = |bytes| match (header.version >> 4, header.ip_version >> 4) {
            (0, 4) => Some(IpAddr::V4(Ipv4Addr::from_bits(u128::from_be_bytes(bytes) as u32))),
            (0, 6) => Some(IpAddr::V6(Ipv6Addr::from(bytes))),
            _ => None,
        };
        let source = SocketAddr::new(ip(header.source)?, header.source_port.get());
        Some(Self { space, source, destination: SocketAddr::new(ip(header.destination)?, port) })
    }

    fn encode(addressing: Option<Self>) -> (u64, layout::IpHeader) {
        let Some(Self { space, source, destination }) = addressing else {
            return (0, FromZeros::new_zeroed());
        };
        // Unlike in a GID, an IPv4 address has only zeros in front of it here.
        let bytes = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => u128::from(ip.to_bits()).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let header = layout::IpHeader {
            version: 0,
            ip_version: if source.is_ipv4() { 4 << 4 } else { 6 << 4 },
            source_port: source.port().into(),
            source: bytes(source),
            destination: bytes(destination),
        };
        (space.service_id(destination.port()), header)
    }
}

impl Subject {
    fn decode(byte: u8) -> Self {
        match byte >> 6 {
            0 => Self::Req,
            1 => Self::Rep,
            _ => Self::Other,
        }
    }

    fn encode(self) -> u8 {
        (self as u8) << 6
    }
}

impl From<layout::IdPair> for Ids {
    fn from(ids: layout::IdPair) -> Self {
        Self { sender: CommunicationId(ids.sender.get()), receiver: CommunicationId(ids.receiver.get()) }
    }
}

impl From<Ids> for layout::IdPair {
    fn from(ids: Ids) -> Self {
        Self { sender: ids.sender.0.into(), receiver: ids.receiver.0.into() }
    }
}

fn from_24([high, middle, low]: [u8; 3]) -> u32 {
    u32::from_be_bytes([0, high, middle, low])
}

fn to_24(value: u32) -> [u8; 3] {
    let [_, bytes @ ..] = value.to_be_bytes();
    bytes
}

/// The manager has refused what is too long before it gets here.
fn padded<const N: usize>(data: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| data.get(index).copied().unwrap_or(0))
}
