//! Learning that requests have completed, and giving them back.

use std::ffi::{c_int, c_void};

use super::request::State;
use super::{Report, Request};
use crate::abi::*;
use crate::endpoint::Open;
use crate::error::{Failure, Outcome, call, fast_path, given, invalid};

/// `psmi_mq_status_copy_user_t`.
pub type StatusCopy = unsafe extern "C" fn(&RequestUser, *mut c_void, c_int) -> c_int;

/// Frees the request if it has completed, and then gives its error code.
#[inline(always)]
fn finish<S: Report>(
    open: &mut Open,
    request: &'static Request,
    status: &mut Out<S>,
) -> Outcome<Option<Code>> {
    if open.requests.release(request) {
        S::give(status.as_deref_mut(), &request.user);
        return Ok(Some(request.user.error_code.get()));
    }
    match request.state.get() {
        State::Free | State::Claimed => Err(invalid("the request has no operation")),
        _ => Ok(None),
    }
}

/// Frees a request that has succeeded.
#[inline(always)]
fn test<S: Report, const WAIT: bool>(mut handle: Option<&mut Req>, mut status: Out<S>) -> Code {
    let mut quickly = || {
        let handle = handle.as_deref_mut()?;
        let request = (*handle)?;
        request.endpoint().quickly(|open| {
            if request.state.get() != State::Done || request.user.error_code.get() != PSM2_OK {
                return None;
            }
            open.requests.release_done(request);
            S::give(status.as_deref_mut(), &request.user);
            *handle = None;
            Some(PSM2_OK)
        })
    };
    quickly().unwrap_or_else(|| test_any::<S, WAIT>(handle, status))
}

/// It is `extern` so that it cannot unwind, which lets the fast path jump here.
#[inline(never)]
extern "C" fn test_any<S: Report, const WAIT: bool>(
    handle: Option<&mut Req>,
    mut status: Out<S>,
) -> Code {
    let request = handle.as_deref().copied().flatten();
    call(request.map(Request::endpoint), || {
        let (handle, Some(request)) = (given(handle, "req")?, request) else {
            return Ok(PSM2_OK);
        };
        let endpoint = request.endpoint();
        let finish = |open: &mut Open| finish(open, request, &mut status);
        let ended = match WAIT {
            true => endpoint.wait_for(|_| !request.is_pending(), finish)?,
            false => endpoint.with(finish)?,
        };
        let Some(code) = ended else {
            return Ok(PSM2_MQ_NO_COMPLETIONS);
        };
        *handle = None;
        match code {
            PSM2_OK | PSM2_MQ_TRUNCATION => Ok(PSM2_OK),
            // With no status to hold it, the failure would pass unseen.
            _ if status.is_none() => Err(Failure::new(code, "the operation failed")),
            _ => Ok(PSM2_OK),
        }
    })
}

/// Frees a request if it has completed. It makes no progress.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_test2(request: Option<&mut Req>, status: Out<Status2>) -> Code {
    test::<_, false>(request, status)
}

/// [`psm2_mq_test2`] with a 64-bit tag.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_test(request: Option<&mut Req>, status: Out<Status>) -> Code {
    test::<_, false>(request, status)
}

/// Waits for a request to complete, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_wait2(request: Option<&mut Req>, status: Out<Status2>) -> Code {
    test::<_, true>(request, status)
}

/// [`psm2_mq_wait2`] with a 64-bit tag.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_wait(request: Option<&mut Req>, status: Out<Status>) -> Code {
    test::<_, true>(request, status)
}

#[inline(always)]
fn peek<S: Report>(mq: Ep, mut out: Out<Req>, mut status: Out<S>) -> Code {
    let quickly = || {
        let (endpoint, out) = (mq?, out.as_deref_mut()?);
        endpoint.quickly(|open| {
            if open.requests.oldest_done().is_none() {
                if open.active.is_used {
                    return None;
                }
                endpoint.host.note_polled();
                open.progress();
            }
            let oldest = open.requests.oldest_done();
            oldest.inspect(|request| S::give(status.as_deref_mut(), &request.user));
            Some(hand_over(oldest, out))
        })
    };
    fast_path(quickly).unwrap_or_else(|| peek_any(mq, out, status))
}

#[inline(never)]
extern "C" fn peek_any<S: Report>(mq: Ep, out: Out<Req>, mut status: Out<S>) -> Code {
    call(mq, || {
        let out = given(out, "req")?;
        let oldest = given(mq, "the queue")?.poll(|open| {
            let oldest = open.requests.oldest_done();
            Ok(oldest.inspect(|request| S::give(status.as_deref_mut(), &request.user)))
        })?;
        Ok(hand_over(oldest, out))
    })
}

/// Finding nothing clears the handle, as in the real library, though not in its header.
#[inline(always)]
pub(super) fn hand_over(request: Req, out: &mut std::mem::MaybeUninit<Req>) -> Code {
    out.write(request)
        .map_or(PSM2_MQ_NO_COMPLETIONS, |_| PSM2_OK)
}

/// Names the request that completed first, making progress if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_ipeek2(mq: Ep, out: Out<Req>, status: Out<Status2>) -> Code {
    peek(mq, out, status)
}

/// [`psm2_mq_ipeek2`] with a 64-bit tag.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_ipeek(mq: Ep, out: Out<Req>, status: Out<Status>) -> Code {
    peek(mq, out, status)
}

#[inline(always)]
fn dequeue(mq: Ep) -> Outcome<Req> {
    given(mq, "the queue")?.poll(|Open { requests, .. }| {
        let oldest = requests.oldest_done();
        Ok(oldest.inspect(|request| requests.dequeue(request)))
    })
}

#[inline(always)]
fn free(request: &'static Request) -> Outcome {
    let release = |open: &mut Open| match open.requests.release(request) {
        true => Ok(PSM2_OK),
        false => Err(invalid("only a completed request can be freed")),
    };
    request.endpoint().with(release)
}

/// Takes the request that completed first off the list, until [`psm2_mq_req_free`].
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_ipeek_dequeue(mq: Ep, out: Out<Req>) -> Code {
    call(mq, || {
        let out = given(out, "req")?;
        let Some(request) = dequeue(mq)? else {
            return Ok(PSM2_MQ_NO_COMPLETIONS);
        };
        out.write(Some(request));
        Ok(PSM2_OK)
    })
}

/// Gives back a request that was dequeued.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_req_free(mq: Ep, request: Req) -> Code {
    call(mq, || request.map_or(Ok(PSM2_OK), free))
}

/// Shows completed requests to `copy` and frees them, until it has kept `count` or says to stop.
///
/// # Safety
/// `copy` may be called with `statuses`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_ipeek_dequeue_multi(
    mq: Ep,
    statuses: *mut c_void,
    copy: Option<StatusCopy>,
    count: Option<&mut c_int>,
) -> Code {
    call(mq, || {
        let (copy, count) = (given(copy, "status_copy")?, given(count, "the count")?);
        let room = std::mem::take(count);
        while *count < room {
            let Some(request) = dequeue(mq)? else {
                return Ok(PSM2_MQ_NO_COMPLETIONS);
            };
            // SAFETY: the caller's promise.
            let verdict = unsafe { copy(&request.user, statuses, *count) };
            free(request)?;
            if verdict < 0 {
                *count = verdict;
                return Ok(PSM2_INTERNAL_ERR);
            }
            *count += verdict.min(1);
            if verdict > 1 {
                break;
            }
        }
        Ok(PSM2_OK)
    })
}
