//! The deferred work queue of `fi_trigger(3)`.

use std::cell::Cell;
use std::sync::Arc;

use tagwire::raw::Queue;

use crate::abi::*;
use crate::completion::counter::Counter;
use crate::deferred::Ticket;
use crate::domain::{DeferredTransfer, Domain};
use crate::endpoint::state::Endpoint;
use crate::locks::lock;
use crate::transfer::call::{Call, Deferral, Message, Mode};
use crate::transfer::{atomic, receive, rma, send};

pub fn queue(domain: &Domain, work: Array<DeferredWork>) -> Result {
    let DeferredWork {
        threshold,
        triggering_cntr,
        completion_cntr,
        op_type,
        op,
        ..
    } = work.read()?;
    let ticket = Ticket {
        work: work.address(),
        trigger: counts_of(triggering_cntr)?,
        threshold,
    };
    let completion = (!completion_cntr.is_null()).then(|| counts_of(completion_cntr));
    let change: fn(&tagwire::Counter, u64) = match op_type {
        FI_OP_CNTR_SET => tagwire::Counter::set,
        FI_OP_CNTR_ADD => tagwire::Counter::add,
        _ => return queue_transfer(domain, ticket, completion.transpose()?, op_type, op),
    };
    if completion.is_some() {
        return Err(refuse!(
            FI_EINVAL,
            "work on a counter takes no completion counter"
        ));
    }
    let OpCntr { cntr, value } = op.cast().read()?;
    let (counts, wait) = (counts_of(cntr)?, cntr.expect::<Counter>()?.wait.clone());
    let update = move || {
        change(&counts, value);
        wait.wake();
    };
    domain.counter_updates.add(ticket, Box::new(update))?;
    domain.counter_updates.run();
    Ok(())
}

fn counts_of(counter: Object) -> Result<tagwire::Counter> {
    Ok(counter.expect::<Counter>()?.counts_for_domain().clone())
}

fn queue_transfer(
    domain: &Domain,
    ticket: Ticket,
    completion: Option<tagwire::Counter>,
    kind: c_int,
    op: Buffer,
) -> Result {
    // The structure of every kind of transfer starts with its endpoint.
    let endpoint = op.cast::<Object>().read()?.expect::<Endpoint>()?;
    let port = Arc::downgrade(endpoint.enabled.get().ok_or(Errno(FI_EOPBADSTATE))?.port());
    let mut transfers = lock(&domain.deferred_transfers);
    if transfers.until_sweep == 0 {
        let mut left = 0;
        transfers.by_work.retain(|_, same| {
            same.retain(is_waiting);
            left += same.len();
            !same.is_empty()
        });
        transfers.until_sweep = left + 1;
    }
    transfers.until_sweep -= 1;
    transfers.by_work.try_reserve(1)?;
    let same = transfers.by_work.entry(ticket.work).or_default();
    same.try_reserve(1)?;
    let deferral = Deferral {
        ticket,
        completion,
        posted: Cell::new(None),
    };
    post(&endpoint, &deferral, kind, op)?;
    if let Some((operation, post)) = deferral.posted.get() {
        let ticket = deferral.ticket;
        same.push(DeferredTransfer {
            ticket,
            port,
            operation,
            post,
        });
    }
    Ok(())
}

fn post(endpoint: &Endpoint, deferral: &Deferral, kind: c_int, op: Buffer) -> Result {
    let call = |flags, context| Call {
        endpoint,
        mode: Mode::Deferred(flags, deferral),
        context,
    };
    match kind {
        FI_OP_SEND | FI_OP_RECV | FI_OP_TSEND | FI_OP_TRECV => {
            let (message, flags): (Message, _) = match kind {
                FI_OP_SEND | FI_OP_RECV => {
                    op.cast().read().map(|op: OpMsg| (op.msg.into(), op.flags))
                }
                _ => op
                    .cast()
                    .read()
                    .map(|op: OpTagged| (op.msg.into(), op.flags)),
            }?;
            match kind {
                FI_OP_SEND | FI_OP_TSEND => send::message(call(flags, message.context), message),
                _ => receive::message(call(flags, message.context), message),
            }
        }
        FI_OP_READ | FI_OP_WRITE => {
            let OpRma { msg, flags, .. } = op.cast().read()?;
            match kind {
                FI_OP_READ => rma::read_message(call(flags, msg.context), &msg),
                _ => rma::write_message(call(flags, msg.context), &msg),
            }
        }
        FI_OP_ATOMIC => {
            let OpAtomic { msg, flags, .. } = op.cast().read()?;
            atomic::message(call(flags, msg.context), &msg, None, None)
        }
        FI_OP_FETCH_ATOMIC => {
            let OpFetchAtomic {
                msg, fetch, flags, ..
            } = op.cast().read()?;
            atomic::message(call(flags, msg.context), &msg, None, Some(pieces(&fetch)?))
        }
        FI_OP_COMPARE_ATOMIC => {
            let OpCompareAtomic {
                msg,
                fetch,
                compare,
                flags,
                ..
            } = op.cast().read()?;
            let (compare, results) = (Some(pieces(&compare)?), Some(pieces(&fetch)?));
            atomic::message(call(flags, msg.context), &msg, compare, results)
        }
        _ => Err(refuse!(
            FI_ENOSYS,
            "deferred work of kind {kind} is not offered"
        )),
    }
}

fn pieces(list: &MsgFetch) -> Result<&[Ioc]> {
    list.msg_iov.items(list.iov_count)
}

/// Work that has started, or was never queued, is `FI_ENOENT`.
pub fn cancel(domain: &Domain, work: Array<DeferredWork>) -> Result {
    let mut found = domain.counter_updates.cancel(work.address());
    let transfers = lock(&domain.deferred_transfers)
        .by_work
        .remove(&work.address());
    for transfer in transfers.into_iter().flatten() {
        found |= is_waiting(&transfer) && withdraw(&transfer);
    }
    found.then_some(()).ok_or(Errno(FI_ENOENT))
}

/// Cancels all work, or with an argument, the work that has the same trigger.
pub fn flush(domain: &Domain, like: Array<DeferredWork>) -> Result {
    let trigger = like.read().ok().map(|work| work.triggering_cntr);
    let trigger = trigger
        .filter(|counter| !counter.is_null())
        .map(counts_of)
        .transpose()?;
    let chosen = |counter: &tagwire::Counter| trigger.as_ref().is_none_or(|only| only == counter);
    domain.counter_updates.flush(chosen);
    for same in lock(&domain.deferred_transfers).by_work.values_mut() {
        let flushed = same.extract_if(.., |transfer| chosen(&transfer.ticket.trigger));
        flushed
            .filter(is_waiting)
            .for_each(|transfer| _ = withdraw(&transfer));
    }
    Ok(())
}

fn is_waiting(transfer: &DeferredTransfer) -> bool {
    let Ticket {
        trigger, threshold, ..
    } = &transfer.ticket;
    trigger.value() < *threshold
        && transfer
            .port
            .upgrade()
            .is_some_and(|port| port.lock().engine.is_pending(transfer.operation))
}

/// Cancels a transfer without leaving an entry.
fn withdraw(transfer: &DeferredTransfer) -> bool {
    let DeferredTransfer {
        operation, post, ..
    } = *transfer;
    transfer.port.upgrade().is_some_and(|port| {
        let engine = &mut port.lock().engine;
        engine.redirect(operation, Queue::NONE, post.context);
        let cancelled = engine.cancel(operation);
        if !cancelled {
            engine.redirect(operation, post.queue, post.context);
        }
        cancelled
    })
}
