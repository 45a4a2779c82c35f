//! Sends.

use std::ffi::c_int;

use tagwire::raw::{Flags, Inject, Post, Span};
use tagwire::{ErrorKind, Result};

use crate::abi::{DONE, NOT_YET, Outcome, Route, SHORT_LEN, Status};
use crate::envelope::{Heading, LONGEST_STREAM};
use crate::pml::{Pml, host, label};
use crate::stream::{self, Stream};
use crate::transfer::{Staging, Transfer};
use crate::{courier, failure};

/// Sends up to [`SHORT_LEN`] bytes, or a copy of them. [`NOT_YET`] means that copies have filled
/// their budget, so the message must wait in the program's buffer.
#[unsafe(no_mangle)]
unsafe extern "C" fn tagwire_pml_send_short(
    to: Route,
    tag: c_int,
    rank: c_int,
    start: *mut u8,
    len: usize,
) -> Outcome {
    let heading = Heading { to, tag, rank };
    // SAFETY: the program's buffer.
    let bytes = unsafe { Span { start, len }.bytes() };
    let injected = (host().lock().engine).inject(to.destination(), heading.plain(), bytes);
    match injected {
        Ok(Inject::Sent) => DONE,
        Ok(_) => send_copy(heading, bytes),
        Err(error) => failure::code(&error),
    }
}

#[cold]
#[inline(never)]
fn send_copy(heading: Heading, bytes: &[u8]) -> Outcome {
    let mut pml = host().lock();
    // The link may only need a look to learn that it has room again.
    pml.progress();
    let post = Post {
        flags: Flags::COPY | Flags::QUIET,
        ..pml.post(label::COPY, 0)
    };
    let (peer, buffers) = (heading.to.destination(), Span::of(bytes).into());
    // SAFETY: the bytes are copied within the call.
    let sent = unsafe { pml.engine.send(peer, heading.plain(), buffers, post) };
    drop(pml);
    match sent {
        Ok(Some(_)) if !courier::is_on_duty() => courier::review(),
        Ok(_) => {}
        Err(error) if error.kind() == ErrorKind::Busy => return NOT_YET,
        Err(error) => return failure::code(&error),
    }
    DONE
}

/// Starts any send. It may end before this returns.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_send(
    to: Route,
    tag: c_int,
    rank: c_int,
    transfer: Transfer,
    synchronous: bool,
) -> Outcome {
    let (heading, len) = (Heading { to, tag, rank }, transfer.len());
    let (bytes, staging) = match transfer.contiguous() {
        Some(bytes) => (bytes, None),
        None if len > stream::CHUNK && len as u64 <= LONGEST_STREAM => {
            let started = Stream::send(&mut host().lock(), heading, transfer);
            return failure::outcome(started);
        }
        None => match Staging::new(len) {
            Ok(mut staging) => {
                let bytes = staging.span().take(len);
                // SAFETY: the staging is ours.
                unsafe { transfer.pack(bytes) };
                (bytes, Some(staging))
            }
            Err(error) => return failure::code(&error),
        },
    };
    if len <= SHORT_LEN && !synchronous {
        // SAFETY: the program's buffer, or the staging.
        match unsafe { tagwire_pml_send_short(to, tag, rank, bytes.start, len) } {
            NOT_YET => {}
            DONE => {
                transfer.end(Status::EMPTY, DONE);
                return DONE;
            }
            error => return error,
        }
    }
    let flags = if synchronous {
        Flags::SYNC
    } else {
        Flags::empty()
    };
    let started = (host().lock()).send(heading, transfer, bytes, staging, flags);
    failure::outcome(started)
}

impl Pml {
    /// `bytes` are the transfer's own, or those in `staging`.
    fn send(
        &mut self,
        heading: Heading,
        transfer: Transfer,
        bytes: Span,
        staging: Option<Staging>,
        flags: Flags,
    ) -> Result<()> {
        self.start(transfer, staging, |engine, post| {
            let (peer, post) = (heading.to.destination(), Post { flags, ..post });
            // SAFETY: the transfer and its staging stay until the completion is read.
            unsafe { engine.send(peer, heading.plain(), bytes.into(), post) }
        })
    }
}
