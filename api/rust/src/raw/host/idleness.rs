//! Yielding on behalf of a program that spins on a call which never blocks.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const POLLS_PER_LOOK: u32 = 64;

/// How long a thread polls in vain before it lets another have the CPU.
const SPIN: Duration = Duration::from_micros(30);

/// Notices a program that polls in vain, perhaps on the CPU that its peer needs.
#[derive(Default)]
pub struct Idleness {
    polls: AtomicU32,
    since: Mutex<Option<Instant>>,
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
        let (now, mut since) = (Instant::now(), self.since.lock());
        let due = !first && since.is_some_and(|since| now - since >= SPIN);
        if first || due {
            *since = Some(now);
        }
        drop(since);
        if due {
            std::thread::yield_now();
        }
    }
}
