//! What every device must do. A device joins with one line at the end of this file, and each case
//! then runs on it once for each way of forcing the protocols.

mod atomics;
mod lifecycle;
mod messages;
mod notification;
mod one_sided;
mod rig;

use rig::Rig;

macro_rules! cases {
    (@all $attributes:tt $rig:expr; $($module:ident: $($case:ident),+;)+) => {
        $($(cases!(@one $attributes $rig; $module $case);)+)+
    };
    (@one [$(#[$attribute:meta])*] $rig:expr; $module:ident $case:ident) => {
        #[test]
        $(#[$attribute])*
        fn $case() {
            $rig.under_every_protocol(crate::$module::$case);
        }
    };
}

macro_rules! device {
    ($(#[$attribute:meta])* $name:ident: $rig:expr) => {
        mod $name {
            use super::*;

            cases! {
                @all [$(#[$attribute])*] $rig;
                messages: every_size_arrives_whole, order_holds_across_protocols, masks_and_sources_choose,
                    classes_and_contexts_stay_apart, data_and_wide_tags_travel, inject_is_all_or_nothing,
                    synchronous_send_waits_for_its_match, vectored_buffers_regroup, truncation_gives_the_true_length,
                    probe_claim_and_discard, cancelled_operations_leave_no_trace, a_flood_stays_within_the_budget,
                    both_directions_at_once, batches_keep_order, a_late_receiver_catches_up,
                    own_address_loops_back;
                notification: active_messages_are_answered, queues_lose_nothing, triggers_wait_for_their_counter,
                    multi_receive_is_released_once, the_descriptor_wakes_a_sleeper, handlers_come_and_go,
                    triggers_fire_in_order, multi_receive_cuts_what_does_not_fit;
                one_sided: puts_and_gets_cross_segments, bad_accesses_change_nothing, accesses_keep_their_order,
                    put_with_data_is_reported, a_revoked_region_is_left_alone, a_short_get_follows_a_long_one,
                    a_fence_holds_what_follows, contexts_hear_of_their_own_accesses, a_revoked_region_tells_nothing;
                atomics: atomics_apply_once, every_valid_atomic_works, an_element_lies_in_one_segment;
                lifecycle: close_delivers_what_was_sent, a_closed_peer_fails_only_its_own, only_key_or_address_admits,
                    a_pause_holds_and_resumes, a_restart_keeps_everything;
            }
        }
    };
}

device!(shm: Rig::new("shm"));
device!(shm_without_single_copy: Rig::new("shm").set("TAGWIRE_SHM_SINGLE_COPY", "off"));
device!(tcp: Rig::new("tcp"));
device!(tcp_on_rails: Rig::new("tcp").set("TAGWIRE_RAILS", "127.0.0.1,127.0.0.2,127.0.0.3"));
device!(udp: Rig::new("udp"));
device!(udp_lossy_on_rails: Rig::new("udp")
    .set("TAGWIRE_DROP_PERCENT", "5")
    .set("TAGWIRE_UDP_MAX_PACKET", "1472")
    .set("TAGWIRE_RAILS", "127.0.0.1,127.0.0.2"));

#[cfg(target_os = "linux")]
mod cards;
#[cfg(target_os = "linux")]
mod illumos;
#[cfg(target_os = "linux")]
mod ivshmem;
#[cfg(target_os = "linux")]
mod xdp;
