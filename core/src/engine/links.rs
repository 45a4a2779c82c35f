//! The life of a connection: finding a route, meeting a caller, and losing the peer.

use core::time::Duration;

use super::connection::{Path, Phase};
use super::op::Stage;
use super::{DeviceKind, Engine, Policy, State};
use crate::address::Secret;
use crate::device::{Device, DeviceList, Limits};
use crate::handshake::Refusal;
use crate::region::Exposed;
use crate::settings::SILENCE_TIMEOUT;
use crate::wire::Credit;
use crate::{Address, Error, ErrorKind, Instant, Peer, Result, error};

/// The device that serves our own address, and no other.
const SELF: &str = "self";
/// How long to leave the peer to make the link before we try again.
const REST: Duration = Duration::from_millis(100);
/// Timers are found by looking at every connection, so they run no more often than this.
const TIMER_GRAIN: Duration = Duration::from_millis(10);

impl<F: Device> Engine<F> {
    /// Starts to connect now, rather than on first use. A peer that was lost is tried afresh.
    pub fn connect(&mut self, peer: Peer) -> Result<()> {
        self.state.peers.address(peer)?;
        if self.state.peers.get(peer).is_none() {
            self.state.peers.set_failure(peer, None);
        }
        self.state.need_connection(peer)?;
        self.serve_fresh_work();
        Ok(())
    }

    /// Whether the link to a peer is open. If the peer was lost, the error says how.
    pub fn is_connected(&self, peer: Peer) -> Result<bool> {
        self.state.peers.address(peer)?;
        let open = self
            .state
            .peers
            .get(peer)
            .is_some_and(|connection| connection.phase == Phase::Open);
        self.state.peers.failure(peer).map_or(Ok(open), Err)
    }

    /// The name of the device that carries an open link.
    pub fn device_of(&self, peer: Peer) -> Option<&'static str> {
        let connection = self
            .state
            .peers
            .get(peer)
            .filter(|connection| connection.phase == Phase::Open)?;
        Some(self.state.kinds[usize::from(connection.path.device)].name)
    }

    /// Whether the link to a peer runs through shared memory or, before there is one, could.
    pub fn shares_memory(&self, peer: Peer) -> Result<bool> {
        let (ours, theirs) = (&self.state.address, self.state.peers.address(peer)?);
        Ok(match self.state.peers.get(peer) {
            Some(connection) if connection.phase == Phase::Open => connection.limits.shares_memory,
            _ if ours.id() == theirs.id() => true,
            _ if ours.host() == 0 || ours.host() != theirs.host() => false,
            _ => self
                .state
                .kinds
                .iter()
                .any(|kind| kind.name != SELF && kind.limits.shares_memory),
        })
    }

    /// The longest message that the first device of this name sends before its receive is known.
    pub fn eager_limit(&self, device: &str) -> Option<usize> {
        let kind = self.state.kinds.iter().find(|kind| kind.name == device)?;
        Some(self.state.limits_of(kind).eager)
    }

    /// Changes that limit, on open links too, until a restart. The setting, if chosen, wins.
    pub fn set_eager_limit(&mut self, device: &str, limit: usize) {
        let state = &mut self.state;
        for kind in state.kinds.iter_mut().filter(|kind| kind.name == device) {
            kind.limits.eager = limit;
        }
        for peer in state.all_peers() {
            if state
                .peers
                .get(peer)
                .is_some_and(|to| to.phase == Phase::Open)
            {
                state.apply_limits(peer);
            }
        }
    }

    /// Ends the connection to a peer once it has all that was reported complete.
    pub fn remove_peer(&mut self, peer: Peer) {
        if self.state.peers.get(peer).is_some() && self.has_delivered() {
            self.disconnect(peer);
        }
    }

    /// Ends the connection to a peer at once. Its operations fail, and their buffers are free.
    pub fn disconnect(&mut self, peer: Peer) {
        self.state.say_goodbye(peer, &mut self.devices);
        self.state.doom(
            peer,
            Error::new(ErrorKind::Closed, "the connection was closed on this side"),
        );
        self.state.reap(&mut self.devices);
    }
}

