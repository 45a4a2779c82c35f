//! The kernel refuses what shm would like to use: from the start, or from the middle of a run.

use crate::pattern;
use crate::process::{Launch, dismiss, introduce, parameter};
use crate::rank::{Rank, check, receive_in_two_halves};
use crate::system::{deny, drop_capabilities};

const LONG: usize = 4 << 20;
const COPIES: [libc::c_long; 2] = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];

fn suffer_denial() {
    match parameter::<String>("DENIAL").as_str() {
        "none" => {}
        "forbidden" => deny(&COPIES, libc::EPERM),
        "absent" => deny(&COPIES, libc::ENOSYS),
        "faulting" => deny(&COPIES, libc::EFAULT),
        "no writes" => deny(&COPIES[1..], libc::EPERM),
        "no barriers" => deny(&[libc::SYS_membarrier], libc::EPERM),
        // SAFETY: it takes no pointer.
        "undumpable" => assert_eq!(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) }, 0),
        other => panic!("{other} is no denial"),
    }
}

/// Each side sends a long message, and suffers its denial while the other's is landing.
fn converse_through_denial() {
    drop_capabilities();
    let from_the_start: bool = parameter("FROM_THE_START");
    if from_the_start {
        suffer_denial();
    }
    let (mut rank, peer) = Rank::pair();
    rank.converse(peer).unwrap();
    // Enough in a row for the writer to rely on barriers.
    let stream = |rank: &mut Rank| {
        (0..3000u64).for_each(|number| rank.send(peer, 2, &number).unwrap());
        for number in 0..3000 {
            let mut received = 0u64;
            rank.recv(peer, 2, &mut received).unwrap();
            assert_eq!(received, number);
        }
    };
    stream(&mut rank);
    let outgoing = rank.isend(peer, 1, pattern(LONG, 1)).unwrap();
    let incoming = receive_in_two_halves(&mut rank, (peer, 1, LONG), suffer_denial);
    check(&incoming.unwrap(), 1);
    rank.wait(outgoing).unwrap();
    stream(&mut rank);
    rank.converse(peer).unwrap();
    rank.leave();
}

fn each_denial_on_one_side_and_on_both(from_the_start: bool) {
    let launch = Launch::on("shm").with("FROM_THE_START", from_the_start);
    let start = |denial| (launch.clone().with("DENIAL", denial)).start(converse_through_denial);
    for denial in [
        "forbidden",
        "absent",
        "faulting",
        "no writes",
        "no barriers",
        "undumpable",
    ] {
        for other in ["none", denial] {
            let mut ranks = [denial, other].map(start);
            introduce(&mut ranks);
            dismiss(ranks);
        }
    }
}

#[test]
fn from_the_start() {
    each_denial_on_one_side_and_on_both(true);
}

#[test]
fn from_the_middle_of_a_message() {
    each_denial_on_one_side_and_on_both(false);
}

/// Only a single copy can take a message from a sender that makes no progress.
#[test]
#[ignore = "needs a kernel that lets sibling processes read each other"]
fn a_denial_is_judged_for_each_peer() {
    let receiver = || {
        drop_capabilities();
        let mut rank = Rank::join();
        for sender in rank.others() {
            rank.exchange(sender, 8).unwrap();
            let mut message = vec![0u8; LONG];
            rank.recv(sender, 1, &mut message[..]).unwrap();
            check(&message, 1);
        }
        println!("received");
        rank.leave();
    };
    let sender = || {
        drop_capabilities();
        suffer_denial();
        let mut rank = Rank::join();
        let receiver = rank.peers[0];
        rank.exchange(receiver, 8).unwrap();
        let request = rank.isend(receiver, 1, pattern(LONG, 1)).unwrap();
        if parameter::<String>("DENIAL") == "none" {
            crate::process::listen();
        }
        rank.wait(request).unwrap();
        rank.leave();
    };
    let suffering = |denial| Launch::on("shm").with("DENIAL", denial).start(sender);
    let receiver = Launch::on("shm").start(receiver);
    let mut ranks = [receiver, suffering("undumpable"), suffering("none")];
    introduce(&mut ranks);
    ranks[0].expect("received");
    ranks[2].tell("go");
    dismiss(ranks);
}
