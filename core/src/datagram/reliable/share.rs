//! Flow control: divides the carrier's receive queue among those who are sending in bulk.

use core::time::Duration;

use super::wire::{MAX_WINDOW, MIN_WINDOW};
use crate::Instant;

/// A sender counts for the rest of its period and all of the next.
const PERIOD: Duration = Duration::from_millis(20);
/// A new link gets the share of one sender in so many, until it hears better.
const ASSUMED_SENDERS: usize = 8;

pub struct Share {
    queue: usize,
    period: u32,
    period_end: Instant,
    senders: usize,
    senders_before: usize,
}

impl Share {
    pub fn new(queue: usize) -> Self {
        Self {
            queue,
            period: 1,
            period_end: Instant(0),
            senders: 0,
            senders_before: 0,
        }
    }

    /// Counts a link that is filling its window. `counted_in` is its own, and 0 at first.
    #[inline]
    pub fn count(&mut self, counted_in: &mut u32) {
        self.senders += usize::from(*counted_in != self.period);
        *counted_in = self.period;
    }

    pub fn tick(&mut self, now: Instant) {
        if now >= self.period_end {
            self.senders_before = core::mem::take(&mut self.senders);
            (self.period, self.period_end) = (self.period.wrapping_add(1), now + PERIOD);
        }
    }

    pub fn window(&self) -> u32 {
        self.among(1)
    }

    pub fn first_window(&self) -> u32 {
        self.among(ASSUMED_SENDERS)
    }

    fn among(&self, at_least: usize) -> u32 {
        let senders = self.senders.max(self.senders_before).max(at_least);
        // Each may overshoot by a packet, and others send too.
        (self.queue / 4 * 3 / senders).clamp(MIN_WINDOW, MAX_WINDOW) as u32
    }
}
