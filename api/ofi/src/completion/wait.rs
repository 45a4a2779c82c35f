//! Wait objects, and the blocking calls that use them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tagwire_core::memory::{try_arc, try_push};
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::wait::readable;

use super::{Alarm, WaitSet};
use crate::abi::*;
use crate::error::{Errno, Result, refuse};
use crate::gate::lock;

/// How long a thread polls in vain before it lets another have the CPU.
const SPIN: Duration = Duration::from_micros(30);

/// A queue or a counter, as the calls that wait for any of them see it.
pub trait Source {
    fn context(&self) -> Context;

    fn wait(&self) -> &Wait;

    /// Makes progress, and says whether there is something new to read.
    fn poll(&self) -> Result<bool>;

    /// Has `alarm` ring when there may be something new, unless that is so already. Returns
    /// whether it is safe to sleep.
    fn arm(&self, alarm: &Arc<Alarm>) -> Result<bool>;
}

/// The wait object of a queue, a counter or a wait set.
pub struct Wait {
    kind: c_int,
    pub set: Option<Arc<WaitSet>>,
    /// The one whose descriptor the application may have.
    public: Option<Arc<Alarm>>,
    /// One for each thread that was ever blocked here at the same time.
    private: Mutex<Vec<Arc<Alarm>>>,
}

impl Wait {
    pub fn new(kind: c_int, set: Option<Object>) -> Result<Self> {
        let (set, public) = match (kind, set) {
            (FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD, _) => (None, None),
            (FI_WAIT_FD, _) => (None, Some(try_arc(Alarm::new()?)?)),
            (FI_WAIT_SET, Some(set)) => (Some(set.expect::<WaitSet>()?.share()), None),
            _ => return Err(refuse!(FI_ENOSYS, "wait object {kind} is not offered")),
        };
        Ok(Self {
            kind,
            set,
            public,
            private: Mutex::default(),
        })
    }

    /// What the application sleeps on after `fi_trywait`.
    pub fn public(&self) -> Option<&Arc<Alarm>> {
        self.set
            .as_ref()
            .map_or(self.public.as_ref(), |set| set.wait.public())
    }

    /// Wakes whoever waits here, from any thread.
    pub fn ring(&self) {
        lock(&self.private)
            .iter()
            .chain(&self.public)
            .for_each(|alarm| alarm.ring());
        if let Some(set) = &self.set {
            set.wait.ring();
        }
    }

    pub fn control(&self, command: c_int, argument: Buffer) -> Result {
        let answer = match command {
            FI_GETWAITOBJ => self.kind,
            FI_GETWAIT => self.public().ok_or(Errno(FI_ENODATA))?.descriptor(),
            _ => return Err(Errno(FI_ENOSYS)),
        };
        argument.cast().set(0, answer);
        Ok(())
    }

    /// Returns true once `ready` holds, or false after `timeout` milliseconds, unless that is
    /// negative. `ready` makes progress, and `arm` is as in [`Source::arm`].
    pub fn until(
        &self,
        timeout: c_int,
        mut ready: impl FnMut() -> Result<bool>,
        arm: impl Fn(&Arc<Alarm>) -> Result<bool>,
    ) -> Result<bool> {
        let start = Instant::now();
        let timeout = u64::try_from(timeout).ok().map(Duration::from_millis);
        let left = || timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        let expired = || left().is_some_and(|left| left.is_zero());
        let (mut alarm, mut awake) = (None, start);
        while !ready()? {
            if expired() {
                return Ok(false);
            } else if awake.elapsed() < SPIN {
                continue;
            } else if self.kind == FI_WAIT_YIELD {
                thread::yield_now();
                continue;
            }
            let alarm = match &alarm {
                Some(alarm) => alarm,
                None => alarm.insert(self.free_alarm()?),
            };
            // `ready` wakes other sleepers and `arm` does not, so two never keep each other up.
            while !expired() && alarm.reset().and_then(|()| arm(alarm))? {
                readable([alarm.descriptor()], left()).or_explain("wait")?;
            }
            awake = Instant::now();
        }
        Ok(true)
    }

    fn free_alarm(&self) -> Result<Arc<Alarm>> {
        let mut alarms = lock(&self.private);
        if let Some(free) = alarms.iter().find(|alarm| Arc::strong_count(alarm) == 1) {
            return Ok(free.clone());
        }
        let alarm = try_arc(Alarm::new()?)?;
        try_push(&mut alarms, alarm.clone())?;
        Ok(alarm)
    }
}

/// Notices an application that spins on an empty queue, perhaps on the CPU that its peer needs.
#[derive(Default)]
pub struct Idleness {
    polls: AtomicU32,
    since: Mutex<Option<Instant>>,
}

impl Idleness {
    const POLLS_PER_CLOCK: u32 = 64;

    /// Counts one poll. Call it outside the domain's lock.
    #[inline(always)]
    pub fn note(&self, worked: bool) {
        // Threads that race here only lose a count.
        let polls = if worked {
            0
        } else {
            self.polls.load(Relaxed).wrapping_add(1)
        };
        self.polls.store(polls, Relaxed);
        if !worked && polls.is_multiple_of(Self::POLLS_PER_CLOCK) {
            self.consider_yielding(polls == Self::POLLS_PER_CLOCK);
        }
    }

    #[cold]
    fn consider_yielding(&self, first: bool) {
        let (now, mut since) = (Instant::now(), lock(&self.since));
        let due = !first && since.is_some_and(|since| now - since >= SPIN);
        if first || due {
            *since = Some(now);
        }
        drop(since);
        if due {
            thread::yield_now();
        }
    }
}
