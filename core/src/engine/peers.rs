//! Every peer that the engine has heard of. One that is not in use costs little more than its
//! address, and the number of one that is forgotten is used again.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::num::NonZeroU32;

use hashbrown::HashTable;

use super::connection::Connection;
use crate::address::Secret;
use crate::hash::fold;
use crate::matching::Posted;
use crate::memory::{try_box, try_push};
use crate::spare::IfHosted;
use crate::{Address, Error, ErrorKind, Instant, Peer, Result, error};

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    struct Marks: u8 {
        /// The caller has added it, and not removed it since.
        const ADDED = 1;
        const REMOVED = 1 << 1;
        /// Its number is free.
        const FORGOTTEN = 1 << 2;
        /// It is on the list of that name.
        const SCHEDULED = 1 << 3;
        const WATCHED = 1 << 4;
        const RETIRED = 1 << 5;
        /// While retired peers are being forgotten: something still names it.
        const NAMED = 1 << 6;
        /// A connection to it has ended.
        const HAD_LINK = 1 << 7;
    }
}

/// How the last connection ended.
#[derive(Clone, Copy)]
pub(super) struct Failure {
    pub kind: ErrorKind,
    /// By the policy it is no fault: receives stay posted, and probes find nothing.
    pub is_quiet: bool,
    /// A probe has reported it.
    pub is_probed: bool,
}

struct Known {
    address: Address,
    marks: Marks,
    failure: Option<Failure>,
    story: Option<Box<Error>>,
    /// One more than the caller's number for it.
    number: IfHosted<Option<NonZeroU32>>,
}

#[derive(Default)]
pub(super) struct Peers {
    connections: Vec<Option<Box<Connection>>>,
    /// Connections with work to do. This and `watched` have room for all, so adding cannot fail.
    scheduled: VecDeque<Peer>,
    /// Whether a connection was scheduled since the list was last served.
    has_fresh_work: bool,
    /// Connections with a timer.
    watched: VecDeque<Peer>,
    entries: Vec<Known>,
    by_id: HashTable<u32>,
    connected: usize,
    last_epoch: u32,
    /// Peers to forget once nothing names them, and how many of them were named at the last look.
    retired: Vec<Peer>,
    still_named: usize,
    free: Vec<Peer>,
}

