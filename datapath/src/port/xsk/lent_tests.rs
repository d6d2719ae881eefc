//! Lent frames against the model of a zero-copy driver: on the port alone, and under a whole worker.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use super::layout::SEGMENT_BYTES;
use super::model::{Model, POOL_CHUNKS};
use crate::engine::{Doorbell, Engine, Mode};
use crate::link::Nic;
use crate::memory::{FrameLayout, FrameRegion};
use crate::netdev::NextHop;
use crate::path::Path;
use crate::port::{FramePool, Handover, Lease, MAX_FRAME_BYTES, Port, Posted};
use crate::queue::{
    Attachment, CompletionQueue, Flags, Operation, Payload, Producer, Request, Status, Wqe, send_queue,
};
use crate::time::{Instant, Nanos};
use crate::transport::{Parts, Settings, State};
use crate::wire::*;

const ALL: usize = usize::MAX;

fn idle_chunks(model: &Model) -> usize {
    model.driver().pool.lend(ALL, ()).err().unwrap()
}

fn complete(model: &Model, frames: usize) {
    model.driver().fetch(ALL);
    model.driver().finish(frames);
}

/// Offers a frame of `bytes` times `value` from the start of `posted`, unless the driver has it.
fn offer(port: &mut impl Port, posted: &Posted<()>, bytes: usize, value: u8) -> Option<Handover> {
    let mut frame = posted.claim(0, bytes)?;
    frame.frame_mut().write(0, &vec![value; bytes]);
    Some(port.send_lent(frame))
}

#[test]
fn a_frame_from_another_pool_is_copied() {
    let (model, mut port) = Model::with_port();
    let posted = FramePool::on_heap(2).lend(2, ()).unwrap().post().unwrap();
    assert_eq!(offer(&mut port, &posted, 4170, 7), Some(Handover::Copied));
    assert!(!posted.is_with_driver());
    port.flush();
    complete(&model, ALL);
    assert_eq!(model.driver().sent, [[7; 4170]]);
}

#[test]
fn no_lent_chunk_is_leaked_or_rewritten_early_whatever_the_driver_does() {
    for seed in 0..40 {
        let (model, mut port) = Model::with_port();
        let (mut random, pool) = (fastrand::Rng::with_seed(seed), model.driver().pool.clone());
        let (mut leases, mut posts, mut expected) = (Vec::<Lease<()>>::new(), Vec::new(), Vec::new());
        for _ in 0..1000 {
            let (pick, value, bytes) =
                (random.usize(..16), random.u8(..), random.usize(3000..=MAX_FRAME_BYTES));
            match random.u8(..12) {
                0 => leases.extend(pool.lend(2, ()).ok()),
                1 => posts.extend(leases.get(pick).and_then(Lease::post)),
                2 if pick < leases.len() => drop(leases.swap_remove(pick)),
                3 if pick < posts.len() => drop(posts.swap_remove(pick)),
                4 => leases.iter_mut().filter_map(Lease::segments_mut).flatten().for_each(|it| it.fill(0xee)),
                5 => drop(port.flush()),
                6 => model.driver().fetch(pick),
                7 => model.driver().finish(pick / 4),
                8 => {
                    let Some(mut room) = port.reserve(60) else { continue };
                    room.write(0, &[value; 60]);
                    port.commit();
                    expected.push(vec![value; 60]);
                }
                _ => match posts.get(pick / 4).and_then(|posted| offer(&mut port, posted, bytes, value)) {
                    Some(Handover::InPlace) => expected.push(vec![value; bytes]),
                    other => assert_ne!(other, Some(Handover::Copied)),
                },
            }
        }
        drop((leases, posts));
        port.flush();
        complete(&model, ALL);
        assert!(!port.flush(), "seed {seed}");
        assert!(expected.len() > 30 && model.driver().sent == expected, "seed {seed}");
        assert_eq!(idle_chunks(&model), POOL_CHUNKS as usize, "seed {seed}");
    }
}

