//! Sends.

use std::ffi::{c_uint, c_void};
use std::ptr::{self, NonNull};

use tagwire::raw::{Flags, OpId, Post, Span};
use tagwire::{Envelope, ErrorKind};

use super::request::{NO_REQUEST, State};
use super::{psm2_mq_irecv2, span_of, tag_of, words_of_short};
use crate::abi::*;
use crate::endpoint::Open;
use crate::error::{Outcome, call, fast_path, given};
use crate::{Endpoint, Epaddr};

impl Open {
    /// The usual send: a very short one, on a link that has room and credit for it.
    #[inline(always)]
    fn send_express(&mut self, to: &Epaddr, tag: TagWords, payload: &[u8]) -> Option<()> {
        let sent = self
            .engine
            .send_express(to.peer, Envelope::tagged(tag_of(tag)), payload);
        sent.then(|| self.requests.tally.sent(to.way, payload.len(), true))
    }

    /// Any send. One that is not buffered is posted with `post`.
    ///
    /// # Safety
    /// `bytes` stays readable until the send has ended.
    #[inline(always)]
    unsafe fn send(
        &mut self,
        to: &Epaddr,
        flags: u32,
        tag: TagWords,
        bytes: Span,
        mut post: Post,
    ) -> Outcome<Sent> {
        let is_sync = flags & PSM2_MQ_FLAG_SENDSYNC != 0;
        let envelope = Envelope::tagged(tag_of(tag));
        let is_short = !is_sync && bytes.len <= self.peers.buffered_limit(to.way);
        // SAFETY: the caller's promise.
        let sent = if is_short && self.send_buffered(to, envelope, unsafe { bytes.bytes() })? {
            Sent::Buffered
        } else {
            post.flags.set(Flags::SYNC, is_sync);
            // SAFETY: the caller's promise.
            Sent::Posted(unsafe { self.engine.send(to.peer, envelope, bytes.into(), post) }?)
        };
        let eagerly = !is_sync && bytes.len <= self.peers.eager_limit(to.way);
        self.requests.tally.sent(to.way, bytes.len, eagerly);
        Ok(sent)
    }

    /// Sends now or from a copy. Returns false if the send must wait for its peer as a long one
    /// does: the budget for copies is spent, or the link was lost and the peer may be too.
    #[inline(always)]
    fn send_buffered(&mut self, to: &Epaddr, envelope: Envelope, payload: &[u8]) -> Outcome<bool> {
        if self.engine.device_of(to.peer).is_none() {
            return Ok(false);
        }
        let post = Post {
            context: NO_REQUEST,
            queue: self.requests.queue,
            flags: Flags::COPY | Flags::QUIET,
            ..Post::default()
        };
        // SAFETY: the send copies what it cannot pass on at once.
        match unsafe {
            self.engine
                .send(to.peer, envelope, Span::of(payload).into(), post)
        } {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.kind(), ErrorKind::Busy | ErrorKind::OutOfMemory) => {
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }
}

enum Sent {
    /// It has left or was copied, and only its failure will be heard of.
    Buffered,
    /// With its operation, unless that has ended and been reported already.
    Posted(Option<OpId>),
}

impl Endpoint {
    /// Waits for a send that has no request.
    #[inline(never)]
    pub(crate) fn wait_for_send(&self, op: OpId) -> Outcome {
        let finish = |Open { engine, .. }: &mut Open| {
            let failure = engine.take(op).and_then(|ended| engine.explain(ended));
            failure.map_or(Ok(PSM2_OK), |cause| Err(cause.into()))
        };
        self.wait_for(|open| !open.engine.is_pending(op), finish)
    }
}

#[inline(always)]
fn checked(mq: Ep, to: Addr) -> Outcome<(&'static Endpoint, &'static Epaddr)> {
    let (endpoint, to) = (given(mq, "the queue")?, given(to, "the destination")?);
    to.peer_of(endpoint).map(|_| (endpoint, to))
}

/// The arguments of a send that may take the fast path, which leaves every error to the other.
///
/// # Safety
/// `buffer` is null, or has `len` readable bytes.
#[inline(always)]
unsafe fn usual<'a>(
    (mq, to): (Ep, Addr),
    flags: u32,
    buffer: *const c_void,
    len: u32,
) -> Option<(&'static Epaddr, &'a [u8])> {
    let to = to.filter(|to| ptr::eq(to.endpoint, mq.map_or(ptr::null(), ptr::from_ref)))?;
    let start = match NonNull::new(buffer.cast_mut()) {
        Some(start) => start.cast(),
        None if len == 0 => NonNull::dangling(),
        None => return None,
    };
    // SAFETY: the caller's promise.
    let payload = unsafe { NonNull::slice_from_raw_parts(start, len as usize).as_ref() };
    (flags & PSM2_MQ_FLAG_SENDSYNC == 0).then_some((to, payload))
}

/// Sends a message, and returns once its buffer is free.
///
/// # Safety
/// `buffer` has `len` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_send2(
    mq: Ep,
    to: Addr,
    flags: u32,
    tag: Option<&TagWords>,
    buffer: *const c_void,
    len: u32,
) -> Code {
    let quickly = || {
        // SAFETY: the caller's promise.
        let (to, payload) = unsafe { usual((mq, to), flags, buffer, len) }?;
        let tag = *tag?;
        to.endpoint
            .quickly(|open| open.send_express(to, tag, payload))?;
        Some(PSM2_OK)
    };
    // SAFETY: the caller's promise.
    fast_path(quickly).unwrap_or_else(|| unsafe { send_any(mq, to, flags, tag, buffer, len) })
}

