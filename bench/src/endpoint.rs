//! One end's verbs objects: a region, a completion queue, and its queue pairs.
//!
//! The rounds speak of slots, offsets and a queue pair's index, `qp`. This is where those become work requests,
//! and where completions are turned back.

use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use xroce::{
    Access, Address, AddressHandle, Attributes, Completion, CompletionChannel, CompletionKind,
    CompletionQueue, ConnectOptions, Data, Device, Gid, GidEntry, MemoryRegion, Mtu, ProtectionDomain, Psn,
    Qpn, QueuePair, QueuePairOptions, Remote, RoceVersion, SendRequest, Service, SharedReceiveQueue, Status,
};

use crate::error::{Error, Result, ensure};
use crate::exchange::{Channel, KeyRecord};
use crate::layout::Layout;
use crate::lent::Rotation;
use crate::round::Round;
use crate::sizing::Sizing;
use crate::tuning::{RateLimit, Tuning};
use crate::workload::{Atomic, Connection, Verb, Workload};

/// perftest's, for UD.
const QUEUE_KEY: u32 = 0x1111_1111;

/// One message of the test's verb.
#[derive(Clone, Copy, Default)]
pub struct Request {
    pub bytes: usize,
    pub local_offset: usize,
    /// From the address that the peer gave for the queue pair.
    pub remote_offset: usize,
    /// How many requests its completion stands for, or zero if it is to have none.
    pub completes: u32,
    pub immediate: Option<u32>,
    /// The addend of an atomic, or what it compares and swaps.
    pub operands: [u64; 2],
}

pub enum Event {
    Sent { qp: usize, count: u32 },
    Received(Arrival),
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub qp: usize,
    pub slot: u64,
    pub bytes: usize,
    pub immediate: Option<u32>,
}

struct QpState {
    handle: QueuePair,
    first_psn: Psn,
    remote: Remote,
    peer: Qpn,
    /// The peer, for datagrams.
    address: Option<AddressHandle>,
    /// The endpoint's, or under `--mr_per_qp` one of its own with the same layout.
    region: Rc<MemoryRegion>,
}

pub struct Endpoint {
    /// Under `-R`. Dropping them disconnects.
    connections: Vec<xroce::cm::Connection>,
    qps: Vec<QpState>,
    region: Rc<MemoryRegion>,
    completions: CompletionQueue,
    /// Under `-e`, with whether the queue is armed.
    events: Option<(CompletionChannel, bool)>,
    /// Under `--use-srq`, with the index of each queue pair's number.
    shared: Option<(SharedReceiveQueue, HashMap<Qpn, usize>)>,
    domain: ProtectionDomain,
    source: GidEntry,
    workload: Workload,
    tuning: Tuning,
    layout: Layout,
    /// Receives kept posted on each queue pair.
    receive_depth: u64,
    inline: Vec<u8>,
    /// Under `--zero-copy`, each queue pair's frame buffers.
    lent: Vec<Rotation>,
}

impl Endpoint {
    /// The most completions that one poll takes.
    pub const POLL_BATCH: usize = 64;

    /// `source` is the address to prefer when the user named no GID.
    pub fn new(
        device: &Device,
        workload: Workload,
        tuning: Tuning,
        Sizing { layout, send_depth, receive_depth, .. }: Sizing,
        source: Option<IpAddr>,
    ) -> Result<Self> {
        tuning.check_with(&workload)?;
        let (entries, most) =
            ((send_depth + receive_depth) * workload.queue_pairs as u64, device.limits().completions);
        ensure!(
            entries <= most.into(),
            "{entries} requests in flight are more than the limit of {most}; lower -q, -t or -r"
        );
        let events = tuning.events.then(|| device.create_completion_channel()).transpose()?;
        let completions = device.create_completion_queue_with(entries as u32, events.as_ref(), 0)?;

        let mut options = QueuePairOptions::new(service(workload.connection), &completions);
        options.capacities.send_depth = send_depth as u32;
        options.capacities.receive_depth = receive_depth as u32;
        options.capacities.inline_bytes = tuning.inline_bytes as u32;
        let domain = device.create_domain()?;
        if tuning.shares_receives && receive_depth > 0 {
            options.shared_receives = Some(domain.create_shared_receive_queue(receive_depth as u32, 1, 0)?);
        }
        let register = |buffer| domain.register(buffer, Access::FULL).map(Rc::new);
        let region = register(buffer(layout.region_bytes())?)?;
        let layout = layout.aligned(region.as_ptr().addr());
        let qp = |index| {
            let queue_pair = domain.create_queue_pair(&options)?;
            let first_psn = queue_pair.endpoint()?.psn;
            let has_own = tuning.has_region_for_each && index > 0;
            let region = if has_own { register(buffer(layout.region_bytes())?)? } else { Rc::clone(&region) };
            let (remote, peer) = (Remote { address: 0, key: 0 }, Qpn::default());
            Ok(QpState { handle: queue_pair, first_psn, remote, peer, address: None, region })
        };
        let qps: Vec<_> = (0..workload.queue_pairs).map(qp).collect::<Result<_>>()?;
        let numbers = || qps.iter().map(|qp| qp.handle.number()).zip(0..).collect();
        Ok(Self {
            connections: Vec::new(),
            shared: options.shared_receives.map(|queue| (queue, numbers())),
            qps,
            region,
            completions,
            events: events.map(|channel| (channel, false)),
            source: source_gid(device, tuning.gid_index, source)?,
            domain,
            workload,
            tuning,
            layout,
            receive_depth,
            inline: vec![0; tuning.inline_bytes as usize],
            lent: Vec::new(),
        })
    }

