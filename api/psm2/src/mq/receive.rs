//! Receives and probes.

use std::ffi::c_void;
use std::ptr;

use tagwire::raw::{ClaimId, OpId, Span};
use tagwire::{Filter, Peer};

use super::complete::hand_over;
use super::request::State;
use super::{Report, Request, span_of, tag_of, words_of, words_of_short};
use crate::Endpoint;
use crate::abi::*;
use crate::endpoint::Open;
use crate::error::{Outcome, call, fast_path, given, invalid};

/// Which messages a call is after.
struct Wanted {
    endpoint: &'static Endpoint,
    source: Option<Peer>,
    tag: TagWords,
    selector: TagWords,
}

impl Wanted {
    #[inline(always)]
    fn new(
        mq: Ep,
        source: Addr,
        tag: Option<&TagWords>,
        selector: Option<&TagWords>,
    ) -> Outcome<Self> {
        let endpoint = given(mq, "the queue")?;
        Ok(Self {
            endpoint,
            source: source.map(|from| from.peer_of(endpoint)).transpose()?,
            tag: *given(tag, "the tag")?,
            selector: *given(selector, "the tag selector")?,
        })
    }

    /// It takes any third word.
    fn short(mq: Ep, tag: u64, selector: u64) -> Outcome<Self> {
        let [tag, selector] = [tag, selector].map(words_of_short);
        Self::new(mq, None, Some(&tag), Some(&selector))
    }

    #[inline(always)]
    fn filter(&self) -> Filter {
        filter_of(self.tag, self.selector)
    }

    fn probe<S: Report>(&self, status: Out<S>) -> Outcome {
        let found = self.endpoint.poll(|open| {
            let Some(message) = open.engine.probe(self.source, self.filter())? else {
                return Ok(None);
            };
            let user = RequestUser::default();
            open.describe_message(&user, message).map(|()| Some(user))
        })?;
        Ok(found.map_or(PSM2_MQ_NO_COMPLETIONS, |user| {
            S::give(status, &user);
            PSM2_OK
        }))
    }

    fn claim<S: Report>(&self, out: Out<Req>, status: Out<S>) -> Outcome {
        let out = given(out, "req")?;
        let found = self.endpoint.poll(|open| {
            let request = open.requests.next()?;
            let claimed = open.engine.claim(self.source, self.filter())?;
            let Some((claim, message)) = claimed else {
                return Ok(None);
            };
            open.requests.begin(request, State::Claimed);
            request.ticket.set(claim.0);
            open.describe_message(&request.user, message)?;
            Ok(Some(request))
        })?;
        found.inspect(|request| S::give(status, &request.user));
        Ok(hand_over(found, out))
    }
}

#[inline(always)]
fn filter_of(tag: TagWords, selector: TagWords) -> Filter {
    Filter::tagged(tag_of(tag)).ignoring(tag_of(selector.map(|word| !word)))
}

impl Open {
    fn describe_message(&mut self, user: &RequestUser, message: tagwire::Status) -> Outcome<()> {
        let source = self.peers.address(&self.engine, message.source)?;
        let len = message.len.min(u32::MAX.into()) as u32;
        user.describe(
            Some(source),
            words_of(message.tag),
            Span::EMPTY,
            ptr::null_mut(),
        );
        user.send_msglen.set(len);
        user.recv_msglen.set(len);
        Ok(())
    }

    /// The usual receive: its message is at hand, or none is and nothing has to grow. Begins
    /// `request`, which is the next one, unless it gives `None`.
    ///
    /// # Safety
    /// `buffer` stays writable until the request completes.
    #[inline(always)]
    unsafe fn receive_express(
        &mut self,
        request: &'static Request,
        wanted: &Wanted,
        buffer: Span,
    ) -> Option<()> {
        let (source, filter) = (wanted.source, wanted.filter());
        // SAFETY: the caller's promise.
        unsafe {
            if self.engine.could_recv_at_once(source) && self.receive_at_once(request, source) {
                return Some(());
            }
            let post = self.requests.post_for(request);
            let op = self.engine.recv_express(source, filter, buffer, post)?;
            request.ticket.set(op.0);
        }
        self.requests.begin(request, State::Receiving);
        Some(())
    }

