//! The receives that wait for one source, or for any.
//!
//! There is a hash table for each mask in use. Its chains run through the records of the receives
//! themselves, oldest first, so a receive is linked once and unlinked where it is found.

use alloc::collections::BinaryHeap;
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::iter::once;

use super::pattern::{count_step, hash};
use crate::envelope::Key;
use crate::memory::{HAS_ROOM_FOR_CODE, try_push, try_vec};
use crate::slab::{List, Slab, Vacancy, is_oversized};
use crate::{ErrorKind, Filter, Result};

const FEWEST_CHAINS: usize = 4;

/// The record of a receive, as matching sees it.
pub(crate) trait PostedNode {
    /// `None` if it is in no table.
    fn key(&self) -> Option<Key>;
    /// Lower for a receive that was posted earlier.
    fn order(&self) -> u64;
}

/// The receives that have one mask.
#[derive(Default)]
pub(crate) struct Table {
    mask: u128,
    /// None or a power of two of them, and at least as many as there are receives.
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

/// A chain of a table, to change with no second look-up.
pub(crate) struct Chain<'a> {
    list: &'a mut List,
    table_len: &'a mut usize,
}

impl Chain<'_> {
    /// Adds a receive, and returns its ticket.
    #[inline(always)]
    pub fn insert<N>(self, vacancy: Vacancy<'_, N>, make: impl FnOnce() -> N) -> u64 {
        let ticket = self.list.insert(vacancy, make);
        *self.table_len += 1;
        ticket
    }

    /// Stops counting one receive, and returns the list to unlink it from.
    #[inline(always)]
    pub fn leave(&mut self) -> &mut List {
        *self.table_len -= 1;
        self.list
    }
}

