//! Fifteen senders flood a rank that posts no receives.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tagwire::raw::Inject;
use tagwire::{Endpoint, Filter, Op};

use crate::heap;
use crate::pattern;
use crate::process::{Launch, Role, dismiss, introduce, listen, parameter};
use crate::rank::Rank;
use crate::system::status;

on_every_device!(
    senders_that_block_are_held_back,
    senders_that_do_not_block_keep_their_payloads,
    a_sender_that_was_denied_credit_gets_it_later,
    too_many_envelopes_name_the_setting_on_both_sides,
    #[ignore = "long"]
    a_gigabyte_stays_within_the_default_budget,
);

on_the_models!(senders_that_do_not_block_keep_their_payloads);

const SENDERS: usize = 15;
/// The most that a message costs the receiver while its payload is still with the sender.
const ENVELOPE: usize = 256;

/// Message `n` of each sender is this list's `n`th, round and round.
fn payloads() -> Vec<Arc<[u8]>> {
    let payload = |at: u64| pattern([8, 30, 700, 4000, 16_000][at as usize % 5], at).into();
    (0..35).map(payload).collect()
}

fn send_blocking() {
    let mut rank = Rank::join();
    let (receiver, payloads) = (rank.peers[0], payloads());
    for (number, payload) in (0..parameter::<u64>("COUNT")).zip(payloads.iter().cycle()) {
        rank.send(receiver, number, &payload[..]).unwrap();
    }
    rank.leave();
}

fn send_all_at_once() {
    let mut rank = Rank::join();
    let (receiver, payloads) = (rank.peers[0], payloads());
    let messages = (0..parameter::<u64>("COUNT")).zip(payloads.iter().cycle().cloned());
    let send = |(number, payload)| rank.isend(receiver, number, payload).unwrap();
    for request in messages.map(send).collect::<Vec<_>>() {
        rank.wait(request).unwrap();
    }
    rank.leave();
}

/// Reports how far its heap and its resident memory grew, and then takes every message.
fn receive_late() {
    let mut rank = Rank::join();
    let (senders, payloads, count) = (rank.others(), payloads(), parameter::<u64>("COUNT"));
    let (heap_before, resident_before) = (heap::live(), status("RssAnon"));
    for sender in &senders {
        let awaited: u64 = parameter("AWAITED");
        let has_come = |endpoint: &mut Endpoint| endpoint.probe(*sender, awaited) != Ok(None);
        rank.wait_until(None, has_come).unwrap();
    }
    // Whatever could still come gets the time to.
    let _ = rank.wait_until(Some(Duration::from_millis(300)), |_| false);
    println!("{}", heap::live() - heap_before);
    println!("{}", (status("RssAnon") - resident_before) << 10);

    let (mut next, mut posted) = ([0; SENDERS], VecDeque::new());
    let mut buffers = vec![vec![0u8; 16_000]; 64];
    for left in (1..=count as usize * SENDERS).rev() {
        while posted.len() < left
            && let Some(buffer) = buffers.pop()
        {
            posted.push_back(rank.irecv(None, Filter::any_tag(), buffer).unwrap());
        }
        let (status, buffer) = rank.wait(posted.pop_front().unwrap()).unwrap();
        let number = &mut next[senders.binary_search(&status.source).unwrap()];
        assert_eq!(status.tag.low(), *number);
        assert!(buffer[..status.len as usize] == *payloads[*number as usize % payloads.len()]);
        *number += 1;
        buffers.push(buffer);
    }
    rank.leave();
}

fn flood(launch: Launch, sender: Role, count: usize, awaited: usize, most: usize) {
    let mut roles = [sender; 1 + SENDERS];
    roles[0] = receive_late;
    let launch = launch.with("COUNT", count).with("AWAITED", awaited);
    let mut ranks = launch.job(roles);
    let (heap, resident): (usize, usize) = (ranks[0].hear(), ranks[0].hear());
    println!("the heap grew by {heap} and the resident memory by {resident}, of {most} allowed");
    assert!(heap <= most && resident <= most);
    dismiss(ranks);
}

