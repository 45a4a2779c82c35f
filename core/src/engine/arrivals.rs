//! Messages that came before their receive, and the budget that their payloads live on.

use alloc::vec::Vec;

use super::credit::{Budget, SHORT_PAYLOAD, cost};
use super::pool::Pool;
use super::post::{ClaimId, OpId, Status};
use crate::device::{Exposure, MAX_INJECT};
use crate::envelope::Key;
use crate::matching::{Pattern, Unexpected, UnexpectedNode};
use crate::memory::{HAS_ROOM_FOR_CODE, copy_slice};
use crate::slab::Slab;
use crate::{Envelope, Peer, Result};

pub(super) struct Arrival {
    pub envelope: Envelope,
    pub len: u64,
    pub source: Peer,
    /// The connection that it came on, whose window it is charged to.
    pub epoch: u32,
    pub body: Body,
}

pub(super) enum Body {
    Short([u8; SHORT_PAYLOAD]),
    Long(Vec<u8>),
    /// The payload is still with the sender.
    Offered(Offered),
    /// This receive has given it back. The payload is in its loan, and costs no credit.
    Returned(OpId),
}

#[derive(Clone, Copy)]
pub(super) struct Offered {
    pub ticket: u64,
    pub exposure: Exposure,
    /// The exposure is good only on the link that was the connection's `link_number`th.
    pub link_number: u32,
}

impl Arrival {
    #[inline(always)]
    pub fn status(&self) -> Status {
        Status::new(self.source, self.envelope, self.len)
    }

    fn stalled_cost(&self) -> u64 {
        let is_short = HAS_ROOM_FOR_CODE && self.len <= MAX_INJECT as u64;
        match self.body {
            Body::Offered(_) if is_short => cost(self.len as usize),
            _ => 0,
        }
    }

    /// The payload, if it is here.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn payload(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Short(bytes) => Some(&bytes[..SHORT_PAYLOAD.min(self.len as usize)]),
            Body::Long(bytes) => Some(bytes),
            Body::Offered(_) | Body::Returned(_) => None,
        }
    }
}

impl UnexpectedNode for Arrival {
    #[inline(always)]
    fn key_and_source(&self) -> (Key, Peer) {
        (self.envelope.key, self.source)
    }
}

pub(super) struct Arrivals {
    unmatched: Unexpected<Arrival>,
    /// Taken out of matching, for a receive that names them.
    claimed: Slab<Arrival>,
    budget: Budget,
    pool: Pool,
    stalled: u64,
}

impl Arrivals {
    pub fn new(budget: u64) -> Self {
        Self {
            unmatched: Unexpected::default(),
            claimed: Slab::default(),
            stalled: 0,
            budget: Budget::new(budget),
            pool: Pool::new((budget / 32).min(1 << 30) as usize),
        }
    }

    pub fn budget(&mut self) -> &mut Budget {
        &mut self.budget
    }

