//! What the peer says about our operations. `None` means that it named one out of turn.

use super::queues::Tx;
use crate::engine::completions::Completions;
use crate::engine::outgoing::{Backlog, Stage};
use crate::wire::{ANONYMOUS, Credit, Finish, Pull};
use crate::{ErrorKind, Peer};

impl Tx {
    pub fn on_credit(&mut self, Credit { amount, answer }: Credit) {
        let is_first = !self.credit.has_come();
        self.is_revised |= is_first && answer >= Credit::REVISED;
        self.credit.add(
            amount.get(),
            answer != Credit::UNASKED,
            answer == Credit::NO_MORE,
        );
        if is_first || self.has_waiting() {
            self.wake();
        }
    }

    pub fn on_pull(&mut self, peer: Peer, pull: Pull, backlog: &mut Backlog) -> Option<()> {
        let records = backlog.records_mut();
        let index = records.find_pending(pull.ticket.get())?;
        let (op, wanted) = (&mut records[index], usize::try_from(pull.len.get()).ok()?);
        if op.peer != peer || op.stage != Stage::Offered || wanted > op.len {
            return None;
        }
        let reply = pull.reply.get();
        op.stage = Stage::Streaming {
            reply,
            sent: 0,
            wanted,
        };
        self.sent.unlink(records.slab_mut(), index);
        self.streams.push(records.slab_mut(), index);
        self.wake();
        Some(())
    }

    pub fn on_finish(
        &mut self,
        peer: Peer,
        finish: Finish,
        backlog: &mut Backlog,
        completions: &mut Completions,
    ) -> Option<()> {
        let error = finish.error();
        if finish.ticket == ANONYMOUS {
            self.in_flight.remove_anonymous(error)?;
            self.wake_if_waiting();
            return Some(());
        }
        let records = backlog.records_mut();
        let index = records.find_pending(finish.ticket.get())?;
        let op = &mut records[index];
        if op.peer != peer || !matches!(op.stage, Stage::Offered | Stage::Awaiting { .. }) {
            return None;
        }
        op.stage = Stage::Concealing { error };
        let is_exposed = op.exposure.is_some();
        self.sent.unlink(records.slab_mut(), index);
        if is_exposed {
            // That needs the device, which a sink cannot call.
            self.concealing.push(records.slab_mut(), index);
            self.wake();
        } else {
            self.land(index, error, backlog, completions);
        }
        Some(())
    }

    /// Ends an operation that was in flight and is on no list, and lets those behind it go.
    pub(super) fn land(
        &mut self,
        index: u32,
        error: Option<ErrorKind>,
        backlog: &mut Backlog,
        completions: &mut Completions,
    ) {
        self.in_flight.remove(&backlog.records()[index]);
        self.finish(index, error, backlog, completions);
        self.wake_if_waiting();
    }

    fn wake_if_waiting(&mut self) {
        if self.has_waiting() {
            self.wake();
        }
    }
}
