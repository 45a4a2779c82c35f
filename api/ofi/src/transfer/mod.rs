//! Data transfers. Each of libfabric's many calls fills in one of a few plain requests.

mod atomic;
mod message;
mod receive;
mod rma;
mod send;
mod tagged;

pub use atomic::{CALLS as ATOMIC_CALLS, query as query_atomic};
pub use message::CALLS as MESSAGE_CALLS;
pub use rma::CALLS as RMA_CALLS;
pub use tagged::CALLS as TAGGED_CALLS;

use tagwire::raw::{Buffers, CounterId, OpId};

use crate::abi::*;
use crate::completion::Counter;
use crate::endpoint::{Endpoint, Manner};
use crate::error::{Errno, Result, only, refuse};
use crate::info::limits::TRANSMIT_FLAGS;
use crate::port::Port;

const NO_CONTEXT: Context = std::ptr::null_mut();

#[inline(always)]
fn one(buffer: Buffer, len: usize) -> Buffers {
    buffer.span(len).into()
}

#[inline(always)]
fn many(pieces: Array<IoVec>, count: usize) -> Result<Buffers> {
    match pieces.items(count)? {
        [piece] => Ok(piece.span().into()),
        pieces => Ok(Buffers::vectored(pieces.iter().map(IoVec::span))?),
    }
}

/// The immediate data of a call that takes flags.
#[inline(always)]
fn data_of(data: u64, manner: Manner) -> Option<u64> {
    (manner.flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

impl Endpoint {
    /// The manner of a transmitting call that takes flags.
    #[inline(always)]
    fn transmitting(&self, flags: u64) -> Result<Manner> {
        only(flags, TRANSMIT_FLAGS).map(|()| self.transmit.manner(flags))
    }

    #[inline(always)]
    fn with_port(&self, work: impl FnOnce(&mut Port) -> Result) -> Result {
        let _visit = self.gate.enter();
        let port = &mut *self.port.get().ok_or(Errno(FI_EOPBADSTATE))?.borrow_mut();
        work(port).inspect_err(|errno| after_failure(port, *errno))
    }

    /// Posts an operation and, if it is triggered, says when it starts. What `post` captures stays
    /// in registers only if it is moved in and needs no drop.
    #[inline(always)]
    fn submit(
        &self,
        manner: Manner,
        context: Context,
        post: impl FnOnce(&mut Port) -> Result<Option<OpId>>,
    ) -> Result {
        self.with_port(
            #[inline(always)]
            move |port| {
                let trigger = (manner.flags & FI_TRIGGER != 0)
                    .then(|| trigger_in(context, port))
                    .transpose()?;
                match (post(port)?, trigger) {
                    (Some(operation), Some((counter, threshold))) => {
                        Ok(port.engine.start_when(operation, counter, threshold)?)
                    }
                    _ => Ok(()),
                }
            },
        )
    }
}

/// Some programs try again without reading a queue, so only we can make room.
#[cold]
fn after_failure(port: &mut Port, errno: Errno) {
    if errno == Errno(FI_EAGAIN) {
        port.progress();
    }
}

#[cold]
fn trigger_in(context: Context, port: &mut Port) -> Result<(CounterId, u64)> {
    // SAFETY: with `FI_TRIGGER`, the context is a `fi_triggered_context`.
    let context = unsafe { Buffer::new(context.cast()) }
        .cast::<TriggeredContext>()
        .read()?;
    if context.event_type != FI_TRIGGER_THRESHOLD {
        return Err(refuse!(
            FI_ENOSYS,
            "the only trigger is a counter's threshold"
        ));
    }
    let TriggerThreshold { cntr, threshold } = context.trigger.0;
    Ok((
        port.engine.attach(&cntr.expect::<Counter>()?.counts)?,
        threshold as u64,
    ))
}