    pub fn key_record(&self, qp: usize) -> KeyRecord {
        let Remote { address, key } = self.qps[qp].region.remote(self.layout.served(qp, 0));
        KeyRecord {
            outstanding_reads: self.tuning.outstanding_reads.into(),
            queue_pair: self.qps[qp].handle.number().get(),
            first_psn: self.qps[qp].first_psn.get(),
            remote_key: key,
            address,
            gid: self.source.gid.octets(),
        }
    }

    /// The READs and atomics that may be in flight towards this peer.
    pub fn outstanding_reads(&self, peer: &KeyRecord) -> u8 {
        peer.outstanding_reads.clamp(1, self.tuning.outstanding_reads.into()) as u8
    }

    pub fn queue_pair(&self, qp: usize) -> &QueuePair {
        &self.qps[qp].handle
    }

    pub fn queue_pairs(&self) -> impl Iterator<Item = &QueuePair> {
        self.qps.iter().map(|qp| &qp.handle)
    }

    pub fn options(&self, qp: usize, peer: Option<&KeyRecord>, mtu_bytes: usize) -> ConnectOptions {
        let mut options = ConnectOptions::default();
        options.mtu = Mtu::from_bytes(mtu_bytes as u32);
        options.source_index = Some(self.source.index);
        options.timeout = self.tuning.timeout_exponent;
        options.retry_count = self.tuning.retries;
        options.max_reads = peer.map_or(self.tuning.outstanding_reads, |peer| self.outstanding_reads(peer));
        options.service_level = self.tuning.service_level;
        options.flow_label = self.tuning.flow_labels[qp % self.tuning.flow_labels.len()] as u32;
        options
    }

    /// Takes charge of a queue pair's connection, so that it lasts as long as the endpoint.
    pub fn keep(&mut self, connection: xroce::cm::Connection) {
        self.connections.push(connection);
    }

    /// Readies each queue pair for its counterpart in `peers`, with its receives posted.
    pub fn connect(&mut self, peers: &[KeyRecord], mtu_bytes: usize) -> Result<()> {
        for (index, peer) in peers.iter().enumerate() {
            let (options, qp) = (self.options(index, Some(peer), mtu_bytes), &mut self.qps[index]);
            (qp.remote, qp.peer) =
                (Remote { address: peer.address, key: peer.remote_key }, Qpn::new(peer.queue_pair));
            if self.workload.connection == Connection::Ud {
                let mut address = Address::new(Gid::new(peer.gid));
                (address.source_index, address.flow_label) = (options.source_index, options.flow_label);
                address.service_level = options.service_level;
                qp.address = Some(self.domain.create_address_handle(&address)?);
                qp.handle.activate(QUEUE_KEY)?;
            } else if self.connections.is_empty() {
                let far = xroce::Endpoint::new(Gid::new(peer.gid), qp.peer, Psn::new(peer.first_psn));
                qp.handle.connect(far, &options)?;
            }
            if let Some(RateLimit::Paced(kbps)) = self.tuning.rate_limit {
                let mut attributes = Attributes::default();
                attributes.rate_limit_kbps = Some(kbps);
                qp.handle.modify(&attributes)?;
            }
            if self.shared.is_none() || index == 0 {
                (0..self.receive_depth).try_for_each(|slot| self.post_receive(index, slot))?;
            }
        }
        Ok(())
    }

