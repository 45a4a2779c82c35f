//! Receives, probes and cancels.

use std::ffi::c_int;

use tagwire::Result;
use tagwire::raw::{ClaimId, Engine, OpId, Post, Span};

use crate::abi::{DONE, NOT_YET, Outcome, Route, Status};
use crate::envelope::{self, Announced};
use crate::pml::{host, host_if_open, label, quickly};
use crate::stream::Stream;
use crate::transfer::{Ended, Staging, Transfer};
use crate::{failure, progress};

/// A failure ends the transfer, so it gives [`DONE`], which lets its caller end in a jump here.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_receive(from: Route, tag: c_int, transfer: Transfer) -> Outcome {
    let posted = quickly(
        #[inline(always)]
        |pml| {
            let (bytes, filter) = (transfer.contiguous()?, envelope::filter(from, tag));
            let post = pml.post(label::PLAIN, transfer.context());
            // SAFETY: the transfer stays until the completion is read.
            let operation = unsafe { pml.engine.recv_express(from.source(), filter, bytes, post) }?;
            transfer.set_operation(operation);
            Some(())
        },
    );
    posted.map_or_else(|| receive_anyhow(from, tag, transfer), |()| DONE)
}

/// It takes the same registers as its caller, which so has none to save.
#[inline(never)]
extern "C" fn receive_anyhow(from: Route, tag: c_int, transfer: Transfer) -> Outcome {
    receive(transfer, |engine, bytes, post| {
        // SAFETY: the transfer and its staging stay until the completion is read.
        unsafe {
            engine.recv(
                from.source(),
                envelope::filter(from, tag),
                bytes.into(),
                post,
            )
        }
    });
    DONE
}

#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_receive_claimed(claim: u64, transfer: Transfer) {
    receive(transfer, |engine, bytes, post| {
        // SAFETY: as above.
        unsafe { engine.recv_claimed(ClaimId(claim), bytes.into(), post) }
    })
}

#[inline(always)]
fn receive(transfer: Transfer, post: impl FnOnce(&mut Engine, Span, Post) -> Result<OpId>) {
    let Some(bytes) = transfer.contiguous() else {
        return receive_staged(transfer, post);
    };
    let post = |engine: &mut Engine, how| post(engine, bytes, how).map(Some);
    let started = host().lock().start(transfer, None, post);
    transfer.end_unless_started(started);
}

/// The sender may not stream, so the staging has room for the whole message.
#[inline(never)]
fn receive_staged(transfer: Transfer, post: impl FnOnce(&mut Engine, Span, Post) -> Result<OpId>) {
    transfer.end_unless_started(Staging::new(transfer.len()).and_then(|mut staging| {
        let bytes = staging.span().take(transfer.len());
        let post = |engine: &mut Engine, how| post(engine, bytes, how).map(Some);
        host().lock().start(transfer, Some(staging), post)
    }))
}

/// Receives the oldest message, if it is a plain one that matches. False says nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn tagwire_pml_receive_ahead(
    from: Route,
    tag: c_int,
    start: *mut u8,
    len: usize,
    status: &mut Status,
) -> bool {
    let (buffer, filter) = (Span { start, len }, envelope::plain_filter(from, tag));
    let found = quickly(
        #[inline(always)]
        // SAFETY: the program's buffer.
        |pml| unsafe { pml.engine.recv_ahead(from.destination(), filter, buffer) },
    );
    let Some(message) = found else { return false };
    *status = envelope::status(message.tag, message.data, message.len as usize);
    progress::skip_turn();
    true
}

/// A receive that the caller will wait for. It ends within the call if its message is here.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_receive_awaited(from: Route, tag: c_int, transfer: Transfer) {
    let (Some(source), Some(bytes)) = (from.source(), transfer.contiguous()) else {
        tagwire_pml_receive(from, tag, transfer);
        return;
    };
    /// About a microsecond, which is a round trip between distant cores.
    const LOOKS: u32 = 1024;

    // An answer that is there needs no record, so it gets time to come. The poll is first, so that
    // a lively pair starves no one.
    let is_silent = quickly(|pml| Some(pml.engine.is_silent(source, 1))) == Some(true);
    progress::take_turn(is_silent);
    let (mut pml, filter) = (host().lock(), envelope::filter(from, tag));
    if is_silent {
        pml.engine.is_silent(source, LOOKS);
    }
    // SAFETY: the program's buffer.
    let found = unsafe { pml.engine.recv_at_once(source, filter, bytes) };
    drop(pml);
    let Some(message) = found else {
        tagwire_pml_receive(from, tag, transfer);
        return;
    };
    match Announced::by(message.tag, message.data) {
        None => {
            let status = envelope::status(message.tag, message.data, message.len as usize);
            transfer.end(status, DONE);
        }
        Some(stream) => {
            let (status, staging) = (
                envelope::status(message.tag, message.data, 0),
                Staging::default(),
            );
            let ended = Stream::receive(
                &mut host().lock(),
                source,
                stream,
                status,
                transfer,
                staging,
            );
            ended.into_iter().for_each(Ended::report);
        }
    }
}

/// Describes the oldest message, if it is a plain one that matches. False says nothing.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_probe_ahead(from: Route, tag: c_int, status: &mut Status) -> bool {
    let filter = envelope::plain_filter(from, tag);
    let found = quickly(
        #[inline(always)]
        |pml| pml.engine.probe_ahead(from.source(), filter),
    );
    let Some(message) = found else { return false };
    *status = envelope::status(message.tag, message.data, message.len as usize);
    true
}

/// Looks for a message, and claims it if `claim` is given. It makes no progress.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_probe(
    from: Route,
    tag: c_int,
    status: &mut Status,
    claim: Option<&mut u64>,
) -> Outcome {
    let (source, filter) = (from.source(), envelope::filter(from, tag));
    let found = match claim {
        None => host().lock().engine.probe(source, filter),
        Some(claim) => (host().lock().engine.claim(source, filter)).map(|found| {
            let (id, message) = found?;
            *claim = id.0;
            Some(message)
        }),
    };
    match found {
        Ok(Some(message)) => {
            let stream = Announced::by(message.tag, message.data);
            let len = stream.map_or(message.len as usize, |stream| stream.len);
            *status = envelope::status(message.tag, message.data, len);
            DONE
        }
        Ok(None) => NOT_YET,
        Err(error) => failure::code(&error),
    }
}

/// Ends a receive, unless it has matched.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_cancel(transfer: Transfer) {
    let mut pml = host().lock();
    let is_cancelled = pml.engine.cancel(transfer.operation());
    drop(pml);
    if is_cancelled {
        progress::tagwire_pml_progress();
    }
}

/// Drops the messages that a communicator has left, since a later one will get its number.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_discard_all(communicator: u32) {
    let Some(host) = host_if_open() else { return };
    let (engine, filter) = (&mut host.lock().engine, envelope::all_of(communicator));
    // A probe may have left one in its device.
    engine.progress();
    while let Ok(Some((claim, _))) = engine.claim(None, filter)
        && engine.discard(claim).is_ok()
    {}
}
