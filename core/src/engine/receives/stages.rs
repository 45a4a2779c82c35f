//! Taking the caller's receives through their stages, from when they are posted until they end.

use super::loans::{Fate, Loans};
use super::record::{Multi, Receive, Stage, is_plain};
use crate::diagnosis::Step;
use crate::engine::completions::Completions;
use crate::engine::entry::Entry;
use crate::engine::post::{Flags, OpId, OpKind, Status};
use crate::engine::records::Records;
use crate::envelope::Key;
use crate::matching::{Found, Posted, PostedNode};
use crate::memory::{HAS_ROOM_FOR_CODE, Span};
use crate::slab::List;
use crate::spare::IfHosted;
use crate::{Envelope, ErrorKind, Filter, Peer, Result, Tag};

/// Every receive of an endpoint. Those that name a source are linked into that source's own
/// [`Posted`], which the calls here take as `directed`.
#[derive(Default)]
pub(in crate::engine) struct Receives {
    pub(super) records: Records<Receive>,
    /// Tagged receives from any source, then the others, so that neither is looked up in vain.
    pub(super) wildcards: [Posted; 2],
    pub(super) last_order: u64,
    pub(super) loans: Loans,
    /// The `Tentative` receives that have lost their messages, and are to be started again.
    bereft: List,
    /// No receive is plain then, since the short paths tell no tracer.
    is_traced: IfHosted<bool>,
}

#[inline(always)]
pub(super) fn class_of(key: Key) -> usize {
    usize::from(!key.is_tagged())
}

impl Receives {
    #[inline(always)]
    pub fn records(&self) -> &Records<Receive> {
        &self.records
    }

    #[inline(always)]
    pub fn records_mut(&mut self) -> &mut Records<Receive> {
        &mut self.records
    }

    /// Whether no receive at all could take a message of this key's class from a source.
    #[inline(always)]
    pub fn wants_nothing(&self, directed: &Posted, key: Key) -> bool {
        directed.is_empty() && self.wildcards[class_of(key)].is_empty()
    }

    /// Whether some receive could take a tagged message from a source.
    pub fn wants_tagged(&self, directed: &Posted) -> bool {
        !self.wants_nothing(directed, Envelope::tagged(0).key)
    }

    pub fn begin_tracing(&mut self) {
        self.is_traced.update(|it| *it = true);
    }

    pub fn posted_so_far(&self) -> u64 {
        self.last_order
    }

    /// What a receive asks for, as far as that is still known, and what it needs next.
    pub fn standing_of(&self, receive: &Receive, directed: Option<&Posted>) -> (Filter, Step) {
        let (key, posted) = (receive.key, &self.wildcards[class_of(receive.key)]);
        let (mask, step) = match receive.stage {
            Stage::Held { ref mask } => (Some(**mask), Step::Trigger),
            Stage::Posted { table, .. } => {
                (directed.unwrap_or(posted).mask_of(table), Step::Message)
            }
            Stage::Matched { .. } | Stage::Tentative { .. } | Stage::Retired { .. } => {
                (None, Step::Payload)
            }
        };
        let mask = mask.unwrap_or(u128::MAX);
        (Filter { key, mask }, step)
    }

    /// Links a recorded receive into matching.
    pub fn post(
        &mut self,
        directed: Option<&mut Posted>,
        index: u32,
        filter: Filter,
    ) -> Result<()> {
        let posted = directed.unwrap_or(&mut self.wildcards[class_of(filter.key)]);
        let table = posted.prepare_table(self.records.slab_mut(), filter.mask)?;
        self.last_order += 1;
        let order = self.last_order;
        let receive = &mut self.records[index];
        let is_plain =
            receive.form.is_none() && is_plain(receive.post) && self.is_traced.get() != Some(&true);
        receive.stage = Stage::Posted {
            table,
            is_plain,
            order,
        };
        posted.push(self.records.slab_mut(), table, filter.key, index);
        Ok(())
    }

    /// Finds the receive for a message of `len` bytes, and returns it `Matched`.
    pub fn take_match(
        &mut self,
        directed: &mut Posted,
        key: Key,
        len: u64,
        completions: &mut Completions,
    ) -> Option<u32> {
        loop {
            let (nodes, wildcards) = (self.records.slab(), &self.wildcards[class_of(key)]);
            let is_older = |a: Found, b: Found| nodes[a.index].order() < nodes[b.index].order();
            let (found, is_directed) = match (directed.find(nodes, key), wildcards.find(nodes, key))
            {
                (Some(own), Some(any)) if is_older(any, own) => (any, false),
                (Some(own), _) => (own, true),
                (None, any) => (any?, false),
            };
            let taken = self.take_message(found.index, len, completions);
            if !matches!(taken, Ok((_, false))) {
                let wildcards = &mut self.wildcards[class_of(key)];
                let posted = if is_directed {
                    &mut *directed
                } else {
                    wildcards
                };
                posted.unlink(self.records.slab_mut(), found);
                let mask = posted.mask_at(found);
                self.note_mask(found.index, mask);
            }
            match taken {
                Ok((index, _)) => return Some(index),
                Err(error) => self.fail(found.index, error.kind(), completions),
            }
        }
    }

