//! Event queues. Our control calls finish at once, so the only events are the application's own.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tagwire::raw::memory::try_vec;

use super::wait::{Blocking, Interest, Source, WaitObject, WaitSet, is_final};
use crate::abi::*;
use crate::domain::Fabric;
use crate::locks::lock;
use crate::object::{Control, fid};

#[repr(C)]
pub struct EventQueue {
    head: FidEq<Self>,
    wait: WaitObject,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    _fabric: Arc<Fabric>,
}

class!(EventQueue: FI_CLASS_EQ);

impl Control for EventQueue {
    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        this.wait.control(command, argument)
    }
}

impl Source for EventQueue {
    fn context(&self) -> Context {
        self.head.fid.context
    }

    fn wait_object(&self) -> &WaitObject {
        &self.wait
    }

    fn has_own_news(&self) -> bool {
        !lock(&self.events).is_empty()
    }

    fn add_interest(&self, _: &mut Interest) {}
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
                    fid: fid::<Self>(context),
                    ops: &CALLS,
                },
                wait: WaitObject::new(attr.wait_obj, Some(attr.wait_set))?,
                events: Mutex::default(),
                _fabric: fabric.share(),
            };
            out.give_after(new, WaitSet::enroll)
        })
    }

    fn read(&self, kind: Array<u32>, into: Buffer, room: usize, flags: u64) -> Result<usize> {
        let mut events = lock(&self.events);
        let (event, bytes) = events.front().ok_or(Errno(FI_EAGAIN))?;
        if bytes.len() > room {
            return Err(refuse!(FI_ETOOSMALL, "the event has {} bytes", bytes.len()));
        }
        kind.set(0, *event);
        let len = into.store(room, bytes);
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        Ok(len)
    }
}

static CALLS: EqOps<EventQueue> = EqOps {
    size: size_of::<EqOps<EventQueue>>(),
    read,
    readerr,
    write,
    sread,
    strerror,
};

extern "C" fn read(
    this: Handle<EventQueue>,
    kind: Array<u32>,
    into: Buffer,
    room: usize,
    flags: u64,
) -> isize {
    counted(|| this.read(kind, into, room, flags))
}

extern "C" fn sread(
    this: Handle<EventQueue>,
    kind: Array<u32>,
    into: Buffer,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    counted(|| {
        let attempt = || Some(this.read(kind, into, room, flags)).filter(is_final);
        let read = this.wait.block(Blocking::read(timeout), attempt, |_| {});
        read.unwrap_or(Err(Errno(FI_EAGAIN)))
    })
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
        this.wait.wake();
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
