//! Event queues. Our control calls finish at once, so the only events are the application's own.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tagwire_core::memory::try_vec;

use super::wait::{Source, Wait};
use super::{Alarm, WaitSet};
use crate::abi::*;
use crate::error::{Errno, Result, counted, only, refuse, required, status};
use crate::fabric::Fabric;
use crate::gate::lock;
use crate::object::Class;

#[repr(C)]
pub struct EventQueue {
    head: FidEq,
    wait: Wait,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    _fabric: Arc<Fabric>,
}

// SAFETY: `head` comes first.
unsafe impl Class for EventQueue {
    const CLASSES: &[usize] = &[FI_CLASS_EQ];

    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        this.wait.control(command, argument)
    }
}

impl Source for EventQueue {
    fn context(&self) -> Context {
        self.head.fid.context
    }

    fn wait(&self) -> &Wait {
        &self.wait
    }

    fn poll(&self) -> Result<bool> {
        Ok(!lock(&self.events).is_empty())
    }

    fn arm(&self, _: &Arc<Alarm>) -> Result<bool> {
        Ok(!self.poll()?)
    }
}

impl EventQueue {
    pub extern "C" fn open(
        fabric: Handle<Fabric>,
        attr: Option<&EqAttr>,
        out: Out,
        context: Context,
    ) -> c_int {
        status(|| {
            let attr = required(attr)?;
            only(attr.flags, FI_WRITE | FI_AFFINITY)?;
            let new = Self {
                head: FidEq {
                    fid: Self::fid(context),
                    ops: &CALLS,
                },
                wait: Wait::new(attr.wait_obj, Some(attr.wait_set))?,
                events: Mutex::default(),
                _fabric: fabric.share(),
            };
            out.give_after(new, WaitSet::enrol)
        })
    }
}

static CALLS: EqOps = EqOps {
    size: size_of::<EqOps>(),
    read,
    readerr,
    write,
    sread,
    strerror,
};

extern "C" fn read(
    this: Handle<EventQueue>,
    kind: Option<&mut u32>,
    into: Buffer,
    room: usize,
    flags: u64,
) -> isize {
    counted(|| {
        let mut events = lock(&this.events);
        let (event, bytes) = events.front().ok_or(Errno(FI_EAGAIN))?;
        if bytes.len() > room {
            return Err(refuse!(FI_ETOOSMALL, "the event has {} bytes", bytes.len()));
        }
        *required(kind)? = *event;
        let len = into.store(room, bytes);
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        Ok(len)
    })
}

extern "C" fn sread(
    this: Handle<EventQueue>,
    kind: Option<&mut u32>,
    into: Buffer,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    match status(|| {
        this.wait
            .until(timeout, || this.poll(), |alarm| this.arm(alarm))
            .map(drop)
    }) {
        0 => read(this, kind, into, room, flags),
        failure => failure as isize,
    }
}

extern "C" fn readerr(_: Handle<EventQueue>, _: Buffer, _: u64) -> isize {
    -FI_EAGAIN as isize
}

extern "C" fn write(
    this: Handle<EventQueue>,
    kind: u32,
    bytes: Buffer,
    len: usize,
    _flags: u64,
) -> isize {
    counted(|| {
        let mut copy = try_vec(0, len)?;
        copy.copy_from_slice(bytes.items(len)?);
        let mut events = lock(&this.events);
        events.try_reserve(1)?;
        events.push_back((kind, copy));
        this.wait.ring();
        Ok(len)
    })
}

extern "C" fn strerror(
    _: Handle<EventQueue>,
    _: c_int,
    _: Buffer,
    into: Buffer,
    room: usize,
) -> *const u8 {
    const TEXT: &str = "tagwire reports no errors through event queues\0";
    into.store_text(room, TEXT);
    TEXT.as_ptr()
}
