//! How a device reports to its endpoint.

use alloc::boxed::Box;
use core::mem::MaybeUninit;

use super::{Link, Peer};
use crate::handshake::Refusal;
use crate::memory::{SharedMemory, Span};
use crate::{Address, Error};

/// Whether the endpoint wants more bytes in this poll. A device may deliver them anyway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Go on.
    More,
    /// The last posted receive was just filled. What follows is cheaper to deliver in a later
    /// poll, when its receive may be there, and the next poll will take it in any case.
    Enough,
}

/// Takes what a device delivers.
pub trait Sink {
    /// A peer has proved the secret and asks for `link`. If accepted, the link is open at once and
    /// the device tells the peer; if not, the device passes the refusal on and forgets the link.
    /// When two endpoints connect to each other at once, this is what leaves them a single link.
    fn accept(&mut self, link: Link, remote: &Address) -> Result<Peer, Refusal>;

    /// The link from `connect` is open.
    fn connected(&mut self, peer: Peer, link: Link);

    /// The link failed to open, broke, or was ended by the peer. Everything that arrived on it has
    /// been delivered. Reported once.
    fn lost(&mut self, peer: Peer, link: Link, error: Error);

    /// The next bytes of the stream, cut anywhere. All are consumed. Each is read at most once
    /// before it is checked, so they may lie in memory that the peer can still write.
    fn receive(&mut self, peer: Peer, bytes: &[u8]) -> Flow;

    /// If the next bytes of the stream have a known destination, calls `fill` with it and returns
    /// true. `fill` stores the next bytes at the start of the span, and returns how many.
    fn receive_in_place(&mut self, peer: Peer, fill: &mut dyn FnMut(Span) -> usize) -> bool;

    /// Like [`receive_in_place`](Self::receive_in_place), with a place that any sink can be trusted
    /// for. `fill` initialises as many bytes as it returns, and leaves the others as they are.
    fn fill(
        &mut self,
        _peer: Peer,
        _fill: &mut dyn FnMut(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        false
    }

    /// One frame that `remote`, which has proved the secret, gave to
    /// [`send_early`](super::Device::send_early) on a link that was not open yet.
    fn early(&mut self, _remote: &Address, _frame: &[u8]) {}

    /// A direct transfer is over and neither side touches its local buffer any more. Unless it
    /// `succeeded`, all of its bytes go through the stream instead.
    fn transferred(&mut self, ticket: u64, succeeded: bool);

    /// The peer shared memory with us.
    fn mapped(&mut self, peer: Peer, memory: Box<dyn SharedMemory>);
}