/// One RC queue pair on a worker on the model. The test plays its peer.
struct Sender {
    model: Model,
    engine: Engine,
    number: Qpn,
    doorbell: Arc<Doorbell>,
    sends: Producer<Wqe>,
    completions: Arc<CompletionQueue>,
    now: Instant,
}

fn flow(from: u8, to: u8) -> Addressing {
    let [source, destination] = [from, to].map(|host| IpAddr::from([198, 18, 0, host]).into());
    forge::flow(source, destination)
}

impl Sender {
    fn new() -> Self {
        let (model, port) = Model::with_port();
        let engine = Engine::start(Mode::Manual, vec![Nic::new(vec![Box::new(port)]).unwrap()], 1).unwrap();
        let doorbell = Arc::default();
        let (sends, consumer) = send_queue(8, 1, 0);
        let (parts, completions) = Parts::sending(Service::ReliableConnected, consumer, 16);
        let number = engine.create_queue_pair(parts, &doorbell, None).unwrap();
        let sender = Self { model, engine, number, doorbell, sends, completions, now: Instant(1) };
        [State::Init, State::ReadyToReceive, State::ReadyToSend].into_iter().for_each(|it| sender.enter(it));
        sender
    }

    fn enter(&self, state: State) {
        let next_hop = NextHop::fixed(Ipv4Addr::new(198, 18, 0, 2).into(), [2, 0, 0, 0, 0, 2]);
        let path = Some(Arc::new(Path {
            static_rate_kbps: 0,
            audience: Default::default(),
            envelope: Envelope::new(flow(1, 2)),
            next_hop,
            local: false,
            interface: "model".into(),
        }));
        let settings =
            Settings { path, mtu: Mtu::Bytes4096, timeout: 18, retry_count: 7, ..Settings::default() };
        self.engine.with_queue_pair(self.number, move |it| it.modify(state, settings));
    }

    /// Posts a SEND of `bytes` times `value` from lent frames.
    fn send(&mut self, bytes: u32, value: u8) -> FrameRegion {
        let layout = FrameLayout::new(&Envelope::new(flow(1, 2)), Mtu::Bytes4096, Kind::Send, Trailer::None);
        let mut region = FrameRegion::new(&self.model.driver().pool, layout, bytes).unwrap();
        region.parts_mut(bytes).unwrap().for_each(|part| part.fill(value));
        self.post(value.into(), bytes, region.post().map(Attachment::Frames));
        region
    }

    fn post(&mut self, id: u64, bytes: u32, frames: Option<Attachment>) {
        let ((wqe, spare), operation) =
            (self.sends.stage_in_place().unwrap(), &Operation::send(Trailer::NONE));
        let request = Request { id, operation, flags: Flags::SIGNALED, payload: Payload::Sges(&[]), bytes };
        wqe.compile(spare, request, Mtu::Bytes4096);
        frames.into_iter().for_each(|frames| wqe.attach(frames));
        self.sends.publish();
        self.engine.ring(self.number, &self.doorbell, || 0);
        self.run(Nanos(0));
    }

    fn acknowledge(&mut self, psn: u32) {
        let mut header = Header::new(Opcode::reliable(Kind::Acknowledge), self.number, Psn::new(psn));
        header.aeth.syndrome = Syndrome::Ack;
        let frame = forge::frame(flow(2, 1), &header, &[]);
        assert!(self.model.driver().arrive(&frame, SEGMENT_BYTES));
        self.model.driver().show(ALL);
    }

    /// Runs the worker `later`, and returns what completed and whether it wants to run again.
    fn run(&mut self, later: Nanos) -> (Vec<(u64, Status)>, bool) {
        self.now = self.now + later;
        let pending = (0..3).fold(false, |_, _| self.engine.step_at(self.now).0.pending);
        let mut completed = Vec::new();
        self.completions.drain(ALL, |it| completed.push((it.id, it.status)));
        (completed, pending)
    }

