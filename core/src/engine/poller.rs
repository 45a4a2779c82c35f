//! Which devices are polled, when they get a tick, and how a wait gives way to sleep.
//!
//! It also keeps the clock of the timers, which stands still while the caller is away from the
//! library: time that we spend computing is not a peer's silence.

use alloc::vec::Vec;
use core::time::Duration;

use crate::config::Tuning;
use crate::device::{DeviceList, Limits};
use crate::memory::{HAS_ROOM_FOR_CODE, try_push};
use crate::{Address, Instant, Platform, Result};

/// The device that serves our own address, and no other.
const SELF: &str = "self";
const TICK: Duration = Duration::from_millis(1);
/// The most calls of `progress` between two looks at the clock.
const LONGEST_STRIDE: u32 = 32;
/// A longer gap between two ticks means that the caller was away.
const LONGEST_GAP: Duration = Duration::from_millis(50);
/// An absence this long may have made callers try their next device.
const LONG_ABSENCE: Duration = Duration::from_millis(500);
/// Each run of the timers looks at every connection that has one, so they run no more often.
const TIMER_GRAIN: Duration = Duration::from_millis(10);
/// While spinning, the clock is read once in this many polls.
const POLLS_PER_LOOK: u32 = 32;
/// A yield that takes this long has run another thread, so spinning would keep one waiting.
const CROWDED: Duration = Duration::from_micros(8);
/// One that takes this long has run a thread that does not yield back. Only a sleeper gets the CPU
/// from such a thread as soon as there is news.
const HOGGED: Duration = Duration::from_millis(1);
/// Waits then do not yield for a time, which doubles from the first to the second of these while
/// it keeps happening. So a rank that is only starting, or a stolen virtual CPU, costs little.
const HOG_MEMORY: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(64)];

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
    /// [`Platform::yield_now`].
    Yield,
    /// [`Platform::sleep`] until this time. The devices are armed.
    Sleep(Instant),
    /// Give up: the deadline has passed.
    TimedOut,
}

/// What a sink needs to know of a device that it cannot call.
pub(super) struct DeviceKind {
    pub name: &'static str,
    pub limits: Limits,
    pub is_trusted: bool,
}

#[derive(Default)]
pub(super) struct Poller {
    /// Reading the clock costs as much as a poll, so a caller that spins reads it at lengthening
    /// strides, and one that calls rarely reads it every time.
    countdown: u32,
    stride: u32,
    /// A bit for each device but the primary one that wants polling.
    polled: u32,
    /// The place of the device that is delivering. Outside a call of another, it is the primary's.
    delivering: u8,
    primary: u8,
    /// The devices were armed, so the next progress must begin with a tick.
    is_armed: bool,
    next_tick: Instant,
    /// By when the caller is back, unless it is away.
    expected_back: Instant,
    away: Duration,
    /// When the caller was last back from a long absence, on the clock of the timers.
    returned_at: Instant,
    /// These two are on the clock of the timers.
    next_timer: Instant,
    last_timer: Instant,
    kinds: Vec<DeviceKind>,
    /// A bit for each device of the name `self`.
    own: u32,

    /// For how many more yields this CPU counts as wanted by others.
    crowding: u8,
    hogged_until: Instant,
    hog_memory: Duration,
    yielded_at: Option<Instant>,
}

impl Poller {
    /// Starts the devices, and has the platform watch them.
    pub fn start(
        devices: &mut dyn DeviceList,
        primary: Option<u8>,
        address: &Address,
        platform: &dyn Platform,
    ) -> Result<Self> {
        let (mut descriptors, primary) = (Vec::new(), primary.unwrap_or(u8::MAX));
        let mut poller = Self {
            primary,
            delivering: primary,
            expected_back: platform.now(),
            ..Self::default()
        };
        for place in 0..devices.count() {
            let (is_trusted, device) = (devices.is_trusted(place), devices.at(place));
            device.start(address)?;
            let (name, limits) = (device.name(), device.limits());
            try_push(
                &mut poller.kinds,
                DeviceKind {
                    name,
                    limits,
                    is_trusted,
                },
            )?;
            poller.own |= u32::from(name == SELF) << place;
            if let Some(descriptor) = device.descriptor() {
                try_push(&mut descriptors, descriptor)?;
            }
        }
        platform.watch(&descriptors).map(|()| poller)
    }

    pub fn kind(&self, place: u8) -> &DeviceKind {
        &self.kinds[usize::from(place)]
    }

    pub fn kinds(&self) -> &[DeviceKind] {
        &self.kinds
    }

