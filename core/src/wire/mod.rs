//! The frames of a link. Each is a header of a size that its first byte fixes, then any payload.
//! Numbers are little-endian, and nothing is aligned.

mod eager;
mod framer;
pub(crate) mod group;
#[cfg(test)]
mod tests;

use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) use eager::{Announces, first_message, with_eager_header};
pub(crate) use framer::{Framer, Step};

use crate::device::Exposure;
use crate::envelope::Key;
use crate::{Envelope, Error, ErrorKind};

/// The length of the longest header.
const LONGEST: usize = 1 + size_of::<PutOffer>();

/// The ticket of a put whose initiator keeps no record of it.
pub(crate) const ANONYMOUS: u64 = u64::MAX;

/// What follows the first byte of a frame.
pub(crate) trait Body:
    FromBytes + IntoBytes + Immutable + KnownLayout + Unaligned + Sized
{
    const KIND: u8;

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn header(self) -> Header<Self> {
        Header {
            kind: Self::KIND,
            body: self,
        }
    }

    /// The body of a frame that starts `bytes` and is known to be of this kind, and what follows.
    #[inline(always)]
    fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        Self::read_from_prefix(bytes.get(1..)?).ok()
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
pub(crate) struct Header<B> {
    kind: u8,
    body: B,
}

macro_rules! frames {
    ($($(#[$doc:meta])* $kind:literal => $name:ident { $($field:ident: $type:ty),* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
            #[repr(C)]
            pub(crate) struct $name { $(pub $field: $type),* }

            impl Body for $name {
                const KIND: u8 = $kind;
            }

            const _: () = assert!(size_of::<$name>() < LONGEST);
        )*

        /// A header, copied out of the stream.
        pub(crate) enum Frame { $($name($name)),* }

        impl Frame {
            fn header_len(kind: u8) -> Option<usize> {
                match kind {
                    $($kind => Some(1 + size_of::<$name>()),)*
                    _ => None,
                }
            }

            fn read(kind: u8, header: &[u8]) -> Option<Self> {
                match kind {
                    $($kind => Some(Self::$name($name::split(header)?.0)),)*
                    _ => None,
                }
            }
        }
    };
}

frames! {
    /// A short message with a 64-bit tag and nothing else. `len` bytes follow.
    1 => Tiny { len: u8, tag: U64 }
    /// A message on credit. `len` bytes follow.
    2 => Eager { label: Label, len: U32 }
    /// A message without its payload, which the receiver copies directly or pulls.
    3 => Offer { label: Label, len: U64, ticket: U64, exposure: Exposure }
    /// Asks for the first `len` bytes of an offer, as `Data` for the operation `reply`.
    4 => Pull { ticket: U64, reply: U64, len: U64 }
    /// The next bytes for an operation. `len` of them follow.
    5 => Data { ticket: U64, len: U32 }
    /// Ends an operation of the other side.
    6 => Finish { ticket: U64, status: u8 }
    /// Asks for a `Finish`, which shows that all before it has arrived.
    7 => Echo { ticket: U64 }
    /// Adds to what the other side may send eagerly. It is the first frame of a connection.
    8 => Credit { amount: U64, answer: u8 }
    /// Says that a message of cost `need` waits for credit. A `Credit` always answers.
    9 => Ask { need: U64 }
    /// Writes a region. `access.len` bytes follow.
    10 => Put { access: Access, has_data: u8, data: U64 }
    /// A put without its payload, which the target copies directly or pulls.
    11 => PutOffer { put: Put, exposure: Exposure }
    /// Reads a region, directly or as `Data`.
    12 => Get { access: Access, exposure: Exposure }
    /// Updates a region. `payload` bytes follow: the operands, then what to compare with.
    13 => Atomic { access: Access, datatype: u8, operation: u8, fetches: u8, payload: U16 }
    /// The sender's part in a checkpoint.
    14 => Gate { paused: u8, round: U32, seen: U32, flows: U32 }
    /// The last frame of a side that ends the link. `status` says why, as in `Finish`.
    15 => Goodbye { status: u8 }
    /// Means nothing. With a `Data` header, it fills a cache line.
    16 => Pad { zeros: [u8; 50] }
    /// Like `Tiny`, with 32 bits of immediate data, such as MPI's source rank. Revision 1.
    17 => TinyData { len: u8, tag: U64, data: U32 }
    /// Like `Tiny`, with the whole 96-bit tag. Revision 1.
    18 => TinyWide { len: u8, tag: U64, high: U32 }
    /// Gives back credit that an idle sender has no use for. Revision 1.
    19 => Refund { amount: U64 }
    /// Says that its sender starts nothing more on this link, and asks the other side to end it once
    /// that is idle too. Either may then connect again. Revision 1.
    20 => Release { step: u8 }
    /// Takes an offer back. If no receive has matched it, a `Finish` says so. Revision 1.
    21 => Withdraw { ticket: U64 }
}

impl Release {
    pub const ASK: u8 = 0;
    /// The sender takes its asking back, and waits for the answer.
    pub const WITHDRAW: u8 = 1;
    /// That answer: the link stays.
    pub const AGREE: u8 = 2;
}

/// An [`Envelope`] on the wire.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Label {
    key: U128,
    has_data: u8,
    data: U64,
}

impl From<Envelope> for Label {
    #[inline(always)]
    fn from(Envelope { key, data }: Envelope) -> Self {
        Self {
            key: key.0.into(),
            has_data: data.is_some().into(),
            data: data.unwrap_or(0).into(),
        }
    }
}

impl From<Label> for Envelope {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn from(label: Label) -> Self {
        Self {
            key: Key(label.key.get()),
            data: (label.has_data != 0).then_some(label.data.get()),
        }
    }
}

/// The range of a region that a one-sided operation touches, and whom to answer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Access {
    pub ticket: U64,
    pub key: U64,
    pub address: U64,
    pub len: U64,
    pub context: U16,
}

