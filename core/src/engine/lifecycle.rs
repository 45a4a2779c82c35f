//! The life of a connection: dialling, meeting a caller, and losing the peer. Nothing here calls a
//! device, so a sink may use all of it. `link` has the table of states.

use core::time::Duration;

use super::checkpoint::Checkpoint;
use super::credit::SHORT_PAYLOAD;
use super::events::PeerEvent;
use super::link::{Path, Purpose};
use super::poller::DeviceKind;
use super::post::Policy;
use super::state::State;
use super::transmit::Route;
use crate::address::Routes;
use crate::device::{Limits, MAX_INJECT};
use crate::diagnosis::Event;
use crate::handshake::Refusal;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::wire::Credit;
use crate::{Address, Error, ErrorKind, Instant, Peer, Result};

/// How long to leave the peer to make the link before we try again.
const REST: Duration = Duration::from_millis(100);

impl State {
    /// The number of the peer with this address, which gets one if it is new.
    pub fn peer_for(&mut self, address: &Address) -> Result<Peer> {
        if let Some(peer) = self.peers.find(address.id()) {
            return Ok(peer);
        }
        if self.peers.is_time_to_forget(|| self.tables.size()) {
            self.peers
                .forget_retired(|visit| self.tables.each_named_peer(visit));
        }
        let peer = self.peers.insert(address)?;
        (self.tables.completions).trace(|| Event::Met(peer, address.id()));
        Ok(peer)
    }

    /// Adds a peer, or takes the new routes of a known one.
    pub fn add_peer(&mut self, address: &Address) -> Result<Peer> {
        let peer = self.peer_for(address)?;
        self.peers.keep(peer);
        self.follow(peer, address);
        // Where the old routes still lead to it, our link may be a new one already.
        if !self.peers.address(peer)?.routes().meet(address.routes()) {
            self.make_way(peer, address);
        }
        self.peers.update(peer, address);
        Ok(peer)
    }

    /// Whether the peer has a link, or is getting or losing one.
    #[inline(always)]
    pub fn is_active(&self, peer: Peer) -> bool {
        self.peers.get(peer).is_some_and(|it| !it.link.is_idle())
    }

    /// Makes sure that the peer has a connection that is not idle, though perhaps no link yet.
    pub fn need_link(&mut self, peer: Peer) -> Result<()> {
        self.local.check_open()?;
        if let Some(connection) = self.peers.get_mut(peer).filter(|it| !it.link.is_idle()) {
            if connection.tx.withdraw_release() {
                self.peers.schedule(peer);
            }
            return Ok(());
        }
        self.peers.address(peer)?;
        if !self.local.policy.contains(Policy::REDIAL) {
            self.error_of(peer).map_or(Ok(()), Err)?;
        }
        let was_fault = self.peers.failure(peer).is_some_and(|it| !it.is_quiet);
        self.start_dialing(
            peer,
            if was_fault {
                Purpose::Retry
            } else {
                Purpose::Use
            },
            None,
        )
    }

    /// Gets ready to hear from a peer. Dialling is what brings news of its death, even before first
    /// contact; one that has gone quietly is left to dial us.
    pub fn listen_to(&mut self, peer: Peer) -> Result<()> {
        match self.peers.failure(peer) {
            Some(failure) if failure.is_quiet => self.local.check_open(),
            _ => self.need_link(peer),
        }
    }

    /// Drops any link, and dials at `start` or at once.
    pub fn start_dialing(
        &mut self,
        peer: Peer,
        purpose: Purpose,
        start: Option<Instant>,
    ) -> Result<()> {
        let deadline = self.timer_time() + self.local.tuning.silence_timeout;
        self.peers
            .connection(peer)?
            .link
            .start_dialing(purpose, start, deadline);
        self.peers.clear_failure(peer);
        self.peers.schedule(peer);
        self.watch(peer);
        Ok(())
    }

    pub fn watch(&mut self, peer: Peer) {
        if self.peers.watch(peer) {
            self.poller.hasten_timers();
        }
    }

    fn is_lower(&self, peer: Peer) -> bool {
        let ours = self.local.address.id();
        self.peers
            .address(peer)
            .is_ok_and(|theirs| theirs.id() < ours)
    }

    /// The higher id rests longer, so that two sides which refused each other do not cross again.
    fn end_of_rest(&mut self, peer: Peer) -> Instant {
        self.timer_time()
            + if self.is_lower(peer) {
                REST * 3 / 2
            } else {
                REST
            }
    }

    pub fn rest(&mut self, peer: Peer) {
        let until = self.end_of_rest(peer);
        if let Some(connection) = self.peers.get_mut(peer) {
            connection.link.rest(until);
            self.poller.hasten_timers();
        }
    }

