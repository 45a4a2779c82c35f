use alloc::boxed::Box;
use alloc::vec::Vec;
use core::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::address::{Routes, Secret};
use crate::device::{Flow, Link, Peer, Sink};
use crate::handshake::Refusal;
use crate::memory::{SharedMemory, Span};
use crate::{Address, Error, ErrorKind, Instant};

const PEER: Peer = Peer::from_index(7);

/// Accepts only endpoint 1, and notes the links that are lost.
#[derive(Default)]
struct Losses(Vec<Link>);

impl Sink for Losses {
    fn accept(&mut self, _: Link, caller: &Address) -> Result<Peer, Refusal> {
        (caller.id() == 1).then_some(PEER).ok_or(Refusal::Crossed)
    }

    fn connected(&mut self, _: Peer, _: Link) {}

    fn lost(&mut self, _: Peer, link: Link, _: Error) {
        self.0.push(link);
    }

    fn receive(&mut self, _: Peer, _: &[u8]) -> Flow {
        Flow::More
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        false
    }

    fn transferred(&mut self, _: u64, _: bool) {}

    fn mapped(&mut self, _: Peer, _: Box<dyn SharedMemory>) {}
}

#[test]
fn a_loss_is_reported_once_and_only_of_a_link_that_the_endpoint_holds() {
    let (mut table, mut sink) = (LinkTable::default(), Losses::default());
    let [dialled, released] = [(); 2].map(|()| table.insert(Some(PEER), ()).unwrap());
    let [accepted, refused] = [(); 2].map(|()| table.insert(None, ()).unwrap());
    let caller = |id| Address::new(id, 0, Secret::NONE, Routes::default());
    assert_eq!(table.accept(accepted, &caller(1), &mut sink), Ok(PEER));
    assert!(table.accept(refused, &caller(2), &mut sink).is_err());
    table.release(released);
    for _ in 0..2 {
        let held = [dialled, released, accepted, refused]
            .map(|link| table.lose(link, ErrorKind::PeerLost.into(), &mut sink));
        assert_eq!(held, [true, false, true, false]);
    }
    assert_eq!(sink.0, [dialled, accepted]);
    assert!(table.live(dialled).is_none());
    let highest = table.reserve().unwrap();
    assert_eq!((highest, table.insert(None, ())), (4, Ok(4)));
}

#[test]
fn a_set_holds_each_link_once() {
    let mut set = LinkSet::default();
    set.reserve(3).unwrap();
    for link in [2, 0, 2, 3, 1] {
        set.insert(link);
    }
    set.remove(0);
    assert_eq!(set.pop(), Some(1));
    set.insert(0);
    assert_eq!(*set, [2, 3, 0]);
}

#[test]
fn an_hour_away_is_one_step_of_a_silence() {
    let limit = Duration::from_secs(8);
    let mut silence = Silence::new(Instant(0));
    let back = Instant(0) + Duration::from_secs(3600);
    let mut now = back;
    while !silence.reaches(limit, now) {
        now = silence.next_look(limit);
    }
    assert_eq!(now - back, Duration::from_secs(7));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn timers_end_when_they_were_last_set_to(
        steps in prop::collection::vec((0..3u32, prop::option::of(0..60u64), 0..3u64), 0..200),
    ) {
        let (mut timers, mut model, mut now) = (Timers::default(), [Instant::NEVER; 3], 0);
        timers.reserve(2).unwrap();
        for (link, wait, passes) in steps {
            model[link as usize] = wait.map_or(Instant::NEVER, |wait| Instant(now + wait));
            timers.set(link, model[link as usize]);
            now += passes;
            while let Some(link) = timers.pop_due(Instant(now)) {
                let due = core::mem::replace(&mut model[link as usize], Instant::NEVER);
                prop_assert!(due <= Instant(now));
            }
            prop_assert!(Instant(now) < timers.deadline());
            prop_assert!(model.iter().all(|due| timers.deadline() <= *due));
        }
    }
}
