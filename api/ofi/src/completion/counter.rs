//! Counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use tagwire::raw::host::Idleness;
use tagwire::raw::memory::try_arc;

use super::wait::{Blocking, Condition, Interest, Source, WaitObject, WaitSet};
use crate::abi::*;
use crate::domain::Domain;
use crate::object::{Control, fid};
use crate::port::set::PortSet;
use crate::port::state::SharedPort;

/// A read drives the counter's own endpoints. One in this many that find no work drives the whole
/// domain, in case no thread looks after the others.
const READS_PER_TURN: u32 = 256;

#[repr(C)]
pub struct Counter {
    head: FidCntr<Self>,
    pub counts: tagwire::Counter,
    /// The ports of the endpoints that it is bound to.
    pub ports: PortSet,
    /// Whether any port of the domain may change it or wait for it.
    domain_wide: AtomicBool,
    /// The value and the errors when the application last heard of them in any way.
    reported: [AtomicU64; 2],
    /// The errors that the application has read, or that a wait has ended for.
    seen_errors: AtomicU64,
    idle_reads: AtomicU32,
    idleness: Idleness,
    pub wait: Arc<WaitObject>,
    pub domain: Arc<Domain>,
}

class!(Counter: FI_CLASS_CNTR);

impl Control for Counter {
    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        this.wait.control(command, argument)
    }
}

impl Source for Counter {
    fn context(&self) -> Context {
        self.head.fid.context
    }

    fn wait_object(&self) -> &WaitObject {
        &self.wait
    }

    fn has_own_news(&self) -> bool {
        self.now() != self.reported()
    }

    fn poll(&self) -> bool {
        self.progress();
        self.reported() != self.report()
    }

    fn add_interest(&self, interest: &mut Interest) {
        let changes = Condition::Leaves(self.counts.clone(), self.reported());
        interest.add(self.watched_ports(), changes);
    }
}

impl Counter {
    pub extern "C" fn open(
        domain: Handle<Domain>,
        attr: Option<&CntrAttr>,
        out: Out,
        context: Context,
    ) -> c_int {
        status(|| {
            let attr = required(attr)?;
            only(attr.flags, 0)?;
            if attr.events != FI_CNTR_EVENTS_COMP {
                return Err(refuse!(FI_ENOSYS, "counters count only completions"));
            }
            let new = Self {
                head: FidCntr {
                    fid: fid::<Self>(context),
                    ops: &CALLS,
                },
                counts: tagwire::Counter::new()?,
                ports: PortSet::default(),
                domain_wide: AtomicBool::new(false),
                reported: Default::default(),
                seen_errors: AtomicU64::new(0),
                idle_reads: AtomicU32::new(0),
                idleness: Idleness::default(),
                wait: try_arc(WaitObject::new(attr.wait_obj, Some(attr.wait_set))?)?,
                domain: domain.share(),
            };
            out.give_after(new, WaitSet::enroll)
        })
    }

    /// The counts, for a region or a trigger, which any endpoint of the domain may serve.
    pub fn counts_for_domain(&self) -> &tagwire::Counter {
        if !self.domain_wide.swap(true, Relaxed) {
            self.wait.wake();
        }
        &self.counts
    }

    fn watched_ports(&self) -> Vec<SharedPort> {
        let own = self.ports.snapshot();
        if own.is_empty() || self.domain_wide.load(Relaxed) {
            return self.domain.ports.snapshot();
        }
        own
    }

    /// Returns whether there was anything to do.
    fn progress(&self) -> bool {
        let idle_reads = self.idle_reads.load(Relaxed).wrapping_add(1);
        let drives_all =
            self.domain_wide.load(Relaxed) || idle_reads.is_multiple_of(READS_PER_TURN);
        let own = if drives_all {
            None
        } else {
            self.ports.progress()
        };
        let worked = own.or_else(|| self.domain.ports.progress()) == Some(true);
        self.idle_reads
            .store(if worked { 0 } else { idle_reads }, Relaxed);
        worked | self.domain.counter_updates.run()
    }

    fn now(&self) -> (u64, u64) {
        (self.counts.value(), self.counts.errors())
    }

    fn reported(&self) -> (u64, u64) {
        (
            self.reported[0].load(Relaxed),
            self.reported[1].load(Relaxed),
        )
    }

    /// The value and the errors, which are then no longer news.
    fn report(&self) -> (u64, u64) {
        let (value, errors) = self.now();
        self.reported[0].store(value, Relaxed);
        self.reported[1].store(errors, Relaxed);
        (value, errors)
    }

    fn read(&self) -> (u64, u64) {
        status(|| {
            self.idleness.note(self.progress());
            Ok(())
        });
        self.report()
    }

    /// Changes the counts, and starts whatever that triggers.
    fn change(&self, change: fn(&tagwire::Counter, u64), by: u64) -> c_int {
        status(|| {
            change(&self.counts, by);
            self.domain.counter_updates.run();
            self.progress();
            self.wait.wake();
            Ok(())
        })
    }
}

static CALLS: CntrOps<Counter> = CntrOps {
    size: size_of::<CntrOps<Counter>>(),
    read,
    readerr,
    add,
    set,
    wait,
    adderr,
    seterr,
};

extern "C" fn read(this: Handle<Counter>) -> u64 {
    this.read().0
}

extern "C" fn readerr(this: Handle<Counter>) -> u64 {
    let errors = this.read().1;
    this.seen_errors.store(errors, Relaxed);
    errors
}

extern "C" fn add(this: Handle<Counter>, value: u64) -> c_int {
    this.change(tagwire::Counter::add, value)
}

extern "C" fn set(this: Handle<Counter>, value: u64) -> c_int {
    this.change(tagwire::Counter::set, value)
}

extern "C" fn adderr(this: Handle<Counter>, value: u64) -> c_int {
    this.change(tagwire::Counter::add_errors, value)
}

extern "C" fn seterr(this: Handle<Counter>, value: u64) -> c_int {
    this.seen_errors.store(value, Relaxed);
    this.change(tagwire::Counter::set_errors, value)
}

/// An error from before the call ends it too, unless the application has seen that error.
/// Otherwise it would wait for an operation that has failed already.
extern "C" fn wait(this: Handle<Counter>, threshold: u64, timeout: c_int) -> c_int {
    let seen = this.seen_errors.load(Relaxed);
    let attempt = || {
        this.progress();
        let (value, errors) = this.report();
        if value >= threshold {
            return Some(Ok(()));
        }
        (errors != seen).then(|| {
            this.seen_errors.store(errors, Relaxed);
            Err(Errno(FI_EAVAIL))
        })
    };
    let watch = |interest: &mut Interest| {
        let counts = this.counts.clone();
        interest.add(
            this.watched_ports(),
            Condition::Reaches {
                counts,
                threshold,
                errors: seen,
            },
        );
    };
    status(|| {
        let ended = this
            .wait
            .block(Blocking::wait(timeout).within(&this.domain), attempt, watch);
        ended.unwrap_or(Err(Errno(FI_ETIMEDOUT)))
    })
}
