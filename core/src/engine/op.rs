//! The record of one operation.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{Buffers, Completion, OpKind, Post};
use crate::atomic::{Datatype, Operation};
use crate::device::Exposure;
use crate::memory::{Span, scatter};
use crate::region::Exposed;
use crate::{Envelope, ErrorKind, Peer, Remote};

/// Where an operation is, which says who may touch its buffer and which list it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// It waits for its trigger.
    Held,
    /// A receive in the posted queue.
    Posted,
    /// On its connection's `waiting` list; nothing of it has left.
    Waiting,
    /// On its connection's `streams` list, with bytes to send as `Data`.
    Streaming,
    /// Its last bytes are in the outbox.
    Leaving,
    /// The peer has the next word: `Pull`, `Data` or `Finish`.
    Awaiting,
    /// The payload of a frame is being stored in it.
    Filling,
    /// On its connection's `chores` list, to start a direct transfer.
    ToTransfer,
    /// The device is moving its bytes.
    Transferring,
    /// On its connection's `chores` list, to end once its buffer is no longer exposed.
    ToConceal,
    /// A multi-receive buffer that takes no more messages, but has some still arriving.
    Retired,
    /// Ended, and on its queue if it has one.
    Done,
}

/// What only some kinds of operation need.
pub(super) enum Detail {
    None,
    /// A receive that has not started.
    Wanted {
        mask: u128,
    },
    /// A multi-receive buffer, of which `Op::moved` bytes are used.
    Multi {
        mask: u128,
        min_free: usize,
        arriving: u32,
    },
    /// One message of the multi-receive buffer `parent`.
    Part {
        parent: u32,
    },
    /// The completed part that released its buffer.
    Releasing,
    /// A put or a get.
    Remote(Remote),
    /// An atomic; `results` takes the place of the operands once they have left.
    Atomic {
        at: Remote,
        datatype: Datatype,
        operation: Operation,
        compare: Buffers,
        results: Option<Buffers>,
    },
    /// A peer's put or get, checked.
    Serving {
        region: Arc<Exposed>,
        offset: usize,
    },
    /// A peer's atomic, whose operands are arriving.
    Applying {
        region: Arc<Exposed>,
        offset: usize,
        datatype: Datatype,
        operation: Operation,
        fetches: bool,
        operands: Vec<u8>,
    },
}

impl Detail {
    /// Whether a peer's operation of this kind changes its region.
    pub fn writes(&self, kind: OpKind) -> bool {
        match self {
            Self::Applying { operation, .. } => operation.writes(),
            _ => kind == OpKind::RemotePut,
        }
    }
}

/// The fields that every message touches come first, to share cache lines.
#[repr(C)]
pub(super) struct Op {
    pub envelope: Envelope,
    pub post: Post,
    pub buffers: Buffers,
    /// The length as sent.
    pub len: u64,
    /// How many bytes were stored, or handed to the outbox.
    pub moved: usize,
    /// How many bytes the stream or the transfer is to move.
    pub wanted: usize,
    pub peer: Peer,
    /// Its entry in the posted queue.
    pub entry: u32,
    pub kind: OpKind,
    pub stage: Stage,
    pub error: Option<ErrorKind>,
    /// Whether a put or a get takes effect out of turn, so that later ones must wait for it.
    pub slow: bool,
    /// Our own buffer's, or on the receiving side the peer's.
    pub exposure: Option<Exposure>,
    /// The peer's ticket for its side of this operation.
    pub reply: u64,
    pub detail: Detail,
}

impl Op {
    #[inline(always)]
    pub fn new(kind: OpKind, peer: Peer, envelope: Envelope, buffers: Buffers, post: Post) -> Self {
        Self {
            envelope,
            post,
            len: if matches!(kind, OpKind::Receive | OpKind::MultiReceive) {
                0
            } else {
                buffers.len() as u64
            },
            buffers,
            moved: 0,
            wanted: 0,
            peer,
            entry: 0,
            kind,
            stage: Stage::Held,
            error: None,
            slow: false,
            exposure: None,
            detail: Detail::None,
            reply: 0,
        }
    }

    /// Gives a receive the message that it matched.
    #[inline(always)]
    pub fn assign(&mut self, source: Peer, envelope: Envelope, len: u64) {
        (self.peer, self.envelope, self.len) = (source, envelope, len);
        self.wanted = len.min(self.buffers.len() as u64) as usize;
    }

    /// Takes the next piece of a payload.
    pub fn store(&mut self, piece: &[u8]) {
        match &mut self.detail {
            Detail::Applying { operands, .. } => operands.extend_from_slice(piece),
            Detail::Serving { region, offset } => {
                // SAFETY: the range was checked, and the region stays while we are in it.
                let store =
                    || unsafe { scatter(region.pieces(*offset + self.moved, piece.len()), piece) };
                if region.with(store).is_none() {
                    self.error = Some(ErrorKind::BadKey);
                }
                self.moved += piece.len();
            }
            // SAFETY: the promise made when the operation was posted.
            _ => self.moved += unsafe { self.buffers.store(self.moved, piece) },
        }
    }

    /// The place that one of our one-sided operations is aimed at.
    #[inline(always)]
    pub fn remote(&self) -> Remote {
        match self.detail {
            Detail::Remote(at) | Detail::Atomic { at, .. } => at,
            _ => Remote::new(0, 0),
        }
    }

    /// The region that a peer's operation is aimed at.
    pub fn region(&self) -> Option<&Exposed> {
        match &self.detail {
            Detail::Serving { region, .. } | Detail::Applying { region, .. } => Some(region),
            _ => None,
        }
    }

    /// Takes out what an atomic compares with; other operations have nothing.
    pub fn take_compare(&mut self) -> Buffers {
        match &mut self.detail {
            Detail::Atomic { compare, .. } => core::mem::replace(compare, Span::EMPTY.into()),
            _ => Span::EMPTY.into(),
        }
    }

    #[inline(always)]
    pub fn completion(&self) -> Completion {
        let buffer = self
            .buffers
            .contiguous()
            .map_or(core::ptr::null_mut(), |span| span.start);
        let whole_buffer = self.kind == OpKind::MultiReceive;
        Completion {
            context: self.post.context,
            label: self.post.label,
            kind: self.kind,
            error: self.error,
            peer: (self.peer != Peer::ANY).then_some(self.peer),
            tag: self.envelope.key.tag(),
            data: self.envelope.data,
            len: self.len,
            stored: if whole_buffer { 0 } else { self.moved },
            buffer,
            released: whole_buffer || matches!(self.detail, Detail::Releasing),
        }
    }
}
