//! The sinks that take runs of short messages, which so skip a queue of the engine's.

use super::post::{Completion, Status};
use super::receives::Taker;
use super::state::State;
use crate::Peer;
use crate::device::{Flow, Run, RunSink, Sink};
use crate::matching::Pattern;
use crate::wire::first_message;

/// The sink of a caller that takes its completions as they come about.
pub(super) struct Direct<'a, T> {
    pub state: &'a mut State,
    pub taker: Taker<T>,
}

impl<T: Fn(usize, &Completion) -> bool + Copy> RunSink for Direct<'_, T> {
    #[inline(always)]
    fn receive_run(&mut self, peer: Peer, run: &mut impl Run) -> Flow {
        let (taker, tables) = (&mut self.taker, &mut self.state.tables);
        let rx = self.state.peers.get_mut(peer).map(|it| &mut it.rx);
        // The entries that a queue has are older, so they come first.
        let row = tables.completions.row(taker.queue);
        let (Some(rx), Some(row)) = (
            rx.filter(|it| it.expects_frame()),
            row.filter(|it| it.is_empty() && it.is_open()),
        ) else {
            return Flow::More;
        };
        let before = taker.taken;
        let (was_last, bytes) = tables.receives.deliver_run(rx.posted(), peer, run, taker);
        let taken = taker.taken - before;
        row.withdraw(taken);
        if rx.note_run(taken as u64, bytes) {
            self.state.repay(peer);
        }
        if was_last || (taken > 0 && taker.taken == taker.most) {
            Flow::Enough
        } else {
            Flow::More
        }
    }

    #[inline(always)]
    fn plain(&mut self) -> &mut dyn Sink {
        self.state
    }
}

/// The sink of a probe, which leaves the message that it finds where it lies.
pub(super) struct Peeking<'a> {
    pub state: &'a mut State,
    pub wanted: Pattern,
    pub found: Option<Status>,
}

impl RunSink for Peeking<'_> {
    #[inline(always)]
    fn receive_run(&mut self, peer: Peer, run: &mut impl Run) -> Flow {
        let tables = &self.state.tables;
        // A message that waits here may be older, and a posted receive would take this one.
        if let Some(rx) = self.state.peers.get_mut(peer).map(|it| &mut it.rx)
            && rx.expects_frame()
            && tables.arrivals.is_empty()
            && let Some((envelope, payload, _)) = run.chunks(1).next().and_then(first_message)
            && self.wanted.matches(envelope.key, peer)
            && tables.receives.wants_nothing(rx.posted(), envelope.key)
        {
            self.found = Some(Status::new(peer, envelope, payload.len() as u64));
            return Flow::Enough;
        }
        Flow::More
    }

    #[inline(always)]
    fn plain(&mut self) -> &mut dyn Sink {
        self.state
    }
}
