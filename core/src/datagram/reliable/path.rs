//! One route of a link, and the packets in flight on it.
//!
//! A packet counts as lost once something sent after it on the same path has arrived. A timeout
//! only sends a ping, whose echo is such a thing. So a peer that computes is sent nothing twice.

use core::ops::Range;
use core::time::Duration;

use super::estimates::{Congestion, Mtu, RoundTrip};
use super::wire::HEADER;
use crate::Instant;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::slab::{List, Slab};

/// What a packet takes of a receiver's queue, beyond its length.
pub const OVERHEAD: usize = 512;
/// By how many packets one may be overtaken before it counts as lost.
const REORDERING: u64 = 3;
/// So many pings in a row without an echo hand the path's traffic to the others.
const UNANSWERED_PINGS: u8 = 6;
const LONGEST_WAIT: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_micros(20);

/// Short packets that have left one after another, and are recorded later as one [`Segment`].
#[derive(Clone, Copy, Default)]
pub struct Train {
    pub len: usize,
    pub packets: usize,
}

impl Train {
    /// A train of one packet.
    #[inline]
    pub fn of(len: usize) -> Self {
        Self::default().and(len)
    }

    #[inline(always)]
    pub fn and(self, len: usize) -> Self {
        Self {
            len: self.len + len,
            packets: self.packets + 1,
        }
    }

    #[inline(always)]
    fn load(self) -> usize {
        self.len + self.packets * (HEADER + OVERHEAD)
    }
}

/// The bytes of a packet or a train that is in flight, or was lost and waits to be sent again.
#[derive(Clone, Copy)]
pub struct Segment {
    pub start: u64,
    pub len: u32,
    pub is_resent: bool,
    /// A train is at most a quarter of a window, so this stays under 2,000.
    packets: u16,
    /// Of its last packet.
    serial: u64,
    sent: Instant,
}

impl Segment {
    #[inline]
    pub fn positions(&self) -> Range<u64> {
        self.start..self.start + u64::from(self.len)
    }

    /// The mean size of its packets.
    #[inline]
    fn size(&self) -> usize {
        match self.packets {
            packets @ 2.. if HAS_ROOM_FOR_CODE => HEADER + (self.len / u32::from(packets)) as usize,
            _ => HEADER + self.len as usize,
        }
    }

    #[inline]
    fn load(&self) -> usize {
        let (len, packets) = (self.len as usize, self.packets.into());
        Train { len, packets }.load()
    }

    /// About as many of a train's last bytes as would show an earlier packet to be lost.
    fn tail(&self) -> Option<Range<u64>> {
        let Range { end, .. } = self.positions();
        (u64::from(self.packets) > REORDERING)
            .then(|| end - REORDERING * (self.size() - HEADER) as u64..end)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    /// It may not even lead to the peer.
    Untried,
    Up,
    Down,
}

pub struct Path<R> {
    pub route: R,
    pub rail: u8,
    pub health: Health,
    pub mtu: Mtu,
    round_trip: RoundTrip,
    congestion: Congestion,
    /// In the order sent.
    flight: List,
    /// The sizes of the packets in flight, each with its overhead.
    load: usize,
    /// The part of the load that was sent since we last asked for an acknowledgement.
    unasked: usize,
    /// Of the last packet or ping sent.
    serial: u64,
    /// Packets before this serial should have arrived.
    overtaken: u64,
    last_ping: (u64, Instant),
    unanswered: u8,
    ping_due: Instant,
    /// When the carrier may have room again, and how often in a row it had none.
    pause: Option<(Instant, u8)>,
}

impl<R> Path<R> {
    pub fn new(route: R, rail: u8, health: Health) -> Self {
        Self {
            route,
            rail,
            health,
            mtu: Mtu::unknown(),
            round_trip: RoundTrip::new(),
            congestion: Congestion::new(),
            flight: List::default(),
            load: 0,
            unasked: 0,
            serial: 0,
            overtaken: 0,
            last_ping: (0, Instant(0)),
            unanswered: 0,
            ping_due: match health {
                Health::Up => Instant::NEVER,
                _ => Instant(0),
            },
            pause: None,
        }
    }

    #[inline]
    pub fn load(&self) -> usize {
        self.load
    }

    /// The load that the network is thought to bear.
    #[inline]
    pub fn limit(&self) -> usize {
        self.congestion.limit(self.mtu.get() + OVERHEAD)
    }

    /// How much more load it takes now, if the receiver takes `window`.
    #[inline]
    pub fn room(&self, window: usize, now: Instant) -> usize {
        match self.health == Health::Up && self.pause.is_none_or(|(end, _)| end <= now) {
            true => self.limit().min(window).saturating_sub(self.load),
            false => 0,
        }
    }

    /// Whether a burst of this load should ask to be acknowledged at once, which four do in each
    /// window.
    #[inline]
    pub fn should_ask(&mut self, load: usize, window: usize) -> bool {
        self.unasked = self.unasked.min(self.load) + load;
        let asks = self.unasked >= self.limit().min(window) / 4;
        if asks {
            self.unasked = 0;
        }
        asks
    }

    /// Whether it has room for `train`, and none of its packets would have to ask.
    #[inline(always)]
    pub fn takes_quietly(&self, train: Train, window: usize) -> bool {
        let (limit, load) = (self.limit().min(window), train.load());
        self.health == Health::Up
            && self.load + load <= limit
            && self.unasked.min(self.load) + load < limit / 4
    }

