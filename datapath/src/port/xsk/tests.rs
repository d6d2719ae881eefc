//! The port against the model of a zero-copy driver.

use std::collections::VecDeque;

use super::layout::SEGMENT_BYTES;
use super::model::{LAYOUT, Model, TRANSMIT_SLOTS};
use super::port::RingPort;
use super::rings::Kick;
use crate::port::{Loan, MAX_FRAME_BYTES, MIN_HEAD_BYTES, Port};

const ALL: usize = usize::MAX;
const RECEIVE_CHUNKS: usize = LAYOUT.receive_chunks as usize;
const TRANSMIT_CHUNKS: usize = LAYOUT.transmit_chunks as usize;

fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    let mut frame = vec![0; bytes];
    fastrand::Rng::with_seed(seed as u64).fill(&mut frame);
    frame
}

fn send(port: &mut impl Port, frame: &[u8]) -> bool {
    let Some(mut room) = port.reserve(frame.len()) else { return false };
    assert_eq!(room.len(), frame.len());
    room.write(0, frame);
    port.commit();
    true
}

fn deliver(model: &Model, frame: &[u8]) -> bool {
    let mut driver = model.driver();
    let arrived = driver.arrive(frame, SEGMENT_BYTES);
    driver.show(ALL);
    arrived
}

/// Sends small frames, which the driver takes and does not complete, until the port has no chunk left.
fn exhaust(model: &Model, port: &mut impl Port) -> usize {
    let step = |number: &usize| {
        let accepted = send(port, &pattern(*number, 60));
        port.flush();
        model.driver().fetch(ALL);
        accepted
    };
    (0..2 * TRANSMIT_CHUNKS).take_while(step).count()
}

#[test]
fn an_idle_port_makes_no_system_call() {
    let (model, mut port) = Model::with_port();
    assert_eq!(port.receive(32), 0);
    port.release();
    assert!(port.reserve(100).is_some());
    assert!(!port.flush());
    assert_eq!(model.driver().system_calls, 0);
}

#[test]
fn a_busy_polling_port_runs_the_driver_when_it_finds_nothing() {
    let (model, mut port) = Model::with_options(MAX_FRAME_BYTES, true);
    deliver(&model, &[1; 60]);
    assert_eq!((port.receive(32), model.driver().system_calls), (1, 0));
    assert_eq!((port.receive(32), model.driver().system_calls), (0, 1));
}

#[test]
fn a_batch_costs_one_kick_and_none_while_the_driver_is_awake() {
    let (model, mut port) = Model::with_port();
    for _ in 0..2 {
        assert!((0..4).all(|_| send(&mut port, &[1; 60])));
        assert!(port.flush());
        assert_eq!(model.driver().system_calls, 1);
    }
    model.driver().fetch(8);
    assert!(!port.flush());
}

#[test]
fn a_chunk_is_not_reused_before_its_late_completion() {
    let (model, mut port) = Model::with_port();
    assert_eq!(exhaust(&model, &mut port), TRANSMIT_CHUNKS);
    assert!(port.flush(), "a port that waits for a completion must be called again");

    model.driver().finish(ALL);
    assert!(!port.flush());
    let expected: Vec<_> = (0..TRANSMIT_CHUNKS).map(|number| pattern(number, 60)).collect();
    assert_eq!(model.driver().sent, expected);
}

#[test]
fn the_chunk_completed_last_is_used_first() {
    let (model, mut port) = Model::with_port();
    let first = port.reserve(60).unwrap().head.as_ptr();
    port.commit();
    port.flush();
    model.driver().fetch(1);
    model.driver().finish(1);
    port.flush();
    assert_eq!(port.reserve(60).unwrap().head.as_ptr(), first);
}

#[test]
fn a_full_transmit_ring_refuses_a_frame_whole() {
    let (model, mut port) = Model::with_port();
    assert!((1..TRANSMIT_SLOTS).all(|_| send(&mut port, &[1; 60])));
    assert!(!send(&mut port, &[2; 4170]));
    assert!(port.flush());
    model.driver().fetch(1);
    assert!(send(&mut port, &[2; 4170]));
    assert!(!send(&mut port, &[3; 60]));
}