impl State {
    pub(super) fn check_open(&self) -> Result<()> {
        if self.closing {
            Err(ErrorKind::Closed.into())
        } else {
            Ok(())
        }
    }

    pub(super) fn is_quiet(&self, kind: ErrorKind) -> bool {
        self.policy.contains(Policy::QUIET_CLOSE)
            && matches!(kind, ErrorKind::Closed | ErrorKind::Unreachable)
    }

    /// Adds a peer, or takes the new routes of a known one.
    pub(super) fn learn(&mut self, address: &Address) -> Result<Peer> {
        if let Some(peer) = self.peers.find(address.id()) {
            match self.peers.get(peer).map(|connection| connection.phase) {
                Some(Phase::Dialing) => self.follow(peer, address),
                // Where the old routes still lead to it, our link may be a new one already.
                Some(Phase::Open) if !self.peers.address(peer)?.routes().meet(address.routes()) => {
                    self.make_way(peer, address);
                }
                _ => {}
            }
        }
        self.peers.add(address)
    }

    /// Makes sure that the peer has a connection, though perhaps no link yet.
    pub(super) fn need_connection(&mut self, peer: Peer) -> Result<()> {
        self.check_open()?;
        if self.peers.get(peer).is_some() {
            return Ok(());
        }
        self.peers.address(peer)?;
        if let Some(error) = self.peers.failure(peer) {
            if self.policy.contains(Policy::REDIAL) {
                self.peers.set_failure(peer, None);
            }
            return Err(error);
        }
        let deadline = self.platform.now() + self.tuning.silence_timeout;
        self.next_timer = self.next_timer.min(deadline);
        self.peers.begin(peer, deadline)
    }

    /// Tries the devices in order, from `first`, until one starts to connect.
    pub(super) fn dial(&mut self, peer: Peer, first: u8, devices: &mut dyn DeviceList) {
        let Ok(&(mut remote)) = self.peers.address(peer) else {
            return;
        };
        if self.pause.is_on() {
            self.peers[peer].phase = Phase::Resting(Instant::NEVER);
            return;
        }
        if *remote.secret() == Secret::NONE {
            remote = remote.with_secret(self.job_key.secret_of(remote.id()));
        }
        let is_us = remote.id() == self.address.id();
        for place in first..devices.count() {
            let device = devices.at(place);
            if (device.name() == SELF) != is_us {
                continue;
            }
            match device.connect(peer, &remote) {
                Ok(link) => {
                    let connection = &mut self.peers[peer];
                    (connection.phase, connection.has_link) = (Phase::Dialing, true);
                    connection.path = Path {
                        device: place,
                        link,
                    };
                    return self.set_polled(place, true);
                }
                Err(error) => self.note_dead_end(peer, place, &error),
            }
        }
        let tried = self.peers[peer].tried.take();
        if self.peers[peer].links > 0 {
            // It is restarting from a checkpoint, and will be back.
            return self.rest(peer);
        }
        let error = match tried {
            Some(tried) => Error::format(
                tried.kind(),
                format_args!("no route to {remote:?}: {tried}"),
            ),
            None => error!(
                Unreachable,
                "no route to {remote:?}: none of our devices leads there"
            ),
        };
        self.doom(peer, error);
    }

    /// The kind that tells most wins: that the peer said no, over that there was no way.
    fn note_dead_end(&mut self, peer: Peer, place: u8, error: &Error) {
        use ErrorKind::{Closed, Exhausted, OutOfMemory, Refused, Unreachable};
        let name = self.kinds[usize::from(place)].name;
        let tried = &mut self.peers[peer].tried;
        let kind = match error.kind() {
            telling @ (Refused | Closed | Exhausted | OutOfMemory) => telling,
            _ => tried.as_ref().map_or(Unreachable, Error::kind),
        };
        *tried = Some(match tried {
            Some(before) => Error::format(kind, format_args!("{before}; {name}: {error}")),
            None => Error::format(kind, format_args!("{name}: {error}")),
        });
    }

