//! One receive: its buffer, its form and its stage.
//!
//! | Stage | It is | Next |
//! |---|---|---|
//! | `Held` | Waiting for its trigger | `Posted` or `Matched`; cancelled |
//! | `Posted` | Linked into the `Posted` of its source, or into ours if it has none | Ended by a whole message; `Matched`; cancelled |
//! | `Matched` | Being filled by a transfer | Ended |
//! | `Tentative` | The same, from any source, with [`Flags::PERSIST`] | Ended; `Matched` by a cancel; `Posted` if its sender is lost |
//! | `Retired` | A multi-receive buffer that takes no more messages | Released by the last one that is still arriving |

use alloc::boxed::Box;

use crate::engine::buffers::{Lent, LentSpan};
use crate::engine::entry::Entry;
use crate::engine::post::{Completion, Flags, OpKind, Post, Status};
use crate::engine::records::{Operation, Owner, Record};
use crate::envelope::Key;
use crate::matching::PostedNode;
use crate::memory::{HAS_ROOM_FOR_CODE, Span, try_box};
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
    /// These are the bits of the tag that it ignores, in the parts that fit a record.
    Tentative {
        low: u64,
        high: u32,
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
    pub used: usize,
    pub min_free: usize,
    /// How many of its messages are `Matched`.
    pub arriving: u32,
}

#[inline(always)]
pub(super) fn is_plain(post: Post) -> bool {
    post.counter.is_none() && !post.flags.intersects(Flags::QUIET.union(Flags::RETURNABLE))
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

    /// Makes it take message after message, until fewer than `min_free` bytes are left. With 0, that
    /// is never.
    pub fn multi(mut self, min_free: usize) -> Result<Self> {
        self.post.flags.remove(Flags::RETURNABLE);
        self.with(Form::Multi(Multi {
            used: 0,
            min_free,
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

    pub(super) fn is_returnable(&self) -> bool {
        HAS_ROOM_FOR_CODE && self.post.flags.contains(Flags::RETURNABLE)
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

    pub(super) fn as_multi(&mut self) -> Option<&mut Multi> {
        match self.form.as_deref_mut()? {
            Form::Multi(multi) => Some(multi),
            Form::Pieces(_) => None,
        }
    }

    pub fn is_multi(&self) -> bool {
        matches!(self.form.as_deref(), Some(Form::Multi(_)))
    }

    /// What it asks for, in the form of a completion.
    pub fn wish(&self) -> Completion {
        let (key, len) = (self.key, self.capacity() as u64);
        let status = Status::new(self.source, Envelope { key, data: None }, len);
        let kind = match self.is_multi() {
            true => OpKind::MultiReceive,
            false => OpKind::Receive,
        };
        Entry::new(kind, self.post, status, Span::EMPTY).completion()
    }

    pub fn capacity(&self) -> usize {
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
