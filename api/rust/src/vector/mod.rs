//! Address vectors: numbered lists of addresses, private or shared between processes.

mod slot;
mod storage;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use tagwire_core::{Address, Result, error};

use storage::Storage;

/// Gives addresses small numbers that mean the same to every endpoint that uses the vector.
///
/// An address takes the lowest free index, so the vector serves as a table of ranks as well as a
/// map from handles. An entry costs its 56 bytes and opens no connection.
///
/// ```
/// # fn example(address: tagwire::Address) -> tagwire::Result<()> {
/// let mut vector = tagwire::AddressVector::new();
/// let index = vector.insert(&address)?;
/// assert_eq!(vector.get(index), Some(address));
/// assert_eq!(vector.find(&address)?, Some(index));
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
pub struct AddressVector {
    storage: Storage,
    /// Made by the first [`find`](Self::find), since most vectors never see one.
    reverse: Option<Reverse>,
}

/// The indices of each endpoint id, as of a number of changes.
struct Reverse {
    indices: BTreeSet<(u64, usize)>,
    changes: u64,
}

impl AddressVector {
    /// An empty vector that grows as needed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens this user's vector called `name` on this host, or creates it with room for `capacity`
    /// addresses. The name lasts as long as the vector that created it, and the entries as long
    /// as any that is open. No file is involved.
    pub fn shared(name: &str, capacity: usize) -> Result<Self> {
        Storage::shared(name, Some(capacity)).map(Self::over)
    }

    /// Opens, for reading only, a vector that another has created with [`shared`](Self::shared).
    pub fn shared_read_only(name: &str) -> Result<Self> {
        Storage::shared(name, None).map(Self::over)
    }

    fn over(storage: Storage) -> Self {
        Self {
            storage,
            reverse: None,
        }
    }

    /// How many addresses a shared vector can hold; `None` for a private one.
    pub fn limit(&self) -> Option<usize> {
        self.storage.limit()
    }

    /// Adds an address, even one that is there already, and returns its index.
    pub fn insert(&mut self, address: &Address) -> Result<usize> {
        self.storage.check_writable()?;
        let start = self.storage.header().search_from.load(Relaxed);
        let mut index = start;
        while !self.storage.slot_or_grow(index)?.fill(address) {
            index += 1;
        }
        let header = self.storage.header();
        header.end.fetch_max(index + 1, Relaxed);
        // If this fails, a removal has lowered the mark meanwhile.
        let _ = header
            .search_from
            .compare_exchange(start, index + 1, Relaxed, Relaxed);
        self.note_change(|indices| indices.insert((address.id(), index)));
        Ok(index)
    }

    /// Removes an entry and returns its address. The other entries keep their indices.
    pub fn remove(&mut self, index: usize) -> Result<Address> {
        self.storage.check_writable()?;
        let address = self.storage.slots().get(index).and_then(|slot| slot.take());
        let address =
            address.ok_or_else(|| error!(Invalid, "the address vector has no entry {index}"))?;
        let header = self.storage.header();
        header.search_from.fetch_min(index, Relaxed);
        self.note_change(|indices| indices.remove(&(address.id(), index)));
        Ok(address)
    }

    /// Counts a change, and applies it to the reverse index if that is up to date.
    fn note_change(&mut self, apply: impl FnOnce(&mut BTreeSet<(u64, usize)>) -> bool) {
        let before = self.storage.header().changes.fetch_add(1, AcqRel);
        if let Some(reverse) = self
            .reverse
            .as_mut()
            .filter(|reverse| reverse.changes == before)
        {
            apply(&mut reverse.indices);
            reverse.changes += 1;
        }
    }

    /// The address at `index`.
    pub fn get(&self, index: usize) -> Option<Address> {
        self.storage.slots().get(index)?.get()
    }

    /// The lowest index of the endpoint that has `address`. The first call, and the first after
    /// another process's change, reads the whole vector.
    pub fn find(&mut self, address: &Address) -> Result<Option<usize>> {
        let changes = self.storage.header().changes.load(Acquire);
        let reverse = match self.reverse.take() {
            Some(reverse) if reverse.changes == changes => reverse,
            _ => {
                let indices = self
                    .iter()
                    .map(|(index, address)| (address.id(), index))
                    .collect();
                Reverse { indices, changes }
            }
        };
        let (indices, id) = (&self.reverse.insert(reverse).indices, address.id());
        let lowest = indices.range((id, 0)..=(id, usize::MAX)).next();
        Ok(lowest.map(|(_, index)| *index))
    }

    /// Every entry, in the order of their indices.
    pub fn iter(&self) -> impl Iterator<Item = (usize, Address)> {
        let end = self.storage.header().end.load(Relaxed);
        let slots = self.storage.slots().iter().take(end).enumerate();
        slots.filter_map(|(index, slot)| Some((index, slot.get()?)))
    }
}

impl fmt::Debug for AddressVector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
