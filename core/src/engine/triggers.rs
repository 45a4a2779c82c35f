//! Operations that start when a counter reaches a threshold.

use alloc::collections::BinaryHeap;
use alloc::vec::Vec;
use core::cmp::Reverse;

use super::op::Stage;
use super::{CounterId, Engine, OpId, State};
use crate::device::Device;
use crate::memory::try_push;
use crate::{Result, error};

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
    posted: u64,
}

impl Triggers {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.by_counter.is_empty()
    }

    pub fn watch(&self, counter: CounterId) -> bool {
        self.by_counter
            .iter()
            .any(|(watched, _)| *watched == counter)
    }

    pub fn forget(&mut self, ticket: u64) {
        for (_, triggers) in &mut self.by_counter {
            triggers.retain(|Reverse(trigger)| trigger.ticket != ticket);
        }
    }

    fn add(&mut self, counter: CounterId, threshold: u64, ticket: u64) -> Result<()> {
        if !self.watch(counter) {
            try_push(&mut self.by_counter, (counter, BinaryHeap::new()))?;
        }
        self.posted += 1;
        for (_, triggers) in self
            .by_counter
            .iter_mut()
            .filter(|(watched, _)| *watched == counter)
        {
            triggers.try_reserve(1)?;
            triggers.push(Reverse(Trigger {
                threshold,
                order: self.posted,
                ticket,
            }));
        }
        Ok(())
    }
}

impl<F: Device> Engine<F> {
    /// Starts an operation that was posted with [`Flags::HELD`](super::Flags::HELD) once the value
    /// of `counter` is at least `threshold`. Its buffers are not touched before that. On an error,
    /// the operation is still held, and can be cancelled.
    pub fn start_when(&mut self, op: OpId, counter: CounterId, threshold: u64) -> Result<()> {
        let state = &mut self.state;
        if state.held(op.0).is_none() || state.ops.counter(counter).is_none() {
            return Err(error!(
                Invalid,
                "a trigger needs a held operation and an attached counter"
            ));
        }
        state.triggers.add(counter, threshold, op.0)?;
        state.serve(&mut self.devices);
        Ok(())
    }
}

impl State {
    fn held(&self, ticket: u64) -> Option<u32> {
        self.ops
            .slab
            .find(ticket)
            .filter(|index| self.ops[*index].stage == Stage::Held)
    }

    pub(super) fn fire_triggers(&mut self) -> bool {
        let mut fired = false;
        while let Some(ticket) = self.next_due() {
            fired = true;
            match self.held(ticket) {
                Some(index) if self.ops.is_receive(index) => self.start_receive(index),
                Some(index) => self.start_outgoing(index),
                None => {}
            }
        }
        self.triggers
            .by_counter
            .retain(|(_, triggers)| !triggers.is_empty());
        fired
    }

    fn next_due(&mut self) -> Option<u64> {
        self.triggers
            .by_counter
            .iter_mut()
            .find_map(|(counter, triggers)| {
                let due = triggers.peek()?.0.threshold <= self.ops.counter(*counter)?.value();
                due.then(|| triggers.pop())?
                    .map(|Reverse(trigger)| trigger.ticket)
            })
    }

    fn start_outgoing(&mut self, index: u32) {
        let peer = self.ops[index].peer;
        if let Err(error) = self.need_connection(peer) {
            self.drop_copy(index);
            return self.ops.fail(index, error.kind());
        }
        self.enqueue(index);
        self.peers.schedule(peer);
    }
}
