//! What we know of one peer's regions, for our card to reach them.

use alloc::collections::VecDeque;

use hashbrown::HashTable;
use tagwire_core::Result;
use tagwire_core::device::Action;
use tagwire_core::hash::fold;

use super::Access;
use super::keys::Opened;
use super::side::extent;

#[derive(Clone, Copy)]
pub(super) enum Known {
    Asked,
    /// Only the stream reaches it, if it exists at all. We may ask again later.
    Closed,
    Open(Opened),
}

#[derive(Default)]
pub(super) struct PeerRegions {
    known: HashTable<(u64, Known)>,
    /// How many accesses have ended on this link.
    ended: u64,
    /// Withdrawn keys of the card, each with the count at which its last use has ended.
    withdrawn: VecDeque<(u64, u32)>,
}

fn hash(key: u64) -> u64 {
    fold(key, 0)
}

impl PeerRegions {
    pub fn get(&self, key: u64) -> Option<Known> {
        Some(self.known.find(hash(key), |it| it.0 == key)?.1)
    }

    /// Takes note that the peer is being asked about an unknown key.
    pub fn ask(&mut self, key: u64) -> Result<()> {
        self.known.try_reserve(1, |it| hash(it.0))?;
        (self.known).insert_unique(hash(key), (key, Known::Asked), |it| hash(it.0));
        Ok(())
    }

    pub fn answer(&mut self, key: u64, opened: Option<Opened>) {
        if let Some((_, known)) = self.known.find_mut(hash(key), |it| it.0 == key) {
            *known = opened.map_or(Known::Closed, Known::Open);
        }
    }

    /// `pending` accesses have not ended, and may use the card's `key`.
    pub fn withdraw(&mut self, region: u64, key: u32, pending: usize) -> Result<()> {
        let is_it =
            |it: &(u64, Known)| it.0 == region && matches!(it.1, Known::Open(it) if it.key == key);
        if let Ok(entry) = self.known.find_entry(hash(region), is_it) {
            entry.remove();
        }
        self.withdrawn.try_reserve(1)?;
        self.withdrawn.push_back((self.ended + pending as u64, key));
        Ok(())
    }

    pub fn count_ended(&mut self, accesses: usize) {
        self.ended += accesses as u64;
    }

    /// A withdrawn key that nothing uses any more.
    pub fn next_forgotten(&mut self) -> Option<u32> {
        Some(self.withdrawn.pop_front_if(|it| it.0 <= self.ended)?.1)
    }

    /// Forgets the answers, of which one has turned out to be stale.
    pub fn forget_all(&mut self) {
        self.known.retain(|it| matches!(it.1, Known::Asked));
    }

    /// Forgets the refusals, since the peer may have made such a region by now.
    pub fn forget_closed(&mut self) {
        self.known.retain(|it| !matches!(it.1, Known::Closed));
    }
}

impl Opened {
    /// Where the peer's card finds `address`, unless it would refuse the action.
    pub fn locate(&self, address: u64, action: Action) -> Option<u64> {
        let len = extent(action).1 as u64;
        let offset = address.checked_sub(self.base)?;
        let (needs, alignment) = match action {
            Action::Put(_) => (Access::REMOTE_WRITE, 1),
            Action::Get(_) => (Access::REMOTE_READ, 1),
            _ => (Access::REMOTE_ATOMIC, len),
        };
        let fits = len > 0 && offset.checked_add(len)? <= self.len && self.access.contains(needs);
        (fits.then(|| self.address + offset)).filter(|it| it.is_multiple_of(alignment))
    }
}
