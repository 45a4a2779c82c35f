//! Frames that are sent before their link is open.

use tagwire_core::ErrorKind;
use tagwire_core::address::Secret;
use tagwire_core::device::{Device, Link, MAX_HEADER, MAX_INJECT};
use tagwire_core::handshake::Refusal;

use crate::rig::{Side, pattern};
use crate::variant::Restricted;

fn sides() -> (Side, Side) {
    (Side::new(&[]), Side::new(&[]))
}

fn connect_with(from: &mut Side, to: &Side, frame: &[u8]) -> Link {
    let link = from.connect(&to.address).unwrap();
    assert!(from.device.send_early(link, frame, &[]));
    link
}

#[test]
fn they_arrive_whole_with_no_other_call_even_if_the_sender_has_gone() {
    for leaves in [false, true] {
        let (mut sender, mut receiver) = sides();
        let (link, id) = (
            sender.connect(&receiver.address).unwrap(),
            sender.address.id(),
        );
        let longest = pattern(MAX_HEADER + MAX_INJECT);
        let frames = [vec![&longest[..]; 3], vec![&longest[5..90]; 61]].concat();
        for frame in &frames {
            let (header, payload) = frame.split_at(MAX_HEADER);
            assert!(sender.device.send_early(link, header, payload));
        }
        let _kept = (!leaves).then_some(sender);
        receiver.step();
        assert_eq!(receiver.record.bytes, frames.concat());
        assert_eq!(receiver.record.early, [id; 64]);
        assert_eq!(receiver.record.links.len(), usize::from(!leaves));
        assert!(receiver.record.lost.is_empty());
    }
}

#[test]
fn those_sent_after_the_accept_still_come_before_the_ring() {
    for leaves in [false, true] {
        let (mut sender, mut receiver) = sides();
        let link = connect_with(&mut sender, &receiver, b"1");
        receiver.step();
        assert!(sender.device.send_early(link, b"2", &[]));
        sender.run_until(|record| record.links == [link]);
        assert!(sender.device.send_early(link, b"3", &[]));
        let _kept = (!leaves).then_some(sender);
        if leaves {
            receiver.step();
        }
        while receiver.poll() {}
        assert_eq!(receiver.record.bytes, b"123");
    }
}

#[test]
fn a_refused_request_delivers_all_that_it_took_and_then_takes_no_more() {
    let spent = || {
        let (mut hub, mut other) = (Side::new(&[("TAGWIRE_SHM_MEMORY", "12K")]), Side::new(&[]));
        other.link_to(&mut hub);
        (hub, other)
    };
    let unwilling = || {
        let (mut receiver, other) = sides();
        receiver.record.refusal = Some(Refusal::Closing);
        (receiver, other)
    };
    for (mut receiver, _other) in [spent(), unwilling()] {
        let mut sender = Side::new(&[]);
        let link = connect_with(&mut sender, &receiver, b"taken");
        receiver.step();
        assert!(!sender.device.send_early(link, b"late", &[]));
        sender.run_until(|record| !record.lost.is_empty());
        assert_ne!(sender.record.lost[0].kind(), ErrorKind::PeerLost);
        assert_eq!(receiver.record.bytes, b"taken");
    }
}

#[test]
fn each_frame_is_taken_or_delivered_when_a_refusal_races_with_it() {
    for _ in 0..50 {
        let (mut sender, mut receiver) = sides();
        receiver.record.refusal = Some(Refusal::Crossed);
        let link = connect_with(&mut sender, &receiver, b"x");
        let more = std::thread::scope(|scope| {
            scope.spawn(|| receiver.step());
            (0..200)
                .take_while(|_| sender.device.send_early(link, b"x", &[]))
                .count()
        });
        assert_eq!(receiver.record.bytes.len(), 1 + more);
    }
}

/// More requests wait before the crossing one than a tick would accept.
#[test]
fn those_of_a_crossing_request_come_before_the_link_that_won() {
    for by_doorbell in [false, true] {
        let ((mut winner, mut loser), mut crowd) = (sides(), Side::new(&[]));
        let won = connect_with(&mut winner, &loser, b"a");
        for _ in 0..70 {
            crowd.connect(&winner.address).unwrap();
        }
        let lost = connect_with(&mut loser, &winner, b"1");
        loser.step();
        let accepted = loser.record.links[0];
        assert!(loser.device.send_early(accepted, b"2", &[]));
        if !by_doorbell {
            loser.device.disconnect(lost);
            winner.step();
        }
        while winner.poll() {}
        assert_eq!(winner.record.bytes, b"12");
        assert_eq!(winner.record.links.len(), 71);
        assert_eq!(winner.record.links.last(), Some(&won));
        assert_eq!(loser.record.bytes, b"a");
    }
}

#[test]
fn those_of_a_new_request_come_after_a_link_that_their_sender_ended() {
    let (mut receiver, mut sender) = sides();
    receiver.connect(&sender.address).unwrap();
    sender.step();
    assert!(sender.device.send_early(0, b"1", &[]));
    sender.device.disconnect(0);
    connect_with(&mut sender, &receiver, b"2");
    receiver.step();
    assert_eq!(receiver.record.bytes, b"12");
    assert_eq!(
        (receiver.record.lost.len(), receiver.record.links.len()),
        (1, 2)
    );
}

#[test]
fn a_sender_without_the_secret_gets_none_through() {
    let (mut sender, mut receiver) = sides();
    let link = sender.connect(&receiver.address.with_secret(Secret::NONE));
    assert!(sender.device.send_early(link.unwrap(), b"forged", &[]));
    receiver.step();
    sender.run_until(|record| !record.lost.is_empty());
    assert!(sender.record.lost[0].to_string().contains("secret"));
    assert!(receiver.record.bytes.is_empty());
}

#[test]
fn a_peer_without_the_second_name_is_sent_none_and_still_connects() {
    let (mut sender, mut receiver) = (Side::new(&[]), Side::<Restricted<0>>::on_system(&[]));
    let link = sender.connect(&receiver.address).unwrap();
    assert!(!sender.device.send_early(link, b"early", &[]));
    receiver.step();
    sender.run_until(|record| record.links == [link]);
    receiver.link_to(&mut sender);
}