    pub fn kinds_mut(&mut self) -> &mut [DeviceKind] {
        &mut self.kinds
    }

    /// A bit for each device that could lead to ourselves, or else to others.
    pub fn devices_for(&self, is_us: bool) -> u32 {
        if is_us {
            self.own
        } else {
            self.select(|_| true)
        }
    }

    /// A bit for each device that leads to others through shared memory.
    pub fn local_devices(&self) -> u32 {
        self.select(|kind| kind.limits.shares_memory)
    }

    /// A bit for each such device, but `self`.
    pub fn select(&self, is_wanted: impl Fn(&DeviceKind) -> bool) -> u32 {
        let bit = |(place, kind)| u32::from(is_wanted(kind)) << place;
        self.kinds.iter().enumerate().map(bit).sum::<u32>() & !self.own
    }

    #[inline(always)]
    pub fn primary(&self) -> u8 {
        self.primary
    }

    pub fn delivering(&self) -> u8 {
        self.delivering
    }

    pub fn set_delivering(&mut self, place: u8) {
        self.delivering = place;
    }

    #[inline(always)]
    pub fn polled(&self) -> u32 {
        self.polled
    }

    pub fn set_polled(&mut self, place: u8, is_wanted: bool) {
        match is_wanted {
            true if place == self.primary => {}
            true => self.polled |= 1 << place,
            false => self.polled &= !(1 << place),
        }
    }

