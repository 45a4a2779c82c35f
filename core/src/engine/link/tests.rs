use alloc::string::ToString;
use alloc::vec::Vec;

use super::*;
use crate::error;

const THREE_DEVICES: u32 = 0b111;
const DEADLINE: Instant = Instant(1000);

fn path(device: u8) -> Path {
    Path { device, link: 7 }
}

/// A dial whose first device has until time 10 to itself.
fn dialing() -> LinkState {
    let mut link = LinkState::IDLE;
    link.start_dialing(Purpose::Use, None, DEADLINE);
    assert_eq!(link.next_step(THREE_DEVICES), Step::Connect(0));
    link.on_attempt(path(0), Instant(10));
    link
}

fn dropped(link: &mut LinkState) -> Vec<Path> {
    core::iter::from_fn(|| link.next_dropped()).collect()
}

#[test]
fn an_unanswered_attempt_is_joined_by_the_next_device_and_the_winner_is_kept() {
    let mut link = dialing();
    assert_eq!(link.on_timer(Instant(9)), Some(Instant(10)));
    assert_eq!(link.next_step(THREE_DEVICES), Step::Wait);
    assert_eq!(link.on_timer(Instant(10)), Some(DEADLINE));
    assert_eq!(link.next_step(THREE_DEVICES), Step::Connect(1));
    link.on_attempt(path(1), Instant(20));
    link.open(path(1));
    assert_eq!(link.open_path(), Some(path(1)));
    assert_eq!(dropped(&mut link), [path(0)]);
}

#[test]
fn it_gives_up_only_when_every_device_has_failed_and_tells_why() {
    let mut link = dialing();
    link.on_timer(Instant(10));
    for (device, name) in [(1, "b"), (2, "c")] {
        assert_eq!(link.next_step(THREE_DEVICES), Step::Connect(device));
        link.on_dead_end(name, &error!(System, "no way"));
    }
    assert_eq!(link.next_step(THREE_DEVICES), Step::Wait);
    assert!(link.drop_attempt(path(0)) && !link.drop_attempt(path(0)));
    link.on_dead_end("a", &error!(Refused, "wrong key"));
    assert_eq!(link.next_step(THREE_DEVICES), Step::GiveUp);
    let story = link.take_dead_ends().unwrap();
    assert_eq!(story.kind(), ErrorKind::Refused);
    assert_eq!(story.to_string(), "b: no way; c: no way; a: wrong key");
}

#[test]
fn of_two_crossing_attempts_the_lower_ids_is_kept() {
    let mut link = dialing();
    assert!(link.accepts(path(0), true) && !link.accepts(path(0), false));
    link.drop_attempt(path(0));
    link.rest(Instant(100));
    assert!(link.accepts(path(0), false));
    assert_eq!(link.next_step(THREE_DEVICES), Step::Wait);
    link.on_timer(Instant(100));
    assert_eq!(link.next_step(THREE_DEVICES), Step::Connect(0));
}

#[test]
fn no_link_of_another_device_overtakes_early_messages() {
    let mut link = dialing();
    link.on_early_message(path(0));
    assert!(link.accepts(path(0), true) && !link.accepts(path(1), true));
    link.drop_attempt(path(0));
    assert!(link.accepts(path(1), true));
}

#[test]
fn the_deadline_ends_a_dial_and_every_link_is_disconnected_once() {
    let mut link = dialing();
    assert_eq!(link.on_timer(DEADLINE), None);
    link.open(path(2));
    link.end(ErrorKind::PeerLost);
    assert_eq!(link.ending(), Some((ErrorKind::PeerLost, Some(path(2)))));
    assert!(!link.accepts(path(1), true));
    assert_eq!(dropped(&mut link), [path(2), path(0)]);
}