impl Credit {
    /// It returns what was freed.
    pub const UNASKED: u8 = 0;
    /// It answers an `Ask`, or opens the connection.
    pub const ENOUGH: u8 = 1;
    /// It answers an `Ask`, and falls short.
    pub const NO_MORE: u8 = 2;
    /// It opens the connection, and its sender understands revision 1. Larger values are for later
    /// revisions. An endpoint of revision 0 reads any of them as `ENOUGH`.
    pub const REVISED: u8 = 3;
}

impl Put {
    pub fn data(&self) -> Option<u64> {
        (self.has_data != 0).then_some(self.data.get())
    }
}

/// The failures that one side reports to the other, numbered from 1.
const STATUSES: [ErrorKind; 8] = {
    use ErrorKind::*;
    [
        BadKey,
        BadRange,
        Denied,
        Unsupported,
        Exhausted,
        OutOfMemory,
        Closed,
        Cancelled,
    ]
};

fn status_of(error: Option<ErrorKind>) -> u8 {
    let code = |kind| {
        STATUSES
            .iter()
            .position(|known| *known == kind)
            .map_or(u8::MAX, |at| at as u8 + 1)
    };
    error.map_or(0, code)
}

fn error_of(status: u8) -> Option<ErrorKind> {
    let known = STATUSES.get(usize::from(status.checked_sub(1)?));
    Some(known.copied().unwrap_or(ErrorKind::Protocol))
}

impl Finish {
    pub fn new(ticket: u64, error: Option<ErrorKind>) -> Self {
        Self {
            ticket: ticket.into(),
            status: status_of(error),
        }
    }

    pub fn error(&self) -> Option<ErrorKind> {
        error_of(self.status)
    }
}

impl Goodbye {
    pub fn new(why: ErrorKind) -> Self {
        Self {
            status: status_of(Some(why)),
        }
    }

    /// What the other side's operations fail with.
    pub fn error(&self) -> Error {
        let lost = |why| Error::new(ErrorKind::PeerLost, why);
        match error_of(self.status) {
            Some(ErrorKind::OutOfMemory) => {
                lost("the peer ended the link, as it is out of memory (see its ulimit -v)")
            }
            Some(ErrorKind::Exhausted) => {
                lost("the peer ended the link, as we passed its TAGWIRE_MAX_OPERATIONS")
            }
            _ => Error::new(ErrorKind::Closed, "the peer has closed its endpoint"),
        }
    }
}
