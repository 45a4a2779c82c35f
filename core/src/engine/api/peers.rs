//! Adding, asking about and removing peers.

use super::engine::Engine;
use crate::device::Device;
use crate::engine::events::PeerEvent;
use crate::matching::Pattern;
use crate::{Address, Error, ErrorKind, Filter, Instant, Peer, Result};

impl<F: Device> Engine<F> {
    /// Learns of a peer, or of a known one's new routes. The connection is made on first use.
    pub fn add_peer(&mut self, address: &Address) -> Result<Peer> {
        self.state.add_peer(address)
    }

    /// Forgets a peer. Receives that name it are cancelled. Its link ends once both
    /// sides are idle, so nothing that either has sent is lost; operations of ours that have not
    /// completed get the time of a close. Its number may then go to another peer, but not while an
    /// unread completion or a waiting message has it. A peer of the first release keeps its link
    /// until it closes.
    pub fn remove_peer(&mut self, peer: Peer) {
        if self.state.peers.address(peer).is_err() {
            return;
        }
        let (now, tables) = (self.state.timer_time(), &mut self.state.tables);
        if let Some(connection) = self.state.peers.get_mut(peer) {
            let (posted, why) = (connection.rx.posted(), ErrorKind::Cancelled);
            tables
                .receives
                .fail_all(posted, why, &mut tables.completions);
        }
        self.state
            .peers
            .remove(peer, now + self.state.local.tuning.close_timeout);
        if self.state.try_to_leave(peer, now, &mut self.devices) != Instant::NEVER {
            self.state.peers.watch(peer);
            self.state.poller.hasten_timers();
        }
        self.serve_fresh_work();
    }

    /// Whether `peer` names the endpoint with this id, and has not been removed.
    pub(crate) fn keeps_peer(&self, peer: Peer, id: u64) -> bool {
        (self.state.peers.kept_address(peer)).is_some_and(|it| it.id() == id)
    }

    /// Drops the messages from a peer that no receive has matched or claimed. A send that is still
    /// waiting for one fails as closed.
    pub fn discard_from(&mut self, peer: Peer) {
        let (state, all) = (&mut self.state, Pattern::new(Filter::ALL, peer));
        while let Some(entry) = state.tables.arrivals.find(&all)
            && let Some(arrival) = state.tables.arrivals.remove(entry)
        {
            state.discard(arrival);
        }
        self.serve_fresh_work();
    }

    /// Takes the oldest event. The first call turns events on, with one for the present state of
    /// each peer that has had a link.
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        self.has_event();
        self.state.tables.events.pop()
    }

    /// Whether there is a [`next_event`](Self::next_event). This turns events on too.
    pub fn has_event(&mut self) -> bool {
        let (peers, events) = (&self.state.peers, &mut self.state.tables.events);
        if events.turn_on() {
            for peer in peers.all() {
                if peers.get(peer).is_some_and(|it| it.link.opened() > 0) {
                    events.push(|| PeerEvent::Connected(peer));
                } else if let Some(cause) = peers.error(peer).filter(|_| !peers.is_gone(peer)) {
                    events.push(|| PeerEvent::of_end(peer, cause));
                }
            }
        }
        events.iter().len() > 0
    }

    /// The peer with this [id](Address::id), if it was added or has connected.
    pub fn find_peer(&self, id: u64) -> Option<Peer> {
        let peers = &self.state.peers;
        peers.find(id).filter(|peer| !peers.is_gone(*peer))
    }

    /// How many peers it knows of, counting the free numbers of those that it has forgotten.
    pub fn peer_count(&self) -> u32 {
        self.state.peers.count()
    }

    /// A peer's address. If the peer made itself known by connecting, it lacks the secret.
    pub fn peer_address(&self, peer: Peer) -> Result<&Address> {
        self.state.peers.address(peer)
    }

    /// Starts to connect now, rather than on first use. A peer that was lost is tried afresh.
    pub fn connect(&mut self, peer: Peer) -> Result<()> {
        self.state.peers.address(peer)?;
        if !self.state.is_active(peer) {
            self.state.peers.clear_failure(peer);
        }
        self.state.need_link(peer)?;
        self.serve_fresh_work();
        Ok(())
    }

    /// Whether the link to a peer is open. If the peer was lost, the error says how.
    pub fn is_connected(&self, peer: Peer) -> Result<bool> {
        self.state.peers.address(peer)?;
        let is_open = self.device_of(peer).is_some();
        self.state.error_of(peer).map_or(Ok(is_open), Err)
    }

    /// The name of the device that carries an open link.
    pub fn device_of(&self, peer: Peer) -> Option<&'static str> {
        let path = self.state.peers.get(peer)?.link.open_path()?;
        Some(self.state.poller.kind(path.device).name)
    }

    /// Whether the link to a peer runs through shared memory or, before there is one, could.
    pub fn shares_memory(&self, peer: Peer) -> Result<bool> {
        let (state, theirs) = (&self.state, self.state.peers.address(peer)?);
        Ok(
            match state.peers.get(peer).and_then(|it| it.link.open_path()) {
                Some(path) => state.poller.kind(path.device).limits.shares_memory,
                None if state.local.address.id() == theirs.id() => true,
                None => state.local.is_neighbour(theirs) && state.poller.local_devices() != 0,
            },
        )
    }

    /// The longest message that the first device of this name sends before its receive is known.
    pub fn eager_limit(&self, device: &str) -> Option<usize> {
        let kind = self
            .state
            .poller
            .kinds()
            .iter()
            .find(|it| it.name == device)?;
        Some(self.state.limits_of(kind).eager)
    }

    /// Changes that limit, on open links too, until a restart. The setting, if chosen, wins.
    pub fn set_eager_limit(&mut self, device: &str, limit: usize) {
        let state = &mut self.state;
        for kind in state
            .poller
            .kinds_mut()
            .iter_mut()
            .filter(|it| it.name == device)
        {
            kind.limits.eager = limit;
        }
        for peer in state.peers.all() {
            let path = state.peers.get(peer).and_then(|it| it.link.open_path());
            if let (Some(route), Some(connection)) = (
                path.map(|it| state.route_over(it)),
                state.peers.get_mut(peer),
            ) {
                connection.tx.set_route(route);
                state.peers.schedule(peer);
            }
        }
        self.serve_fresh_work();
    }

    /// Ends the connection to a peer at once. Its operations fail, and their buffers are free.
    pub fn disconnect(&mut self, peer: Peer) {
        let error = Error::new(ErrorKind::Closed, "the connection was closed on this side");
        if self.state.could_lose_sends_to(peer, &mut self.devices) {
            self.state.report_loss(peer, &error);
        }
        self.state.disconnect(peer, error, false, &mut self.devices);
    }
}
