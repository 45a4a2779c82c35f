//! Adding up the counts that connections keep.

use super::ledger::row_of;
use super::state::State;
use crate::device::DeviceList;
use crate::memory::try_push;
use crate::stats::PeerStats;
use crate::{Peer, Result, Stats, Traffic};

impl State {
    /// The counts of the peer's present connection, if that has had a link or carried anything.
    fn present_counts(&self, peer: Peer) -> Option<PeerStats> {
        let connection = self.peers.get(peer)?;
        let (mut traffic, arrived) = (*connection.tx.traffic.get()?, connection.rx.arrived()?);
        traffic.eager_received = arrived.eager;
        traffic.unexpected += arrived.unexpected;
        // Messages that came or went before any link was open did so in shared memory.
        let early = || {
            let place = self.poller.local_devices().trailing_zeros();
            let kind = self.poller.kinds().get(place as usize)?;
            (traffic != Traffic::default()).then_some(kind.name)
        };
        let device = connection.device.get()?.or_else(early)?;
        Some(PeerStats {
            peer,
            device,
            traffic,
        })
    }

    /// The counts of all connections to a peer so far.
    pub fn counts_of(&self, peer: Peer) -> Option<PeerStats> {
        let id = self.peers.known_address(peer)?.id();
        match (self.present_counts(peer), self.ledger.get()?.of(peer, id)) {
            (Some(mut present), Some(past)) => {
                present.traffic += past.traffic;
                Some(present)
            }
            (present, past) => present.or(past),
        }
    }

    /// Keeps the counts of a connection that is about to be dropped.
    #[cfg_attr(target_os = "none", inline(always))]
    pub fn keep_counts(&mut self, peer: Peer) {
        if self.ledger.get().is_some()
            && let Some(counts) = self.present_counts(peer)
            && let Some(id) = self.peers.known_address(peer).map(|it| it.id())
        {
            let is_added = self.peers.is_added(peer);
            self.ledger.update(|it| it.enter(id, counts, is_added));
        }
    }

    pub fn stats(&self, devices: &mut dyn DeviceList) -> Result<Stats> {
        let mut stats = Stats::default();
        for place in 0..devices.count() {
            let device = devices.at(place);
            row_of(&mut stats.devices, device.name())?.resends += device.resends();
        }
        for past in self.ledger.get().iter().flat_map(|it| it.devices()) {
            row_of(&mut stats.devices, past.name)?.traffic += past.traffic;
        }
        for peer in self.peers.all() {
            if let Some(present) = self.present_counts(peer) {
                row_of(&mut stats.devices, present.device)?.traffic += present.traffic;
            }
            if let Some(counts) = self.counts_of(peer).filter(|_| !self.peers.is_gone(peer)) {
                try_push(&mut stats.peers, counts)?;
            }
        }
        Ok(stats)
    }
}