    /// The higher id rests longer, so that two sides which refused each other do not cross again.
    pub(super) fn rest(&mut self, peer: Peer) {
        let ours = self.address.id();
        let goes_first = (self.peers.address(peer)).is_ok_and(|theirs| ours < theirs.id());
        let until = self.platform.now() + if goes_first { REST } else { REST * 3 / 2 };
        self.next_timer = self.next_timer.min(until);
        self.peers[peer].phase = Phase::Resting(until);
    }

    /// When both sides call at once, the link from the lower id is kept.
    pub(super) fn on_call(&mut self, path: Path, remote: &Address) -> Result<Peer, Refusal> {
        let known = self.peers.find(remote.id());
        // Our last sends may need this link, since our own call can lose against it.
        if self.closing && known.is_none_or(|peer| self.peers.get(peer).is_none()) {
            return Err(Refusal::Closing);
        }
        if remote.id() == self.address.id() {
            return Err(Refusal::WrongEndpoint);
        }
        let peer = known.map_or_else(|| self.peers.add(remote), Ok)?;
        match self.peers.get(peer).map(|connection| connection.phase) {
            None => self.peers.begin(peer, Instant::NEVER)?,
            Some(_) if !self.peers[peer].has_room_for_link() => return Err(Refusal::Crossed),
            Some(Phase::ToDial(_) | Phase::Resting(_)) => {}
            Some(Phase::Dialing) if remote.id() < self.address.id() => {
                self.peers[peer].abandon_link()
            }
            Some(Phase::Open) if self.make_way(peer, remote) => {}
            Some(Phase::Dialing) => {
                self.follow(peer, remote);
                return Err(Refusal::Crossed);
            }
            Some(_) => return Err(Refusal::Crossed),
        }
        // Its own word on its routes is the latest. Updating a known peer cannot fail.
        let _ = self.peers.add(remote);
        self.open(peer, path);
        Ok(peer)
    }

    /// Calls again if the peer has restarted elsewhere. Its old address may never answer, and
    /// until then our call would keep its own out.
    fn follow(&mut self, peer: Peer, remote: &Address) {
        if self.peers[peer].links > 0 && self.has_moved(peer, remote) {
            self.peers[peer].abandon_link();
            let _ = self.peers.add(remote);
            self.peers[peer].phase = Phase::ToDial(0);
            self.peers.schedule(peer);
        }
    }

    pub(super) fn on_connected(&mut self, peer: Peer, path: Path) {
        if self
            .peers
            .get(peer)
            .is_some_and(|connection| connection.phase == Phase::Dialing && connection.uses(path))
        {
            self.open(peer, path);
        }
    }

    /// A device's own limits, unless the settings choose others.
    fn limits_of(&self, kind: &DeviceKind) -> Limits {
        let mut limits = kind.limits;
        limits.eager = self.tuning.eager_limit.unwrap_or(limits.eager).min(1 << 30);
        limits.direct = self.tuning.direct_threshold.unwrap_or(limits.direct);
        limits
    }

    fn apply_limits(&mut self, peer: Peer) {
        let limits = self.limits_of(&self.kinds[usize::from(self.peers[peer].path.device)]);
        let connection = &mut self.peers[peer];
        connection.limits = limits;
        connection.inline_limit = self.tuning.inline_limit.min(limits.eager);
    }

    fn open(&mut self, peer: Peer, path: Path) {
        let peers = self.peers.connected();
        let connection = &mut self.peers[peer];
        (connection.phase, connection.path, connection.has_link) = (Phase::Open, path, true);
        (connection.tried, connection.deadline) = (None, Instant::NEVER);
        connection.on_primary = path.device == self.primary;
        connection.links += 1;
        if connection.links == 1 {
            let amount = self.budget.lend(&mut connection.loan, peers).into();
            connection.outbox.frame(Credit {
                amount,
                answer: Credit::ENOUGH,
            });
        }
        self.apply_limits(peer);
        self.set_polled(path.device, true);
        self.peers.schedule(peer);
    }