    /// The PSN and payload of each frame that has left.
    fn sent(&self) -> Vec<(u32, Vec<u8>)> {
        let read = |frame: &Vec<u8>| {
            let packet = Packet::parse(frame[..].into()).unwrap();
            assert!(packet.is_intact());
            (packet.header.psn.get(), packet.payload.to_vec())
        };
        self.model.driver().sent.iter().map(read).collect()
    }
}

#[test]
fn an_acknowledged_send_and_those_behind_it_complete_when_the_last_frame_is_back() {
    let mut sender = Sender::new();
    let mut region = sender.send(5000, 7);
    sender.post(8, 0, None);
    sender.acknowledge(2);
    for _ in 0..2 {
        assert_eq!(sender.run(Nanos::millis(5000)), (vec![], true));
        assert!(region.parts_mut(5000).is_none());
        complete(&sender.model, 1);
    }
    assert_eq!(sender.run(Nanos(0)), (vec![(7, Status::Success), (8, Status::Success)], false));
    assert!(region.is_idle());
    complete(&sender.model, ALL);
    assert_eq!(sender.sent(), [(0, vec![7; 4096]), (1, vec![7; 904]), (2, vec![])]);
}

#[test]
fn a_send_whose_frames_are_back_stays_out_of_reach_until_its_ack() {
    let mut sender = Sender::new();
    let region = sender.send(100, 7);
    complete(&sender.model, ALL);
    assert_eq!((sender.run(Nanos(0)), region.is_idle()), ((vec![], false), false));
    sender.acknowledge(0);
    assert_eq!((sender.run(Nanos(0)).0, region.is_idle()), (vec![(7, Status::Success)], true));
}

#[test]
fn a_retransmission_waits_for_the_driver_and_then_copies_nothing() {
    let mut sender = Sender::new();
    let _region = sender.send(4096, 7);
    // A timer that is found so late is put off once.
    assert_eq!([100, 1].map(|millis| sender.run(Nanos::millis(millis))), [(vec![], true), (vec![], true)]);
    assert_eq!(sender.engine.counters()[0].sent_packets, 1);
    for _ in 0..2 {
        complete(&sender.model, ALL);
        sender.run(Nanos(0));
    }
    assert_eq!(sender.sent(), [(0, vec![7; 4096]), (0, vec![7; 4096])]);
    let counters = sender.engine.counters()[0];
    assert_eq!((counters.retransmitted_packets, counters.copied_bytes), (1, 0));
}

#[test]
fn frames_outlast_a_flush_a_reset_and_their_queue_pair_while_the_driver_has_them() {
    for (ending, acknowledged) in
        [Some(State::Error), Some(State::Reset), None].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let mut sender = Sender::new();
        let (mut kept, dropped) = (sender.send(4096, 1), sender.send(4096, 2));
        drop(dropped);
        if acknowledged {
            sender.acknowledge(1);
            sender.run(Nanos(0));
        }
        match ending {
            Some(state) => sender.enter(state),
            None => {
                sender.engine.destroy_queue_pair(sender.number);
                sender.sends = send_queue(1, 1, 0).0;
            }
        }
        let flushed = if ending == Some(State::Error) {
            &[(1, Status::Flushed), (2, Status::Flushed)][..]
        } else {
            &[]
        };
        assert_eq!(sender.run(Nanos(0)), (flushed.to_vec(), true));
        assert!(kept.parts_mut(4096).is_none());
        assert_eq!(idle_chunks(&sender.model), POOL_CHUNKS as usize - 4);

        complete(&sender.model, ALL);
        assert_eq!(sender.run(Nanos(0)), (vec![], false));
        assert_eq!(sender.sent(), [(0, vec![1; 4096]), (1, vec![2; 4096])]);
        assert!(kept.is_idle());
        drop(kept);
        assert_eq!(idle_chunks(&sender.model), POOL_CHUNKS as usize);
    }
}
