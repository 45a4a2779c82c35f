//! Deferred changes to counters. Deferred transfers wait in an engine, but these belong to none, so
//! every port and counter of the domain looks at them when it makes progress.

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

#[derive(Default)]
pub struct CounterUpdates {
    /// In the order of their thresholds.
    waiting: Mutex<Vec<(Ticket, Update)>>,
    /// Whether any wait, for those who look without the lock.
    any: AtomicBool,
}

impl CounterUpdates {
    pub fn add(&self, ticket: Ticket, update: Update) -> Result {
        let mut waiting = lock(&self.waiting);
        try_push(&mut waiting, (ticket, update))?;
        waiting.sort_by_key(|(ticket, _)| ticket.threshold);
        self.any.store(true, Relaxed);
        Ok(())
    }

    /// Drops the updates that `chosen` picks, and returns whether there were any.
    pub fn cancel(&self, chosen: impl Fn(&Ticket) -> bool) -> bool {
        let mut waiting = lock(&self.waiting);
        let before = waiting.len();
        waiting.retain(|(ticket, _)| !chosen(ticket));
        self.any.store(!waiting.is_empty(), Relaxed);
        waiting.len() < before
    }

    /// Applies the updates that are due, and returns whether there were any.
    #[inline(always)]
    pub fn run(&self) -> bool {
        self.any.load(Relaxed) && self.run_due()
    }

    #[cold]
    fn run_due(&self) -> bool {
        let is_due = |(ticket, _): &(Ticket, Update)| {
            let trigger = &ticket.trigger;
            trigger.value().saturating_add(trigger.errors()) >= ticket.threshold
        };
        let mut waiting = lock(&self.waiting);
        let before = waiting.len();
        while let Some(at) = waiting.iter().position(is_due) {
            waiting.remove(at).1();
        }
        self.any.store(!waiting.is_empty(), Relaxed);
        waiting.len() < before
    }
}
