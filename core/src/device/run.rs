//! Short chunks that a device lends one after another, so that a sink can look their peer up once.

use super::{Flow, Peer, Sink};

/// The short chunks that are next in one link's stream.
#[doc(hidden)]
pub trait Run {
    /// The first of them, and no more than `most`.
    fn chunks(&self, most: usize) -> impl Iterator<Item = &[u8]>;

    /// Consumes so many of those that `chunks` has given.
    fn consume(&mut self, count: usize);
}

/// A [`Sink`] that takes runs too.
#[doc(hidden)]
pub trait RunSink {
    /// Takes the first chunks of a run, or none. The rest go to [`plain`](Self::plain).
    fn receive_run(&mut self, peer: Peer, run: &mut impl Run) -> Flow;

    /// What takes everything else.
    fn plain(&mut self) -> &mut dyn Sink;
}