    /// Completes the next request with a message that is at hand, if there is one for it.
    ///
    /// # Safety
    /// The request describes a receive, whose buffer is writable.
    #[inline(never)]
    unsafe fn receive_at_once(&mut self, request: &'static Request, source: Option<Peer>) -> bool {
        let (user, engine) = (&request.user, &mut self.engine);
        let filter = filter_of(user.tag.0.get(), user.tagsel.0.get());
        let buffer = Span {
            start: user.buf.get(),
            len: user.buf_len.get() as usize,
        };
        let waiting = engine.waiting_count();
        let source = source.unwrap_or(Peer::from_index(u32::MAX));
        // SAFETY: the caller's promise.
        let Some(message) = (unsafe { engine.recv_at_once(source, filter, buffer) }) else {
            return false;
        };
        let was_waiting = engine.waiting_count() < waiting;
        self.requests.begin(request, State::Receiving);
        let (stored, message) = (
            message.len as usize,
            (Some(message.source), message.tag, message.len),
        );
        self.note_message(user, message, stored, was_waiting);
        self.requests.list_as_done(request);
        true
    }
}

/// Starts to receive the oldest message whose tag equals `tag` in the bits of `selector`.
///
/// # Safety
/// `buffer` has `len` bytes, which are left alone until the request completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_irecv2(
    mq: Ep,
    source: Addr,
    tag: Option<&TagWords>,
    selector: Option<&TagWords>,
    _flags: u32,
    buffer: *mut c_void,
    len: u32,
    context: *mut c_void,
    mut out: Out<Req>,
) -> Code {
    let quickly = || {
        let (endpoint, out) = (mq?, out.as_deref_mut()?);
        let is_foreign = source.is_some_and(|from| !ptr::eq(from.endpoint, endpoint));
        if is_foreign || (buffer.is_null() && len > 0) {
            return None;
        }
        let wanted = Wanted {
            endpoint,
            source: source.map(|from| from.peer),
            tag: *tag?,
            selector: *selector?,
        };
        let buffer = Span {
            start: buffer.cast(),
            len: len as usize,
        };
        endpoint.quickly(|open| {
            let request = open.requests.spare()?;
            request.user.describe(source, wanted.tag, buffer, context);
            request.user.tagsel.0.set(wanted.selector);
            // SAFETY: the caller's promise.
            unsafe { open.receive_express(request, &wanted, buffer) }?;
            out.write(Some(request));
            Some(PSM2_OK)
        })
    };
    fast_path(quickly).unwrap_or_else(|| {
        // SAFETY: the caller's promise.
        unsafe { irecv_any(mq, source, tag, selector, _flags, buffer, len, context, out) }
    })
}

/// # Safety
/// As for [`psm2_mq_irecv2`].
#[inline(never)]
unsafe extern "C" fn irecv_any(
    mq: Ep,
    source: Addr,
    tag: Option<&TagWords>,
    selector: Option<&TagWords>,
    _flags: u32,
    buffer: *mut c_void,
    len: u32,
    context: *mut c_void,
    out: Out<Req>,
) -> Code {
    call(mq, || {
        let wanted = Wanted::new(mq, source, tag, selector)?;
        let (buffer, out) = (span_of(buffer, len)?, given(out, "req")?);
        wanted.endpoint.with(|open| {
            let request = open.requests.next()?;
            request.user.describe(source, wanted.tag, buffer, context);
            request.user.tagsel.0.set(wanted.selector);
            // SAFETY: the caller's promise.
            if !unsafe { open.receive_at_once(request, wanted.source) } {
                let (filter, post) = (wanted.filter(), open.requests.post_for(request));
                // SAFETY: the caller's promise.
                let op = unsafe { open.engine.recv(wanted.source, filter, buffer.into(), post) }?;
                open.requests.begin(request, State::Receiving);
                request.ticket.set(op.0);
                open.collect_after(Some(request));
            }
            out.write(Some(request));
            Ok(PSM2_OK)
        })
    })
}

