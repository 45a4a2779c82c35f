//! Values named by small numbers, and lists threaded through them.

use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

use crate::{ErrorKind, Result};

const NONE: u32 = u32::MAX;

/// The links share a cache line with the start of the value.
#[repr(C)]
struct Slot<T> {
    generation: u32,
    previous: u32,
    /// The next entry of its list, or the next free slot.
    next: u32,
    value: Option<T>,
}

impl<T> Slot<T> {
    /// Frees the slot `index` with no drop, and returns its neighbours on its list.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn forget(&mut self, free: &mut u32, index: u32) -> (u32, u32) {
        core::mem::forget(self.value.take());
        self.generation = self.generation.wrapping_add(1);
        let next = core::mem::replace(&mut self.next, core::mem::replace(free, index));
        (self.previous, next)
    }
}

/// A table that reuses its slots, so that the steady state allocates nothing. Entries are known by
/// index alone, which growth never changes. Indexing with `[]` is for indices that we kept
/// ourselves; one from a peer or a caller goes through [`get`](Self::get) or [`find`](Self::find).
pub struct Slab<T> {
    slots: Vec<Slot<T>>,
    free: u32,
    len: u32,
    /// The generation of new slots, which is past that of any that were trimmed away.
    first_generation: u32,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: NONE,
            len: 0,
            first_generation: 0,
        }
    }
}

impl<T> Slab<T> {
    /// The number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether there is no entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// One more than the largest index ever used.
    pub fn bound(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Makes sure that the next insertion cannot fail.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.has_room() { Ok(()) } else { self.grow() }
    }

    #[cold]
    fn grow(&mut self) -> Result<()> {
        // The engine's tickets use the two bits above an index.
        if self.bound() == 1 << 30 {
            return Err(ErrorKind::OutOfMemory.into());
        }
        if self.slots.len() == self.slots.capacity() {
            self.slots.try_reserve_exact(growth(self.slots.len()))?;
        }
        self.free = self.bound();
        self.slots.push(Slot {
            value: None,
            generation: self.first_generation,
            previous: NONE,
            next: NONE,
        });
        Ok(())
    }

    /// Whether a burst has left it far larger than its entries need.
    pub fn is_oversized(&self) -> bool {
        is_oversized(self.len(), self.slots.capacity())
    }

    /// Gives back the slots behind the last entry, and has new entries take the lowest ones, so
    /// that the next trim can give back more.
    pub fn trim(&mut self) {
        while let Some(slot) = self.slots.pop_if(|slot| slot.value.is_none()) {
            self.first_generation = self.first_generation.max(slot.generation);
        }
        self.free = NONE;
        for (index, slot) in self.slots.iter_mut().enumerate().rev() {
            if slot.value.is_none() {
                slot.next = core::mem::replace(&mut self.free, index as u32);
            }
        }
        let mut smaller = Vec::new();
        if 2 * self.slots.len() < self.slots.capacity()
            && smaller.try_reserve_exact(self.slots.len()).is_ok()
        {
            smaller.append(&mut self.slots);
            self.slots = smaller;
        }
    }

