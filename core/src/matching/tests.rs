use std::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::pattern::STEPS;
use super::*;
use crate::envelope::Key;
use crate::slab::Slab;
use crate::{Envelope, Filter, Peer, Tag};

/// A receive or a message, named by its order.
struct Node {
    key: Key,
    source: Peer,
    name: u32,
}

impl PostedNode for Node {
    fn key(&self) -> Option<Key> {
        Some(self.key)
    }

    fn order(&self) -> u64 {
        self.name.into()
    }
}

impl UnexpectedNode for Node {
    fn key_and_source(&self) -> (Key, Peer) {
        (self.key, self.source)
    }
}

/// The receives for three sources, and then those for any.
#[derive(Default)]
struct Receives {
    nodes: Slab<Node>,
    posted: [Posted; 4],
}

impl Receives {
    fn post(&mut self, filter: Filter, source: Peer, name: u32) -> (usize, u16, u32) {
        let (key, queue) = (filter.key, source.0.min(3) as usize);
        let (nodes, posted) = (&mut self.nodes, &mut self.posted[queue]);
        let table = posted.prepare_table(nodes, filter.mask).unwrap();
        let index = nodes.insert(Node { key, source, name }).unwrap();
        posted.push(nodes, table, key, index);
        (queue, table, index)
    }

    fn take(&mut self, key: Key, source: Peer) -> Option<u32> {
        let find = |queue: usize| Some((queue, self.posted[queue].find(&self.nodes, key)?));
        let both = [source.0 as usize, 3].into_iter().filter_map(find);
        let (queue, found) = both.min_by_key(|(_, found)| self.nodes[found.index].name)?;
        self.posted[queue].unlink(&mut self.nodes, found);
        Some(self.nodes.remove(found.index)?.name)
    }

    fn cancel(&mut self, (queue, table, index): (usize, u16, u32)) {
        let found = self.posted[queue].locate(&self.nodes, table, index);
        self.posted[queue].unlink(&mut self.nodes, found);
        self.nodes.delete(index);
    }
}

fn take_message(unexpected: &mut Unexpected<Node>, filter: Filter, source: Peer) -> Option<u32> {
    let entry = unexpected.find(&Pattern::new(filter, source))?;
    Some(unexpected.remove(entry)?.name)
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
        let (mut posted, mut unexpected) = (Receives::default(), Unexpected::default());
        let (mut receives, mut messages) = (Vec::<(_, _, u32)>::new(), Vec::new());
        for (name, event) in (0u32..).zip(events) {
            match event {
                Event::Arrive { tag, source } => {
                    let key = Envelope::tagged(spread(tag)).key;
                    let at = receives.iter().position(|(wish, ..)| takes(*wish, (tag, source)));
                    let found = posted.take(key, Peer(source));
                    prop_assert_eq!(found, at.map(|at| receives.remove(at).2));
                    if found.is_none() {
                        unexpected.push(|| Node { key, source: Peer(source), name }).unwrap();
                        messages.push(((tag, source), name));
                    }
                }
                Event::Post { tag, ignore, source } => {
                    let filter = Filter::tagged(spread(tag)).ignoring(spread(ignore));
                    let (wish, source) = ((tag, ignore, source), source.map_or(Peer::ANY, Peer));
                    let at = messages.iter().position(|(message, _)| takes(wish, *message));
                    let found = take_message(&mut unexpected, filter, source);
                    prop_assert_eq!(found, at.map(|at| messages.remove(at).1));
                    if found.is_none() {
                        receives.push((wish, posted.post(filter, source, name), name));
                    }
                }
                Event::Cancel(at) if !receives.is_empty() => {
                    posted.cancel(receives.remove(at % receives.len()).1);
                }
                Event::Cancel(_) => {}
            }
        }
    }
}

/// The mean steps for a match in each queue, with receives of so many masks, from one source and
/// from any. The first two masks are those of Open MPI and MPICH.
fn steps_per_match(depth: u32, masks: u32) -> [u64; 2] {
    let key = |tag: u32| Envelope::tagged(u64::from(tag)).key;
    let wish = |tag: u32| {
        let ignore = match tag % masks {
            0 => 1 << 32,
            1 => 3 << 54,
            other => u64::from(other) << 40,
        };
        let source = [Peer(1), Peer::ANY][(tag / masks % 2) as usize];
        (Filter::tagged(u64::from(tag)).ignoring(ignore), source)
    };
    let (mut posted, mut unexpected) = (Receives::default(), Unexpected::default());
    for name in 0..depth {
        let ((filter, from), key, source) = (wish(name), key(name), Peer(1));
        posted.post(filter, from, name);
        unexpected.push(|| Node { key, source, name }).unwrap();
    }
    STEPS.set(0);
    for tag in (0..depth).rev() {
        assert_eq!(posted.take(key(tag), Peer(1)), Some(tag));
    }
    let for_posted = STEPS.replace(0);
    for tag in (0..depth).rev() {
        let (filter, source) = wish(tag);
        assert_eq!(take_message(&mut unexpected, filter, source), Some(tag));
    }
    [for_posted, STEPS.get()].map(|steps| steps.div_ceil(depth.into()))
}

#[test]
fn depth_100_000_costs_what_depth_100_does() {
    let (shallow, deep) = (steps_per_match(100, 2), steps_per_match(100_000, 2));
    for queue in 0..2 {
        assert!(
            deep[queue] <= shallow[queue] + 1,
            "{shallow:?} steps grew to {deep:?}"
        );
    }
}

#[test]
fn depth_costs_nothing_with_many_masks_either() {
    let (shallow, deep) = (steps_per_match(1000, 50), steps_per_match(20_000, 50));
    for queue in 0..2 {
        assert!(
            deep[queue] <= shallow[queue] * 5 / 4,
            "{shallow:?} steps grew to {deep:?}"
        );
    }
}
