//! In steady state no thread of the process allocates.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use xroce::*;
use xroce_datapath::memory::Domain;
use xroce_datapath::queue::{ReceiveQueue, send_queue};
use xroce_lab::{Wire, require};

use crate::support::*;

struct Counting(AtomicU64);

static ALLOCATED_BYTES: AtomicU64 = AtomicU64::new(0);

/// All that the process has ever asked for.
pub fn allocated_bytes() -> u64 {
    ALLOCATED_BYTES.load(Ordering::Relaxed)
}

thread_local! {
    /// Bytes that this thread has allocated, less those that it has freed.
    static HELD_BYTES: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: everything is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Ordering::Relaxed);
        ALLOCATED_BYTES.fetch_add(layout.size() as u64, Ordering::Relaxed);
        HELD_BYTES.set(HELD_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    /// The default would write the zeros, and leave the tests of locking no page to fault on.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Ordering::Relaxed);
        ALLOCATED_BYTES.fetch_add(layout.size() as u64, Ordering::Relaxed);
        HELD_BYTES.set(HELD_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HELD_BYTES.set(HELD_BYTES.get() - layout.size() as isize);
        // SAFETY: the memory came from `System`.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting(AtomicU64::new(0));

/// The test harness and the kernel's news allocate now and then, so one clean round is the proof:
/// an allocation per packet or per request would spoil them all.
fn assert_steady(pair: &Pair, workers: [usize; 2]) {
    let queues = pair.queues();
    let [a, b] = pair.connect(&queues, workers);
    let [local, remote] = [0, 1].map(|side| pair.register(side, vec![0; 1 << 15]));
    let (all, there) = (local.slice(..), remote.remote(0));
    let requests = [
        SendRequest::send(all),
        SendRequest::write_with_immediate(Data::Word(1), there, 1),
        SendRequest::write(all, there),
        SendRequest::read(all, there),
        SendRequest::fetch_add(local.slice(..8), there, 1),
    ];
    let round = || {
        let before = ALLOCATOR.0.load(Ordering::Relaxed);
        for _ in 0..3 {
            (0..32).for_each(|id| b.post_receive(id, &[remote.slice(..)]).unwrap());
            requests.iter().cycle().take(80).for_each(|request| a.post_send(request.signaled()).unwrap());
            (0..80).for_each(|_| drop(succeed(&queues[0])));
            (0..32).for_each(|_| drop(succeed(&queues[1])));
        }
        ALLOCATOR.0.load(Ordering::Relaxed) - before
    };
    assert!(ALLOCATOR.0.load(Ordering::Relaxed) != 0, "the allocator does not count");
    let spoiled: Vec<_> = std::iter::repeat_with(round).take(10).take_while(|&count| count != 0).collect();
    assert!(spoiled.len() < 10, "allocations in each round: {spoiled:?}");
    assert!(pair.device(0).counters().sent_packets > 800);
}

#[test]
fn nothing_is_allocated_on_the_memory_link() {
    assert_steady(&Pair::in_memory([&inline(1), &inline(1)]), [0, 0]);
    assert_steady(&Pair::in_memory([&inline(2), &pinned(1)]), [1, 0]);
}

#[test]
fn nothing_is_allocated_over_af_xdp() {
    require!();
    assert_steady(&Pair::on_veth(Wire::default(), [&inline(1), &inline(1)]), [0, 0]);
    assert_steady(&Pair::on_veth(Wire { queues: 2, ..Wire::default() }, [&inline(2), &inline(2)]), [1, 0]);
}

#[test]
fn futures_allocate_nothing_once_the_pool_has_their_sizes() {
    use xroce::tokio::{Channel, Host};
    let pair = Pair::in_memory([&inline(1), &inline(1)]);
    let test = async {
        let [client, server] = [0, 1].map(|side| Host::new(pair.device(side)).unwrap());
        let (listener, region) =
            (server.listen("0.0.0.0:1").unwrap(), server.register(vec![0; 64], Access::FULL));
        let (a, b) = ::tokio::try_join!(client.connect("198.18.0.2:1"), listener.accept()).unwrap();
        let ([a, b], there) =
            ([a, b].map(|it| Channel::new(it).unwrap()), region.as_ref().unwrap().remote(0));
        let mut spoiled = Vec::with_capacity(10);
        while spoiled.len() < 10 && spoiled.last() != Some(&0) {
            let before = ALLOCATOR.0.load(Ordering::Relaxed);
            for bytes in [8, 20_000].into_iter().cycle().take(100) {
                ::tokio::try_join!(a.send(&[0; 20_000][..bytes]), b.receive()).unwrap();
                let read = a.connection().read(there, 64).await.unwrap();
                ::tokio::try_join!(a.connection().write(there, read), a.connection().fetch_add(there, 1))
                    .unwrap();
            }
            spoiled.push(ALLOCATOR.0.load(Ordering::Relaxed) - before);
        }
        assert_eq!(spoiled.last(), Some(&0), "allocations in each round: {spoiled:?}");
    };
    ::tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
}

#[test]
fn an_idle_connection_takes_under_two_kib_beside_its_queues() {
    /// The median leaves out a call that the background thread happened to run.
    fn bytes_of<T>(make: impl Fn() -> T) -> isize {
        let measure = |_| {
            let before = HELD_BYTES.get();
            let _kept = make();
            HELD_BYTES.get() - before
        };
        let mut sizes = [(); 101].map(measure);
        *sizes.select_nth_unstable(50).1
    }
    let pair = Pair::in_memory([&inline(1), &inline(1)]);
    let (queues, sizes) = (pair.queues(), Capacities::default());
    let domain = pair.device(0).create_domain().unwrap();
    let whole = bytes_of(|| {
        let queue_pair = domain.create_queue_pair(&QueuePairOptions::reliable(&queues[0])).unwrap();
        queue_pair.connect(queue_pair.endpoint().unwrap(), &ConnectOptions::default()).unwrap();
        queue_pair
    });
    let work_queues = bytes_of(|| {
        let receives =
            Box::new(ReceiveQueue::new(Domain(1), sizes.receive_depth, sizes.receive_pieces, None));
        (send_queue(sizes.send_depth, sizes.send_pieces, sizes.inline_bytes), receives)
    });
    println!("{} bytes beside {work_queues} of queues", whole - work_queues);
    assert!((512..2048).contains(&(whole - work_queues)));
}
