//! Deaths, closing, limits, outages and floods, each written once and run through every API.
//!
//! They need user namespaces and the installed C libraries, so they run by `make scenarios`.

#![cfg(target_os = "linux")]

#[allow(dead_code)]
#[path = "../network/cluster.rs"]
mod cluster;
mod explanations;
mod rig;

use std::thread::sleep;
use std::time::{Duration, Instant};

use explanations::*;
use rig::{Api, DEADLINE, Rank, Rig};

/// Makes a test `SCENARIO::API::DEVICE` of each combination.
macro_rules! scenarios {
    ($($scenario:ident: [$($api:ident)+] $devices:tt;)+) => {
        $(mod $scenario { $(scenarios!(@api $scenario $api $devices);)+ })+
    };
    (@api $scenario:ident $api:ident [$($device:ident)+]) => {
        mod $api {
            $(#[test]
            #[ignore = "make scenarios"]
            fn $device() {
                crate::$scenario(&crate::Rig::new(scenarios!(@is $api), stringify!($device)));
            })+
        }
    };
    (@is rust) => { crate::Api::Rust };
    (@is provider) => { crate::Api::Provider };
    (@is psm2) => { crate::Api::Psm2 };
}

scenarios! {
    a_late_receiver_gets_what_closed_senders_completed: [rust provider psm2] [shm tcp udp];
    a_close_does_not_wait_for_what_never_completed: [rust provider psm2] [shm tcp udp];
    a_close_keeps_its_deadline_and_reports_the_loss: [rust provider psm2] [shm tcp udp];
    a_close_ends_when_the_receiver_dies: [rust provider psm2] [shm tcp udp];
    an_orderly_close_is_no_fault: [rust provider psm2] [shm tcp udp];
    a_death_fails_only_its_own_operations: [rust provider psm2] [shm tcp udp];
    budgets_hold_the_sender_back: [rust provider psm2] [shm tcp udp];
    over_a_million_sends_to_a_late_receiver: [rust provider psm2] [shm tcp udp];
    over_a_million_pending_sends_and_receives: [rust provider psm2] [shm tcp udp];
    idle_peers_give_their_credit_back: [rust provider psm2] [shm tcp udp];
    our_own_computing_is_not_silence: [rust provider psm2] [shm tcp udp];
    a_first_short_send_needs_no_second_call: [rust provider psm2] [shm];
    a_wrong_tag_is_named: [rust provider psm2] [shm tcp];
    two_sends_that_wait_for_each_other_are_named: [rust provider psm2] [shm udp];
    a_firewall_is_named: [rust provider psm2] [tcp udp];
    a_lack_of_descriptors_is_named: [rust provider psm2] [shm tcp];
    differing_device_lists_are_named: [rust provider psm2] [tcp udp];
    a_dead_peer_is_named: [rust provider psm2] [shm tcp udp];
    counts_equal_a_known_workload: [rust provider psm2] [shm tcp udp];
    the_site_file_holds: [rust provider psm2] [udp];
    a_trace_joins_every_message: [rust provider psm2] [shm tcp];
    // The Rust API has requests in place of copies, and keeps a peer's failure.
    small_sends_to_a_busy_peer_are_taken_at_once: [provider psm2] [shm tcp udp];
    a_peer_is_dialled_again_after_an_outage: [provider psm2] [tcp udp];
    a_peer_is_dialled_again_after_a_lack_of_descriptors: [provider psm2] [shm tcp];
    // A PSM2 id has room for one route, and PSM2 has no timed wait for messages.
    an_unanswered_device_gives_way_to_the_next: [rust provider] [tcp udp];
    a_timed_wait_ends_under_signals: [rust provider] [shm tcp udp];
}

/// The default of `TAGWIRE_CLOSE_TIMEOUT`, which must not apply to what was reported complete.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// Too long for any device to send before its receive is known.
const LONG: usize = 4 << 20;

/// Leaves `sender` with completed sends that `receiver`, which computes, has yet to read.
fn overfill(rig: &Rig, sender: &mut Rank, receiver: &mut Rank) -> usize {
    receiver.run("compute");
    let sent = sender.count("fill 9000 1000");
    match rig.api {
        Api::Rust => assert!(sent > 0),
        _ => assert_eq!(sent, 9000),
    }
    sent
}

fn a_late_receiver_gets_what_closed_senders_completed(rig: &Rig) {
    let (mut receiver, [mut small, mut medium]) = rig.connected(&[]);
    let sent = overfill(rig, &mut small, &mut receiver);
    small.start("close");
    medium.start("send 50 8000; close");
    sleep(CLOSE_TIMEOUT + Duration::from_secs(1));
    receiver.run(&format!("recv {sent} 1000; peer 1; recv 50 8000"));
    for mut sender in [small, medium] {
        sender.finish();
        assert_eq!(sender.last_words(), "");
    }
}

