//! What an endpoint tells of itself.

use alloc::boxed::Box;

use super::Endpoint;
use crate::device::Device;
use crate::diagnosis::{Observer, Tracer};
use crate::{Peer, Result, Stats};

impl<F: Device> Endpoint<F> {
    /// What it has sent and received so far, by device, by peer and by protocol. With no OS, this
    /// takes the crate's feature `stats`.
    pub fn stats(&mut self) -> Result<Stats> {
        self.engine.stats()
    }

    /// Has errors, warnings and `tagwire inspect` call a peer "rank `number`".
    pub fn number_peer(&mut self, peer: Peer, number: u32) {
        self.engine.number_peer(peer, number);
    }

    /// Gives an endpoint that has no peer or operation yet its observer, and any tracer.
    #[doc(hidden)]
    pub fn observe(&mut self, observer: Box<dyn Observer>, tracer: Option<Box<dyn Tracer>>) {
        self.engine.observe(observer, tracer);
    }
}
