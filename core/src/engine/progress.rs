//! The parts of progress that are not on the path of a message: ticks, timers and preparing to sleep.

use core::time::Duration;

use super::state::State;
use crate::device::DeviceList;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::settings::SILENCE_TIMEOUT;
use crate::{Error, ErrorKind, Instant, Peer, error};

/// Any thread may move a counter, and none of them wakes us for it.
const TRIGGER_CHECK: Duration = Duration::from_millis(1);
/// Devices do not wake us when a link has drained, so a peer that is being removed is looked at.
const LEAVING_CHECK: Duration = Duration::from_millis(10);
/// A caller that arms us may go and compute instead of sleeping. We take this much of that for sleep.
const DIAL_CHECK: Duration = Duration::from_millis(250);
/// How soon the memory of a burst is given back. The wait doubles while a late record pins it.
const TRIM_CHECK: Duration = Duration::from_secs(1);
const LONGEST_TRIM_CHECK: Duration = Duration::from_secs(64);

impl State {
    /// Returns whether a tick brought news, which a thread that sleeps on us must hear of.
    #[inline(never)]
    pub fn look_at_clock(&mut self, devices: &mut dyn DeviceList) -> bool {
        let Some(now) = self.poller.begin_tick(&*self.local.platform) else {
            return false;
        };
        if HAS_ROOM_FOR_CODE {
            self.show_if_due(now);
        }
        self.local.has_news = false;
        for place in 0..devices.count() {
            self.tick_device(place, now, devices);
        }
        let timer_time = self.poller.timer_time(now);
        if self.poller.are_timers_due(timer_time) {
            self.run_timers(timer_time, devices);
        }
        if HAS_ROOM_FOR_CODE && now >= self.local.next_trim.0 {
            self.trim(now);
        }
        self.local.has_news
    }

    #[inline(never)]
    pub fn poll_others(&mut self, devices: &mut dyn DeviceList) -> bool {
        let (mut left, mut worked) = (self.poller.polled(), false);
        while left != 0 {
            let place = left.trailing_zeros() as u8;
            left &= left - 1;
            self.poller.set_delivering(place);
            worked |= devices.at(place).poll(self);
        }
        self.poller.set_delivering(self.poller.primary());
        worked
    }

    fn run_timers(&mut self, now: Instant, devices: &mut dyn DeviceList) {
        self.poller.begin_timers(now);
        for _ in 0..self.peers.watched() {
            let Some(peer) = self.peers.next_watched() else {
                break;
            };
            let own = self
                .run_timers_of(peer, now)
                .min(self.try_to_leave(peer, now, devices));
            if own != Instant::NEVER {
                self.peers.watch(peer);
            }
            self.poller.need_timers(own);
        }
    }

    fn run_timers_of(&mut self, peer: Peer, now: Instant) -> Instant {
        let Some(connection) = self.peers.get_mut(peer) else {
            return Instant::NEVER;
        };
        let next = match connection.link.purpose() {
            None => Some(connection.keep_house(now)),
            // Resuming starts the dial afresh.
            Some(_) if self.local.pause.is_on() && connection.link.attempts().is_empty() => {
                return Instant::NEVER;
            }
            Some(_) => connection
                .link
                .on_timer(now)
                .map(|next| next.min(now + DIAL_CHECK)),
        };
        let is_open = connection.link.open_path().is_some();
        if connection.link.is_due() || (is_open && connection.tx.is_due()) {
            self.peers.schedule(peer);
        }
        next.unwrap_or_else(|| {
            let (limit, setting) = (self.local.tuning.silence_timeout, SILENCE_TIMEOUT.name);
            self.fail(
                peer,
                error!(
                    TimedOut,
                    "the peer did not answer within {limit:?} ({setting})"
                ),
            );
            Instant::NEVER
        })
    }

    /// Takes the next step in ending a link that one side has no more use for, and returns when to
    /// look again. The side that removes the other cannot know what is on its way to it, so it only
    /// releases the link, and the other ends it.
    pub fn try_to_leave(
        &mut self,
        peer: Peer,
        now: Instant,
        devices: &mut dyn DeviceList,
    ) -> Instant {
        let Some(connection) = self.peers.get_mut(peer) else {
            return Instant::NEVER;
        };
        let device = connection.link.open_path().map(|it| devices.at(it.device));
        let is_asked = connection.is_released_by_peer();
        let (tx, is_served) = (&mut connection.tx, connection.rx.is_idle());
        let may_end = match connection.leaves_by {
            _ if is_asked => tx.is_idle() && is_served && tx.has_drained(device),
            None => return Instant::NEVER,
            Some(_) if tx.is_released() => return Instant::NEVER,
            Some(_) if tx.is_idle() && tx.is_flowing() && tx.is_revised() => {
                tx.release();
                self.peers.schedule(peer);
                return Instant::NEVER;
            }
            // Only a Release keeps what the peer has sent. Revision 0 has none, so its link stays.
            Some(_) if tx.has_credit_come() && !tx.is_revised() => return Instant::NEVER,
            Some(_) if tx.has_credit_come() && tx.is_idle() => false,
            Some(deadline) => {
                let is_over = connection.link.is_idle() && tx.is_idle() && is_served;
                (is_over || now >= deadline) && tx.has_delivered(device)
            }
        };
        if !may_end {
            return now + LEAVING_CHECK;
        }
        let error = Error::new(ErrorKind::Closed, "the peer was removed");
        self.disconnect(peer, error, is_asked, devices);
        Instant::NEVER
    }

    /// Gives back the memory of a burst.
    #[cold]
    fn trim(&mut self, now: Instant) {
        let (tables, mut wait) = (&mut self.tables, TRIM_CHECK);
        if tables.is_oversized() {
            tables
                .receives
                .trim(self.peers.iter_mut().map(|it| it.rx.posted()));
            tables.backlog.records_mut().trim();
            tables.arrivals.trim();
            tables.completions.trim();
            for connection in self.peers.iter_mut() {
                connection.tx.trim();
                connection.rx.transfers().trim();
            }
        }
        if tables.is_oversized() {
            wait = (2 * self.local.next_trim.1).clamp(TRIM_CHECK, LONGEST_TRIM_CHECK);
        }
        self.local.next_trim = (now + wait, wait);
    }

    /// Prepares for a sleep. Returns when to make progress at the latest, or `None` if there is work.
    pub fn arm(&mut self, devices: &mut dyn DeviceList) -> Option<Instant> {
        let mut until = self.poller.arm();
        if self.peers.has_fresh_work() {
            return None;
        }
        if !self.triggers.is_empty() {
            until = until.min(self.local.platform.now() + TRIGGER_CHECK);
        }
        if HAS_ROOM_FOR_CODE && self.tables.is_oversized() {
            until = until.min(self.local.next_trim.0);
        }
        for place in 0..devices.count() {
            until = until.min(devices.at(place).arm()?);
        }
        if HAS_ROOM_FOR_CODE {
            until = self.limit_sleep(until);
        }
        if self.peers.watched() > 0 {
            self.poller.expect_back(until);
        }
        Some(until)
    }
}
