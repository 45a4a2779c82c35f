//! Every peer that the engine has heard of. One that is not in use costs little more than its
//! address.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

use hashbrown::HashTable;

use super::connection::{Connection, Phase};
use crate::address::Secret;
use crate::hash::fold;
use crate::memory::try_box;
use crate::{Address, Error, ErrorKind, Instant, Peer, Result, error};

struct Entry {
    address: Address,
    /// How the last connection ended, until a new one begins.
    failure: Option<ErrorKind>,
    story: Option<Box<Error>>,
}

#[derive(Default)]
pub(super) struct Peers {
    connections: Vec<Option<Box<Connection>>>,
    /// Connections with work to do. It has room for all, so that adding one cannot fail.
    scheduled: VecDeque<Peer>,
    entries: Vec<Entry>,
    by_id: HashTable<u32>,
    connected: usize,
    last_epoch: u32,
    /// Whether a connection was scheduled since the list was last served.
    pub fresh_work: bool,
}

impl Peers {
    pub fn count(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn connected(&self) -> usize {
        self.connected
    }

    pub fn find(&self, id: u64) -> Option<Peer> {
        let same = |index: &u32| self.entries[*index as usize].address.id() == id;
        self.by_id.find(fold(id, 0), same).copied().map(Peer)
    }

    /// Adds a peer, or updates the routes of a known one. A known secret is kept.
    pub fn add(&mut self, address: &Address) -> Result<Peer> {
        if let Some(peer) = self.find(address.id()) {
            let known = &mut self.entries[peer.0 as usize].address;
            let secret = if *address.secret() == Secret::NONE {
                known.secret()
            } else {
                address.secret()
            };
            *known = address.with_secret(*secret);
            return Ok(peer);
        }
        let peer = Peer(self.count());
        if peer == Peer::ANY {
            return Err(error!(
                Exhausted,
                "an endpoint has at most {} peers",
                u32::MAX
            ));
        }
        if self.entries.len() == self.entries.capacity() {
            // Doubling would double what an unused peer costs.
            let more = (self.entries.len() / 4).max(4);
            self.connections.try_reserve_exact(more)?;
            self.entries.try_reserve_exact(more)?;
        }
        let rehash = |index: &u32| fold(self.entries[*index as usize].address.id(), 0);
        self.by_id.try_reserve(1, rehash)?;
        self.by_id
            .insert_unique(fold(address.id(), 0), peer.0, rehash);
        self.entries.push(Entry {
            address: *address,
            failure: None,
            story: None,
        });
        self.connections.push(None);
        Ok(peer)
    }

    pub fn address(&self, peer: Peer) -> Result<&Address> {
        let entry = self.entries.get(peer.0 as usize);
        entry
            .map(|entry| &entry.address)
            .ok_or_else(|| error!(Invalid, "this endpoint has no peer {}", peer.0))
    }

    pub fn failure(&self, peer: Peer) -> Option<Error> {
        let entry = self.entries.get(peer.0 as usize)?;
        let kind = entry.failure?;
        Some(entry.story.as_deref().map_or(kind.into(), Error::clone))
    }

    pub fn set_failure(&mut self, peer: Peer, error: Option<Error>) {
        let entry = &mut self.entries[peer.0 as usize];
        entry.failure = error.as_ref().map(Error::kind);
        entry.story = error.and_then(|error| try_box(error).ok());
    }

    #[inline(always)]
    pub fn get(&self, peer: Peer) -> Option<&Connection> {
        self.connections.get(peer.0 as usize)?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.connections.get_mut(peer.0 as usize)?.as_deref_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.connections.iter().filter_map(Option::as_deref)
    }

    /// Gives a known peer a connection, with no link yet.
    pub fn begin(&mut self, peer: Peer, deadline: Instant) -> Result<()> {
        self.scheduled
            .try_reserve(self.connected + 1 - self.scheduled.len())?;
        self.last_epoch = self.last_epoch.wrapping_add(1);
        self.connections[peer.0 as usize] =
            Some(try_box(Connection::new(self.last_epoch, deadline))?);
        self.connected += 1;
        self.set_failure(peer, None);
        self.schedule(peer);
        Ok(())
    }

    /// The doomed connections, all of which are scheduled.
    pub fn each_doomed(&mut self, mut visit: impl FnMut(&mut Connection)) {
        for peer in &self.scheduled {
            let connection = self.connections[peer.0 as usize].as_deref_mut();
            connection
                .filter(|connection| matches!(connection.phase, Phase::Doomed(_)))
                .map(&mut visit);
        }
    }

    /// Drops the doomed connections.
    pub fn end_doomed(&mut self) {
        self.scheduled.retain(|peer| {
            let place = &mut self.connections[peer.0 as usize];
            let ended = place.take_if(|connection| matches!(connection.phase, Phase::Doomed(_)));
            self.connected -= usize::from(ended.is_some());
            ended.is_none()
        });
    }

    /// Has the next progress attend to the peer's connection, if it has one.
    pub fn schedule(&mut self, peer: Peer) {
        self.fresh_work = true;
        self.keep_scheduled(peer);
    }

    /// Like `schedule`, for a connection that only waits for room on its link.
    pub fn keep_scheduled(&mut self, peer: Peer) {
        if self
            .get_mut(peer)
            .is_some_and(|connection| !core::mem::replace(&mut connection.scheduled, true))
        {
            self.scheduled.push_back(peer);
        }
    }

    #[inline(always)]
    pub fn scheduled(&self) -> usize {
        self.scheduled.len()
    }

    /// The connection that was scheduled may have ended since, or never have been.
    pub fn has_fresh_work(&self) -> bool {
        self.fresh_work && !self.scheduled.is_empty()
    }

    pub fn next_scheduled(&mut self) -> Option<Peer> {
        let peer = self.scheduled.pop_front()?;
        self[peer].scheduled = false;
        Some(peer)
    }
}

/// For a peer that is known to have a connection.
impl Index<Peer> for Peers {
    type Output = Connection;

    #[inline(always)]
    fn index(&self, peer: Peer) -> &Connection {
        self.get(peer).expect("a peer in use has a connection")
    }
}

impl IndexMut<Peer> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, peer: Peer) -> &mut Connection {
        self.get_mut(peer).expect("a peer in use has a connection")
    }
}
