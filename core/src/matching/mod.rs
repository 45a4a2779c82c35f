//! Matching messages with receives, oldest first, at a cost that does not grow with depth.
//!
//! Each queue is a list, searched from its head. Only entries that a search has to walk past, once
//! there are more than a few, move into a hash table: one lookup for each mask in use.

mod buckets;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub(crate) use posted::Posted;
pub(crate) use unexpected::Unexpected;

use crate::Peer;
use crate::envelope::{Filter, Key};

/// How many entries a search walks before hashing is cheaper.
const SHORT: usize = 8;

/// What a receive asks for.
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
        #[cfg(test)]
        tests::count_step();
        key.0 & self.mask == self.key && (self.source == source || self.source == Peer::ANY)
    }

    #[inline(always)]
    fn shape(&self) -> Shape {
        Shape {
            mask: self.mask,
            directed: self.source != Peer::ANY,
        }
    }
}

/// Which parts of a message a pattern looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    mask: u128,
    directed: bool,
}

impl Shape {
    /// The only pattern of this shape that matches the message.
    #[inline(always)]
    fn pattern(self, key: Key, source: Peer) -> Pattern {
        let source = if self.directed { source } else { Peer::ANY };
        Pattern {
            key: key.0 & self.mask,
            mask: self.mask,
            source,
        }
    }
}
