//! The completion queues of an adapter. A pair with buffers of its own is promised room for all its
//! requests, and if no queue has that, a larger one is added. So memory follows the peers in use,
//! and only the card limits them. Not every card can enlarge a queue.

use alloc::vec::Vec;

use tagwire_core::Result;

/// The least that is asked for at first. Cards add one entry, and round up.
const SMALL: u32 = (1 << 12) - 1;

struct Entry<Q> {
    queue: Q,
    /// The entries that can be promised.
    size: u32,
    /// Those that its pairs would fill if all failed while full.
    promised: u32,
    /// The part of that of destroyed pairs, whose entries may wait until it is next seen empty.
    departed: u32,
}

/// The room that one pair has in a queue. By default that is none, in the first.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seat {
    place: usize,
    entries: u32,
}

/// Which queues a new pair can be given.
#[derive(Clone, Copy)]
pub(crate) enum Choice {
    Any,
    Newest,
}

pub(crate) struct Queues<Q> {
    /// Oldest first, and never empty.
    all: Vec<Entry<Q>>,
    /// Which was polled last, so that a busy one starves no other.
    turn: usize,
}

impl<Q> Queues<Q> {
    /// Starts with a queue of which `size` entries can be promised.
    pub fn new(first: Q, size: u32) -> Result<Self> {
        let (all, turn) = (Vec::new(), 0);
        let mut queues = Self { all, turn };
        queues.all.try_reserve(1)?;
        queues.push(first, size);
        Ok(queues)
    }

    fn push(&mut self, queue: Q, size: u32) {
        self.all.push(Entry {
            queue,
            size,
            promised: 0,
            departed: 0,
        });
    }

    /// Finds room for `entries`. `make` is asked for a queue of some size, and gives the true one.
    pub fn find_seat(
        &mut self,
        entries: u32,
        choice: Choice,
        mut make: impl FnMut(u32) -> Result<(Q, u32)>,
    ) -> Result<Seat> {
        let newest = self.all.len() - 1;
        let mut places = match choice {
            Choice::Any => 0..=newest,
            Choice::Newest => newest..=newest,
        };
        let has_room = |it: &Entry<Q>| it.size.saturating_sub(it.promised) >= entries;
        if let Some(place) = places.find(|place| has_room(&self.all[*place])) {
            return Ok(Seat { place, entries });
        }
        self.all.try_reserve(1)?;
        let mut size = match self.all[newest].size {
            0 => SMALL,
            last => 2 * last.min(1 << 29) + 1,
        };
        // The card may make none so long, or the limit on locked memory may be near.
        let (queue, size) = loop {
            match make(size.max(entries)) {
                Err(_) if size > entries => size /= 2,
                made => break made?,
            }
        };
        self.push(queue, size);
        let place = newest + 1;
        Ok(Seat { place, entries })
    }

    /// The queue that was made after `place` others.
    pub fn at(&mut self, place: usize) -> Option<&mut Q> {
        Some(&mut self.all.get_mut(place)?.queue)
    }

    pub fn of(&mut self, seat: Seat) -> &mut Q {
        &mut self.all[seat.place].queue
    }

    pub fn each(&mut self) -> impl ExactSizeIterator<Item = &mut Q> {
        self.all.iter_mut().map(|it| &mut it.queue)
    }

    pub fn occupy(&mut self, seat: Seat) {
        self.all[seat.place].promised += seat.entries;
    }

    pub fn vacate(&mut self, seat: Seat) {
        self.all[seat.place].departed += seat.entries;
    }

    /// Offers each queue in turn, until `take` says that one had anything.
    #[inline]
    pub fn poll(&mut self, mut take: impl FnMut(&mut Q) -> bool) {
        let count = self.all.len();
        for _ in 0..count {
            self.turn = if self.turn + 1 < count {
                self.turn + 1
            } else {
                0
            };
            let entry = &mut self.all[self.turn];
            if take(&mut entry.queue) {
                return;
            }
            entry.promised -= core::mem::take(&mut entry.departed);
        }
    }
}

#[cfg(test)]
mod tests {
    use tagwire_core::ErrorKind;

    use super::*;

    fn seat(queues: &mut Queues<u32>, longest: u32) -> Result<Seat> {
        let make = |size| match size <= longest {
            true => Ok((size, size)),
            false => Err(ErrorKind::Exhausted.into()),
        };
        (queues.find_seat(64, Choice::Any, make)).inspect(|seat| queues.occupy(*seat))
    }

    #[test]
    fn queues_grow_as_far_as_the_card_lets_them() {
        let mut queues = Queues::new(127, 127).unwrap();
        (0..18).for_each(|_| _ = seat(&mut queues, 511).unwrap());
        assert!(seat(&mut queues, 63).is_err() && seat(&mut queues, 100).is_ok());
        assert!(queues.each().map(|size| *size).eq([127, 255, 511, 511, 64]));
    }

    #[test]
    fn a_seat_is_free_again_once_its_queue_has_been_empty() {
        let mut queues = Queues::new(64, 64).unwrap();
        let first = seat(&mut queues, 0).unwrap();
        queues.vacate(first);
        queues.poll(|_| true);
        assert!(seat(&mut queues, 0).is_err());
        queues.poll(|_| false);
        assert!(seat(&mut queues, 0).is_ok());
    }
}
