//! Waiting: spin briefly, then yield the CPU, then sleep.

use core::time::Duration;

use super::Engine;
use crate::device::{Device, DeviceList};
use crate::{Instant, Peer};

/// While spinning, the clock is read once in this many polls.
const POLLS_PER_LOOK: u32 = 32;
/// A yield that takes this long has run another thread, so spinning would keep one waiting.
const CROWDED: Duration = Duration::from_micros(8);
/// One that takes this long has run a thread that does not yield back. Only a sleeper gets the CPU
/// from such a thread as soon as there is news.
const HOGGED: Duration = Duration::from_micros(500);
const HOG_MEMORY: Duration = Duration::from_millis(50);
/// Any thread may move a counter, and none of them wakes us for it.
const TRIGGER_CHECK: Duration = Duration::from_millis(1);

/// The state of one wait.
#[derive(Default)]
pub struct Idle {
    polls: u32,
    since: Option<Instant>,
    spun: bool,
}

/// What a wait should do before it polls again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Nothing.
    Poll,
    /// [`Platform::yield_now`](crate::Platform::yield_now).
    Yield,
    /// [`Platform::sleep`](crate::Platform::sleep) until this time. The devices are armed.
    Sleep(Instant),
    /// Give up: the deadline has passed.
    TimedOut,
}

/// What earlier waits learnt of this CPU.
#[derive(Default)]
pub(super) struct History {
    crowded: bool,
    hogged_until: Instant,
    yielded_at: Option<Instant>,
}

impl<F: Device> Engine<F> {
    /// Makes progress until `done` says so, and returns false if `deadline` comes first.
    #[inline(always)]
    pub fn wait_until(
        &mut self,
        deadline: Instant,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let (mut idle, mut worked) = (Idle::default(), true);
        while !done(self) {
            if !self.rest(&mut idle, worked, deadline) {
                return false;
            }
            worked = self.progress();
        }
        true
    }

    /// Whether `source` stays silent for so many looks at its link alone. False at once if
    /// anything else is under way, or another thread needs the CPU.
    #[inline(always)]
    pub(crate) fn is_silent(&mut self, source: Peer, looks: u32) -> bool {
        let state = &self.state;
        let has_leisure = state.ops.slab.is_empty()
            && state.unexpected.is_empty()
            && state.peers.scheduled() == 0
            && !state.idling.crowded;
        match (state.peers.get(source), &mut self.devices.primary) {
            (Some(from), Some(device)) if has_leisure && from.can_read_ahead() => {
                device.is_silent(from.path.link, looks)
            }
            _ => false,
        }
    }

    /// One pause of a wait whose last progress `worked` or did not. False past the deadline.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn rest(&mut self, idle: &mut Idle, worked: bool, deadline: Instant) -> bool {
        match self.plan_rest(idle, worked, deadline) {
            Rest::Poll => {}
            Rest::Yield => {
                self.state.platform.yield_now();
                self.note_yield();
            }
            Rest::Sleep(until) => self.state.platform.sleep(until),
            Rest::TimedOut => return false,
        }
        true
    }

    /// Like [`rest`](Self::rest), for a caller that must unlock the engine before it pauses.
    #[inline(always)]
    pub fn plan_rest(&mut self, idle: &mut Idle, worked: bool, deadline: Instant) -> Rest {
        idle.polls = idle.polls.wrapping_add(1);
        if worked {
            (idle.since, idle.spun) = (None, false);
        }
        let hurry = !worked && (idle.spun || self.state.idling.crowded);
        if hurry || idle.polls.is_multiple_of(POLLS_PER_LOOK) {
            self.look_up(idle, worked, deadline)
        } else {
            Rest::Poll
        }
    }

    /// Prepares for a sleep on the platform or its descriptor. Returns when to make progress at
    /// the latest, or `None` if there is work now.
    pub fn arm(&mut self) -> Option<Instant> {
        let state = &mut self.state;
        (state.pace.armed, state.pace.countdown) = (true, 0);
        let mut until = (!state.peers.has_fresh_work()).then_some(state.next_timer)?;
        if !state.triggers.is_empty() {
            until = until.min(state.platform.now() + TRIGGER_CHECK);
        }
        (0..self.devices.count()).try_fold(until, |until, place| {
            Some(until.min(self.devices.at(place).arm()?))
        })
    }

    /// The time `timeout` from now.
    pub fn deadline(&self, timeout: Duration) -> Instant {
        self.state.platform.now() + timeout
    }

    /// Tells the engine that the [`Rest::Yield`] which it asked for is over.
    pub fn note_yield(&mut self) {
        let (history, now) = (&mut self.state.idling, self.state.platform.now());
        let took = history
            .yielded_at
            .take()
            .map_or(Duration::ZERO, |then| now - then);
        history.crowded = (CROWDED..HOGGED).contains(&took);
        if took >= HOGGED {
            history.hogged_until = now + HOG_MEMORY;
        }
    }

    #[inline(never)]
    fn look_up(&mut self, idle: &mut Idle, worked: bool, deadline: Instant) -> Rest {
        let (tuning, history) = (&self.state.tuning, &mut self.state.idling);
        let now = self.state.platform.now();
        let waited = now - *idle.since.get_or_insert(now);
        if now >= deadline {
            return Rest::TimedOut;
        }
        if worked || (waited < tuning.spin_time && !history.crowded) {
            return Rest::Poll;
        }
        idle.spun = true;
        if waited < tuning.spin_time + tuning.yield_time && now >= history.hogged_until {
            history.yielded_at = Some(now);
            return Rest::Yield;
        }
        self.arm()
            .map_or(Rest::Poll, |until| Rest::Sleep(until.min(deadline)))
    }
}
