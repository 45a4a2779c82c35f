//! The receives that wait for one source, or for any.
//!
//! There is a hash table for each mask in use. Its chains run through the records of the receives
//! themselves, oldest first, so a receive is linked once and unlinked where it is found.

use alloc::collections::BinaryHeap;
use alloc::vec::Vec;
use core::cmp::Reverse;

use super::pattern::{count_step, hash};
use crate::envelope::Key;
use crate::memory::{try_push, try_vec};
use crate::slab::{List, Slab, is_oversized};
use crate::{ErrorKind, Result};

const FEWEST_CHAINS: usize = 4;

/// The record of a receive, as matching sees it.
pub(crate) trait PostedNode {
    fn key(&self) -> Key;
    /// Lower for a receive that was posted earlier.
    fn order(&self) -> u64;
}

struct Table {
    mask: u128,
    /// A power of two of them, and at least as many as there are receives.
    chains: Vec<List>,
    len: usize,
}

/// A receive, and where it is linked.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub index: u32,
    table: usize,
    chain: usize,
}

/// Like [`Found`], for a receive that is unlinked with no second look-up.
pub(crate) struct Hit<'a> {
    pub index: u32,
    chain: &'a mut List,
    lens: [&'a mut usize; 2],
}

impl<'a> Hit<'a> {
    /// Stops counting the receive. Returns the chain to unlink it from, and whether it was the last.
    #[inline(always)]
    pub fn take(self) -> (&'a mut List, bool) {
        let [in_table, in_all] = self.lens;
        *in_table -= 1;
        *in_all -= 1;
        (self.chain, *in_all == 0)
    }
}

#[derive(Default)]
pub(crate) struct Posted {
    /// An empty one is taken over by the next new mask.
    tables: Vec<Table>,
    len: usize,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether table 0 is the one for `mask`, and has room. That is the usual case.
    #[inline(always)]
    pub fn is_ready_for(&self, mask: u128) -> bool {
        let first = self.tables.first();
        first.is_some_and(|it| it.mask == mask && it.len < it.chains.len())
    }

    /// Adds a receive to a slab that has room and to table 0, which is ready. Returns its ticket.
    #[inline(always)]
    pub fn insert<N>(&mut self, nodes: &mut Slab<N>, key: Key, node: N) -> u64 {
        let table = &mut self.tables[0];
        let chain = table.chain_of(key);
        let chain = &mut table.chains[chain];
        table.len += 1;
        self.len += 1;
        chain.insert(nodes, node)
    }

