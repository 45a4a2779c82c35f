//! A device's links by number, and what the endpoint has been told of each.

use core::ops::{Index, IndexMut};

use crate::device::{Link, Peer, Sink};
use crate::handshake::Refusal;
use crate::slab::Slab;
use crate::{Address, Error, Result};

#[derive(Clone, Copy)]
enum Standing {
    /// The endpoint does not know the number: not yet, or no longer.
    Internal,
    Live(Peer),
    Lost,
}

struct Entry<T> {
    standing: Standing,
    value: T,
}

/// Holds a `T` for each link, and keeps the device's side of the contract with its endpoint: a
/// loss is reported once, and the number then stays taken until the endpoint disconnects.
///
/// | From | Call | To | The sink hears |
/// |---|---|---|---|
/// | | [`insert`](Self::insert) with a peer | live | |
/// | | [`insert`](Self::insert) without one | internal | |
/// | internal | [`accept`](Self::accept) | live, unless it is refused | `accept` |
/// | live | [`connected`](Self::connected) | live | `connected` |
/// | live | [`lose`](Self::lose) | lost | `lost` |
/// | internal, lost | [`lose`](Self::lose) | the same | nothing |
/// | live, lost | [`release`](Self::release) | internal | nothing |
/// | any | [`remove`](Self::remove) | | nothing |
pub struct LinkTable<T> {
    entries: Slab<Entry<T>>,
}

impl<T> Default for LinkTable<T> {
    fn default() -> Self {
        Self {
            entries: Slab::default(),
        }
    }
}

impl<T> LinkTable<T> {
    /// The number of links.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there is no link.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Every number that may be in use, for a walk that changes the table.
    pub fn numbers(&self) -> core::ops::Range<Link> {
        0..self.entries.bound()
    }

    /// Makes sure that the next `insert` succeeds, and returns the highest number that it may give.
    pub fn reserve(&mut self) -> Result<Link> {
        self.entries.reserve()?;
        Ok(self.entries.bound() - 1)
    }

    /// Adds a link: one that the endpoint asked for to `peer`, or else one that a caller asks for.
    pub fn insert(&mut self, peer: Option<Peer>, value: T) -> Result<Link> {
        let standing = peer.map_or(Standing::Internal, Standing::Live);
        self.entries.insert(Entry { standing, value })
    }

    /// Frees the number of a link that the endpoint has disconnected, or never knew.
    pub fn remove(&mut self, link: Link) -> Option<T> {
        self.entries.remove(link).map(|entry| entry.value)
    }

    /// The link, if there is one of this number.
    #[inline(always)]
    pub fn get(&self, link: Link) -> Option<&T> {
        self.entries.get(link).map(|entry| &entry.value)
    }

    /// The link, if there is one of this number.
    #[inline(always)]
    pub fn get_mut(&mut self, link: Link) -> Option<&mut T> {
        self.entries.get_mut(link).map(|entry| &mut entry.value)
    }

    /// The link and its peer, if the endpoint knows it and has not been told that it is lost.
    #[inline(always)]
    pub fn live(&mut self, link: Link) -> Option<(Peer, &mut T)> {
        let entry = self.entries.get_mut(link)?;
        match entry.standing {
            Standing::Live(peer) => Some((peer, &mut entry.value)),
            Standing::Internal | Standing::Lost => None,
        }
    }

    /// Whether the link was reported as lost, and has yet to be disconnected.
    #[inline]
    pub fn is_lost(&self, link: Link) -> bool {
        let standing = self.entries.get(link).map(|entry| entry.standing);
        matches!(standing, Some(Standing::Lost))
    }

    /// Every link, with its number.
    pub fn iter(&self) -> impl Iterator<Item = (Link, &T)> {
        let entries = self.entries.iter();
        entries.map(|(link, entry)| (link, &entry.value))
    }

    /// Asks the endpoint whether to take a link from a `caller` that has proved the secret.
    pub fn accept(
        &mut self,
        link: Link,
        caller: &Address,
        sink: &mut dyn Sink,
    ) -> Result<Peer, Refusal> {
        let peer = sink.accept(link, caller)?;
        self.entries[link].standing = Standing::Live(peer);
        Ok(peer)
    }

    /// Tells the endpoint that a link which it asked for is open.
    pub fn connected(&mut self, link: Link, sink: &mut dyn Sink) {
        if let Some((peer, _)) = self.live(link) {
            sink.connected(peer, link);
        }
    }

    /// Reports a live link as lost. Returns whether the endpoint has yet to disconnect it; if not,
    /// it is for the device to remove.
    pub fn lose(&mut self, link: Link, error: Error, sink: &mut dyn Sink) -> bool {
        if let Some((peer, _)) = self.live(link) {
            self.entries[link].standing = Standing::Lost;
            sink.lost(peer, link, error);
        }
        self.is_lost(link)
    }

    /// The endpoint has disconnected a link, and the device keeps it to deliver the last bytes.
    pub fn release(&mut self, link: Link) {
        self.entries[link].standing = Standing::Internal;
    }
}

impl<T> Index<Link> for LinkTable<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, link: Link) -> &T {
        &self.entries[link].value
    }
}

impl<T> IndexMut<Link> for LinkTable<T> {
    #[inline(always)]
    fn index_mut(&mut self, link: Link) -> &mut T {
        &mut self.entries[link].value
    }
}
