//! The parts of an endpoint that all its connections work on.

use super::arrivals::Arrivals;
use super::completions::Completions;
use super::events::Events;
use super::outgoing::{Backlog, Stage};
use super::post::{OpId, Post, Status};
use super::receives::{Message, Receives};
use super::records::Operation;
use super::target::Target;
use crate::config::Tuning;
use crate::matching::Posted;
use crate::{Domain, Envelope, Peer, Result};

pub(super) struct Tables {
    pub receives: Receives,
    pub arrivals: Arrivals,
    pub completions: Completions,
    pub backlog: Backlog,
    pub target: Target,
    pub events: Events,
}

impl Tables {
    pub fn new(tuning: &Tuning, domain: Domain) -> Result<Self> {
        Ok(Self {
            receives: Receives::default(),
            arrivals: Arrivals::new(tuning.unexpected_budget),
            completions: Completions::new(tuning.max_operations)?,
            backlog: Backlog::new(tuning.send_budget),
            target: Target::new(domain),
            events: Events::default(),
        })
    }

    /// Makes room for the report of one more operation.
    pub fn prepare(&mut self, post: &mut Post) -> Result<()> {
        let recorded = self.receives.records().slab().len() + self.backlog.records().slab().len();
        let completions = &mut self.completions;
        completions.check_limit(|| recorded + completions.unread_count())?;
        completions.prepare(post)
    }

    /// Finds the receive for a message that has just arrived, and returns it matched.
    pub fn take_match(
        &mut self,
        directed: &mut Posted,
        (source, envelope): (Peer, Envelope),
        len: u64,
    ) -> Option<u32> {
        let receives = &mut self.receives;
        let index = receives.take_match(directed, envelope.key, len, &mut self.completions)?;
        receives.lend(index, || Message {
            envelope,
            source,
            len,
            order: self.arrivals.order_of(None),
        });
        Some(index)
    }

    /// Completes any receive that takes a whole message, and returns false if there is none.
    pub fn deliver(
        &mut self,
        directed: &mut Posted,
        (source, envelope): (Peer, Envelope),
        payload: &[u8],
    ) -> bool {
        let status = Status::new(source, envelope, payload.len() as u64);
        let matched = self.take_match(directed, (source, envelope), status.len);
        if let Some(index) = matched {
            self.receives
                .fill(index, status, payload, &mut self.completions);
        }
        matched.is_some()
    }

    /// Whether any operation of the caller's has yet to end.
    #[inline(always)]
    pub fn has_pending(&self) -> bool {
        self.receives.records().has_pending() || self.backlog.records().has_pending()
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn is_pending(&self, id: OpId) -> bool {
        self.receives.records().find_pending(id.0).is_some()
            || self.backlog.records().find_pending(id.0).is_some()
    }

    /// The caller's pending operations, and what they were posted with.
    pub fn pending(&self) -> impl Iterator<Item = (OpId, Post)> {
        let (receives, backlog) = (self.receives.records(), self.backlog.records());
        let outgoing = backlog
            .pending()
            .map(|(index, it)| (backlog.id(index), it.post));
        receives
            .pending()
            .map(|(index, it)| (receives.id(index), it.post()))
            .chain(outgoing)
    }

    /// The other side of a pending operation.
    pub fn peer_of(&self, id: OpId) -> Option<Peer> {
        let (receives, backlog) = (self.receives.records(), self.backlog.records());
        match receives.find_pending(id.0) {
            Some(index) => Some(receives[index].source()),
            None => Some(backlog[backlog.find_pending(id.0)?].peer),
        }
    }

    /// Whether an operation waits for its trigger.
    pub fn is_held(&self, id: OpId) -> bool {
        let (receives, backlog) = (self.receives.records(), self.backlog.records());
        match receives.find_pending(id.0) {
            Some(index) => receives[index].held_filter().is_some(),
            None => backlog
                .find_pending(id.0)
                .is_some_and(|it| backlog[it].stage == Stage::Held),
        }
    }

    /// Calls `visit` with every peer that a record, a waiting message, or an unread entry or event names.
    pub fn each_named_peer(&self, visit: &mut dyn FnMut(Peer)) {
        let (receives, backlog) = (self.receives.records(), self.backlog.records());
        receives.pending().for_each(|(_, it)| visit(it.source()));
        backlog.pending().for_each(|(_, it)| visit(it.peer));
        receives.ended().for_each(|it| visit(it.peer()));
        backlog.ended().for_each(|it| visit(it.peer()));
        self.completions.unread().for_each(|it| visit(it.peer()));
        self.arrivals.iter().for_each(|it| visit(it.source));
        self.events.iter().for_each(|it| visit(it.peer()));
    }

    /// How many steps that takes.
    pub fn size(&self) -> usize {
        let slots = self.receives.records().slab().bound() + self.backlog.records().slab().bound();
        slots as usize
            + self.completions.unread_count()
            + self.arrivals.count()
            + self.events.iter().len()
    }

    /// Whether a burst has left any of them far larger than it needs to be.
    pub fn is_oversized(&self) -> bool {
        self.receives.records().slab().is_oversized()
            || self.backlog.records().slab().is_oversized()
            || self.arrivals.is_oversized()
            || self.completions.is_oversized()
    }
}
