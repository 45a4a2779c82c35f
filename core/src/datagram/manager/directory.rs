//! The local endpoints that one manager answers for.

use alloc::vec::Vec;
use core::ops::Range;

use crate::{Address, Result, error};

pub(super) struct Directory {
    /// In order of id.
    bound: Vec<Address>,
    next_id: u64,
}

impl Directory {
    pub fn new(seed: u64) -> Self {
        Self {
            bound: Vec::new(),
            // The lower half leaves room for any number of ranges.
            next_id: seed >> 1,
        }
    }

    pub fn reserve(&mut self, count: u32) -> Range<u64> {
        let mut start = self.next_id;
        for id in self.bound.iter().map(Address::id) {
            if (start..start + u64::from(count)).contains(&id) {
                start = id + 1;
            }
        }
        self.next_id = start + u64::from(count);
        start..self.next_id
    }

    pub fn bind(&mut self, local: &Address) -> Result<()> {
        let Err(place) = self.search(local.id()) else {
            return Err(error!(Invalid, "{local:?} is bound already"));
        };
        self.bound.try_reserve(1)?;
        self.bound.insert(place, *local);
        Ok(())
    }

    pub fn unbind(&mut self, id: u64) {
        self.bound.retain(|local| local.id() != id);
    }

    pub fn get(&self, id: u64) -> Option<&Address> {
        self.bound.get(self.search(id).ok()?)
    }

    pub fn any(&self) -> Option<&Address> {
        self.bound.first()
    }

    fn search(&self, id: u64) -> Result<usize, usize> {
        self.bound.binary_search_by_key(&id, Address::id)
    }
}
