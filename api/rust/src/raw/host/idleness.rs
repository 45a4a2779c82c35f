//! Yielding on behalf of a program that spins on a call which never blocks.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const POLLS_PER_LOOK: u32 = 64;

/// How long a thread polls in vain before it lets another have the CPU.
const SHORTEST_SPIN: Duration = Duration::from_micros(30);
/// The time doubles up to this while no other thread wants the CPU. The polls may be in vain only
/// because another of the MPI's components carries the traffic, which each yield delays.
const LONGEST_SPIN: Duration = Duration::from_micros(480);
/// A yield that takes this long has run another thread.
const CROWDED: Duration = Duration::from_micros(8);

/// Notices a program that polls in vain, perhaps on the CPU that its peer needs.
#[derive(Default)]
pub struct Idleness {
    polls: AtomicU32,
    spin: Mutex<Spin>,
}

#[derive(Default)]
struct Spin {
    since: Option<Instant>,
    extension: Duration,
}

impl Idleness {
    /// Counts one poll, and yields now and then. The caller holds no engine's lock.
    #[inline(always)]
    pub fn note(&self, worked: bool) {
        if worked {
            return self.polls.store(0, Relaxed);
        }
        // Threads that race here only lose a count.
        let polls = self.polls.load(Relaxed).wrapping_add(1);
        self.polls.store(polls, Relaxed);
        if polls.is_multiple_of(POLLS_PER_LOOK) {
            self.consider_yielding(polls == POLLS_PER_LOOK);
        }
    }

    #[cold]
    fn consider_yielding(&self, first: bool) {
        let (now, mut spin) = (Instant::now(), self.spin.lock());
        let length = SHORTEST_SPIN + spin.extension;
        let due = !first && spin.since.is_some_and(|since| now - since >= length);
        if first || due {
            spin.since = Some(now);
        }
        drop(spin);
        if due {
            std::thread::yield_now();
            self.spin.lock().extension = match now.elapsed() < CROWDED {
                true => LONGEST_SPIN.min(2 * length) - SHORTEST_SPIN,
                false => Duration::ZERO,
            };
        }
    }
}
