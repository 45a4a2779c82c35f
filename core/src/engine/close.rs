//! Closing an endpoint.

use core::time::Duration;

use zerocopy::IntoBytes;

use super::connection::{Connection, Phase};
use super::op::Stage;
use super::{Engine, Idle, State};
use crate::config::{CLOSE_TIMEOUT, LONGEST_CLOSE};
use crate::device::{Device, DeviceList};
use crate::wire::{Body, Goodbye};
use crate::{ErrorKind, Peer, Result, error};

/// Devices do not wake us when a link has drained, so a close looks this often.
const DRAIN_CHECK: Duration = Duration::from_millis(1);

impl<F: Device> Engine<F> {
    /// Closes gracefully: [`begin_close`](Self::begin_close), a wait until all is settled, then
    /// [`abort`](Self::abort). The wait is [`close_timeout`](Self::close_timeout) long, and it is
    /// an error if that cut anything short.
    pub fn close(&mut self, timeout: Option<Duration>) -> Result<()> {
        if self.state.platform.is_inherited() {
            return Ok(());
        }
        let timeout = self.close_timeout(timeout);
        let deadline = self.deadline(timeout);
        self.begin_close();
        let (mut settled, mut idle, mut worked) = (self.is_settled(), Idle::default(), true);
        while !settled && self.state.platform.now() < deadline {
            self.rest(&mut idle, worked, self.deadline(DRAIN_CHECK));
            worked = self.progress();
            settled = self.is_settled();
        }
        self.abort();
        let late = || {
            error!(
                TimedOut,
                "peers had not taken all that was sent after {timeout:?} ({})", CLOSE_TIMEOUT.name
            )
        };
        if settled { Ok(()) } else { Err(late()) }
    }

    /// The time that a close allows: `asked` or the setting, raised to 1 s per 100 connected
    /// peers, and at most 10 minutes.
    pub fn close_timeout(&self, asked: Option<Duration>) -> Duration {
        let for_peers = Duration::from_millis(10 * self.state.peers.connected() as u64);
        asked
            .unwrap_or(self.state.tuning.close_timeout)
            .max(for_peers)
            .min(LONGEST_CLOSE)
    }

    /// Refuses new operations and peers. Receives that have not matched and operations that wait
    /// for a trigger are cancelled; sends to us that no receive has matched fail.
    pub fn begin_close(&mut self) {
        self.resume();
        self.state.stop_receiving();
        self.state.serve(&mut self.devices);
    }

    /// Whether no operation is pending, and every link could end without losing a byte.
    pub fn is_settled(&mut self) -> bool {
        let drained = |connection: &Connection| {
            let path = connection.path;
            connection.phase != Phase::Open
                || (connection.outbox.is_empty() && self.devices.at(path.device).drained(path.link))
        };
        !self.state.has_pending() && self.state.peers.iter().all(drained)
    }

    /// Whether all that was reported complete is safe with its peer, or that peer is gone.
    pub fn has_delivered(&mut self) -> bool {
        let drained = |connection: &Connection| {
            let path = connection.path;
            connection.phase != Phase::Open || self.devices.at(path.device).drained(path.link)
        };
        self.state.copied == 0 && self.state.peers.iter().all(drained)
    }

    /// How long a close waits for that, if the user has set a limit.
    pub fn delivery_timeout(&self) -> Option<Duration> {
        let tuning = &self.state.tuning;
        tuning.close_has_deadline.then(|| self.close_timeout(None))
    }

    /// Closes at once. Every pending operation fails, and can still be read from its queue.
    pub fn abort(&mut self) {
        let Self { state, devices } = self;
        if state.platform.is_inherited() {
            return;
        }
        state.stop_receiving();
        for peer in state.all_peers() {
            state.say_goodbye(peer, devices);
            state.doom(peer, ErrorKind::Closed.into());
        }
        state.reap(devices);
    }
}

impl State {
    fn stop_receiving(&mut self) {
        self.closing = true;
        self.triggers = Default::default();
        for index in 0..self.ops.slab.bound() {
            if self
                .ops
                .slab
                .get(index)
                .is_some_and(|op| matches!(op.stage, Stage::Held | Stage::Posted))
            {
                self.cancel(index, ErrorKind::Cancelled);
            }
        }
        self.reject_unmatched();
    }

    /// Whether any operation has yet to end. The search goes on from where it last found one, as a
    /// close asks after every poll.
    fn has_pending(&mut self) -> bool {
        let (slab, start) = (&self.ops.slab, self.last_pending);
        let is_pending = |index: &u32| slab.get(*index).is_some_and(|op| op.stage != Stage::Done);
        let found = (start..slab.bound()).chain(0..start).find(is_pending);
        self.last_pending = found.unwrap_or(0);
        found.is_some()
    }

    pub(super) fn say_goodbye(&mut self, peer: Peer, devices: &mut dyn DeviceList) {
        if let Some(connection) = self.peers.get(peer).filter(|to| to.phase == Phase::Open) {
            connection.say_goodbye(ErrorKind::Closed, devices);
        }
    }
}

impl Connection {
    /// Lets the peer tell why the link ends, if that has room between two frames.
    pub(super) fn say_goodbye(&self, why: ErrorKind, devices: &mut dyn DeviceList) {
        if self.has_link && self.outbox.is_empty() {
            let goodbye = Goodbye::new(why).header();
            (devices.at(self.path.device)).send(self.path.link, goodbye.as_bytes(), &[]);
        }
    }
}
