//! Callers against a worker's own thread, under loom. After its last call the application sleeps until its work
//! has been served, so work that nobody picks up is a deadlock.
//!
//! The engine, the worker and its queue pairs are the real ones. Only their link is not.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use super::mailbox::Mail;
use super::scheduler::Scheduled;
use super::timing::CORK_NAP;
use super::{Doorbell, Engine, Mode};
use crate::counters::Counters;
use crate::link::{EthernetPort, Filter, Link, Outbound, Sink, Sleeper, Writer};
use crate::memory::Domain;
use crate::model::descriptor::{self, Event};
use crate::model::thread::{self, Timers};
use crate::model::{Memory, models};
use crate::netdev::NextHop;
use crate::path::Path;
use crate::port::Port;
use crate::port::shm::ShmPort;
use crate::port::shm::models::send;
use crate::queue::{
    CompletionQueue, Flags, Observer, Operation, Payload, Producer, ReceiveQueue, Request, Wqe, send_queue,
};
use crate::time::Instant;
use crate::transport::{Parts, QueuePair, Settings, State};
use crate::wire::{Addressing, Envelope, Framing, Mtu, Qpn, ROCE_UDP_PORT, Service, Trailer};

models! {
    plain_posts_leave_though_the_caller_never_returns, Some(2), [
        "engine/doorbell.rs": "rung.swap(true",
        "engine/doorbell.rs": "rung.swap(false",
    ];
    corked_posts_leave_though_the_caller_never_returns, Some(2), [
        "engine/presence.rs": "posture.load(SeqCst) == RESTING",
        "engine/presence.rs": "fn keep_alert ... waker.wake()",
    ];
    a_corked_post_cuts_a_doze_short, Some(2), [
        "engine/presence.rs": "fn shorten_naps ... waker.wake()",
        "engine/background.rs": "posture.store(DOZING",
    ];
    a_post_that_finds_the_worker_taken_cuts_a_doze_short, Some(2), [
        "engine/presence.rs": "fn shorten_naps ... waker.wake()",
    ];
    what_a_callers_step_leaves_is_finished, Some(2), [
        "engine/presence.rs": "fn keep_alert ... waker.wake()",
    ];
    no_mail_is_lost, Some(2), [
        "engine/mailbox.rs": "waker.wake()",
    ];
    a_frame_is_served_though_a_poll_answers_the_bell, Some(2), [
        "port/shm/doorbell.rs": "fn ring_if_watched ... fence(",
    ];
    handing_back_ends_a_doze, Some(2), [
        "engine/presence.rs": "fn hand_back ... waker.wake()",
        "engine/presence.rs": "fn hand_back ... posture.fetch_update(",
    ];
    revoked_memory_is_left_alone, Some(2), [
        "engine/call.rs": "waker.wake()",
        "model/sync.rs": "is_held.store(",
    ];
    a_pinned_worker_takes_posts_and_lets_go_of_memory, Some(2), [
        "engine/doorbell.rs": "rung.swap(false",
    ];
}

/// It takes one packet in each step, so that a second request is left pending.
struct CountingLink {
    port: Option<ShmPort>,
    /// Written once for each packet that leaves and each frame that arrives.
    served: Event,
    /// Written in every step.
    region: Option<Arc<Memory>>,
    is_full: bool,
}

impl Link for CountingLink {
    fn send(&mut self, _: &Outbound<'_>, _: &mut Writer<'_>) -> u32 {
        if std::mem::replace(&mut self.is_full, true) {
            return 0;
        }
        self.served.write();
        1
    }

    fn flush(&mut self) -> bool {
        self.region.iter().for_each(|region| region.write(1));
        self.is_full = false;
        false
    }

    fn receive(&mut self, _: &mut dyn Sink, _: Option<&mut Filter<'_>>) -> usize {
        let Some(port) = &mut self.port else { return 0 };
        let frames = port.receive(usize::MAX);
        port.release();
        (0..frames).for_each(|_| self.served.write());
        frames
    }

    fn watch(&mut self, mut sleeper: Option<&mut Sleeper<'_>>) -> bool {
        self.port.as_mut().is_some_and(|port| port.watch_for(&mut sleeper))
    }

    fn set_carrier(&mut self, _: bool) {}

