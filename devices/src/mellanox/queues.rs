//! The completion queues of an endpoint. One serves hundreds of pairs, and when the newest is full,
//! a larger one is added. So memory follows the peers in use, and only the card limits them.

use alloc::vec::Vec;

use tagwire_core::Result;
use tagwire_core::rings::{Bus, CompletionMemory, CompletionRing, Generation};

use super::{Kernel, layout, require};
use crate::rdma::Completions;

struct Queue {
    ring: CompletionRing,
    is_armed: bool,
    /// The entries that its pairs would fill if all failed while full.
    promised: u32,
    /// The part of that of destroyed pairs, whose entries may wait until it is next seen empty.
    departed: u32,
}

/// The room that one pair has in a queue.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    queue: usize,
    entries: u32,
}

pub(super) struct Queues {
    generation: Generation,
    /// Oldest first, and never empty.
    all: Vec<Queue>,
    /// Where the next poll starts, so that a busy queue starves no other.
    turn: usize,
}

impl Queues {
    pub fn new(kernel: &mut impl Kernel, entries: u32) -> Result<Self> {
        let mut queues = Self {
            generation: kernel.generation(),
            all: Vec::new(),
            turn: 0,
        };
        queues.add(entries, || kernel.create_completion_queue(entries))?;
        Ok(queues)
    }

    fn add(&mut self, entries: u32, make: impl FnOnce() -> Result<CompletionMemory>) -> Result<()> {
        self.all.try_reserve(1)?;
        let ring = CompletionRing::new(self.generation, make()?)?;
        let capacity = ring.capacity();
        // The kernel counts it from now on, even if it is too small.
        self.all.push(Queue {
            ring,
            is_armed: false,
            promised: 0,
            departed: 0,
        });
        require("completion queue", capacity, entries)
    }

    /// Finds room for `entries` in the queue that the kernel will give its next pair.
    pub fn find_seat(&mut self, kernel: &mut impl Kernel, entries: u32) -> Result<Seat> {
        let newest = &self.all[self.all.len() - 1];
        let capacity = newest.ring.capacity();
        if capacity - newest.promised < entries {
            let mut grow = |size: u32| self.add(size, || kernel.add_completion_queue(size));
            // The last queue may be the longest that the card makes.
            let size = capacity.max(entries);
            grow(size.saturating_mul(2).min(1 << 30)).or_else(|_| grow(size))?;
        }
        let queue = self.all.len() - 1;
        Ok(Seat { queue, entries })
    }

    pub fn occupy(&mut self, seat: Seat) {
        self.all[seat.queue].promised += seat.entries;
    }

    /// Takes note that the pair with this number has been destroyed.
    pub fn vacate(&mut self, seat: Seat, pair: u32) {
        if let Some(queue) = self.all.get_mut(seat.queue) {
            queue.ring.disown(pair);
            queue.departed += seat.entries;
        }
    }

    #[inline]
    pub fn poll(&mut self, bus: &impl Bus, completions: &mut Completions) {
        for _ in 0..self.all.len() {
            self.turn = if self.turn + 1 < self.all.len() {
                self.turn + 1
            } else {
                0
            };
            let queue = &mut self.all[self.turn];
            while !completions.is_full()
                && let Some(bytes) = queue.ring.take()
            {
                _ = completions.push_back(layout::parse_completion(self.generation, bytes));
            }
            queue.ring.release(bus);
            if completions.is_full() {
                return;
            }
            let departed = core::mem::take(&mut queue.departed);
            queue.promised = queue.promised.saturating_sub(departed);
        }
    }

    pub fn arm(&mut self, kernel: &mut impl Kernel, bus: &impl Bus) {
        // A queue has one event for each time that it was armed.
        for place in core::iter::from_fn(|| kernel.next_event()).take(self.all.len()) {
            if let Some(queue) = self.all.get_mut(place) {
                queue.ring.notified();
                queue.is_armed = false;
            }
        }
        for queue in &mut self.all {
            if !core::mem::replace(&mut queue.is_armed, true) {
                queue.ring.arm(bus);
            }
        }
    }
}
