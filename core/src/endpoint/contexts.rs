//! Finds a queue's operations by their context, for programs that cancel.

use alloc::vec::Vec;

use hashbrown::HashTable;

use crate::Result;
use crate::engine::OpId;
use crate::hash::fold;

/// It is not told when an operation ends: the id of one that has names nothing.
#[derive(Default)]
pub(super) struct Contexts {
    /// Each context, and the place in `ops` of its newest operation.
    newest: HashTable<(u64, usize)>,
    /// Each operation, and the place of the one before it with the same context.
    ops: Vec<(OpId, Option<usize>)>,
}

impl Contexts {
    /// How many operations were ever added.
    pub fn added(&self) -> usize {
        self.ops.len()
    }

    pub fn add(&mut self, context: u64, op: OpId) -> Result<()> {
        let hash = |entry: &(u64, usize)| fold(entry.0, 0);
        self.ops.try_reserve(1)?;
        self.newest.try_reserve(1, hash)?;
        let before = self.remove(context);
        let entry = (context, self.ops.len());
        self.newest.insert_unique(hash(&entry), entry, hash);
        self.ops.push((op, before));
        Ok(())
    }

    /// Forgets the operations with this context, and gives them, newest first.
    pub fn take(&mut self, context: u64) -> impl Iterator<Item = OpId> {
        let newest = self.remove(context);
        core::iter::successors(newest, |at| self.ops[*at].1).map(|at| self.ops[at].0)
    }

    fn remove(&mut self, context: u64) -> Option<usize> {
        let found = self
            .newest
            .find_entry(fold(context, 0), |it| it.0 == context);
        Some(found.ok()?.remove().0.1)
    }
}
