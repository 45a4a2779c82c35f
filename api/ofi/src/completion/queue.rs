//! Completion queues. Entries wait in the engines, where there is room for any number.

use std::cell::{RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tagwire::raw::{Completion, Queue};
use tagwire_core::memory::try_push;

use super::entry::{Entry, translate};
use super::wait::{Idleness, Source, Wait};
use super::{Alarm, WaitSet};
use crate::abi::*;
use crate::domain::Domain;
use crate::error::{Errno, Result, counted, only, refuse, required, status};
use crate::gate::Gate;
use crate::name::Format;
use crate::object::Class;
use crate::port::{Port, SharedPort};

#[repr(C)]
pub struct CompletionQueue {
    head: FidCq,
    gate: Gate,
    feeds: RefCell<Vec<(SharedPort, Queue)>>,
    /// What comes before the engines' entries: errors, the answers to peeks, and entries that were
    /// given their source.
    held: RefCell<VecDeque<Entry>>,
    idleness: Idleness,
    signalled: AtomicBool,
    wait: Wait,
    /// The `err_data` of the last error, for applications that bring no room for it.
    detail: UnsafeCell<[u8; Format::LONGEST]>,
    pub domain: Arc<Domain>,
}

// SAFETY: `head` comes first.
unsafe impl Class for CompletionQueue {
    const CLASSES: &[usize] = &[FI_CLASS_CQ];

    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        this.wait.control(command, argument)
    }
}

impl Source for CompletionQueue {
    fn context(&self) -> Context {
        self.head.fid.context
    }

    fn wait(&self) -> &Wait {
        &self.wait
    }

    fn poll(&self) -> Result<bool> {
        let _visit = self.gate.enter();
        self.domain.ports.progress();
        Ok(self.has_entries())
    }

    fn arm(&self, alarm: &Arc<Alarm>) -> Result<bool> {
        self.domain
            .ports
            .arm(self.gate.enter(), alarm, || self.has_entries())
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
                other => {
                    return Err(refuse!(
                        FI_ENOSYS,
                        "completion format {other} is not offered"
                    ));
                }
            };
            let new = Self {
                head: FidCq {
                    fid: Self::fid(context),
                    ops,
                },
                gate: domain.gate.clone(),
                feeds: RefCell::default(),
                held: RefCell::default(),
                idleness: Idleness::default(),
                signalled: AtomicBool::new(false),
                wait: Wait::new(attr.wait_obj, Some(attr.wait_set))?,
                detail: UnsafeCell::new([0; Format::LONGEST]),
                domain: domain.share(),
            };
            out.give_after(new, WaitSet::enrol)
        })
    }

    /// Opens a queue in `port` that feeds this one.
    pub fn attach(&self, port: &SharedPort) -> Result<Queue> {
        let queue = port.borrow_mut().engine.open_queue()?;
        try_push(&mut self.feeds.borrow_mut(), (port.clone(), queue))?;
        Ok(queue)
    }

    /// Ends a feed. What has completed stays readable, and what can still be cancelled vanishes.
    pub fn detach(&self, port: &SharedPort, queue: Queue) {
        self.feeds
            .borrow_mut()
            .retain(|feed| !(Arc::ptr_eq(&feed.0, port) && feed.1 == queue));
        let port = &mut *port.borrow_mut();
        while self.reserve().is_ok()
            && let Some(completion) = port.engine.pop(queue)
        {
            self.hold(Entry::of(completion, port));
        }
        port.engine.cancel_receives(queue);
        port.engine.close_queue(queue);
    }

    /// Makes room for one call of [`hold`](Self::hold).
    pub fn reserve(&self) -> Result {
        Ok(self.held.borrow_mut().try_reserve(1)?)
    }

    pub fn hold(&self, entry: Entry) {
        self.held.borrow_mut().push_back(entry);
    }

    fn has_entries(&self) -> bool {
        let has_entry =
            |(port, queue): &(SharedPort, Queue)| port.borrow_mut().engine.peek(*queue).is_some();
        !self.held.borrow().is_empty() || self.feeds.borrow().iter().any(has_entry)
    }

    /// Makes progress, and reads entries of the format `E` until an error comes up.
    #[inline(always)]
    fn read<E: Copy>(&self, mut output: Output<E>) -> Result<usize> {
        let visit = self.gate.enter();
        let mut feeds = self.feeds.borrow_mut();
        let (mut worked, mut blocked) = (false, false);
        if !self.held.borrow().is_empty() {
            (output.count, blocked) = self.read_held(output);
        }
        for (port, queue) in feeds.iter() {
            let port = &mut *port.borrow_mut();
            worked |= port.engine.progress();
            while !blocked
                && output.count < output.room
                && let Some(completion) = port.engine.pop(*queue)
            {
                if Entry::is_needed(&completion, !output.sources.is_null()) {
                    (output.count, blocked) = self.read_with_care(completion, port, output);
                } else {
                    output.push(translate(&completion), FI_ADDR_NOTAVAIL);
                }
            }
        }
        if feeds.len() > 1 {
            // No endpoint may keep the others waiting.
            feeds.rotate_left(1);
        }
        drop((feeds, visit));
        self.idleness.note(worked || output.count > 0);
        match output.count {
            0 if blocked => Err(Errno(FI_EAVAIL)),
            0 => Err(Errno(FI_EAGAIN)),
            count => Ok(count),
        }
    }

    #[cold]
    fn read_with_care<E: Copy>(
        &self,
        completion: Completion,
        port: &mut Port,
        output: Output<E>,
    ) -> (usize, bool) {
        self.hold(Entry::of(completion, port));
        self.read_held(output)
    }

    /// Returns the new count, and whether an error is next.
    #[cold]
    fn read_held<E: Copy>(&self, mut output: Output<E>) -> (usize, bool) {
        let mut held = self.held.borrow_mut();
        while output.count < output.room
            && let Some(entry) = held.pop_front_if(|entry| entry.failure.is_none())
        {
            output.push(entry.fields, entry.source);
        }
        (
            output.count,
            held.front().is_some_and(|entry| entry.failure.is_some()),
        )
    }
}

