//! The rules that a driver can break.

use core::fmt;

/// A rule of the card that the driver broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// A request was handed over, by its owner bit or its link, before all of it was visible.
    EarlyOwner,
    /// A stamp was replaced before the rest of its chunk was visible.
    EarlyChunk,
    /// A slot that Hermon may prefetch is not stamped.
    MissingStamp,
    /// The card was told of stores that no fence had ordered.
    MissingFence,
    /// A BlueFlame copy went to the buffer that was used last.
    WrongToggle,
    /// A BlueFlame copy is not what the ring holds.
    CopyDiffers,
    /// BlueFlame was used for what it cannot carry, for this reason.
    BadBlueFlame(&'static str),
    /// A doorbell or its record is wrong, in this way.
    BadDoorbell(&'static str),
    /// A request is wrong, in this way.
    BadRequest(&'static str),
    /// More was put in this queue than it holds.
    Overrun(&'static str),
    /// A buffer changed before its send had completed.
    BufferReused,
}

pub(super) type Checked<T = ()> = Result<T, Violation>;

pub(super) fn require(holds: bool, otherwise: Violation) -> Checked {
    if holds { Ok(()) } else { Err(otherwise) }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EarlyOwner => f.write_str("a request was handed over before it was complete"),
            Self::EarlyChunk => f.write_str("a stamp was replaced before its chunk was complete"),
            Self::MissingStamp => f.write_str("a slot within reach of the prefetcher has no stamp"),
            Self::MissingFence => f.write_str("a fence is missing"),
            Self::WrongToggle => f.write_str("a BlueFlame copy went to the wrong buffer"),
            Self::CopyDiffers => f.write_str("a BlueFlame copy differs from the ring"),
            Self::BadBlueFlame(why) => write!(f, "a BlueFlame copy {why}"),
            Self::BadDoorbell(why) => write!(f, "a doorbell {why}"),
            Self::BadRequest(why) => write!(f, "a request {why}"),
            Self::Overrun(queue) => write!(f, "the {queue} overflowed"),
            Self::BufferReused => f.write_str("a buffer changed while it was being sent"),
        }
    }
}
