//! The caller's sends, puts, gets, atomics and flushes that did not end within their call.
//!
//! | Stage | It is | On its connection's list | Next |
//! |---|---|---|---|
//! | `Held` | Waiting for its trigger | | `Waiting`; cancelled |
//! | `Waiting` | Behind others, or short of credit | `waiting` | `Offered`, `Leaving`, `Awaiting` or `WithCard`; cancelled |
//! | `Offered` | Announced, without its payload | `sent` | `Streaming` on a Pull; ended by a Finish |
//! | `Streaming` | Sending Data in turns | `streams` | `Leaving` |
//! | `Leaving` | Wholly in the outbox | `sent` | Ended, or `Awaiting`, once it is written |
//! | `Awaiting` | Waiting for the peer's results or verdict | `sent` | Ended by a Finish |
//! | `WithCard` | Being carried out by a card | `sent` | Ended; `Waiting` if the card fails |
//! | `Concealing` | Over, but its buffer is still exposed | `concealing` | Ended on the next service |

use core::time::Duration;

use super::buffers::Lent;
use super::completions::Completions;
use super::credit::{RECORD, cost};
use super::entry::Entry;
use super::pool::Pool;
use super::post::{Flags, OpKind, Post, Status};
use super::records::{Operation, Owner, Records};
use crate::Instant;
use crate::atomic::{self, Datatype};
use crate::config::SEND_BUDGET;
use crate::device::Exposure;
use crate::envelope::Key;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::memory::Span;
use crate::{Envelope, ErrorKind, Peer, Remote, Result, error};

/// How long nothing must move before a full budget is taken for a deadlock.
const DEADLOCK: Duration = Duration::from_millis(500);

pub(super) enum Work {
    Send(Envelope),
    Put { at: Remote, data: Option<u64> },
    Get(Remote),
    Atomic(Update),
    Flush,
}

/// An atomic. Its operands are the operation's `bytes`.
pub(super) struct Update {
    pub at: Remote,
    pub datatype: Datatype,
    pub operation: atomic::Operation,
    /// Empty once they have been copied behind the operands.
    pub compare: Lent,
    pub results: Option<Lent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Held,
    Waiting,
    Offered,
    /// `reply` is the peer's ticket for the Data.
    Streaming {
        reply: u64,
        sent: usize,
        wanted: usize,
    },
    Leaving,
    Awaiting {
        received: usize,
    },
    WithCard,
    Concealing {
        error: Option<ErrorKind>,
    },
}

pub(super) struct Outgoing {
    pub post: Post,
    pub work: Work,
    /// What it sends; for a get, where it stores.
    pub bytes: Lent,
    /// The length of the message, or of the range in the region.
    pub len: usize,
    pub peer: Peer,
    pub stage: Stage,
    /// Whether it takes effect out of turn, so that later puts and gets must wait for it.
    pub is_deferred: bool,
    pub exposure: Option<Exposure>,
    /// What it holds of the send budget.
    charge: u64,
}

impl Outgoing {
    pub fn new(peer: Peer, work: Work, bytes: Lent, post: Post) -> Self {
        let len = match &work {
            Work::Atomic(Update {
                results: Some(results),
                ..
            }) => results.len(),
            _ => bytes.len(),
        };
        Self {
            post,
            work,
            bytes,
            len,
            peer,
            stage: Stage::Held,
            is_deferred: false,
            exposure: None,
            charge: 0,
        }
    }

    pub fn has(&self, flags: Flags) -> bool {
        self.post.flags.intersects(flags)
    }

    /// Where the peer's Data goes.
    pub fn results(&self) -> Option<&Lent> {
        match &self.work {
            Work::Get(_) => Some(&self.bytes),
            Work::Atomic(update) => update.results.as_ref(),
            Work::Send(_) | Work::Put { .. } | Work::Flush => None,
        }
    }

    /// Lets `store` add to the results that have arrived, and returns how many bytes it added.
    pub fn store_results(&mut self, store: impl FnOnce(&Lent, usize) -> usize) -> Option<usize> {
        let Stage::Awaiting { received } = self.stage else {
            return None;
        };
        let stored = store(self.results()?, received);
        self.stage = Stage::Awaiting {
            received: received + stored,
        };
        Some(stored)
    }

    /// Whether the caller may take it as done already, so that a close has to see it through.
    pub fn is_owed(&self) -> bool {
        self.has(Flags::COPY) && !self.has(Flags::SYNC) && self.results().is_none()
    }

    /// The key of a send's message. Any other work has that of an untagged one.
    pub fn key(&self) -> Key {
        match self.work {
            Work::Send(envelope) => envelope.key,
            _ => Envelope::untagged().key,
        }
    }