#[derive(Default)]
pub(crate) struct Posted {
    /// Table 0. Most programs use one mask, so it is not behind a pointer.
    first: Table,
    /// How many receives the other tables have.
    in_others: usize,
    /// An empty table is taken over by the next new mask.
    others: Vec<Table>,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.len | self.in_others == 0
    }

    /// The chain for a new receive, if table 0 has its mask and room. That is the usual case.
    #[inline(always)]
    pub fn chain_for(&mut self, filter: Filter) -> Option<Chain<'_>> {
        let table = &mut self.first;
        if table.mask != filter.mask || table.len >= table.chains.len() {
            return None;
        }
        table.chain(filter.key)
    }

    /// Table 0, if no other has a receive.
    #[inline(always)]
    pub fn only_table(&mut self) -> Option<&mut Table> {
        (self.in_others == 0).then_some(&mut self.first)
    }

    fn tables(&self) -> impl Iterator<Item = &Table> {
        once(&self.first).chain(&self.others)
    }

    /// The mask of the receives that were pushed to this table.
    pub fn mask_of(&self, table: u16) -> Option<u128> {
        Some(self.tables().nth(table.into())?.mask)
    }

    fn table(&mut self, place: usize) -> &mut Table {
        match place {
            0 => &mut self.first,
            _ => &mut self.others[place - 1],
        }
    }

    /// The table for `mask`, with room for one more receive.
    pub fn prepare_table<N: PostedNode>(&mut self, nodes: &mut Slab<N>, mask: u128) -> Result<u16> {
        let known = self.tables().position(|table| table.mask == mask);
        let unused = || self.tables().position(|table| table.len == 0);
        let place = known.or_else(unused).unwrap_or(1 + self.others.len());
        let number = u16::try_from(place).map_err(|_| ErrorKind::OutOfMemory)?;
        if place > self.others.len() {
            try_push(&mut self.others, Table::default())?;
        }
        let table = self.table(place);
        table.mask = mask;
        if table.len == table.chains.len() {
            table.rehash(nodes, 4 * table.len)?;
        }
        Ok(number)
    }

    /// Links a receive into a table that has room.
    pub fn push<N>(&mut self, nodes: &mut Slab<N>, table: u16, key: Key, index: u32) {
        self.in_others += usize::from(table > 0);
        let table = self.table(table.into());
        let chain = table.chain_of(key);
        table.len += 1;
        table.chains[chain].push(nodes, index);
    }

    /// The oldest receive that takes a message with this key.
    pub fn find<N: PostedNode>(&self, nodes: &Slab<N>, key: Key) -> Option<Found> {
        let tables = self.tables().enumerate();
        tables
            .filter(|(_, table)| table.len > 0)
            .filter_map(|(place, table)| table.find(nodes, key, place))
            .min_by_key(|found| nodes[found.index].order())
    }

    /// Where the receive `index` is linked, given the table that it was pushed to.
    pub fn locate<N: PostedNode>(&mut self, nodes: &Slab<N>, table: u16, index: u32) -> Found {
        let table = usize::from(table);
        let chain = self
            .table(table)
            .chain_of(nodes[index].key().unwrap_or_default());
        Found {
            index,
            table,
            chain,
        }
    }

    pub fn mask_at(&mut self, found: Found) -> u128 {
        self.table(found.table).mask
    }

    pub fn unlink<N>(&mut self, nodes: &mut Slab<N>, found: Found) {
        self.in_others -= usize::from(found.table > 0);
        let table = self.table(found.table);
        table.len -= 1;
        table.chains[found.chain].unlink(nodes, found.index);
    }

    /// Unlinks every receive, and returns them in a list, oldest first if there is room to sort.
    pub fn drain<N: PostedNode>(&mut self, nodes: &mut Slab<N>) -> List {
        let (mut all, mut by_age) = (List::default(), BinaryHeap::new());
        let len = self.first.len + self.in_others;
        let can_sort = HAS_ROOM_FOR_CODE && by_age.try_reserve_exact(len).is_ok();
        let Self { first, others, .. } = core::mem::take(self);
        for mut chain in once(first).chain(others).flat_map(|table| table.chains) {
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
        for table in once(&mut self.first).chain(&mut self.others) {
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
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn chain(&mut self, key: Key) -> Option<Chain<'_>> {
        let chain = self.chain_of(key);
        let (list, table_len) = (self.chains.get_mut(chain)?, &mut self.len);
        Some(Chain { list, table_len })
    }

    /// The oldest receive that takes this key, and its chain.
    #[inline(always)]
    pub fn oldest<N: PostedNode>(&mut self, nodes: &Slab<N>, key: Key) -> Option<(u32, Chain<'_>)> {
        let (mask, chain) = (self.mask, self.chain(key)?);
        Some((chain.list.find(nodes, taking(key, mask))?, chain))
    }

    /// Takes that receive out, with no drop, if `take` gives something for it.
    #[inline(always)]
    pub fn take_oldest<N: PostedNode, R>(
        &mut self,
        nodes: &mut Slab<N>,
        key: Key,
        take: impl FnOnce(&N) -> Option<R>,
    ) -> Option<R> {
        let (mask, chain) = (self.mask, self.chain(key)?);
        let taken = chain.list.take_first(nodes, taking(key, mask), take)?;
        *chain.table_len -= 1;
        Some(taken)
    }

    fn find<N: PostedNode>(&self, nodes: &Slab<N>, key: Key, table: usize) -> Option<Found> {
        let chain = self.chain_of(key);
        let index = self
            .chains
            .get(chain)?
            .find(nodes, taking(key, self.mask))?;
        Some(Found {
            index,
            table,
            chain,
        })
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
                let chain = self.chain_of(nodes[index].key().unwrap_or_default());
                self.chains[chain].push(nodes, index);
            }
        }
        Ok(())
    }
}

/// Tells the receives that take `key` under `mask`.
#[inline(always)]
fn taking<N: PostedNode>(key: Key, mask: u128) -> impl Fn(&N) -> Option<bool> {
    #[inline(always)]
    move |node| {
        count_step();
        Some((node.key()?.0 ^ key.0) & mask == 0)
    }
}
