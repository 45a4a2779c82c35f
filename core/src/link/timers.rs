//! One timer for each link.

use alloc::collections::BinaryHeap;
use alloc::vec::Vec;
use core::cmp::Reverse;

use crate::device::Link;
use crate::{Instant, Result};

#[derive(Clone, Copy)]
struct Timer {
    due: Instant,
    /// The time of its valid entry in the heap, which is no later than `due`.
    queued: Instant,
}

const UNSET: Timer = Timer {
    due: Instant::NEVER,
    queued: Instant::NEVER,
};

/// Timers by link number. Putting one off or cancelling it leaves the heap alone, since a busy link
/// does that for every packet; its old entry is dealt with when it comes to the top.
#[derive(Default)]
pub struct Timers {
    timers: Vec<Timer>,
    /// Has room for two entries for each link, and is rebuilt when stale ones fill it.
    heap: BinaryHeap<Reverse<(Instant, Link)>>,
}

impl Timers {
    /// Makes room for every link up to `highest`.
    pub fn reserve(&mut self, highest: Link) -> Result<()> {
        let bound = self.timers.len().max(highest as usize + 1);
        let missing = (2 * bound).saturating_sub(self.heap.len());
        self.heap.try_reserve(missing)?;
        self.timers.try_reserve(bound - self.timers.len())?;
        self.timers.resize(bound, UNSET);
        Ok(())
    }

    /// Has the timer of `link` end at `due` instead of any other time.
    #[inline]
    pub fn set(&mut self, link: Link, due: Instant) {
        let timer = &mut self.timers[link as usize];
        timer.due = due;
        if due < timer.queued {
            self.queue(link);
        }
    }

    /// Stops the timer of `link`.
    #[inline]
    pub fn cancel(&mut self, link: Link) {
        self.set(link, Instant::NEVER);
    }

    /// No timer ends before this.
    #[inline]
    pub fn deadline(&self) -> Instant {
        let first = self.heap.peek();
        first.map_or(Instant::NEVER, |Reverse((time, _))| *time)
    }

    /// Stops a timer that has ended by `now`, and returns its link.
    pub fn pop_due(&mut self, now: Instant) -> Option<Link> {
        while self.deadline() <= now {
            let Reverse((time, link)) = self.heap.pop()?;
            let timer = &mut self.timers[link as usize];
            if timer.queued == time {
                let due = core::mem::replace(timer, UNSET).due;
                if due <= now {
                    return Some(link);
                }
                self.set(link, due);
            }
        }
        None
    }

    fn queue(&mut self, link: Link) {
        let timer = &mut self.timers[link as usize];
        timer.queued = timer.due;
        if self.heap.len() < self.heap.capacity() {
            return self.heap.push(Reverse((timer.due, link)));
        }
        self.heap.clear();
        for (timer, link) in self.timers.iter().zip(0..) {
            if timer.queued != Instant::NEVER {
                self.heap.push(Reverse((timer.queued, link)));
            }
        }
    }
}
