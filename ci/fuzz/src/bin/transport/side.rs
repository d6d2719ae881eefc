//! One host's application: its queue pairs, what it posts, and the completions that it is owed.

use std::collections::BTreeMap;

use xroce::harness::{End, Host};
use xroce::*;
use xroce_fuzz::{Input, reached};

use crate::guarded::GuardedPage;
use crate::memory::{Holder, Memory, Zone, edge, ending_at};

pub const QUEUE_KEY: u32 = 7;
/// The queue pairs of each side. The second RC one takes its receives from a shared queue, and the second side's
/// end of XRC is the target.
pub const LANES: [Service; 5] = {
    use Service::*;
    [ReliableConnected, UnreliableConnected, UnreliableDatagram, ReliableConnected, XrcInitiator]
};
const SHARING_LANE: usize = 3;
const XRC_LANE: usize = 4;
const DEPTH: u32 = 8;

pub struct Side<'a> {
    pub host: &'a Host,
    pub memory: &'a mut Memory,
    pub ends: [Option<End>; LANES.len()],
    peer: AddressHandle,
    completions: CompletionQueue,
    shared_receives: SharedReceiveQueue,
    xrc_domain: XrcDomain,
    xrc_srqs: [SharedReceiveQueue; 2],
    xrc_target: Option<XrcTarget>,
    windows: [Option<MemoryWindow>; 2],
    /// The start and the end of each window, under the key of its latest bind.
    window_edges: [[Remote; 2]; 2],
    /// The requests that have yet to complete, with their lanes. A shared receive has none.
    outstanding: BTreeMap<u64, Option<usize>>,
    last_id: u64,
}

impl<'a> Side<'a> {
    pub fn new(host: &'a Host, memory: &'a mut Memory, peer: Gid) -> Self {
        memory.reset();
        let windows = [WindowType::One, WindowType::Two].map(|kind| host.domain.create_window(kind).unwrap());
        let completions = host.device.create_completion_queue(16 * DEPTH).unwrap();
        let xrc_domain = host.device.create_xrc_domain().unwrap();
        let xrc_srq =
            |()| xrc_domain.create_shared_receive_queue(&host.domain, &completions, DEPTH, 2, 0).unwrap();
        Self {
            xrc_srqs: [(); 2].map(xrc_srq),
            xrc_domain,
            xrc_target: None,
            host,
            memory,
            ends: Default::default(),
            peer: host.domain.create_address_handle(&Address::new(peer)).unwrap(),
            completions,
            shared_receives: host.domain.create_shared_receive_queue(DEPTH, 2, 0).unwrap(),
            window_edges: windows.each_ref().map(|window| [Remote { address: 0, key: window.key(0) }; 2]),
            windows: windows.map(Some),
            outstanding: BTreeMap::new(),
            last_id: 0,
        }
    }

    /// Makes the lane's queue pair, or resets the one that it has.
    pub fn renew(&mut self, lane: usize, worker: usize, is_second: bool) {
        if let Some(end) = &self.ends[lane] {
            end.queue_pair.modify(&Attributes::to(State::Reset)).unwrap();
            self.reap();
            for (id, _) in self.outstanding.extract_if(.., |_, owner| *owner == Some(lane)) {
                self.memory.revoke(Holder::Request(id));
            }
            return;
        }
        if lane == XRC_LANE && is_second {
            let (end, target) = self.host.target(&self.xrc_domain);
            (self.ends[lane], self.xrc_target) = (Some(end), Some(target));
            return;
        }
        let mut options = QueuePairOptions::new(LANES[lane], &self.completions);
        let sizes = &mut options.capacities;
        (sizes.send_depth, sizes.receive_depth, sizes.send_pieces, sizes.receive_pieces) =
            (DEPTH, DEPTH, 2, 2);
        options.shared_receives = (lane == SHARING_LANE).then(|| self.shared_receives.clone());
        options.worker = Some(worker);
        let queue_pair = self.host.domain.create_queue_pair(&options).unwrap();
        self.ends[lane] = Some(End { host: self.host.clone(), queue_pair });
    }

    pub fn queue_pair(&self, lane: usize) -> &QueuePair {
        &self.ends[lane].as_ref().expect("a lane is opened before it is used").queue_pair
    }

    /// A shared receive queue that a peer might name: one of the two, or one that is not there.
    pub fn xrc_srq(&self, byte: u8) -> u32 {
        self.xrc_srqs[usize::from(byte % 2)].xrc_number().unwrap() ^ u32::from(byte >= 0xf0) << 23
    }

    /// A place that a peer might name: in a region, through a window, or under a key that never was.
    pub fn target(&self, input: &mut Input) -> Remote {
        match usize::from(input.byte() % 16) {
            index @ 0..8 => self.memory.remote(Zone::ALL[index], edge(input)),
            index @ 8..15 => {
                let edge = input.pick(&self.window_edges[index & 1]).offset(input.nudge() as u64);
                Remote { key: edge.key ^ u32::from(index == 14), ..edge }
            }
            _ => Remote { key: input.byte().into(), address: input.byte().into() },
        }
    }

