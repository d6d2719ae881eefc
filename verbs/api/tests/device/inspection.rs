//! Which open devices another process finds, and what it is told of them.

use std::os::fd::OwnedFd;

use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, connect, listen, socket_with,
};
use xroce::inspect::running_devices;
use xroce::*;
use xroce_lab::{Host, INTERFACE, Namespace, Wire, eventually, require, veth_pair};

/// A socket under a device's name, with a connection that fills its backlog.
fn with_full_backlog(process: u32, user: u32) -> [OwnedFd; 2] {
    let name = format!("xroce/inspect/1/{process}/0/{user}/7");
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let [listener, first, second] =
        [(); 3].map(|()| socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).unwrap());
    bind(&listener, &address).and_then(|()| listen(&listener, 0)).unwrap();
    assert_eq!([&first, &second].map(|it| connect(it, &address)), [Ok(()), Err(rustix::io::Errno::AGAIN)]);
    [listener, first]
}

#[test]
fn a_socket_whose_backlog_is_full_is_its_real_users_whatever_its_name_says() {
    require!();
    const OTHER_USER: u32 = 61001;
    let (namespace, process) = (Namespace::new("inspection"), std::process::id());
    let found = || namespace.run(|| running_devices().unwrap());

    let honest = namespace.run(|| with_full_backlog(process, 0));
    assert_eq!(found().iter().map(|it| (it.process_id, it.user_id)).collect::<Vec<_>>(), [(process, 0)]);
    drop(honest);

    let _false = namespace.run(|| {
        rustix::thread::set_thread_res_uid(None, rustix::process::Uid::from_raw(OTHER_USER), None).unwrap();
        with_full_backlog(process, 0)
    });
    assert_eq!(found().iter().map(|it| (it.process_id, it.user_id)).collect::<Vec<_>>(), [(0, OTHER_USER)]);
}

#[test]
fn a_listener_that_follows_a_new_device_lets_go_of_a_removed_one() {
    require!();
    let [[old_host, _old_peer], [new_host, _new_peer]] = &[(); 2].map(|()| veth_pair(Wire::default()));
    let open = |host: &Host| host.run(|| Device::open(INTERFACE, &Config::default())).unwrap();
    let (old, new) = (open(old_host), open(new_host));
    let listener = cm::Id::new(vec![old.clone()], cm::PortSpace::Tcp);
    listener.listen(0).unwrap();
    old_host.ip(&format!("link delete {INTERFACE}"));
    eventually("the removal", || old.is_removed());
    drop(old);

    let still_open = || old_host.run(|| running_devices().unwrap().len());
    assert_eq!(still_open(), 1);
    listener.add_device(&new).unwrap();
    assert_eq!(still_open(), 0);
    let taken = cm::Listener::bind(&new, listener.local_address().unwrap()).unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::AddressInUse);
}
