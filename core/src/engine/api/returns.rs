//! Giving up on an operation that it is too late to cancel.

use alloc::vec::Vec;

use super::engine::Engine;
use crate::device::Device;
use crate::engine::outgoing::{Stage, Work};
use crate::engine::post::OpId;
use crate::wire::Withdraw;
use crate::{Filter, Peer};

impl<F: Device> Engine<F> {
    /// [Cancels](Self::cancel) an operation, or else asks the peer to forget a send that it was
    /// offered. Unless a receive has matched that by then, it ends as cancelled when the peer next
    /// makes progress. Returns false if it is known to be too late, as it always is for an offer to
    /// a peer of the first release.
    pub fn withdraw(&mut self, op: OpId) -> bool {
        if self.cancel(op) {
            return true;
        }
        let records = self.state.tables.backlog.records();
        let send = records.find_pending(op.0).map(|index| &records[index]);
        let send = send.filter(|it| it.stage == Stage::Offered && matches!(it.work, Work::Send(_)));
        let Some(peer) = send.map(|it| it.peer) else {
            return false;
        };
        let connection = self.state.peers.get_mut(peer);
        let Some(connection) = connection.filter(|it| it.tx.is_revised()) else {
            return false;
        };
        let ticket = op.0.into();
        connection.tx.frame(Withdraw { ticket });
        self.state.peers.schedule(peer);
        self.serve_fresh_work();
        true
    }

    /// Gives up a returnable receive, whether or not it has ended. If it has matched, its message
    /// goes to the next receive, ahead of later ones. It may go on filling its buffer until it ends.
    ///
    /// # Safety
    /// The buffer is as the engine left it.
    #[doc(hidden)]
    pub unsafe fn give_back(&mut self, op: OpId) {
        self.state.give_back(op);
        self.serve_fresh_work();
    }

    /// Keeps the message of a returnable receive that has ended. Returns its payload if that did
    /// not fit the buffer, which is then untouched.
    #[doc(hidden)]
    pub fn take_payload(&mut self, op: OpId) -> Option<Vec<u8>> {
        self.state.tables.receives.keep_message(op)
    }

    /// Whose message a returnable receive has matched.
    #[doc(hidden)]
    pub fn sender_of(&mut self, op: OpId) -> Option<Peer> {
        self.state.tables.receives.sender_of(op)
    }

    /// The senders of the waiting messages that `filter` takes, oldest first.
    #[doc(hidden)]
    pub fn senders(&self, filter: Filter) -> impl Iterator<Item = Peer> {
        let unmatched = self.state.tables.arrivals.unmatched();
        let taken =
            unmatched.filter(move |it| (it.envelope.key.0 ^ filter.key.0) & filter.mask == 0);
        taken.map(|it| it.source)
    }

    /// It changes whenever a message comes that no receive matches.
    #[doc(hidden)]
    pub fn arrival_clock(&self) -> u64 {
        self.state.tables.arrivals.clock()
    }
}
