//! How a caller asks for an operation, and what it hears at the end.

use core::num::NonZeroU16;

use crate::{Envelope, ErrorKind, Peer, Result, Tag, error};

bitflags::bitflags! {
    /// Options of one operation. Those that do not apply to its kind are ignored.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u16 {
        /// Leave an entry in the queue only on failure. The counter counts in any case.
        const QUIET = 1;
        /// Copy the bytes to send, so that their buffer is free when the call returns. The copy is
        /// charged to `TAGWIRE_SEND_BUDGET`, and a close waits for it as for a completed send.
        const COPY = 1 << 1;
        /// More follows at once. The operation may wait for the next one without this flag to the
        /// same peer, or for the next progress, so that one system call carries them all.
        const MORE = 1 << 2;
        /// Hold this operation, and all later ones to the peer, until the earlier ones have ended.
        const FENCE = 1 << 3;
        /// A send ends only once a receive has matched it.
        const SYNC = 1 << 4;
        /// A send ends only once the peer's endpoint has it. One-sided operations always do.
        const DELIVERED = 1 << 5;
        /// A put ends once its bytes have left. If it then fails, so does the next flush.
        const LOCAL = 1 << 6;
        /// Do not start until [`Engine::start_when`](crate::raw::Engine::start_when) says so.
        const HELD = 1 << 7;
        /// Charge the operation to `TAGWIRE_SEND_BUDGET` until it ends, as a copied one is. Past
        /// the budget, the call gives [`ErrorKind::Busy`] and starts nothing.
        const THROTTLE = 1 << 8;
        /// A receive from any source whose message is lost with its sender waits for another,
        /// unless it has been asked to cancel.
        const PERSIST = 1 << 9;
        /// A receive whose message can be [given back](crate::raw::Engine::give_back). That, or
        /// [`take_payload`](crate::raw::Engine::take_payload), must follow.
        #[doc(hidden)]
        const RETURNABLE = 1 << 10;
        /// A returnable receive gets memory for its message, however long that is.
        #[doc(hidden)]
        const UNSIZED = 1 << 11;
        /// A long send through shared memory goes by the ring, and not by a direct copy.
        #[doc(hidden)]
        const STREAMED = 1 << 12;
    }
}

bitflags::bitflags! {
    /// How an engine treats peers that have gone. By default a failure lasts until
    /// [`connect`](crate::raw::Engine::connect), and fails every operation that names the peer.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Policy: u8 {
        /// The next use of a peer that has failed dials again.
        const REDIAL = 1;
        /// If a peer closes in order or cannot be dialled, receives from it stay posted and probes
        /// find nothing. Only a death on an open link fails them.
        const QUIET_CLOSE = 1 << 1;
        /// A peer that connected to us, and was never added, is forgotten when its link ends.
        const FORGET_CALLERS = 1 << 2;
    }
}

/// Where completions wait to be read. A queue holds any number, and never loses one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Queue(pub(super) u16);

impl Queue {
    /// No queue: the completion is kept for [`Engine::take`](crate::raw::Engine::take).
    pub const KEEP: Self = Self(0);
    /// No queue: the completion is dropped, even if it is a failure.
    pub const NONE: Self = Self(1);
    /// Where puts with immediate data are reported, unless their context says otherwise.
    pub const REMOTE: Self = Self(2);
    /// The first queue that an engine opens, which is the quickest.
    #[doc(hidden)]
    pub const FIRST: Self = Self(Self::BUILT_IN as u16);
    pub(super) const BUILT_IN: usize = 3;

    /// Whether its completions get entries.
    #[inline(always)]
    pub(super) fn is_listed(self) -> bool {
        self.0 > Self::NONE.0
    }
}

/// A [`Counter`](crate::Counter) that an engine knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterId(pub(super) NonZeroU16);