/// Under a tenth of what is sent. The links' own buffers have to fit in `LINKS`.
const BUDGET: usize = 4 << 20;
const LINKS: usize = 1 << 20;

fn with_small_budgets(device: &str) -> Launch {
    let launch = Launch::on(device).set("UNEXPECTED_BUDGET", BUDGET);
    launch.set("DATAGRAM_BUFFERS", LINKS / 2)
}

fn senders_that_block_are_held_back(device: &str) {
    let launch = with_small_budgets(device);
    flood(launch, send_blocking, 700, 0, BUDGET + LINKS);
}

fn senders_that_do_not_block_keep_their_payloads(device: &str) {
    // A queue pair has 32 buffers of 8 KiB each way.
    let queue_pair = usize::from(device == "hermon-model") * (512 << 10);
    let most = BUDGET + LINKS + SENDERS * (700 * ENVELOPE + queue_pair);
    flood(with_small_budgets(device), send_all_at_once, 700, 699, most);
}

fn a_gigabyte_stays_within_the_default_budget(device: &str) {
    let count = 20_000;
    let reordering = usize::from(device == "udp") * (32 << 20);
    let most = (256 << 20) + reordering + SENDERS * count * ENVELOPE;
    flood(Launch::on(device), send_all_at_once, count, count - 1, most);
}

/// Fourteen senders take the whole budget before the last one calls.
fn a_sender_that_was_denied_credit_gets_it_later(device: &str) {
    const PAGE: [u8; 4096] = [7; 4096];
    fn inject_until(rank: &mut Rank, wanted: Inject) {
        let receiver = rank.peers[0];
        // SAFETY: an inject leaves no operation behind.
        let inject = |it: &mut Endpoint| unsafe { it.raw() }.inject(receiver, 1.into(), &PAGE);
        while inject(rank).unwrap() != wanted {
            let _ = rank.wait_until(Some(Duration::from_millis(1)), |_| false);
        }
    }
    let receiver = || {
        let mut rank = Rank::join();
        rank.serve();
        while let Some(claim) = rank.try_claim(None, 1).unwrap() {
            rank.discard(claim);
        }
        rank.leave();
    };
    let greedy: Role = || {
        let mut rank = Rank::join();
        inject_until(&mut rank, Inject::NoCredit);
        println!("denied");
        rank.endpoint.close().unwrap();
    };
    let late = || {
        let mut rank = Rank::join();
        listen();
        inject_until(&mut rank, Inject::NoCredit);
        println!("denied");
        inject_until(&mut rank, Inject::Sent);
        rank.leave();
    };
    let mut roles = [greedy; 1 + SENDERS];
    (roles[0], roles[1]) = (receiver, late);
    let launch = Launch::on(device).set("UNEXPECTED_BUDGET", "256K");
    let [mut receiver, mut late, greedy @ ..] = launch.job(roles);
    for mut sender in greedy {
        sender.expect("denied");
        sender.finish();
    }
    late.tell("go");
    late.expect("denied");
    receiver.tell("go");
    dismiss([receiver, late]);
}

fn too_many_envelopes_name_the_setting_on_both_sides(device: &str) {
    let role = || {
        let (mut rank, peer) = Rank::pair();
        let offer = |_| Op::send(peer, 1, vec![0u8]).synchronous();
        for op in (0..11 * rank.index).map(offer) {
            drop(rank.start(op).unwrap());
        }
        let error = rank.recv(peer, 2, &mut 0u8).unwrap_err();
        assert!(
            error.to_string().contains("TAGWIRE_MAX_OPERATIONS"),
            "{error}"
        );
        rank.leave();
    };
    let strict = Launch::on(device).set("MAX_OPERATIONS", 10);
    let mut ranks = [strict.start(role), Launch::on(device).start(role)];
    introduce(&mut ranks);
    dismiss(ranks);
}
