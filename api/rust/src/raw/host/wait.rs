//! The one loop in which threads wait for engines: spin, then yield, then sleep.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant as Clock};

use super::sleep::{Awoke, NAP, Sleep};
use super::sleepers::Condition;
use super::{Driven, Guard, Hosted, Wakeup};
use crate::raw::{Engine, Idle, Instant, Rest};

/// While spinning, the deadline is checked once in this many polls.
const POLLS_PER_LOOK: u32 = 32;

/// How a wait ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waited {
    /// Its condition held for one of the engines.
    Ready,
    /// [`Wakeup::wake`] was called.
    Woken,
    /// Its time is up.
    TimedOut,
    /// A signal was handled, and it is [interruptible](Wait::interruptible).
    Interrupted,
}

/// Engines that a wait may depend on, but that other threads may be running.
pub trait Neighbours {
    /// Calls [`Hosted::help`] on each, and returns whether any had work.
    fn help(&self) -> bool;
}

/// One blocking call. Make it before looking at anything that the [`Wakeup`] announces.
pub struct Wait<'a> {
    wakeup: &'a Wakeup,
    wakes_seen: u64,
    deadline: Option<Clock>,
    interruptible: bool,
    sleeps: bool,
    longest_sleep: Duration,
    neighbours: Option<&'a (dyn Neighbours + Sync)>,
    /// It is a progress thread's, and ends as soon as the program makes progress itself.
    is_helper: bool,
}

impl<'a> Wait<'a> {
    /// A wait that ends `timeout` from now at the latest, whatever signals come.
    #[inline(always)]
    pub fn new(wakeup: &'a Wakeup, timeout: Option<Duration>) -> Self {
        Self {
            wakeup,
            wakes_seen: wakeup.count(),
            deadline: timeout.and_then(|timeout| Clock::now().checked_add(timeout)),
            interruptible: false,
            sleeps: true,
            longest_sleep: Duration::MAX,
            neighbours: None,
            is_helper: false,
        }
    }

    /// Has a signal that is handled during a sleep end the wait.
    pub fn interruptible(mut self) -> Self {
        self.interruptible = true;
        self
    }

    /// Has it yield the CPU where it would sleep.
    pub fn without_sleep(mut self) -> Self {
        self.sleeps = false;
        self
    }

    /// Has it look at its condition at least this often, for one that changes unannounced.
    pub fn looking_every(mut self, span: Duration) -> Self {
        self.longest_sleep = span;
        self
    }

    /// Has it help `neighbours` before each sleep, and sleep only briefly.
    pub fn helping(mut self, neighbours: &'a (dyn Neighbours + Sync)) -> Self {
        self.neighbours = Some(neighbours);
        self.looking_every(NAP)
    }

    /// Whether its time is up.
    pub fn is_late(&self) -> bool {
        self.deadline.is_some_and(|at| Clock::now() >= at)
    }

    pub(super) fn for_helper(mut self, timeout: Option<Duration>) -> Self {
        self.deadline = timeout.and_then(|timeout| Clock::now().checked_add(timeout));
        self.is_helper = true;
        self
    }

    /// Makes progress on all of `hosts` until `ready` holds for one. The caller holds no lock.
    ///
    /// `ready` runs under that engine's lock. While this thread sleeps, the threads that use the
    /// engine run it too, and wake this one only if it holds. So it must be cheap, and only look.
    #[inline(always)]
    pub fn until<T: Driven>(
        &mut self,
        hosts: &[impl Deref<Target = Hosted<T>>],
        ready: impl Fn(&mut T) -> bool + Sync,
    ) -> Waited {
        self.run(hosts, &ready, Some(&ready))
    }

    /// Like [`until`](Self::until), but `ready` runs on this thread alone, which every change
    /// therefore wakes.
    #[inline(always)]
    pub fn until_here<T: Driven>(
        &mut self,
        hosts: &[impl Deref<Target = Hosted<T>>],
        ready: impl FnMut(&mut T) -> bool,
    ) -> Waited {
        self.run(hosts, ready, None)
    }

    /// Sleeps until it is woken or its time is up, and makes no progress.
    pub fn idle(&mut self) -> Waited {
        self.until::<Engine>(&[] as &[&_], |_| false)
    }

