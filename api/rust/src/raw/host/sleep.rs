//! The part of a wait in which its thread is off the CPU.

#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tagwire_os_posix::wait::{self, Watched};

use super::sleepers::{Condition, Role};
use super::wakeup::{Signal, Wakeup};
use super::{Driven, Guard, Hosted};
use crate::Result;
use crate::diagnosis::presence::Sleeper;
use crate::raw::{Instant, Platform};

/// A standby begins short, so that a lone visit costs the sleeper little, and doubles.
const SHORTEST_STANDBY: Duration = Duration::from_micros(50);
const LONGEST_STANDBY: Duration = Duration::from_millis(1);

/// How often to poll where there is no descriptor to sleep on.
pub(super) const NAP: Duration = Duration::from_millis(1);

/// Why a sleep ended, or did not begin.
pub(super) enum Awoke {
    Ready,
    /// An engine needs progress.
    Work,
    Interrupted,
    /// By another thread or by time. The caller checks its deadline, and sleeps again.
    Otherwise,
}

/// One thread's place among the sleepers of each engine that it waits on. It must be dropped.
pub(super) struct Sleep<'a, T: Driven> {
    signal: Arc<Signal>,
    condition: Option<&'a Condition<'a, T>>,
    /// A progress thread has none.
    sleeper: Option<Sleeper>,
    hosts: Vec<&'a Hosted<T>>,
    /// The signal's descriptor, then those of `platforms`.
    members: Vec<Watched>,
    /// Of the engines that we watch. Holding them keeps their descriptors open.
    platforms: Vec<Arc<dyn Platform>>,
    standby: Duration,
    /// A descriptor ended the last sleep, and no work has turned up since.
    pub woke_in_vain: bool,
}

impl<'a, T: Driven> Sleep<'a, T> {
    /// Fails for lack of memory or descriptors.
    pub fn new(
        wakeup: &Wakeup,
        hosts: impl ExactSizeIterator<Item = &'a Hosted<T>>,
        condition: Option<&'a Condition<'a, T>>,
        is_helper: bool,
    ) -> Result<Self> {
        let mut sleep = Self {
            signal: wakeup.lend_signal()?,
            condition,
            sleeper: (!is_helper).then(Sleeper::new),
            hosts: Vec::new(),
            members: Vec::new(),
            platforms: Vec::new(),
            standby: SHORTEST_STANDBY,
            woke_in_vain: false,
        };
        sleep.hosts.try_reserve_exact(hosts.len())?;
        sleep.members.try_reserve_exact(hosts.len() + 1)?;
        sleep.platforms.try_reserve_exact(hosts.len())?;
        sleep.hosts.extend(hosts);
        Ok(sleep)
    }

    /// Becomes the watcher of an engine that the caller has just armed, and unlocks it.
    pub fn watch_armed(&self, mut guard: Guard<'_, T>, until: Instant) {
        let (state, sleepers) = guard.parts();
        sleepers.note_visit(state, false);
        if self.hosts.iter().any(|host| host.holds(state)) && self.join(&mut guard) {
            let (state, sleepers) = guard.parts();
            sleepers.note_arming(state, until);
            sleepers.set_role(&self.signal, Role::Watcher);
        }
        guard.unlock_quietly();
    }

    fn join(&self, guard: &mut Guard<'_, T>) -> bool {
        let sleepers = guard.parts().1;
        // SAFETY: the engine is one of `hosts`, from which our drop removes us.
        unsafe { sleepers.add(&self.signal, Role::Standby, self.condition) }.is_ok()
    }

    /// Any wake-up after this call ends the next [`once`](Self::once).
    pub fn reset(&self) {
        self.signal.reset();
    }