fn a_close_does_not_wait_for_what_never_completed(rig: &Rig) {
    // The Rust API and PSM2 document a wait for pending sends, though for no receive.
    let pending = match rig.api {
        Api::Rust | Api::Psm2 => format!("irecv 1 {LONG}"),
        Api::Provider => format!("irecv 1 {LONG}; isend 1 {LONG}"),
    };
    let (mut peer, closers) = rig.connected::<2>(&[]);
    for (mut closer, state) in closers.into_iter().zip(["serve 1", "compute"]) {
        peer.run(state);
        assert!(closer.count(&format!("{pending}; serve 50; unfinished")) > 0);
        let start = Instant::now();
        closer.run("close");
        assert!(start.elapsed() < CLOSE_TIMEOUT - Duration::from_secs(2));
        assert_eq!(closer.last_words(), "");
    }
}

fn a_close_keeps_its_deadline_and_reports_the_loss(rig: &Rig) {
    let (mut receiver, [mut sender]) = rig.connected(&["CLOSE_TIMEOUT=1s"]);
    overfill(rig, &mut sender, &mut receiver);
    let start = Instant::now();
    sender.start(&format!("tick; isend 1 {LONG}; close"));
    let answer = sender.answer();
    assert!((1..8).contains(&start.elapsed().as_secs()), "{answer:?}");
    // An MPI does not look at what its close returns, so the C libraries must also say it.
    let report = match rig.api {
        Api::Rust => answer.unwrap_err(),
        _ => sender.last_words(),
    };
    assert!(report.contains("TAGWIRE_CLOSE_TIMEOUT"), "{report:?}");
}

fn a_close_ends_when_the_receiver_dies(rig: &Rig) {
    let (mut receiver, [mut sender]) = rig.connected(&[]);
    overfill(rig, &mut sender, &mut receiver);
    sender.start("close");
    sleep(Duration::from_millis(200));
    drop(receiver);
    let _either_outcome = sender.answer();
    sender.last_words();
}

fn an_orderly_close_is_no_fault(rig: &Rig) {
    let (mut stayer, [mut leaver]) = rig.connected(&[]);
    stayer.run("tag 1; irecv 1 8");
    leaver.run("send 3 100; close");
    assert_eq!(leaver.last_words(), "");
    stayer.run("tag 0; recv 3 100");
    // Once this has failed, the stayer knows of the close.
    stayer.fail(&format!("tag 2; send 1 {LONG}"));
    if rig.api == Api::Rust {
        assert!(stayer.fail("tag 1; wait").starts_with("Closed"));
        return;
    }
    assert_eq!(stayer.run("tag 1; probe"), "false");
    assert_eq!(stayer.count("irecv 1 8; serve 300; unfinished"), 2);
    assert_eq!(stayer.count("cancel"), 2);
    stayer.run("close");
}

fn a_death_fails_only_its_own_operations(rig: &Rig) {
    let (mut hub, [victim, mut survivor]) = rig.connected(&[]);
    for peer in 0..2 {
        hub.run(&format!("peer {peer}; irecv 1 8; isend 1 {LONG}"));
    }
    drop(victim);
    hub.fail("peer 0; wait");
    hub.fail("wait");
    assert_eq!(hub.count("peer 1; unfinished"), 2);
    survivor.start(&format!("send 1 8; recv 1 {LONG}"));
    hub.run("wait");
    survivor.finish();
}

fn budgets_hold_the_sender_back(rig: &Rig) {
    let budgets = [
        "SEND_BUDGET=256K",
        "UNEXPECTED_BUDGET=1M",
        "DATAGRAM_BUFFERS=1M",
    ];
    let (mut receiver, [mut sender]) = rig.connected(&budgets);
    let before = [&sender, &receiver].map(Rank::peak_memory);
    let sent = sender.count("fill 50000 1000");
    assert!((1..=((256 + 1024) << 10) / 1000).contains(&sent), "{sent}");
    sender.start(&format!("send {} 1000", 50_000 - sent));
    sleep(Duration::from_millis(300));
    receiver.run("recv 50000 1000");
    sender.finish();
    for (rank, before) in [sender, receiver].iter().zip(before) {
        let growth = rank.peak_memory().saturating_sub(before);
        assert!(growth < 12 << 20, "{growth} bytes");
    }
}

fn over_a_million_sends_to_a_late_receiver(rig: &Rig) {
    let (mut receiver, [mut sender]) = rig.connected(&[]);
    receiver.run("compute");
    sender.start("send 1200000 8");
    sleep(Duration::from_secs(2));
    receiver.run("recv 1200000 8");
    sender.finish();
}

