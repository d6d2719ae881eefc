//! A queue pair's attributes, and which of them each transition needs and allows (IBA 11.2.4.2).

use xroce_datapath::memory::Access;
use xroce_datapath::transport::State;
use xroce_datapath::wire::{Mtu, Psn, Qpn, Service};

use crate::{Address, Error, Limits, Result};

/// The argument of a [transition](crate::QueuePair::modify): what is `Some` is set. Each field names
/// its flag in libibverbs, and errors use those names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// `IBV_QP_STATE`: the state to go to. Without one, it stays where it is.
    #[doc(alias("IBV_QP_STATE", "qp_state"))]
    pub state: Option<State>,
    /// `IBV_QP_CUR_STATE`: the state that the caller believes it to be in.
    #[doc(alias("IBV_QP_CUR_STATE", "cur_qp_state"))]
    pub current_state: Option<State>,
    /// `IBV_QP_EN_SQD_ASYNC_NOTIFY`: raise an event when the send queue has drained.
    #[doc(alias = "IBV_QP_EN_SQD_ASYNC_NOTIFY")]
    pub notify_drained: Option<bool>,
    /// `IBV_QP_ACCESS_FLAGS`: what peers may do through it.
    #[doc(alias("IBV_QP_ACCESS_FLAGS", "qp_access_flags"))]
    pub access: Option<Access>,
    /// `IBV_QP_PKEY_INDEX`: always 0.
    #[doc(alias("IBV_QP_PKEY_INDEX", "pkey_index"))]
    pub partition_index: Option<u16>,
    /// `IBV_QP_PORT`: always 1.
    #[doc(alias("IBV_QP_PORT", "port_num"))]
    pub port: Option<u8>,
    /// `IBV_QP_QKEY`: the key that datagrams for it must carry.
    #[doc(alias("IBV_QP_QKEY", "qkey"))]
    pub queue_key: Option<u32>,
    /// `IBV_QP_AV`: the peer's address.
    #[doc(alias("IBV_QP_AV", "ah_attr"))]
    pub address: Option<Address>,
    /// `IBV_QP_PATH_MTU`: the same on both ends.
    #[doc(alias("IBV_QP_PATH_MTU", "path_mtu"))]
    pub mtu: Option<Mtu>,
    /// `IBV_QP_TIMEOUT`: the ACK timeout is 4.096 µs times two to this power, and at least 67 ms; 0 is none.
    #[doc(alias = "IBV_QP_TIMEOUT")]
    pub timeout: Option<u8>,
    /// `IBV_QP_RETRY_CNT`: timeouts in a row that are retried, up to 7.
    #[doc(alias("IBV_QP_RETRY_CNT", "retry_cnt"))]
    pub retry_count: Option<u8>,
    /// `IBV_QP_RNR_RETRY`: RNR NAKs in a row that are retried; 7 is without end.
    #[doc(alias = "IBV_QP_RNR_RETRY")]
    pub rnr_retry: Option<u8>,
    /// `IBV_QP_RQ_PSN`: the first PSN to expect.
    #[doc(alias("IBV_QP_RQ_PSN", "rq_psn"))]
    pub receive_psn: Option<Psn>,
    /// `IBV_QP_MAX_QP_RD_ATOMIC`: READs and atomics that it may have outstanding.
    #[doc(alias("IBV_QP_MAX_QP_RD_ATOMIC", "max_rd_atomic"))]
    pub max_reads: Option<u8>,
    /// `IBV_QP_MIN_RNR_TIMER`: the code of the wait that its RNR NAKs ask for; 12 is 0.64 ms.
    #[doc(alias = "IBV_QP_MIN_RNR_TIMER")]
    pub min_rnr_timer: Option<u8>,
    /// `IBV_QP_SQ_PSN`: the first PSN to send.
    #[doc(alias("IBV_QP_SQ_PSN", "sq_psn"))]
    pub send_psn: Option<Psn>,
    /// `IBV_QP_MAX_DEST_RD_ATOMIC`: READs and atomics that the peer may have outstanding; 0 refuses them all.
    #[doc(alias("IBV_QP_MAX_DEST_RD_ATOMIC", "max_dest_rd_atomic"))]
    pub max_peer_reads: Option<u8>,
    /// `IBV_QP_DEST_QPN`: the peer's queue pair.
    #[doc(alias("IBV_QP_DEST_QPN", "dest_qp_num"))]
    pub peer: Option<Qpn>,
    /// `IBV_QP_RATE_LIMIT`: the most that it sends, in kb/s of whole frames; 0 is no limit.
    #[doc(alias = "IBV_QP_RATE_LIMIT")]
    pub rate_limit_kbps: Option<u32>,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, PartialEq)]
    struct Mask: u32 {
        const CUR_STATE = 1 << 0;
        const EN_SQD_ASYNC_NOTIFY = 1 << 1;
        const ACCESS_FLAGS = 1 << 2;
        const PKEY_INDEX = 1 << 3;
        const PORT = 1 << 4;
        const QKEY = 1 << 5;
        const AV = 1 << 6;
        const PATH_MTU = 1 << 7;
        const TIMEOUT = 1 << 8;
        const RETRY_CNT = 1 << 9;
        const RNR_RETRY = 1 << 10;
        const RQ_PSN = 1 << 11;
        const MAX_QP_RD_ATOMIC = 1 << 12;
        const MIN_RNR_TIMER = 1 << 13;
        const SQ_PSN = 1 << 14;
        const MAX_DEST_RD_ATOMIC = 1 << 15;
        const DEST_QPN = 1 << 16;
        const RATE_LIMIT = 1 << 17;
    }
}