    pub fn entry(&self, error: Option<ErrorKind>) -> Entry {
        let untagged = Envelope::untagged();
        let (kind, envelope) = match self.work {
            Work::Send(envelope) => (OpKind::Send, envelope),
            Work::Put { data, .. } => (OpKind::Put, Envelope { data, ..untagged }),
            Work::Get(_) => (OpKind::Get, untagged),
            Work::Atomic(_) => (OpKind::Atomic, untagged),
            Work::Flush => (OpKind::Flush, untagged),
        };
        let results = self.results().filter(|_| error.is_none());
        let buffer = results.unwrap_or(&self.bytes).as_span();
        let stored = Span {
            start: buffer.map_or(core::ptr::null_mut(), |it| it.span().start),
            len: results.map_or(0, Lent::len),
        };
        let status = Status::new(self.peer, envelope, self.len as u64);
        Entry::new(kind, self.post, status, stored).with_error(error)
    }
}

impl Operation for Outgoing {
    const OWNER: Owner = Owner::Outgoing;

    fn post(&self) -> Post {
        self.post
    }

    fn post_mut(&mut self) -> &mut Post {
        &mut self.post
    }
}

/// Every outgoing operation of an endpoint, and the budget for those that the caller need not keep.
pub(super) struct Backlog {
    records: Records<Outgoing>,
    charged: u64,
    budget: u64,
    /// The budget, or more while that would be a deadlock.
    limit: u64,
    /// Since when a caller has been held back and nothing has left.
    stuck_since: Option<Instant>,
    pool: Pool,
}

impl Backlog {
    pub fn new(budget: u64) -> Self {
        Self {
            records: Records::default(),
            charged: 0,
            budget,
            limit: budget,
            stuck_since: None,
            pool: Pool::new((budget / 8).min(1 << 30) as usize),
        }
    }

    #[inline(always)]
    pub fn records(&self) -> &Records<Outgoing> {
        &self.records
    }

    #[inline(always)]
    pub fn records_mut(&mut self) -> &mut Records<Outgoing> {
        &mut self.records
    }

    /// Records an operation whose queue is ready, with a copy of its bytes if it asks for one.
    pub fn insert(&mut self, mut op: Outgoing, completions: &mut Completions) -> Result<u32> {
        let copies = op.has(Flags::COPY) && !matches!(op.work, Work::Get(_));
        let compared = match &op.work {
            Work::Atomic(update) => update.compare.len(),
            _ => 0,
        };
        if copies {
            op.charge = cost(op.bytes.len() + compared);
        } else if op.has(Flags::THROTTLE) {
            op.charge = RECORD;
        }
        // One operation always fits, or a small budget would hold a long one back for ever.
        if op.charge > 0 && self.charged > 0 && self.charged + op.charge > self.limit {
            let setting = SEND_BUDGET.name;
            return Err(error!(
                Busy,
                "operations that have yet to leave fill {setting}: make progress, or raise it"
            ));
        }
        if copies {
            let mut copy = self.pool.take(op.bytes.len() + compared)?;
            let mut append = |lent: &Lent| {
                lent.slices(0, usize::MAX)
                    .for_each(|piece| copy.extend_from_slice(piece));
            };
            append(&op.bytes);
            if let Work::Atomic(update) = &mut op.work {
                append(&core::mem::replace(&mut update.compare, Lent::nothing()));
            }
            op.bytes = Lent::copied(copy);
        }
        let charge = op.charge;
        let index = self.records.insert(op, completions)?;
        self.charged += charge;
        Ok(index)
    }

    /// Notes that a caller was held back, while peers' short sends that cost `stalled` wait for its
    /// receives. Callers that all send before they receive would hold each other back for ever, so
    /// if that is much and nothing moves, the limit doubles.
    #[cold]
    pub fn note_refusal(&mut self, stalled: u64, now: impl FnOnce() -> Instant) {
        if stalled < self.budget / 2 {
            return;
        }
        let now = now();
        if now - *self.stuck_since.get_or_insert(now) >= DEADLOCK {
            (self.limit, self.stuck_since) = (self.limit.max(RECORD).saturating_mul(2), None);
        }
    }

    /// Ends an operation that is on no list.
    pub fn finish(&mut self, index: u32, error: Option<ErrorKind>, completions: &mut Completions) {
        let op = &mut self.records[index];
        self.charged -= op.charge;
        if HAS_ROOM_FOR_CODE && op.charge > 0 {
            self.stuck_since = None;
            self.limit = if self.charged == 0 {
                self.budget
            } else {
                self.limit
            };
        }
        if let Some(copy) = op.bytes.take_copy() {
            self.pool.give(copy);
        }
        let (post, entry) = (op.post, op.entry(error));
        self.records.finish(index, post, entry, completions);
    }
}
