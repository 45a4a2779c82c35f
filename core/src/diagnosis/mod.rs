//! What an engine tells of itself to the layer that hosts it.
//!
//! The engine only states facts. Naming them, printing them and showing them to other processes
//! is the work of an [`Observer`] and a [`Tracer`].

mod snapshot;

pub use crate::envelope::Class;
pub use crate::wire::group::call_of;
pub use snapshot::{
    Action, Label, LinkPhase, LinkRow, List, Message, Party, Snapshot, Step, Text, Wait,
};

use core::fmt;

use crate::raw::{Completion, OpId};
use crate::{Error, Instant, Peer, Result, Stats};

/// Is shown the state of an engine a few times a second, while that makes progress. It must not
/// abort for lack of memory.
pub trait Observer: Send {
    /// The engine has made progress at `now`. It may go without more up to `rests_until`, since its
    /// caller is about to sleep on it.
    fn note_presence(&mut self, now: Instant, rests_until: Instant);

    /// Lets `update` bring the last snapshot up to date. Returns when it wants the next one even
    /// if nothing happens.
    fn look(&mut self, now: Instant, update: &mut dyn FnMut(&mut Snapshot)) -> Instant;

    /// Adds to the failure of a peer who that is, and any message of its that no receive has taken.
    fn explain(&self, error: Error, peer: &Party, unmatched: Option<&Label>) -> Error;

    /// Warns of something that concerns a peer, and says who that is.
    fn warn(&self, peer: &Party, message: fmt::Arguments<'_>);

    /// Lets go of descriptors and mappings until the next look, for a checkpoint.
    fn suspend(&mut self);

    /// The engine has closed. `party_of` describes the peers that `stats` names.
    fn close(&mut self, stats: &mut dyn FnMut() -> Result<Stats>, party_of: &dyn Fn(Peer) -> Party);
}

/// Hears of every operation of an engine, which then takes none of its shortcuts.
pub trait Tracer: Send {
    /// Notes an event, at the present time.
    fn record(&mut self, event: Event);

    /// A good moment to write out what was recorded.
    fn flush(&mut self);
}

/// What a [`Tracer`] hears.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// From now on this peer is the endpoint with this id.
    Met(Peer, u64),
    /// A send is tried within its call. If that succeeds, it ends with no id.
    Trying(Class),
    /// An operation was posted. Its kind, peer, tag and length are those that it asks for.
    Began(OpId, Completion, Class),
    /// An operation has ended. One that did so within its call has no id.
    Ended(Option<OpId>, Completion),
    /// A receive has given its message back, before or after its end.
    Returned(OpId),
}
