//! An endpoint's identity, its peers, and checkpoints.

use alloc::sync::Arc;
use core::time::Duration;

use super::Endpoint;
use crate::device::{Device, Devices};
use crate::{Address, Domain, Peer, PeerEvent, Platform, Result};

impl<F: Device> Endpoint<F> {
    /// What peers need in order to reach this endpoint. It holds a secret.
    pub fn address(&self) -> Address {
        *self.engine.address()
    }

    /// The names of its devices, in the order in which a route is sought.
    pub fn devices(&self) -> impl Iterator<Item = &'static str> {
        self.engine.devices()
    }

    /// The regions that it serves, for another endpoint to serve too.
    pub fn domain(&self) -> &Domain {
        self.engine.domain()
    }

    /// Learns of a peer, or of a known one's new routes. The connection is made on first use.
    pub fn add_peer(&mut self, address: &Address) -> Result<Peer> {
        self.engine.add_peer(address)
    }

    /// The peer at this address, if it was added or has connected.
    pub fn find_peer(&self, address: &Address) -> Option<Peer> {
        self.engine.find_peer(address.id())
    }

    /// A peer's address. If the peer made itself known by connecting, it lacks the secret.
    pub fn peer_address(&self, peer: Peer) -> Result<Address> {
        self.engine.peer_address(peer).copied()
    }

    /// Connects now, rather than on first use, and waits for the peer to answer. A peer that was
    /// lost is tried afresh.
    pub fn connect(&mut self, peer: Peer) -> Result<()> {
        self.engine.connect(peer)?;
        self.wait_until(None, |endpoint| endpoint.is_connected(peer) != Ok(false))?;
        // It may have answered, and gone again, within one poll.
        self.is_connected(peer).map(drop)
    }

    /// Whether the link to a peer is open. If the peer was lost, the error says how.
    pub fn is_connected(&self, peer: Peer) -> Result<bool> {
        self.engine.is_connected(peer)
    }

    /// The name of the device that carries an open link.
    pub fn device_of(&self, peer: Peer) -> Option<&'static str> {
        self.engine.device_of(peer)
    }

    /// Whether the link to a peer runs through shared memory or, before there is one, could.
    pub fn shares_memory(&self, peer: Peer) -> Result<bool> {
        self.engine.shares_memory(peer)
    }

    /// Ends the connection to a peer at once, failing its operations.
    pub fn disconnect(&mut self, peer: Peer) {
        self.engine.disconnect(peer);
    }

    /// Forgets a peer, and drops its messages that no receive has matched. Receives from it are
    /// cancelled, and sends that have ended still reach it. Its number may later name another peer,
    /// though not while a claim, a result or an event has it.
    pub fn remove_peer(&mut self, peer: Peer) {
        if self.engine.peer_address(peer).is_ok() {
            self.engine.discard_from(peer);
            self.engine.remove_peer(peer);
            self.removals += 1;
        }
    }

    /// Takes the oldest news of a peer that has connected, closed or died. It makes no progress.
    ///
    /// Events are kept only from the first call, which also reports how each known peer stands.
    /// A peer's last messages can still be received after its event. A server then calls
    /// [`remove_peer`](Self::remove_peer), or it would remember every client.
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        self.engine.next_event()
    }

    /// Drains every link for a checkpoint, and holds all that is posted until
    /// [`resume`](Self::resume). Peers take part through their ordinary progress. After a timeout
    /// the pause is still under way: wait again, or resume.
    pub fn pause(&mut self, timeout: Duration) -> Result<()> {
        self.engine.pause();
        self.wait_until(Some(timeout), |endpoint| endpoint.engine.is_paused())
    }

    /// Drops the links, devices and platform of a paused endpoint, with all their descriptors and
    /// mappings, and then takes those that `reopen` gives. That is the moment to save the process.
    /// The address gets new routes. Posted receives, unexpected messages and held sends all stay,
    /// and so do windows, which are the program's memory. After an error, restart again.
    pub fn restart(
        &mut self,
        reopen: impl FnOnce() -> Result<(Arc<dyn Platform>, Devices<F>)>,
    ) -> Result<()> {
        self.engine.restart(reopen)
    }

    /// Ends a pause. Links that are gone are made again, by whichever side knows the other's
    /// current address: [add](Self::add_peer) the new ones of peers that restarted too.
    pub fn resume(&mut self) {
        self.engine.resume();
    }
}
