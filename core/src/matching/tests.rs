use std::cell::Cell;
use std::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Envelope, Tag};

std::thread_local!(static STEPS: Cell<u64> = const { Cell::new(0) });

/// Comparisons and hashes are the whole cost of a search, and counting them needs no clock.
pub(super) fn count_step() {
    STEPS.set(STEPS.get() + 1);
}

#[derive(Clone, Debug)]
enum Event {
    Arrive {
        tag: u8,
        source: u32,
    },
    Post {
        tag: u8,
        ignore: u8,
        source: Option<u32>,
    },
    Cancel(usize),
}

/// Puts four bits in each word of the tag.
fn spread(bits: u8) -> Tag {
    Tag::wide(u64::from(bits & 15) << 30, u32::from(bits >> 4) << 28)
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let arrive = || {
        (any::<u8>(), 0..3u32).prop_map(|(tag, source)| Event::Arrive {
            tag: tag & 0x37,
            source,
        })
    };
    let post = || {
        let ignore = prop_oneof![6 => Just(0x80), 2 => Just(0x83), 1 => any::<u8>()];
        (any::<u8>(), ignore, prop::option::of(0..3u32)).prop_map(|(tag, ignore, source)| {
            Event::Post {
                tag: tag & 0xb7,
                ignore,
                source,
            }
        })
    };
    let mixed =
        prop_oneof![4 => arrive(), 4 => post(), 1 => any::<usize>().prop_map(Event::Cancel)];
    let run = prop_oneof![
        prop::collection::vec(arrive(), 0..80),
        prop::collection::vec(post(), 0..80),
        prop::collection::vec(mixed, 0..80),
    ];
    prop::collection::vec(run, 1..10).prop_map(|runs| runs.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn both_queues_equal_plain_lists(events in events()) {
        let takes = |(want, ignore, from): (u8, u8, Option<u32>), (tag, source): (u8, u32)| {
            (want ^ tag) & !ignore == 0 && from.is_none_or(|from| from == source)
        };
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let (mut receives, mut messages) = (Vec::new(), Vec::new());
        for (name, event) in (0u32..).zip(events) {
            match event {
                Event::Arrive { tag, source } => {
                    let key = Envelope::tagged(spread(tag)).key;
                    let at = receives.iter().position(|(wish, _)| takes(*wish, (tag, source)));
                    let found = posted.find(key, Peer(source));
                    prop_assert_eq!(found, at.map(|at| receives.remove(at).1));
                    match found {
                        Some((entry, _)) => posted.remove(entry),
                        None => {
                            unexpected.push(key, Peer(source), name).unwrap();
                            messages.push(((tag, source), name));
                        }
                    }
                }
                Event::Post { tag, ignore, source } => {
                    let filter = Filter::tagged(spread(tag)).ignoring(spread(ignore));
                    let pattern = Pattern::new(filter, source.map_or(Peer::ANY, Peer));
                    let wish = (tag, ignore, source);
                    let at = messages.iter().position(|(message, _)| takes(wish, *message));
                    let found = unexpected.find(&pattern).and_then(|entry| unexpected.remove(entry));
                    prop_assert_eq!(found, at.map(|at| messages.remove(at).1));
                    if found.is_none() {
                        receives.push((wish, (posted.push(pattern, name).unwrap(), name)));
                    }
                }
                Event::Cancel(at) if !receives.is_empty() => {
                    let (_, (entry, _)) = receives.remove(at % receives.len());
                    posted.remove(entry);
                }
                Event::Cancel(_) => {}
            }
        }
    }
}

/// The receives of Open MPI and MPICH, from one source and from any.
fn mpi_pattern(tag: u64) -> Pattern {
    let ignore = [1 << 32, 3 << 54][tag as usize % 2];
    let source = [Peer(1), Peer::ANY][tag as usize / 2 % 2];
    Pattern::new(Filter::tagged(tag).ignoring(ignore), source)
}

fn steps_per_match(depth: u64) -> [u64; 2] {
    let key = |tag| Envelope::tagged(tag).key;
    let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
    for tag in 0..depth {
        posted.push(mpi_pattern(tag), tag as u32).unwrap();
        unexpected.push(key(tag), Peer(1), tag).unwrap();
    }
    STEPS.set(0);
    for tag in (0..depth).rev() {
        let (entry, op) = posted.find(key(tag), Peer(1)).unwrap();
        assert_eq!(u64::from(op), tag);
        posted.remove(entry);
    }
    let for_posted = STEPS.replace(0);
    for tag in (0..depth).rev() {
        let entry = unexpected.find(&mpi_pattern(tag)).unwrap();
        assert_eq!(unexpected.remove(entry), Some(tag));
    }
    [for_posted, STEPS.get()].map(|steps| steps.div_ceil(depth))
}

#[test]
fn depth_100_000_costs_what_depth_100_does() {
    let (shallow, deep) = (steps_per_match(100), steps_per_match(100_000));
    for queue in 0..2 {
        assert!(
            deep[queue] <= shallow[queue] + 1,
            "{shallow:?} steps grew to {deep:?}"
        );
    }
}