    /// Whether the next insertion needs no allocation.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        (self.free as usize) < self.slots.len()
    }

    /// The slot of the next entry, if that needs no allocation.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn vacancy(&mut self) -> Option<Vacancy<'_, T>> {
        self.has_room().then_some(Vacancy {
            index: self.free,
            slots: &mut self.slots,
            free: &mut self.free,
            len: &mut self.len,
        })
    }

    /// Adds an entry and returns its index.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Result<u32> {
        self.insert_with(|| value)
    }

    /// Like [`insert`](Self::insert), but builds the entry in its slot, which saves a copy.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> Result<u32> {
        self.reserve()?;
        let index = self.free;
        let slot = &mut self.slots[index as usize];
        self.free = slot.next;
        self.len += 1;
        // A free slot holds nothing, so there is nothing to drop.
        core::mem::forget(slot.value.replace(make()));
        Ok(index)
    }

    /// Takes an entry out. It must be on no list.
    #[inline(always)]
    pub fn remove(&mut self, index: u32) -> Option<T> {
        self.vacate(index)?.take()
    }

    /// Like [`remove`](Self::remove), but drops the entry in its slot, which saves a copy.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn delete(&mut self, index: u32) {
        if let Some(value) = self.vacate(index) {
            *value = None;
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn vacate(&mut self, index: u32) -> Option<&mut Option<T>> {
        let slot = self
            .slots
            .get_mut(index as usize)
            .filter(|slot| slot.value.is_some())?;
        slot.generation = slot.generation.wrapping_add(1);
        slot.next = core::mem::replace(&mut self.free, index);
        self.len -= 1;
        Some(&mut slot.value)
    }

    /// The entry at `index`, if there is one.
    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.slots.get(index as usize)?.value.as_ref()
    }

    /// The entry at `index`, if there is one.
    #[inline(always)]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.slots.get_mut(index as usize)?.value.as_mut()
    }

    /// A name for the entry at `index` that a later entry in its slot does not share.
    #[inline(always)]
    pub fn ticket(&self, index: u32) -> u64 {
        ticket(self.slots[index as usize].generation, index)
    }

    /// The ticket of an entry that is removed as soon as it is added, if there is room for one.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn spend_ticket(&mut self) -> Option<u64> {
        let slot = self.slots.get_mut(self.free as usize)?;
        let spent = ticket(slot.generation, self.free);
        slot.generation = slot.generation.wrapping_add(1);
        Some(spent)
    }

    /// The index that `ticket` names, if that entry is still here.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn find(&self, ticket: u64) -> Option<u32> {
        let slot = self.slots.get(ticket as u32 as usize)?;
        (slot.generation == (ticket >> 32) as u32 && slot.value.is_some()).then_some(ticket as u32)
    }

    /// Every entry, with its index.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..)
            .zip(&self.slots)
            .filter_map(|(index, slot)| Some((index, slot.value.as_ref()?)))
    }

    /// Every entry, with its index.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        (0..)
            .zip(&mut self.slots)
            .filter_map(|(index, slot)| Some((index, slot.value.as_mut()?)))
    }

    /// The entry that follows `index` on its list.
    #[inline(always)]
    pub fn next(&self, index: u32) -> Option<u32> {
        some(self.slots[index as usize].next)
    }

    /// `first`, and the entries that follow it on its list.
    #[inline]
    pub fn onward(&self, first: Option<u32>) -> impl Iterator<Item = u32> {
        core::iter::successors(first, |index| self.next(*index))
    }
}

/// A free slot. Its slab's fields are read once, since the compiler would again after each store.
pub(crate) struct Vacancy<'a, T> {
    index: u32,
    slots: &'a mut [Slot<T>],
    free: &'a mut u32,
    len: &'a mut u32,
}

/// How many items a full table grows by. Doubling a huge one could take more than the process has.
pub(crate) fn growth(len: usize) -> usize {
    len.clamp(4, 1 << 16).max(len / 8)
}

/// Whether a table with room for `capacity` items is worth shrinking. Small ones never are, so that
/// the steady state allocates nothing.
pub(crate) fn is_oversized(len: usize, capacity: usize) -> bool {
    capacity > 8192 && len < capacity / 8
}

#[inline(always)]
fn ticket(generation: u32, index: u32) -> u64 {
    u64::from(generation) << 32 | u64::from(index)
}

#[inline(always)]
fn some(index: u32) -> Option<u32> {
    (index != NONE).then_some(index)
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u32) -> &T {
        self.get(index).expect("a live slab entry")
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.get_mut(index).expect("a live slab entry")
    }
}

/// A queue of the entries of one [`Slab`]. An entry is on at most one list.
#[derive(Clone, Debug)]
pub struct List {
    head: u32,
    tail: u32,
}

impl Default for List {
    fn default() -> Self {
        Self {
            head: NONE,
            tail: NONE,
        }
    }
}

impl List {
    /// The oldest entry.
    #[inline(always)]
    pub fn first(&self) -> Option<u32> {
        some(self.head)
    }