    /// Counts a train that it [took quietly](Self::takes_quietly), before it is recorded.
    pub fn note_unasked(&mut self, train: Train) {
        self.unasked = self.unasked.min(self.load) + train.load();
    }

    /// Notes packets as sent. Without memory for that, they have to be sent again.
    #[inline]
    pub fn record(
        &mut self,
        segments: &mut Slab<Segment>,
        (start, train): (u64, Train),
        is_resent: bool,
        now: Instant,
    ) -> bool {
        let segment = Segment {
            start,
            len: train.len as u32,
            is_resent,
            packets: train.packets as u16,
            serial: self.serial + train.packets as u64,
            sent: now,
        };
        let Ok(index) = segments.insert(segment) else {
            return false;
        };
        if self.flight.is_empty() {
            self.ping_due = now + self.round_trip.timeout();
        }
        self.flight.push(segments, index);
        (self.serial, self.pause) = (segment.serial, None);
        self.load += segment.load();
        true
    }

    /// The carrier had no room.
    #[cold]
    pub fn pause(&mut self, now: Instant) {
        let count = self.pause.map_or(0, |(_, count)| 8.min(count + 1));
        self.pause = Some((now + FIRST_PAUSE * (1 << count), count));
    }

    /// When a pause that is still on ends.
    #[inline]
    pub fn pause_end(&self, now: Instant) -> Instant {
        let end = self.pause.map(|(end, _)| end);
        end.filter(|end| *end > now).unwrap_or(Instant::NEVER)
    }

    /// Forgets the packets that `have_arrived`. If they arrive `in_order`, it looks no further than
    /// the first that has not.
    #[inline]
    pub fn settle(
        &mut self,
        segments: &mut Slab<Segment>,
        have_arrived: impl Fn(Range<u64>) -> bool,
        in_order: bool,
        now: Instant,
    ) {
        let (load_before, mut newest) = (self.load, None);
        let mut cursor = self.flight.first();
        while let Some(index) = cursor {
            let segment = segments[index];
            cursor = segments.next(index);
            if have_arrived(segment.positions()) {
                self.flight.unlink(segments, index);
                segments.remove(index);
                self.load -= segment.load();
                self.mtu.arrived(segment.size());
                // So early an answer to a second copy was caused by the first.
                if !segment.is_resent || now - segment.sent >= self.round_trip.mean() / 2 {
                    newest = Some(segment);
                }
            } else if in_order {
                break;
            } else if HAS_ROOM_FOR_CODE && segment.tail().is_some_and(&have_arrived) {
                self.overtaken = self.overtaken.max(segment.serial + 1);
            }
        }
        if self.load == load_before {
            return;
        }
        if let Some(newest) = newest {
            let overtaken = (newest.serial + 1).saturating_sub(REORDERING);
            self.overtaken = self.overtaken.max(overtaken);
            // A train that was booked in this very poll left at some unknown time before.
            if !newest.is_resent && newest.sent < now {
                self.round_trip.sample(newest.sent, now);
            }
        }
        let packet = self.mtu.get() + OVERHEAD;
        self.congestion
            .grow(load_before - self.load, load_before, packet);
        self.answered(now);
    }

    /// Moves the packets that were overtaken to `lost`.
    #[inline]
    pub fn find_losses(&mut self, segments: &mut Slab<Segment>, lost: &mut List, now: Instant) {
        let mut longest = 0;
        while let Some(index) = self.flight.first()
            && segments[index].serial < self.overtaken
        {
            let segment = segments[index];
            self.flight.unlink(segments, index);
            lost.push(segments, index);
            self.load -= segment.load();
            self.congestion.shrink(segment.serial, self.serial);
            longest = longest.max(segment.size());
        }
        if longest > 0 {
            self.mtu.lost(longest, now);
            self.answered(now);
        }
    }

    /// Takes the path out of use, and moves what is in flight on it to `lost`.
    pub fn abandon(&mut self, segments: &mut Slab<Segment>, lost: &mut List, now: Instant) {
        while let Some(index) = self.flight.pop(segments) {
            lost.push(segments, index);
        }
        (self.health, self.load, self.congestion) = (Health::Down, 0, Congestion::new());
        self.ping_due = self.ping_due.min(now + self.round_trip.timeout());
    }

    #[inline]
    pub fn ping_due(&self) -> Instant {
        self.ping_due
    }

    pub fn seems_dead(&self) -> bool {
        self.unanswered >= UNANSWERED_PINGS
    }

    /// Notes a ping as sent, and returns its serial.
    pub fn ping(&mut self, now: Instant) -> u64 {
        self.serial += 1;
        self.last_ping = (self.serial, now);
        self.unanswered = 16.min(self.unanswered + 1);
        let wait = self.round_trip.timeout() * (1 << (self.unanswered - 1));
        self.ping_due = now + wait.min(LONGEST_WAIT);
        self.serial
    }

    /// The ping with this serial was answered, so the path works.
    pub fn echoed(&mut self, serial: u64, now: Instant) {
        if serial == self.last_ping.0 {
            self.round_trip.sample(self.last_ping.1, now);
        }
        self.overtaken = self.overtaken.max(serial.min(self.serial));
        self.health = Health::Up;
        self.answered(now);
    }

    #[inline]
    fn answered(&mut self, now: Instant) {
        (self.unanswered, self.pause) = (0, None);
        self.ping_due = match self.flight.is_empty() {
            true => Instant::NEVER,
            false => now + self.round_trip.timeout(),
        };
    }
}
