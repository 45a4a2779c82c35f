//! Requests that are dropped or forgotten while another process uses their buffers.

use std::mem::forget;

use tagwire::ErrorKind;

use crate::process::{Launch, dismiss, listen};
use crate::rank::{Rank, check, start_to_receive};
use crate::{heap, pattern};

on_every_device!(
    dropped_and_forgotten_sends_arrive,
    dropped_and_forgotten_receives_spare_other_memory,
    an_abort_takes_the_buffers_back,
);

on_the_models!(
    dropped_and_forgotten_sends_arrive,
    dropped_and_forgotten_receives_spare_other_memory,
    an_abort_takes_the_buffers_back
);

const LONG: usize = 8 << 20;
const FILLER: u8 = 0x5a;

/// Takes the memory that a buffer would have left if it had been freed too soon.
fn bait() -> [Vec<u8>; 2] {
    [(); 2].map(|()| vec![FILLER; LONG])
}

#[track_caller]
fn assert_untouched(bait: [Vec<u8>; 2]) {
    assert!(bait.iter().all(|bait| *bait == vec![FILLER; LONG]));
}

fn dropped_and_forgotten_sends_arrive(device: &str) {
    let sender = || {
        let (mut rank, peer) = Rank::pair();
        let before = heap::live();
        drop(rank.isend(peer, 1, pattern(LONG, 1)).unwrap());
        forget(rank.isend(peer, 2, pattern(LONG, 2)).unwrap());
        rank.progress();
        let bait = bait();
        println!("posted");
        rank.endpoint.close().unwrap();
        drop(bait);
        assert!(heap::live() < before + 2 * LONG, "both buffers leaked");
    };
    let receiver = || {
        let (mut rank, peer) = Rank::pair();
        let mut message = vec![0u8; LONG];
        rank.serve();
        for tag in [1, 2] {
            rank.recv(peer, tag, &mut message[..]).unwrap();
            check(&message, tag);
        }
        rank.serve();
    };
    let launch = Launch::on(device).set("CLOSE_TIMEOUT", "2min");
    let [mut sender, mut receiver] = launch.job([sender, receiver]);
    sender.expect("posted");
    receiver.tell("go");
    sender.finish();
    receiver.kill();
}

fn dropped_and_forgotten_receives_spare_other_memory(device: &str) {
    let sender = || {
        let (mut rank, peer) = Rank::pair();
        for seed in 1..=3 {
            rank.send(peer, 1, &pattern(LONG, seed)[..]).unwrap();
        }
        rank.leave();
    };
    let receiver = || {
        let (mut rank, peer) = Rank::pair();
        drop(start_to_receive(&mut rank, (peer, 1, LONG)).unwrap());
        forget(start_to_receive(&mut rank, (peer, 1, LONG)).unwrap());
        let (bait, mut message) = (bait(), vec![0u8; LONG]);
        rank.recv(peer, 1, &mut message[..]).unwrap();
        check(&message, 3);
        assert_untouched(bait);
        rank.leave();
    };
    dismiss(Launch::on(device).job([sender, receiver]));
}

/// Rank 0 aborts amid a message each way, once while rank 1 runs and once while it is stopped.
fn an_abort_takes_the_buffers_back(device: &str) {
    let aborting = || {
        let (mut rank, peer) = Rank::pair();
        let send = rank.isend(peer, 1, pattern(LONG, 1)).unwrap();
        let receive = start_to_receive(&mut rank, (peer, 1, LONG)).unwrap();
        println!("midway");
        listen();
        rank.endpoint.abort();
        drop((send, receive));
        let bait = bait();
        println!("aborted");
        listen();
        assert_untouched(bait);
    };
    let other = || {
        let (mut rank, peer) = Rank::pair();
        let send = rank.isend(peer, 1, pattern(LONG, 1)).unwrap();
        let receive = rank.irecv(peer, 1, vec![0u8; LONG]).unwrap();
        for request in [receive, send] {
            match rank.wait(request) {
                Ok((_, message)) => check(&message, 1),
                Err(failed) => {
                    let kinds = [ErrorKind::Closed, ErrorKind::PeerLost];
                    assert!(kinds.contains(&failed.error.kind()), "{failed}");
                }
            }
        }
    };
    for is_stopped in [false, true] {
        let [mut aborting, other] = Launch::on(device).job([aborting, other]);
        aborting.expect("midway");
        if is_stopped {
            other.signal(libc::SIGSTOP);
        }
        aborting.tell("go");
        aborting.expect("aborted");
        other.signal(libc::SIGCONT);
        other.finish();
        aborting.tell("go");
        aborting.finish();
    }
}