#[test]
fn one_flush_kicks_again_while_the_driver_gets_somewhere() {
    let (model, mut port) = Model::with_port();
    model.driver().kicks =
        [(2, Kick::Again), (1, Kick::Dropped), (0, Kick::Again), (3, Kick::Accepted)].into();
    assert!((0..6).all(|_| send(&mut port, &[1; 60])));
    assert_eq!((port.flush(), model.driver().system_calls), (true, 3));
    assert_eq!((port.flush(), model.driver().system_calls), (false, 4));
    assert_eq!(port.drops().transmit_failed, 1);
}

#[test]
fn a_link_that_is_down_is_not_spun_on_and_gets_its_frames_later() {
    let (model, mut port) = Model::with_port();
    model.driver().kicks = [(0, Kick::Down), (1, Kick::Accepted)].into();
    send(&mut port, &[1; 60]);
    assert!(!port.flush());
    assert!(!port.flush());
    model.driver().finish(ALL);
    assert_eq!(model.driver().sent, [[1; 60]]);
}

#[test]
fn a_frame_that_the_socket_cannot_carry_is_counted_and_costs_no_chunk() {
    let (model, mut port) = Model::with_options(SEGMENT_BYTES, false);
    assert!(port.reserve(MAX_FRAME_BYTES + 1).is_none());
    assert!(send(&mut port, &[1; SEGMENT_BYTES + 1]) && send(&mut port, &[]));
    assert_eq!(port.drops().transmit_failed, 2);
    assert_eq!(exhaust(&model, &mut port), TRANSMIT_CHUNKS);
}

#[test]
fn a_starved_driver_is_woken_once_chunks_are_back() {
    let (model, mut port) = Model::with_port();
    assert_eq!((0..100).take_while(|_| deliver(&model, &[1; 60])).count(), RECEIVE_CHUNKS);
    assert_eq!(port.receive(1), 1);
    assert!(!deliver(&model, &[1; 60]));
    port.release();
    port.watch(true);
    assert!(deliver(&model, &[1; 60]));
}

#[test]
fn a_starved_driver_is_woken_before_the_worker_sleeps() {
    let (model, mut port) = Model::with_port();
    model.driver().receive_asleep = true;
    port.watch(true);
    assert!(deliver(&model, &[1; 60]));
}

#[test]
fn a_frame_split_across_batches_arrives_whole() {
    let (model, mut port) = Model::with_port();
    let frame = pattern(1, 4170);
    model.driver().arrive(&frame, SEGMENT_BYTES);
    model.driver().show(1);
    assert_eq!(port.receive(32), 0);
    port.release();
    model.driver().show(1);
    assert_eq!(port.receive(32), 1);
    assert_eq!(port.frame(0).to_vec(), frame);
}

#[test]
fn frames_of_a_shape_that_roce_never_has_are_counted_and_their_chunks_reused() {
    let (model, mut port) = Model::with_port();
    for (bytes, segment_bytes) in
        [(MAX_FRAME_BYTES + 1, SEGMENT_BYTES), (9000, 2048), (200, MIN_HEAD_BYTES - 1)]
    {
        model.driver().arrive(&pattern(0, bytes), segment_bytes);
    }
    deliver(&model, &[7; 60]);
    assert_eq!(port.receive(1), 1);
    assert_eq!(port.frame(0).to_vec(), [7; 60]);
    assert_eq!(port.receive(1), 0);
    assert_eq!((port.drops().oversize, model.driver().fill.len()), (3, RECEIVE_CHUNKS));
}

#[test]
fn loans_leave_the_driver_half_its_chunks_and_return_from_any_thread() {
    let (model, mut port) = Model::with_port();
    assert!((0..RECEIVE_CHUNKS / 2).all(|number| deliver(&model, &pattern(number, 4170))));
    let loans: Vec<_> = (0..port.receive(ALL)).map_while(|index| port.lend(index)).collect();
    assert_eq!(port.receive(1), 0);
    assert_eq!(model.driver().fill.len(), RECEIVE_CHUNKS / 2);

    let read = |(number, loan): (usize, Loan)| assert_eq!(loan.frame().to_vec(), pattern(number, 4170));
    std::thread::spawn(move || loans.into_iter().enumerate().for_each(read)).join().unwrap();
    assert_eq!(port.receive(1), 0);
    assert_eq!(model.driver().fill.len(), RECEIVE_CHUNKS);
}