    pub fn on_incoming(&mut self, path: Path, remote: &Address) -> Result<Peer, Refusal> {
        // Our last sends may need this link, since our own attempt can lose against it.
        let known = self.peers.find(remote.id());
        if self.local.is_closing() && !known.is_some_and(|peer| self.is_active(peer)) {
            return Err(Refusal::Closing);
        }
        if remote.id() == self.local.address.id() {
            return Err(Refusal::WrongEndpoint);
        }
        if HAS_ROOM_FOR_CODE && self.awaits_card(path, remote) {
            return Err(Refusal::Crossed);
        }
        let peer = self.peer_for(remote)?;
        self.make_way(peer, remote);
        let is_lower = self.is_lower(peer);
        let connection = self.peers.connection(peer)?;
        if !connection.link.accepts(path, is_lower) {
            if connection.tx.is_flowing() {
                // The peer may have given our link up. If so, writing to it is how we find out.
                let (amount, answer) = (0.into(), Credit::UNASKED);
                connection.tx.frame(Credit { amount, answer });
                self.peers.schedule(peer);
            }
            self.follow(peer, remote);
            return Err(Refusal::Crossed);
        }
        // Its own word on its routes is the latest.
        self.peers.update(peer, remote);
        self.peers.clear_failure(peer);
        self.open(peer, path);
        Ok(peer)
    }

    /// Whether a caller should try again, since its call on a card may be about to succeed.
    fn awaits_card(&mut self, path: Path, caller: &Address) -> bool {
        let (now, back) = (self.timer_time(), self.poller.returned_at());
        !self.poller.kind(path.device).limits.shares_memory
            && self.local.cards.holds_off(path.device, caller, back, now)
    }

    /// Dials again if the peer has restarted elsewhere. Its old address may never answer, and until
    /// then our attempt would keep its own out.
    fn follow(&mut self, peer: Peer, remote: &Address) {
        // At first contact we may know only some of its routes, or none.
        let is_elsewhere = self.peers.address(peer).is_ok_and(|known| {
            *known.routes() != Routes::default() && !known.routes().meet(remote.routes())
        });
        if self.has_moved(peer, remote)
            && let Some(connection) = self.peers.get_mut(peer)
            && (is_elsewhere || connection.link.opened() > 0)
            && !connection.link.attempts().is_empty()
            && !connection.link.has_sent_early()
        {
            connection.link.start_over();
            self.peers.update(peer, remote);
            self.peers.schedule(peer);
        }
    }

    fn has_moved(&self, peer: Peer, to: &Address) -> bool {
        self.peers
            .address(peer)
            .is_ok_and(|known| known.routes() != to.routes())
    }

    /// Lets an open link go if its peer has restarted elsewhere, since a network can lose the
    /// hang-up. A caller from the same place may be a stale one, which lost the race against this
    /// link. If it is not, the device soon hears from there that the link is gone.
    fn make_way(&mut self, peer: Peer, remote: &Address) {
        let is_remote = self
            .peers
            .get(peer)
            .is_some_and(|it| !it.tx.route().limits.shares_memory);
        if is_remote && self.has_moved(peer, remote) && self.expects_restart(peer) {
            self.detach(peer);
        }
    }

    fn expects_restart(&self, peer: Peer) -> bool {
        self.peers.get(peer).is_some_and(|connection| {
            connection.link.open_path().is_some()
                && connection
                    .checkpoint()
                    .is_some_and(Checkpoint::expects_restart)
        })
    }

    /// Lets the link of a drained connection go, without failing the peer.
    pub fn detach(&mut self, peer: Peer) {
        let start = self.end_of_rest(peer);
        if let Some(connection) = self.peers.get_mut(peer) {
            connection.detach(&mut self.tables);
            // It cannot fail, since the connection is there.
            let _ = self.start_dialing(peer, Purpose::Resume, Some(start));
            self.poller.hasten_timers();
        }
    }

    pub fn on_connected(&mut self, peer: Peer, path: Path) {
        if self
            .peers
            .get(peer)
            .is_some_and(|it| it.link.attempts().contains(&path))
        {
            self.open(peer, path);
        }
    }

    /// A device's own limits, unless the settings choose others.
    pub fn limits_of(&self, kind: &DeviceKind) -> Limits {
        let (tuning, own) = (&self.local.tuning, kind.limits);
        let direct = tuning.direct_threshold.unwrap_or(own.direct);
        Limits {
            eager: tuning.eager_limit.unwrap_or(own.eager).min(1 << 30),
            direct: if kind.is_trusted { direct } else { usize::MAX },
            ..own
        }
    }