    fn counters(&mut self) -> Counters {
        Counters::default()
    }
}

static PATH: LazyLock<Arc<Path>> = LazyLock::new(|| {
    let [source, destination] = [1, 2].map(|host| IpAddr::from([198, 18, 0, host]));
    let envelope = Envelope::new(Addressing {
        framing: Framing::Ipv4,
        source_mac: [2; 6],
        vlan: None,
        source: source.into(),
        destination: destination.into(),
        traffic_class: 0,
        flow_label: 0,
        hop_limit: 64,
        source_port: ROCE_UDP_PORT,
        destination_port: ROCE_UDP_PORT,
    });
    let (next_hop, (interface, audience)) = (NextHop::fixed(destination, [4; 6]), Default::default());
    Arc::new(Path { envelope, next_hop, local: false, static_rate_kbps: 0, interface, audience })
});

/// The application's end of a UC queue pair, whose requests need no answer.
struct Poster {
    number: Qpn,
    wqes: Producer<Wqe>,
    doorbell: Arc<Doorbell>,
}

impl Poster {
    /// Returns the worker's end too, in RTS.
    fn new(number: u32) -> (Self, Box<Scheduled>) {
        let (number, observer, doorbell): (_, Observer, _) =
            (Qpn::new(number), Arc::new(drop), Arc::default());
        let completions = Arc::new(CompletionQueue::new(1, Default::default(), Arc::clone(&observer)));
        let (wqes, sends) = send_queue(8, 0, 0);
        let parts = Parts {
            service: Service::UnreliableConnected,
            domain: Domain(0),
            sends,
            receives: Arc::new(ReceiveQueue::new(Domain(0), 1, 1, None)),
            send_completions: completions.writer(),
            receive_completions: completions.writer(),
            shared_state: Arc::default(),
            observer,
        };
        let mut queue_pair = QueuePair::new(number, parts);
        for state in [State::Init, State::ReadyToReceive, State::ReadyToSend] {
            queue_pair.modify(state, Settings { path: Some(Arc::clone(&PATH)), ..Settings::default() });
        }
        let scheduled = Scheduled::new(queue_pair, Arc::clone(&doorbell));
        (Self { number, wqes, doorbell }, scheduled)
    }

    /// Adds so many empty SENDs, and tells nobody.
    fn publish(&mut self, count: u32) {
        let (operation, payload) = (&Operation::send(Trailer::NONE), Payload::Sges(&[]));
        for _ in 0..count {
            let (wqe, spare) = self.wqes.stage_in_place().unwrap();
            wqe.compile(
                spare,
                Request { id: 0, operation, flags: Flags::empty(), payload, bytes: 0 },
                Mtu::Bytes256,
            );
        }
        self.wqes.publish();
    }
}

/// One worker with one queue pair.
struct Device {
    engine: Arc<Engine>,
    poster: Poster,
    served: Event,
}

impl Device {
    /// Its thread is not [started](Self::started) yet.
    fn new(mode: Mode, timers: Timers, port: Option<ShmPort>) -> Self {
        thread::set_timers(timers);
        let served = Event::new();
        let link = CountingLink { port, served, region: None, is_full: false };
        let mut engine = Engine::start(Mode::Manual, vec![link], 1).unwrap();
        let poster = add_queue_pair(&engine);
        engine.step_at(Instant::now());
        engine.mode = mode;
        Self { engine: engine.into(), poster, served }
    }

    fn started(mut self) -> Self {
        Arc::get_mut(&mut self.engine).unwrap().start_threads().unwrap();
        self
    }

    fn inline() -> Self {
        Self::new(Mode::Inline, Timers::Fire, None)
    }

    /// Posts `count` requests at once, behind `ahead` others.
    fn post(&mut self, count: u32, ahead: u32) {
        self.poster.publish(count);
        self.engine.ring(self.poster.number, &self.poster.doorbell, || ahead);
    }

    fn set_region(&self, region: Option<Arc<Memory>>) {
        self.engine.call(0, |worker| {
            worker.with_bare_link(|link, _| link.downcast_mut::<CountingLink>().unwrap().region = region)
        });
    }

    /// Registers memory that every step writes to.
    fn register(&self) -> Arc<Memory> {
        let memory = Arc::<Memory>::default();
        self.set_region(Some(Arc::clone(&memory)));
        memory
    }

