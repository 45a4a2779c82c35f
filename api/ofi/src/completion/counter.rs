//! Counters. Reading one makes progress on every endpoint of its domain, since a region that it is
//! bound to may be reached through any of them.

use std::cell::Cell;
use std::sync::Arc;

use super::wait::{Idleness, Source, Wait};
use super::{Alarm, WaitSet};
use crate::abi::*;
use crate::domain::Domain;
use crate::error::{Errno, Result, only, refuse, required, status};
use crate::object::Class;

#[repr(C)]
pub struct Counter {
    head: FidCntr,
    pub counts: tagwire::Counter,
    /// The value and the errors when a set last reported them.
    reported: Cell<(u64, u64)>,
    idleness: Idleness,
    wait: Wait,
    pub domain: Arc<Domain>,
}

// SAFETY: `head` comes first.
unsafe impl Class for Counter {
    const CLASSES: &[usize] = &[FI_CLASS_CNTR];

    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        this.wait.control(command, argument)
    }
}

impl Source for Counter {
    fn context(&self) -> Context {
        self.head.fid.context
    }

    fn wait(&self) -> &Wait {
        &self.wait
    }

    fn poll(&self) -> Result<bool> {
        let _visit = self.domain.gate.enter();
        self.domain.ports.progress();
        Ok(self.reported.replace(self.now()) != self.now())
    }

    fn arm(&self, alarm: &Arc<Alarm>) -> Result<bool> {
        let changed = || self.reported.get() != self.now();
        self.domain
            .ports
            .arm(self.domain.gate.enter(), alarm, changed)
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
                    fid: Self::fid(context),
                    ops: &CALLS,
                },
                counts: tagwire::Counter::new()?,
                reported: Cell::default(),
                idleness: Idleness::default(),
                wait: Wait::new(attr.wait_obj, Some(attr.wait_set))?,
                domain: domain.share(),
            };
            out.give_after(new, WaitSet::enrol)
        })
    }

    fn now(&self) -> (u64, u64) {
        (self.counts.value(), self.counts.errors())
    }

    /// Makes progress, and returns the value and the errors.
    fn read(&self) -> (u64, u64) {
        status(|| {
            let visit = self.domain.gate.enter();
            let worked = self.domain.ports.progress();
            self.reported.set(self.now());
            drop(visit);
            self.idleness.note(worked);
            Ok(())
        });
        self.now()
    }

    /// Changes the counts, and starts whatever that triggers.
    fn change(&self, change: fn(&tagwire::Counter, u64), by: u64) -> c_int {
        status(|| {
            let _visit = self.domain.gate.enter();
            change(&self.counts, by);
            self.domain.ports.progress();
            self.wait.ring();
            Ok(())
        })
    }
}

static CALLS: CntrOps = CntrOps {
    size: size_of::<CntrOps>(),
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
    this.read().1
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
    this.change(tagwire::Counter::set_errors, value)
}

extern "C" fn wait(this: Handle<Counter>, threshold: u64, timeout: c_int) -> c_int {
    status(|| {
        let (gate, ports, errors) = (&this.domain.gate, &this.domain.ports, this.counts.errors());
        let ends = |now: (u64, u64)| now.0 >= threshold || now.1 != errors;
        let arm = |alarm: &_| ports.arm(gate.enter(), alarm, || ends(this.now()));
        match this.wait.until(timeout, || Ok(ends(this.read())), arm)? {
            false => Err(Errno(FI_ETIMEDOUT)),
            true if this.counts.value() < threshold => Err(Errno(FI_EAVAIL)),
            true => Ok(()),
        }
    })
}
