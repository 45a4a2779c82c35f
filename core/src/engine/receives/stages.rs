//! The caller's receives, from when they are posted until they end.
//!
//! | Stage | It is | Next |
//! |---|---|---|
//! | `Held` | Waiting for its trigger | `Posted` or `Matched`; cancelled |
//! | `Posted` | Linked into the `Posted` of its source, or into ours if it has none | Ended by a whole message; `Matched`; cancelled |
//! | `Matched` | Being filled by a transfer | Ended |
//! | `Retired` | A multi-receive buffer that takes no more messages | Released by the last one that is still arriving |

use alloc::boxed::Box;

use crate::engine::buffers::{Lent, LentSpan};
use crate::engine::completions::Completions;
use crate::engine::entry::Entry;
use crate::engine::post::{Flags, OpKind, Post, Status};
use crate::engine::records::{Operation, Owner, Record, Records};
use crate::envelope::Key;
use crate::matching::{Found, Posted, PostedNode};
use crate::memory::{Span, try_box};
use crate::{Envelope, ErrorKind, Filter, Peer, Result};

/// A receive, which is also its own node in matching.
pub(in crate::engine) struct Receive {
    pub(super) key: Key,
    pub(super) buffer: LentSpan,
    pub(super) post: Post,
    pub(super) stage: Stage,
    /// What only a receive of an unusual form has.
    pub(super) form: Option<Box<Form>>,
    pub(super) source: Peer,
}

const _: () = assert!(size_of::<Option<Record<Receive>>>() <= 80);

pub(super) enum Stage {
    Held {
        mask: Box<u128>,
    },
    Posted {
        table: u16,
        /// It has one buffer and no counter, and its success is reported.
        is_plain: bool,
        order: u64,
    },
    /// If it takes one message for a multi-receive, `parent` is that buffer.
    Matched {
        parent: Option<u32>,
    },
    Retired {
        error: Option<ErrorKind>,
    },
}

pub(super) enum Form {
    Pieces(Lent),
    Multi(Multi),
}

pub(super) struct Multi {
    used: usize,
    min_free: usize,
    /// How many of its messages are `Matched`.
    arriving: u32,
}

#[inline(always)]
pub(super) fn is_plain(post: Post) -> bool {
    post.counter.is_none() && !post.flags.contains(Flags::QUIET)
}

impl Receive {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn plain(source: Peer, key: Key, buffer: LentSpan, post: Post) -> Self {
        Self {
            key,
            buffer,
            post,
            stage: Stage::Matched { parent: None },
            form: None,
            source,
        }
    }

    pub fn new(source: Peer, key: Key, buffers: Lent, post: Post) -> Result<Self> {
        match buffers.as_span() {
            Some(buffer) => Ok(Self::plain(source, key, buffer, post)),
            None => Self::plain(source, key, LentSpan::NOWHERE, post).with(Form::Pieces(buffers)),
        }
    }

    /// Makes it take message after message, until fewer than `min_free` bytes are left.
    pub fn multi(self, min_free: usize) -> Result<Self> {
        self.with(Form::Multi(Multi {
            used: 0,
            min_free: min_free.max(1),
            arriving: 0,
        }))
    }

    pub fn held(self, mask: u128) -> Result<Self> {
        let stage = Stage::Held {
            mask: try_box(mask)?,
        };
        Ok(Self { stage, ..self })
    }

    fn with(self, form: Form) -> Result<Self> {
        let form = Some(try_box(form)?);
        Ok(Self { form, ..self })
    }

    pub fn source(&self) -> Peer {
        self.source
    }

    /// What it asks for, if it waits for a trigger.
    pub fn held_filter(&self) -> Option<Filter> {
        let key = self.key;
        match &self.stage {
            Stage::Held { mask } => Some(Filter { key, mask: **mask }),
            _ => None,
        }
    }

    fn pieces(&self) -> Option<&Lent> {
        match self.form.as_deref()? {
            Form::Pieces(pieces) => Some(pieces),
            Form::Multi(_) => None,
        }
    }

    fn as_multi(&mut self) -> Option<&mut Multi> {
        match self.form.as_deref_mut()? {
            Form::Multi(multi) => Some(multi),
            Form::Pieces(_) => None,
        }
    }

    fn capacity(&self) -> usize {
        self.pieces().map_or(self.buffer.span().len, Lent::len)
    }

    /// Stores as much of `bytes` at `offset` as fits, and returns how much that was.
    pub fn store(&self, offset: usize, bytes: &[u8]) -> usize {
        match self.pieces() {
            Some(pieces) => pieces.store(offset, bytes),
            None => self.buffer.part(offset, bytes.len()).store(bytes),
        }
    }

    /// The first piece of the `len` bytes from `offset`.
    pub fn place(&self, offset: usize, len: usize) -> Option<Span> {
        match self.pieces() {
            Some(pieces) => pieces.spans(offset, len).next(),
            None => Some(self.buffer.part(offset, len).span()).filter(|span| span.len > 0),
        }
    }
}

impl Operation for Receive {
    const OWNER: Owner = Owner::Receives;

    #[inline(always)]
    fn post(&self) -> Post {
        self.post
    }

    fn post_mut(&mut self) -> &mut Post {
        &mut self.post
    }
}

impl PostedNode for Record<Receive> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn key(&self) -> Option<Key> {
        match self {
            Self::Pending(receive) => Some(receive.key),
            Self::Ended(_) => None,
        }
    }

    fn order(&self) -> u64 {
        match self {
            Self::Pending(Receive {
                stage: Stage::Posted { order, .. },
                ..
            }) => *order,
            _ => unreachable!("only a posted receive is in a table"),
        }
    }
}

/// Every receive of an endpoint. Those that name a source are linked into that source's own
/// [`Posted`], which the calls here take as `directed`.
#[derive(Default)]
pub(in crate::engine) struct Receives {
    pub(super) records: Records<Receive>,
    /// Tagged receives from any source, then the others, so that neither is looked up in vain.
    pub(super) wildcards: [Posted; 2],
    pub(super) last_order: u64,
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
        let is_plain = receive.form.is_none() && is_plain(receive.post);
        receive.stage = Stage::Posted {
            table,
            is_plain,
            order,
        };
        posted.push(self.records.slab_mut(), table, filter.key, index);
        Ok(())
    }

    /// Completes any receive that takes a whole message, and returns false if there is none.
    pub fn deliver_any(
        &mut self,
        directed: &mut Posted,
        (source, envelope): (Peer, Envelope),
        payload: &[u8],
        completions: &mut Completions,
    ) -> bool {
        let status = Status::new(source, envelope, payload.len() as u64);
        let matched = self.take_match(directed, envelope.key, status.len, completions);
        if let Some(index) = matched {
            self.fill(index, status, payload, completions);
        }
        matched.is_some()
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

    /// Ends a matched receive that has `stored` bytes of its message.
    pub fn finish(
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
