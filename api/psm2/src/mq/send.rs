//! Sends.

use std::ffi::{c_uint, c_void};

use tagwire::Envelope;
use tagwire::raw::{Flags, OpId, Post, Queue, Span};

use super::request::State;
use super::{psm2_mq_irecv2, span_of, tag_of, words_of_short};
use crate::abi::*;
use crate::endpoint::Open;
use crate::epaddr::Way;
use crate::error::{Outcome, call, given};
use crate::{Endpoint, Epaddr};

impl Open {
    /// Returns the operation, unless the buffer is free already.
    ///
    /// # Safety
    /// `bytes` stays readable until that has ended.
    #[inline(always)]
    unsafe fn send(
        &mut self,
        to: &Epaddr,
        flags: u32,
        tag: TagWords,
        bytes: Span,
    ) -> Outcome<Option<OpId>> {
        let is_sync = flags & PSM2_MQ_FLAG_SENDSYNC != 0;
        // SAFETY: the caller's promise.
        let op = if to.way == Way::Itself && !is_sync && unsafe { self.send_copy(to, tag, bytes) } {
            None
        } else {
            let (envelope, mut post) = (Envelope::tagged(tag_of(tag)), Post::default());
            post.flags.set(Flags::SYNC, is_sync);
            // SAFETY: the caller's promise.
            unsafe { self.engine.send(to.peer, envelope, bytes.into(), post) }?
        };
        let eagerly = !is_sync && bytes.len <= self.peers.eager_limit(to.way);
        self.requests.tally.sent(to.way, bytes.len, eagerly);
        Ok(op)
    }

    /// In PSM2, a send to oneself ends without its receive, whatever its size. Returns false if it
    /// must wait after all, as the budget for copies is spent.
    ///
    /// # Safety
    /// `bytes` is readable.
    #[inline(never)]
    unsafe fn send_copy(&mut self, to: &Epaddr, tag: TagWords, bytes: Span) -> bool {
        let post = Post {
            flags: Flags::COPY,
            queue: Queue::NONE,
            ..Post::default()
        };
        let envelope = Envelope::tagged(tag_of(tag));
        // SAFETY: the caller's promise.
        unsafe { self.engine.send(to.peer, envelope, bytes.into(), post) }.is_ok()
    }
}

impl Endpoint {
    /// Waits for a send that has no request.
    pub(crate) fn wait_for_send(&self, op: OpId) -> Outcome {
        self.wait(None, |Open { engine, .. }| match engine.take(op) {
            Some(ended) => engine
                .explain(ended)
                .map_or(Ok(Some(())), |cause| Err(cause.into())),
            None => Ok(None),
        })?;
        Ok(PSM2_OK)
    }
}

#[inline(always)]
fn checked(mq: Ep, to: Addr) -> Outcome<(&'static Endpoint, &'static Epaddr)> {
    let (endpoint, to) = (given(mq, "the queue")?, given(to, "the destination")?);
    to.peer_of(endpoint).map(|_| (endpoint, to))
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
    call(mq, || {
        let (endpoint, to) = checked(mq, to)?;
        let (tag, bytes) = (*given(tag, "the tag")?, span_of(buffer, len)?);
        // SAFETY: the caller's promise, and we wait.
        let op = endpoint.with(|open| unsafe { open.send(to, flags, tag, bytes) })?;
        op.map_or(Ok(PSM2_OK), |op| endpoint.wait_for_send(op))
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
    out: Out<Req>,
) -> Code {
    call(mq, || {
        let (endpoint, to) = checked(mq, to)?;
        let (tag, bytes) = (*given(tag, "the tag")?, span_of(buffer, len)?);
        let out = given(out, "req")?;
        endpoint.with(|open| {
            let request = open.requests.next()?;
            // SAFETY: the caller's promise.
            let op = unsafe { open.send(to, flags, tag, bytes) }?;
            open.requests.begin(request, State::Sending);
            request.user.describe(Some(to), tag, bytes, context);
            request.user.send_msglen.set(len);
            out.write(Some(request));
            match op {
                None => open.requests.list_as_done(request),
                Some(op) => open.follow(op, open.requests.post_for(request)),
            }
            Ok(PSM2_OK)
        })
    })
}

impl Open {
    /// Has a send that did not end within its call complete its request. Posting it without a
    /// queue is what spares the others a record in the engine.
    #[inline(never)]
    fn follow(&mut self, op: OpId, post: Post) {
        if !self.engine.redirect(op, post.queue, post.context)
            && let Some(mut ended) = self.engine.take(op)
        {
            ended.context = post.context;
            self.complete(ended, false);
        }
    }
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