/// # Safety
/// As for [`psm2_mq_send2`].
#[inline(never)]
unsafe extern "C" fn send_any(
    mq: Ep,
    to: Addr,
    flags: u32,
    tag: Option<&TagWords>,
    buffer: *const c_void,
    len: u32,
) -> Code {
    call(mq, || {
        let (endpoint, to) = checked(mq, to)?;
        let (tag, bytes) = (*given(tag, "the tag")?, span_of(buffer, len)?);
        // SAFETY: the caller's promise, and we wait.
        match endpoint.with(|open| unsafe { open.send(to, flags, tag, bytes, Post::default()) })? {
            Sent::Posted(Some(op)) => endpoint.wait_for_send(op),
            _ => Ok(PSM2_OK),
        }
    })
}

/// [`psm2_mq_send2`] with a 64-bit tag.
///
/// # Safety
/// As there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_send(
    mq: Ep,
    to: Addr,
    flags: u32,
    tag: u64,
    buffer: *const c_void,
    len: u32,
) -> Code {
    // SAFETY: the caller's promise.
    unsafe { psm2_mq_send2(mq, to, flags, Some(&words_of_short(tag)), buffer, len) }
}

/// Starts to send a message.
///
/// # Safety
/// `buffer` has `len` bytes, which stay as they are until the request completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_isend2(
    mq: Ep,
    to: Addr,
    flags: u32,
    tag: Option<&TagWords>,
    buffer: *const c_void,
    len: u32,
    context: *mut c_void,
    mut out: Out<Req>,
) -> Code {
    let quickly = || {
        // SAFETY: the caller's promise.
        let (to, payload) = unsafe { usual((mq, to), flags, buffer, len) }?;
        let (tag, out) = (*tag?, out.as_deref_mut()?);
        to.endpoint.quickly(|open| {
            let request = open.requests.spare()?;
            request.describe_send(to, tag, buffer, len, context);
            open.send_express(to, tag, payload)?;
            open.requests.begin(request, State::Sending);
            open.requests.list_as_done(request);
            out.write(Some(request));
            Some(PSM2_OK)
        })
    };
    fast_path(quickly).unwrap_or_else(|| {
        // SAFETY: the caller's promise.
        unsafe { isend_any(mq, to, flags, tag, buffer, len, context, out) }
    })
}

/// # Safety
/// As for [`psm2_mq_isend2`].
#[inline(never)]
unsafe extern "C" fn isend_any(
    mq: Ep,
    to: Addr,
    flags: u32,
    tag: Option<&TagWords>,
    buffer: *const c_void,
    len: u32,
    context: *mut c_void,
    out: Out<Req>,
) -> Code {
    call(mq, || {
        let (endpoint, to) = checked(mq, to)?;
        let (tag, bytes) = (*given(tag, "the tag")?, span_of(buffer, len)?);
        let out = given(out, "req")?;
        endpoint.with(|open| {
            let request = open.requests.next()?;
            let post = open.requests.post_for(request);
            // SAFETY: the caller's promise.
            let sent = unsafe { open.send(to, flags, tag, bytes, post) }?;
            open.requests.begin(request, State::Sending);
            request.describe_send(to, tag, buffer, len, context);
            out.write(Some(request));
            match sent {
                Sent::Buffered => open.requests.list_as_done(request),
                Sent::Posted(_) => _ = open.collect(),
            }
            Ok(PSM2_OK)
        })
    })
}

/// [`psm2_mq_isend2`] with a 64-bit tag.
///
/// # Safety
/// As there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_isend(
    mq: Ep,
    to: Addr,
    flags: u32,
    tag: u64,
    buffer: *const c_void,
    len: u32,
    context: *mut c_void,
    out: Out<Req>,
) -> Code {
    let tag = words_of_short(tag);
    // SAFETY: the caller's promise.
    unsafe { psm2_mq_isend2(mq, to, flags, Some(&tag), buffer, len, context, out) }
}

/// Starts a send or a receive from an active message's handler. Ours may use the usual calls too.
///
/// # Safety
/// As for [`psm2_mq_isend2`] or [`psm2_mq_irecv2`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_fp_msg(
    _ep: Ep,
    mq: Ep,
    peer: Addr,
    tag: Option<&TagWords>,
    selector: *const TagWords,
    flags: u32,
    buffer: *mut c_void,
    len: u32,
    context: *mut c_void,
    operation: c_uint,
    out: Out<Req>,
) -> Code {
    // SAFETY: the caller's promise, which covers the selector only for a receive.
    unsafe {
        match operation {
            PSM2_MQ_ISEND_FP => psm2_mq_isend2(mq, peer, flags, tag, buffer, len, context, out),
            PSM2_MQ_IRECV_FP => {
                let selector = selector.as_ref();
                psm2_mq_irecv2(mq, peer, tag, selector, flags, buffer, len, context, out)
            }
            _ => PSM2_PARAM_ERR,
        }
    }
}
