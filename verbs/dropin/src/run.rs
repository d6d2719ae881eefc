//! What a process tells each `xroce run` that has stayed as a parent of it: its devices, and that the run has failed.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::OnceLock;

use xroce::inspect::{self, Reporter};
use xroce::settings::PARENTS;
use xroce::{Device, diagnostics};
use xroce_datapath::sync::Mutex;

use crate::abi::Cancellation;
use crate::debuggers::tsan;
use crate::loader::at_exit;
use crate::per_process::PerProcess;

static REPORTERS: PerProcess<Mutex<Vec<Reporter>>> = PerProcess::new();

/// Their sockets, the nearest first.
fn parents() -> &'static [PathBuf] {
    static LIST: OnceLock<Vec<PathBuf>> = OnceLock::new();
    LIST.get_or_init(|| {
        let list = std::env::var_os(PARENTS).unwrap_or_default();
        std::env::split_paths(&list).filter(|path| path.is_absolute()).collect()
    })
}

/// Has the run end with status 1 if it would have been 0, whichever of its processes this is. The parent prints the
/// first `reason` at the end. Returns whether any parent has taken note.
pub(crate) fn fail(reason: &str) -> bool {
    let (_postponed, _unseen) = (Cancellation::postpone(), tsan::Unseen::enter());
    parents().iter().filter(|parent| inspect::report_failure(parent, reason)).count() != 0
}

/// For a device that has just been opened, before the program has it.
pub(crate) fn report(device: &Device, name: &str) {
    for parent in parents() {
        match Reporter::start(device, name, parent) {
            Ok(reporter) => REPORTERS.get().lock().extend(reporter),
            Err(error) => diagnostics::say(format_args!(
                "`xroce run` will not hear of {name} in process {}: {}",
                std::process::id(),
                xroce_share::Error::from(error)
            )),
        }
    }
}

at_load!(|| at_exit(|_| conclude()));

/// Sends the last readings. It may run in a signal handler, or in the child of a `vfork`.
fn conclude() {
    if let Some(reporters) = REPORTERS.peek().and_then(Mutex::try_lock) {
        let (_postponed, _unseen) = (Cancellation::postpone(), tsan::Unseen::enter());
        reporters.iter().for_each(Reporter::conclude);
    }
}

next! {
    fn _exit(status: c_int) -> !;
}

/// Forked children end this way, and run no handlers.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _exit(status: c_int) -> ! {
    conclude();
    // SAFETY: the argument is the program's own.
    unsafe { next::_exit(status) }
}

#[unsafe(export_name = "_Exit")]
unsafe extern "C-unwind" fn exit_as_in_c99(status: c_int) -> ! {
    // SAFETY: it is the same call by another name.
    unsafe { _exit(status) }
}