#[test]
fn a_frame_is_lent_once_and_its_loan_outlives_the_port() {
    let (model, mut port) = Model::with_port();
    deliver(&model, &[7; 60]);
    port.receive(1);
    let loan = port.lend(0).unwrap();
    assert!(port.lend(0).is_none());
    drop((model, port));
    assert_eq!(loan.frame().to_vec(), [7; 60]);
}

/// A port and a driver that take random turns.
struct Run {
    random: fastrand::Rng,
    model: Model,
    port: RingPort<Model>,
    committed: Vec<Vec<u8>>,
    arrived: VecDeque<Vec<u8>>,
    loans: Vec<(Loan, Vec<u8>)>,
}

impl Run {
    fn frame(&mut self) -> Vec<u8> {
        let shortest = if self.random.bool() { 1 } else { SEGMENT_BYTES - 2 };
        pattern(self.random.usize(..), self.random.usize(shortest..=MAX_FRAME_BYTES))
    }

    fn step(&mut self) {
        let count = self.random.usize(1..8);
        match self.random.u8(..10) {
            0 => (0..count).for_each(|_| self.send()),
            1 => drop(self.port.flush()),
            2 => self.model.driver().fetch(count),
            3 => self.model.driver().finish(count),
            4 => (0..count).for_each(|_| self.arrive()),
            5 => self.model.driver().show(2 * count - 1),
            6 => self.receive(count),
            7 => self.end_loan(),
            8 => drop(self.port.reserve(600 * count).map(|room| room.head.fill(0xee))),
            _ => self.model.driver().fill_slots = 6 * count,
        }
    }

    fn send(&mut self) {
        let frame = self.frame();
        if send(&mut self.port, &frame) {
            self.committed.push(frame);
        }
    }

    fn arrive(&mut self) {
        let frame = self.frame();
        if self.model.driver().arrive(&frame, if self.random.bool() { 3072 } else { SEGMENT_BYTES }) {
            self.arrived.push_back(frame);
        }
    }

    fn receive(&mut self, limit: usize) {
        let frames = self.port.receive(limit);
        assert!(frames <= limit);
        for index in 0..frames {
            let expected = self.arrived.pop_front().unwrap();
            assert!(self.port.frame(index).to_vec() == expected, "a received frame changed");
            if self.random.bool() {
                self.loans.extend(self.port.lend(index).map(|loan| (loan, expected)));
            }
        }
        if self.random.bool() {
            self.port.release();
        }
    }

    fn end_loan(&mut self) {
        if !self.loans.is_empty() {
            let (loan, expected) = self.loans.swap_remove(self.random.usize(..self.loans.len()));
            assert!(loan.frame().to_vec() == expected, "a lent frame changed");
        }
    }

    fn drain(&mut self) {
        self.model.driver().fill_slots = ALL;
        self.model.driver().show(ALL);
        self.receive(ALL);
        (0..self.loans.len()).for_each(|_| self.end_loan());
        self.port.receive(0);
        self.port.flush();
        self.model.driver().fetch(ALL);
        self.model.driver().finish(ALL);
    }
}

#[test]
fn no_chunk_is_leaked_or_reused_early_whatever_the_driver_does() {
    for seed in 0..40 {
        println!("seed {seed}");
        let (model, port) = Model::with_port();
        let random = fastrand::Rng::with_seed(seed);
        let mut run = Run { random, model, port, committed: vec![], arrived: VecDeque::new(), loans: vec![] };
        (0..1000).for_each(|_| run.step());
        run.drain();

        assert!(run.committed.len() > TRANSMIT_CHUNKS && run.model.driver().sent == run.committed);
        assert_eq!(run.arrived.len(), 0);
        assert_eq!(run.model.driver().fill.len(), RECEIVE_CHUNKS);
        assert_eq!(exhaust(&run.model, &mut run.port), TRANSMIT_CHUNKS);
    }
}
