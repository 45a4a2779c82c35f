//! How MPI's envelope travels in the engine's.
//!
//! | Field | Bits | Holds |
//! |---|---|---|
//! | tag | 0 to 31 | the MPI tag; those of Open MPI's own traffic are negative |
//! | tag | 32 to 63 | the communicator's number |
//! | tag | 64 to 95 | the number of the [stream](crate::stream) that it announces, or 0; not matched |
//! | data | 0 to 25 | the sender's rank |
//! | data | 26 to 63 | the length of that stream, or 0 for a plain message |
//!
//! So a plain message has a 64-bit tag and 32-bit data, which is the engine's shortest frame.

use std::ffi::c_int;

use tagwire::{Envelope, Filter, Tag};

use crate::abi::{ANY, Route, Status};

const RANK_BITS: u32 = 26;
pub const LONGEST_STREAM: u64 = u64::MAX >> RANK_BITS;

/// Keeps the chunks of streams away from MPI's receives.
const CHUNK_CONTEXT: u16 = 1;

/// Where a message goes, and what its receiver learns of it.
#[derive(Clone, Copy)]
pub struct Heading {
    pub to: Route,
    pub tag: c_int,
    pub rank: c_int,
}

impl Heading {
    #[inline(always)]
    pub fn plain(self) -> Envelope {
        Envelope::tagged(low_bits(self.to, self.tag)).with_data(u64::from(self.rank as u32))
    }

    pub fn announcing(self, stream: Announced) -> Envelope {
        let tag = Tag::wide(low_bits(self.to, self.tag), stream.number);
        Envelope::tagged(tag).with_data(self.rank as u64 | (stream.len as u64) << RANK_BITS)
    }
}

#[inline(always)]
fn low_bits(route: Route, tag: c_int) -> u64 {
    u64::from(route.communicator) << 32 | u64::from(tag as u32)
}

#[inline(always)]
pub fn filter(from: Route, tag: c_int) -> Filter {
    filter_ignoring(from, tag, u32::MAX)
}

/// The same, but it takes no announcement.
#[inline(always)]
pub fn plain_filter(from: Route, tag: c_int) -> Filter {
    filter_ignoring(from, tag, 0)
}

#[inline(always)]
fn filter_ignoring(from: Route, tag: c_int, stream_bits: u32) -> Filter {
    // `MPI_ANY_TAG` leaves the sign in the comparison, so it takes none of Open MPI's own traffic.
    let (tag, ignored) = if tag == ANY {
        (0, c_int::MAX)
    } else {
        (tag, 0)
    };
    Filter::tagged(low_bits(from, tag)).ignoring(Tag::wide(ignored as u64, stream_bits))
}

/// Takes every message of a communicator.
pub fn all_of(communicator: u32) -> Filter {
    Filter::tagged(u64::from(communicator) << 32).ignoring(Tag::wide(u32::MAX.into(), u32::MAX))
}

/// A stream, as the message that stands for it in matching describes it.
#[derive(Clone, Copy)]
pub struct Announced {
    pub number: u32,
    pub len: usize,
}

impl Announced {
    #[inline(always)]
    pub fn by(tag: Tag, data: Option<u64>) -> Option<Self> {
        let len = (data.unwrap_or(0) >> RANK_BITS) as usize;
        let number = tag.high();
        (len > 0).then_some(Self { number, len })
    }

    pub fn chunk_envelope(self) -> Envelope {
        Envelope::tagged(u64::from(self.number)).to_context(CHUNK_CONTEXT)
    }

    pub fn chunk_filter(self) -> Filter {
        Filter::tagged(u64::from(self.number)).in_context(CHUNK_CONTEXT)
    }
}

/// The status of a message, of which `len` bytes count.
#[inline(always)]
pub fn status(tag: Tag, data: Option<u64>, len: usize) -> Status {
    Status {
        len,
        source: (data.unwrap_or(0) & ((1 << RANK_BITS) - 1)) as c_int,
        tag: tag.low() as c_int,
    }
}
