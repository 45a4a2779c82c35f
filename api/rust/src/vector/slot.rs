//! One entry of an address vector. Other processes may change it, and may die while they do, so
//! it takes no lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use tagwire_core::Address;

const WORDS: usize = Address::LEN / 8;

// An address starts with its format, which is not 0, and goes on with its random id. So its first
// word is neither of these, and shows a reader whether the entry changed under it.
const VACANT: u64 = 0;
const FILLING: u64 = u64::from_ne_bytes([0, 1, 0, 0, 0, 0, 0, 0]);

/// An address, or all zeros.
#[derive(Default)]
#[repr(transparent)]
pub(super) struct Slot([AtomicU64; WORDS]);

impl Slot {
    /// Stores `address` if the slot is vacant.
    pub fn fill(&self, address: &Address) -> bool {
        let [head, tail @ ..] = &self.0;
        if head
            .compare_exchange(VACANT, FILLING, Acquire, Relaxed)
            .is_err()
        {
            return false;
        }
        // Pairs with the fence in `get`: whoever sees a new word sees that the head changed.
        fence(Release);
        let [first, rest @ ..]: [u64; WORDS] = zerocopy::transmute!(*address);
        for (word, value) in tail.iter().zip(rest) {
            word.store(value, Relaxed);
        }
        // Pairs with the first load in `get`.
        head.store(first, Release);
        true
    }

    pub fn get(&self) -> Option<Address> {
        let first = self.0[0].load(Acquire);
        let mut words = self.0.each_ref().map(|word| word.load(Relaxed));
        words[0] = first;
        fence(Acquire);
        let whole = is_address(first) && self.0[0].load(Relaxed) == first;
        whole.then(|| zerocopy::transmute!(words))
    }

    /// Vacates the slot, and returns what it held.
    pub fn take(&self) -> Option<Address> {
        let address = self.get()?;
        let [first, ..]: [u64; WORDS] = zerocopy::transmute!(address);
        let taken = self.0[0].compare_exchange(first, VACANT, Release, Relaxed);
        taken.is_ok().then_some(address)
    }
}

fn is_address(first: u64) -> bool {
    first != VACANT && first != FILLING
}