    /// Has a round's messages leave from lent frames. Returns how many each queue pair can have in flight.
    pub fn lend_frames(&mut self, round: &Round) -> Result<u64> {
        ensure!(
            self.workload.connection != Connection::Ud,
            "frames are lent to connections; use --zero-copy with RC or UC"
        );
        self.lent.clear();
        self.lent = Rotation::lend(round, &self.queue_pairs().collect::<Vec<_>>())?;
        Ok(self.lent[0].depth())
    }

    /// Posts the requests with one doorbell.
    #[inline]
    pub fn post(&mut self, index: usize, requests: impl Iterator<Item = Request>) -> Result<()> {
        let is_plain = self.lent.is_empty() && self.inline.is_empty() && self.workload.is_reliable();
        let Self { qps, workload, .. } = self;
        let (queue_pair, remote, region) = (&qps[index].handle, qps[index].remote, &*qps[index].region);
        // The usual requests have loops of their own, since the choices would cost more than the post.
        let piece = move |it: &Request| region.slice(it.local_offset..it.local_offset + it.bytes);
        match workload.test.verb {
            Verb::Write if is_plain => {
                let mut batch = queue_pair.send_batch();
                for it in requests {
                    let request = SendRequest::write(piece(&it), remote.offset(it.remote_offset as u64));
                    batch.push(it.flag(index, request))?;
                }
            }
            Verb::Send if is_plain => {
                let mut batch = queue_pair.send_batch();
                for it in requests {
                    batch.push(it.flag(index, SendRequest::send(piece(&it))))?;
                }
            }
            _ => self.post_any(index, requests)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn post_any(&mut self, index: usize, requests: impl Iterator<Item = Request>) -> Result<()> {
        let (qp, verb) = (&self.qps[index], self.workload.test.verb);
        let mut batch = qp.handle.send_batch();
        for it @ Request { bytes, local_offset, remote_offset, immediate, operands, .. } in requests {
            let data = match (self.lent.get_mut(index), self.inline.get_mut(..bytes)) {
                (Some(lent), _) => lent.take(&self.region, local_offset)?.into(),
                (_, Some(inline)) if matches!(verb, Verb::Write | Verb::Send) => {
                    self.region.read_at(local_offset, inline);
                    Data::Inline(inline)
                }
                _ => qp.region.slice(local_offset..local_offset + bytes).into(),
            };
            let remote = qp.remote.offset(remote_offset as u64);
            let mut request = match (verb, immediate) {
                (Verb::Write, None) => SendRequest::write(data, remote),
                (Verb::Write, Some(immediate)) => SendRequest::write_with_immediate(data, remote, immediate),
                (Verb::Send, None) => SendRequest::send(data),
                (Verb::Send, Some(immediate)) => SendRequest::send_with_immediate(data, immediate),
                (Verb::Read, _) => SendRequest::read(data, remote),
                (Verb::Atomic, _) => match self.workload.atomic {
                    Atomic::FetchAndAdd => SendRequest::fetch_add(data, remote, operands[0]),
                    Atomic::CmpAndSwap => SendRequest::compare_swap(data, remote, operands[0], operands[1]),
                },
            };
            if let Some(address) = &qp.address {
                request = request.to(address, qp.peer, QUEUE_KEY);
            }
            batch.push(it.flag(index, request))?;
        }
        Ok(())
    }

    #[inline]
    pub fn post_receive(&self, qp: usize, slot: u64) -> Result<()> {
        let start = self.layout.served(qp, slot);
        let (id, qp) = (id(qp, slot as u32), &self.qps[qp]);
        let piece = qp.region.slice(start..start + self.layout.slot_bytes);
        Ok(match &self.shared {
            Some((queue, _)) => queue.post_receive(id, &[piece]),
            None => qp.handle.post_receive(id, &[piece]),
        }?)
    }

    /// Adds up to [`POLL_BATCH`](Self::POLL_BATCH) completions to `events`. A failed one ends the run.
    #[inline]
    pub fn poll(&self, events: &mut Vec<Event>) -> Result<()> {
        let mut failure = None;
        self.completions.poll_each(Self::POLL_BATCH, |completion| match completion.status {
            Status::Success => events.push(self.event(&completion)),
            _ => failure = failure.take().or(completion.ok().err()),
        })?;
        failure.map_or(Ok(()), |failure| Err(failure.into()))
    }

    #[inline]
    fn event(&self, completion: &Completion) -> Event {
        let (qp, low) = ((completion.id >> 32) as usize, completion.id as u32);
        match completion.kind {
            CompletionKind::Receive | CompletionKind::ReceiveWrite => Event::Received(Arrival {
                qp: self.shared.as_ref().map_or(qp, |(_, qps)| qps[&completion.queue_pair]),
                slot: low.into(),
                bytes: (completion.bytes as usize).saturating_sub(self.layout.headroom_bytes),
                immediate: completion.immediate(),
            }),
            _ => Event::Sent { qp, count: low },
        }
    }

    /// Sleeps until there is a completion or the peer writes, for `limit` at most. If the queue has
    /// to be armed first it returns at once, because what came before that raises no event.
    pub fn await_completion(&mut self, peer: &Channel, limit: &Timespec) {
        let Some((channel, armed)) = &mut self.events else { return };
        if std::mem::replace(armed, true) {
            // Any way of waking early will do.
            let _ = poll(
                &mut [PollFd::new(channel, PollFlags::IN), PollFd::new(peer, PollFlags::IN)],
                Some(limit),
            );
            *armed = channel.next_event(Some(std::time::Duration::ZERO)).is_none();
        } else {
            self.completions.arm(false);
        }
    }

    /// Whether the peer's requests raise completions here.
    pub fn receives(&self) -> bool {
        self.receive_depth > 0
    }

    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    pub fn source(&self) -> &GidEntry {
        &self.source
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    #[inline]
    pub fn read(&self, offset: usize, target: &mut [u8]) {
        self.region.read_at(offset, target);
    }

    #[inline]
    pub fn write(&self, offset: usize, source: &[u8]) {
        self.region.write_at(offset, source);
    }
}

impl Request {
    #[inline]
    fn flag<'a>(&self, qp: usize, request: SendRequest<'a>) -> SendRequest<'a> {
        if self.completes > 0 { request.id(id(qp, self.completes)).signaled() } else { request }
    }
}

/// A work request's id: its queue pair's index, and a count of requests or the slot of a receive.
fn id(qp: usize, low: u32) -> u64 {
    (qp as u64) << 32 | u64::from(low)
}

fn service(connection: Connection) -> Service {
    match connection {
        Connection::Rc => Service::ReliableConnected,
        Connection::Uc => Service::UnreliableConnected,
        Connection::Ud => Service::UnreliableDatagram,
    }
}

/// Zeros with a page of their own behind every byte: untouched memory would fault during the run, or be
/// read from the one page of zeros, which is always in the cache.
fn buffer(bytes: usize) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    buffer
        .try_reserve_exact(bytes)
        .map_err(|_| Error::new(format!("cannot allocate {bytes} bytes for the messages; lower -s or -q")))?;
    // Hidden from the compiler, which would otherwise ask the kernel for zeroed pages and touch none.
    buffer.resize(bytes, std::hint::black_box(0));
    Ok(buffer)
}

