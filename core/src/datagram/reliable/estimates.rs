//! What a sender learns about one path: its round trip, the load it bears and its longest packet.

use core::time::Duration;

use super::wire::MAX_WINDOW;
use crate::Instant;
use crate::datagram::MIN_MTU;

/// How long a receiver holds an acknowledgement back, in the hope that data will carry it.
pub const ACK_DELAY: Duration = Duration::from_micros(100);
const SHORTEST_TIMEOUT: u32 = 500_000;
const LONGEST_SAMPLE: u32 = 400_000_000;

/// The smoothed round-trip time and its mean deviation, in nanoseconds.
pub struct RoundTrip {
    mean: u32,
    deviation: u32,
    sampled: Instant,
}

impl RoundTrip {
    pub fn new() -> Self {
        Self {
            mean: 200_000,
            deviation: 100_000,
            sampled: Instant(0),
        }
    }

    /// Takes one sample in each round trip, of at most twice the timeout. Then either side can
    /// compute for minutes with little effect, while a path that is really slow is soon learnt.
    #[inline]
    pub fn sample(&mut self, sent: Instant, now: Instant) {
        if sent < self.sampled {
            return;
        }
        let most = LONGEST_SAMPLE.min(2 * self.timeout_nanos());
        let sample = now.0.saturating_sub(sent.0).min(most.into()) as u32;
        self.deviation = self.deviation - self.deviation / 4 + sample.abs_diff(self.mean) / 4;
        self.mean = self.mean - self.mean / 8 + sample / 8;
        self.sampled = now;
    }

    #[inline]
    pub fn mean(&self) -> Duration {
        Duration::from_nanos(self.mean.into())
    }

    #[inline]
    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_nanos().into())
    }

    #[inline]
    fn timeout_nanos(&self) -> u32 {
        let expected = self.mean + 4 * self.deviation + ACK_DELAY.subsec_nanos();
        expected.max(SHORTEST_TIMEOUT)
    }
}

/// The load that may be in flight: it doubles each round trip until the first loss, then grows by
/// a packet each round trip and shrinks by 30% in each that has a loss.
pub struct Congestion {
    limit: usize,
    threshold: usize,
    /// What was acknowledged since the limit last grew by a packet.
    credit: usize,
    /// The loss of a packet up to this serial belongs to the last reduction.
    reduced_at: u64,
}

impl Congestion {
    pub fn new() -> Self {
        Self {
            limit: 64 << 10,
            threshold: MAX_WINDOW,
            credit: 0,
            reduced_at: 0,
        }
    }

    /// Never fewer than four packets, so that later ones can show a loss up.
    #[inline]
    pub fn limit(&self, packet: usize) -> usize {
        self.limit.max(4 * packet)
    }

    /// `load` was acknowledged, of `in_flight`. A limit that is not being used does not grow.
    #[inline]
    pub fn grow(&mut self, load: usize, in_flight: usize, packet: usize) {
        let limit = self.limit(packet);
        if in_flight < limit / 2 {
            return;
        }
        self.credit += load;
        if limit < self.threshold {
            self.limit = MAX_WINDOW.min(limit + core::mem::take(&mut self.credit));
        } else if self.credit >= limit {
            self.credit -= limit;
            self.limit = MAX_WINDOW.min(limit + packet);
        }
    }

    /// The packet with serial `lost` was lost, and `latest` is the last one sent.
    pub fn shrink(&mut self, lost: u64, latest: u64) {
        if lost > self.reduced_at {
            self.limit = self.limit / 10 * 7;
            (self.threshold, self.credit, self.reduced_at) = (self.limit, 0, latest);
        }
    }
}

/// What UDP over IPv6 leaves of a jumbo frame, an Ethernet frame and the least IPv6 link; then two
/// sizes for tunnels that take even less.
const PLATEAUS: [usize; 5] = [8952, 1452, 1232, 1024, MIN_MTU];
const LOSSES_IN_A_ROW: u8 = 5;
const LOWERED_FOR: Duration = Duration::from_secs(30);

/// The longest packet to send. Some paths drop long packets without a word, so it is lowered for a
/// while when they are lost again and again and shorter ones are not.
pub struct Mtu {
    size: usize,
    /// Packets longer than this are under suspicion.
    fallback: usize,
    losses: u8,
    /// When to ask the carrier again.
    expires: Instant,
}

impl Mtu {
    pub fn unknown() -> Self {
        Self {
            expires: Instant(0),
            ..Self::new(MIN_MTU)
        }
    }

    pub fn new(size: usize) -> Self {
        Self {
            size: size.max(MIN_MTU),
            fallback: 0,
            losses: 0,
            expires: Instant::NEVER,
        }
    }

    #[inline]
    pub fn get(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn has_expired(&self, now: Instant) -> bool {
        self.expires <= now
    }

    #[inline]
    pub fn arrived(&mut self, size: usize) {
        if size > self.fallback {
            self.losses = 0;
        }
    }

    /// A packet of `size` was lost, and a later one was not.
    pub fn lost(&mut self, size: usize, now: Instant) {
        let Some(&fallback) = PLATEAUS.iter().find(|plateau| **plateau < size) else {
            return;
        };
        (self.fallback, self.losses) = (fallback, self.losses + 1);
        if self.losses == LOSSES_IN_A_ROW {
            (self.size, self.losses) = (self.size.min(fallback), 0);
            self.expires = now + LOWERED_FOR;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn minutes_of_computing_barely_move_the_timeout() {
        let (mut trip, late) = (RoundTrip::new(), Instant(0) + Duration::from_secs(300));
        (0..1000).for_each(|sent| trip.sample(Instant(sent), late));
        assert!(trip.timeout() < Duration::from_millis(3));
    }

    #[test]
    fn a_slow_path_is_learnt() {
        let (mut trip, slow) = (RoundTrip::new(), Duration::from_millis(80));
        (0..12).for_each(|round| {
            trip.sample(Instant(0) + slow * round, Instant(0) + slow * (round + 1))
        });
        assert!((slow..slow * 4).contains(&trip.timeout()));
    }
}
