//! The high word of the tag of a group's message. The low word is the group's id.

use core::fmt::Debug;

use zerocopy::TryFromBytes;

use crate::Tag;

/// The high word of a notice's tag. That of any other message is a [`Kind`] and a count of calls.
pub const NOTICE: u32 = 0;

/// What a call does. The numbers are part of the wire format.
#[derive(Clone, Copy, Debug, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    Barrier = 1,
    Broadcast,
    Reduce,
    AllReduce,
    Scan,
    ReduceScatter,
    Gather,
    AllGather,
    Scatter,
    AllToAll,
    Split,
    Survivors,
}

#[inline]
pub fn call_word(kind: Kind, calls: u64) -> u32 {
    (calls as u32) << 8 | kind as u32
}

/// Which collective a group's message belongs to, and which call of the group that is. `None` for
/// the notice of a member that has left.
pub fn call_of(tag: Tag) -> Option<(impl Debug, u32)> {
    let kind = Kind::try_read_from_bytes(&[tag.high() as u8]).ok()?;
    Some((kind, tag.high() >> 8))
}
