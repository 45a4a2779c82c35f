//! What a receive asks for, and the hash of that.

use crate::Peer;
use crate::envelope::{Filter, Key};
use crate::hash::GOLDEN;

/// Tags that differ only in this many low bits get neighbouring hashes. Programs number their tags
/// in runs, so a deep queue stays in cache where a general hash would scatter it.
pub(super) const RUN_BITS: u32 = 6;

#[cfg(test)]
std::thread_local!(pub(super) static STEPS: core::cell::Cell<u64> = const { core::cell::Cell::new(0) });

/// Comparisons and hashes are the whole cost of a search, and tests count them with no clock.
#[inline(always)]
pub(super) fn count_step() {
    #[cfg(test)]
    STEPS.set(STEPS.get() + 1);
}

/// The hash of a masked key. `salt` keeps equal keys of different sources apart.
#[inline(always)]
pub(super) fn hash(key: u128, salt: u32) -> usize {
    count_step();
    let (low, high) = (key as u64, (key >> 64) as u64);
    let above = (high ^ u64::from(salt) << 32).wrapping_mul(GOLDEN.rotate_left(32) | 1);
    let run = (low >> RUN_BITS).wrapping_add(above).wrapping_mul(GOLDEN);
    // Every bit of a factor reaches the top of the product, and a table uses the bottom.
    run.swap_bytes().wrapping_add(low) as usize
}

/// A filter and a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    /// Zero outside the mask.
    key: u128,
    mask: u128,
    source: Peer,
}

impl Pattern {
    /// `source` may be [`Peer::ANY`].
    #[inline(always)]
    pub fn new(filter: Filter, source: Peer) -> Self {
        Self {
            key: filter.key.0 & filter.mask,
            mask: filter.mask,
            source,
        }
    }

    #[inline(always)]
    pub fn matches(&self, key: Key, source: Peer) -> bool {
        count_step();
        key.0 & self.mask == self.key && (self.source == source || self.source == Peer::ANY)
    }

    #[inline(always)]
    pub(super) fn hash(&self) -> u32 {
        hash(self.key, self.source.0) as u32
    }

    #[inline(always)]
    pub(super) fn shape(&self) -> Shape {
        Shape {
            mask: self.mask,
            directed: self.source != Peer::ANY,
        }
    }
}

/// Which parts of a message a pattern looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    mask: u128,
    directed: bool,
}

impl Shape {
    /// The only pattern of this shape that matches the message.
    #[inline(always)]
    pub fn pattern(self, key: Key, source: Peer) -> Pattern {
        let source = if self.directed { source } else { Peer::ANY };
        Pattern {
            key: key.0 & self.mask,
            mask: self.mask,
            source,
        }
    }
}