    /// Counts a progress, and returns whether it has to look at the clock.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn count_down(&mut self) -> bool {
        let is_due;
        (self.countdown, is_due) = self.countdown.overflowing_sub(1);
        is_due
    }

    /// Looks at the clock, and returns the time if a tick is due.
    pub fn begin_tick(&mut self, platform: &dyn Platform) -> Option<Instant> {
        if !self.is_armed && platform.coarse_now() < self.next_tick {
            self.stride = (2 * self.stride + 1).min(LONGEST_STRIDE);
            self.countdown = self.stride;
            return None;
        }
        let now = platform.now();
        self.note_presence(now);
        self.next_tick = now + TICK;
        self.countdown = 0;
        self.stride = 0;
        self.is_armed = false;
        Some(now)
    }

    fn note_presence(&mut self, now: Instant) {
        let absence = (now - self.expected_back).saturating_sub(LONGEST_GAP);
        self.away += absence;
        self.expected_back = now;
        if HAS_ROOM_FOR_CODE && absence >= LONG_ABSENCE {
            self.returned_at = Instant(now.0.saturating_sub(self.away.as_nanos() as u64));
        }
    }

    pub fn returned_at(&self) -> Instant {
        self.returned_at
    }

    /// The time on the clock of the timers.
    pub fn timer_time(&mut self, now: Instant) -> Instant {
        if now > self.expected_back {
            self.note_presence(now);
        }
        Instant(now.0.saturating_sub(self.away.as_nanos() as u64))
    }

    /// Has the timers run as soon as they may.
    pub fn hasten_timers(&mut self) {
        self.need_timers(Instant(0));
    }

    pub fn are_timers_due(&self, timer_time: Instant) -> bool {
        timer_time >= self.next_timer
    }

    /// Starts a run of the timers, during which they may be hastened again.
    pub fn begin_timers(&mut self, timer_time: Instant) {
        self.last_timer = timer_time;
        self.next_timer = Instant::NEVER;
    }

    /// Has the timers run by then, or as soon after as they may.
    pub fn need_timers(&mut self, by: Instant) {
        self.next_timer = self.next_timer.min(by.max(self.last_timer + TIMER_GRAIN));
    }

    /// Makes the next progress tick, and returns when the timers need one.
    pub fn arm(&mut self) -> Instant {
        self.is_armed = true;
        self.countdown = 0;
        self.next_timer + self.away
    }

    /// Notes that the caller will sleep in our service until then.
    pub fn expect_back(&mut self, until: Instant) {
        self.expected_back = self.expected_back.max(until);
    }

    /// Whether another thread needs this CPU.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.crowding > 0
    }

    /// Counts a poll of a wait, and returns whether it is time to [`plan_rest`](Self::plan_rest).
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn count_poll(&self, idle: &mut Idle, worked: bool) -> bool {
        idle.polls = idle.polls.wrapping_add(1);
        if worked {
            idle.since = None;
            idle.spun = false;
        }
        (!worked && (idle.spun || self.is_crowded())) || idle.polls.is_multiple_of(POLLS_PER_LOOK)
    }

    /// Spin briefly, then yield the CPU, then sleep. A sleep needs the devices armed first.
    pub fn plan_rest(
        &mut self,
        idle: &mut Idle,
        worked: bool,
        now: Instant,
        deadline: Instant,
        tuning: &Tuning,
    ) -> Rest {
        let waited = now - *idle.since.get_or_insert(now);
        if now >= deadline {
            return Rest::TimedOut;
        }
        let is_hogged = now < self.hogged_until;
        let spin_time = match (is_hogged, self.is_crowded()) {
            // Enough for a peer that is running, and too little to make a hog of us.
            (true, _) => tuning.spin_time / 8,
            (false, true) => Duration::ZERO,
            (false, false) => tuning.spin_time,
        };
        if worked || waited < spin_time {
            return Rest::Poll;
        }
        idle.spun = true;
        // In a crowd, most of the time that passes is other threads'.
        let yield_time = tuning.yield_time * if self.is_crowded() { 8 } else { 1 };
        if waited < tuning.spin_time + yield_time && !is_hogged {
            self.yielded_at = Some(now);
            return Rest::Yield;
        }
        Rest::Sleep(deadline)
    }

    /// Learns from the length of a yield who else wants this CPU.
    pub fn note_yield(&mut self, now: Instant) {
        let began = self.yielded_at.take().unwrap_or(now);
        self.crowding = match now - began >= CROWDED {
            true => u8::MAX,
            // That proves little: the others may yield at once, or the scheduler pass them over.
            false => self.crowding.saturating_sub(1),
        };
        if now - began >= HOGGED {
            let [least, most] = HOG_MEMORY;
            self.hog_memory = match began < self.hogged_until + self.hog_memory {
                true => most.min(2 * self.hog_memory),
                false => least,
            };
            self.hogged_until = now + self.hog_memory;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Settings;

    fn at(millis: u64) -> Instant {
        Instant(0) + Duration::from_millis(millis)
    }

    #[test]
    fn the_timers_count_polling_and_sleeping_but_not_computing() {
        let mut poller = Poller::default();
        (1..=100).for_each(|step| _ = poller.timer_time(at(10 * step)));
        assert_eq!(poller.timer_time(at(1000)), at(1000));
        assert_eq!(poller.timer_time(at(60_000)), at(1050));
        poller.expect_back(at(65_000));
        assert_eq!(poller.timer_time(at(65_000)), at(6050));
    }

    #[test]
    fn a_timer_that_is_set_while_the_timers_run_stays_set() {
        let mut poller = Poller::default();
        poller.begin_timers(at(100));
        poller.hasten_timers();
        poller.need_timers(Instant::NEVER);
        assert_eq!(poller.arm(), at(110));
    }

    #[test]
    fn an_idle_wait_spins_then_yields_then_sleeps() {
        let (mut poller, mut idle) = (Poller::default(), Idle::default());
        let (tuning, deadline) = (Tuning::read(&Settings::default()).unwrap(), at(5));
        let plans = [0, 29_000, 31_000, 531_000, deadline.0]
            .map(|now| poller.plan_rest(&mut idle, false, Instant(now), deadline, &tuning));
        let (poll, sleep) = (Rest::Poll, Rest::Sleep(deadline));
        assert_eq!(plans, [poll, poll, Rest::Yield, sleep, Rest::TimedOut]);
    }

    #[test]
    fn a_crowded_cpu_is_spun_on_again_only_after_many_short_yields() {
        let mut poller = Poller::default();
        let mut is_crowded_after = |took: Duration| {
            poller.yielded_at = Some(at(1));
            poller.note_yield(at(1) + took);
            poller.is_crowded()
        };
        assert!(!is_crowded_after(CROWDED / 2) && is_crowded_after(CROWDED));
        let yields = (0..1000).take_while(|_| is_crowded_after(CROWDED / 2));
        assert_eq!(yields.count(), 254);
    }

    #[test]
    fn a_hog_is_remembered_for_longer_each_time_that_it_is_still_there() {
        let mut poller = Poller::default();
        let millis = [9, 0, 0, 0, 0, 0, 0, 0, 100].map(|calm| {
            let began = poller.hogged_until + Duration::from_millis(calm);
            poller.yielded_at = Some(began);
            poller.note_yield(began + HOGGED);
            (poller.hogged_until - (began + HOGGED)).as_millis()
        });
        assert_eq!(millis, [1, 2, 4, 8, 16, 32, 64, 64, 1]);
    }
}