    pub fn route_over(&self, path: Path) -> Route {
        let kind = self.poller.kind(path.device);
        let limits = self.limits_of(kind);
        // Our own rings take a message of any length, and that saves it a record and the outbox.
        let is_unlimited =
            self.local.tuning.inline_limit == MAX_INJECT && limits.shares_memory && kind.is_trusted;
        let inline_limit = if is_unlimited {
            limits.eager
        } else {
            self.local.tuning.inline_limit.min(limits.eager)
        };
        let allows_express = path.device == self.poller.primary()
            && limits.shares_memory
            && inline_limit >= SHORT_PAYLOAD
            && !self.local.is_careful();
        Route {
            path,
            limits,
            inline_limit,
            allows_express,
        }
    }

    fn open(&mut self, peer: Peer, path: Path) {
        let (route, peers) = (self.route_over(path), self.peers.connected());
        let kind = self.poller.kind(path.device);
        if HAS_ROOM_FOR_CODE
            && let (Ok(remote), Some(to)) = (self.peers.address(peer), self.peers.get(peer))
            && let Some(detour) =
                (self.local.cards).on_open(path.device, remote, &to.link, &self.poller)
        {
            self.warn_about(peer, format_args!("{detour}"));
        }
        let Some(connection) = self.peers.get_mut(peer) else {
            return;
        };
        connection.link.open(path);
        connection.device.update(|it| *it = Some(kind.name));
        connection.rx.open(kind.is_trusted);
        connection.tx.set_route(route);
        if connection.link.opened() == 1 {
            let amount = self
                .tables
                .arrivals
                .budget()
                .open(connection.rx.window(), peers);
            let (amount, answer) = (amount.into(), Credit::REVISED);
            connection.tx.frame(Credit { amount, answer });
            self.tables.events.push(|| PeerEvent::Connected(peer));
            if self.local.pause.is_on() {
                connection.join_checkpoint();
            } else {
                connection.tx.set_flowing(true);
            }
        }
        log::info!("connected to peer {} over {}", peer.0, kind.name);
        self.local.has_news = true;
        self.poller.set_polled(path.device, true);
        self.peers.schedule(peer);
    }

    pub fn on_lost(&mut self, peer: Peer, path: Path, error: Error) {
        let Some(link) = self.peers.get_mut(peer).map(|it| &mut it.link) else {
            return;
        };
        if link.drop_attempt(path) {
            if error.kind() == ErrorKind::Crossed {
                self.rest(peer);
            } else {
                link.on_dead_end(self.poller.kind(path.device).name, &error);
            }
            self.peers.schedule(peer);
        } else if link.open_path() == Some(path) {
            if self.expects_restart(peer) {
                self.detach(peer);
            } else {
                self.fail(peer, error);
            }
        }
    }

    /// Stops using a connection. Its operations fail on its next service, when the device has let
    /// go of them.
    #[cold]
    pub fn fail(&mut self, peer: Peer, error: Error) {
        let purpose = self.peers.get(peer).and_then(|it| it.link.purpose());
        // One that we never met, and have sends for, is more likely out of reach than finished.
        let is_missed = !self.peers.has_had_link(peer)
            && self.peers.get(peer).is_some_and(|it| it.tx.has_waiting());
        let is_orderly = match error.kind() {
            ErrorKind::Closed => true,
            ErrorKind::Unreachable => {
                !is_missed && matches!(purpose, Some(Purpose::Use | Purpose::Announce))
            }
            _ => false,
        };
        self.end(
            peer,
            error,
            is_orderly && self.local.policy.contains(Policy::QUIET_CLOSE),
        );
    }

    /// Like [`fail`](Self::fail). If it `is_quiet`, the receives from the peer stay posted.
    pub fn end(&mut self, peer: Peer, error: Error, is_quiet: bool) {
        let Some(connection) = self.peers.get_mut(peer) else {
            return;
        };
        // A second word counts only if it takes the receives too.
        if connection.link.ending().is_some() && (is_quiet || error.kind() != ErrorKind::Closed) {
            return;
        }
        log::debug!("the connection to peer {} ends: {error}", peer.0);
        if error.kind() == ErrorKind::Refused && connection.link.has_sent_early() {
            connection.tx.note_loss();
        }
        let was_ending = connection.link.ending().is_some();
        if !was_ending {
            connection.link.end(error.kind());
        }
        connection.rx.shut();
        connection.tx.set_flowing(false);
        let error = self
            .peers
            .error(peer)
            .filter(|_| was_ending)
            .unwrap_or(error);
        self.peers.set_failure(peer, error, is_quiet);
        self.peers.schedule(peer);
    }
}
