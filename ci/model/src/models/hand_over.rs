//! Callers against a worker's own thread. After its last call the application sleeps until its work
//! has been served, so work that nobody picks up is a deadlock.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{JoinHandle, spawn};

use super::rings::send;
use super::{Memory, await_events};
use crate::engine::{Doorbell, Engine, Mode, Parts};
use crate::port::shm::ShmPort;
use crate::queue::ring::{Producer, ring};
use crate::thread::{self, Timers};

struct Device {
    engine: Arc<Engine>,
    requests: Producer<u8>,
    doorbell: Arc<Doorbell>,
    served: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Device {
    fn new(mode: Mode, timers: Timers, port: Option<ShmPort>) -> Self {
        thread::reset(timers);
        let (producer, requests) = ring(8, 0);
        let (doorbell, served) = (Arc::<Doorbell>::default(), Arc::new(OwnedFd::event(0)));
        let parts = Parts { port, requests, doorbell: Arc::clone(&doorbell), served: Arc::clone(&served) };
        Self { engine: Engine::new(mode, parts).into(), requests: producer, doorbell, served, thread: None }
    }

    fn started(mut self) -> Self {
        self.thread = Some(self.engine.start());
        self
    }

    fn inline() -> Self {
        Self::new(Mode::Inline, Timers::Fire, None)
    }

    /// Posts `count` requests at once, behind `ahead` others.
    fn post(&mut self, count: u32, ahead: u32) {
        (0..count).for_each(|_| assert!(self.requests.stage(0).is_some()));
        self.requests.publish();
        self.engine.ring(0, &self.doorbell, || ahead);
    }

    /// Registers memory that every step writes to.
    fn register(&self) -> Arc<Memory> {
        let memory = Arc::<Memory>::default();
        let region = Arc::clone(&memory);
        self.engine.call(0, |worker| worker.region = Some(region));
        memory
    }

    /// Deregisters it, and uses it for something else.
    fn revoke(&self, memory: &Memory) {
        self.engine.call(0, |worker| worker.region = None);
        memory.write(2);
    }

    fn finish(mut self, served: u32) {
        await_events(&self.served, served);
        self.engine.stop(self.thread.take().unwrap());
        assert_eq!(self.served.read(), 0, "something was served twice");
    }
}

pub fn plain_posts_leave_though_the_caller_never_returns() {
    let mut device = Device::inline().started();
    device.post(1, 0);
    device.post(1, 0);
    device.finish(2);
}

pub fn corked_posts_leave_though_the_caller_never_returns() {
    let mut device = Device::inline().started();
    device.post(1, u32::MAX);
    device.post(1, u32::MAX);
    device.finish(2);
}

/// The poll and one timeout send the thread to doze.
fn dozing() -> Device {
    let device = Device::new(Mode::Inline, Timers::ShortNaps, None);
    device.engine.poll();
    device.started()
}

pub fn a_corked_post_cuts_a_doze_short() {
    let mut device = dozing();
    device.post(1, u32::MAX);
    device.finish(1);
}

pub fn a_post_that_finds_the_worker_taken_cuts_a_doze_short() {
    let mut device = dozing();
    let engine = Arc::clone(&device.engine);
    let poller = spawn(move || engine.poll());
    device.post(1, 0);
    poller.join().unwrap();
    device.finish(1);
}

/// More requests than one post runs steps for.
pub fn what_a_callers_step_leaves_is_finished() {
    let mut device = Device::inline().started();
    device.post(5, 0);
    device.finish(5);
}

pub fn no_mail_is_lost() {
    let device = Device::new(Mode::Inline, Timers::StopAfter(0), None).started();
    device.engine.mail();
    device.engine.mail();
    device.finish(2);
}

/// A poll shares the port with the sleeping thread, and can take the ring that was meant for it.
pub fn a_frame_is_served_though_a_poll_answers_the_bell() {
    let (near, mut far) = ShmPort::pair().unwrap();
    let device = Device::new(Mode::Inline, Timers::Fire, Some(near)).started();
    let peer = spawn(move || send(&mut far, 1));
    device.engine.poll();
    device.finish(1);
    peer.join().unwrap();
}

/// The poll and one timeout send the thread to doze, where it would not hear the frame.
pub fn handing_back_ends_a_doze() {
    let (near, mut far) = ShmPort::pair().unwrap();
    let device = Device::new(Mode::Inline, Timers::StopAfter(1), Some(near));
    device.engine.poll();
    let device = device.started();
    device.engine.hand_back();
    send(&mut far, 1);
    device.finish(1);
}

/// A poller and the background thread both write to it, so this shows too that they take turns.
pub fn revoked_memory_is_left_alone() {
    let device = Device::inline();
    let memory = device.register();
    let (engine, device) = (Arc::clone(&device.engine), device.started());
    let poller = spawn(move || engine.poll());
    device.revoke(&memory);
    poller.join().unwrap();
    device.finish(0);
}

pub fn a_pinned_worker_takes_posts_and_lets_go_of_memory() {
    let device = Device::new(Mode::Pinned, Timers::Fire, None);
    let memory = device.register();
    let mut device = device.started();
    device.post(1, 0);
    device.post(1, 0);
    device.revoke(&memory);
    device.finish(2);
}
