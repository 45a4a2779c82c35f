//! What a member gets from all the others, when it did not know how much that would be.

use alloc::vec::Vec;
use core::ops::Index;

/// One run of elements from each member, in the order of rank. `parts[rank]` is one of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts<T> {
    pub(super) values: Vec<T>,
    /// Where each part ends.
    pub(super) ends: Vec<usize>,
}

impl<T> Parts<T> {
    /// The part from this rank, if there is one.
    pub fn get(&self, rank: usize) -> Option<&[T]> {
        (rank < self.ends.len()).then(|| &self[rank])
    }

    /// Each part in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[T]> {
        (0..self.ends.len()).map(|rank| &self[rank])
    }

    /// All the parts, end to end.
    pub fn as_slice(&self) -> &[T] {
        &self.values
    }

    /// All the parts, end to end, without a copy.
    pub fn into_vec(self) -> Vec<T> {
        self.values
    }

    /// Where the part of this rank starts, in elements. The rank after the last gives the end.
    pub(super) fn start(ends: &[usize], rank: usize) -> usize {
        rank.checked_sub(1).map_or(0, |before| ends[before])
    }
}

impl<T> Default for Parts<T> {
    fn default() -> Self {
        let (values, ends) = (Vec::new(), Vec::new());
        Self { values, ends }
    }
}

impl<T> Index<usize> for Parts<T> {
    type Output = [T];

    fn index(&self, rank: usize) -> &[T] {
        &self.values[Self::start(&self.ends, rank)..self.ends[rank]]
    }
}
