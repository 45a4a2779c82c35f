//! From the engine's completions to libfabric's.
//!
//! The flags that say what an operation was all lie in the low 16 bits, so they travel through the
//! engine as its label. Two bits that libfabric leaves free there say what to do about the source.

use tagwire::raw::Completion;
use tagwire::{Address, Error};

use crate::abi::*;

/// The endpoint has `FI_SOURCE`.
pub const SOURCE_WANTED: u16 = 1 << 14;
/// The endpoint has `FI_SOURCE_ERR` too.
pub const SOURCE_REQUIRED: u16 = 1 << 15;

/// A completion in the longest format.
#[inline(always)]
pub fn translate(completion: &Completion) -> CqTaggedEntry {
    let is_outgoing = u64::from(completion.label) & (FI_SEND | FI_WRITE) != 0;
    entry_of(completion, completion.data.is_some() && !is_outgoing)
}

/// The same, for one that is known to be a receive.
#[inline(always)]
pub fn translate_receive(completion: &Completion) -> CqTaggedEntry {
    entry_of(completion, completion.data.is_some())
}

#[inline(always)]
fn entry_of(completion: &Completion, has_remote_data: bool) -> CqTaggedEntry {
    let mut flags = u64::from(completion.label & !(SOURCE_WANTED | SOURCE_REQUIRED));
    flags |= u64::from(has_remote_data) * FI_REMOTE_CQ_DATA;
    flags |= u64::from(completion.released) * FI_MULTI_RECV;
    CqTaggedEntry {
        op_context: completion.context as usize,
        flags,
        len: completion.len as usize,
        buf: completion.buffer.expose_provenance(),
        data: completion.data.unwrap_or(0),
        tag: completion.tag.low(),
    }
}

/// An entry that has left the engine, or never was in it.
#[derive(Clone, Copy)]
pub struct Entry {
    pub fields: CqTaggedEntry,
    pub source: FiAddr,
}

/// Why an entry is an error.
pub enum Cause {
    /// A peek found nothing.
    NoMessage,
    /// The source is not in the address vector.
    UnknownSource(Option<Address>),
    /// The engine failed the operation. `overflow` bytes did not fit.
    Failed { error: Error, overflow: usize },
}

impl Cause {
    pub fn errno(&self) -> Errno {
        match self {
            Self::NoMessage => Errno(FI_ENOMSG),
            Self::UnknownSource(_) => Errno(FI_EADDRNOTAVAIL),
            Self::Failed { error, .. } => error.kind().into(),
        }
    }
}