/// [`psm2_mq_irecv2`] with a 64-bit tag, from any source.
///
/// # Safety
/// As there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_irecv(
    mq: Ep,
    tag: u64,
    selector: u64,
    flags: u32,
    buffer: *mut c_void,
    len: u32,
    context: *mut c_void,
    out: Out<Req>,
) -> Code {
    let (tag, selector) = (Some(&words_of_short(tag)), Some(&words_of_short(selector)));
    // SAFETY: the caller's promise.
    unsafe { psm2_mq_irecv2(mq, None, tag, selector, flags, buffer, len, context, out) }
}

/// Starts to receive the message that a matching probe gave `request` for.
///
/// # Safety
/// As for [`psm2_mq_irecv2`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_imrecv(
    mq: Ep,
    _flags: u32,
    buffer: *mut c_void,
    len: u32,
    context: *mut c_void,
    request: Option<&Req>,
) -> Code {
    call(mq, || {
        let request = given(request.copied().flatten(), "the request")?;
        let (buffer, user) = (span_of(buffer, len)?, &request.user);
        request.endpoint().with(|open| {
            if request.state.get() != State::Claimed {
                return Err(invalid("the request is not from a matching probe"));
            }
            let claim = ClaimId(request.ticket.get());
            let post = open.requests.post_for(request);
            // SAFETY: the caller's promise.
            let op = unsafe { open.engine.recv_claimed(claim, buffer.into(), post) }?;
            request.state.set(State::Receiving);
            request.ticket.set(op.0);
            user.describe(user.peer.get(), user.tag.0.get(), buffer, context);
            open.collect_after(Some(request));
            Ok(PSM2_OK)
        })
    })
}

/// Describes the message that such a receive would take.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_iprobe2(
    mq: Ep,
    source: Addr,
    tag: Option<&TagWords>,
    selector: Option<&TagWords>,
    status: Out<Status2>,
) -> Code {
    call(mq, || Wanted::new(mq, source, tag, selector)?.probe(status))
}

/// [`psm2_mq_iprobe2`] with a 64-bit tag, from any source.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_iprobe(mq: Ep, tag: u64, selector: u64, status: Out<Status>) -> Code {
    call(mq, || Wanted::short(mq, tag, selector)?.probe(status))
}

/// Like [`psm2_mq_iprobe2`], and keeps the message for [`psm2_mq_imrecv`].
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_improbe2(
    mq: Ep,
    source: Addr,
    tag: Option<&TagWords>,
    selector: Option<&TagWords>,
    out: Out<Req>,
    status: Out<Status2>,
) -> Code {
    call(mq, || {
        Wanted::new(mq, source, tag, selector)?.claim(out, status)
    })
}

/// [`psm2_mq_improbe2`] with a 64-bit tag, from any source.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_improbe(
    mq: Ep,
    tag: u64,
    selector: u64,
    out: Out<Req>,
    status: Out<Status>,
) -> Code {
    call(mq, || Wanted::short(mq, tag, selector)?.claim(out, status))
}

/// Cancels a receive that has not matched. The request must still be tested or waited for.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_cancel(request: Option<&Req>) -> Code {
    let Some(request) = request.copied().flatten() else {
        return PSM2_MQ_NO_COMPLETIONS;
    };
    call(Some(request.endpoint()), || {
        request.endpoint().with(|open| match request.state.get() {
            _ if request.is_send.get() => Err(invalid("a send cannot be cancelled")),
            State::Receiving if open.engine.cancel(OpId(request.ticket.get())) => {
                open.collect();
                Ok(PSM2_OK)
            }
            _ => Ok(PSM2_MQ_NO_COMPLETIONS),
        })
    })
}
