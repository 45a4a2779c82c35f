//! Closing an endpoint.

use core::time::Duration;

use super::engine::Engine;
use crate::config::{CLOSE_TIMEOUT, LONGEST_CLOSE};
use crate::device::Device;
use crate::engine::connection::Connection;
use crate::engine::outgoing::Stage;
use crate::engine::poller::Idle;
use crate::engine::post::OpId;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{ErrorKind, Instant, Result, error};

/// Devices do not wake us when a link has drained, so a close looks at this share of the time that
/// it has waited, within these bounds.
const DRAIN_CHECK: (u32, Duration, Duration) =
    (16, Duration::from_millis(1), Duration::from_millis(100));

impl<F: Device> Engine<F> {
    /// Closes gracefully: [`begin_close`](Self::begin_close), a wait of
    /// [`close_timeout`](Self::close_timeout) for all to settle, then [`abort`](Self::abort).
    ///
    /// Unless `timeout` or the setting is given, it then goes on waiting for living peers to take
    /// what was reported complete, however long that takes. It is an error if anything is cut short.
    pub fn close(&mut self, timeout: Option<Duration>) -> Result<()> {
        if self.is_inherited() {
            return Ok(());
        }
        let may_give_up = timeout.or(self.delivery_timeout()).is_some();
        let (timeout, setting) = (self.close_timeout(timeout), CLOSE_TIMEOUT.name);
        self.begin_close();
        if !self.wait_closing(self.deadline(timeout), Self::is_settled) && !may_give_up {
            self.wait_closing(Instant::NEVER, Self::has_delivered);
        }
        let (has_delivered, has_pending) = (self.has_delivered(), self.state.tables.has_pending());
        self.end_connections();
        if !has_delivered {
            Err(error!(
                TimedOut,
                "peers had not taken all that was reported complete after {timeout:?} ({setting})"
            ))
        } else if has_pending {
            Err(error!(
                TimedOut,
                "peers had not taken all that was sent after {timeout:?} ({setting})"
            ))
        } else {
            Ok(())
        }
    }

    /// Whether this is a forked child's copy, whose links are its parent's.
    fn is_inherited(&self) -> bool {
        self.devices.are_inherited(&**self.platform())
    }

    fn wait_closing(&mut self, deadline: Instant, is_done: fn(&mut Self) -> bool) -> bool {
        let (start, mut idle, mut worked) = (self.platform().now(), Idle::default(), true);
        while !is_done(self) {
            let (now, (share, least, most)) = (self.platform().now(), DRAIN_CHECK);
            if now >= deadline {
                return false;
            }
            let next_check = now + ((now - start) / share).clamp(least, most);
            self.rest(&mut idle, worked, next_check.min(deadline));
            worked = self.progress_apart();
        }
        true
    }

    /// The time that a close allows: `asked` or the setting, raised to 1 s per 100 connected
    /// peers, and at most 10 minutes.
    pub fn close_timeout(&self, asked: Option<Duration>) -> Duration {
        let for_peers = Duration::from_millis(10 * self.state.peers.connected() as u64);
        let chosen = asked.unwrap_or(self.state.local.tuning.close_timeout);
        chosen.max(for_peers).min(LONGEST_CLOSE)
    }

    /// How long a close waits for [`has_delivered`](Self::has_delivered), if the user has set a limit.
    pub fn delivery_timeout(&self) -> Option<Duration> {
        let is_set = self.state.local.tuning.close_has_deadline;
        is_set.then(|| self.close_timeout(None))
    }

    /// Refuses new operations and peers. Receives that have not matched and operations that wait
    /// for a trigger are cancelled; sends to us that no receive has matched fail.
    pub fn begin_close(&mut self) {
        if !self.is_inherited() {
            self.resume();
            self.stop_receiving();
            self.state.serve(&mut self.devices);
        }
    }

    /// Whether a close has begun.
    #[doc(hidden)]
    pub fn is_closing(&self) -> bool {
        self.state.local.is_closing()
    }

    /// Whether no operation is pending, and every link could end without losing a byte that matters.
    pub fn is_settled(&mut self) -> bool {
        let is_serving = |connection: &Connection| connection.rx.has_transfers();
        !self.state.tables.has_pending()
            && !self.state.peers.iter().any(is_serving)
            && self.has_delivered()
    }

    /// Whether all that was reported complete is safe with its peer, or that peer is gone.
    pub fn has_delivered(&mut self) -> bool {
        let is_inherited = self.is_inherited();
        let (state, devices) = (&mut self.state, &mut self.devices);
        is_inherited || (state.peers.all()).all(|peer| state.has_delivered_to(peer, devices))
    }

    /// Closes at once. Every pending operation fails, and can still be read from its queue. If that
    /// gives up what was reported complete, the platform [reports](crate::Platform::report) it.
    pub fn abort(&mut self) {
        if self.is_inherited() {
            return;
        }
        let (state, devices) = (&mut self.state, &mut self.devices);
        let peers = state.peers.all();
        let count = peers
            .filter(|peer| state.could_lose_sends_to(*peer, devices))
            .count();
        if count > 0 {
            let (peers, setting) = (
                if count == 1 { "peer" } else { "peers" },
                CLOSE_TIMEOUT.name,
            );
            self.platform().report(format_args!(
                "sends to {count} {peers} that were reported complete may not have arrived: the \
                 endpoint was aborted, or its close ran out of time ({setting})"
            ));
        }
        self.end_connections();
    }

    fn end_connections(&mut self) {
        self.stop_receiving();
        for peer in self.state.peers.all() {
            self.state
                .disconnect(peer, ErrorKind::Closed.into(), false, &mut self.devices);
        }
        if HAS_ROOM_FOR_CODE {
            self.state.dismiss_observer(&mut self.devices);
        }
    }

    fn stop_receiving(&mut self) {
        let state = &mut self.state;
        state.local.begin_close();
        state.triggers = Default::default();
        state.cancel_receives(|_| true);
        for index in 0..state.tables.backlog.records().slab().bound() {
            let records = state.tables.backlog.records();
            if records.get(index).is_some_and(|op| op.stage == Stage::Held) {
                state.cancel(records.id(index), ErrorKind::Cancelled);
            }
        }
        let mut next_claim = 0;
        while let Some(arrival) = state.tables.arrivals.take_any(&mut next_claim) {
            state.discard(arrival);
        }
        state.wake_all();
    }

    /// Ends these operations by any means, and drops their completions. Those that cannot be
    /// cancelled get the time of a close; after that, their peers are disconnected.
    #[cold]
    pub(crate) fn give_up<I: IntoIterator<Item = OpId>>(&mut self, ops: impl Fn() -> I) {
        for op in ops() {
            self.cancel(op);
        }
        let deadline = self.deadline(self.close_timeout(None));
        for op in ops() {
            if !self.wait_until(deadline, |engine| !engine.is_pending(op))
                && let Some(peer) = self.state.tables.peer_of(op)
            {
                self.disconnect(peer);
            }
            self.take(op);
        }
    }
}

impl<F: Device> Drop for Engine<F> {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Dropping a device would touch the parent's sockets.
            return core::mem::forget(core::mem::take(&mut self.devices));
        }
        self.abort();
        // Naming no descriptors cannot fail, and these are about to be closed.
        let _ = self.platform().watch(&[]);
    }
}
