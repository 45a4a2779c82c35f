//! A killed peer fails its own operations, and no others.

use std::time::Duration;

use tagwire::ErrorKind;

use crate::pattern;
use crate::process::{Launch, Process, dismiss, listen, parameter};
use crate::rank::{Rank, assert_lost, check, hears_of_deaths, receive_in_two_halves};

on_every_device!(
    an_idle_peer,
    a_peer_that_never_answered,
    a_sender_amid_eager_messages,
    a_receiver_amid_eager_messages,
    a_sender_within_one_eager_message,
    a_receiver_within_one_eager_message,
    a_sender_whose_offer_waits,
    a_sender_within_a_rendezvous,
    a_receiver_within_a_rendezvous,
);

on_the_models!(
    an_idle_peer,
    a_peer_that_never_answered,
    a_sender_amid_eager_messages,
    a_receiver_amid_eager_messages,
    a_sender_within_one_eager_message,
    a_receiver_within_one_eager_message,
    a_sender_whose_offer_waits,
    a_sender_within_a_rendezvous,
    a_receiver_within_a_rendezvous
);

const LONG: usize = 16 << 20;

fn an_idle_peer(device: &str) {
    let survivor = || {
        let (mut rank, victim) = Rank::pair();
        let bystander = rank.peers[2];
        let from_anyone = rank.irecv(None, 1, vec![0u8; 8]).unwrap();
        let unmatched = rank.isend(victim, 2, pattern(1 << 20, 2)).unwrap();
        rank.exchange(bystander, 8).unwrap();
        println!("waiting");
        assert_lost(rank.recv(victim, 3, &mut 0u64));
        assert_lost(rank.wait(unmatched).map_err(Into::into));
        assert_lost(rank.send(victim, 4, &0u64));
        rank.converse(bystander).unwrap();
        check(&rank.wait(from_anyone).unwrap().1, 1);
        rank.leave();
    };
    let victim = || {
        let (mut rank, _) = Rank::pair();
        rank.serve();
    };
    let bystander = || {
        let mut rank = Rank::join();
        let survivor = rank.peers[0];
        rank.exchange(survivor, 8).unwrap();
        rank.converse(survivor).unwrap();
        rank.send(survivor, 1, &pattern(8, 1)[..]).unwrap();
        rank.leave();
    };
    let [mut survivor, victim, bystander] =
        Launch::with_deaths_on(device).job([survivor, victim, bystander]);
    survivor.expect("waiting");
    // Time enough to fall asleep.
    std::thread::sleep(Duration::from_millis(50));
    victim.kill();
    dismiss([survivor, bystander]);
}

fn a_peer_that_never_answered(device: &str) {
    let survivor = || {
        let mut rank = Rank::join();
        let victim = rank.peers[1];
        // A plain short send would be complete once it has followed the request on shm.
        let send = tagwire::Op::send(victim, 1, vec![0u8; 8]).delivered();
        let request = rank.start(send).unwrap();
        assert!(!rank.test_for(&request, Duration::from_millis(50)));
        println!("waiting");
        let error = rank.wait(request).unwrap_err().error;
        let by_silence = error.kind() == ErrorKind::TimedOut && !hears_of_deaths(&rank);
        assert!(
            error.kind() == ErrorKind::Unreachable || by_silence,
            "{error:?}"
        );
    };
    let victim = || {
        let _rank = Rank::join();
        listen();
    };
    let [mut survivor, victim] = Launch::with_deaths_on(device).job([survivor, victim]);
    survivor.expect("waiting");
    victim.kill();
    survivor.finish();
}

fn eager_len(number: u64) -> usize {
    (number * 977 % 9000) as usize
}

fn send_until_lost() {
    let (mut rank, peer) = Rank::pair();
    let send = |number| rank.send(peer, number, &pattern(eager_len(number), number)[..]);
    assert_lost((0..).try_for_each(send));
}

fn receive_until_lost() {
    let (mut rank, peer) = Rank::pair();
    let mut buffer = [0u8; 9000];
    assert_lost((0..).try_for_each(|number| {
        let len = rank
            .recv(peer, tagwire::Filter::any_tag(), &mut buffer)?
            .len as usize;
        assert_eq!(len, eager_len(number));
        check(&buffer[..len], number);
        if number == 500 {
            println!("under way");
        }
        Ok(())
    }));
}

