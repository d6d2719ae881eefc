//! Memory that goes while it is registered. The checks are in `c/`, and run as an ordinary user.

use std::time::Duration;

use xroce_lab::{LIMIT, Namespace, Output, Process, require};

use crate::support::{XROCE, assert_explains, compile};

/// Runs `c/PROGRAM.c` on `lo`, with options for `xroce run`.
#[track_caller]
fn run(options: &[&str], program: &str, arguments: &[&str], limit: Duration) -> Output {
    let namespace = Namespace::new("memory");
    let mut command = namespace.command(XROCE);
    command.args(["run", "-d", "lo"]).args(options).arg("--").arg(compile(program)).args(arguments);
    Process::spawn(&mut command).succeed(limit)
}

/// Defines a test for each case. The copies are made by the thread that posts, and then by a worker's own.
macro_rules! cases {
    ($($case:literal => $test:ident,)*) => {$(
        #[test]
        fn $test() {
            require!("cc");
            for options in [&[][..], &["--cpus", "0"]] {
                run(options, "memory", &[$case], LIMIT);
            }
        }
    )*};
}

cases! {
    "mappings" => a_page_that_is_unmapped_replaced_moved_or_discarded_is_lost_alone,
    "failed_replacement" => a_replacement_that_fails_loses_the_key_only_with_the_mapping,
    "private_file" => discarding_a_private_copy_of_a_file_loses_it,
    "awkward_callers" => signal_and_fork_handlers_may_change_mappings,
    "timer_thread" => a_thread_that_starts_with_faults_blocked_survives_one,
    "harmless_calls" => calls_that_fail_or_leave_the_pages_leave_the_key,
    "unseen_unmapping" => unmapping_that_goes_round_libc_shows_at_the_next_access_or_mapping,
    "large_blocks" => a_mapped_block_loses_what_free_and_realloc_unmap,
    "small_blocks" => a_heap_block_keeps_its_key_until_the_heap_shrinks,
    "thread_heaps" => a_threads_heap_loses_what_it_discards_and_stays_mapped_for_a_region,
    "thread_stacks" => a_threads_stack_is_lost_when_it_ends,
    "unloading" => an_unloaded_librarys_data_is_lost,
    "program_break" => pages_above_the_break_are_lost,
    "segments" => a_detached_or_replaced_segment_is_lost,
    "protection" => protected_memory_fails_the_access_until_it_is_opened_again,
    "truncation" => a_cut_file_fails_the_access_whoever_cut_it_and_whatever_is_blocked,
    "handlers" => the_programs_signal_handlers_get_its_own_faults_only,
    "registration" => registration_faults_pages_in_and_refuses_what_cannot_be,
    "windows_and_reregistration" => neither_a_window_nor_new_rights_reach_new_pages,
}

#[test]
fn ucx_and_the_device_both_hear_of_unmapping() {
    require!("cc", "ucx_info");
    run(&[], "memory", &["beside_ucx"], LIMIT);
}

#[test]
fn a_program_may_have_its_own_allocator() {
    require!("cc");
    assert_explains(&run(&[], "allocator", &[], LIMIT), &["was unmapped", "deregister it first"]);
}

fn churn(seconds: u64, seed: &str) {
    require!("cc");
    let limit = LIMIT + Duration::from_secs(seconds);
    print!("{}", run(&["--workers", "2", "--quiet"], "churn", &[&seconds.to_string(), seed], limit).stdout);
}

#[test]
fn old_keys_touch_nothing_new_while_threads_churn_memory() {
    churn(3, "1");
}

#[test]
#[ignore = "it takes ten minutes"]
fn old_keys_touch_nothing_new_in_ten_minutes_of_churn() {
    churn(600, "2");
}
