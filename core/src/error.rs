//! The one error type of every layer.

use alloc::borrow::Cow;
use alloc::string::String;
use core::fmt::{self, Write};

use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{Peer, Tag};

/// A result whose error is a tagwire [`Error`].
pub type Result<T, E = Error> = core::result::Result<T, E>;

const UNCONFIRMED: &str = "timed out, and the message may still arrive";

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or a piece of text is not acceptable.
    Invalid,
    /// The device, system or data type does not offer this.
    Unsupported,
    /// Nothing was done; make progress and try again.
    Busy,
    /// An allocation failed.
    OutOfMemory,
    /// A budget or a system limit was reached.
    Exhausted,
    /// The message was longer than the buffer.
    Truncated,
    /// The operation was cancelled.
    Cancelled,
    /// A deadline passed.
    TimedOut,
    /// No route leads to the peer.
    Unreachable,
    /// The peer turned the connection down.
    Refused,
    /// The peer is connecting to us at the same time, and its connection is the one to keep.
    #[doc(hidden)]
    Crossed,
    /// The peer died, or the link to it broke.
    PeerLost,
    /// The peer, or this endpoint, was closed.
    Closed,
    /// The peer or the card broke the protocol.
    Protocol,
    /// The target has no region with this key.
    BadKey,
    /// The range lies outside the region, or is misaligned for an atomic.
    BadRange,
    /// The region does not grant this access.
    Denied,
    /// A call to the system or the card failed.
    System,
}

impl ErrorKind {
    const fn describe(self) -> &'static str {
        match self {
            Self::Invalid => "invalid argument",
            Self::Unsupported => "not supported",
            Self::Busy => "no room now: make progress and try again",
            Self::OutOfMemory => "out of memory, or of address space (ulimit -v)",
            Self::Exhausted => "a limit was reached",
            Self::Truncated => "the message is longer than the buffer",
            Self::Cancelled => "the operation was cancelled",
            Self::TimedOut => "timed out",
            Self::Unreachable => "no route leads to the peer",
            Self::Refused => "the peer refused the connection",
            Self::Crossed => "the peer is connecting at the same time",
            Self::PeerLost => "the peer was lost",
            Self::Closed => "the endpoint was closed",
            Self::Protocol => "the peer broke the protocol",
            Self::BadKey => "the target has no region with this key",
            Self::BadRange => "the range lies outside the region or is misaligned",
            Self::Denied => "the region does not grant this access",
            Self::System => "a system call failed",
        }
    }
}

/// A kind, and a message that names the cause. Making or cloning one never aborts for lack of
/// memory: the message then falls back to the kind's own.
#[derive(Clone, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Message,
    sent_len: u64,
    /// An image has none, since each move of a longer error would take more code.
    origin: [Origin; HAS_ROOM_FOR_CODE as usize],
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Origin {
    peer: Option<Peer>,
    tag: Option<Tag>,
}

impl Origin {
    const UNKNOWN: Self = Self {
        peer: None,
        tag: None,
    };
}

/// Errors are equal if they have the same cause, whichever operations met it.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message, self.sent_len) == (other.kind, &other.message, other.sent_len)
    }
}

#[derive(PartialEq, Eq)]
struct Message(Cow<'static, str>);

impl Message {
    fn format(text: fmt::Arguments<'_>) -> Self {
        let mut message = Fallible(String::new());
        match message.write_fmt(text) {
            Ok(()) => Self(Cow::Owned(message.0)),
            Err(fmt::Error) => Self(Cow::Borrowed("")),
        }
    }
}

impl Clone for Message {
    fn clone(&self) -> Self {
        match &self.0 {
            Cow::Borrowed(text) => Self(Cow::Borrowed(text)),
            Cow::Owned(text) => Self::format(format_args!("{text}")),
        }
    }
}

struct Fallible(String);

impl Write for Fallible {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.try_reserve(text.len()).map_err(|_| fmt::Error)?;
        self.0.push_str(text);
        Ok(())
    }
}

impl Error {
    /// An error with a fixed message.
    pub const fn new(kind: ErrorKind, message: &'static str) -> Self {
        let message = Message(Cow::Borrowed(message));
        Self {
            kind,
            message,
            sent_len: 0,
            origin: [Origin::UNKNOWN; _],
        }
    }

    /// An error with a formatted message; [`error!`](crate::error!) is the short form.
    #[cold]
    pub fn format(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        let message = Message::format(message);
        Self {
            kind,
            message,
            sent_len: 0,
            origin: [Origin::UNKNOWN; _],
        }
    }

    pub(crate) fn truncated(sent_len: u64, stored: usize) -> Self {
        let message =
            format_args!("the message has {sent_len} bytes, and the buffer only {stored}");
        Self {
            sent_len,
            ..Self::format(ErrorKind::Truncated, message)
        }
    }

    pub(crate) fn unconfirmed() -> Self {
        Self::new(ErrorKind::TimedOut, UNCONFIRMED)
    }

    /// Whether this is of a send that has timed out, and could not be taken back for sure. Sending
    /// its message again may then deliver it twice.
    pub fn may_still_arrive(&self) -> bool {
        self.message.0 == UNCONFIRMED
    }

    /// Adds what is known of the operation that failed.
    #[doc(hidden)]
    pub fn about(mut self, peer: Option<Peer>, tag: Option<Tag>) -> Self {
        for origin in &mut self.origin {
            origin.peer = peer.or(origin.peer);
            origin.tag = tag.or(origin.tag);
        }
        self
    }

    /// The other side of the operation that failed, if it has one. Without an OS, it is not kept.
    pub fn peer(&self) -> Option<Peer> {
        self.origin.first()?.peer
    }

    /// The tag of the message, or else of the send or receive that failed. Likewise.
    pub fn tag(&self) -> Option<Tag> {
        self.origin.first()?.tag
    }

    /// The true length of a message that was [truncated](ErrorKind::Truncated).
    pub fn sent_len(&self) -> Option<u64> {
        (self.sent_len > 0).then_some(self.sent_len)
    }

    /// What went wrong.
    pub const fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[doc(hidden)]
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::format($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, "")
    }
}

impl From<alloc::collections::TryReserveError> for Error {
    fn from(_: alloc::collections::TryReserveError) -> Self {
        ErrorKind::OutOfMemory.into()
    }
}

impl From<hashbrown::TryReserveError> for Error {
    fn from(_: hashbrown::TryReserveError) -> Self {
        ErrorKind::OutOfMemory.into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.message.0 {
            "" => f.write_str(self.kind.describe()),
            message => f.write_str(message),
        }
    }
}

// `main` prints its error with `Debug`, so this one reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind)
    }
}

impl core::error::Error for Error {}

#[cfg(feature = "std")]
impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        use std::io::ErrorKind as Io;
        let kind = match error.kind {
            ErrorKind::Invalid | ErrorKind::BadKey | ErrorKind::BadRange => Io::InvalidInput,
            ErrorKind::Truncated | ErrorKind::Protocol => Io::InvalidData,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::Busy => Io::WouldBlock,
            ErrorKind::OutOfMemory => Io::OutOfMemory,
            ErrorKind::Exhausted => Io::QuotaExceeded,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::Refused | ErrorKind::Crossed => Io::ConnectionRefused,
            ErrorKind::PeerLost => Io::ConnectionReset,
            ErrorKind::Closed => Io::BrokenPipe,
            ErrorKind::Denied => Io::PermissionDenied,
            ErrorKind::Cancelled | ErrorKind::System => Io::Other,
        };
        Self::new(kind, error)
    }
}
