//! Takes back what `xroce run` told UCX about TCP, in a process whose user has chosen UCX's transports.
//!
//! The choice may be made after `xroce run`, as by `mpirun -x`. If it leaves TCP out, UCX warns of the unused variable.

use std::env;

use xroce::settings::UCX_WITHOUT_TCP_PUTS;

at_load!(yield_to_the_users_choice);

fn yield_to_the_users_choice() {
    let (name, ours) = UCX_WITHOUT_TCP_PUTS;
    let has_chosen = ["UCX_TLS", "UCX_NET_DEVICES"].iter().any(|choice| env::var_os(choice).is_some());
    if has_chosen && env::var_os(name).is_some_and(|value| value == ours) {
        // SAFETY: a preloaded library starts before the program has threads.
        unsafe { env::remove_var(name) };
    }
}
