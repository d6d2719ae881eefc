//! Once a call has ended a region, a window or a queue pair, its memory is left alone, however busy the
//! workers were. The memory is made inaccessible at once, so a late read or write crashes the test.
#![allow(unsafe_code)]

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use xroce::*;
use xroce_lab::{Wire, eventually, require};

use crate::support::*;

/// Together they make a flood of 16 GiB, which is never over before it is cut short.
const BYTES: usize = 4 << 20;
const REQUESTS: u32 = 4096;
/// Over 32 MiB, which the allocator unmaps when it is freed.
const VAST_QUEUE_ENTRIES: u32 = 700_000;

const REQUESTER: usize = 0;
const RESPONDER: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flood {
    Send,
    Write,
    ReadAndAdd,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Deregister,
    Destroy,
    DestroyWithCompletionQueue,
    Reset,
    DropWindow,
    DeregisterUnderWindow,
}

struct End {
    memory: *mut u8,
    region: Option<RawRegion>,
    queue_pair: Option<QueuePair>,
    all: Slice,
}

impl End {
    fn new(domain: &ProtectionDomain, entries: u32) -> Self {
        let (protection, access) = (ProtFlags::READ | ProtFlags::WRITE, Access::FULL | Access::BIND_WINDOW);
        // SAFETY: the mapping is new and is never unmapped. That xroce is done with it by the time that it
        // is fenced is what is being tested.
        let (memory, region) = unsafe {
            let memory =
                mmap_anonymous(std::ptr::null_mut(), BYTES, protection, MapFlags::PRIVATE).unwrap().cast();
            (memory, domain.register_raw(memory, BYTES, 0, access).unwrap())
        };
        let mut options =
            QueuePairOptions::reliable(&domain.device().create_completion_queue(entries).unwrap());
        (options.capacities.send_depth, options.capacities.receive_depth) = (REQUESTS, REQUESTS);
        options.signal_all = true;
        let all = Slice { address: 0, length: BYTES as u32, key: region.key() };
        Self {
            memory,
            region: Some(region),
            queue_pair: Some(domain.create_queue_pair(&options).unwrap()),
            all,
        }
    }

    fn queue_pair(&self) -> &QueuePair {
        self.queue_pair.as_ref().unwrap()
    }

    fn completions(&self) -> &CompletionQueue {
        &self.queue_pair().options().send_completions
    }

    fn fence(&self) {
        // SAFETY: see `new`.
        unsafe { mprotect(self.memory.cast(), BYTES, MprotectFlags::empty()) }.unwrap();
    }
}

/// Returns once the flood is well under way in both directions.
fn start(flood: Flood, [from, to]: &[End; 2], key: u32) {
    let (remote, mut batch) = (Remote { address: 0, key }, from.queue_pair().send_batch());
    for index in 0..REQUESTS {
        to.queue_pair().post_receive(0, &[to.all]).unwrap();
        let request = match flood {
            Flood::Send => SendRequest::send(from.all),
            Flood::Write => SendRequest::write(from.all, remote),
            Flood::ReadAndAdd if index % 2 == 1 => SendRequest::read(from.all, remote),
            Flood::ReadAndAdd => SendRequest::fetch_add(Slice { length: 8, ..from.all }, remote, 1),
        };
        batch.push(request).unwrap();
    }
    drop(batch);
    eventually("traffic", || from.queue_pair().counters().received_packets > 2);
}

