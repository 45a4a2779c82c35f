//! Whether the long sends of exchanges go through a ring, or by one direct copy.
//!
//! In an exchange both sides are at hand to copy. Between cores that share a cache, two plain copies
//! then take half the time of one by the kernel; between far ones they may take twice as long.
//! Threads move, so both ways are tried now and then. Peers that make the same calls try them together.

use core::time::Duration;

/// The first four of this many exchanges are a trial: two direct, and then two streamed.
const CYCLE: u8 = 128;

#[derive(Default)]
pub(super) struct Trials {
    streams: bool,
    turn: u8,
    /// The logarithm of the length, and the nanoseconds per MiB, of each exchange of the trial.
    costs: [(u32, u64); 4],
}

impl Trials {
    /// Whether the next exchange is streamed.
    pub fn streams(&self) -> bool {
        match self.turn {
            0 | 1 => false,
            2 | 3 => true,
            _ => self.streams,
        }
    }

    /// Counts an exchange in which `len` bytes were sent.
    pub fn note(&mut self, len: usize, took: Duration) {
        let len = len.max(1) as u64;
        if let Some(cost) = self.costs.get_mut(usize::from(self.turn)) {
            *cost = (
                len.ilog2(),
                (took.as_nanos() as u64).saturating_mul(1 << 20) / len,
            );
        }
        self.turn = (self.turn + 1) % CYCLE;
        // The first of each way finds the caches cold, and any may have waited for a late peer.
        let [a, b, c, d] = self.costs;
        if self.turn == 4 && a.0.min(b.0) == c.0.min(d.0) {
            self.streams = c.1.min(d.1) < a.1.min(b.1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many exchanges of a cycle are streamed, if each way takes so many microseconds.
    fn streamed(trials: &mut Trials, direct: u64, streamed: u64) -> usize {
        let exchange = |_: &u8| {
            let streams = trials.streams();
            let micros = if streams { streamed } else { direct };
            trials.note(1 << 16, Duration::from_micros(micros));
            streams
        };
        (0..CYCLE).filter(exchange).count()
    }

    #[test]
    fn the_faster_way_is_taken_until_the_other_becomes_faster() {
        let trials = &mut Trials::default();
        let counts = [(20, 10), (20, 50), (20, 19)].map(|(a, b)| streamed(trials, a, b));
        assert_eq!(counts, [126, 2, 126]);
    }
}