    /// Deregisters it, and uses it for something else.
    fn revoke(&self, memory: &Memory) {
        self.set_region(None);
        memory.write(2);
    }

    /// Sleeps until so many packets and frames have been served, and closes the device.
    fn finish(self, count: u32) {
        let mut served = 0;
        while served < count {
            descriptor::wait(&[self.served.0]);
            served += self.served.read();
        }
        drop(Arc::into_inner(self.engine).expect("the other callers have ended"));
        assert_eq!(served + self.served.read(), count, "something was served twice");
    }
}

fn add_queue_pair(engine: &Engine) -> Poster {
    let (poster, scheduled) = Poster::new(2);
    engine.call(0, |worker| worker.dispatcher.scheduler.admit(scheduled));
    poster
}

fn plain_posts_leave_though_the_caller_never_returns() {
    let mut device = Device::inline().started();
    device.post(1, 0);
    device.post(1, 0);
    device.finish(2);
}

fn corked_posts_leave_though_the_caller_never_returns() {
    let mut device = Device::inline().started();
    device.post(1, u32::MAX);
    device.post(1, u32::MAX);
    device.finish(2);
}

/// The poll and one timeout send the thread to doze.
fn dozing() -> Device {
    let device = Device::new(Mode::Inline, Timers::ShortNaps(CORK_NAP), None);
    device.engine.poll();
    device.started()
}

fn a_corked_post_cuts_a_doze_short() {
    let mut device = dozing();
    device.post(1, u32::MAX);
    device.finish(1);
}

fn a_post_that_finds_the_worker_taken_cuts_a_doze_short() {
    let mut device = dozing();
    let engine = Arc::clone(&device.engine);
    let poller = thread::start(move || engine.poll());
    device.post(1, 0);
    poller.join().unwrap();
    device.finish(1);
}

/// More requests than one post runs steps for.
fn what_a_callers_step_leaves_is_finished() {
    let mut device = Device::inline().started();
    device.post(5, 0);
    device.finish(5);
}

/// Each piece of mail is a queue pair that moves in with a request.
fn no_mail_is_lost() {
    let arrivals = [3, 4].map(|number| {
        let (mut poster, scheduled) = Poster::new(number);
        poster.publish(1);
        Mail::Arrival(Some(scheduled))
    });
    let device = Device::new(Mode::Inline, Timers::StopAfter(0), None).started();
    arrivals.into_iter().for_each(|mail| device.engine.shared.mailboxes.send(0, mail));
    device.finish(2);
}

/// A poll shares the port with the sleeping thread, and can take the ring that was meant for it.
fn a_frame_is_served_though_a_poll_answers_the_bell() {
    let (near, mut far) = ShmPort::pair().unwrap();
    let device = Device::new(Mode::Inline, Timers::Fire, Some(near)).started();
    let peer = thread::start(move || send(&mut far, 1));
    device.engine.poll();
    device.finish(1);
    peer.join().unwrap();
}

/// The poll and one timeout send the thread to doze, where it would not hear the frame.
fn handing_back_ends_a_doze() {
    let (near, mut far) = ShmPort::pair().unwrap();
    let device = Device::new(Mode::Inline, Timers::StopAfter(1), Some(near));
    device.engine.poll();
    let device = device.started();
    device.engine.hand_back();
    send(&mut far, 1);
    device.finish(1);
}

/// A poller and the background thread both write to it, so this shows too that they take turns.
fn revoked_memory_is_left_alone() {
    let device = Device::inline();
    let memory = device.register();
    let device = device.started();
    let engine = Arc::clone(&device.engine);
    let poller = thread::start(move || engine.poll());
    device.revoke(&memory);
    poller.join().unwrap();
    device.finish(0);
}

fn a_pinned_worker_takes_posts_and_lets_go_of_memory() {
    let device = Device::new(Mode::Pinned(vec![0]), Timers::Fire, None);
    let memory = device.register();
    let mut device = device.started();
    // A pinned thread begins with new tables.
    device.poster = add_queue_pair(&device.engine);
    device.post(1, 0);
    device.post(1, 0);
    device.revoke(&memory);
    device.finish(2);
}
