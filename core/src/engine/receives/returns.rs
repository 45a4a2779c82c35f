//! Lending a message to a returnable receive, and taking it back. `loans` has the terms.

use alloc::vec::Vec;

use super::loans::{Fate, Loan, Message};
use super::stages::Receives;
use crate::engine::completions::Completions;
use crate::engine::post::{Flags, OpId};
use crate::{ErrorKind, Peer};

impl Receives {
    /// Records the message that the receive `index` has just matched, if that is returnable.
    #[inline]
    pub fn lend(&mut self, index: u32, message: impl FnOnce() -> Message) {
        if self.records[index].is_returnable() {
            self.open_loan(index, message());
        }
    }

    fn open_loan(&mut self, index: u32, message: Message) {
        let (op, receive) = (self.records.id(index), &mut self.records[index]);
        let is_unsized = receive.post.flags.contains(Flags::UNSIZED);
        let (loan, place) = Loan::new(op, message, receive.buffer, is_unsized);
        if self.loans.insert(loan) {
            receive.buffer = place;
        }
    }

    /// Whose message a returnable receive has matched.
    pub fn sender_of(&mut self, op: OpId) -> Option<Peer> {
        Some(self.loans.get_mut(op)?.message.source)
    }

    pub fn is_arriving_alone(&self, op: OpId, source: Peer) -> bool {
        self.loans.is_arriving_alone(op, source)
    }

    /// Ends the loan of a receive that has ended. Returns the payload, if it is not in the buffer.
    pub fn keep_message(&mut self, op: OpId) -> Option<Vec<u8>> {
        self.loans.get_mut(op).filter(|it| !it.is_arriving())?;
        self.loans.remove(op)?.into_own()
    }

    /// Takes the message of a receive that it is too late to cancel. Returns it with the receive
    /// whose loan has its payload.
    pub fn take_back(
        &mut self,
        op: OpId,
        completions: &mut Completions,
    ) -> Option<(OpId, Message)> {
        let loan = self.loans.get_mut(op)?;
        let message = loan.message;
        if !matches!(loan.fate, Fate::Open) {
            return None;
        }
        if let Some(Err(_)) = loan.payload() {
            self.loans.remove(op);
            return None;
        }
        // An heir steps aside, or each of many that give up would add a link to a chain of copies.
        let holder = loan.waits_for.filter(|_| loan.is_arriving());
        if let Some(index) = holder.and(self.records.find_pending(op.0)) {
            let cancelled = Some(ErrorKind::Cancelled);
            self.finish(index, message.status(), 0, cancelled, completions);
            self.loans.remove(op);
        }
        let holder = holder.unwrap_or(op);
        let loan = self.loans.get_mut(holder)?;
        loan.fate = Fate::Returned;
        loan.secure();
        Some((holder, message))
    }

    /// Gives the matched receive `heir` the message that `op` has returned.
    pub fn inherit(&mut self, op: OpId, heir: u32, completions: &mut Completions) {
        let Some(loan) = self.loans.get_mut(op).filter(|it| it.is_arriving()) else {
            return self.pass_on(op, heir, completions);
        };
        loan.fate = Fate::Inherited(heir);
        self.records[heir].source = loan.message.source;
        if let Some(own) = self.loans.get_mut(self.records.id(heir)) {
            own.waits_for = Some(op);
        }
    }

    /// Drops the message that `op` has returned.
    pub fn discard_returned(&mut self, op: OpId) {
        match self.loans.get_mut(op).filter(|it| it.is_arriving()) {
            Some(loan) => loan.fate = Fate::Discarded,
            None => drop(self.loans.remove(op)),
        }
    }
}
