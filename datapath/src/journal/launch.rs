//! Starts the closer, so that the program never notices.
//!
//! It is executed from memory, and so has none of the program's pages and costs the same whatever their
//! number. It is an orphan from birth: a child in between starts it and exits, and that child, having no
//! exit signal, raises no SIGCHLD and is invisible to `wait`. Neither runs any of the program's fork handlers.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::null;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, Resource, WaitOptions};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::fork::{self, NotInherited};
use crate::thread::with_signals_blocked;
use crate::valgrind;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/closer"));
const STACK_BYTES: usize = 64 << 10;
/// The closer's descriptors are the three standard ones and then its image.
const IMAGE_DESCRIPTOR: c_int = 3;

/// What the two children are told, and tell. They share our memory, and we sleep while they run.
struct Launch<'a> {
    /// What is to have the numbers from 0 on. Each has a higher one now.
    descriptors: [BorrowedFd<'a>; IMAGE_DESCRIPTOR as usize + 1],
    namespace: BorrowedFd<'a>,
    second_stack: &'a mut [u128],
    outcome: io::Result<()>,
}

/// Starts a closer in `namespace`. It reads `journal` once the descriptor that this returns is closed.
pub(super) fn launch(
    journal: BorrowedFd<'_>,
    namespace: BorrowedFd<'_>,
) -> io::Result<NotInherited<OwnedFd>> {
    let _forks = fork::postpone();
    let (input, lifeline) = pipe_with(PipeFlags::CLOEXEC)?;
    let lift = |descriptor: BorrowedFd<'_>| fcntl_dupfd_cloexec(descriptor, IMAGE_DESCRIPTOR + 1);
    let (input, journal, image) = (lift(input.as_fd())?, lift(journal)?, lift(image()?.as_fd())?);
    let mut stacks = vec![0; 2 * STACK_BYTES / size_of::<u128>()];
    let (first_stack, second_stack) = stacks.split_at_mut(STACK_BYTES / size_of::<u128>());
    let descriptors = [&input, &journal, &input, &image].map(AsFd::as_fd);
    let mut launch = Launch { descriptors, namespace, second_stack, outcome: Ok(()) };

    // A program that adopts orphans must not adopt this one.
    let adopts = process::child_subreaper().ok().flatten();
    adopts.inspect(|_| _ = process::set_child_subreaper(None));
    // The closer keeps this mask, so only SIGKILL ends it early.
    let reaped = with_signals_blocked(|| {
        let child = vfork(in_between, first_stack, (&raw mut launch).cast())?;
        Ok::<_, io::Error>(process::waitpid(child, WaitOptions::from_bits_retain(libc::__WCLONE as u32)))
    });
    adopts.inspect(|_| _ = process::set_child_subreaper(adopts));
    reaped.and(launch.outcome).map(|()| NotInherited::new(lifeline))
}

fn image() -> io::Result<File> {
    let create = |flags| memfd_create("xroce-closer", MemfdFlags::CLOEXEC | flags);
    // Before Linux 6.3 there is no such flag, and every memfd can be executed.
    let mut file = File::from(match create(MemfdFlags::EXEC) {
        Err(Errno::INVAL) => create(MemfdFlags::empty()),
        created => created,
    }?);
    file.write_all(IMAGE)?;
    Ok(file)
}

/// Runs `body` in a child with no exit signal, and returns once that has exited or executed a program.
fn vfork(
    body: extern "C" fn(*mut c_void) -> c_int,
    stack: &mut [u128],
    launch: *mut c_void,
) -> io::Result<Option<Pid>> {
    unsafe extern "C" {
        /// ThreadSanitizer stands in front of `clone`, and would take the child for a copy of this process.
        fn __clone(body: extern "C" fn(*mut c_void) -> c_int, stack: *mut u128, flags: c_int, ...) -> c_int;
    }
    let flags = libc::CLONE_VM | libc::CLONE_VFORK;
    // SAFETY: the stack is the child's alone, and this thread sleeps while the child uses its thread-local
    // memory. Both bodies only make system calls, with every signal blocked.
    match unsafe { __clone(body, stack.as_mut_ptr_range().end, flags, launch) } {
        ..0 => Err(io::Error::last_os_error()),
        child => Ok(Pid::from_raw(child)),
    }
}

extern "C" fn in_between(launch: *mut c_void) -> c_int {
    let shared = launch.cast::<Launch<'_>>();
    // SAFETY: its owner sleeps, and the second child touches neither field while we do.
    unsafe {
        if let Err(error) = vfork(become_closer, (*shared).second_stack, launch) {
            (*shared).outcome = Err(error);
        }
    }
    end_child(0)
}

/// Under valgrind a child is a copy, whose exit would flush the program's streams and report on its heap.
fn end_child(status: c_int) -> c_int {
    // SAFETY: the child is done.
    unsafe { valgrind::call_unseen(libc::SYS_exit, [status as usize, 0, 0, 0, 0]) };
    status
}

extern "C" fn become_closer(launch: *mut c_void) -> c_int {
    let launch = launch.cast::<Launch<'_>>();
    // SAFETY: both who share it sleep.
    unsafe { (*launch).outcome = execute((*launch).descriptors, (*launch).namespace).map(drop) };
    end_child(1)
}

fn execute(descriptors: [BorrowedFd<'_>; 4], namespace: BorrowedFd<'_>) -> io::Result<Infallible> {
    // Signals to the program's group or terminal pass it by.
    process::setsid()?;
    process::chdir(c"/")?;
    // Without the privilege for this, the thread is inside already.
    let _ = rustix::thread::move_into_link_name_space(namespace, None);
    let none = CapabilitySet::empty();
    let _ = rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    );
    rustix::thread::set_no_new_privs(true)?;
    let (arguments, environment) = ([c"xroce-closer".as_ptr(), null()], [null::<libc::c_char>()]);
    // SAFETY: the descriptors are this child's own copies, and both lists end in a null pointer.
    unsafe {
        for (number, descriptor) in (0..).zip(descriptors) {
            libc::syscall(libc::SYS_dup3, descriptor.as_raw_fd(), number as c_int, 0);
        }
        if libc::syscall(libc::SYS_close_range, IMAGE_DESCRIPTOR + 1, u32::MAX, 0) != 0 {
            let limit = process::getrlimit(Resource::Nofile).current.unwrap_or(0).min(1 << 20);
            (IMAGE_DESCRIPTOR + 1..limit as c_int)
                .for_each(|number| _ = libc::syscall(libc::SYS_close, number));
        }
        let [path, arguments, environment] = [c"".as_ptr().cast(), arguments.as_ptr(), environment.as_ptr()]
            .map(|pointer| pointer.expose_provenance());
        let (image, flags) = (IMAGE_DESCRIPTOR as usize, libc::AT_EMPTY_PATH as usize);
        // valgrind would make the call by the file's name, and a memfd has none.
        valgrind::call_unseen(libc::SYS_execveat, [image, path, arguments, environment, flags]);
        libc::syscall(libc::SYS_execveat, image, path, arguments, environment, flags);
    }
    Err(io::Error::last_os_error())
}