impl Mask {
    /// The attributes that a service has at all.
    fn of(service: Service) -> Self {
        let common = Self::CUR_STATE
            | Self::EN_SQD_ASYNC_NOTIFY
            | Self::PKEY_INDEX
            | Self::PORT
            | Self::SQ_PSN
            | Self::RATE_LIMIT;
        match service {
            _ if service.is_reliable() => !Self::QKEY,
            Service::UnreliableConnected => {
                common | Self::ACCESS_FLAGS | Self::AV | Self::PATH_MTU | Self::RQ_PSN | Self::DEST_QPN
            }
            _ => common | Self::QKEY,
        }
    }

    /// Those of the role that an end of XRC lacks. It needs none of them, and as on Linux, ignores them.
    fn idle_in(service: Service) -> Self {
        match service {
            Service::XrcInitiator => Self::MAX_DEST_RD_ATOMIC | Self::MIN_RNR_TIMER,
            Service::XrcTarget => Self::MAX_QP_RD_ATOMIC | Self::RETRY_CNT | Self::RNR_RETRY,
            _ => Self::empty(),
        }
    }

    /// What a transition needs, and what else it allows, over all services.
    fn for_transition(from: State, to: State) -> Option<(Self, Self)> {
        use State::*;
        let (none, rights) = (Self::empty(), Self::ACCESS_FLAGS | Self::QKEY);
        let requester = Self::TIMEOUT | Self::RETRY_CNT | Self::RNR_RETRY | Self::MAX_QP_RD_ATOMIC;
        let responder = Self::AV | Self::MAX_DEST_RD_ATOMIC | Self::MIN_RNR_TIMER;
        let while_ready = rights | Self::CUR_STATE | Self::MIN_RNR_TIMER | Self::RATE_LIMIT;
        Some(match (from, to) {
            (_, Reset | Error) => (none, none),
            (Reset, Init) => (rights | Self::PKEY_INDEX | Self::PORT, none),
            (Init, Init) => (none, rights | Self::PKEY_INDEX | Self::PORT),
            (Init, ReadyToReceive) => {
                (responder | Self::PATH_MTU | Self::DEST_QPN | Self::RQ_PSN, rights | Self::PKEY_INDEX)
            }
            (ReadyToReceive, ReadyToSend) => (requester | Self::SQ_PSN, while_ready),
            (ReadyToSend | SendQueueDrained | SendQueueError, ReadyToSend) => (none, while_ready),
            (ReadyToSend, SendQueueDrained) => (none, Self::EN_SQD_ASYNC_NOTIFY),
            (SendQueueDrained, SendQueueDrained) => {
                (none, rights | requester | responder | Self::PKEY_INDEX | Self::PORT)
            }
            _ => return None,
        })
    }

