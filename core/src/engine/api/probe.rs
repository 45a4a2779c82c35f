//! Looking at messages that came before their receive, and claiming them.

use super::engine::Engine;
use crate::device::Device;
use crate::engine::buffers::{Buffers, Lent};
use crate::engine::post::{ClaimId, Flags, OpId, Post, Queue, Status};
use crate::engine::receives::Receive;
use crate::engine::runs::Peeking;
use crate::matching::Pattern;
use crate::memory::Span;
use crate::{Envelope, Filter, Peer, Result, error};

impl<F: Device> Engine<F> {
    /// Describes the message that such a receive would take now. It makes no progress. If there
    /// is none and `source` is lost, that is an error.
    #[cfg_attr(not(target_os = "none"), inline)]
    pub fn probe(&mut self, source: Option<Peer>, filter: Filter) -> Result<Option<Status>> {
        let entry = self.state.probe(source.unwrap_or(Peer::ANY), filter)?;
        Ok(entry.map(|entry| self.state.tables.arrivals.get(entry).status()))
    }

    /// Like [`probe`](Self::probe), for the oldest message of all: the first that waits here, or
    /// else a short one that is next in its device. That stays there, for
    /// [`recv_ahead`](Self::recv_ahead) or any progress. `None` says nothing, and may come after
    /// some messages were delivered.
    #[doc(hidden)]
    #[inline(always)]
    pub fn probe_ahead(&mut self, source: Option<Peer>, filter: Filter) -> Option<Status> {
        let (state, wanted) = (
            &mut self.state,
            Pattern::new(filter, source.unwrap_or(Peer::ANY)),
        );
        let arrivals = &state.tables.arrivals;
        if !arrivals.is_empty() || state.local.is_careful() {
            return Some(arrivals.get(arrivals.first_if(&wanted)?).status());
        }
        let mut sink = Peeking {
            state,
            wanted,
            found: None,
        };
        self.devices.primary.as_mut()?.poll_runs(&mut sink);
        let found = sink.found;
        self.serve_fresh_work();
        found
    }

    /// Like [`probe`](Self::probe), and takes the message out of matching.
    pub fn claim(
        &mut self,
        source: Option<Peer>,
        filter: Filter,
    ) -> Result<Option<(ClaimId, Status)>> {
        let Some(entry) = self.state.probe(source.unwrap_or(Peer::ANY), filter)? else {
            return Ok(None);
        };
        let arrivals = &mut self.state.tables.arrivals;
        let status = arrivals.get(entry).status();
        Ok(arrivals.claim(entry)?.map(|claim| (claim, status)))
    }

    /// Receives a claimed message.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    pub unsafe fn recv_claimed(
        &mut self,
        claim: ClaimId,
        buffers: Buffers,
        mut post: Post,
    ) -> Result<OpId> {
        // SAFETY: the caller's promise.
        let (buffers, tables) = (unsafe { Lent::new(buffers) }, &mut self.state.tables);
        tables.prepare(&mut post)?;
        let receive = Receive::new(Peer::ANY, Envelope::untagged().key, buffers, post)?;
        let records = tables.receives.records_mut();
        records.slab_mut().reserve()?;
        let arrival = tables.arrivals.take_claimed(claim);
        let arrival =
            arrival.ok_or_else(|| error!(Invalid, "no claimed message has this handle"))?;
        let index = records.insert(receive, &mut tables.completions)?;
        let id = records.id(index);
        self.state.consume(arrival, index);
        self.serve_fresh_work();
        Ok(id)
    }

    /// Drops a claimed message. Its sender sees it as received.
    pub fn discard(&mut self, claim: ClaimId) -> Result<()> {
        let unheard = Post {
            queue: Queue::NONE,
            flags: Flags::QUIET,
            ..Post::default()
        };
        // SAFETY: there is no buffer.
        unsafe { self.recv_claimed(claim, Span::EMPTY.into(), unheard) }.map(drop)
    }
}
