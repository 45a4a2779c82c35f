//! Completion queues. Entries wait in the engines, where there is room for any number.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tagwire::raw::Queue;
use tagwire::raw::host::Idleness;

use super::errors::{self, Detail};
use super::reader::{EntryFormat, Output, Reader};
use super::wait::{Blocking, Condition, Interest, Source, WaitObject, WaitSet, is_final};
use crate::abi::*;
use crate::domain::Domain;
use crate::locks::Lock;
use crate::object::{Control, fid};
use crate::port::feed::QueueId;
use crate::port::state::SharedPort;

#[repr(C)]
pub struct CompletionQueue {
    head: FidCq<Self>,
    idleness: Idleness,
    state: Lock<State>,
    signalled: AtomicBool,
    wait: WaitObject,
    pub domain: Arc<Domain>,
}

struct State {
    reader: Reader,
    detail: Detail,
}

class!(CompletionQueue: FI_CLASS_CQ);

impl Control for CompletionQueue {
    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        this.wait.control(command, argument)
    }
}

impl Source for CompletionQueue {
    fn context(&self) -> Context {
        self.head.fid.context
    }

    fn wait_object(&self) -> &WaitObject {
        &self.wait
    }

    fn has_own_news(&self) -> bool {
        self.state.lock().reader.has_leftover()
    }

    fn poll(&self) -> bool {
        let reader = &self.state.lock().reader;
        reader.ports().fold(reader.has_leftover(), |news, port| {
            let mut port = port.lock();
            port.progress();
            news || port.has_entries_for(self.id())
        })
    }

    fn add_interest(&self, interest: &mut Interest) {
        let reader = &self.state.lock().reader;
        interest.add(reader.ports().cloned(), Condition::Entries(self.id()));
    }
}

impl CompletionQueue {
    pub extern "C" fn open(
        domain: Handle<Domain>,
        attr: Option<&mut CqAttr>,
        out: Out,
        context: Context,
    ) -> c_int {
        status(|| {
            let attr = required(attr)?;
            only(attr.flags, FI_AFFINITY)?;
            if attr.format == FI_CQ_FORMAT_UNSPEC {
                attr.format = FI_CQ_FORMAT_CONTEXT;
            }
            let ops = match attr.format {
                FI_CQ_FORMAT_CONTEXT => &const { calls::<CqEntry>() },
                FI_CQ_FORMAT_MSG => &const { calls::<CqMsgEntry>() },
                FI_CQ_FORMAT_DATA => &const { calls::<CqDataEntry>() },
                FI_CQ_FORMAT_TAGGED => &const { calls::<CqTaggedEntry>() },
                other => return Err(refuse!(FI_ENOSYS, "there is no completion format {other}")),
            };
            let new = Self {
                head: FidCq {
                    fid: fid::<Self>(context),
                    ops,
                },
                idleness: Idleness::default(),
                state: Lock::new(State {
                    reader: Reader::default(),
                    detail: [0; _],
                }),
                signalled: AtomicBool::new(false),
                wait: WaitObject::new(attr.wait_obj, Some(attr.wait_set))?,
                domain: domain.share(),
            };
            out.give_after(new, WaitSet::enroll)
        })
    }

    fn id(&self) -> QueueId {
        QueueId(std::ptr::from_ref(self).addr())
    }

    /// Opens a feed in `port`, and returns its place there and its queue in the engine.
    pub fn attach(&self, port: &SharedPort) -> Result<(usize, Queue)> {
        let opened = self.state.lock().reader.add(port, self.id());
        self.wait.wake();
        opened
    }

    /// Closes a feed. What has completed stays readable.
    pub fn detach(&self, port: &SharedPort, feed: usize) {
        self.state.lock().reader.remove(port, feed);
        self.wait.wake();
    }
}

/// Returns the result of the read, and whether there was anything to do.
#[inline(always)]
fn read_into<E: EntryFormat>(
    queue: &CompletionQueue,
    into: Buffer,
    sources: Array<FiAddr>,
    room: usize,
) -> (Result<usize>, bool) {
    let mut output = Output::<E>::new(into, sources, room);
    let worked = queue.state.lock().reader.read(&mut output);
    (output.result(), worked)
}

/// A read by an application that may be spinning, perhaps on the CPU that its peer needs.
#[inline(always)]
fn poll_into<E: EntryFormat>(
    queue: &CompletionQueue,
    into: Buffer,
    sources: Array<FiAddr>,
    room: usize,
) -> Result<usize> {
    let (read, worked) = read_into::<E>(queue, into, sources, room);
    queue.idleness.note(worked || read.is_ok());
    read
}

const fn calls<E: EntryFormat>() -> CqOps<CompletionQueue> {
    CqOps {
        size: size_of::<CqOps<CompletionQueue>>(),
        read: read::<E>,
        readfrom: readfrom::<E>,
        readerr,
        sread: sread::<E>,
        sreadfrom: sreadfrom::<E>,
        signal,
        strerror: errors::strerror,
    }
}

extern "C" fn read<E: EntryFormat>(
    this: Handle<CompletionQueue>,
    into: Buffer,
    room: usize,
) -> isize {
    counted(
        #[inline(always)]
        move || poll_into::<E>(&this, into, Array::NULL, room),
    )
}

extern "C" fn readfrom<E: EntryFormat>(
    this: Handle<CompletionQueue>,
    into: Buffer,
    room: usize,
    sources: Array<FiAddr>,
) -> isize {
    counted(
        #[inline(always)]
        move || poll_into::<E>(&this, into, sources, room),
    )
}

extern "C" fn sread<E: EntryFormat>(
    this: Handle<CompletionQueue>,
    into: Buffer,
    room: usize,
    threshold: Buffer,
    timeout: c_int,
) -> isize {
    sreadfrom::<E>(this, into, room, Array::NULL, threshold, timeout)
}

/// A threshold is only a hint, so this returns as soon as there is one entry.
extern "C" fn sreadfrom<E: EntryFormat>(
    this: Handle<CompletionQueue>,
    into: Buffer,
    room: usize,
    sources: Array<FiAddr>,
    _threshold: Buffer,
    timeout: c_int,
) -> isize {
    let attempt = || {
        let read = read_into::<E>(&this, into, sources, room).0;
        let has_no_room = room == 0 || into.is_null();
        (is_final(&read) || this.signalled.swap(false, SeqCst) || (has_no_room && this.poll()))
            .then_some(read)
    };
    counted(|| {
        let how = Blocking::read(timeout).within(&this.domain);
        let read = this
            .wait
            .block(how, attempt, |interest| this.add_interest(interest));
        read.unwrap_or(Err(Errno(FI_EAGAIN)))
    })
}

extern "C" fn signal(this: Handle<CompletionQueue>) -> c_int {
    status(|| {
        this.signalled.store(true, SeqCst);
        this.wait.wake();
        Ok(())
    })
}

extern "C" fn readerr(this: Handle<CompletionQueue>, into: Buffer, _flags: u64) -> isize {
    counted(|| {
        if into.is_null() {
            return Err(Errno(FI_EINVAL));
        }
        let state = &mut *this.state.lock();
        let error = state.reader.pop_error().ok_or(Errno(FI_EAGAIN))?;
        errors::store(&this.domain, error, into.cast(), &mut state.detail).map(|()| 1)
    })
}
