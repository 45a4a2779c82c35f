//! What a job says of itself when something is wrong, and what it has counted when nothing is.

use std::path::{Path, PathBuf};

use crate::LONG;
use crate::rig::{Api, Rank, Rig, tagwire};

/// Has `orders` fail. A C caller gets only a number, so its user must find the cause on stderr.
#[track_caller]
fn is_told(rig: &Rig, rank: &mut Rank, orders: &str, cause: &str) -> String {
    let error = rank.fail(orders);
    if rig.api == Api::Rust {
        assert!(error.contains(cause), "{error}");
        return error;
    }
    let line = rank.await_complaint(cause);
    assert!(line.starts_with("tagwire: ["), "{line}");
    line
}

pub fn a_wrong_tag_is_named(rig: &Rig) {
    let (mut waiter, [mut sender]) = rig.connected(&["STALL_WARNING=300ms"]);
    sender.run("tag 7; send 1 4");
    waiter.start("tag 8; recv 1 4");
    let warning = waiter.await_complaint("; a message with tag 7 from ");
    assert!(
        warning.contains("likely cause: ") && warning.contains(" for tag 8 from "),
        "{warning}"
    );

    let name = rig.name_of(&sender);
    let cause = format!(" s for tag 8 from {name}; a message with tag 7 from {name} is unmatched");
    let report = Rank::await_report(&[&waiter, &sender], &cause);
    assert!(
        report.contains(&format!(": open over {}; ", rig.device)),
        "{report}"
    );
}

pub fn two_sends_that_wait_for_each_other_are_named(rig: &Rig) {
    const CAUSE: &str = "each wait in a send to the other";
    let (mut a, [mut b]) = rig.connected(&["STALL_WARNING=300ms"]);
    a.start(&format!("send 1 {LONG}"));
    b.start(&format!("send 1 {LONG}"));
    Rank::await_report(&[&a, &b], CAUSE);
    // The later send has the earlier one's envelope beside it from the start.
    Rank::await_complaint_of_any(&[&a, &b], CAUSE);
}

pub fn a_firewall_is_named(rig: &Rig) {
    let (mut caller, [_callee]) = rig.star(&["STALL_WARNING=300ms"]);
    rig.hosts[1].drop_input(&format!("meta l4proto {}", rig.device));
    caller.start(&format!("send 1 {LONG}"));
    let cause = format!(
        "at 10.1.0.2 has not answered over {}: a firewall drops",
        rig.device
    );
    caller.await_complaint(&cause);
    Rank::await_report(&[&caller], &cause);
    assert!(rig.hosts[1].heal() > 0);
}

pub fn a_lack_of_descriptors_is_named(rig: &Rig) {
    let (mut caller, [_callee]) = rig.star(&["SILENCE_TIMEOUT=10s"]);
    is_told(
        rig,
        &mut caller,
        &format!("hoard; send 1 {LONG}"),
        "raise the descriptor limit (ulimit -n)",
    );
}

pub fn differing_device_lists_are_named(rig: &Rig) {
    let mut caller = rig.rank(&rig.hosts[0], &[]);
    let mut callee = rig.rank(&rig.hosts[1], &["DEVICES=shm"]);
    let orders = format!("add {}; send 1 {LONG}", callee.run("address"));
    let line = is_told(rig, &mut caller, &orders, "no route to ");
    assert!(line.contains("TAGWIRE_DEVICES"), "{line}");
}

pub fn a_dead_peer_is_named(rig: &Rig) {
    let (mut survivor, [victim]) = rig.connected(&[]);
    survivor.run(&format!("isend 1 {LONG}; serve 50"));
    drop(victim);
    let line = is_told(rig, &mut survivor, "wait", "the peer");
    let name = match (rig.api, rig.device) {
        (Api::Rust, _) => "PeerLost",
        (Api::Provider, "shm") => "fi_addr 0 on this host: ",
        (Api::Provider, _) => "fi_addr 0 at 10.1.0.2: ",
        (Api::Psm2, "shm") => "lost endpoint 0x",
        (Api::Psm2, _) => " at 10.1.0.2:",
    };
    assert!(line.contains(name), "{line}");
}

/// One message each way opens the link. Then come 500 short ones, of which the receives for half
/// are posted beforehand, and three long ones.
fn run_known_workload(rig: &Rig, setting: &str) -> [String; 2] {
    let (mut receiver, [mut sender]) = rig.connected(&[setting]);
    receiver.run("irecv 250 16");
    sender.start(&format!("send 500 16; send 3 {LONG}; close"));
    receiver.run(&format!("wait; recv 250 16; recv 3 {LONG}; close"));
    sender.finish();
    [sender, receiver].map(Rank::last_words)
}

pub fn counts_equal_a_known_workload(rig: &Rig) {
    let [sender, receiver] = run_known_workload(rig, "STATS=on");
    let many = format!("504 messages ({} bytes)", 8 + 500 * 16 + 3 * LONG);
    let (one, device) = ("1 message (8 bytes)", rig.device);
    for (summary, line) in [
        (
            &sender,
            format!("] sent {many}, received {one}, over {device}\n"),
        ),
        (
            &sender,
            format!(
                "eager sent 501 (8008 bytes), rendezvous sent 3 ({} bytes)",
                3 * LONG
            ),
        ),
        (
            &receiver,
            format!("] sent {one}, received {many}, over {device}\n"),
        ),
    ] {
        assert!(summary.contains(&line), "no {line:?} in {summary}");
    }
}

fn scratch(rig: &Rig, purpose: &str) -> PathBuf {
    let name = format!(
        "{purpose}-{}-{:?}-{}",
        std::process::id(),
        rig.api,
        rig.device
    );
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

pub fn the_site_file_holds(rig: &Rig) {
    let file = scratch(rig, "site");
    std::fs::write(&file, format!("devices = '{}'\nstats = true", rig.device)).unwrap();
    let (mut a, [_b]) = rig.connected(&["DEVICES=", &format!("CONFIG={}", file.display())]);
    a.run("close");
    let summary = a.last_words();
    std::fs::remove_file(file).unwrap();
    assert!(
        summary.contains(&format!(", over {}\n", rig.device)),
        "{summary}"
    );
}

pub fn a_trace_joins_every_message(rig: &Rig) {
    let folder = scratch(rig, "traces");
    let words = run_known_workload(rig, &format!("TRACE={}", folder.display()));
    assert_eq!(words, ["", ""]);
    let said = tagwire(&["trace", folder.to_str().unwrap(), "-o", "/dev/null"]);
    std::fs::remove_dir_all(folder).unwrap();
    assert!(
        said.contains("1010 operations of 2 endpoints, and joins 505 messages"),
        "{said}"
    );
}