    /// Sleeps for at most `limit`, unless `ready` holds. `has_spun` says that the last visits to
    /// the engines were our own, and so are no reason to stand by.
    pub fn once(
        &mut self,
        mut limit: Duration,
        has_spun: bool,
        ready: &mut dyn FnMut(&mut T) -> bool,
    ) -> Awoke {
        self.members.clear();
        self.platforms.clear();
        self.members.push(Watched::new(self.signal.descriptor()));
        let mut stands_by = false;
        for at in 0..self.hosts.len() {
            let mut guard = self.lock(self.hosts[at]);
            let plan = match ready(&mut guard) {
                true => Err(Awoke::Ready),
                false => self.take_role(&mut guard, has_spun, ready),
            };
            guard.unlock_quietly();
            match plan {
                Ok((role, span)) => {
                    stands_by |= role == Role::Standby;
                    limit = limit.min(span);
                }
                Err(reason) => {
                    self.signal.note_awake();
                    return reason;
                }
            }
        }
        self.standby = match stands_by {
            true => LONGEST_STANDBY.min(2 * self.standby),
            false => SHORTEST_STANDBY,
        };
        let slept = wait::sleep(&mut self.members, Some(limit));
        self.signal.note_awake();
        self.woke_in_vain = self.members[1..].iter().any(Watched::is_ready);
        match slept {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => Awoke::Interrupted,
            Err(_) => {
                std::thread::sleep(limit.min(NAP));
                Awoke::Work
            }
            Ok(()) if self.woke_in_vain => Awoke::Work,
            Ok(()) => Awoke::Otherwise,
        }
    }

    fn lock(&self, host: &'a Hosted<T>) -> Guard<'a, T> {
        match self.sleeper.is_none() {
            true => host.lock_as_helper(),
            false => host.lock(),
        }
    }

    /// Chooses our role at one engine, and how long it lets us sleep.
    fn take_role(
        &mut self,
        guard: &mut Guard<'_, T>,
        has_spun: bool,
        ready: &mut dyn FnMut(&mut T) -> bool,
    ) -> Result<(Role, Duration), Awoke> {
        if !self.join(guard) {
            let worked = guard.arm().is_none();
            return if worked {
                Err(Awoke::Work)
            } else {
                Ok((Role::Standby, NAP))
            };
        }
        let (state, sleepers) = guard.parts();
        if let Some(until) = sleepers.watches_until(&self.signal) {
            return self.watch(guard, until);
        }
        let other = |role| sleepers.has_other(&self.signal, role);
        if other(Role::Watcher) || (!has_spun && other(Role::Standby)) {
            sleepers.set_role(&self.signal, Role::Follower);
            return Ok((Role::Follower, Duration::MAX));
        }
        sleepers.set_role(&self.signal, Role::Standby);
        if !has_spun && sleepers.take_visited() {
            // The visitors may only have posted.
            let worked = state.progress();
            sleepers.note_visit(state, worked);
            sleepers.take_visited();
            return match ready(state) {
                true => Err(Awoke::Ready),
                false if worked => Ok((Role::Standby, Duration::ZERO)),
                false => Ok((Role::Standby, self.standby)),
            };
        }
        let until = guard.arm().ok_or(Awoke::Work)?;
        if ready(guard) {
            return Err(Awoke::Ready);
        }
        guard.parts().1.set_role(&self.signal, Role::Watcher);
        self.watch(guard, until)
    }

    /// Adds an armed engine's descriptor to the next sleep.
    fn watch(
        &mut self,
        guard: &mut Guard<'_, T>,
        until: Instant,
    ) -> Result<(Role, Duration), Awoke> {
        let Some(engine) = guard.engine() else {
            return Ok((Role::Watcher, Duration::MAX));
        };
        let platform = engine.platform().clone();
        let left = until - platform.now();
        if left.is_zero() {
            return Err(Awoke::Work);
        }
        if self.woke_in_vain {
            // This clears what `Platform::wake` may have left on the descriptor.
            platform.sleep(Instant(0));
        }
        let Ok(descriptor) = platform.descriptor() else {
            // As a standby, we poll again when the time is up.
            guard.parts().1.set_role(&self.signal, Role::Standby);
            return Ok((Role::Standby, left.min(NAP)));
        };
        self.members.push(Watched::new(descriptor));
        self.platforms.push(platform);
        Ok((Role::Watcher, left))
    }
}

impl<T: Driven> Drop for Sleep<'_, T> {
    fn drop(&mut self) {
        self.signal.note_awake();
        for host in &self.hosts {
            let mut guard = self.lock(host);
            let (state, sleepers) = guard.parts();
            sleepers.remove(&self.signal);
            if sleepers.is_empty()
                && let Some(engine) = state.engine()
            {
                engine.note_awake();
            }
            guard.unlock_quietly();
        }
    }
}