    fn names(self) -> String {
        self.iter_names().map(|(name, _)| format!("IBV_QP_{name}")).collect::<Vec<_>>().join(", ")
    }
}

impl Attributes {
    /// A transition to `state` with nothing else set.
    pub fn to(state: State) -> Self {
        Self { state: Some(state), ..Self::default() }
    }

    fn mask(&self) -> Mask {
        [
            (self.current_state.is_some(), Mask::CUR_STATE),
            (self.notify_drained.is_some(), Mask::EN_SQD_ASYNC_NOTIFY),
            (self.access.is_some(), Mask::ACCESS_FLAGS),
            (self.partition_index.is_some(), Mask::PKEY_INDEX),
            (self.port.is_some(), Mask::PORT),
            (self.queue_key.is_some(), Mask::QKEY),
            (self.address.is_some(), Mask::AV),
            (self.mtu.is_some(), Mask::PATH_MTU),
            (self.timeout.is_some(), Mask::TIMEOUT),
            (self.retry_count.is_some(), Mask::RETRY_CNT),
            (self.rnr_retry.is_some(), Mask::RNR_RETRY),
            (self.receive_psn.is_some(), Mask::RQ_PSN),
            (self.max_reads.is_some(), Mask::MAX_QP_RD_ATOMIC),
            (self.min_rnr_timer.is_some(), Mask::MIN_RNR_TIMER),
            (self.send_psn.is_some(), Mask::SQ_PSN),
            (self.max_peer_reads.is_some(), Mask::MAX_DEST_RD_ATOMIC),
            (self.peer.is_some(), Mask::DEST_QPN),
            (self.rate_limit_kbps.is_some(), Mask::RATE_LIMIT),
        ]
        .into_iter()
        .filter_map(|(given, flag)| given.then_some(flag))
        .collect()
    }

    /// Checks the transition from `from`, which attributes are given, and their ranges.
    pub(super) fn check(&self, service: Service, from: State) -> Result<()> {
        let to = self.state.unwrap_or(from);
        let Some((needed, allowed)) = Mask::for_transition(from, to) else {
            return Err(Error::invalid(format!(
                "a queue pair cannot go from {from} to {to}; the way is RESET, INIT, RTR, RTS, and from ERR only to RESET"
            )));
        };
        let (given, has) = (self.mask(), Mask::of(service));
        let missing = needed & has & !given & !Mask::idle_in(service);
        let complaints: Vec<_> = [("needs", missing), ("does not take", given & !((needed | allowed) & has))]
            .into_iter()
            .filter(|(_, mask)| !mask.is_empty())
            .map(|(verb, mask)| format!("{verb} {}", mask.names()))
            .collect();
        if !complaints.is_empty() {
            return Err(Error::invalid(format!(
                "going from {from} to {to}, a {service} queue pair {}",
                complaints.join(" and ")
            )));
        }
        if let Some(believed) = self.current_state.filter(|&believed| believed != from) {
            return Err(Error::invalid(format!(
                "IBV_QP_CUR_STATE says {believed}, but the queue pair is in {from}"
            )));
        }
        self.check_ranges()
    }

    fn check_ranges(&self) -> Result<()> {
        if let Some(port) = self.port.filter(|&port| port != 1) {
            return Err(Error::invalid(format!("port {port} does not exist; the only port is 1")));
        }
        if let Some(index) = self.partition_index.filter(|&index| index != 0) {
            return Err(Error::invalid(format!("P_Key index {index} does not exist; the only index is 0")));
        }
        for (flag, value, most) in [
            (Mask::TIMEOUT, self.timeout, 31),
            (Mask::RETRY_CNT, self.retry_count, 7),
            (Mask::RNR_RETRY, self.rnr_retry, 7),
            (Mask::MIN_RNR_TIMER, self.min_rnr_timer, 31),
            (Mask::MAX_QP_RD_ATOMIC, self.max_reads, Limits::DEVICE.reads),
            (Mask::MAX_DEST_RD_ATOMIC, self.max_peer_reads, Limits::DEVICE.reads),
        ] {
            if let Some(value) = value.filter(|&value| value > most) {
                return Err(Error::invalid(format!("{} cannot be {value}; use 0 to {most}", flag.names())));
            }
        }
        Ok(())
    }
}
