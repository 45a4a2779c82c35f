//! One card: its adapter, the room in its completion queue, and the memory that it knows.

use alloc::sync::Arc;

use tagwire_core::{Platform, Result};

use super::keys::Keys;
use super::{Abilities, Adapter, Batch, Reported, Tuning};

/// Keeps a completion queue from overflowing. Every request counts, since all are reported when
/// their pair fails.
pub(super) struct Room {
    capacity: u32,
    used: u32,
    /// The part of `used` that belonged to destroyed pairs, whose entries may still be queued.
    departed: u32,
    /// Someone was turned away, and no completion of their own may come to remind them.
    pub was_short: bool,
}

impl Room {
    /// Whether a pair may post. Half is kept for those that await nothing, so that stuck peers
    /// cannot hold up the others.
    #[inline]
    pub fn admits(&mut self, awaits_nothing: bool) -> bool {
        let has_room = self.used < self.capacity >> u32::from(!awaits_nothing);
        self.was_short |= !has_room;
        has_room
    }

    /// Whether every request should ask for its completion, so that none lingers on an idle link.
    #[inline]
    pub fn is_tight(&self) -> bool {
        self.used >= self.capacity / 4
    }

    #[inline]
    pub fn take(&mut self, entries: u32) {
        self.used += entries;
    }

    #[inline]
    pub fn give(&mut self, entries: u32) {
        self.used -= entries;
    }

    /// Gives entries back once the queue has been seen empty.
    pub fn give_later(&mut self, entries: u32) {
        self.departed += entries;
    }

    pub fn is_unused(&self) -> bool {
        self.used == 0
    }
}

pub(super) struct Card<A> {
    // Before the adapter, so that registrations end first.
    pub keys: Keys,
    pub adapter: A,
    pub abilities: Abilities,
    pub room: Room,
    /// Taken from the adapter, and not yet acted on.
    pub batch: Batch,
}

impl<A: Adapter> Card<A> {
    pub fn new(adapter: A, tuning: &Tuning, platform: &Arc<dyn Platform>) -> Result<Self> {
        let abilities = adapter.abilities();
        let capacity = match abilities.shared_slots {
            // The queue was sized for every request of every pair.
            0 => u32::MAX,
            receives => abilities.completions.saturating_sub(receives),
        };
        Ok(Self {
            keys: Keys::new(abilities, tuning, platform.clone())?,
            adapter,
            abilities,
            room: Room {
                capacity,
                used: 0,
                departed: 0,
                was_short: false,
            },
            batch: Batch::new(),
        })
    }

    /// Whether there are completions to act on.
    #[inline]
    pub fn refill(&mut self) -> bool {
        if self.batch.is_empty() {
            self.adapter.poll_shared(&mut self.batch);
            if self.batch.is_empty() {
                self.room.used -= core::mem::take(&mut self.room.departed);
                return false;
            }
        }
        true
    }

    /// Destroys the pair with this number, which had taken `entries` of the room.
    pub fn destroy_pair(&mut self, pair: A::Pair, number: u32, entries: u32) {
        self.adapter.destroy_pair(pair);
        self.room.give_later(entries);
        for Reported { completion, .. } in self.batch.iter_mut() {
            if completion.pair == number {
                completion.pair = 0;
            }
        }
    }
}