fn amid_eager_messages(device: &str) -> [Process; 2] {
    let [sender, mut receiver] =
        Launch::with_deaths_on(device).job([send_until_lost, receive_until_lost]);
    receiver.expect("under way");
    [sender, receiver]
}

fn a_sender_amid_eager_messages(device: &str) {
    let [sender, receiver] = amid_eager_messages(device);
    sender.kill();
    receiver.finish();
}

fn a_receiver_amid_eager_messages(device: &str) {
    let [sender, receiver] = amid_eager_messages(device);
    receiver.kill();
    sender.finish();
}

fn a_sender_whose_offer_waits(device: &str) {
    let sender = || {
        let (mut rank, peer) = Rank::pair();
        rank.send(peer, 1, &pattern(100, 1)[..]).unwrap();
        rank.send(peer, 2, &pattern(1 << 20, 2)[..]).unwrap();
    };
    let receiver = || {
        let (mut rank, peer) = Rank::pair();
        let offered = |endpoint: &mut tagwire::Endpoint| endpoint.probe(peer, 2) != Ok(None);
        rank.wait_until(None, offered).unwrap();
        println!("offered");
        listen();
        assert_lost(rank.recv(peer, 2, &mut vec![0u8; 1 << 20][..]));
        // What had arrived whole outlives its sender.
        let mut earlier = [0u8; 100];
        rank.recv(peer, 1, &mut earlier).unwrap();
        check(&earlier, 1);
    };
    let [sender, mut receiver] = Launch::with_deaths_on(device).job([sender, receiver]);
    receiver.expect("offered");
    sender.kill();
    receiver.tell("go");
    receiver.finish();
}

#[derive(Clone, Copy)]
enum Victim {
    Sender,
    Receiver,
}

/// Kills one side when part of a long message has landed. The rest may win the race, so this is
/// repeated until it has not.
fn kill_within_a_message(launch: Launch, victim: Victim) {
    fn report(result: tagwire::Result<()>) {
        println!("{}", result.is_err());
        if result.is_err() {
            assert_lost(result);
        }
    }
    let sender = || {
        let (mut rank, peer) = Rank::pair();
        report(rank.send(peer, 1, &pattern(parameter("LEN"), 1)[..]));
        rank.serve();
    };
    let receiver = || {
        let (mut rank, peer) = Rank::pair();
        let message = receive_in_two_halves(&mut rank, (peer, 1, parameter("LEN")), || {
            println!("midway");
            listen();
        });
        report(message.map(|message| check(&message, 1)));
        rank.serve();
    };
    let was_cut = |len| {
        let [sender, mut receiver] = launch.clone().with("LEN", len).job([sender, receiver]);
        receiver.expect("midway");
        let (victim, mut survivor) = match victim {
            Victim::Sender => (sender, receiver),
            Victim::Receiver => (receiver, sender),
        };
        victim.kill();
        survivor.tell("go\ngo");
        let was_cut = survivor.hear();
        survivor.finish();
        was_cut
    };
    assert!((1..=8).map(|times| times * LONG).any(was_cut));
}

fn eagerly(device: &str) -> Launch {
    let launch = Launch::with_deaths_on(device).set("EAGER_LIMIT", "1G");
    launch.set("UNEXPECTED_BUDGET", "8G")
}

fn a_sender_within_one_eager_message(device: &str) {
    kill_within_a_message(eagerly(device), Victim::Sender);
}

fn a_receiver_within_one_eager_message(device: &str) {
    kill_within_a_message(eagerly(device), Victim::Receiver);
}

fn a_sender_within_a_rendezvous(device: &str) {
    kill_within_a_message(Launch::with_deaths_on(device), Victim::Sender);
}

fn a_receiver_within_a_rendezvous(device: &str) {
    kill_within_a_message(Launch::with_deaths_on(device), Victim::Receiver);
}

#[test]
fn either_side_within_a_two_copy_rendezvous() {
    for victim in [Victim::Sender, Victim::Receiver] {
        kill_within_a_message(Launch::on("shm").set("SHM_SINGLE_COPY", "off"), victim);
    }
}
