//! Matched queues. The engine matches; this keeps the requests that programs hold.

mod complete;
mod receive;
mod request;
mod send;
mod statistics;

use std::mem::MaybeUninit;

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
    fn write(out: &mut MaybeUninit<Self>, request: &RequestUser);

    /// Describes a request, if the caller wants to know.
    #[inline(always)]
    fn give(out: Out<Self>, request: &RequestUser) {
        if let Some(out) = out {
            Self::write(out, request);
        }
    }
}

impl Report for Status2 {
    #[inline(always)]
    fn write(out: &mut MaybeUninit<Self>, request: &RequestUser) {
        let out = out.as_mut_ptr();
        // A whole structure would pass through the stack for its padding, and stall on the way.
        // SAFETY: each field is written in place, and none is read.
        unsafe {
            (*out).msg_peer = request.peer.get();
            (*out).msg_tag.0 = request.tag.0.clone();
            (*out).msg_length = request.send_msglen.get();
            (*out).nbytes = request.recv_msglen.get();
            (*out).error_code = request.error_code.get();
            (*out).context = request.context.get();
        }
    }
}

impl Report for Status {
    #[inline(always)]
    fn write(out: &mut MaybeUninit<Self>, request: &RequestUser) {
        out.write(Self {
            msg_tag: tag_of(request.tag.0.get()).low(),
            msg_length: request.send_msglen.get(),
            nbytes: request.recv_msglen.get(),
            error_code: request.error_code.get(),
            context: request.context.get(),
        });
    }
}
