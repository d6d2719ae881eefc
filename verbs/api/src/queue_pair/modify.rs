//! Making a transition, and reading the attributes back.

use std::sync::Arc;

use xroce_datapath::transport::{self, Settings, State};
use xroce_datapath::wire::{Framing, Service, block_of};

use super::{Attributes, QueuePair};
use crate::error::Explain;
use crate::faults::Fault;
use crate::{Error, ErrorKind, Qpn, Result, diagnostics};

/// ECT(0), which asks switches to mark a packet where they would have dropped it.
const ECN_CAPABLE: u8 = 0b10;

impl QueuePair {
    /// Makes one transition, as `ibv_modify_qp` does; [`connect`](Self::connect) makes them all. A
    /// new address is resolved first, which waits for the next hop. On an error nothing changes.
    /// A reset also removes the queue pair's completions that are not yet polled, as adapters do.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attributes: &Attributes) -> Result<()> {
        self.meet_injected_failure(attributes)?;
        let mut address = self.0.address.lock();
        if self.device().adapter.config.lock_memory {
            self.on_worker(transport::QueuePair::make_room);
        }
        loop {
            let (from, settings, draining) =
                self.on_worker(|it| (it.state(), it.settings().clone(), it.is_draining()));
            attributes.check(self.0.options.service, from)?;
            let to = attributes.state.unwrap_or(from);
            if draining && to == from {
                return Err(Error::new(
                    ErrorKind::Busy,
                    "the send queue is still draining; wait for its event before changing attributes",
                ));
            }
            let settings = self.apply(attributes, settings)?;
            let (share, ends) =
                (self.device().adapter.link.share(), matches!(to, State::Reset | State::Error));
            if let Some((share, path)) = share.zip(settings.path.as_ref()).filter(|_| !ends) {
                share.connect(self.number(), path, settings.peer).map_err(Explain::explain)?;
            }
            if ends && share.is_some() {
                self.device().engine().await_pulls(self.number());
            }
            self.prepare_journal(from, attributes, &settings);
            // No WQE that was cut for one connection's MTU may slip past the reset into the next.
            let is_cut_anew = to == State::Reset || attributes.mtu.is_some();
            let mut sends = is_cut_anew.then(|| self.0.sends.lock());
            if let Some((sends, mtu)) = sends.as_mut().zip(attributes.mtu) {
                let is_another = block_of(settings.peer) != block_of(self.number());
                (sends.mtu, sends.is_on_lane) =
                    (mtu, is_another && settings.path.as_ref().is_some_and(|it| it.local));
            }
            // A worker may have failed the queue pair meanwhile, and then the rules are others.
            if self.on_worker(move |it| (it.state() == from).then(|| it.modify(to, settings))).is_some() {
                *address = attributes.address.or(*address).filter(|_| to != State::Reset);
                share.filter(|_| ends).inspect(|share| share.disconnect(self.number()));
                // A poller may post, so its lock is not taken under this one.
                if let Some(end) = sends.map(|sends| sends.ring.next_index()).filter(|_| to == State::Reset) {
                    self.device().engine().strike_ack(self.number());
                    self.0.purge_completions();
                    self.0.polled.set(end);
                }
                return Ok(());
            }
        }
    }

    /// It spares the connection manager's own queue pair, and the transitions that a program cleans up with.
    fn meet_injected_failure(&self, attributes: &Attributes) -> Result<()> {
        let is_spared =
            self.number() == Qpn::MANAGEMENT || matches!(attributes.state, Some(State::Reset | State::Error));
        let injection = self.device().adapter.injection.as_ref().filter(|_| !is_spared);
        injection.map_or(Ok(()), |injection| injection.check_call(Fault::Transition))
    }

    /// Sees to it that messages are acknowledged even if the process ends, before the first can arrive.
    fn prepare_journal(&self, from: State, given: &Attributes, settings: &Settings) {
        let (engine, service) = (self.device().engine(), self.0.options.service);
        let acknowledges = matches!(service, Service::ReliableConnected | Service::XrcTarget);
        if let Some(path) = settings.path.as_ref().filter(|_| acknowledges && given.address.is_some()) {
            if from == State::Init {
                engine.strike_ack(self.number());
            }
            engine.enter_ack(self.number(), service, path, settings.peer).unwrap_or_else(diagnostics::say);
        }
    }

    fn apply(&self, given: &Attributes, old: Settings) -> Result<Settings> {
        let adapter = &self.device().adapter;
        let datagram_mtu =
            (self.0.options.service == Service::UnreliableDatagram).then(|| adapter.port.status().mtu);
        let (mtu, peer) = (datagram_mtu.or(given.mtu).unwrap_or(old.mtu), given.peer.unwrap_or(old.peer));
        let path = match &given.address {
            Some(address) if address.destination.ip().is_multicast() => {
                return Err(Error::invalid(
                    "a connected queue pair's peer cannot be a multicast group; use a UD queue pair",
                ));
            }
            Some(address) => {
                let resolved = adapter.resolve(address, self.number().get().wrapping_add(peer.get()))?;
                adapter.port.check_route_mtu(mtu, &resolved.route, address.destination.ip())?;
                let mut path = resolved.wait()?.path;
                let addressing = *path.envelope.addressing();
                if adapter.config.dcqcn.is_some() && !old.forgoes_dcqcn && addressing.framing != Framing::Grh
                {
                    path.envelope = path.envelope.remarked(addressing.traffic_class | ECN_CAPABLE, None);
                }
                Some(Arc::new(path))
            }
            None => old.path,
        };
        Ok(Settings {
            blocks_own_multicast: self.0.options.blocks_own_multicast,
            forgoes_dcqcn: old.forgoes_dcqcn,
            access: given.access.unwrap_or(old.access),
            queue_key: given.queue_key.unwrap_or(old.queue_key),
            path,
            peer,
            mtu,
            receive_psn: given.receive_psn.unwrap_or(old.receive_psn),
            send_psn: given.send_psn.unwrap_or(old.send_psn),
            timeout: given.timeout.unwrap_or(old.timeout),
            retry_count: given.retry_count.unwrap_or(old.retry_count),
            rnr_retry: given.rnr_retry.unwrap_or(old.rnr_retry),
            min_rnr_timer: given.min_rnr_timer.unwrap_or(old.min_rnr_timer),
            max_reads: given.max_reads.unwrap_or(old.max_reads),
            max_peer_reads: given.max_peer_reads.unwrap_or(old.max_peer_reads),
            notify_drained: given.notify_drained.unwrap_or(false),
            rate_limit_kbps: given.rate_limit_kbps.unwrap_or(old.rate_limit_kbps),
        })
    }

    /// Every attribute as it is now. The PSNs are the next to be sent and expected.
    #[doc(alias = "ibv_query_qp")]
    pub fn attributes(&self) -> Attributes {
        let address = *self.0.address.lock();
        let (state, settings, (send_psn, receive_psn)) =
            self.on_worker(|it| (it.state(), it.settings().clone(), it.next_psns()));
        Attributes {
            state: Some(state),
            current_state: Some(state),
            notify_drained: Some(settings.notify_drained),
            access: Some(settings.access),
            partition_index: Some(0),
            port: Some(1),
            queue_key: Some(settings.queue_key),
            address,
            mtu: Some(settings.mtu),
            timeout: Some(settings.timeout),
            retry_count: Some(settings.retry_count),
            rnr_retry: Some(settings.rnr_retry),
            receive_psn: Some(receive_psn),
            max_reads: Some(settings.max_reads),
            min_rnr_timer: Some(settings.min_rnr_timer),
            send_psn: Some(send_psn),
            max_peer_reads: Some(settings.max_peer_reads),
            peer: Some(settings.peer),
            rate_limit_kbps: Some(settings.rate_limit_kbps),
        }
    }

    /// The hop limit that its route gave it, once it has a peer.
    #[doc(hidden)]
    pub fn hop_limit(&self) -> Option<u8> {
        self.on_worker(|it| Some(it.settings().path.as_ref()?.envelope.addressing().hop_limit))
    }

    /// Decides whether its next connection takes part in the device's congestion control, as by default and after
    /// a reset. One that is made already stays as it is.
    #[doc(hidden)]
    pub fn allow_congestion_control(&self, is_allowed: bool) {
        let _transition = self.0.address.lock();
        self.on_worker(move |it| it.forgo_dcqcn(!is_allowed));
    }

    /// Whether it does.
    #[doc(hidden)]
    pub fn has_congestion_control(&self) -> bool {
        self.device().adapter.config.dcqcn.is_some() && !self.on_worker(|it| it.settings().forgoes_dcqcn)
    }

    /// Whether it is in SQD with requests still under way.
    pub fn is_draining(&self) -> bool {
        self.on_worker(|it| it.is_draining())
    }
}
