//! Common mistakes, and the line that explains each. Bad keys are in [`super::keys`].

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use super::harness::*;
use super::puppet::*;
use crate::*;

fn fresh() -> QueuePair {
    Sim::new(1, 1, 1).hosts[0].end(Service::ReliableConnected, |_| {}).queue_pair
}

#[test]
fn an_address_without_a_gid_asks_for_a_grh() {
    let queue_pair = fresh();
    let nowhere = Endpoint { gid: Gid::default(), ..queue_pair.endpoint().unwrap() };
    assert_says(queue_pair.connect(nowhere, &ConnectOptions::default()).unwrap_err(), &["GRH", "peer's GID"]);
    assert_eq!(queue_pair.state(), State::Init);
}

#[test]
fn a_transition_names_missing_and_surplus_attributes() {
    let wrong = Attributes { port: Some(1), queue_key: Some(1), ..Attributes::to(State::Init) };
    let error = fresh().modify(&wrong).unwrap_err();
    assert_eq!(error.errno(), libc::EINVAL);
    assert_says(
        error,
        &["RESET to INIT", "needs IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX and does not take IBV_QP_QKEY"],
    );
    assert_says(fresh().modify(&Attributes::to(State::ReadyToSend)).unwrap_err(), &["RESET, INIT, RTR, RTS"]);
}

#[test]
fn a_port_or_gid_index_that_does_not_exist_lists_those_that_do() {
    let queue_pair = fresh();
    queue_pair.initialize().unwrap();
    let error = queue_pair.modify(&Attributes { port: Some(2), ..Attributes::default() }).unwrap_err();
    assert_says(error, &["port 2", "only port is 1"]);
    let options = ConnectOptions { source_index: Some(9), ..ConnectOptions::default() };
    let error = queue_pair.connect(queue_pair.endpoint().unwrap(), &options).unwrap_err();
    assert_says(error, &["GID index 9", "0 (198.18.0.1), 1 (198.18.0.1)"]);
}

#[test]
fn running_out_of_retries_names_the_way_and_whether_the_peer_was_heard() {
    for (heard, verdict) in [(false, "nothing was ever heard"), (true, "was heard from before")] {
        let (sim, end) = facing_puppet(&Terms::default());
        if heard {
            sim.puppet_sends(&header_for(&end, 0x0a, 0), &[]);
        }
        (0..2).for_each(|_| end.post(SendRequest::send(&[])));
        sim.settle();
        let way = "QP 0x000022 at 198.18.0.1 (on memory, next hop 198.18.0.1 at 02:00:c6:12:00:01)";
        // The flushed request carries the cause too.
        let errors: Vec<_> = end.completions().into_iter().map(|it| it.ok().unwrap_err()).collect();
        assert_eq!(errors.len(), 2);
        errors.iter().for_each(|error| assert_says(error, &[way, "8 attempts", verdict]));
    }
}

#[test]
#[allow(unsafe_code)]
fn memory_that_is_unmapped_or_protected_is_refused_by_address() {
    let (domain, page) = (fresh().domain().clone(), rustix::param::page_size());
    let register = |memory: *mut u8, pages: usize, access| {
        // SAFETY: the region is dropped at once, and no queue pair is connected to use it.
        unsafe { domain.register_raw(memory, pages * page, 0, access) }.map(drop)
    };
    // SAFETY: three new pages, of which the second is made read-only and the third inaccessible.
    let start = unsafe {
        let usual = ProtFlags::READ | ProtFlags::WRITE;
        let start = mmap_anonymous(std::ptr::null_mut(), 3 * page, usual, MapFlags::PRIVATE).unwrap();
        mprotect(start.byte_add(page), page, MprotectFlags::READ).unwrap();
        mprotect(start.byte_add(2 * page), page, MprotectFlags::empty()).unwrap();
        start.cast::<u8>()
    };
    let at = |pages: usize, is: &str| format!("address {:#x} is {is}", start.addr() + pages * page);
    assert_eq!([register(start, 1, Access::FULL), register(start, 2, Access::REMOTE_READ)], [Ok(()), Ok(())]);
    assert_says(register(start, 2, Access::FULL).unwrap_err(), &[&at(1, "read-only")]);
    assert_says(register(start, 3, Access::empty()).unwrap_err(), &[&at(2, "not readable")]);
    let unmapped = register(std::ptr::without_provenance_mut(8), 1, Access::empty()).unwrap_err();
    assert_eq!(unmapped.errno(), libc::EFAULT);
    assert_says(unmapped, &["address 0x8 is not mapped"]);
    // SAFETY: nothing refers to the pages any more.
    unsafe { munmap(start.cast(), 3 * page) }.unwrap();
}
