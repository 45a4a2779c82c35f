//! A timeout that leaves out the time in which we were not listening.

use core::time::Duration;

use crate::Instant;

/// A limit is looked at so many times, and no absence counts for more than one of those steps.
const STEPS: u32 = 8;

/// For how long a peer has not answered.
///
/// The program may stay outside the library for hours, and the peer may need our next step in
/// order to answer. So the time between two looks counts only up to a bound.
#[derive(Clone, Copy)]
pub struct Silence {
    counted: Duration,
    last_look: Instant,
}

impl Silence {
    /// Starts at zero.
    pub fn new(now: Instant) -> Self {
        Self {
            counted: Duration::ZERO,
            last_look: now,
        }
    }

    /// Adds the time since the last look, but at most `step`, and returns the sum.
    pub fn count(&mut self, now: Instant, step: Duration) -> Duration {
        self.counted += (now - self.last_look).min(step);
        self.last_look = now;
        self.counted
    }

    /// Counts the time since the last look, and returns whether `limit` has been reached.
    pub fn reaches(&mut self, limit: Duration, now: Instant) -> bool {
        self.count(now, limit / STEPS) >= limit
    }

    /// When to call [`reaches`](Self::reaches) again, so that no time spent waiting is left out.
    pub fn next_look(&self, limit: Duration) -> Instant {
        self.last_look + limit / STEPS
    }
}