fn over_a_million_pending_sends_and_receives(rig: &Rig) {
    let (mut receiver, [mut sender]) = rig.connected(&[]);
    receiver.run("irecv 1200000 8; compute");
    sender.start("isend 1200000 8; wait");
    sleep(Duration::from_secs(2));
    receiver.run("wait");
    sender.finish();
}

fn idle_peers_give_their_credit_back(rig: &Rig) {
    let (mut hub, mut others) = rig.connected::<9>(&["UNEXPECTED_BUDGET=1M", "EAGER_LIMIT=16K"]);
    let (newcomer, earlier) = others.split_last_mut().unwrap();
    for (number, other) in earlier.iter_mut().enumerate() {
        other.start("send 400 8000");
        hub.run(&format!("peer {number}; recv 400 8000"));
        other.finish();
    }
    // These are too long to be copied, so only credit lets them end before their receives.
    // They take most of what one peer may have.
    let start = Instant::now();
    while newcomer.count("isend 12 8000; serve 100; unfinished") > 0 {
        assert!(start.elapsed() < DEADLINE / 3, "no credit has come back");
        hub.run("peer 8; recv 12 8000");
        newcomer.run("wait");
    }
    hub.run("peer 8; recv 12 8000");
}

fn our_own_computing_is_not_silence(rig: &Rig) {
    let (mut receiver, [mut sender]) = rig.star(&["SILENCE_TIMEOUT=2s"]);
    sender.run("prepare");
    receiver.run("compute");
    sender.run(&format!("isend 1 {LONG}; compute"));
    sleep(Duration::from_secs(3));
    sender.start("wait");
    sleep(Duration::from_millis(100));
    receiver.run(&format!("recv 1 {LONG}"));
    sender.finish();
}

fn a_first_short_send_needs_no_second_call(rig: &Rig) {
    let (mut receiver, [mut sender]) = rig.star(&[]);
    sender.run("prepare");
    receiver.run("prepare; compute");
    sender.run("isend 1 8; compute");
    receiver.run("recv 1 8");
}

fn small_sends_to_a_busy_peer_are_taken_at_once(rig: &Rig) {
    let (mut receiver, [mut sender]) = rig.star(&[]);
    sender.run("prepare");
    receiver.run("compute");
    sender.run("send 2000 4096");
    receiver.run("recv 2000 4096");
}

fn exchange_on_a_new_tag(a: &mut Rank, b: &mut Rank) {
    a.start(&format!("tag 9; send 1 {LONG}; recv 1 8"));
    b.run(&format!("tag 9; recv 1 {LONG}; send 1 8"));
    a.finish();
}

fn a_peer_is_dialled_again_after_an_outage(rig: &Rig) {
    let (mut a, [mut b]) = rig.connected(&["SILENCE_TIMEOUT=2s", "TCP_HOST_TIMEOUT=2s"]);
    for host in &rig.hosts {
        host.drop_input("meta l4proto { tcp, udp }");
    }
    b.start(&format!("send 1 {LONG}"));
    a.fail(&format!("send 1 {LONG}"));
    b.answer().unwrap_err();
    assert!(rig.hosts.iter().all(|host| host.heal() > 0));
    exchange_on_a_new_tag(&mut a, &mut b);
}

fn a_peer_is_dialled_again_after_a_lack_of_descriptors(rig: &Rig) {
    let (mut a, [mut b]) = rig.star(&["SILENCE_TIMEOUT=2s"]);
    a.fail(&format!("hoard; send 1 {LONG}"));
    a.run("release");
    exchange_on_a_new_tag(&mut a, &mut b);
}

fn an_unanswered_device_gives_way_to_the_next(rig: &Rig) {
    let (silent, next) = (rig.device, if rig.device == "tcp" { "udp" } else { "tcp" });
    for host in &rig.hosts {
        host.drop_input(&format!("meta l4proto {silent}"));
    }
    let (mut a, [mut b]) = rig.star(&[&format!("DEVICES={silent},{next}")]);
    let start = Instant::now();
    exchange_on_a_new_tag(&mut a, &mut b);
    assert!(start.elapsed() < Duration::from_secs(15));
    assert!(rig.hosts.iter().map(|host| host.heal()).sum::<u64>() > 0);
}

fn a_timed_wait_ends_under_signals(rig: &Rig) {
    let (mut waiter, [_quiet]) = rig.connected(&[]);
    let start = Instant::now();
    assert_eq!(waiter.count("irecv 1 8; tick; serve 500; unfinished"), 1);
    assert!(start.elapsed() < Duration::from_secs(5));
}
