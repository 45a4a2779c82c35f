//! Pausing links so that a process can be saved, and resuming on the same links or on new ones.
//!
//! While either side is paused, each finishes the frames and transfers that it has begun, sends a
//! `Gate`, and then sends nothing but further `Gate`s. Once both have, the link holds nothing of
//! value: all else is in the engines, and so survives the link.

use alloc::sync::Arc;
use core::sync::atomic::{AtomicU64, Ordering};

use zerocopy::IntoBytes;

use super::connection::Phase;
use super::{Engine, State, routes_of};
use crate::device::{Device, Devices};
use crate::memory::try_arc;
use crate::wire::{self, Body, Framer};
use crate::{Address, Instant, Peer, Platform, Result, error};

/// One side's part: whether it is paused, and how often it has been.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Pause {
    on: bool,
    round: u32,
}

impl Pause {
    pub fn is_on(self) -> bool {
        self.on
    }
}

#[derive(Default)]
pub(super) struct Gate {
    remote: Pause,
    /// Our latest round that the peer has stopped for.
    confirmed: u32,
    /// Our part and the peer's round, as we last sent them.
    told: (Pause, u32),
    /// The link is new, so the peer must be told in any case.
    retell: bool,
    /// The peer has spoken of its pause on the present link.
    heard: bool,
    /// The peer's first `Credit` has come, so it has this connection too.
    is_mutual: bool,
    /// How often our side has begun to flow, and the peer's count in its last `Gate`.
    flows: u32,
    remote_flows: u32,
    /// We have promised to send nothing more.
    pub stopped: bool,
}

/// Stands in between two platforms. Its time passes as it is read, so that every wait ends.
struct Absent(AtomicU64);

impl Platform for Absent {
    fn now(&self) -> Instant {
        Instant(self.0.fetch_add(1_000_000, Ordering::Relaxed))
    }

    fn fill_random(&self, _: &mut [u8]) -> Result<()> {
        Err(error!(Closed, "the endpoint's restart has not finished"))
    }
}

impl<F: Device> Engine<F> {
    /// Starts to drain the links, and holds all that is posted from now on. Peers take part
    /// through their ordinary progress, and hold what they post to us.
    pub fn pause(&mut self) {
        if !self.state.pause.on {
            self.state.pause = Pause {
                on: true,
                round: self.state.pause.round.wrapping_add(1),
            };
            self.reconsider_all();
        }
    }

    /// Whether it is paused and every link has drained.
    pub fn is_paused(&self) -> bool {
        let pause = self.state.pause;
        pause.on
            && self
                .state
                .peers
                .iter()
                .all(|connection| match connection.phase {
                    Phase::Open => {
                        connection.gate.stopped && connection.gate.confirmed == pause.round
                    }
                    Phase::Resting(_) => connection.abandoned.is_empty(),
                    Phase::ToDial(_) | Phase::Dialing | Phase::Doomed(_) => false,
                })
    }

    /// Ends a pause. Links that are gone are made again, to the addresses last added.
    pub fn resume(&mut self) {
        let state = &mut self.state;
        if !core::mem::take(&mut state.pause.on) {
            return;
        }
        let deadline = state.platform.now() + state.tuning.silence_timeout;
        for peer in state.all_peers() {
            if let Some(connection) = state
                .peers
                .get_mut(peer)
                .filter(|to| matches!(to.phase, Phase::Resting(_)))
            {
                (connection.phase, connection.deadline) = (Phase::ToDial(0), deadline);
                state.next_timer = state.next_timer.min(deadline);
            }
        }
        self.reconsider_all();
    }

    /// Drops the links, devices and platform of a paused endpoint, with all their descriptors and
    /// mappings, and then takes those that `reopen` gives. That is the moment to save the process.
    /// The address keeps its id and secret and gets new routes. After an error, restart again.
    pub fn restart(
        &mut self,
        reopen: impl FnOnce() -> Result<(Arc<dyn Platform>, Devices<F>)>,
    ) -> Result<()> {
        if !self.is_paused() {
            return Err(error!(
                Busy,
                "an endpoint restarts only once it is paused and drained"
            ));
        }
        for peer in self.state.all_peers() {
            if self
                .state
                .peers
                .get(peer)
                .is_some_and(|connection| connection.phase == Phase::Open)
            {
                self.state.detach(peer);
                self.state.attend(peer, &mut self.devices);
            }
        }
        self.drop_devices()?;
        let (old, state) = (self.state.address, &mut self.state);
        (state.platform, self.devices) = reopen()?;
        // The new clock need not agree with the old.
        (state.next_timer, state.idling) = Default::default();
        state.address = Address::new(
            old.id(),
            state.platform.host(),
            *old.secret(),
            routes_of(&mut self.devices),
        );
        let started = state.start_devices(self.devices.primary_place(), &mut self.devices);
        started.or_else(|error| self.drop_devices().and(Err(error)))
    }

