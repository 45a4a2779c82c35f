//! Notices that a peer's host has vanished, where keep-alive does not.
//!
//! Keep-alive covers only a connection with nothing to send. With bytes in flight or behind a shut
//! window the kernel takes many minutes, so we look at its counters instead. They go on while we
//! are outside the library, and so need no allowance for that.

use core::time::Duration;

use tagwire_core::{Instant, Result, error};

use super::{HOST_TIMEOUT, Socket};

/// Watches the host at the other end of one connection.
pub struct HostWatch {
    /// How many packets had arrived at the last check, and when that number was first seen.
    packets: (u32, Instant),
    was_probing: bool,
}

impl HostWatch {
    /// A watch for a connection between two hosts. The kernel of our own host is surely alive.
    pub fn new(within_host: bool, now: Instant) -> Option<Self> {
        (!within_host).then_some(Self {
            packets: (0, now),
            was_probing: false,
        })
    }

    /// How often to [`check`](Self::check).
    pub fn interval(limit: Duration) -> Duration {
        limit / 4
    }

    /// Fails if the host has left us unanswered for `limit`.
    pub fn check(&mut self, socket: &impl Socket, limit: Duration, now: Instant) -> Result<()> {
        let activity = socket.activity();
        if activity.packets_in != self.packets.0 {
            self.packets = (activity.packets_in, now);
        }
        // A shut window is probed minutes apart, but a living host sends keep-alives in between.
        let is_quiet = now - self.packets.1 >= limit;
        let probe_failed = self.was_probing && activity.is_probing;
        self.was_probing = activity.is_probing;
        let name = HOST_TIMEOUT.name;
        if is_quiet && probe_failed {
            return Err(error!(
                TimedOut,
                "its host was silent for {limit:?} ({name})"
            ));
        }
        if socket.unanswered_for() >= Some(limit) {
            return Err(error!(
                TimedOut,
                "its host was silent for {limit:?} ({name}), or a wrong MTU drops long packets"
            ));
        }
        Ok(())
    }
}
