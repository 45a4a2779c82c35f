//! Puts, gets and atomics by the card.
//!
//! The first put or get to a region goes through the stream, behind a note that asks how our card
//! can reach it. So the answer is here by the time that access has ended. An atomic in the stream
//! would take the region's atomics from the cards, so it is *parked* until the answer has come.

use tagwire_core::Domain;
use tagwire_core::device::{Action, Link, Reach, Sink};

use super::note::Note;
use super::regions::Known;
use super::side::{Job, extent};
use super::{Access, Adapter, Connector, Rdma};

impl<A: Adapter, C: Connector<A>> Rdma<A, C> {
    /// What we know of a region of the peer's, which is asked if that is nothing. `None` if our card
    /// does no accesses on this link.
    fn region(&mut self, link: Link, key: u64) -> Option<Known> {
        let is_able = self.tuning.one_sided && self.cards[0].abilities.shared_slots > 0;
        let entry = self.links.open(link).filter(|_| is_able)?;
        let extras = entry.extras().filter(|it| !it.is_refused[0])?;
        if let Some(known) = extras.regions.get(key) {
            return Some(known);
        }
        extras.notes.try_reserve(1).ok()?;
        extras.regions.ask(key).ok()?;
        extras.notes.push_back(Note::AskRegion(key));
        self.side(link, 0);
        self.settle(link);
        Some(Known::Asked)
    }

    /// Has the endpoint try a parked atomic again.
    pub(super) fn unpark(&mut self, link: Link, sink: &mut dyn Sink) {
        let extras = self.links.table[link].extras.as_mut();
        if let Some(ticket) = extras.and_then(|it| it.parked.take()) {
            sink.transferred(ticket, false);
        }
    }

    /// The address and the key under which the peer's card allows an action now.
    fn locate(&mut self, link: Link, key: u64, address: u64, action: Action) -> Option<(u64, u32)> {
        let Known::Open(opened) = self.region(link, key)? else {
            return None;
        };
        let address = opened.locate(address, action)?;
        self.side(link, 0)?.reserve().ok()?;
        Some((address, opened.key))
    }

    /// Parks an atomic, if an answer that it needs is on its way.
    fn park(&mut self, link: Link, key: u64, ticket: u64) -> Option<()> {
        let is_asked = matches!(self.region(link, key)?, Known::Asked);
        let has_side = self.side(link, 0).is_some();
        let extras = self.links.table[link].extras()?;
        if extras.is_refused[0] || (has_side && !is_asked) {
            return None;
        }
        extras.parked = Some(ticket);
        self.settle(link);
        Some(())
    }
}

impl<A: Adapter, C: Connector<A>> Reach for Rdma<A, C> {
    fn serve(&mut self, domain: &Domain) {
        (self.cards.iter_mut()).for_each(|card| card.keys.serve(domain));
    }

    fn may_do_atomics(&mut self, link: Link, key: u64) -> bool {
        self.cards[0].abilities.atomics
            && match self.region(link, key) {
                Some(Known::Asked) => true,
                Some(Known::Open(opened)) => opened.access.contains(Access::REMOTE_ATOMIC),
                Some(Known::Closed) | None => false,
            }
    }

    unsafe fn access(
        &mut self,
        link: Link,
        key: u64,
        address: u64,
        action: Action,
        ticket: u64,
    ) -> bool {
        let extras = self.links.open(link).and_then(|it| it.extras.as_ref());
        if extras.is_some_and(|it| it.parked.is_some())
            || (action.is_atomic() && !self.may_do_atomics(link, key))
        {
            return false;
        }
        let Some(remote) = self.locate(link, key, address, action) else {
            return action.is_atomic() && self.park(link, key, ticket).is_some();
        };
        let (card, (span, _)) = (&mut self.cards[0], extent(action));
        let access = match action {
            Action::Put(_) => Access::empty(),
            _ => Access::LOCAL_WRITE,
        };
        // SAFETY: the caller's promise. The job ends before its ticket is reported.
        unsafe {
            let is_long = span.len > self.tuning.slot_size;
            let local = is_long.then(|| card.keys.get(&mut card.adapter, span, access));
            let job = Job::new(ticket, action, local.flatten(), remote);
            let side = self.side(link, 0).expect("`locate` found it ready");
            side.push(job);
        }
        self.settle(link);
        true
    }
}
