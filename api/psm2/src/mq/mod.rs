//! Matched queues. The engine matches; this keeps the requests that programs hold.

mod complete;
mod receive;
mod request;
mod send;
mod statistics;

use tagwire::Tag;
use tagwire::raw::Span;

pub use complete::*;
pub use receive::*;
pub use request::Request;
pub(crate) use request::Requests;
pub use send::*;
pub use statistics::psm2_mq_get_stats;

use crate::abi::*;
use crate::error::{Outcome, given};

/// A 64-bit tag is the first two words, as they lie in memory.
#[inline(always)]
fn words_of_short(tag: u64) -> TagWords {
    words_of(Tag::wide(tag, 0))
}

#[inline(always)]
fn words_of(tag: Tag) -> TagWords {
    let [first, second] = [tag.low() as u32, (tag.low() >> 32) as u32];
    match cfg!(target_endian = "little") {
        true => [first, second, tag.high()],
        false => [second, first, tag.high()],
    }
}

#[inline(always)]
fn tag_of([first, second, high]: TagWords) -> Tag {
    let [first, second] = [first, second].map(u64::from);
    match cfg!(target_endian = "little") {
        true => Tag::wide(first | second << 32, high),
        false => Tag::wide(second | first << 32, high),
    }
}

#[inline(always)]
fn span_of(start: *const std::ffi::c_void, len: u32) -> Outcome<Span> {
    let span = Span {
        start: start.cast_mut().cast(),
        len: len as usize,
    };
    given((len == 0 || !start.is_null()).then_some(span), "the buffer")
}

/// The two forms of a status.
trait Report: Sized {
    fn from_wide(status: Status2) -> Self;

    /// Describes a request, if the caller wants to know.
    #[inline(always)]
    fn give(out: Out<Self>, request: &RequestUser) {
        if let Some(out) = out {
            out.write(Self::from_wide(Status2 {
                msg_peer: request.peer.get(),
                msg_tag: request.tag.get(),
                msg_length: request.send_msglen.get(),
                nbytes: request.recv_msglen.get(),
                error_code: request.error_code.get(),
                context: request.context.get(),
            }));
        }
    }
}

impl Report for Status2 {
    #[inline(always)]
    fn from_wide(status: Status2) -> Self {
        status
    }
}

impl Report for Status {
    #[inline(always)]
    fn from_wide(status: Status2) -> Self {
        Self {
            msg_tag: tag_of(status.msg_tag.0).low(),
            msg_length: status.msg_length,
            nbytes: status.nbytes,
            error_code: status.error_code,
            context: status.context,
        }
    }
}