/// The application's arrays.
#[derive(Clone, Copy)]
struct Output<E> {
    entries: Array<E>,
    sources: Array<FiAddr>,
    room: usize,
    count: usize,
}

impl<E: Copy> Output<E> {
    #[inline(always)]
    fn push(&mut self, entry: CqTaggedEntry, source: FiAddr) {
        // SAFETY: `E` is one of the formats, each of which is a prefix of the tagged one.
        self.entries
            .set(self.count, unsafe { std::mem::transmute_copy(&entry) });
        self.sources.set(self.count, source);
        self.count += 1;
    }
}

const fn calls<E: Copy>() -> CqOps {
    CqOps {
        size: size_of::<CqOps>(),
        read: read::<E>,
        readfrom: readfrom::<E>,
        readerr,
        sread: sread::<E>,
        sreadfrom: sreadfrom::<E>,
        signal,
        strerror,
    }
}

extern "C" fn read<E: Copy>(this: Handle<CompletionQueue>, into: Buffer, room: usize) -> isize {
    counted(|| {
        this.read::<E>(Output {
            entries: into.cast(),
            sources: Array::NULL,
            room,
            count: 0,
        })
    })
}

extern "C" fn readfrom<E: Copy>(
    this: Handle<CompletionQueue>,
    into: Buffer,
    room: usize,
    sources: Array<FiAddr>,
) -> isize {
    counted(|| {
        this.read::<E>(Output {
            entries: into.cast(),
            sources,
            room,
            count: 0,
        })
    })
}

extern "C" fn sread<E: Copy>(
    this: Handle<CompletionQueue>,
    into: Buffer,
    room: usize,
    threshold: Buffer,
    timeout: c_int,
) -> isize {
    sreadfrom::<E>(this, into, room, Array::NULL, threshold, timeout)
}

/// A threshold is only a hint, so this returns as soon as there is one entry.
extern "C" fn sreadfrom<E: Copy>(
    this: Handle<CompletionQueue>,
    into: Buffer,
    room: usize,
    sources: Array<FiAddr>,
    _threshold: Buffer,
    timeout: c_int,
) -> isize {
    let mut result = 0;
    let ready = || {
        result = readfrom::<E>(this, into, room, sources);
        Ok(result != -FI_EAGAIN as isize
            || this.signalled.swap(false, SeqCst)
            || (room == 0 && this.poll()?))
    };
    let arm = |alarm: &_| Ok(!this.signalled.load(SeqCst) && this.arm(alarm)?);
    match status(|| this.wait.until(timeout, ready, arm).map(drop)) {
        0 => result,
        failure => failure as isize,
    }
}

extern "C" fn signal(this: Handle<CompletionQueue>) -> c_int {
    status(|| {
        this.signalled.store(true, SeqCst);
        this.wait.ring();
        Ok(())
    })
}

extern "C" fn readerr(this: Handle<CompletionQueue>, into: Buffer, _flags: u64) -> isize {
    counted(|| {
        let (_visit, api) = (this.gate.enter(), this.domain.api());
        let lent = into.skip(offset_of!(CqErrEntry, err_data)).cast::<IoVec>();
        let (place, room) = match api >= version(1, 5) && lent.read()?.iov_len > 0 {
            true => lent.read().map(|lent| (lent.iov_base, lent.iov_len))?,
            // SAFETY: it holds that many bytes, and no reference to it is ever made.
            false => (
                unsafe { Buffer::new(this.detail.get().cast()) },
                Format::LONGEST,
            ),
        };
        let entry = this
            .held
            .borrow_mut()
            .pop_front_if(|entry| entry.failure.is_some());
        let Some(Entry {
            fields,
            source,
            failure: Some(failure),
        }) = entry
        else {
            return Err(Errno(FI_EAGAIN));
        };
        let len = failure.detail.store(this.domain.format, place, room);
        let CqTaggedEntry {
            op_context,
            flags,
            len: stored,
            buf,
            data,
            tag,
        } = fields;
        let entry = CqErrEntry {
            op_context,
            flags,
            len: stored,
            buf,
            data,
            tag,
            olen: failure.overflow,
            err: failure.errno.0,
            prov_errno: failure.errno.0,
            err_data: place,
            err_data_size: len,
            src_addr: source,
        };
        // The structure has grown, and an older application has no room for the newer fields.
        let size = match api {
            _ if api < version(1, 5) => offset_of!(CqErrEntry, err_data_size),
            _ if api < version(1, 20) => offset_of!(CqErrEntry, src_addr),
            _ => size_of::<CqErrEntry>(),
        };
        // SAFETY: the structure has no padding.
        into.store(size, unsafe {
            std::slice::from_raw_parts((&raw const entry).cast(), size)
        });
        Ok(1)
    })
}

extern "C" fn strerror(
    _: Handle<CompletionQueue>,
    errno: c_int,
    detail: Buffer,
    into: Buffer,
    room: usize,
) -> *const u8 {
    let detail = detail.as_text();
    let text = match errno {
        FI_ENOMSG => c"no message matches",
        FI_EADDRNOTAVAIL => c"the source is not in the address vector",
        _ => detail
            .c_str()
            .unwrap_or(c"the operation failed; FI_LOG_LEVEL=warn says why"),
    };
    into.store_text(room, text.to_str().unwrap_or_default());
    text.as_ptr().cast()
}
