//! Processes on one host. The checks are in `c/one_host.c`.

use xroce_lab::{LIMIT, Namespace, Process, Wire, exclusive, require, veth_pair};

use crate::support::{XROCE, compile, finish, start_cm_server};

#[track_caller]
fn run(arguments: &[&str], patience: u32) {
    require!("cc");
    let (_alone, namespace) = (exclusive(), Namespace::new("one-host"));
    let mut command = namespace.command(XROCE);
    command.args(["run", "-d", "lo", "--"]).arg(compile("one_host")).args(arguments);
    Process::spawn(&mut command).succeed(patience * LIMIT);
}

macro_rules! cases {
    ($($case:literal => $test:ident,)*) => {$(
        #[test]
        fn $test() {
            run(&[$case], 1);
        }
    )*};
}

cases! {
    "stopped_peer" => a_stopped_peer_uses_up_no_retries,
    "recalled_write" => nothing_new_is_pulled_from_a_buffer_that_was_unmapped_deregistered_or_flushed,
    "recalled_read" => a_read_of_memory_that_goes_before_it_is_pulled_fails_and_holds_nothing_new,
    "absent_read" => a_long_read_of_absent_memory_that_is_paged_on_demand_is_refused,
    "pulling_refused_later" => the_ring_takes_over_when_the_kernel_starts_to_refuse_pulls,
    "last_message_is_pulled" => a_long_message_arrives_though_its_queue_pair_ends_at_once,
    "daemons" => daemons_that_close_or_use_up_descriptors_or_change_user_or_root_still_talk,
    "closed_unseen" => descriptors_that_are_closed_unseen_leave_no_thread_spinning,
    "last_thread" => the_process_works_without_its_main_thread_and_ends_with_its_last,
    "real_time" => real_time_programs_that_spin_on_one_core_get_their_messages,
}

#[test]
fn many_processes_with_few_descriptors_all_reach_each_other() {
    run(&["all_to_all", "40"], 1);
}

#[test]
#[ignore = "it takes a minute, and gigabytes"]
fn as_many_processes_as_there_are_blocks_all_reach_each_other() {
    run(&["all_to_all", "254"], 4);
}

#[test]
fn a_connection_to_the_hosts_own_address_goes_through_the_device_that_has_it() {
    require!("rping");
    let [host, _peer] = veth_pair(Wire::default());
    host.ip("link add eth1 up type veth peer name eth2");
    host.ip("link set eth2 up");
    host.ip("address add 198.18.7.1/24 dev eth1");
    host.ip("route add default dev eth0");
    let run = || {
        let mut command = host.command(XROCE);
        command.args(["run", "-d", "eth0", "-d", "eth1", "-d", "lo", "--"]);
        command
    };
    for address in [&host.ipv4.to_string(), "198.18.7.1", "127.0.0.1"] {
        let server = start_cm_server(&mut run(), &format!("rping -s -a {address} -C 2"));
        finish(run().args(["rping", "-c", "-V", "-C", "2", "-a", address])).succeeded();
        server.succeed(LIMIT);
    }
}