    #[inline(always)]
    fn run<'h, T: Driven>(
        &mut self,
        hosts: &'h [impl Deref<Target = Hosted<T>>],
        mut ready: impl FnMut(&mut T) -> bool,
        condition: Option<&'h Condition<'h, T>>,
    ) -> Waited {
        let mut sleep = None;
        // A helper must not disturb those who sleep here already.
        if self.is_helper
            && let Some(end) = self.sleep(&mut sleep, hosts, &mut ready, condition, None)
        {
            return end;
        }
        let (mut idle, mut polls) = (Idle::default(), 0u32);
        loop {
            let (mut worked, mut rest) = (false, Rest::Sleep(Instant::NEVER));
            let mut armed = None;
            for (at, host) in hosts.iter().enumerate() {
                let mut guard = self.lock(host);
                if ready(&mut guard) {
                    return Waited::Ready;
                }
                let changed = match self.is_helper {
                    true => T::progress(&mut guard),
                    false => guard.progress(),
                };
                if changed && ready(&mut guard) {
                    return Waited::Ready;
                }
                worked |= changed;
                // The last engine's settings and history pace the whole wait.
                if at + 1 == hosts.len() {
                    rest = self.plan(&mut guard, &mut idle, worked);
                    if let Rest::Sleep(until) = rest {
                        armed = Some((guard, until));
                        break;
                    }
                }
                guard.unlock_after_poll(changed);
            }
            if worked && let Some(sleep) = &mut sleep {
                sleep.woke_in_vain = false;
            }
            let end = match rest {
                Rest::Poll if !polls.is_multiple_of(POLLS_PER_LOOK) => None,
                Rest::Poll | Rest::TimedOut => self.end(hosts),
                Rest::Yield => self.yield_now(hosts),
                Rest::Sleep(_) => self.sleep(&mut sleep, hosts, &mut ready, condition, armed),
            };
            if let Some(end) = end {
                return end;
            }
            polls = polls.wrapping_add(1);
        }
    }

    #[inline(always)]
    fn lock<'h, T: Driven>(&self, host: &'h Hosted<T>) -> Guard<'h, T> {
        match self.is_helper {
            true => host.lock_as_helper(),
            false => host.lock(),
        }
    }

    #[inline(always)]
    fn plan<T: Driven>(&self, state: &mut Guard<'_, T>, idle: &mut Idle, worked: bool) -> Rest {
        let rest = match state.engine() {
            Some(engine) => engine.plan_rest(idle, worked, Instant::NEVER),
            None if worked => Rest::Poll,
            None => Rest::Sleep(Instant::NEVER),
        };
        if matches!(rest, Rest::Sleep(_)) && !self.sleeps {
            // Spinning anew spaces out the armings, which are costly.
            *idle = Idle::default();
            return Rest::Yield;
        }
        rest
    }

    /// Why the wait is over although its condition does not hold.
    #[inline]
    fn end<T: Driven>(&mut self, hosts: &[impl Deref<Target = Hosted<T>>]) -> Option<Waited> {
        let wakes = self.wakeup.count();
        let relieved = self.is_helper && hosts.iter().any(|host| host.polled.load(Relaxed));
        if std::mem::replace(&mut self.wakes_seen, wakes) != wakes || relieved {
            return Some(Waited::Woken);
        }
        self.is_late().then_some(Waited::TimedOut)
    }

    #[cold]
    fn yield_now<T: Driven>(&mut self, hosts: &[impl Deref<Target = Hosted<T>>]) -> Option<Waited> {
        std::thread::yield_now();
        if let Some(last) = hosts.last() {
            let mut guard = self.lock(last);
            if let Some(engine) = guard.engine() {
                engine.note_yield();
            }
            guard.unlock_quietly();
        }
        self.end(hosts)
    }

    /// Sleeps until the wait is over, or else until an engine has work.
    #[cold]
    fn sleep<'h, T: Driven>(
        &mut self,
        sleep: &mut Option<Sleep<'h, T>>,
        hosts: &'h [impl Deref<Target = Hosted<T>>],
        ready: &mut dyn FnMut(&mut T) -> bool,
        condition: Option<&'h Condition<'h, T>>,
        armed: Option<(Guard<'h, T>, Instant)>,
    ) -> Option<Waited> {
        if sleep.is_none() {
            let hosts = hosts.iter().map(Deref::deref);
            *sleep = Sleep::new(self.wakeup, hosts, condition, self.is_helper).ok();
        }
        let Some(sleep) = sleep else {
            drop(armed);
            std::thread::sleep(NAP);
            return self.end(hosts);
        };
        let mut has_spun = armed.is_some();
        if let Some((guard, until)) = armed {
            sleep.watch_armed(guard, until);
        }
        if self.neighbours.is_some_and(|neighbours| neighbours.help()) {
            return self.end(hosts);
        }
        loop {
            sleep.reset();
            if let Some(end) = self.end(hosts) {
                return Some(end);
            }
            let left = |at: Clock| at.saturating_duration_since(Clock::now());
            let limit = self.deadline.map_or(Duration::MAX, left);
            match sleep.once(limit.min(self.longest_sleep), has_spun, ready) {
                Awoke::Ready => return Some(Waited::Ready),
                Awoke::Work => return self.end(hosts),
                Awoke::Interrupted if self.interruptible => return Some(Waited::Interrupted),
                _ if self.longest_sleep < limit => return None,
                _ => has_spun = false,
            }
        }
    }
}
