//! Starting and cancelling the caller's operations, and handing waiting messages to receives.

use super::arrivals::{Arrival, Body};
use super::credit::cost;
use super::outgoing::Stage;
use super::post::{OpId, Policy};
use super::receives::{Message, Receive};
use super::state::State;
use crate::diagnosis::Event;
use crate::matching::{Pattern, Posted};
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{ErrorKind, Filter, Peer, Result};

impl State {
    /// Gives a recorded receive the messages that wait for it, and posts it if it wants more.
    pub fn start_receive(&mut self, index: u32, filter: Filter) {
        let mut next = Some((index, filter));
        // A loop, since any number of lost senders may have left their offers in its way.
        while let Some((index, filter)) = next {
            let posted = self.match_or_post(index, filter);
            let tables = &mut self.tables;
            if let Err(error) = posted {
                tables
                    .receives
                    .fail(index, error.kind(), &mut tables.completions);
            }
            next = tables.receives.next_bereft();
        }
    }

    /// Has the receives from any source whose messages were lost wait for others.
    pub fn restart_bereft(&mut self) {
        if let Some((index, filter)) = self.tables.receives.next_bereft() {
            self.start_receive(index, filter);
        }
    }

    fn match_or_post(&mut self, index: u32, filter: Filter) -> Result<()> {
        let source = self.tables.receives.records()[index].source();
        let pattern = Pattern::new(filter, source);
        while let Some(entry) = self.tables.arrivals.find(&pattern) {
            let tables = &mut self.tables;
            let len = tables.arrivals.get(entry).len;
            let (matched, is_used_up) =
                tables
                    .receives
                    .take_message(index, len, &mut tables.completions)?;
            tables.receives.note_mask(index, filter.mask);
            let order = tables.arrivals.order_of(Some(entry));
            if let Some(arrival) = tables.arrivals.remove(entry) {
                tables.receives.lend(matched, || Message {
                    envelope: arrival.envelope,
                    source: arrival.source,
                    len,
                    order,
                });
                self.consume(arrival, matched);
            }
            if is_used_up {
                return Ok(());
            }
        }
        if source == Peer::ANY {
            return self.tables.receives.post(None, index, filter);
        }
        self.listen_to(source)?;
        let directed = self.peers.connection(source)?.rx.posted();
        self.tables.receives.post(Some(directed), index, filter)
    }

    /// Hands a message to the matched receive `index`.
    pub fn consume(&mut self, arrival: Arrival, index: u32) {
        let (status, source, tables) = (arrival.status(), arrival.source, &mut self.tables);
        let (receives, completions) = (&mut tables.receives, &mut tables.completions);
        let offered = match arrival.body {
            Body::Offered(offered) => offered,
            Body::Returned(op) if HAS_ROOM_FOR_CODE => {
                return receives.inherit(op, index, completions);
            }
            _ => {
                let payload = arrival.payload().unwrap_or_default();
                receives.fill(index, status, payload, completions);
                return self.discard(arrival);
            }
        };
        let connection = self
            .peers
            .get_mut(source)
            .filter(|it| it.rx.epoch() == arrival.epoch);
        match connection.map(|it| {
            it.rx
                .accept_offer(index, status, offered, &mut it.tx, tables)
        }) {
            Some(Ok(())) => return self.peers.schedule(source),
            // The sender would wait for ever, if only the receive failed.
            Some(Err(error)) => self.fail(source, error),
            None => {}
        }
        let why = self
            .peers
            .failure(source)
            .map_or(ErrorKind::PeerLost, |it| it.kind);
        let tables = &mut self.tables;
        tables
            .receives
            .finish(index, status, 0, Some(why), &mut tables.completions);
    }

    /// Drops a message. If only its envelope was here, its sender hears that we are closed.
    pub fn discard(&mut self, arrival: Arrival) {
        let (source, epoch) = (arrival.source, arrival.epoch);
        match &arrival.body {
            Body::Returned(op) if HAS_ROOM_FOR_CODE => self.tables.receives.discard_returned(*op),
            Body::Offered(offered) => {
                if let Some(connection) = self
                    .peers
                    .get_mut(source)
                    .filter(|it| it.rx.epoch() == epoch)
                {
                    connection.rx.reject_offer(*offered, &mut connection.tx);
                    self.peers.schedule(source);
                }
            }
            _ => self.release_credit(source, epoch, cost(arrival.len as usize)),
        }
        self.tables.arrivals.recycle(arrival);
    }

    /// Cancels a returnable receive, or else puts its message back into matching.
    pub fn give_back(&mut self, op: OpId) {
        self.cancel(op, ErrorKind::Cancelled);
        let tables = &mut self.tables;
        let (receives, completions) = (&mut tables.receives, &mut tables.completions);
        let Some((holder, mut message)) = receives.take_back(op, completions) else {
            return;
        };
        completions.trace(|| Event::Returned(op));
        let (envelope, source, len) = (message.envelope, message.source, message.len);
        // Its sender may have stalled, so other senders go first where that disturbs no order.
        if receives.is_arriving_alone(holder, source)
            && (tables.arrivals.find(&Pattern::new(Filter::ALL, source))).is_none()
        {
            message.order = tables.arrivals.order_of(None);
        }
        let arrival = Arrival {
            envelope,
            len,
            source,
            epoch: 0,
            body: Body::Returned(holder),
        };
        let mut nobody = Posted::default();
        let directed = (self.peers.get_mut(source)).map_or(&mut nobody, |it| it.rx.posted());
        if let Some(heir) = receives.take_match(directed, envelope.key, len, completions) {
            receives.lend(heir, || message);
            self.consume(arrival, heir);
            self.restart_bereft();
        } else if let Err(error) = tables.arrivals.restore(message.order, arrival) {
            receives.discard_returned(holder);
            let lost = format_args!("a message that a receive gave back is lost: {error}");
            self.local.platform.report(lost);
        }
    }

