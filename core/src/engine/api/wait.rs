//! Waiting: spin briefly, then yield the CPU, then sleep.

use core::time::Duration;

use super::engine::Engine;
use crate::device::Device;
use crate::engine::poller::{Idle, Rest};
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{Instant, Peer};

impl<F: Device> Engine<F> {
    /// Makes progress until `done` says so, and returns false if `deadline` comes first.
    #[cfg_attr(not(target_os = "none"), inline(always))]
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
    #[doc(hidden)]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn is_silent(&mut self, source: Peer, looks: u32) -> bool {
        let state = &self.state;
        let has_leisure = HAS_ROOM_FOR_CODE
            && !state.tables.has_pending()
            && state.tables.arrivals.is_empty()
            && state.peers.scheduled() == 0
            && !state.poller.is_crowded();
        match (state.peers.get(source), &mut self.devices.primary) {
            (Some(from), Some(device)) if has_leisure && from.rx.expects_frame() => {
                let path = from.tx.route().path;
                path.device == state.poller.primary() && device.is_silent(path.link, looks)
            }
            _ => false,
        }
    }

    /// Whether other threads wait for this CPU.
    pub(crate) fn is_crowded(&self) -> bool {
        self.state.poller.is_crowded()
    }

    /// One pause of a wait whose last progress `worked` or did not. False past the deadline.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn rest(&mut self, idle: &mut Idle, worked: bool, deadline: Instant) -> bool {
        match self.plan_rest(idle, worked, deadline) {
            Rest::Poll => {}
            Rest::Yield => {
                self.platform().yield_now();
                self.note_yield();
            }
            Rest::Sleep(until) => self.platform().sleep(until),
            Rest::TimedOut => return false,
        }
        true
    }

    /// Like [`rest`](Self::rest), for a caller that must unlock the engine before it pauses.
    #[doc(hidden)]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn plan_rest(&mut self, idle: &mut Idle, worked: bool, deadline: Instant) -> Rest {
        if self.state.poller.count_poll(idle, worked) {
            self.plan_by_the_clock(idle, worked, deadline)
        } else {
            Rest::Poll
        }
    }

    #[inline(never)]
    fn plan_by_the_clock(&mut self, idle: &mut Idle, worked: bool, deadline: Instant) -> Rest {
        let (now, tuning) = (self.platform().now(), &self.state.local.tuning);
        match self
            .state
            .poller
            .plan_rest(idle, worked, now, deadline, tuning)
        {
            Rest::Sleep(_) => self
                .arm()
                .map_or(Rest::Poll, |until| Rest::Sleep(until.min(deadline))),
            other => other,
        }
    }

    /// Prepares for a sleep on the platform or its descriptor. Returns when to make progress at
    /// the latest, or `None` if there is work now.
    pub fn arm(&mut self) -> Option<Instant> {
        self.state.arm(&mut self.devices)
    }

    /// The time `timeout` from now.
    pub fn deadline(&self, timeout: Duration) -> Instant {
        self.platform().now() + timeout
    }

    /// Tells the engine that the [`Rest::Yield`] which it asked for is over.
    #[doc(hidden)]
    pub fn note_yield(&mut self) {
        self.state
            .poller
            .note_yield(self.state.local.platform.now());
    }
}
