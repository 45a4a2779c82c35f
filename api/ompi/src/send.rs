//! Sends.

use std::ffi::c_int;

use tagwire::raw::{Flags, Inject, Post, Span};
use tagwire::{ErrorKind, Result};

use crate::abi::{DONE, NOT_YET, Outcome, Route, SHORT_LEN, Status};
use crate::envelope::{Heading, LONGEST_STREAM};
use crate::pml::{host, label, quickly};
use crate::stream::{self, Stream};
use crate::transfer::{Staging, Transfer};
use crate::{courier, failure};

/// Sends up to [`SHORT_LEN`] bytes, or a copy of them. [`NOT_YET`] leaves them to a transfer.
#[unsafe(no_mangle)]
unsafe extern "C" fn tagwire_pml_send_short(
    to: Route,
    tag: c_int,
    rank: c_int,
    start: *mut u8,
    len: usize,
) -> Outcome {
    // SAFETY: the program's buffer.
    let (heading, bytes) = (Heading { to, tag, rank }, unsafe {
        Span { start, len }.bytes()
    });
    let (peer, envelope) = (to.destination(), heading.plain());
    let sent = quickly(
        #[inline(always)]
        |pml| pml.engine.send_express(peer, envelope, bytes).then_some(()),
    );
    match sent {
        Some(()) => DONE,
        // SAFETY: as above.
        None => unsafe { send_short_anyhow(to, tag, rank, start, len) },
    }
}

/// It takes the same registers as its caller, which so has none to save.
#[inline(never)]
unsafe extern "C" fn send_short_anyhow(
    to: Route,
    tag: c_int,
    rank: c_int,
    start: *mut u8,
    len: usize,
) -> Outcome {
    // SAFETY: the program's buffer.
    match send_or_copy(Heading { to, tag, rank }, unsafe {
        Span { start, len }.bytes()
    }) {
        Ok(true) => DONE,
        Ok(false) => NOT_YET,
        Err(error) => failure::code(&error),
    }
}

/// Starts any send.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_send(
    to: Route,
    tag: c_int,
    rank: c_int,
    transfer: Transfer,
    synchronous: bool,
) {
    transfer.end_unless_started(send(Heading { to, tag, rank }, transfer, synchronous));
}

fn send(heading: Heading, transfer: Transfer, synchronous: bool) -> Result<()> {
    let len = transfer.len();
    let (bytes, staging) = match transfer.contiguous() {
        Some(bytes) => (bytes, None),
        None if len > stream::CHUNK && len as u64 <= LONGEST_STREAM => {
            return Stream::send(&mut host().lock(), heading, transfer);
        }
        None => {
            let mut staging = Staging::new(len)?;
            let bytes = staging.span().take(len);
            // SAFETY: the staging is ours.
            unsafe { transfer.pack(bytes) };
            (bytes, Some(staging))
        }
    };
    // SAFETY: the program's buffer, or the staging.
    if len <= SHORT_LEN && !synchronous && send_or_copy(heading, unsafe { bytes.bytes() })? {
        transfer.end(Status::EMPTY, DONE);
        return Ok(());
    }
    let flags = if synchronous {
        Flags::SYNC
    } else {
        Flags::empty()
    };
    host().lock().start(transfer, staging, |engine, post| {
        let (peer, post) = (heading.to.destination(), Post { flags, ..post });
        // SAFETY: the transfer and its staging stay until the completion is read.
        unsafe { engine.send(peer, heading.plain(), bytes.into(), post) }
    })
}

/// Sends a short message, or queues a copy. False means that copies have filled their budget, so
/// the message must wait in the program's buffer.
fn send_or_copy(heading: Heading, bytes: &[u8]) -> Result<bool> {
    let (peer, envelope) = (heading.to.destination(), heading.plain());
    let mut pml = host().lock();
    if pml.engine.inject(peer, envelope, bytes)? == Inject::Sent {
        return Ok(true);
    }
    // The link may only need a look to learn that it has room again.
    pml.progress();
    let post = Post {
        flags: Flags::COPY | Flags::QUIET,
        ..pml.post(label::COPY, 0)
    };
    // SAFETY: the bytes are copied within the call.
    let sent = unsafe {
        pml.engine
            .send(peer, envelope, Span::of(bytes).into(), post)
    };
    drop(pml);
    match sent {
        Ok(Some(_)) if !courier::is_on_duty() => courier::review(),
        Ok(_) => {}
        Err(error) if error.kind() == ErrorKind::Busy => return Ok(false),
        Err(error) => return Err(error),
    }
    Ok(true)
}
