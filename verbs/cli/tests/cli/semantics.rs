//! What the verbs' manual pages promise a C program. The checks are in the cases in `c/`.

use xroce_lab::require;

use crate::support::{lone_case, two_ended_case};

/// Defines a test for each case.
macro_rules! cases {
    ($run:ident($program:literal): $($case:literal => $test:ident,)*) => {$(
        #[test]
        fn $test() {
            require!("cc");
            $run($program, $case);
        }
    )*};
}

cases! {
    two_ended_case("traffic"):
    "pieces" => pieces_of_1_7_and_100_bytes_deliver_108,
    "abandoned_batches" => a_batch_that_is_aborted_or_refused_sends_nothing,
    "zero_length" => a_zero_length_write_succeeds_whatever_its_key,
    "wide_psn" => a_psn_wider_than_24_bits_is_masked,
    "unequal_mtus" => unequal_path_mtus_give_an_error_and_no_hang,
    "rate_limit" => a_rate_limit_holds_writes_back_until_it_is_raised,
    "threads" => threads_share_a_queue_pair_and_a_completion_queue,
}

cases! {
    two_ended_case("processes"):
    "children" => a_child_that_exits_executes_or_tidies_up_does_no_harm,
    "child_opens_the_device" => a_forked_child_opens_the_device_for_itself,
    "exit_at_once" => a_process_acknowledges_its_last_message_as_it_exits,
}

cases! {
    lone_case("processes"):
    "cancel_waiting_threads" => a_thread_that_waits_for_an_event_can_be_cancelled,
    "pinned_thread" => the_threads_of_a_device_do_not_inherit_the_core_of_a_pinned_program,
    "cancel_posting_thread" => a_cancelled_thread_outlives_a_post_that_fails,
}

cases! {
    lone_case("exhaustion"):
    "until_refused" => every_creating_call_ends_in_enomem_and_works_again_afterwards,
    "in_threads" => threads_that_create_at_once_each_end_in_enomem,
    "memory_used_up" => a_program_that_used_up_its_memory_still_moves_data_and_tidies_up,
    "address_space_sweep" => opening_and_connecting_work_or_fail_under_any_limit_on_memory,
    "thread_sweep" => opening_and_connecting_work_or_fail_under_any_limit_on_threads,
    "descriptor_sweep" => opening_and_connecting_work_or_fail_under_any_limit_on_descriptors,
    "unread_events" => unread_events_end_in_a_report_of_the_overrun,
}

cases! {
    lone_case("objects"):
    "in_use" => an_object_in_use_is_not_destroyed,
    "closing_revokes_memory" => closing_a_context_ends_access_to_its_memory,
    "nonblocking" => nonblocking_descriptors_give_eagain,
    "solicited_event" => a_solicited_event_fires_once_and_holds_its_queue_until_acknowledged,
    "event_in_handler" => a_sigio_handler_can_take_the_event,
    "shared_receive_queue" => a_shared_receive_queue_resizes_and_tells_only_its_own_context,
    "overrun" => an_overrun_completion_queue_raises_its_event,
    "drain" => a_drained_send_queue_raises_its_event_and_resumes,
    "full_send_queue" => a_full_send_queue_names_the_first_refused_request,
    "own_base_address" => a_region_is_addressed_from_its_own_base,
    "reply_to_datagram" => a_datagram_is_answered_from_its_completion,
    "files" => the_files_that_frameworks_read_describe_the_device,
    "port_events" => every_context_hears_of_a_link_flap,
    "limits" => queue_sizes_work_at_their_limits_and_are_refused_beyond,
}

cases! {
    lone_case("optional"):
    "timestamps" => a_timestamp_tells_when_a_request_completed,
    "moderation" => a_moderated_event_waits_for_its_count_or_its_period,
    "parent_domain" => a_parent_domain_shares_its_keys_and_holds_its_parts,
    "device_memory" => device_memory_is_reached_by_copies_and_by_peers,
    "on_demand" => a_region_that_is_paged_on_demand_follows_its_mappings,
    "implicit" => an_implicit_region_reaches_all_that_is_mapped_and_survives_the_rest,
    "prefetch" => advice_faults_in_exactly_the_pages_that_it_names,
    "ece" => ece_accepts_only_its_own_option_and_only_before_connecting,
}

cases! {
    two_ended_case("optional"):
    "flush" => a_flush_makes_writes_visible_and_never_persistent,
}

cases! {
    lone_case("xrc"):
    "shared_domain" => contexts_share_an_xrc_domain_by_its_file_and_a_target_by_its_number,
}

cases! {
    two_ended_case("xrc"):
    "exit_at_once" => an_xrc_target_acknowledges_its_last_message_as_it_exits,
}
