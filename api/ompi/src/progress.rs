//! Polling the engine, and ending the transfers that it has completed.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::{
    AtomicBool, AtomicU32,
    Ordering::{Acquire, Relaxed},
};

use tagwire::raw::host::{Guard, Hosted, Idleness};
use tagwire::raw::{Completion, OpKind};

use crate::abi::{self, DONE, Status};
use crate::envelope::{self, Announced};
use crate::pml::{self, Pml, QUEUE, label};
use crate::stream::Stream;
use crate::transfer::{Ended, Staged, Staging, Transfer};
use crate::{courier, failure};

/// How many receives one poll ends with no entry in the queue.
const MOST_FRESH: usize = 64;
/// How often a blocking call runs Open MPI's other components: windows and nonblocking collectives.
static OPAL_PROGRESS: Every<32> = Every(AtomicU32::new(0));
static STREAMING_PROGRESS: Every<512> = Every(AtomicU32::new(0));
static COURIER_REVIEW: Every<64> = Every(AtomicU32::new(0));
static IDLENESS: LazyLock<Idleness> = LazyLock::new(Idleness::default);

struct Every<const TURNS: u32>(AtomicU32);

impl<const TURNS: u32> Every<TURNS> {
    #[inline(always)]
    fn is_due(&self) -> bool {
        // Threads that race here only lose a count.
        let turns = self.0.load(Relaxed).wrapping_add(1);
        self.0.store(turns, Relaxed);
        turns.is_multiple_of(TURNS)
    }
}

/// Returns 1 if there was anything to do.
#[unsafe(no_mangle)]
pub extern "C" fn tagwire_pml_progress() -> c_int {
    let Some(host) = pml::host_if_open() else {
        return 0;
    };
    let fresh = &[const { Cell::new(MaybeUninit::uninit()) }; MOST_FRESH];
    let mut pml = host.lock();
    host.note_polled();
    pml.burst.end();
    let (count, mut worked) = pml.engine.progress_into(
        QUEUE,
        MOST_FRESH,
        #[inline(always)]
        move |index, completion| {
            let end = plain_end(completion).map(MaybeUninit::new);
            end.map(|end| fresh[index % MOST_FRESH].set(end)).is_some()
        },
    );
    let has_entries = pml.engine.peek(QUEUE).is_some();
    drop(pml);
    for end in &fresh[..count.min(MOST_FRESH)] {
        // SAFETY: each one that was taken was written.
        let (transfer, status) = unsafe { end.get().assume_init() };
        transfer.end(status, DONE);
    }
    if has_entries {
        worked = true;
        read_queue(host);
    }
    if courier::is_on_duty() && COURIER_REVIEW.is_due() {
        courier::review();
    }
    IDLENESS.note(worked);
    worked.into()
}

/// The transfer that a completion ends, and its status, if nothing else has to be done.
#[inline(always)]
fn plain_end(completion: &Completion) -> Option<(Transfer, Status)> {
    let Completion { tag, data, .. } = *completion;
    if completion.label != label::PLAIN
        || completion.error.is_some()
        || Announced::by(tag, data).is_some()
    {
        return None;
    }
    // SAFETY: that is what the label says.
    let transfer = unsafe { Transfer::from_context(completion.context) };
    Some((transfer, envelope::status(tag, data, completion.stored)))
}

#[inline(never)]
fn read_queue(host: &Hosted<Pml>) {
    loop {
        let mut pml = host.lock();
        let Some(next) = pml.engine.peek(QUEUE) else {
            return;
        };
        if let Some((transfer, status)) = plain_end(&next) {
            pml.engine.pop(QUEUE);
            drop(pml);
            transfer.end(status, DONE);
        } else {
            complete_next(pml);
        }
    }
}

/// Polls until a transfer's `on_end` has set the flag.
///
/// It never sleeps, since nothing would wake it when another component has work.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_wait(has_ended: &AtomicBool) {
    while !has_ended.load(Acquire) {
        take_turn(true);
    }
}

/// One turn of a blocking call. Now and then it polls every component, whether it `must_poll` or
/// not, since calls that never wait would else starve them.
#[inline(always)]
pub fn take_turn(must_poll: bool) {
    if OPAL_PROGRESS.is_due() {
        abi::opal_progress();
    } else if must_poll {
        tagwire_pml_progress();
    }
}

/// The same for a call that had no need to poll. It takes its turn seldom, since a poll would copy
/// out the messages that the next calls could take where they lie.
#[inline(always)]
pub fn skip_turn() {
    if STREAMING_PROGRESS.is_due() {
        abi::opal_progress();
    }
}

/// Deals with any completion, and releases the lock.
#[inline(never)]
fn complete_next(mut pml: Guard<'_, Pml>) {
    let Some(completion) = pml.engine.pop(QUEUE) else {
        return;
    };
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