/// What every operation is posted with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Post {
    /// Handed back in the completion.
    pub context: u64,
    /// Also handed back.
    pub label: u16,
    /// Where the completion goes.
    pub queue: Queue,
    /// What counts it.
    pub counter: Option<CounterId>,
    /// Its options.
    pub flags: Flags,
}

/// Names an operation until its completion is read or dropped, and nothing after that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId(pub u64);

/// The kind of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpKind {
    /// A send.
    Send,
    /// A receive, or one message of a multi-receive.
    Receive,
    /// A multi-receive buffer. It completes by itself only if it fails or is cancelled.
    MultiReceive,
    /// A put.
    Put,
    /// A get.
    Get,
    /// An atomic.
    Atomic,
    /// A flush.
    Flush,
    /// A peer's put. It is reported only if it carries immediate data.
    RemotePut,
    /// A peer's get. It is never reported.
    RemoteGet,
    /// A peer's atomic. It is never reported.
    RemoteAtomic,
}

/// The end of an operation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// From its [`Post`].
    pub context: u64,
    /// From its [`Post`].
    pub label: u16,
    /// What it was.
    pub kind: OpKind,
    /// Why it failed; [`Engine::explain`](crate::raw::Engine::explain) gives the whole story.
    pub error: Option<ErrorKind>,
    /// The other side. Only a receive from any source that matched nothing has none.
    pub peer: Option<Peer>,
    /// The tag of the message, or the one asked for if none matched.
    pub tag: Tag,
    /// The immediate data of the message.
    pub data: Option<u64>,
    /// The length as sent.
    pub len: u64,
    /// How many bytes a receive stored.
    pub stored: usize,
    /// Where a receive stored them, if its buffer is in one piece.
    pub buffer: *mut u8,
    /// Whether this is the last completion of a multi-receive buffer.
    pub released: bool,
}

// SAFETY: the pointer is only a number to report.
#[allow(unsafe_code)]
unsafe impl Send for Completion {}
// SAFETY: as above.
#[allow(unsafe_code)]
unsafe impl Sync for Completion {}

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
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn new(source: Peer, envelope: Envelope, len: u64) -> Self {
        Self {
            source,
            tag: envelope.key.tag(),
            len,
            data: envelope.data,
        }
    }

    /// Its length in elements of type `T`. It is an error if that is not a whole number.
    pub fn count<T>(&self) -> Result<usize> {
        let count = elements_in::<T>(self.len);
        count.map_err(|error| error.about(Some(self.source), Some(self.tag)))
    }
}

/// How many of `T` make `len` bytes.
pub(crate) fn elements_in<T>(len: u64) -> Result<usize> {
    let (size, name) = (size_of::<T>() as u64, core::any::type_name::<T>());
    let count = len.is_multiple_of(size).then(|| len / size.max(1));
    count.and_then(|it| it.try_into().ok()).ok_or_else(|| {
        error!(
            Invalid,
            "the message has {len} bytes, which is no whole number of {name} ({size} bytes each)"
        )
    })
}

/// Names a message that was taken out of matching, until it is received or discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClaimId(pub u64);

/// What came of an [`inject`](crate::raw::Engine::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Inject {
    /// The message has left.
    Sent,
    /// The link is not open yet, is full, or has a queue. Progress will change that.
    Busy,
    /// The peer has no memory for it, and may have none until it posts receives. A send with
    /// [`Flags::COPY`] still works.
    NoCredit,
}

/// How a receive context hears of what peers do to the regions.
#[derive(Clone, Copy, Debug)]
pub struct Reporting {
    /// Gets a completion for each put with immediate data.
    pub queue: Queue,
    /// The label of those completions.
    pub label: u16,
    /// Counts puts and the atomics that write.
    pub writes: Option<CounterId>,
    /// Counts gets and the atomics that only read.
    pub reads: Option<CounterId>,
}

impl Default for Reporting {
    fn default() -> Self {
        Self {
            queue: Queue::REMOTE,
            label: 0,
            writes: None,
            reads: None,
        }
    }
}