    fn drop_devices(&mut self) -> Result<()> {
        self.state.platform.watch(&[])?;
        (self.devices, self.state.polled) = Default::default();
        self.state.platform = try_arc(Absent(self.state.platform.now().0.into()))?;
        Ok(())
    }

    fn reconsider_all(&mut self) {
        for peer in self.state.all_peers() {
            self.state.peers.schedule(peer);
        }
        self.state.serve(&mut self.devices);
    }
}

impl State {
    /// A link starts with a `Credit` if its connection is new, and with a `Gate` if that goes on.
    /// Where the two sides differ, the one that would go on gives up.
    pub(super) fn note_credit(&mut self, peer: Peer) -> Result<()> {
        let connection = &mut self.peers[peer];
        if connection.links > 1 && !connection.gate.heard {
            return Err(error!(
                PeerLost,
                "the peer gave the connection up during a checkpoint"
            ));
        }
        connection.gate.is_mutual = true;
        Ok(())
    }

    pub(super) fn on_gate(&mut self, peer: Peer, frame: wire::Gate) -> Result<()> {
        let connection = &mut self.peers[peer];
        if !connection.gate.is_mutual {
            return Ok(());
        }
        let known = core::mem::replace(&mut connection.gate.remote_flows, frame.flows.get());
        if connection.links > 1 && !connection.gate.heard && frame.flows != known {
            return Err(error!(
                PeerLost,
                "the link broke before a checkpoint had drained it"
            ));
        }
        connection.gate.remote = Pause {
            on: frame.paused != 0,
            round: frame.round.get(),
        };
        (connection.gate.confirmed, connection.gate.heard) = (frame.seen.get(), true);
        connection.flowing = false;
        self.peers.schedule(peer);
        Ok(())
    }

    /// Decides whether the connection may flow, and tells the peer of a change once it can.
    #[inline]
    pub(super) fn announce_gate(&mut self, peer: Peer, device: &mut dyn Device) {
        let connection = &mut self.peers[peer];
        let gate = &mut connection.gate;
        let news = (self.pause, gate.remote.round);
        let quiet = gate.stopped || (connection.outbox.is_empty() && connection.transferring == 0);
        let holding = self.pause.on || gate.remote.on;
        let mut untold = gate.retell || gate.told != news;
        if untold && quiet {
            let frame = wire::Gate {
                paused: self.pause.on.into(),
                round: self.pause.round.into(),
                seen: gate.remote.round.into(),
                flows: gate.flows.into(),
            };
            untold = !device.send(connection.path.link, frame.header().as_bytes(), &[]);
            if !untold {
                (gate.told, gate.retell, gate.stopped) = (news, false, true);
            }
        }
        gate.stopped &= holding || untold;
        let flowed = core::mem::replace(&mut connection.flowing, !holding && !untold);
        if untold {
            self.peers.keep_scheduled(peer);
        } else if connection.flowing && !flowed {
            gate.flows = gate.flows.wrapping_add(1);
            self.peers.schedule(peer);
        }
    }

    /// Lets a link go without failing the peer, if the peer said that it may restart.
    pub(super) fn suspend(&mut self, peer: Peer) -> bool {
        let connection = &self.peers[peer];
        let expected = connection.gate.remote.on && connection.gate.stopped;
        if expected {
            self.detach(peer);
        }
        expected
    }

    /// Lets an open link go if its peer has restarted elsewhere, since a network can lose the
    /// hang-up. A call from the same place may be a stale one, which lost the race against this
    /// link. If it is not, the device soon hears from there that the link is gone.
    pub(super) fn make_way(&mut self, peer: Peer, remote: &Address) -> bool {
        self.has_moved(peer, remote) && !self.peers[peer].limits.shares_memory && self.suspend(peer)
    }

    pub(super) fn has_moved(&self, peer: Peer, to: &Address) -> bool {
        (self.peers.address(peer)).is_ok_and(|known| known.routes() != to.routes())
    }

    /// Forgets all that belongs to the link of a drained connection.
    fn detach(&mut self, peer: Peer) {
        let connection = &mut self.peers[peer];
        connection.abandon_link();
        connection.framer = Framer::default();
        (connection.windows, connection.windows_offered) = Default::default();
        // Nothing flows until the peer has said, on the next link, that it may.
        (connection.gate.remote.on, connection.gate.retell) = (true, true);
        connection.gate.heard = false;
        connection.deadline = self.platform.now() + self.tuning.silence_timeout;
        for (_, op) in self.ops.slab.iter_mut().filter(|(_, op)| op.peer == peer) {
            op.exposure = None;
        }
        self.rest(peer);
        self.peers.schedule(peer);
    }
}
