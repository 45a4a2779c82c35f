//! Messages that came before their receive: keeping, probing, claiming and handing them over.

use alloc::vec::Vec;

use super::connection::Phase;
use super::credit::{SHORT_PAYLOAD, cost};
use super::op::Op;
use super::rendezvous::exposed;
use super::{Buffers, Engine, Flags, OpId, OpKind, Post, Queue, State};
use crate::config::MAX_OPERATIONS;
use crate::device::{Device, Exposure};
use crate::matching::Pattern;
use crate::memory::Span;
use crate::wire::{Credit, Finish, Offer};
use crate::{Envelope, ErrorKind, Filter, Peer, Result, Tag, error};

/// What is known of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Its sender. For any other operation than a receive, the other side.
    pub source: Peer,
    /// Its tag.
    pub tag: Tag,
    /// Its length in bytes, as sent.
    pub len: u64,
    /// Its immediate data.
    pub data: Option<u64>,
}

impl Status {
    #[inline(always)]
    pub(crate) fn new(source: Peer, envelope: Envelope, len: u64) -> Self {
        Self {
            source,
            tag: envelope.key.tag(),
            len,
            data: envelope.data,
        }
    }
}

/// Names a message that was taken out of matching, until it is received or discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClaimId(pub u64);

pub(super) struct Arrival {
    pub status: Status,
    /// The connection that it came on.
    epoch: u32,
    body: Body,
}

pub(super) enum Body {
    Short([u8; SHORT_PAYLOAD]),
    Long(Vec<u8>),
    /// The exposure is good only on the link that was the connection's `links`th.
    Offered {
        ticket: u64,
        exposure: Exposure,
        links: u32,
    },
}

impl<F: Device> Engine<F> {
    /// Describes the message that such a receive would take now. It makes no progress. If there
    /// is none and `source` is lost, that is an error.
    pub fn probe(&mut self, source: Option<Peer>, filter: Filter) -> Result<Option<Status>> {
        let entry = self.state.find_unexpected(source, filter)?;
        Ok(entry.map(|entry| self.state.unexpected.get(entry).status))
    }

    /// Like [`probe`](Self::probe), and takes the message out of matching.
    pub fn claim(
        &mut self,
        source: Option<Peer>,
        filter: Filter,
    ) -> Result<Option<(ClaimId, Status)>> {
        let state = &mut self.state;
        state.claimed.reserve()?;
        let entry = state.find_unexpected(source, filter)?;
        let Some(arrival) = entry.and_then(|entry| state.unexpected.remove(entry)) else {
            return Ok(None);
        };
        let status = arrival.status;
        let index = state.claimed.insert(arrival)?;
        Ok(Some((ClaimId(state.claimed.ticket(index)), status)))
    }