    pub fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    /// Whether no message waits to be matched.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.unmatched.is_empty()
    }

    /// How many wait to be matched. Claimed ones do not count.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.unmatched.len()
    }

    pub fn count(&self) -> usize {
        self.unmatched.len() + self.claimed.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arrival> {
        let claimed = self.claimed.iter().map(|(_, arrival)| arrival);
        self.unmatched.iter().chain(claimed)
    }

    /// Those that wait to be matched, oldest first.
    pub fn unmatched(&self) -> impl Iterator<Item = &Arrival> {
        self.unmatched.iter()
    }

    pub fn keep(&mut self, arrival: Arrival) -> Result<()> {
        let stalled = self.unmatched.push(|| arrival)?.stalled_cost();
        self.stalled += stalled;
        Ok(())
    }

    /// What the short messages cost their senders that wait here with no payload.
    pub fn stalled(&self) -> u64 {
        self.stalled
    }

    /// Keeps a whole message, with a copy of its payload.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn keep_copy(
        &mut self,
        source: Peer,
        epoch: u32,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<()> {
        let arrival = |body| Arrival {
            envelope,
            len: payload.len() as u64,
            source,
            epoch,
            body,
        };
        if payload.len() > SHORT_PAYLOAD {
            let mut bytes = self.pool.take(payload.len())?;
            bytes.extend_from_slice(payload);
            return self.keep(arrival(Body::Long(bytes)));
        }
        let kept = self.unmatched.push(|| arrival(Body::Short([0; _])))?;
        if let Body::Short(bytes) = &mut kept.body {
            copy_slice(payload, bytes);
        }
        Ok(())
    }

    /// The entry of the oldest message that `pattern` takes.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        self.unmatched.find(pattern)
    }

    /// The entry of the oldest message of all, if `pattern` takes it.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn first_if(&self, pattern: &Pattern) -> Option<u32> {
        self.unmatched.first_if(pattern)
    }

    /// The place in the order of arrival of the message `entry`, or else of one that comes now.
    pub fn order_of(&mut self, entry: Option<u32>) -> u64 {
        match entry {
            Some(entry) => self.unmatched.order_of(entry),
            None => self.unmatched.next_order(),
        }
    }

    pub fn clock(&self) -> u64 {
        self.unmatched.clock()
    }

    /// Keeps a message that has been given back, in that place.
    pub fn restore(&mut self, order: u64, arrival: Arrival) -> Result<()> {
        self.unmatched.restore(order, arrival)
    }

    /// Drops the offer with this ticket from a connection, and returns false if none is unmatched.
    pub fn withdraw(&mut self, source: Peer, epoch: u32, ticket: u64) -> bool {
        let entry = self.unmatched.position(|it| {
            let has_ticket = matches!(it.body, Body::Offered(offer) if offer.ticket == ticket);
            has_ticket && (it.source, it.epoch) == (source, epoch)
        });
        entry.and_then(|entry| self.remove(entry)).is_some()
    }

    #[inline(always)]
    pub fn get(&self, entry: u32) -> &Arrival {
        self.unmatched.get(entry)
    }

    pub fn remove(&mut self, entry: u32) -> Option<Arrival> {
        let arrival = self.unmatched.remove(entry)?;
        self.stalled -= arrival.stalled_cost();
        Some(arrival)
    }

    /// Drops a message that has been copied out.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn delete(&mut self, entry: u32) {
        match self.get(entry).body {
            Body::Short(_) => self.unmatched.delete(entry),
            _ => self.delete_long(entry),
        }
    }

    #[inline(never)]
    fn delete_long(&mut self, entry: u32) {
        if let Some(arrival) = self.remove(entry) {
            self.recycle(arrival);
        }
    }

    pub fn recycle(&mut self, arrival: Arrival) {
        if let Body::Long(bytes) = arrival.body {
            self.pool.give(bytes);
        }
    }

    /// Takes a message out of matching.
    pub fn claim(&mut self, entry: u32) -> Result<Option<ClaimId>> {
        self.claimed.reserve()?;
        let Some(arrival) = self.remove(entry) else {
            return Ok(None);
        };
        let index = self.claimed.insert(arrival)?;
        Ok(Some(ClaimId(self.claimed.ticket(index))))
    }

    pub fn take_claimed(&mut self, claim: ClaimId) -> Option<Arrival> {
        self.claimed.remove(self.claimed.find(claim.0)?)
    }

    /// Takes any message, claimed or not. `next_claim` is where the search for claimed ones goes on.
    pub fn take_any(&mut self, next_claim: &mut u32) -> Option<Arrival> {
        if let Some(entry) = self.unmatched.first() {
            return self.remove(entry);
        }
        *next_claim =
            (*next_claim..self.claimed.bound()).find(|at| self.claimed.get(*at).is_some())?;
        self.claimed.remove(*next_claim)
    }

    pub fn is_oversized(&self) -> bool {
        self.unmatched.is_oversized() || self.claimed.is_oversized()
    }

    /// Gives back the memory of a burst.
    pub fn trim(&mut self) {
        self.unmatched.trim();
        if self.claimed.is_oversized() {
            self.claimed.trim();
        }
    }
}
