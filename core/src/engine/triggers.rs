//! Operations that start when a counter reaches a threshold.

use alloc::collections::BinaryHeap;
use alloc::vec::Vec;
use core::cmp::Reverse;

use super::completions::Completions;
use super::post::{CounterId, OpId};
use crate::Result;
use crate::memory::try_push;

/// The lowest threshold fires first, and equal ones in the order posted.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Trigger {
    threshold: u64,
    order: u64,
    ticket: u64,
}

#[derive(Default)]
pub(super) struct Triggers {
    by_counter: Vec<(CounterId, BinaryHeap<Reverse<Trigger>>)>,
    added: u64,
    /// How many operations were cancelled since their triggers were last removed.
    cancelled: usize,
}

impl Triggers {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.by_counter.is_empty()
    }

    pub fn uses(&self, counter: CounterId) -> bool {
        self.by_counter.iter().any(|(used, _)| *used == counter)
    }

    pub fn add(&mut self, counter: CounterId, threshold: u64, op: OpId) -> Result<()> {
        let known = self
            .by_counter
            .iter()
            .position(|(used, _)| *used == counter);
        let place = known.unwrap_or(self.by_counter.len());
        if known.is_none() {
            try_push(&mut self.by_counter, (counter, BinaryHeap::new()))?;
        }
        let triggers = &mut self.by_counter[place].1;
        triggers.try_reserve(1)?;
        self.added += 1;
        let (order, ticket) = (self.added, op.0);
        triggers.push(Reverse(Trigger {
            threshold,
            order,
            ticket,
        }));
        Ok(())
    }

    /// Notes that a held operation was cancelled. Stale triggers are removed together, once they
    /// could be half of all, so that each costs a constant time.
    pub fn note_cancel(&mut self, is_held: impl Fn(OpId) -> bool) {
        self.cancelled += 1;
        let count: usize = self.by_counter.iter().map(|(_, it)| it.len()).sum();
        if 2 * self.cancelled >= count {
            self.cancelled = 0;
            self.by_counter.retain_mut(|(_, triggers)| {
                triggers.retain(|Reverse(trigger)| is_held(OpId(trigger.ticket)));
                !triggers.is_empty()
            });
        }
    }

    /// An operation whose counter has reached its threshold. It may have been cancelled since.
    pub fn next_due(&mut self, completions: &Completions) -> Option<OpId> {
        self.by_counter.retain(|(_, triggers)| !triggers.is_empty());
        self.by_counter.iter_mut().find_map(|(counter, triggers)| {
            let is_due = triggers.peek()?.0.threshold <= completions.counter(*counter)?.value();
            is_due
                .then(|| triggers.pop())?
                .map(|due| OpId(due.0.ticket))
        })
    }
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use super::*;
    use crate::Counter;

    fn with_counter() -> (Completions, Counter, CounterId) {
        let (mut completions, counter) = (Completions::new(None).unwrap(), Counter::new().unwrap());
        let id = completions.place_for(&counter, |_| false).unwrap();
        completions.attach(id, &counter).unwrap();
        (completions, counter, id)
    }

    #[test]
    fn the_lowest_threshold_fires_first_and_equal_ones_in_order() {
        let ((completions, counter, id), mut triggers) = (with_counter(), Triggers::default());
        for (op, threshold) in [(0, 2), (1, 1), (2, 3), (3, 1)] {
            triggers.add(id, threshold, OpId(op)).unwrap();
        }
        counter.add(2);
        let due: Vec<_> = core::iter::from_fn(|| triggers.next_due(&completions)).collect();
        assert_eq!(due, [1, 3, 0].map(OpId));
    }

    #[test]
    fn cancelling_every_trigger_takes_linear_time() {
        let ((.., id), mut triggers, looks) = (with_counter(), Triggers::default(), Cell::new(0));
        (0..10_000).for_each(|op| triggers.add(id, 1, OpId(op)).unwrap());
        for cancelled in 0..10_000 {
            triggers.note_cancel(|op| {
                looks.set(looks.get() + 1);
                op.0 > cancelled
            });
        }
        assert!(triggers.is_empty() && looks.get() <= 20_000, "{looks:?}");
    }
}
