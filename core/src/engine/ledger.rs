//! The traffic of connections that have ended.

use alloc::vec::Vec;

use hashbrown::HashTable;

use crate::hash::fold;
use crate::memory::try_push;
use crate::stats::{DeviceStats, PeerStats};
use crate::{Peer, Result};

/// A server meets any number of callers, so past this many only added peers get a row.
const MOST_CALLERS: usize = 256;

#[derive(Default)]
pub(super) struct Ledger {
    devices: Vec<DeviceStats>,
    /// A row for each peer number, with the id of the endpoint that had the number then.
    peers: HashTable<(u64, PeerStats)>,
}

fn hash(peer: Peer) -> u64 {
    fold(peer.0.into(), 0)
}

/// The row of the device `name`, which is added if it has none.
pub(super) fn row_of<'a>(
    devices: &'a mut Vec<DeviceStats>,
    name: &'static str,
) -> Result<&'a mut DeviceStats> {
    let place = devices.iter().position(|it| it.name == name);
    let place = place.unwrap_or(devices.len());
    if place == devices.len() {
        let (traffic, resends) = Default::default();
        let row = DeviceStats {
            name,
            traffic,
            resends,
        };
        try_push(devices, row)?;
    }
    Ok(&mut devices[place])
}

impl Ledger {
    /// Takes the counts of a connection to the endpoint `id`. With no memory for them, they are lost.
    pub fn enter(&mut self, id: u64, mut ended: PeerStats, is_added: bool) {
        if let Ok(row) = row_of(&mut self.devices, ended.device) {
            row.traffic += ended.traffic;
        }
        let (peer, rehash) = (ended.peer, |row: &(u64, PeerStats)| hash(row.1.peer));
        if let Some(row) = self.peers.find_mut(hash(peer), |row| row.1.peer == peer) {
            if row.0 == id {
                ended.traffic += row.1.traffic;
            }
            *row = (id, ended);
        } else if (is_added || self.peers.len() < MOST_CALLERS)
            && self.peers.try_reserve(1, rehash).is_ok()
        {
            self.peers.insert_unique(hash(peer), (id, ended), rehash);
        }
    }

    pub fn devices(&self) -> &[DeviceStats] {
        &self.devices
    }

    /// What earlier connections to the endpoint `id` have carried.
    pub fn of(&self, peer: Peer, id: u64) -> Option<PeerStats> {
        let row = self.peers.find(hash(peer), |row| row.1.peer == peer)?;
        (row.0 == id).then_some(row.1)
    }
}
