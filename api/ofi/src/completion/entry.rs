//! From the engine's completions to libfabric's.
//!
//! The flags that say what an operation was all lie in the low 16 bits, so they travel through the
//! engine as its label. Two bits that libfabric leaves free there say what to do about the source.

use tagwire::raw::Completion;
use tagwire::{Address, Error, Peer, Status};

use crate::abi::*;
use crate::error::Errno;
use crate::name::{Format, Name};
use crate::port::Port;

/// The endpoint has `FI_SOURCE`.
pub const SOURCE_WANTED: u64 = 1 << 14;
/// The endpoint has `FI_SOURCE_ERR` too.
pub const SOURCE_REQUIRED: u64 = 1 << 15;

/// A completion in the longest format. Each of the others is a prefix of it.
#[inline(always)]
pub fn translate(completion: &Completion) -> CqTaggedEntry {
    let mut flags = u64::from(completion.label) & !(SOURCE_WANTED | SOURCE_REQUIRED);
    if completion.data.is_some() && flags & (FI_RECV | FI_REMOTE_WRITE) != 0 {
        flags |= FI_REMOTE_CQ_DATA;
    }
    if completion.released {
        flags |= FI_MULTI_RECV;
    }
    CqTaggedEntry {
        op_context: completion.context as Context,
        flags,
        len: if flags & FI_RECV != 0 {
            completion.stored
        } else {
            completion.len as usize
        },
        buf: completion.buffer,
        data: completion.data.unwrap_or(0),
        tag: completion.tag.low(),
    }
}

/// An entry that has left the engine, or never was in it.
pub struct Entry {
    pub fields: CqTaggedEntry,
    pub source: FiAddr,
    pub failure: Option<Failure>,
}

pub struct Failure {
    pub errno: Errno,
    /// How many bytes did not fit.
    pub overflow: usize,
    pub detail: Detail,
}

/// What becomes `err_data`.
pub enum Detail {
    None,
    Message(Error),
    UnknownSource(Address),
}

impl Detail {
    /// Stores as much as fits in `room`, and returns how much that was.
    pub fn store(&self, format: Format, into: Buffer, room: usize) -> usize {
        match self {
            Self::None => 0,
            Self::Message(error) => {
                let text = error.to_string();
                into.store_text(room, &text);
                room.min(text.len() + 1)
            }
            Self::UnknownSource(address) => format
                .encode(Name::Endpoint(*address))
                .map_or(0, |name| into.store(room, &name)),
        }
    }
}

impl Entry {
    /// Whether a completion needs more than [`translate`].
    #[inline(always)]
    pub fn is_needed(completion: &Completion, sources: bool) -> bool {
        let marks = if sources {
            SOURCE_WANTED
        } else {
            SOURCE_REQUIRED
        };
        completion.error.is_some() || u64::from(completion.label) & marks != 0
    }

    pub fn of(completion: Completion, port: &mut Port) -> Self {
        let mut entry = Self::new(translate(&completion));
        if let Some(peer) = completion.peer {
            entry.find_source(peer, completion.label, port);
        }
        if let Some(error) = port.engine.explain(completion) {
            let errno = Errno::from(error.kind());
            let truncated = errno == Errno(FI_ETRUNC);
            let overflow = if truncated {
                completion.len as usize - completion.stored
            } else {
                0
            };
            if !truncated && errno != Errno(FI_ECANCELED) {
                log::warn!("{error}");
            }
            entry.failure = Some(Failure {
                errno,
                overflow,
                detail: Detail::Message(error),
            });
        }
        entry
    }

    pub fn new(fields: CqTaggedEntry) -> Self {
        Self {
            fields,
            source: FI_ADDR_NOTAVAIL,
            failure: None,
        }
    }

    pub fn fail(&mut self, errno: c_int, detail: Option<Address>) {
        let detail = detail.map_or(Detail::None, Detail::UnknownSource);
        self.failure = Some(Failure {
            errno: Errno(errno),
            overflow: 0,
            detail,
        });
    }

    /// Fills in what a peek found.
    pub fn describe(&mut self, status: Status, label: u16, port: &mut Port) {
        let fields = &mut self.fields;
        (fields.len, fields.tag) = (status.len as usize, status.tag.low());
        if let Some(data) = status.data {
            (fields.flags, fields.data) = (fields.flags | FI_REMOTE_CQ_DATA, data);
        }
        self.find_source(status.source, label, port);
    }

    fn find_source(&mut self, peer: Peer, label: u16, port: &mut Port) {
        if u64::from(label) & SOURCE_WANTED != 0 {
            match port.source(peer) {
                Ok(source) => self.source = source,
                Err(address) if u64::from(label) & SOURCE_REQUIRED != 0 => {
                    self.fail(FI_EADDRNOTAVAIL, address)
                }
                Err(_) => {}
            }
        }
    }
}