    /// Gives a message of `len` bytes to the receive `index`. Returns the receive that is now
    /// `Matched`, which for a multi-receive is a new one, and whether `index` takes no more.
    pub fn take_message(
        &mut self,
        index: u32,
        len: u64,
        completions: &mut Completions,
    ) -> Result<(u32, bool)> {
        let receive = &mut self.records[index];
        let (source, key, buffer) = (receive.source, receive.key, receive.buffer);
        let Some(&mut Multi { used, min_free, .. }) = receive.as_multi() else {
            receive.stage = Stage::Matched { parent: None };
            return Ok((index, true));
        };
        let mut post = receive.post;
        completions.prepare(&mut post)?;
        let place = buffer.part(used, len.try_into().unwrap_or(usize::MAX));
        let part = Receive {
            stage: Stage::Matched {
                parent: Some(index),
            },
            ..Receive::plain(source, key, place, post)
        };
        let part = self.records.insert(part, completions)?;
        let (receive, used) = (&mut self.records[index], used + place.span().len);
        if let Some(multi) = receive.as_multi() {
            multi.used = used;
            multi.arriving += 1;
        }
        let is_full = buffer.span().len - used < min_free;
        if is_full {
            receive.stage = Stage::Retired { error: None };
        }
        Ok((part, is_full))
    }

    /// Makes a receive that has just matched `Tentative`, if it asks for that.
    pub fn note_mask(&mut self, index: u32, mask: u128) {
        let receive = &mut self.records[index];
        if HAS_ROOM_FOR_CODE
            && receive.source == Peer::ANY
            && receive.post.flags.contains(Flags::PERSIST)
            && matches!(receive.stage, Stage::Matched { parent: None })
        {
            let ignored = Key(!mask).tag();
            let (low, high) = (ignored.low(), ignored.high());
            receive.stage = Stage::Tentative { low, high };
        }
    }

    /// A receive that has lost its message, and what it asks for. It is in no table.
    pub fn next_bereft(&mut self) -> Option<(u32, Filter)> {
        HAS_ROOM_FOR_CODE.then_some(())?;
        let index = self.bereft.pop(self.records.slab_mut())?;
        let Receive { key, stage, .. } = &self.records[index];
        let &Stage::Tentative { low, high } = stage else {
            unreachable!("only a tentative receive is on this list");
        };
        let (key, mask) = (*key, u128::MAX);
        Some((index, Filter { key, mask }.ignoring(Tag::wide(low, high))))
    }

    /// Ties a matched receive to the peer that is to fill it, and returns how many bytes it holds.
    pub fn begin_filling(&mut self, index: u32, source: Peer) -> usize {
        let receive = &mut self.records[index];
        receive.source = source;
        receive.capacity()
    }

    /// Ends a matched receive with the whole payload of its message.
    pub fn fill(
        &mut self,
        index: u32,
        status: Status,
        payload: &[u8],
        completions: &mut Completions,
    ) {
        let stored = self.records[index].store(0, payload);
        self.finish(index, status, stored, None, completions);
    }

    /// Ends a matched receive that has `stored` bytes of its message. An `error` says that the
    /// message is lost, and the caller then asks for the [`next_bereft`](Self::next_bereft).
    pub fn finish(
        &mut self,
        index: u32,
        status: Status,
        stored: usize,
        error: Option<ErrorKind>,
        completions: &mut Completions,
    ) {
        let (op, receive) = (self.records.id(index), &mut self.records[index]);
        let is_returnable = receive.is_returnable();
        if HAS_ROOM_FOR_CODE && error.is_some() && matches!(receive.stage, Stage::Tentative { .. })
        {
            receive.source = Peer::ANY;
            if let Some(loan) = self.loans.remove(op) {
                receive.buffer = loan.buffer;
            }
            return self.bereft.push(self.records.slab_mut(), index);
        }
        self.end(index, status, stored, error, completions);
        if is_returnable {
            self.on_loan_filled(op, error.map_or(Ok(stored), Err), completions);
        }
    }

    /// Does with a payload that has just arrived what was decided meanwhile.
    fn on_loan_filled(
        &mut self,
        op: OpId,
        outcome: Result<usize, ErrorKind>,
        completions: &mut Completions,
    ) {
        let Some(loan) = self.loans.get_mut(op) else {
            return;
        };
        loan.on_filled(outcome);
        match loan.fate {
            Fate::Open => {}
            Fate::Returned => loan.secure(),
            Fate::Inherited(heir) => self.pass_on(op, heir, completions),
            Fate::Discarded => drop(self.loans.remove(op)),
        }
    }

