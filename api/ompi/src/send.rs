//! Sends.

use std::ffi::c_int;

use tagwire::raw::host::Guard;
use tagwire::raw::{Flags, Inject, Post, Span};
use tagwire::{ErrorKind, Result};

use crate::abi::{DONE, NOT_YET, Outcome, Route, SHORT_LEN, Status};
use crate::envelope::{Heading, LONGEST_STREAM};
use crate::pml::{Pml, host, label, quickly};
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
    unsafe { send_short::<false>(to, tag, rank, start, len) }
}

/// The same for a nonblocking call, whose message may also be left to a batch.
#[unsafe(no_mangle)]
unsafe extern "C" fn tagwire_pml_start_short(
    to: Route,
    tag: c_int,
    rank: c_int,
    start: *mut u8,
    len: usize,
) -> Outcome {
    // SAFETY: the program's buffer.
    unsafe { send_short::<true>(to, tag, rank, start, len) }
}

#[inline(always)]
unsafe fn send_short<const MAY_WAIT: bool>(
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
        None => unsafe { send_short_anyhow::<MAY_WAIT>(to, tag, rank, start, len) },
    }
}

/// It takes the same registers as its caller, which so has none to save.
#[inline(never)]
unsafe extern "C" fn send_short_anyhow<const MAY_WAIT: bool>(
    to: Route,
    tag: c_int,
    rank: c_int,
    start: *mut u8,
    len: usize,
) -> Outcome {
    let pml = host().lock();
    if MAY_WAIT && pml.burst.takes(to.destination(), len, &pml.engine) {
        return NOT_YET;
    }
    // SAFETY: the program's buffer.
    match send_or_copy(pml, Heading { to, tag, rank }, unsafe {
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
    let (peer, mut pml) = (heading.to.destination(), host().lock());
    let mut flags = Flags::empty();
    if pml.burst.takes(peer, len, &pml.engine) {
        flags = pml.burst.hold(len);
    } else if len > SHORT_LEN || synchronous {
        pml.end_batch();
    } else {
        // SAFETY: the program's buffer, or the staging.
        if send_or_copy(pml, heading, unsafe { bytes.bytes() })? {
            transfer.end(Status::EMPTY, DONE);
            return Ok(());
        }
        pml = host().lock();
    }
    flags.set(Flags::SYNC, synchronous);
    pml.start(transfer, staging, |engine, post| {
        // SAFETY: the transfer and its staging stay until the completion is read.
        unsafe { engine.send(peer, heading.plain(), bytes.into(), Post { flags, ..post }) }
    })?;
    pml.count_send(peer);
    drop(pml);
    if flags.contains(Flags::MORE) && !courier::is_on_duty() {
        courier::review();
    }
    Ok(())
}

/// Sends a short message, or queues a copy. False means that copies have filled their budget, so
/// the message must wait in the program's buffer.
fn send_or_copy(mut pml: Guard<'_, Pml>, heading: Heading, bytes: &[u8]) -> Result<bool> {
    let (peer, envelope) = (heading.to.destination(), heading.plain());
    pml.end_batch();
    if pml.engine.inject(peer, envelope, bytes)? == Inject::Sent {
        pml.count_send(peer);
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
