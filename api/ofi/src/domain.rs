//! Domains, and the thread that gives one automatic progress.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tagwire_os_posix::errno::OrExplain;

use crate::abi::*;
use crate::completion::{CompletionQueue, Counter, EventQueue, PollSet};
use crate::endpoint::{self, Endpoint};
use crate::error::{Result, only, refuse, required, status};
use crate::fabric::Fabric;
use crate::gate::Gate;
use crate::name::Format;
use crate::object::Class;
use crate::port::Ports;
use crate::provider::NAME;
use crate::vector::Vector;
use crate::{region, transfer};

#[repr(C)]
pub struct Domain {
    head: FidDomain,
    pub gate: Gate,
    pub ports: Ports,
    pub regions: tagwire::Domain,
    pub format: Format,
    /// Whether regions have virtual addresses and keys of our choosing, as `FI_MR_BASIC` demands.
    pub basic_regions: bool,
    /// The thread, which ends when the sender is dropped.
    runner: Cell<Option<(Sender<()>, JoinHandle<()>)>>,
    fabric: Arc<Fabric>,
}

// SAFETY: `head` comes first.
unsafe impl Class for Domain {
    const CLASSES: &[usize] = &[FI_CLASS_DOMAIN];

    fn close(&self) {
        if let Some((stop, thread)) = self.runner.take() {
            drop(stop);
            drop(thread.join());
        }
    }

    /// There are no events to report, unless registration is to be asynchronous.
    fn bind(_: Handle<Self>, queue: Object, flags: u64) -> Result {
        queue.expect::<EventQueue>()?;
        if flags & FI_REG_MR != 0 {
            return Err(refuse!(FI_ENOSYS, "registration is always synchronous"));
        }
        only(flags, 0)
    }
}

static CALLS: DomainOps = DomainOps {
    size: size_of::<DomainOps>(),
    av_open: Vector::open,
    cq_open: CompletionQueue::open,
    endpoint: endpoint::open::<FI_CLASS_EP>,
    scalable_ep: endpoint::open::<FI_CLASS_SEP>,
    cntr_open: Counter::open,
    poll_open: PollSet::open,
    stx_ctx: Endpoint::open_shared_transmit,
    srx_ctx: Endpoint::open_shared_receive,
    query_atomic: transfer::query_atomic,
    query_collective: missing,
};

impl Domain {
    pub extern "C" fn open(
        fabric: Handle<Fabric>,
        info: Option<&Info>,
        out: Out,
        context: Context,
    ) -> c_int {
        status(|| {
            let info = required(info)?;
            let attr = required(info.domain_attr.get())?;
            if attr.name.c_str().is_some_and(|name| name != NAME) {
                return Err(refuse!(FI_EINVAL, "the only domain is {NAME:?}"));
            }
            let automatic = attr.data_progress == FI_PROGRESS_AUTO;
            let domain = Self {
                head: FidDomain {
                    fid: Self::fid(context),
                    ops: &CALLS,
                    mr: &region::CALLS,
                },
                gate: Gate::new(automatic || attr.threading != FI_THREAD_DOMAIN)?,
                ports: Ports::default(),
                regions: tagwire::Domain::new()?,
                format: Format::from_code(info.addr_format)?,
                basic_regions: attr.mr_mode == FI_MR_BASIC,
                runner: Cell::new(None),
                fabric: fabric.share(),
            };
            out.give_after(domain, |domain| {
                if automatic {
                    Self::start_runner(domain)
                } else {
                    Ok(())
                }
            })
        })
    }

    /// The version of the interface that the application was written for.
    pub fn api(&self) -> u32 {
        self.fabric.head.api_version
    }

    fn start_runner(this: Handle<Self>) -> Result {
        struct Runner(Handle<Domain>);

        // SAFETY: the thread goes through a gate that locks, and ends before the domain does.
        unsafe impl Send for Runner {}

        impl Runner {
            fn progress(&self) -> bool {
                let _visit = self.0.gate.enter();
                self.0.ports.progress()
            }
        }

        let interval = Duration::from_millis(1);
        let (runner, (stop, stopped)) = (Runner(this), mpsc::channel());
        let thread = thread::Builder::new()
            .name("tagwire-progress".into())
            .spawn(move || {
                let pause = || {
                    if runner.progress() {
                        Duration::ZERO
                    } else {
                        interval
                    }
                };
                while stopped.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout) {}
            });
        this.runner
            .set(Some((stop, thread.or_explain("start a thread")?)));
        Ok(())
    }
}