    /// Ends the loan of `op`, which is no longer arriving, and the receive `heir` with it.
    pub(super) fn pass_on(&mut self, op: OpId, heir: u32, completions: &mut Completions) {
        let Some(loan) = self.loans.remove(op) else {
            return;
        };
        let status = loan.message.status();
        match loan.payload() {
            Some(Ok(payload)) => self.fill(heir, status, payload, completions),
            lost => self.finish(heir, status, 0, lost.and_then(Result::err), completions),
        }
    }

    fn end(
        &mut self,
        index: u32,
        status: Status,
        stored: usize,
        error: Option<ErrorKind>,
        completions: &mut Completions,
    ) {
        let receive = &self.records[index];
        let stored = Span {
            len: stored,
            ..receive.buffer.span()
        };
        let error = error.or((status.len > stored.len as u64).then_some(ErrorKind::Truncated));
        let post = receive.post;
        let entry = Entry::new(OpKind::Receive, post, status, stored).with_error(error);
        let retired = match receive.stage {
            Stage::Matched {
                parent: Some(parent),
            } => self.end_part_of(parent).map(|error| (parent, error)),
            _ => None,
        };
        // The last message of a retired buffer releases it, unless the buffer has a failure of its
        // own to report after that.
        let releases = matches!(retired, Some((_, None)));
        let entry = if releases { entry.releasing() } else { entry };
        self.records.finish(index, post, entry, completions);
        match retired {
            Some((parent, None)) => {
                completions.withdraw(self.records[parent].post.queue);
                self.records.slab_mut().delete(parent);
            }
            Some((parent, Some(error))) => self.fail(parent, error, completions),
            None => {}
        }
    }

    /// If that was the last message of a retired buffer, returns how the buffer ends.
    fn end_part_of(&mut self, parent: u32) -> Option<Option<ErrorKind>> {
        let receive = &mut self.records[parent];
        let multi = receive.as_multi()?;
        multi.arriving -= 1;
        match (multi.arriving, &receive.stage) {
            (0, Stage::Retired { error }) => Some(*error),
            _ => None,
        }
    }

    /// Fails a receive that has no message and is in no table. A multi-receive waits for the
    /// messages that it has taken.
    pub fn fail(&mut self, index: u32, error: ErrorKind, completions: &mut Completions) {
        let (receive, error) = (&mut self.records[index], Some(error));
        let kind = match receive.as_multi() {
            Some(Multi { arriving: 1.., .. }) => return receive.stage = Stage::Retired { error },
            Some(_) => OpKind::MultiReceive,
            None => OpKind::Receive,
        };
        let (key, post) = (receive.key, receive.post);
        let status = Status::new(receive.source, Envelope { key, data: None }, 0);
        let entry = Entry::new(kind, post, status, receive.buffer.span().take(0));
        self.records
            .finish(index, post, entry.with_error(error), completions);
    }

    /// Fails a receive that is held or posted, and returns false if it is too late for that.
    pub fn cancel(
        &mut self,
        directed: Option<&mut Posted>,
        index: u32,
        why: ErrorKind,
        completions: &mut Completions,
    ) -> bool {
        let receive = &self.records[index];
        match receive.stage {
            Stage::Held { .. } => {}
            Stage::Posted { table, .. } => {
                let posted = directed.unwrap_or(&mut self.wildcards[class_of(receive.key)]);
                let found = posted.locate(self.records.slab(), table, index);
                posted.unlink(self.records.slab_mut(), found);
            }
            Stage::Tentative { .. } => {
                self.records[index].stage = Stage::Matched { parent: None };
                return false;
            }
            Stage::Matched { .. } | Stage::Retired { .. } => return false,
        }
        self.fail(index, why, completions);
        true
    }

    /// Fails the receives that wait for one source.
    pub fn fail_all(
        &mut self,
        directed: &mut Posted,
        why: ErrorKind,
        completions: &mut Completions,
    ) {
        let mut all = directed.drain(self.records.slab_mut());
        while let Some(index) = all.pop(self.records.slab_mut()) {
            self.fail(index, why, completions);
        }
    }

    /// Gives back the memory of a burst.
    pub fn trim<'a>(&mut self, directed: impl Iterator<Item = &'a mut Posted>) {
        if self.records.slab().is_oversized() {
            let nodes = self.records.slab_mut();
            directed.for_each(|posted| posted.trim(nodes));
            self.wildcards
                .iter_mut()
                .for_each(|posted| posted.trim(nodes));
            self.records.trim();
        }
    }
}