    /// Receives a claimed message.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    pub unsafe fn recv_claimed(
        &mut self,
        claim: ClaimId,
        buffers: Buffers,
        post: Post,
    ) -> Result<OpId> {
        let state = &mut self.state;
        state.ops.reserve()?;
        let arrival = state
            .claimed
            .find(claim.0)
            .and_then(|index| state.claimed.remove(index));
        let arrival =
            arrival.ok_or_else(|| error!(Invalid, "no claimed message has this handle"))?;
        let index = state.ops.insert(|| {
            Op::new(
                OpKind::Receive,
                Peer::ANY,
                Envelope::untagged(),
                buffers,
                post,
            )
        })?;
        let id = state.ops.id(index);
        state.consume(arrival, index);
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

impl State {
    fn find_unexpected(&mut self, source: Option<Peer>, filter: Filter) -> Result<Option<u32>> {
        let entry = self
            .unexpected
            .find(&Pattern::new(filter, source.unwrap_or(Peer::ANY)));
        if let (None, Some(source)) = (entry, source) {
            match self.need_connection(source) {
                Err(error) if !self.is_quiet(error.kind()) => return Err(error),
                _ => {}
            }
        }
        Ok(entry)
    }

    /// Keeps an eager message that is whole and matched nothing.
    pub(super) fn keep_payload(
        &mut self,
        source: Peer,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<()> {
        let mut short = [0; SHORT_PAYLOAD];
        let body = match short.get_mut(..payload.len()) {
            Some(place) => {
                place.copy_from_slice(payload);
                Body::Short(short)
            }
            None => {
                let mut bytes = self.pool.take(payload.len())?;
                bytes.extend_from_slice(payload);
                Body::Long(bytes)
            }
        };
        self.keep(source, envelope, payload.len() as u64, body)
    }

    pub(super) fn keep(
        &mut self,
        source: Peer,
        envelope: Envelope,
        len: u64,
        body: Body,
    ) -> Result<()> {
        let connection = &mut self.peers[source];
        let offered = matches!(body, Body::Offered { .. });
        if offered && connection.offers >= self.tuning.max_operations {
            let setting = MAX_OPERATIONS.name;
            return Err(error!(
                Exhausted,
                "more of the peer's messages are unmatched than {setting} allows"
            ));
        }
        let status = Status::new(source, envelope, len);
        self.unexpected.push(
            envelope.key,
            source,
            Arrival {
                status,
                epoch: connection.epoch,
                body,
            },
        )?;
        if offered {
            connection.offers += 1;
        } else {
            connection.loan.held += cost(len as usize);
        }
        Ok(())
    }

    pub(super) fn on_offer(&mut self, source: Peer, offer: Offer) -> Result<()> {
        let (envelope, len, ticket) = (offer.label.into(), offer.len.get(), offer.ticket.get());
        if let Some(index) = self.match_posted(source, envelope, len) {
            self.accept_offer(index, ticket, exposed(offer.exposure));
        } else if self.closing {
            self.reply(source, Finish::new(ticket, Some(ErrorKind::Closed)));
        } else {
            let links = self.peers[source].links;
            self.keep(
                source,
                envelope,
                len,
                Body::Offered {
                    ticket,
                    exposure: offer.exposure,
                    links,
                },
            )?;
        }
        Ok(())
    }

    fn accept_offer(&mut self, index: u32, ticket: u64, exposure: Option<Exposure>) {
        (self.ops[index].reply, self.ops[index].exposure) = (ticket, exposure);
        self.fetch(index);
    }

    /// Hands a message to the receive `index`.
    pub(super) fn consume(&mut self, arrival: Arrival, index: u32) {
        let Status {
            source,
            tag,
            len,
            data,
        } = arrival.status;
        let op = &mut self.ops[index];
        op.assign(
            source,
            Envelope {
                data,
                ..Envelope::tagged(tag)
            },
            len,
        );
        let connection = self
            .peers
            .get_mut(source)
            .filter(|connection| connection.epoch == arrival.epoch);
        let payload = match (&arrival.body, connection) {
            (Body::Short(bytes), _) => &bytes[..len as usize],
            (Body::Long(bytes), _) => &bytes[..],
            (
                Body::Offered {
                    ticket,
                    exposure,
                    links,
                },
                Some(connection),
            ) => {
                connection.offers -= 1;
                let same_link = connection.phase == Phase::Open && *links == connection.links;
                let exposure = exposed(*exposure).filter(|_| same_link);
                return self.accept_offer(index, *ticket, exposure);
            }
            (Body::Offered { .. }, None) => {
                let kind = self
                    .peers
                    .failure(source)
                    .map_or(ErrorKind::PeerLost, |error| error.kind());
                return self.ops.fail(index, kind);
            }
        };
        // SAFETY: the promise made when the receive was posted.
        op.moved = unsafe { op.buffers.store(0, payload) };
        self.ops.complete_receive(index);
        self.forget_payload(arrival);
    }

    fn forget_payload(&mut self, arrival: Arrival) {
        let (source, cost) = (arrival.status.source, cost(arrival.status.len as usize));
        if let Body::Long(bytes) = arrival.body {
            self.pool.give(bytes);
        }
        match self
            .peers
            .get_mut(source)
            .filter(|connection| connection.epoch == arrival.epoch)
        {
            Some(connection) => {
                connection.loan.held -= cost;
                self.free_credit(source, cost);
            }
            None => self.budget.reclaim(cost),
        }
    }

    #[inline(always)]
    pub(super) fn free_credit(&mut self, source: Peer, cost: u64) {
        if self.peers[source].loan.free(cost) {
            self.repay(source);
        }
    }

    #[cold]
    pub(super) fn repay(&mut self, source: Peer) {
        let amount = self.budget.repay(&mut self.peers[source].loan).into();
        self.reply(
            source,
            Credit {
                amount,
                answer: Credit::UNASKED,
            },
        );
    }

    pub(super) fn on_ask(&mut self, source: Peer, need: u64) {
        let loan = &mut self.peers[source].loan;
        let amount = self.budget.extend(loan, need).into();
        let answer = if loan.covers(need) {
            Credit::ENOUGH
        } else {
            Credit::NO_MORE
        };
        self.reply(source, Credit { amount, answer });
    }

    /// Tells the senders of unmatched offers that no receive will come.
    pub(super) fn reject_unmatched(&mut self) {
        let mut claimed = 0..self.claimed.bound();
        loop {
            let unmatched = self
                .unexpected
                .first()
                .and_then(|entry| self.unexpected.remove(entry));
            let next_claimed = || claimed.find_map(|index| self.claimed.remove(index));
            let Some(arrival) = unmatched.or_else(next_claimed) else {
                return;
            };
            let source = arrival.status.source;
            // After a checkpoint, the answer may have to wait for a new link.
            let waits = (self.peers.get(source)).is_some_and(|to| to.epoch == arrival.epoch);
            match arrival.body {
                Body::Offered { ticket, .. } if waits => {
                    self.reply(source, Finish::new(ticket, Some(ErrorKind::Closed)))
                }
                Body::Offered { .. } => {}
                Body::Short(_) | Body::Long(_) => self.forget_payload(arrival),
            }
        }
    }
}
