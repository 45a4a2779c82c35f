//! Matching messages with receives, oldest first, at a cost that does not grow with depth.
//!
//! Receives are hashed when they are posted. Unexpected messages lie in a list, and are hashed only
//! if a search has to walk past more than a few. Either way, a search takes one look-up for each
//! mask in use.

mod buckets;
mod pattern;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub(crate) use pattern::Pattern;
pub(crate) use posted::{Found, Posted, PostedNode, Table};
pub(crate) use unexpected::{Unexpected, UnexpectedNode};
