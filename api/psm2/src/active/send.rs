//! Requests and replies.

use std::ffi::{c_int, c_void};

use tagwire::raw::{OpId, Post};
use tagwire::{ErrorKind, Peer};

use super::PARAMETERS;
use super::dispatch::{Callback, CompletionFn, FINAL, Token, UNHEARD, WANTS_RECEIPT};
use crate::Epaddr;
use crate::abi::*;
use crate::endpoint::Open;
use crate::error::{Failure, Outcome, array, call, given, invalid};

/// A request or a reply, checked.
struct Outgoing<'a> {
    handler: u32,
    args: &'a [u64],
    payload: &'a [u8],
    callback: Option<Callback>,
}

impl Outgoing<'_> {
    /// # Safety
    /// The arrays have the lengths that come with them.
    unsafe fn new(
        handler: u32,
        (args, count): (*const u64, c_int),
        (payload, len): (*const c_void, usize),
        (completion, context): (Option<CompletionFn>, *mut c_void),
    ) -> Outcome<Self> {
        let ActiveParameters {
            max_handlers,
            max_nargs,
            max_request_short: longest,
            ..
        } = PARAMETERS;
        if handler >= max_handlers || count as u32 > max_nargs || len > longest as usize {
            return Err(invalid(format_args!(
                "an active message has a handler below {max_handlers}, and at most {max_nargs} \
                 arguments and {longest} bytes"
            )));
        }
        Ok(Self {
            handler: handler | completion.map_or(0, |_| WANTS_RECEIPT),
            // SAFETY: the caller's promise.
            args: unsafe { array(args, count, "args") }?,
            // SAFETY: the caller's promise.
            payload: unsafe { array(payload.cast(), len, "src") }?,
            callback: completion.map(|function| Callback(function, context as usize)),
        })
    }

    /// Returns once the message has left, since the program may not call again for long. A handler
    /// cannot wait for that: the peer may be waiting in one too.
    fn send(&self, to: &Epaddr) -> Outcome {
        let endpoint = to.endpoint;
        let posted = endpoint.wait(None, |open| self.post(open, to.peer))?;
        posted
            .flatten()
            .map_or(Ok(PSM2_OK), |op| endpoint.wait_for_send(op))
    }

    /// `None` if there is no room now, and else the operation to wait for, if any.
    fn post(&self, open: &mut Open, peer: Peer) -> Outcome<Option<Option<OpId>>> {
        let Open { engine, active, .. } = open;
        let post = if active.is_running {
            UNHEARD
        } else {
            Post::default()
        };
        active.is_used = true;
        let awaiting = match self.callback {
            Some(_) => {
                let all = &mut active.awaiting_receipts;
                all.try_reserve(1).map_err(tagwire::Error::from)?;
                let awaiting = all.entry(peer).or_default();
                (awaiting.callbacks.try_reserve(1)).map_err(tagwire::Error::from)?;
                awaiting.was_connected |= engine.is_connected(peer) == Ok(true);
                Some(awaiting)
            }
            None => None,
        };
        let sent = engine.send_active(peer, self.handler, self.args, self.payload, post);
        let is_busy = matches!(&sent, Err(error) if error.kind() == ErrorKind::Busy);
        active.is_held_back = is_busy && active.is_running;
        if is_busy {
            return Ok(None);
        }
        let op = sent?;
        if let Some(awaiting) = awaiting {
            awaiting.callbacks.extend(self.callback);
        }
        Ok(Some(op.filter(|_| !active.is_running)))
    }
}

/// Has a peer run a handler. `completion` is called once it has, or once the peer is lost.
///
/// # Safety
/// `args` has `count` items and `payload` has `len` bytes; `completion` may be called later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_am_request_short(
    to: Addr,
    handler: u32,
    args: *const u64,
    count: c_int,
    payload: *const c_void,
    len: usize,
    flags: c_int,
    completion: Option<CompletionFn>,
    context: *mut c_void,
) -> Code {
    call(to.map(|to| to.endpoint), || {
        // SAFETY: the caller's promise.
        let mut request = unsafe {
            Outgoing::new(
                handler,
                (args, count),
                (payload, len),
                (completion, context),
            )
        }?;
        if flags & PSM2_AM_FLAG_NOREPLY != 0 {
            request.handler |= FINAL;
        }
        request.send(given(to, "the address")?)
    })
}

/// Answers the request whose handler is running.
///
/// # Safety
/// As for [`psm2_am_request_short`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_am_reply_short(
    token: Option<&Token>,
    handler: u32,
    args: *const u64,
    count: c_int,
    payload: *const c_void,
    len: usize,
    _flags: c_int,
    completion: Option<CompletionFn>,
    context: *mut c_void,
) -> Code {
    call(token.map(|token| token.source.endpoint), || {
        let token = given(token, "the token")?;
        // SAFETY: the caller's promise.
        let mut reply = unsafe {
            Outgoing::new(
                handler,
                (args, count),
                (payload, len),
                (completion, context),
            )
        }?;
        if !token.may_reply.replace(false) {
            let rule = "only a request without PSM2_AM_FLAG_NOREPLY takes a reply, and only one";
            return Err(Failure::new(PSM2_AM_INVALID_REPLY, rule));
        }
        reply.handler |= FINAL;
        reply.send(token.source)
    })
}