    /// Two pieces for the next request, which may well reach outside their region.
    fn pieces(&mut self, zone: Zone, input: &mut Input) -> [Slice; 2] {
        let (place, length, second_length) = (edge(input), edge(input), input.pick(&[0, 0, 0, 1, 8, 300]));
        let offset = if input.flag() { place.wrapping_sub(length) } else { place };
        [(offset, length), (3000, second_length)].map(|(offset, length)| {
            if zone == Zone::Inbox {
                self.memory.grant(Holder::Request(self.last_id), zone, offset, length, Access::REMOTE_WRITE);
            }
            self.memory.slice(zone, offset, length)
        })
    }

    fn note_posted(&mut self, posted: Result<()>, lane: Option<usize>) {
        match posted {
            Ok(()) => _ = self.outstanding.insert(self.last_id, lane),
            Err(_) => self.memory.revoke(Holder::Request(self.last_id)),
        }
    }

    pub fn post_receive(&mut self, lane: usize, input: &mut Input) {
        self.last_id += 1;
        let pieces = self.pieces(Zone::Inbox, input);
        match lane {
            SHARING_LANE => self.note_posted(self.shared_receives.post_receive(self.last_id, &pieces), None),
            XRC_LANE => {
                let posted = self.xrc_srqs[usize::from(input.flag())].post_receive(self.last_id, &pieces);
                self.note_posted(posted, None);
            }
            _ => self.note_posted(self.queue_pair(lane).post_receive(self.last_id, &pieces), Some(lane)),
        }
    }

    pub fn post_send(&mut self, lane: usize, peer: &Side, input: &mut Input) {
        self.last_id += 1;
        let (verb, remote) = (input.byte() % 12, peer.target(input));
        let pieces = self.pieces(if matches!(verb, 5..=7) { Zone::Inbox } else { Zone::ReadOnly }, input);
        let remote = if input.flag() {
            ending_at(remote, pieces[0].length.wrapping_add(pieces[1].length))
        } else {
            remote
        };
        let request = match verb {
            0 => SendRequest::send(&pieces),
            1 => SendRequest::send_with_immediate(&pieces, 2),
            2 => SendRequest::send_with_invalidate(&pieces, remote.key),
            3 => SendRequest::write(&pieces, remote),
            4 => SendRequest::write_with_immediate(&pieces, remote, 2),
            5 => SendRequest::read(&pieces, remote),
            6 => SendRequest::fetch_add(&pieces, remote, 2),
            7 => SendRequest::compare_swap(&pieces, remote, 0x1010_1010_1010_1010, 2),
            8 => SendRequest::atomic_write(2, remote),
            9 => SendRequest::send(Data::Inline(&[2; 33])),
            10 => SendRequest::flush(remote, pieces[0].length),
            _ => SendRequest::invalidate(self.window_edges[usize::from(input.flag())][0].key),
        };
        let request = if input.flag() { request.fenced().solicited() } else { request };
        let request = request
            .to(&self.peer, peer.queue_pair(lane).number(), QUEUE_KEY)
            .to_srq(peer.xrc_srq(input.byte()));
        self.note_posted(self.queue_pair(lane).post_send(request.id(self.last_id).signaled()), Some(lane));
    }

    /// The oracle takes a window to be open from this post, if the range fits, until it is destroyed.
    pub fn bind(&mut self, lane: usize, input: &mut Input) {
        self.last_id += 1;
        let (index, offset, length) = (usize::from(input.flag()), edge(input), edge(input));
        let access = Access::from_bits_truncate(input.byte().into()) & (Access::REMOTE | Access::ZERO_BASED);
        let Remote { address, key } = self.memory.remote(Zone::Windowed, offset);
        let fits = offset as usize + length as usize <= GuardedPage::bytes();
        if fits && self.windows[index].is_some() {
            self.memory.grant(Holder::Window(index), Zone::Windowed, offset, length, access);
        }
        let window_key = self.window_edges[index][0].key ^ u32::from(input.flag());
        let start = Remote {
            key: window_key,
            address: if access.contains(Access::ZERO_BASED) { 0 } else { address },
        };
        self.window_edges[index] = [start, start.offset(length.into())];
        let request = SendRequest::bind_raw(window_key, key, address, length.into(), access);
        self.note_posted(self.queue_pair(lane).post_send(request.id(self.last_id).signaled()), Some(lane));
    }

    pub fn destroy_window(&mut self, index: usize) {
        self.windows[index] = None;
        self.memory.revoke(Holder::Window(index));
    }

    /// Checks the memory, and then takes back what the requests that have completed had lent.
    pub fn reap(&mut self) {
        self.memory.check();
        while let Some(completion) = self.completions.poll().unwrap() {
            assert!(self.outstanding.remove(&completion.id).is_some(), "{completion:?} was not owed");
            self.memory.revoke(Holder::Request(completion.id));
            match completion.status {
                Status::Success => reached(format_args!("completed: {:?}", completion.kind)),
                status => reached(format_args!("failed: {status:?}")),
            }
        }
    }

    /// Whatever happened, failing the queue pairs must complete all that was posted to them.
    pub fn finish(&mut self, mut step: impl FnMut()) {
        for end in self.ends.iter().flatten() {
            end.queue_pair.modify(&Attributes::to(State::Error)).unwrap();
        }
        step();
        self.reap();
        assert!(self.outstanding.values().all(Option::is_none), "never completed: {:?}", self.outstanding);
        self.host.events();
    }
}