    pub(super) fn on_lost(&mut self, peer: Peer, path: Path, error: Error) {
        let Some(connection) = self
            .peers
            .get_mut(peer)
            .filter(|connection| connection.uses(path))
        else {
            return;
        };
        let phase = connection.phase;
        if phase == Phase::Dialing {
            connection.abandon_link();
            if error.kind() == ErrorKind::Crossed {
                connection.tried = None;
                self.rest(peer);
            } else {
                connection.phase = Phase::ToDial(path.device + 1);
                self.note_dead_end(peer, path.device, &error);
            }
            self.peers.schedule(peer);
        } else if phase != Phase::Open || !self.suspend(peer) {
            self.doom(peer, error);
        }
    }

    pub(super) fn run_timers(&mut self, now: Instant) {
        let mut next = Instant::NEVER;
        for peer in self.all_peers() {
            let Some(connection) = self.peers.get_mut(peer) else {
                continue;
            };
            match connection.phase {
                Phase::Open => {
                    next = next.min(connection.sweep_windows(now));
                    continue;
                }
                Phase::Doomed(_) => continue,
                Phase::Resting(_) if self.pause.is_on() => continue,
                _ if now >= connection.deadline => {
                    let (limit, setting) = (self.tuning.silence_timeout, SILENCE_TIMEOUT.name);
                    self.doom(
                        peer,
                        error!(
                            TimedOut,
                            "the peer did not answer within {limit:?} ({setting})"
                        ),
                    );
                    continue;
                }
                Phase::Resting(until) if now < until => next = next.min(until),
                Phase::Resting(_) => {
                    connection.phase = Phase::ToDial(0);
                    self.peers.schedule(peer);
                }
                Phase::ToDial(_) | Phase::Dialing => {}
            }
            next = next.min(self.peers[peer].deadline);
        }
        self.next_timer = next.max(now + TIMER_GRAIN);
    }

    /// Stops using a connection. Its operations fail in `reap`, when the device has let go of them.
    #[cold]
    pub(super) fn doom(&mut self, peer: Peer, error: Error) {
        let Some(connection) = self.peers.get_mut(peer) else {
            return;
        };
        if !matches!(connection.phase, Phase::Doomed(_)) {
            log::debug!("the connection to peer {} ends: {error}", peer.0);
            (connection.phase, connection.flowing) = (Phase::Doomed(error.kind()), false);
            self.peers.set_failure(peer, Some(error));
            self.peers.schedule(peer);
        }
    }

    /// Ends all doomed connections, in one pass over the operations.
    pub(super) fn reap(&mut self, devices: &mut dyn DeviceList) {
        self.peers.each_doomed(|connection| {
            self.budget.close(&connection.loan);
            if let Phase::Doomed(why @ (ErrorKind::Exhausted | ErrorKind::OutOfMemory)) =
                connection.phase
            {
                connection.say_goodbye(why, devices);
            }
            connection.abandon_link();
            for path in core::mem::take(&mut connection.abandoned) {
                devices.at(path.device).disconnect(path.link);
            }
        });
        for index in 0..self.ops.slab.bound() {
            let Some(op) = self.ops.slab.get(index) else {
                continue;
            };
            let Some(Phase::Doomed(kind)) =
                self.peers.get(op.peer).map(|connection| connection.phase)
            else {
                continue;
            };
            match op.stage {
                Stage::Held | Stage::Retired | Stage::Done => continue,
                // The peer had its last word before it went.
                Stage::ToConceal => {
                    self.end_in_flight(index, op.error);
                    continue;
                }
                Stage::Posted if self.is_quiet(kind) => continue,
                Stage::Posted => self.unlist_receive(index),
                Stage::Transferring => op.region().map_or((), Exposed::leave),
                _ => {}
            }
            self.drop_copy(index);
            self.ops.fail(index, kind);
        }
        self.peers.end_doomed();
    }
}