fn source_gid(device: &Device, index: Option<u8>, preferred: Option<IpAddr>) -> Result<GidEntry> {
    let is_preferred =
        |entry: &GidEntry| entry.version == RoceVersion::V2 && Some(entry.gid.ip()) == preferred;
    let deduced = || device.gids().into_iter().find(is_preferred).map_or(0, |entry| entry.index);
    Ok(device.gid(index.map_or_else(deduced, u32::from))?)
}

/// The path MTU that this end offers.
pub fn offered_mtu_bytes(device: &Device, tuning: &Tuning) -> Result<usize> {
    let port = device.port();
    let Some(wanted) = tuning.mtu else { return Ok(port.mtu.bytes() as usize) };
    let (name, needed) = (port.interface.escape_debug(), wanted.link_mtu_bytes());
    let remedy = match port.link_mtu_bytes < needed {
        true => format!("run `ip link set {name} mtu {needed}` on both ends"),
        false => "a kernel with multi-buffer AF_XDP (6.6 or later)".to_owned(),
    };
    ensure!(
        wanted <= port.mtu,
        "{name}, with MTU {}, cannot carry path MTU {wanted}; use -m {}, or {remedy}",
        port.link_mtu_bytes,
        port.mtu
    );
    Ok(wanted.bytes() as usize)
}
