//! Puts, gets and atomics that a card carries out, with no help from the peer.
//!
//! A card does not keep these in order with the stream. So one starts only when no access is in the
//! stream, and nothing enters the stream until all have ended.

use super::queues::Tx;
use crate::atomic::{Datatype, Operation};
use crate::device::{Action, Device};
use crate::engine::outgoing::{Outgoing, Stage, Update, Work};
use crate::engine::tables::Tables;
use crate::engine::transfers::{Copied, copy_ticket};
use crate::memory::Span;
use crate::{Peer, Remote};

/// How an operation goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Card,
    Stream,
    Later,
}

impl Tx {
    /// Gives the card operation `index`, if that can do it now.
    #[allow(unsafe_code)]
    pub(super) fn start_by_card(
        &mut self,
        op: &mut Outgoing,
        index: u32,
        device: &mut dyn Device,
    ) -> Way {
        // An untrusted device has no direct copies.
        if self.route.limits.direct < usize::MAX
            && let Some(card) = device.reach()
            && let Some((at, action)) = action_of(op)
        {
            let link = self.route.path.link;
            let ticket = copy_ticket(op.peer, Copied::Own(index));
            let is_clear = self.in_flight.is_all_by_card();
            if !is_clear && action.is_atomic() && card.may_do_atomics(link, at.key) {
                return Way::Later;
            }
            // SAFETY: the operation ends only after `transferred`, or after its link is disconnected.
            if is_clear && unsafe { card.access(link, at.key, at.address, action, ticket) } {
                op.stage = Stage::WithCard;
                self.in_flight.add_by_card();
                return Way::Card;
            }
        }
        match self.is_with_card() {
            true => Way::Later,
            false => Way::Stream,
        }
    }

    /// Ends an operation that the card has done, or else makes it the next to start.
    pub fn on_card_done(
        &mut self,
        (peer, index): (Peer, u32),
        succeeded: bool,
        tables: &mut Tables,
    ) {
        let records = tables.backlog.records_mut();
        if !records
            .get(index)
            .is_some_and(|op| op.stage == Stage::WithCard && op.peer == peer)
        {
            return;
        }
        self.sent.unlink(records.slab_mut(), index);
        self.in_flight.remove_by_card();
        if succeeded {
            self.land(index, None, &mut tables.backlog, &mut tables.completions);
        } else {
            self.in_flight.remove(&records[index]);
            records[index].stage = Stage::Waiting;
            self.waiting.push_front(records.slab_mut(), index);
        }
        self.wake();
    }

    /// Whether the card is at work on operations of ours.
    pub fn is_with_card(&self) -> bool {
        self.in_flight.is_any_by_card()
    }
}

fn action_of(op: &Outgoing) -> Option<(Remote, Action)> {
    match &op.work {
        Work::Put { at, data: None } => Some((*at, Action::Put(Span::of(op.bytes.as_slice()?)))),
        Work::Get(at) => Some((*at, Action::Get(op.bytes.as_span()?.span()))),
        Work::Atomic(update) if op.len == 8 => Some((update.at, atomic_of(update, op)?)),
        _ => None,
    }
}

fn atomic_of(update: &Update, op: &Outgoing) -> Option<Action> {
    let old = match &update.results {
        Some(results) => results.as_span()?.span(),
        None => Span::EMPTY,
    };
    // A copied operation holds its comparand behind its operand.
    let given = [op.bytes.as_slice()?, update.compare.as_slice()?];
    let words = given.into_iter().flat_map(|bytes| bytes.as_chunks().0);
    let mut words = words.map(|word| u64::from_ne_bytes(*word));
    match (update.datatype, update.operation) {
        (Datatype::U64 | Datatype::I64, Operation::Read | Operation::Sum) => Some(Action::Add {
            operand: words.next().unwrap_or(0),
            old,
        }),
        (Datatype::U64 | Datatype::I64, Operation::SwapIfEqual) => Some(Action::Swap {
            new: words.next()?,
            expected: words.next()?,
            old,
        }),
        _ => None,
    }
}