    /// Whether there is no entry.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == NONE
    }

    /// The entries, oldest first.
    #[inline]
    pub fn iter<'a, T>(&self, slab: &'a Slab<T>) -> impl Iterator<Item = u32> + use<'a, T> {
        slab.onward(self.first())
    }

    /// The oldest entry that `is_it` picks. The search ends if that gives `None`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn find<T>(
        &self,
        slab: &Slab<T>,
        is_it: impl Fn(&T) -> Option<bool>,
    ) -> Option<u32> {
        let mut index = self.head;
        loop {
            let slot = slab.slots.get(index as usize)?;
            if is_it(slot.value.as_ref()?)? {
                return Some(index);
            }
            index = slot.next;
        }
    }

    /// Like [`find`](Self::find), and if `take` gives something for that entry, does as
    /// [`unlink_and_forget`](Self::unlink_and_forget).
    #[inline(always)]
    pub(crate) fn take_first<T, R>(
        &mut self,
        slab: &mut Slab<T>,
        is_it: impl Fn(&T) -> Option<bool>,
        take: impl FnOnce(&T) -> Option<R>,
    ) -> Option<R> {
        let (slots, mut index) = (&mut slab.slots[..], self.head);
        loop {
            let slot = slots.get_mut(index as usize)?;
            let value = slot.value.as_ref()?;
            if is_it(value)? {
                let taken = take(value)?;
                let (previous, next) = slot.forget(&mut slab.free, index);
                slab.len -= 1;
                self.join(slots, previous, next);
                return Some(taken);
            }
            core::hint::cold_path();
            index = slot.next;
        }
    }

    /// Appends an entry.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn push<T>(&mut self, slab: &mut Slab<T>, index: u32) {
        let slot = &mut slab.slots[index as usize];
        (slot.previous, slot.next) = (self.tail, NONE);
        match slab.slots.get_mut(self.tail as usize) {
            Some(tail) => tail.next = index,
            None => self.head = index,
        }
        self.tail = index;
    }

    /// Links an entry in ahead of `next`, which is on this list.
    pub(crate) fn insert_before<T>(&mut self, slab: &mut Slab<T>, index: u32, next: u32) {
        let previous = slab.slots[next as usize].previous;
        self.join(&mut slab.slots, previous, index);
        self.join(&mut slab.slots, index, next);
    }

    /// Makes an entry the oldest.
    pub(crate) fn push_front<T>(&mut self, slab: &mut Slab<T>, index: u32) {
        let (slots, second) = (&mut slab.slots[..], self.head);
        self.join(slots, NONE, index);
        self.join(slots, index, second);
    }

    /// Takes an entry of this list off it.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn unlink<T>(&mut self, slab: &mut Slab<T>, index: u32) {
        let Slot { previous, next, .. } = slab.slots[index as usize];
        self.join(&mut slab.slots, previous, next);
    }

    /// Takes an entry of this list off it and out of the slab, and returns what its ticket was. The
    /// entry is not dropped, so it should own nothing.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn unlink_and_forget<T>(&mut self, slab: &mut Slab<T>, index: u32) -> u64 {
        let slots = &mut slab.slots[..];
        let slot = &mut slots[index as usize];
        let generation = slot.generation;
        let (previous, next) = slot.forget(&mut slab.free, index);
        slab.len -= 1;
        self.join(slots, previous, next);
        ticket(generation, index)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn join<T>(&mut self, slots: &mut [Slot<T>], previous: u32, next: u32) {
        match slots.get_mut(previous as usize) {
            Some(slot) => slot.next = next,
            None => self.head = next,
        }
        match slots.get_mut(next as usize) {
            Some(slot) => slot.previous = previous,
            None => self.tail = previous,
        }
    }

    /// Adds an entry to a slab and to this list, and returns its ticket.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn insert<T>(&mut self, vacancy: Vacancy<'_, T>, make: impl FnOnce() -> T) -> u64 {
        let (slots, index, previous) = (vacancy.slots, vacancy.index, self.tail);
        let slot = &mut slots[index as usize];
        // A free slot holds nothing, so there is nothing to drop.
        core::mem::forget(slot.value.replace(make()));
        *vacancy.free = core::mem::replace(&mut slot.next, NONE);
        *vacancy.len += 1;
        slot.previous = previous;
        let ticket = ticket(slot.generation, index);
        match slots.get_mut(previous as usize) {
            Some(tail) => tail.next = index,
            None => self.head = index,
        }
        self.tail = index;
        ticket
    }

    /// Takes the oldest entry off the list.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn pop<T>(&mut self, slab: &mut Slab<T>) -> Option<u32> {
        let index = self.first()?;
        self.unlink(slab, index);
        Some(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_never_names_a_later_entry_even_after_a_trim() {
        let mut slab = Slab::default();
        let indices: Vec<_> = (0..20_000).map(|n| slab.insert(n).unwrap()).collect();
        let tickets: Vec<_> = indices.iter().map(|index| slab.ticket(*index)).collect();
        indices[3..].iter().for_each(|index| slab.delete(*index));
        assert!(slab.is_oversized());
        slab.trim();
        assert_eq!((slab.bound(), slab.is_oversized()), (3, false));
        (0..20_000).for_each(|n| _ = slab.insert(n).unwrap());
        let found: Vec<_> = tickets.iter().filter_map(|it| slab.find(*it)).collect();
        assert_eq!(found, [0, 1, 2]);
    }

    #[test]
    fn a_list_keeps_its_order_when_entries_leave_from_anywhere() {
        let (mut slab, mut list) = (Slab::default(), List::default());
        for n in 0..5 {
            let index = slab.insert(n).unwrap();
            list.push(&mut slab, index);
        }
        for index in [2, 0, 4] {
            list.unlink(&mut slab, index);
        }
        list.push(&mut slab, 0);
        assert_eq!(list.iter(&slab).collect::<Vec<_>>(), [1, 3, 0]);
    }
}
