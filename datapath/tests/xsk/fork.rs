//! Children keep nothing of the interface.
//!
//! The process that is killed is this binary again, running the same test with [`OWNER`] set.

#![allow(unsafe_code)]

use std::io::Read;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use xroce_datapath::fork::{self, NotInherited};
use xroce_datapath::port::xsk::XskConfig;
use xroce_lab::{INTERFACE, LIMIT, Process, Wire, eventually, require, veth_pair};

use crate::support::{assert_carried, frame, open, open_here, program_id};

/// In the owner's environment: the socket on which its forked child takes orders.
const OWNER: &str = "TEST_OWNER";

/// Opens the interface, starts a child of each kind, and waits to be killed.
fn be_the_owner(orders: &str) -> ! {
    let config = XskConfig::default();
    let opened = open_here(INTERFACE, &config).unwrap();
    let mut executed = Command::new("sleep").arg("120").spawn().unwrap();
    let generation = fork::generation();
    // SAFETY: the only other thread is the harness's, which holds no lock while it waits for us.
    let forked = unsafe { libc::fork() };
    if forked == 0 {
        // An order is the end of a connection.
        let await_order = || UnixStream::connect(orders).unwrap().read_to_end(&mut Vec::new()).unwrap();
        await_order();
        assert_ne!(fork::generation(), generation);
        let own = open_here(INTERFACE, &config).unwrap();
        drop(opened);
        own.0.add_address([198, 18, 0, 1].into(), None).unwrap();
        await_order();
        // SAFETY: leaves without running the harness's code.
        unsafe { libc::_exit(0) };
    }
    assert_eq!(fork::generation(), generation);
    println!("children {} {forked}", executed.id());
    executed.wait().unwrap();
    std::process::exit(1)
}

#[test]
fn a_child_that_is_spawned_while_an_interface_opens_and_closes_keeps_nothing_of_it() {
    require!();
    let [host, _peer] = veth_pair(Wire { queues: 8, ..Wire::default() });
    let sockets_of_child = || {
        let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap().stdout;
        String::from_utf8_lossy(&listing).matches("socket:").count()
    };
    let inherited_by_us = sockets_of_child();
    std::thread::scope(|scope| {
        let opener = scope.spawn(|| (0..5).for_each(|_| drop(open(&host))));
        while !opener.is_finished() {
            assert_eq!(sockets_of_child(), inherited_by_us);
        }
    });
}

/// The owner's children, killed on drop.
struct Orphans(Vec<Pid>);

impl Drop for Orphans {
    fn drop(&mut self) {
        for &orphan in &self.0 {
            let _ = kill_process(orphan, Signal::KILL);
        }
    }
}

#[test]
fn a_killed_owner_frees_the_interface_while_its_children_live_and_one_may_take_it() {
    if let Ok(orders) = std::env::var(OWNER) {
        be_the_owner(&orders);
    }
    require!();
    let [a, b] = veth_pair(Wire { queues: 2, ..Wire::default() });
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("orders");
    let orders = UnixListener::bind(&path).unwrap();
    orders.set_nonblocking(true).unwrap();
    let waiting_child = || xroce_lab::poll(LIMIT, || orders.accept().ok()).expect("the forked child");

    let mut command = a.command(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(OWNER, &path);
    // A hook makes this a `fork`, which waits for other tests to finish opening their interfaces.
    // SAFETY: the hook does nothing.
    unsafe { command.pre_exec(|| Ok(())) };
    let mut owner = Process::spawn(&mut command);
    let line = owner.wait_for_line("children ", LIMIT);
    let orphans = Orphans(line.split(' ').filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect());
    let first_order = waiting_child();
    let owners_program = program_id(&a);
    assert!(owners_program.is_some());

    owner.kill();
    eventually("the program to go", || program_id(&a).is_none());
    let ((attachment, mut to), (_b, mut from)) = (open(&a), open(&b));
    assert_carried(&mut from[1], &mut to[1], &[frame(a.ipv4, 4170, 0)]);
    assert_eq!(orphans.0.iter().filter(|&&orphan| test_kill_process(orphan).is_ok()).count(), 2);

    drop((attachment, to, first_order));
    let _second_order = waiting_child();
    assert!(program_id(&a).is_some_and(|id| Some(id) != owners_program));
    drop(orphans);
}

#[test]
fn a_forked_child_finds_a_wrapped_descriptor_dead_and_its_number_taken() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let writer = NotInherited::new(writer);
    // SAFETY: the child makes only async-signal-safe calls.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let dead = rustix::io::write(&writer, b"child").is_err();
        let taken = rustix::io::fcntl_getfd(&writer).is_ok();
        // SAFETY: as above.
        unsafe { libc::_exit(i32::from(!(dead && taken && writer.is_in_child()))) };
    }
    let options = rustix::process::WaitOptions::empty();
    let (_, status) = rustix::process::waitpid(Pid::from_raw(child), options).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));

    rustix::io::write(&writer, b"parent").unwrap();
    drop(writer);
    assert_eq!(std::io::read_to_string(&mut reader).unwrap(), "parent");
}