    /// The oldest receive that takes this key, if all are in table 0; the outer `None` if not.
    #[inline(always)]
    pub fn find_quickly<N: PostedNode>(
        &mut self,
        nodes: &Slab<N>,
        key: Key,
    ) -> Option<Option<Hit<'_>>> {
        let table = self.tables.first_mut().filter(|it| it.len == self.len)?;
        let found = table.find(nodes, key, 0);
        Some(found.map(|Found { index, chain, .. }| Hit {
            index,
            chain: &mut table.chains[chain],
            lens: [&mut table.len, &mut self.len],
        }))
    }

    /// The table for `mask`, with room for one more receive.
    pub fn prepare_table<N: PostedNode>(&mut self, nodes: &mut Slab<N>, mask: u128) -> Result<u16> {
        let tables = &mut self.tables;
        let known = tables.iter().position(|table| table.mask == mask);
        let unused = || tables.iter().position(|table| table.len == 0);
        let place = known.or_else(unused).unwrap_or(tables.len());
        let number = u16::try_from(place).map_err(|_| ErrorKind::OutOfMemory)?;
        if place == tables.len() {
            let chains = try_vec(List::default(), FEWEST_CHAINS)?;
            try_push(
                tables,
                Table {
                    mask,
                    chains,
                    len: 0,
                },
            )?;
        }
        let table = &mut tables[place];
        table.mask = mask;
        if table.len == table.chains.len() {
            table.rehash(nodes, 4 * table.len)?;
        }
        Ok(number)
    }

    /// Links a receive into a table that has room.
    #[inline(always)]
    pub fn push<N>(&mut self, nodes: &mut Slab<N>, table: u16, key: Key, index: u32) {
        let table = &mut self.tables[usize::from(table)];
        let chain = table.chain_of(key);
        table.len += 1;
        self.len += 1;
        table.chains[chain].push(nodes, index);
    }

    /// The oldest receive that takes a message with this key.
    pub fn find<N: PostedNode>(&self, nodes: &Slab<N>, key: Key) -> Option<Found> {
        let tables = self.tables.iter().enumerate();
        tables
            .filter(|(_, table)| table.len > 0)
            .filter_map(|(place, table)| table.find(nodes, key, place))
            .min_by_key(|found| nodes[found.index].order())
    }

    /// Where the receive `index` is linked, given the table that it was pushed to.
    pub fn locate<N: PostedNode>(&self, nodes: &Slab<N>, table: u16, index: u32) -> Found {
        let table = usize::from(table);
        let chain = self.tables[table].chain_of(nodes[index].key());
        Found {
            index,
            table,
            chain,
        }
    }

    #[inline(always)]
    pub fn unlink<N>(&mut self, nodes: &mut Slab<N>, found: Found) {
        let table = &mut self.tables[found.table];
        table.len -= 1;
        self.len -= 1;
        table.chains[found.chain].unlink(nodes, found.index);
    }

    /// Unlinks every receive, and returns them in a list, oldest first if there is memory to sort.
    pub fn drain<N: PostedNode>(&mut self, nodes: &mut Slab<N>) -> List {
        let (mut all, mut by_age) = (List::default(), BinaryHeap::new());
        let can_sort = by_age.try_reserve_exact(self.len).is_ok();
        let tables = core::mem::take(self).tables;
        for mut chain in tables.into_iter().flat_map(|table| table.chains) {
            while let Some(index) = chain.pop(nodes) {
                if can_sort {
                    by_age.push(Reverse((nodes[index].order(), index)));
                } else {
                    all.push(nodes, index);
                }
            }
        }
        while let Some(Reverse((_, index))) = by_age.pop() {
            all.push(nodes, index);
        }
        all
    }

    /// Shrinks the tables that a burst has left large.
    pub fn trim<N: PostedNode>(&mut self, nodes: &mut Slab<N>) {
        for table in &mut self.tables {
            if is_oversized(table.len, table.chains.len()) {
                // Without memory for a smaller table, the large one stays.
                let _ = table.rehash(nodes, 2 * table.len);
            }
        }
    }
}

impl Table {
    #[inline(always)]
    fn chain_of(&self, key: Key) -> usize {
        hash(key.0 & self.mask, 0) & self.chains.len().wrapping_sub(1)
    }

    #[inline(always)]
    fn find<N: PostedNode>(&self, nodes: &Slab<N>, key: Key, table: usize) -> Option<Found> {
        let chain = self.chain_of(key);
        let mut next = self.chains.get(chain)?.first();
        while let Some(index) = next {
            count_step();
            if (nodes.get(index)?.key().0 ^ key.0) & self.mask == 0 {
                return Some(Found {
                    index,
                    table,
                    chain,
                });
            }
            next = nodes.next(index);
        }
        None
    }

    /// Receives with equal keys share a chain before and after, so they keep their order.
    #[cold]
    fn rehash<N: PostedNode>(&mut self, nodes: &mut Slab<N>, chains: usize) -> Result<()> {
        let chains = try_vec(
            List::default(),
            chains.next_power_of_two().max(FEWEST_CHAINS),
        )?;
        for mut old in core::mem::replace(&mut self.chains, chains) {
            while let Some(index) = old.pop(nodes) {
                let chain = self.chain_of(nodes[index].key());
                self.chains[chain].push(nodes, index);
            }
        }
        Ok(())
    }
}
