//! Memory windows, and the ways to end one.

use super::harness::*;
use crate::*;

/// Host 1's region, which peers reach only through the window.
struct Scene {
    sim: Sim,
    region: MemoryRegion,
    window: MemoryWindow,
}

impl Scene {
    fn new(kind: WindowType) -> Self {
        let sim = Sim::new(1, 2, 2);
        let domain = &sim.hosts[1].domain;
        let region = domain.register(vec![0; 64], Access::LOCAL_WRITE | Access::BIND_WINDOW).unwrap();
        Self { window: domain.create_window(kind).unwrap(), region, sim }
    }

    fn run(&self, end: &End, request: SendRequest<'_>) -> Status {
        end.post(request);
        self.sim.settle();
        end.statuses()[0]
    }

    fn connect(&self) -> [End; 2] {
        self.sim.connect([0, 1], &Terms::default())
    }

    fn bind(&self, tag: u8) -> SendRequest<'static> {
        SendRequest::bind(self.window.key(tag), &self.region, 16..32, Access::REMOTE_WRITE)
    }

    /// A new connection, through which the window has been bound to bytes 16 to 32.
    fn bound(&self, tag: u8) -> [End; 2] {
        let ends = self.connect();
        assert_eq!(self.run(&ends[1], self.bind(tag)), Status::Success);
        ends
    }

    fn at(&self, tag: u8, offset: usize) -> Remote {
        Remote { key: self.window.key(tag), ..self.region.remote(offset) }
    }

    fn write(&self, from: &End, tag: u8, offset: usize) -> Status {
        self.run(from, SendRequest::write(Data::Word(u64::MAX), self.at(tag, offset)))
    }
}

#[test]
fn a_window_opens_only_its_range_with_its_rights_and_tag() {
    for kind in [WindowType::One, WindowType::Two] {
        for (tag, offset, status) in [
            (1, 24, Status::Success),
            (1, 25, Status::RemoteAccess),
            (1, 15, Status::RemoteAccess),
            (2, 24, Status::RemoteAccess),
        ] {
            let scene = Scene::new(kind);
            let [a, _b] = scene.bound(1);
            assert_eq!(scene.write(&a, tag, offset), status);
            assert_eq!(word(&scene.region, offset) != 0, status == Status::Success);
        }
        let scene = Scene::new(kind);
        let [a, b] = scene.bound(1);
        let target = a.host.register(vec![0; 8]);
        assert_eq!(scene.run(&a, SendRequest::read(target.slice(..), scene.at(1, 16))), Status::RemoteAccess);
        assert_says(b.fault(), &["lacks the right REMOTE_READ"]);
    }
}

#[test]
fn type_one_works_on_any_queue_pair_until_it_is_bound_anew_or_to_nothing() {
    let scene = Scene::new(WindowType::One);
    let write = |tag| scene.write(&scene.connect()[0], tag, 16);
    drop(scene.bound(1));
    assert_eq!(write(1), Status::Success);
    let [_a, b] = scene.bound(2);
    assert_eq!([write(1), write(2)], [Status::RemoteAccess, Status::Success]);
    let unbind = SendRequest::bind_raw(scene.window.key(3), 0, 0, 0, Access::empty());
    assert_eq!(scene.run(&b, unbind), Status::Success);
    assert_eq!([write(2), write(3)], [Status::RemoteAccess; 2]);
    assert_eq!(scene.run(&b, SendRequest::invalidate(scene.window.key(3))), Status::WindowBind);
}

#[test]
fn type_two_works_on_its_own_queue_pair_until_either_end_invalidates_it() {
    let scene = Scene::new(WindowType::Two);
    let [a, b] = scene.bound(1);
    assert_eq!(scene.write(&scene.connect()[0], 1, 16), Status::RemoteAccess);
    assert_eq!(scene.run(&scene.connect()[1], scene.bind(2)), Status::WindowBind);
    assert_eq!(scene.run(&b, SendRequest::invalidate(scene.window.key(1))), Status::Success);
    assert_eq!(scene.write(&a, 1, 16), Status::RemoteAccess);

    let [a, b] = scene.bound(2);
    let _target = b.expect(8);
    assert_eq!(scene.run(&a, SendRequest::send_with_invalidate(&[], scene.window.key(2))), Status::Success);
    assert_eq!(b.completions()[0].invalidated_key(), Some(scene.window.key(2)));
    assert_eq!(scene.write(&a, 2, 16), Status::RemoteAccess);
}

#[test]
fn a_peer_cannot_invalidate_a_region() {
    let scene = Scene::new(WindowType::Two);
    let [a, b] = scene.connect();
    let _target = b.expect(8);
    assert_eq!(
        scene.run(&a, SendRequest::send_with_invalidate(&[], scene.region.key())),
        Status::RemoteAccess
    );
    assert_says(b.fault(), &["not that of a type 2 window"]);
}

#[test]
fn a_zero_based_window_counts_from_its_start() {
    let scene = Scene::new(WindowType::Two);
    let ([a, b], key) = (scene.connect(), scene.window.key(1));
    scene.run(&b, SendRequest::bind(key, &scene.region, 16..32, Access::REMOTE_WRITE | Access::ZERO_BASED));
    scene.run(&a, SendRequest::atomic_write(5, Remote { address: 8, key }));
    assert_eq!(word(&scene.region, 24), 5);
}

#[test]
fn a_bind_needs_a_region_that_allows_it() {
    let scene = Scene::new(WindowType::Two);
    for (access, length, reason) in [
        (Access::FULL, 8, "lacks the right BIND_WINDOW"),
        (Access::BIND_WINDOW, 8, "lacks the right LOCAL_WRITE"),
        (Access::FULL | Access::BIND_WINDOW, 9, "reach outside"),
    ] {
        let [_a, b] = scene.connect();
        let region = b.host.domain.register_at(vec![0; 8], 0, access).unwrap();
        let bind = SendRequest::bind_raw(scene.window.key(1), region.key(), 0, length, Access::REMOTE_WRITE);
        assert_eq!(scene.run(&b, bind), Status::WindowBind);
        assert_says(b.fault(), &[reason]);
    }
}

#[test]
fn a_window_ends_with_itself_or_its_region() {
    for region_goes in [false, true] {
        let scene = Scene::new(WindowType::Two);
        let ([a, _b], remote) = (scene.bound(1), scene.at(1, 16));
        let Scene { sim, mut region, window } = scene;
        assert_eq!(
            region.reregister(&sim.hosts[1].domain, Access::FULL).unwrap_err().kind(),
            ErrorKind::Busy
        );
        if region_goes {
            drop(region)
        } else {
            drop(window)
        }
        a.post(SendRequest::write(Data::Word(1), remote));
        sim.settle();
        assert_eq!(a.statuses(), [Status::RemoteAccess]);
    }
}

#[test]
fn binds_and_invalidations_run_once_and_complete_in_order_when_sends_are_retried() {
    let scene = Scene::new(WindowType::Two);
    let [a, b] = scene.connect();
    let _targets = (a.expect(8), a.expect(8));
    scene.sim.lose(0..3, |_| true);
    let (send, invalidate) = (SendRequest::send(Data::Word(1)), SendRequest::invalidate(scene.window.key(1)));
    (0..).zip([send, scene.bind(1), invalidate, send, scene.bind(2)]).for_each(|(id, it)| b.post(it.id(id)));
    scene.sim.settle();
    assert!(b.completions().into_iter().map(|completion| completion.ok().unwrap().id).eq(0..5));
    assert_eq!(a.statuses(), [Status::Success; 2]);
    assert_eq!(scene.write(&a, 2, 16), Status::Success);
}
