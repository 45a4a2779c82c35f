//! What the device needs from whoever joins two queue pairs.

use tagwire_core::address::Routes;
use tagwire_core::handshake::Refusal;
use tagwire_core::{Address, Descriptor, Error, ErrorKind, Instant, Result};

use super::path::End;

/// News from a [`Connector`]. Pairs are named by their numbers.
#[derive(Debug)]
pub enum Event {
    /// Someone who knows our secret asks for a pair: `accept` or `refuse` this call at once.
    Called(u64),
    /// The pair may send.
    Connected(u32),
    /// The pair could not be connected, or the other side has given it up.
    Ended(u32, Error),
}

/// Joins queue pairs of adapter `A` to those of peers. No method blocks. Who is at the other end is
/// settled afterwards, by greetings over the pair itself, which also shows that the fabric works.
pub trait Connector<A>: Send {
    /// Adds what peers need in order to call.
    fn advertise(&mut self, adapter: &mut A, routes: &mut Routes);

    /// Starts to take calls for `local`.
    fn start(&mut self, adapter: &mut A, local: &Address) -> Result<()>;

    /// Starts to connect a new pair to `remote`.
    fn dial(&mut self, adapter: &mut A, now: Instant, pair: u32, remote: &Address) -> Result<()>;

    /// Connects a new pair to a caller. After an error the call is over.
    fn accept(&mut self, adapter: &mut A, now: Instant, call: u64, pair: u32) -> Result<()>;

    /// Turns a caller down.
    fn refuse(&mut self, adapter: &mut A, now: Instant, call: u64, refusal: Refusal);

    /// The greetings are over, and news of the pair is no longer needed.
    fn opened(&mut self, _now: Instant, _pair: u32) {}

    /// The pair, in whatever state, is about to be destroyed.
    fn hang_up(&mut self, adapter: &mut A, now: Instant, pair: u32);

    /// Whether the peer of the last [`Event::Called`] or [`Event::Connected`] waits for ever when
    /// we have no receive buffer. Only then may its pair use a shared queue.
    fn peer_is_patient(&self) -> bool {
        false
    }

    /// Our end of a further pair to a peer, for which the device does the talking.
    fn describe(&mut self, _adapter: &mut A, _pair: u32) -> Result<End> {
        Err(ErrorKind::Unsupported.into())
    }

    /// Connects such a pair.
    fn join(&mut self, _adapter: &mut A, _local: &End, _remote: &End) -> Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    /// Makes progress, until there is news or nothing more to do.
    fn next_event(&mut self, adapter: &mut A, now: Instant) -> Option<Event>;

    /// When `next_event` must be called even if the descriptor stays quiet, or `None` for now.
    fn arm(&mut self) -> Option<Instant>;

    /// What is readable whenever there is a call, news, or the adapter's own descriptor is.
    fn descriptor(&self, adapter: &A) -> Option<Descriptor>;
}
