//! The default layouts against the model, with the rings and habits of real drivers.

use super::layout::{Demand, Layout, SEGMENT_BYTES};
use super::model::Model;
use crate::link::{Link, Nic};
use crate::port::Port;

const ALL: usize = usize::MAX;
/// The default rings of igb, i40e, mlx5 and ice, and the chunks of their longest zero-copy frames.
const NICS: [(u32, u32); 4] = [(256, 1), (512, 2), (1024, 1), (2048, 2)];

fn layout(queues: usize, (nic_ring, frame_chunks): (u32, u32)) -> Layout {
    let demand = Demand { queues, senders: 1, nic_ring, frame_chunks };
    demand.fit(demand.usual_budget(usize::MAX)).unwrap()
}

fn flood(model: &Model, bytes: usize) -> usize {
    let mut driver = model.driver();
    let frames = (0..5000).filter(|_| driver.arrive(&[7; 4170][..bytes], SEGMENT_BYTES)).count();
    driver.show(ALL);
    frames
}

#[test]
fn no_idle_queue_of_128_asks_for_a_wake_up_and_each_holds_a_window() {
    for nic in NICS {
        let layout = layout(128, nic).without_transmit();
        let queues: Vec<_> =
            (0..if nic.0 == 256 { 128 } else { 1 }).map(|_| Model::with_layout(layout)).collect();
        for (model, mut port) in queues {
            assert_eq!((port.receive(64), port.flush(), port.watch(true)), (0, false, false));
            assert_eq!(model.driver().system_calls, 0, "{nic:?}");
            assert!(flood(&model, 2085 * nic.1 as usize) >= 256, "{nic:?}");
        }
    }
}

#[test]
fn a_worker_that_stops_with_all_that_it_can_hold_leaves_the_nic_half_its_ring() {
    for (nic, queues) in NICS.into_iter().flat_map(|nic| [(nic, 1), (nic, 128)]) {
        let (model, mut port) = Model::with_layout(layout(queues, nic));
        let mut loans = Vec::new();
        for _ in 0..40 {
            flood(&model, 4170);
            loans.extend((0..port.receive(64)).filter_map(|index| port.lend(index)));
        }
        flood(&model, 4170);
        let mut driver = model.driver();
        assert!(driver.can_receive(nic.0 as usize / 2), "{nic:?} {queues}");
    }
}

#[test]
fn a_window_of_long_frames_leaves_before_the_first_interrupt() {
    let (model, mut port) = Model::with_layout(layout(128, NICS[3]));
    model.driver().awaiting_interrupt = Some(Vec::new());
    for _ in 0..256 {
        assert!(port.send_frame([1; 4170][..].into()));
        port.flush();
        model.driver().fetch(ALL);
        model.driver().finish(ALL);
    }
    assert!(port.reserve(60).is_none() && port.flush());
    model.driver().interrupt();
    assert!(port.reserve(60).is_some());
}

#[test]
fn frames_that_a_dead_link_never_takes_keep_no_worker_awake() {
    let [(_failed, mut active), (_idle, standby)] = [(); 2].map(|()| Model::with_layout(layout(1, NICS[0])));
    assert!(active.send_frame([1; 60][..].into()));
    let mut nic = Nic::new(vec![Box::new(active), Box::new(standby)]).unwrap();
    assert!(nic.flush());
    nic.set_carrier(false);
    assert!(!nic.flush());
    nic.ports.reverse();
    nic.set_carrier(true);
    assert!(!nic.flush());
}

#[test]
fn a_port_sleeps_through_a_restart_and_then_works() {
    let (model, mut port) = Model::with_layout(layout(1, NICS[2]));
    assert!(port.send_frame([1; 60][..].into()) && port.flush());
    model.driver().fetch(ALL);
    model.driver().restart();
    assert!(port.send_frame([2; 60][..].into()) && !port.flush());
    assert_eq!((flood(&model, 60), port.receive(64)), (0, 0));

    model.driver().is_restarting = false;
    assert!(port.flush() && !port.watch(true));
    model.driver().fetch(ALL);
    model.driver().finish(ALL);
    assert_eq!(model.driver().sent, [[2; 60]]);
    assert!(flood(&model, 60) >= 256);
}
