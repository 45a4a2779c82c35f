//! Within a host, a first short message needs no second call from its sender.

use crate::pattern;
use crate::process::{Launch, dismiss, listen};
use crate::rank::{Rank, check};

const LENGTHS: [usize; 4] = [8, 4096, 0, 100];

fn send_all(rank: &mut Rank) {
    let peer = rank.others()[0];
    for (seed, len) in (0..).zip(LENGTHS) {
        let request = rank.isend(peer, 1, pattern(len, seed)).unwrap();
        assert!(rank.is_done(&request), "message {seed} has not left");
    }
    println!("sent");
}

fn receive_all(rank: &mut Rank) {
    for (seed, len) in (0..).zip(LENGTHS) {
        let mut message = vec![0u8; len];
        let status = rank.recv(None, 1, &mut message[..]).unwrap();
        assert_eq!((status.source, status.len), (rank.others()[0], len as u64));
        check(&message, seed);
    }
    println!("received");
}

fn send_and_compute() {
    let mut rank = Rank::join();
    send_all(&mut rank);
    listen();
    rank.leave();
}

fn receive_when_told() {
    let mut rank = Rank::join();
    listen();
    receive_all(&mut rank);
    rank.leave();
}

#[test]
fn it_arrives_while_its_sender_computes() {
    let [mut sender, mut receiver] = Launch::on("shm").job([send_and_compute, receive_when_told]);
    sender.expect("sent");
    receiver.tell("go");
    receiver.expect("received");
    sender.tell("go");
    dismiss([sender, receiver]);
}

#[test]
fn it_arrives_after_its_sender_has_died() {
    let [mut sender, mut receiver] = Launch::on("shm").job([send_and_compute, receive_when_told]);
    sender.expect("sent");
    sender.kill();
    receiver.tell("go");
    receiver.expect("received");
    dismiss([receiver]);
}

/// Which request is kept depends on the random ids.
#[test]
fn it_arrives_when_the_two_requests_cross() {
    let role = || {
        let mut rank = Rank::join();
        listen();
        send_all(&mut rank);
        listen();
        receive_all(&mut rank);
        listen();
        let peer = rank.others()[0];
        rank.converse(peer).unwrap();
        rank.leave();
    };
    for round in 0..8 {
        let mut ranks = Launch::on("shm").job([role; 2]);
        // In turn, the second finds the first one's request. At once, they may miss each other's.
        if round % 2 == 0 {
            ranks.iter_mut().for_each(|rank| rank.tell("send"));
        }
        for rank in &mut ranks {
            if round % 2 == 1 {
                rank.tell("send");
            }
            rank.expect("sent");
        }
        for rank in &mut ranks {
            rank.tell("receive");
            rank.expect("received");
        }
        ranks.iter_mut().for_each(|rank| rank.tell("go"));
        dismiss(ranks);
    }
}
