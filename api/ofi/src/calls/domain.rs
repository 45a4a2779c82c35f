//! The calls of `fi_domain(3)`.

use std::sync::Mutex;

use tagwire::ProgressThread;
use tagwire::raw::host::Progress;
use tagwire::raw::memory::try_arc;

use super::{endpoint, work};
use crate::abi::*;
use crate::completion::counter::Counter;
use crate::completion::events::EventQueue;
use crate::completion::poll::PollSet;
use crate::completion::queue::CompletionQueue;
use crate::deferred::CounterUpdates;
use crate::domain::{Domain, Fabric};
use crate::info::limits::{NAME, ORDERS_AFTER_SENDS};
use crate::name::Format;
use crate::object::{Control, fid};
use crate::port::set::PortSet;
use crate::region;
use crate::settings::{self, Choices, authorization_key};
use crate::transfer::atomic;
use crate::vector::Vector;

impl Control for Domain {
    /// There are no events to report, unless registration is to be asynchronous.
    fn bind(_: Handle<Self>, queue: Object, flags: u64) -> Result {
        queue.expect::<EventQueue>()?;
        if flags & FI_REG_MR != 0 {
            return Err(refuse!(FI_ENOSYS, "registration is always synchronous"));
        }
        only(flags, 0)
    }

    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        match command {
            FI_QUEUE_WORK => work::queue(&this, argument.cast()),
            FI_CANCEL_WORK => work::cancel(&this, argument.cast()),
            FI_FLUSH_WORK => work::flush(&this, argument.cast()),
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

static CALLS: DomainOps<Domain> = DomainOps {
    size: size_of::<DomainOps<Domain>>(),
    av_open: Vector::open,
    cq_open: CompletionQueue::open,
    endpoint: endpoint::open::<FI_CLASS_EP>,
    scalable_ep: endpoint::open::<FI_CLASS_SEP>,
    cntr_open: Counter::open,
    poll_open: PollSet::open,
    stx_ctx: endpoint::open_shared_transmit,
    srx_ctx: endpoint::open_shared_receive,
    query_atomic: atomic::query,
    query_collective: missing,
};

pub extern "C" fn open(
    fabric: Handle<Fabric>,
    info: Option<&Info>,
    out: Out,
    context: Context,
) -> c_int {
    status(|| {
        let info = required(info)?;
        let attr = required(info.domain_attr.get())?;
        let card = attr.name.get().filter(|_| attr.name.c_str() != Some(NAME));
        let of_endpoints = |ep: &EpAttr| authorization_key(ep.auth_key, ep.auth_key_size);
        let key = match authorization_key(attr.auth_key, attr.auth_key_size)? {
            None => info.ep_attr.get().map_or(Ok(None), of_endpoints)?,
            key => key,
        };
        let mut choices = Choices::new(card.as_deref(), key)?;
        if (info.tx_attr.get()).is_some_and(|tx| tx.msg_order & ORDERS_AFTER_SENDS != 0) {
            choices.keep_accesses_behind_sends();
        }
        let automatic = [attr.data_progress, attr.control_progress].contains(&FI_PROGRESS_AUTO);
        let start = || {
            Progress::start(ProgressThread::from_settings(
                &settings::options().settings()?,
            )?)
        };
        out.give(Domain {
            head: FidDomain {
                fid: fid::<Domain>(context),
                ops: &CALLS,
                mr: &region::CALLS,
            },
            choices,
            format: Format::from_code(info.addr_format)?,
            progress: automatic.then(start).transpose()?,
            ports: PortSet::default(),
            regions: tagwire::Domain::new()?,
            basic_regions: attr.mr_mode == FI_MR_BASIC,
            lasting_regions: attr.mr_mode & (FI_MR_BASIC | FI_MR_ALLOCATED) != 0,
            counter_updates: try_arc(CounterUpdates::default())?,
            deferred_transfers: Mutex::default(),
            fabric: fabric.share(),
        })
    })
}
