//! One descriptor on which a program can wait for several engines by itself.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tagwire_os_posix::epoll::Epoll;
use tagwire_os_posix::readiness::{Interest, Readiness};
use tagwire_os_posix::wait::Timer;

use super::sleepers::Role;
use super::wakeup::Signal;
use super::{Driven, Hosted};
use crate::Result;
use crate::raw::memory::try_push;
use crate::raw::{Instant, OrExplain, Platform};

/// Readable once it is rung, or an engine that it was armed for has news or a timer due.
pub struct Alarm {
    descriptor: RawFd,
    signal: Arc<Signal>,
    timer: Timer,
    watched: Mutex<Watched>,
}

struct Watched {
    set: Epoll,
    /// Those whose descriptors are in the set. Holding them keeps the descriptors open.
    platforms: Vec<Arc<dyn Platform>>,
}

impl Watched {
    /// Makes `platform` the one at `place`, and forgets those after it if that is a change.
    fn put(&mut self, place: usize, platform: &Arc<dyn Platform>) -> Result<()> {
        let is_there = |held| Arc::ptr_eq(held, platform);
        if self.platforms.get(place).is_some_and(is_there) {
            return Ok(());
        }
        self.truncate(place);
        if self
            .platforms
            .iter()
            .any(|held| Arc::ptr_eq(held, platform))
        {
            return Ok(());
        }
        self.platforms.try_reserve(1)?;
        self.set.add(platform.descriptor()?, 0, Interest::READ)?;
        try_push(&mut self.platforms, platform.clone())
    }

    fn truncate(&mut self, len: usize) {
        for platform in self.platforms.drain(len.min(self.platforms.len())..) {
            if let Ok(descriptor) = platform.descriptor() {
                self.set.remove(descriptor);
            }
        }
    }
}

impl Alarm {
    /// One that watches nothing yet.
    pub fn new() -> Result<Self> {
        let (signal, timer) = (Signal::new()?, Timer::new().or_explain("open a timer")?);
        let mut set = Epoll::new()?;
        for part in [signal.descriptor(), timer.descriptor()] {
            set.add(part, 0, Interest::READ)?;
        }
        Ok(Self {
            descriptor: set.descriptor().unwrap_or(-1),
            signal,
            timer,
            watched: Mutex::new(Watched {
                set,
                platforms: Vec::new(),
            }),
        })
    }

    /// What the program waits on.
    pub fn descriptor(&self) -> RawFd {
        self.descriptor
    }

    /// Makes it readable, from any thread.
    pub fn ring(&self) {
        self.signal.wake();
    }

    /// Silences it, and has it ring when one of `hosts` needs progress or is used. Returns false
    /// if the program should not sleep, because there was work or `ready` holds.
    ///
    /// Linux limits how many nested descriptors one event may wake. So `hosts` should be only
    /// those whose news the program awaits here.
    pub fn arm<T: Driven>(
        &self,
        hosts: &[impl Deref<Target = Hosted<T>>],
        mut ready: impl FnMut(&mut T) -> bool,
    ) -> Result<bool> {
        let mut watched = self.watched.lock();
        self.signal.reset();
        let (mut soonest, mut count) = (None::<Duration>, 0);
        for host in hosts {
            let mut guard = host.lock();
            let Some(until) = guard.arm().filter(|_| !ready(&mut guard)) else {
                guard.unlock_quietly();
                return Ok(false);
            };
            if let Some(engine) = guard.engine() {
                watched.put(count, engine.platform())?;
                count += 1;
                if until != Instant::NEVER {
                    let left = until - engine.platform().now();
                    soonest = Some(soonest.map_or(left, |other| other.min(left)));
                }
            }
            // SAFETY: there is no condition to keep alive.
            unsafe { guard.parts().1.add(&self.signal, Role::Alarm, None) }?;
            guard.unlock_quietly();
        }
        watched.truncate(count);
        self.timer.set(soonest).or_explain("set a timer")?;
        Ok(true)
    }
}