    /// Notes that an unexpected payload is gone.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn release_credit(&mut self, source: Peer, epoch: u32, cost: u64) {
        match self
            .peers
            .get_mut(source)
            .filter(|it| it.rx.epoch() == epoch)
        {
            Some(connection) => {
                if connection.rx.window().release(cost) {
                    self.repay(source);
                }
            }
            None => self.tables.arrivals.budget().reclaim(cost),
        }
    }

    /// The entry of the message that such a receive would take now.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn probe(&mut self, source: Peer, filter: Filter) -> Result<Option<u32>> {
        let entry = self.tables.arrivals.find(&Pattern::new(filter, source));
        if entry.is_none() {
            self.watch.update(|it| it.probed = Some((source, filter)));
        }
        if entry.is_none()
            && source != Peer::ANY
            && (self.local.is_careful() || !self.is_active(source))
        {
            self.probe_peer(source)?;
        }
        Ok(entry)
    }

    /// A probe reports a fault once before it dials again, or a loop of them would never hear of it.
    #[cold]
    fn probe_peer(&mut self, source: Peer) -> Result<()> {
        let is_news = self
            .peers
            .failure(source)
            .is_some_and(|it| !it.is_quiet && !it.is_probed);
        if is_news && self.local.policy.contains(Policy::REDIAL) {
            self.peers.note_probed(source);
            return self.error_of(source).map_or(Ok(()), Err);
        }
        self.listen_to(source)
    }

    /// Queues a recorded outgoing operation, or fails it if its peer cannot be used.
    pub fn start_outgoing(&mut self, index: u32) {
        let peer = self.tables.backlog.records()[index].peer;
        let connection = self
            .need_link(peer)
            .and_then(|()| self.peers.connection(peer));
        let (backlog, completions) = (&mut self.tables.backlog, &mut self.tables.completions);
        match connection {
            Ok(connection) => connection.tx.enqueue(index, backlog),
            Err(error) => backlog.finish(index, Some(error.kind()), completions),
        }
    }

    /// Starts the operations whose counters have reached their thresholds.
    pub fn fire_triggers(&mut self) -> bool {
        let mut fired = false;
        while let Some(id) = self.triggers.next_due(&self.tables.completions) {
            let (receives, backlog) = (
                self.tables.receives.records(),
                self.tables.backlog.records(),
            );
            if let Some(index) = receives.find_pending(id.0)
                && let Some(filter) = receives[index].held_filter()
            {
                self.start_receive(index, filter);
            } else if let Some(index) = backlog
                .find_pending(id.0)
                .filter(|it| backlog[*it].stage == Stage::Held)
            {
                let peer = backlog[index].peer;
                self.start_outgoing(index);
                self.peers.schedule(peer);
            }
            fired = true;
        }
        fired
    }

    /// Fails a receive that has not matched, or another operation that has not begun to leave.
    pub fn cancel(&mut self, id: OpId, why: ErrorKind) -> bool {
        let was_held = self.tables.is_held(id);
        let is_cancelled = match self.tables.receives.records().find_pending(id.0) {
            Some(index) => self.cancel_receive(index, why),
            None => (self.tables.backlog.records().find_pending(id.0))
                .is_some_and(|index| self.cancel_outgoing(index, why)),
        };
        if was_held {
            self.triggers.note_cancel(|id| self.tables.is_held(id));
        }
        is_cancelled
    }

    fn cancel_receive(&mut self, index: u32, why: ErrorKind) -> bool {
        let tables = &mut self.tables;
        let source = tables.receives.records()[index].source();
        let directed = self.peers.get_mut(source).map(|it| it.rx.posted());
        let is_cancelled = tables
            .receives
            .cancel(directed, index, why, &mut tables.completions);
        if self
            .peers
            .get_mut(source)
            .is_some_and(|it| it.link.is_idle() && it.rx.posted().is_empty())
        {
            self.peers
                .reset(source, self.local.policy.contains(Policy::FORGET_CALLERS));
        }
        is_cancelled
    }

    fn cancel_outgoing(&mut self, index: u32, why: ErrorKind) -> bool {
        let (backlog, completions) = (&mut self.tables.backlog, &mut self.tables.completions);
        let (peer, stage) = (
            backlog.records()[index].peer,
            backlog.records()[index].stage,
        );
        match (stage, self.peers.get_mut(peer)) {
            (Stage::Held, _) => backlog.finish(index, Some(why), completions),
            (Stage::Waiting, Some(connection)) => {
                connection.tx.cancel(index, why, backlog, completions);
                self.peers.schedule(peer);
            }
            _ => return false,
        }
        true
    }

    /// Cancels the receives that have not matched and are `is_meant`.
    pub fn cancel_receives(&mut self, is_meant: impl Fn(&Receive) -> bool) {
        for index in 0..self.tables.receives.records().slab().bound() {
            let records = self.tables.receives.records();
            if records.get(index).is_some_and(&is_meant) {
                self.cancel(records.id(index), ErrorKind::Cancelled);
            }
        }
    }
}
