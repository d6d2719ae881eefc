//! Which cores have a pinned worker, among the processes of one network namespace.

use crate::diagnostics;
use crate::socket::{self, Descriptor, Name};

/// Marks cores as taken until the result is dropped, and says which already are.
pub(crate) fn claim(cores: &[usize]) -> Vec<Descriptor> {
    let claim = |&core: &usize| {
        socket::bind((0, Name::Core(core))).inspect_err(|error| {
            if error.kind() == std::io::ErrorKind::AddrInUse {
                diagnostics::say(format_args!(
                    "another worker spins on core {core} already, so each will wait milliseconds for its turn; \
                     give every device cores of its own"
                ));
            }
        })
    };
    cores.iter().flat_map(claim).collect()
}

/// Whether any device has a worker there.
pub fn is_core_taken(core: usize) -> bool {
    socket::bind((0, Name::Core(core))).is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
}
