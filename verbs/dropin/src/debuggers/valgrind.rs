//! What valgrind is told not to report, with no option from the user.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};
use xroce_datapath::valgrind;

use crate::loader::Object;

/// The start of each suppression. The next frame of its stack is this library's.
const SUPPRESSIONS: [&str; 7] = [
    // Devices stay open until the end, with their threads. Hash tables are held by a pointer to their middle.
    "Leak\nmatch-leak-kinds: possible,reachable\nfun:*",
    "Leak\nmatch-leak-kinds: possible,reachable\nfun:*\nfun:posix_memalign",
    "Leak\nmatch-leak-kinds: possible,reachable\n...\nfun:pthread_create*",
    "Leak\nmatch-leak-kinds: possible,reachable\n...\nfun:__cxa_thread_atexit_impl",
    // The CRC looks payload up in a table, whether the program has initialised it or not.
    "Value8",
    // The compiler may test the value in an empty `Option` before it tests whether there is one.
    "Cond",
    // A null key asks for a map's first.
    "Param\nbpf(attr->key)\nfun:syscall",
];

// Without them valgrind only says more.
at_load!(|| valgrind::is_running().then(add_suppressions));

fn add_suppressions() -> io::Result<()> {
    let library = Object::this_library().ok_or(io::ErrorKind::NotFound)?.path.canonicalize()?;
    let library = library.to_string_lossy().replace(char::is_control, "?");
    let mut file = File::from(memfd_create("xroce", MemfdFlags::CLOEXEC)?);
    for start in SUPPRESSIONS {
        writeln!(file, "{{\nxroce\nMemcheck:{start}\nobj:{library}\n}}")?;
    }
    // valgrind ends the process if it cannot open the file.
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    File::open(&path)?;
    valgrind::set_option(&CString::new(format!("--suppressions={path}"))?);
    Ok(())
}

/// Makes those calls of `bpf` of which valgrind would warn that it does not know them, and returns the kernel's answer.
///
/// # Safety
/// The arguments are those of the system call.
pub(crate) unsafe fn call_bpf(command: usize, attributes: usize, bytes: usize) -> Option<isize> {
    const BPF_LINK_CREATE: u32 = 28;
    const BPF_LINK_UPDATE: u32 = 29;
    matches!(command as u32, BPF_LINK_CREATE | BPF_LINK_UPDATE).then_some(())?;
    // SAFETY: as the caller promises, and these two only read.
    unsafe { valgrind::call_unseen(libc::SYS_bpf, [command, attributes, bytes, 0, 0]) }
}
