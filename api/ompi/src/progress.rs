//! Polling the engine, and ending the transfers that it has completed.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Acquire};

use tagwire::raw::host::{Guard, Idleness};
use tagwire::raw::{Completion, OpKind};

use crate::abi::{self, DONE, Status};
use crate::envelope::{self, Announced};
use crate::pml::{self, Pml, label};
use crate::stream::Stream;
use crate::transfer::{Ended, Staged, Staging, Transfer};
use crate::{courier, failure};

/// How often a wait lets Open MPI's other components run: windows and nonblocking collectives.
const POLLS_PER_OPAL_PROGRESS: u32 = 32;
const POLLS_PER_COURIER_REVIEW: u32 = 64;

static IDLENESS: LazyLock<Idleness> = LazyLock::new(Idleness::default);

/// Returns 1 if there was anything to do.
#[unsafe(no_mangle)]
pub extern "C" fn tagwire_pml_progress() -> c_int {
    let Some(host) = pml::host_if_open() else {
        return 0;
    };
    let mut pml = host.lock();
    let mut worked = pml.progress();
    pml.polls = pml.polls.wrapping_add(1);
    let is_review_due = courier::is_on_duty() && pml.polls.is_multiple_of(POLLS_PER_COURIER_REVIEW);
    let queue = pml.queue;
    while let Some(completion) = pml.engine.pop(queue) {
        worked = true;
        let Completion { tag, data, .. } = completion;
        if completion.label == label::PLAIN
            && completion.error.is_none()
            && Announced::by(tag, data).is_none()
        {
            drop(pml);
            // SAFETY: that is what the label says.
            let transfer = unsafe { Transfer::from_context(completion.context) };
            transfer.end(envelope::status(tag, data, completion.stored), DONE);
        } else {
            complete(pml, completion);
        }
        pml = host.lock();
    }
    drop(pml);
    if is_review_due {
        courier::review();
    }
    IDLENESS.note(worked);
    worked.into()
}

/// Polls until a transfer's `on_end` has set the flag.
///
/// It never sleeps, since nothing would wake it when another component has work.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_wait(has_ended: &AtomicBool) {
    loop {
        for _ in 0..POLLS_PER_OPAL_PROGRESS {
            tagwire_pml_progress();
            if has_ended.load(Acquire) {
                return;
            }
        }
        abi::opal_progress();
    }
}

/// Deals with any completion, and releases the lock.
#[inline(never)]
fn complete(mut pml: Guard<'_, Pml>, completion: Completion) {
    let ended = match completion.label {
        label::COPY => {
            let cause = pml.engine.explain(completion);
            drop(pml);
            if let Some(cause) = cause {
                failure::code(&format_args!(
                    "a send that was complete for MPI is lost: {cause}"
                ));
            }
            return;
        }
        label::PLAIN => {
            // SAFETY: that is what the label says.
            let transfer = unsafe { Transfer::from_context(completion.context) };
            pml.after_message(completion, transfer, Staging::default())
        }
        label::STAGED => {
            // SAFETY: as above.
            let staged = unsafe { Box::from_raw(completion.context as *mut Staged) };
            pml.after_message(completion, staged.transfer, staged.staging)
        }
        // SAFETY: as above.
        _ => unsafe { Stream::on_completion(&mut pml, completion) },
    };
    drop(pml);
    ended.into_iter().for_each(Ended::report);
}

impl Pml {
    /// Ends a transfer whose message has completed, unless that announces a stream.
    fn after_message(
        &mut self,
        completion: Completion,
        transfer: Transfer,
        mut staging: Staging,
    ) -> Option<Ended> {
        let Completion { tag, data, .. } = completion;
        let result = self.engine.explain(completion).map_or(Ok(()), Err);
        let mut status = Status::EMPTY;
        if completion.kind == OpKind::Receive && data.is_some() {
            status = envelope::status(tag, data, completion.stored);
            if let (Some(stream), Some(source), Ok(())) =
                (Announced::by(tag, data), completion.peer, &result)
            {
                return Stream::receive(self, source, stream, status, transfer, staging);
            }
            if transfer.contiguous().is_none() {
                // SAFETY: the message has filled that much.
                unsafe { transfer.unpack(staging.span().take(completion.stored)) };
            }
        }
        Some(Ended {
            transfer,
            status,
            result,
        })
    }
}