fn cut_short(pair: &Pair, flood: Flood, side: usize, ending: Ending) {
    println!("{flood:?}, ended on side {side} by {ending:?}");
    let vast = |end| end == side && ending == Ending::DestroyWithCompletionQueue;
    let mut ends =
        [0, 1].map(|end| End::new(&pair.domains[end], if vast(end) { VAST_QUEUE_ENTRIES } else { REQUESTS }));
    let mut options = ConnectOptions::default();
    options.timeout = 21;
    for end in [0, 1] {
        ends[end].queue_pair().connect(ends[1 - end].queue_pair().endpoint().unwrap(), &options).unwrap();
    }
    let mut window = matches!(ending, Ending::DropWindow | Ending::DeregisterUnderWindow).then(|| {
        let (window, end) = (pair.domains[side].create_window(WindowType::Two).unwrap(), &ends[side]);
        let bind = SendRequest::bind_raw(window.key(1), end.all.key, 0, BYTES as u64, Access::REMOTE);
        end.queue_pair().post_send(bind).unwrap();
        succeed(end.completions());
        window
    });
    start(flood, &ends, window.as_ref().map_or(ends[RESPONDER].all.key, |window| window.key(1)));

    match ending {
        Ending::Deregister | Ending::DeregisterUnderWindow => ends[side].region = None,
        Ending::Destroy | Ending::DestroyWithCompletionQueue => ends[side].queue_pair = None,
        Ending::Reset => ends[side].queue_pair().modify(&Attributes::to(State::Reset)).unwrap(),
        Ending::DropWindow => window = None,
    }
    ends[side].fence();

    if matches!(ending, Ending::Deregister | Ending::DeregisterUnderWindow | Ending::DropWindow) {
        let statuses = std::iter::repeat_with(|| next(ends[REQUESTER].completions()).status);
        let expected = match (side, flood) {
            (REQUESTER, _) => Status::LocalProtection,
            (_, Flood::Send) => Status::RemoteOperation,
            _ => Status::RemoteAccess,
        };
        assert_eq!(
            statuses.take(REQUESTS as usize).find(|&status| status != Status::Success),
            Some(expected)
        );
    }
    drop(window);
    let_frames_in_flight_arrive(pair);
}

/// Makes a round trip through every worker, behind whatever is on its way.
fn let_frames_in_flight_arrive(pair: &Pair) {
    let (queues, workers) = (pair.queues(), pair.device(0).path_report().workers);
    for worker in 0..workers {
        let [a, _b] = pair.connect(&queues, [worker, 0]);
        a.post_send(SendRequest::write(&[], Remote { address: 0, key: 0 }).signaled()).unwrap();
        succeed(&queues[0]);
    }
}

fn tear_down_under_traffic(pair: &Pair) {
    for side in [REQUESTER, RESPONDER] {
        for flood in [Flood::Send, Flood::Write, Flood::ReadAndAdd] {
            for ending in [Ending::Deregister, Ending::Destroy, Ending::Reset] {
                cut_short(pair, flood, side, ending);
            }
        }
        cut_short(pair, Flood::Send, side, Ending::DestroyWithCompletionQueue);
    }
    for flood in [Flood::Write, Flood::ReadAndAdd] {
        for ending in [Ending::DropWindow, Ending::DeregisterUnderWindow] {
            cut_short(pair, flood, RESPONDER, ending);
        }
    }
}

#[test]
fn memory_is_left_alone_by_inline_workers() {
    tear_down_under_traffic(&Pair::in_memory([&inline(2), &inline(2)]));
}

#[test]
fn memory_is_left_alone_by_pinned_workers() {
    let mut configs = [pinned(2), pinned(2)];
    (0..2).for_each(|side| _ = configs[side].cores.remove(side));
    tear_down_under_traffic(&Pair::in_memory(configs.each_ref()));
}

#[test]
fn memory_is_left_alone_over_af_xdp() {
    require!();
    tear_down_under_traffic(&Pair::on_veth(Wire { queues: 2, ..Wire::default() }, [&inline(1), &inline(2)]));
}

#[test]
fn a_receiver_that_leaves_at_once_still_acknowledges() {
    let pair = Pair::in_memory([&inline(1), &inline(1)]);
    for _ in 0..20 {
        let queues = pair.queues();
        let [a, b] = pair.connect(&queues, [0, 0]);
        // An end that has just spoken holds its ACK back for its next request.
        for (from, to, side) in [(&b, &a, 0), (&a, &b, 1)] {
            to.post_receive(0, &[]).unwrap();
            let send = SendRequest::send(&[]);
            from.post_send(if side == 1 { send.signaled() } else { send }).unwrap();
            succeed(&queues[side]);
        }
        drop(b);
        assert_eq!(succeed(&queues[0]).kind, CompletionKind::Send);
    }
}
