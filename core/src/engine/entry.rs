//! The end of an operation, as queues and records keep it.

use super::post::{Completion, OpId, OpKind, Post, Status};
use crate::memory::Span;
use crate::{ErrorKind, Peer, Tag};

/// The id of an operation that ended within its call, or that a peer started.
pub(super) const NAMELESS: OpId = OpId(u64::MAX);

/// A [`Completion`] in one cache line.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    context: u64,
    tag_low: u64,
    data: u64,
    len: u64,
    stored: Span,
    tag_high: u32,
    peer: Peer,
    label: u16,
    kind: OpKind,
    error: Option<ErrorKind>,
    has_data: bool,
    released: bool,
}

impl Entry {
    /// What fills a slot that holds none.
    pub const BLANK: Self = Self {
        context: 0,
        tag_low: 0,
        data: 0,
        len: 0,
        stored: Span::EMPTY,
        tag_high: 0,
        peer: Peer::ANY,
        label: 0,
        kind: OpKind::Send,
        error: None,
        has_data: false,
        released: false,
    };

    /// A success. `stored` is what the operation wrote, or no bytes at the start of its buffer.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn new(kind: OpKind, post: Post, status: Status, stored: Span) -> Self {
        Self {
            context: post.context,
            tag_low: status.tag.low(),
            data: status.data.unwrap_or(0),
            len: status.len,
            stored,
            tag_high: status.tag.high(),
            peer: status.source,
            label: post.label,
            kind,
            error: None,
            has_data: status.data.is_some(),
            released: kind == OpKind::MultiReceive,
        }
    }

    #[inline(always)]
    pub fn with_error(self, error: Option<ErrorKind>) -> Self {
        Self { error, ..self }
    }

    /// Marks it as the last of a multi-receive buffer.
    pub fn releasing(self) -> Self {
        Self {
            released: true,
            ..self
        }
    }

    pub fn error(&self) -> Option<ErrorKind> {
        self.error
    }

    /// Whether the caller must hear of it even if it was posted as quiet.
    pub fn is_noteworthy(&self) -> bool {
        self.error.is_some() || self.released
    }

    pub fn peer(&self) -> Peer {
        self.peer
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn completion(&self) -> Completion {
        Completion {
            context: self.context,
            label: self.label,
            kind: self.kind,
            error: self.error,
            peer: (self.peer != Peer::ANY).then_some(self.peer),
            tag: Tag::wide(self.tag_low, self.tag_high),
            data: self.has_data.then_some(self.data),
            len: self.len,
            stored: self.stored.len,
            buffer: self.stored.start,
            released: self.released,
        }
    }
}
