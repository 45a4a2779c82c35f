//! Deferred changes to counters. Deferred transfers wait in an engine, but these belong to none, so
//! every port and counter of the domain looks at them when it makes progress.

use std::collections::{BTreeMap, HashMap};
use std::iter::from_fn;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tagwire::Counter;
use tagwire::raw::memory::try_push;

use crate::abi::Result;
use crate::locks::lock;

/// What identifies a piece of deferred work.
#[derive(Clone)]
pub struct Ticket {
    /// The address of the application's `fi_deferred_work`.
    pub work: usize,
    pub trigger: Counter,
    pub threshold: u64,
}

type Update = Box<dyn FnOnce() + Send>;

/// Orders the updates of one trigger: by threshold, and then as they were queued.
type Turn = (u64, u64);
/// Each with the address of its work.
type Updates = BTreeMap<Turn, (usize, Update)>;

#[derive(Default)]
struct Waiting {
    /// None is empty.
    by_trigger: Vec<(Counter, Updates)>,
    by_work: HashMap<usize, Turn>,
    queued: u64,
}

impl Waiting {
    fn take(&mut self, trigger: usize, turn: Turn) -> Option<Update> {
        let updates = &mut self.by_trigger[trigger].1;
        let (work, update) = updates.remove(&turn)?;
        if updates.is_empty() {
            self.by_trigger.swap_remove(trigger);
        }
        if self.by_work.get(&work) == Some(&turn) {
            self.by_work.remove(&work);
        }
        Some(update)
    }

    fn take_due(&mut self) -> Option<Update> {
        let due = (0..)
            .zip(&self.by_trigger)
            .filter_map(|(at, (trigger, updates))| {
                let turn = *updates.first_key_value()?.0;
                (trigger.value().saturating_add(trigger.errors()) >= turn.0).then_some((turn, at))
            });
        let (turn, trigger) = due.min()?;
        self.take(trigger, turn)
    }
}

#[derive(Default)]
pub struct CounterUpdates {
    waiting: Mutex<Waiting>,
    /// Whether any wait, for those who look without the lock.
    any: AtomicBool,
}

impl CounterUpdates {
    fn change<R>(&self, change: impl FnOnce(&mut Waiting) -> R) -> R {
        let mut waiting = lock(&self.waiting);
        let result = change(&mut waiting);
        self.any.store(!waiting.by_trigger.is_empty(), Relaxed);
        result
    }

    pub fn add(&self, ticket: Ticket, update: Update) -> Result {
        self.change(|waiting| {
            waiting.by_work.try_reserve(1)?;
            let all = &mut waiting.by_trigger;
            let known = all
                .iter()
                .position(|(trigger, _)| *trigger == ticket.trigger);
            let place = known.unwrap_or(all.len());
            if known.is_none() {
                try_push(all, (ticket.trigger, BTreeMap::new()))?;
            }
            waiting.queued += 1;
            let turn = (ticket.threshold, waiting.queued);
            all[place].1.insert(turn, (ticket.work, update));
            waiting.by_work.insert(ticket.work, turn);
            Ok(())
        })
    }

    /// Drops the update of one piece of work, and returns whether there was one.
    pub fn cancel(&self, work: usize) -> bool {
        self.change(|waiting| {
            let turn = waiting.by_work.get(&work).copied();
            let mut triggers = 0..waiting.by_trigger.len();
            turn.is_some_and(|turn| triggers.any(|at| waiting.take(at, turn).is_some()))
        })
    }

    /// Drops the updates of the triggers that `chosen` picks.
    pub fn flush(&self, chosen: impl Fn(&Counter) -> bool) {
        self.change(|waiting| {
            let dropped = waiting
                .by_trigger
                .extract_if(.., |(trigger, _)| chosen(trigger));
            for (work, _) in dropped.flat_map(|(_, updates)| updates.into_values()) {
                waiting.by_work.remove(&work);
            }
        });
    }

    /// Applies the updates that are due, and returns whether there were any.
    #[inline(always)]
    pub fn run(&self) -> bool {
        self.any.load(Relaxed) && self.run_due()
    }

    #[cold]
    fn run_due(&self) -> bool {
        self.change(|waiting| {
            from_fn(|| waiting.take_due())
                .map(|update| update())
                .count()
                > 0
        })
    }
}
