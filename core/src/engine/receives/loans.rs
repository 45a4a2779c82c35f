//! The messages of returnable receives, from their match until the caller keeps or returns them.
//!
//! A returned message waits in matching like any other, even while its payload is still arriving
//! in the buffer of the receive that returned it. The receive that matches it next is its *heir*.

use alloc::vec::Vec;

use hashbrown::HashTable;

use crate::engine::buffers::LentSpan;
use crate::engine::post::{OpId, Status};
use crate::hash::fold;
use crate::memory::{HAS_ROOM_FOR_CODE, Span};
use crate::{Envelope, ErrorKind, Peer};

/// A message that is too long for its buffer is fetched whole, for an heir with a longer one. Past
/// this length it is not, or a peer could make us allocate without limit.
pub(crate) const LONGEST_RESCUE: u64 = 64 << 20;

/// What matching needs to know of a message.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Message {
    pub envelope: Envelope,
    pub source: Peer,
    pub len: u64,
    /// Its place in the order of arrival.
    pub order: u64,
}

impl Message {
    pub fn status(&self) -> Status {
        Status::new(self.source, self.envelope, self.len)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Fate {
    /// The caller has yet to decide.
    Open,
    Returned,
    /// It goes to this receive.
    Inherited(u32),
    Discarded,
}

pub(super) struct Loan {
    op: OpId,
    pub message: Message,
    pub fate: Fate,
    /// If the receive is an heir: the one whose payload it waits for.
    pub waits_for: Option<OpId>,
    /// How many bytes were stored, or why the message is lost. `None` while it is arriving.
    outcome: Option<Result<usize, ErrorKind>>,
    /// The caller's.
    pub buffer: LentSpan,
    /// Where the payload is, unless that is `buffer`.
    own: Option<Vec<u8>>,
}

impl Loan {
    /// Makes the loan of the receive `op`, and says where that is to store the payload.
    pub fn new(op: OpId, message: Message, buffer: LentSpan, is_unsized: bool) -> (Self, LentSpan) {
        let room = buffer.span().len;
        let len = match message.len {
            len if is_unsized || len <= LONGEST_RESCUE => len,
            // The caller's buffer is elsewhere, and must get the start.
            _ if room == 0 => LONGEST_RESCUE,
            _ => 0,
        };
        let len = usize::try_from(len).ok().filter(|len| *len > room);
        let mut own = len.and_then(with_capacity);
        let place = own.as_mut().zip(len).map_or(buffer, |(own, len)| {
            let start = own.as_mut_ptr();
            // SAFETY: the loan keeps that room, and leaves it alone, until the receive has ended.
            unsafe { LentSpan::new(Span { start, len }) }
        });
        let loan = Self {
            op,
            message,
            fate: Fate::Open,
            waits_for: None,
            outcome: None,
            buffer,
            own,
        };
        (loan, place)
    }

    pub fn is_arriving(&self) -> bool {
        self.outcome.is_none()
    }

    /// Notes how the receive has ended.
    pub fn on_filled(&mut self, outcome: Result<usize, ErrorKind>) {
        self.outcome = Some(outcome);
        if let (Some(own), Ok(stored)) = (&mut self.own, outcome) {
            // SAFETY: the receive has stored that many bytes in its room.
            unsafe { own.set_len(stored) };
        }
    }

    /// The payload, once it is here. It [is secured](Self::secure) before the caller's buffer goes.
    pub fn payload(&self) -> Option<Result<&[u8], ErrorKind>> {
        Some(self.outcome?.map(|stored| match &self.own {
            Some(own) => own,
            // SAFETY: the receive has stored them, and its owner still lends the buffer.
            None => unsafe { self.buffer.span().take(stored).bytes() },
        }))
    }

    /// Copies a payload that is here out of the caller's buffer.
    pub fn secure(&mut self) {
        let Some(Ok(payload)) = self.payload().filter(|_| self.own.is_none()) else {
            return;
        };
        match with_capacity(payload.len()) {
            Some(mut own) => {
                own.extend_from_slice(payload);
                self.own = Some(own);
            }
            None => self.outcome = Some(Err(ErrorKind::OutOfMemory)),
        }
    }

    /// The payload, if it did not go to the caller's buffer.
    pub fn into_own(self) -> Option<Vec<u8>> {
        self.own
    }
}

fn with_capacity(len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).ok().map(|()| bytes)
}

/// The loans, by their receives.
#[derive(Default)]
pub(in crate::engine) struct Loans(HashTable<Loan>);

fn hash(op: OpId) -> u64 {
    fold(op.0, 0)
}

impl Loans {
    /// Returns false if there is no memory for it.
    pub(super) fn insert(&mut self, loan: Loan) -> bool {
        let has_room = self.0.try_reserve(1, |it| hash(it.op)).is_ok();
        if has_room {
            self.0.insert_unique(hash(loan.op), loan, |it| hash(it.op));
        }
        has_room
    }

    pub(super) fn get_mut(&mut self, op: OpId) -> Option<&mut Loan> {
        HAS_ROOM_FOR_CODE.then_some(())?;
        self.0.find_mut(hash(op), |it| it.op == op)
    }

    /// Whether the payload of `op` is still arriving, and no other message of its sender is on loan.
    pub(super) fn is_arriving_alone(&self, op: OpId, source: Peer) -> bool {
        let mut loans = self.0.iter().filter(|it| it.message.source == source);
        loans.all(|it| it.op == op && it.is_arriving())
    }

    pub(super) fn remove(&mut self, op: OpId) -> Option<Loan> {
        let found = self.0.find_entry(hash(op), |it| it.op == op).ok()?;
        Some(found.remove().0)
    }
}
