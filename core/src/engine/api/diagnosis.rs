//! Counts, and the observer and tracer of the hosting layer.

use alloc::boxed::Box;

use super::engine::Engine;
use crate::device::Device;
use crate::diagnosis::{Observer, Tracer};
use crate::spare::IS_COUNTING;
use crate::{Error, ErrorKind, Peer, Result, Stats};

impl<F: Device> Engine<F> {
    /// What it has sent and received so far. With no OS, this takes the crate's feature `stats`.
    pub fn stats(&mut self) -> Result<Stats> {
        if !IS_COUNTING {
            let why = "with no OS, traffic is counted only with the feature `stats`";
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        self.state.stats(&mut self.devices)
    }

    /// Gives a peer the number by which reports name it, such as its rank.
    pub fn number_peer(&mut self, peer: Peer, number: u32) {
        self.state.peers.set_number(peer, number);
    }

    /// Says that a sleep which [`arm`](Self::arm) prepared is over, though no progress may follow.
    #[doc(hidden)]
    pub fn note_awake(&mut self) {
        let now = self.platform().coarse_now();
        if let Some(observer) = self.state.observer() {
            observer.note_presence(now, now);
        }
    }

    /// Gives an engine that has no peer or operation yet its observer, and any tracer.
    #[doc(hidden)]
    pub fn observe(&mut self, observer: Box<dyn Observer>, tracer: Option<Box<dyn Tracer>>) {
        let state = &mut self.state;
        state.watch.update(|it| it.observer = Some(observer));
        if let Some(tracer) = tracer {
            state.local.begin_tracing();
            state.tables.receives.begin_tracing();
            state.tables.completions.set_tracer(tracer);
        }
        // A program may compute for long before it first polls.
        state.show(state.local.platform.now());
    }
}