impl Peers {
    /// One more than the highest number.
    pub fn count(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn all(&self) -> impl Iterator<Item = Peer> + use<> {
        (0..self.count()).map(Peer)
    }

    pub fn connected(&self) -> usize {
        self.connected
    }

    pub fn find(&self, id: u64) -> Option<Peer> {
        let same = |index: &u32| self.entries[*index as usize].address.id() == id;
        self.by_id.find(fold(id, 0), same).copied().map(Peer)
    }

    /// Takes a known peer's new routes. A known secret is kept.
    pub fn update(&mut self, peer: Peer, address: &Address) {
        let known = &mut self.entries[peer.0 as usize].address;
        let has_secret = *address.secret() != Secret::NONE;
        *known = address.with_secret(*if has_secret { address } else { &*known }.secret());
    }

    /// Gives a number to a peer that is not known.
    pub fn insert(&mut self, address: &Address) -> Result<Peer> {
        if self.count() == Peer::ANY.0 {
            return Err(error!(
                Exhausted,
                "an endpoint has at most {} peers",
                u32::MAX
            ));
        }
        if self.free.is_empty() && self.entries.len() == self.entries.capacity() {
            // Doubling would double what an unused peer costs.
            let more = (self.entries.len() / 4).max(4);
            self.connections.try_reserve_exact(more)?;
            self.entries.try_reserve_exact(more)?;
        }
        let peer = self.free.last().copied().unwrap_or(Peer(self.count()));
        let rehash = |index: &u32| fold(self.entries[*index as usize].address.id(), 0);
        self.by_id.try_reserve(1, rehash)?;
        self.by_id
            .insert_unique(fold(address.id(), 0), peer.0, rehash);
        let entry = Known {
            address: *address,
            marks: Marks::empty(),
            failure: None,
            story: None,
            number: IfHosted::default(),
        };
        if self.free.pop().is_some() {
            self.entries[peer.0 as usize] = entry;
        } else {
            self.entries.push(entry);
            self.connections.push(None);
        }
        Ok(peer)
    }

    pub fn address(&self, peer: Peer) -> Result<&Address> {
        self.known_address(peer)
            .ok_or_else(|| error!(Invalid, "this endpoint has no peer {}", peer.0))
    }

    #[inline(always)]
    pub fn known_address(&self, peer: Peer) -> Option<&Address> {
        let entry = self.entries.get(peer.0 as usize)?;
        (!entry.marks.contains(Marks::FORGOTTEN)).then_some(&entry.address)
    }

    /// Its address, unless the caller has removed it.
    pub fn kept_address(&self, peer: Peer) -> Option<&Address> {
        let entry = self.entries.get(peer.0 as usize)?;
        (!entry.marks.intersects(Marks::FORGOTTEN | Marks::REMOVED)).then_some(&entry.address)
    }

    /// The caller's number for the peer, such as its rank.
    pub fn number(&self, peer: Peer) -> Option<u32> {
        let number = self.entries.get(peer.0 as usize)?.number.get()?;
        number.map(|it| it.get() - 1)
    }

    pub fn set_number(&mut self, peer: Peer, number: u32) {
        if let Some(entry) = self.entries.get_mut(peer.0 as usize) {
            let number = NonZeroU32::new(number.wrapping_add(1));
            entry.number.update(|it| *it = number);
        }
    }

    fn marks(&mut self, peer: Peer) -> &mut Marks {
        &mut self.entries[peer.0 as usize].marks
    }

    /// Sets a mark, and returns false if it was set already.
    fn mark(&mut self, peer: Peer, mark: Marks) -> bool {
        let marks = self.marks(peer);
        !core::mem::replace(marks, *marks | mark).contains(mark)
    }

    pub fn failure(&self, peer: Peer) -> Option<Failure> {
        self.entries.get(peer.0 as usize)?.failure
    }

    /// How the last connection ended, until a new one begins.
    pub fn error(&self, peer: Peer) -> Option<Error> {
        let entry = self.entries.get(peer.0 as usize)?;
        let kind = entry.failure?.kind;
        let error = entry.story.as_deref().map_or(kind.into(), Error::clone);
        Some(error.about(Some(peer), None))
    }

    /// The same, if there was memory to keep it.
    pub fn story(&self, peer: Peer) -> Option<&Error> {
        self.entries.get(peer.0 as usize)?.story.as_deref()
    }

    pub fn set_failure(&mut self, peer: Peer, error: Error, is_quiet: bool) {
        let (entry, kind) = (&mut self.entries[peer.0 as usize], error.kind());
        entry.failure = Some(Failure {
            kind,
            is_quiet,
            is_probed: false,
        });
        entry.story = try_box(error).ok();
    }

    pub fn clear_failure(&mut self, peer: Peer) {
        let entry = &mut self.entries[peer.0 as usize];
        entry.failure = None;
        entry.story = None;
    }

    pub fn note_probed(&mut self, peer: Peer) {
        if let Some(failure) = &mut self.entries[peer.0 as usize].failure {
            failure.is_probed = true;
        }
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

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.connections.iter_mut().filter_map(Option::as_deref_mut)
    }

    /// The connection to a known peer, which is made, with no link, if there is none.
    pub fn connection(&mut self, peer: Peer) -> Result<&mut Connection> {
        if self.get(peer).is_none() {
            // A peer whose connection has ended stays on a list until that is next served.
            for list in [&mut self.scheduled, &mut self.watched] {
                list.try_reserve(self.connected + 1)?;
            }
            let connection = try_box(self.new_connection(peer, Posted::default()))?;
            self.connections[peer.0 as usize] = Some(connection);
            self.connected += 1;
        }
        self.get_mut(peer).ok_or_else(|| ErrorKind::Invalid.into())
    }

    fn new_connection(&mut self, peer: Peer, posted: Posted) -> Connection {
        self.last_epoch = self.last_epoch.wrapping_add(1);
        Connection::new(peer, self.last_epoch, posted)
    }

    /// Drops a connection that has no link and no operation but posted receives. If there are any,
    /// a new one holds them.
    pub fn reset(&mut self, peer: Peer, forgets_callers: bool) {
        let Some(mut connection) = self.connections[peer.0 as usize].take() else {
            return;
        };
        if connection.link.has_carried() {
            self.mark(peer, Marks::HAD_LINK);
        }
        let posted = core::mem::take(connection.rx.posted());
        if posted.is_empty() {
            self.connected -= 1;
            self.retire_if_unwanted(peer, forgets_callers);
        } else {
            *connection = self.new_connection(peer, posted);
            self.connections[peer.0 as usize] = Some(connection);
        }
    }

    /// Has the next progress serve the peer's connection, if it has one.
    pub fn schedule(&mut self, peer: Peer) {
        self.has_fresh_work = true;
        self.keep_scheduled(peer);
    }

    /// Like `schedule`, for a connection that only waits for room on its link.
    pub fn keep_scheduled(&mut self, peer: Peer) {
        if self.get(peer).is_some() && self.mark(peer, Marks::SCHEDULED) {
            self.scheduled.push_back(peer);
        }
    }

    pub fn is_scheduled(&mut self, peer: Peer) -> bool {
        self.marks(peer).contains(Marks::SCHEDULED)
    }

    #[inline(always)]
    pub fn scheduled(&self) -> usize {
        self.scheduled.len()
    }

    #[inline(always)]
    pub fn has_fresh_work(&self) -> bool {
        self.has_fresh_work && !self.scheduled.is_empty()
    }

    /// Starts to serve the list, and returns how long it is.
    pub fn begin_service(&mut self) -> usize {
        self.has_fresh_work = false;
        self.scheduled.len()
    }

    pub fn next_scheduled(&mut self) -> Option<Peer> {
        let peer = self.scheduled.pop_front()?;
        self.marks(peer).remove(Marks::SCHEDULED);
        Some(peer)
    }

    /// Has the timers look at the peer's connection. Returns false if they do already.
    pub fn watch(&mut self, peer: Peer) -> bool {
        let is_new = self.get(peer).is_some() && self.mark(peer, Marks::WATCHED);
        if is_new {
            self.watched.push_back(peer);
        }
        is_new
    }

    pub fn watched(&self) -> usize {
        self.watched.len()
    }

    pub fn next_watched(&mut self) -> Option<Peer> {
        let peer = self.watched.pop_front()?;
        self.marks(peer).remove(Marks::WATCHED);
        Some(peer)
    }

    /// Notes that the caller has added the peer, so that it is kept.
    pub fn keep(&mut self, peer: Peer) {
        let marks = self.marks(peer);
        marks.insert(Marks::ADDED);
        marks.remove(Marks::REMOVED);
        if let Some(connection) = self.get_mut(peer) {
            connection.leaves_by = None;
        }
    }

    pub fn has_had_link(&self, peer: Peer) -> bool {
        let entry = self.entries.get(peer.0 as usize);
        entry.is_some_and(|it| it.marks.contains(Marks::HAD_LINK))
    }

    /// Whether the caller has removed it, and its connection has ended.
    pub fn is_gone(&self, peer: Peer) -> bool {
        self.entries[peer.0 as usize].marks.contains(Marks::REMOVED) && self.get(peer).is_none()
    }

    pub fn is_added(&self, peer: Peer) -> bool {
        self.entries[peer.0 as usize].marks.contains(Marks::ADDED)
    }

    /// Notes that the caller has removed the peer. Its connection may last until `deadline` for the
    /// sake of unfinished operations.
    pub fn remove(&mut self, peer: Peer, deadline: Instant) {
        let marks = self.marks(peer);
        marks.remove(Marks::ADDED);
        marks.insert(Marks::REMOVED);
        match self.get_mut(peer) {
            Some(connection) => connection.leaves_by = Some(deadline),
            None => self.retire_if_unwanted(peer, false),
        }
    }

    fn retire_if_unwanted(&mut self, peer: Peer, forgets_callers: bool) {
        let marks = *self.marks(peer);
        let is_unwanted =
            marks.contains(Marks::REMOVED) || (forgets_callers && !marks.contains(Marks::ADDED));
        // With no memory to note it in, it is simply remembered.
        if is_unwanted
            && !marks.contains(Marks::RETIRED)
            && try_push(&mut self.retired, peer).is_ok()
        {
            self.mark(peer, Marks::RETIRED);
        }
    }

    /// Whether enough peers have retired to be worth a search of `steps` for what names them.
    pub fn is_time_to_forget(&self, steps: impl FnOnce() -> usize) -> bool {
        self.free.is_empty()
            && self.retired.len() > self.still_named
            && self.retired.len() > 2 * self.still_named + steps() / 16
    }

    /// Frees the numbers of the retired peers, but for those that `each_named` visits.
    pub fn forget_retired(&mut self, each_named: impl FnOnce(&mut dyn FnMut(Peer))) {
        if self.free.try_reserve(self.retired.len()).is_err() {
            return;
        }
        each_named(&mut |peer| {
            let entry = self.entries.get_mut(peer.0 as usize);
            if let Some(entry) = entry.filter(|it| it.marks.contains(Marks::RETIRED)) {
                entry.marks.insert(Marks::NAMED);
            }
        });
        self.retired.retain(|peer| {
            let entry = &mut self.entries[peer.0 as usize];
            let is_held = entry
                .marks
                .intersects(Marks::NAMED | Marks::SCHEDULED | Marks::WATCHED);
            entry.marks.remove(Marks::NAMED);
            if entry.marks.contains(Marks::ADDED) || self.connections[peer.0 as usize].is_some() {
                entry.marks.remove(Marks::RETIRED);
                return false;
            }
            if !is_held {
                let hash = fold(entry.address.id(), 0);
                if let Ok(found) = self.by_id.find_entry(hash, |index| *index == peer.0) {
                    found.remove();
                }
                entry.marks = Marks::FORGOTTEN;
                entry.failure = None;
                entry.story = None;
                self.free.push(*peer);
            }
            is_held
        });
        self.still_named = self.retired.len();
    }
}
