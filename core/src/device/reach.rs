//! What a device can do whose card reaches memory without the help of its owner.

use super::Link;
use crate::Domain;
use crate::memory::Span;

/// What a card does to a peer's region.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Action {
    /// Writes these bytes.
    Put(Span),
    /// Reads into this buffer.
    Get(Span),
    /// Adds to a 64-bit word.
    Add {
        /// What to add.
        operand: u64,
        /// Where the old value goes: eight bytes, or none.
        old: Span,
    },
    /// Replaces a 64-bit word if it has the expected value.
    Swap {
        /// That value.
        expected: u64,
        /// The replacement.
        new: u64,
        /// Where the old value goes: eight bytes, or none.
        old: Span,
    },
}

impl Action {
    /// Whether it is neither a put nor a get.
    pub fn is_atomic(&self) -> bool {
        !matches!(self, Self::Put(_) | Self::Get(_))
    }
}

/// The part of a trusted [`Device`](super::Device) that works on regions.
pub trait Reach {
    /// Tells it the endpoint's regions, which it may keep registered and open to its peers' cards.
    fn serve(&mut self, domain: &Domain);

    /// Whether the card may be able to do atomics on the peer's region `key`. One then waits for
    /// earlier accesses to leave the stream, since by following them it would end that for good.
    fn may_do_atomics(&mut self, link: Link, key: u64) -> bool;

    /// Starts an access to `address` in the peer's region `key`, after all that were started on
    /// this link. If it returns false, the access goes through the stream, where the peer judges it.
    ///
    /// Otherwise [`Sink::transferred`](super::Sink::transferred) follows with `ticket`. Accesses
    /// that fail can safely be tried again. They are always the latest ones, and
    /// are reported together, newest first.
    ///
    /// # Safety
    /// The buffer of `action` stays valid for that use until `transferred` or `disconnect`.
    #[allow(unsafe_code)]
    unsafe fn access(
        &mut self,
        link: Link,
        key: u64,
        address: u64,
        action: Action,
        ticket: u64,
    ) -> bool;
}
