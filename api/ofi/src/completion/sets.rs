//! Waiting for, and polling, several queues and counters at once.

use std::sync::{Arc, Mutex, Weak};

use tagwire_core::memory::try_push;

use super::wait::{Source, Wait};
use super::{Alarm, CompletionQueue, Counter, EventQueue};
use crate::abi::*;
use crate::domain::Domain;
use crate::error::{Errno, Result, counted, only, refuse, required, status};
use crate::fabric::Fabric;
use crate::gate::lock;
use crate::object::Class;

fn source(object: Object) -> Result<Arc<dyn Source>> {
    if let Some(queue) = object.downcast::<CompletionQueue>() {
        Ok(queue.share())
    } else if let Some(counter) = object.downcast::<Counter>() {
        Ok(counter.share())
    } else {
        Ok(object.expect::<EventQueue>()?.share())
    }
}

/// Sources that leave by being closed.
#[derive(Default)]
struct Members(Mutex<Vec<Weak<dyn Source>>>);

impl Members {
    fn add(&self, member: Arc<dyn Source>) -> Result {
        let mut members = lock(&self.0);
        members.retain(|member| member.strong_count() > 0);
        Ok(try_push(&mut members, Arc::downgrade(&member))?)
    }

    /// Whether `test` holds for any member.
    fn any(&self, mut test: impl FnMut(&dyn Source) -> Result<bool>) -> Result<bool> {
        for member in lock(&self.0).iter().filter_map(Weak::upgrade) {
            if test(&*member)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[repr(C)]
pub struct WaitSet {
    head: FidWait,
    pub(super) wait: Wait,
    members: Members,
    _fabric: Arc<Fabric>,
}

// SAFETY: `head` comes first.
unsafe impl Class for WaitSet {
    const CLASSES: &[usize] = &[FI_CLASS_WAIT];

    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        this.wait.control(command, argument)
    }
}

impl WaitSet {
    const CALLS: &WaitOps = &WaitOps {
        size: size_of::<WaitOps>(),
        wait: Self::block,
    };

    pub extern "C" fn open(fabric: Handle<Fabric>, attr: Option<&WaitAttr>, out: Out) -> c_int {
        status(|| {
            let attr = required(attr)?;
            only(attr.flags, 0)?;
            let set = Self {
                head: FidWait {
                    fid: Self::fid(std::ptr::null_mut()),
                    ops: Self::CALLS,
                },
                wait: Wait::new(attr.wait_obj, None)?,
                members: Members::default(),
                _fabric: fabric.share(),
            };
            out.give(set)
        })
    }

    /// Enrols a new source in the set that it was opened with, if any.
    pub(super) fn enrol(member: Handle<impl Source + 'static>) -> Result {
        let set = member.wait().set.as_ref();
        set.map_or(Ok(()), |set| set.members.add(member.share()))
    }

    extern "C" fn block(this: Handle<Self>, timeout: c_int) -> c_int {
        status(|| {
            let ready = || this.members.any(|member| member.poll());
            let woken = this.wait.until(timeout, ready, |alarm| this.arm(alarm))?;
            woken.then_some(()).ok_or(Errno(FI_ETIMEDOUT))
        })
    }

    fn arm(&self, alarm: &Arc<Alarm>) -> Result<bool> {
        Ok(!self.members.any(|member| Ok(!member.arm(alarm)?))?)
    }
}

/// `fi_trywait`: prepares for a sleep on the descriptors of `objects`.
pub extern "C" fn trywait(_: Handle<Fabric>, objects: Array<Object>, count: c_int) -> c_int {
    let alarm_of = |wait: &Wait| {
        let alarm = wait.public().cloned();
        alarm.ok_or_else(|| refuse!(FI_EINVAL, "fi_trywait needs objects opened with FI_WAIT_FD"))
    };
    status(|| {
        let objects = objects.items(count.max(0) as usize)?;
        // Members of a set share an alarm, so all are reset before any is armed.
        for arming in [false, true] {
            for &object in objects {
                let safe = if let Some(set) = object.downcast::<WaitSet>() {
                    let alarm = alarm_of(&set.wait)?;
                    if arming {
                        set.arm(&alarm)?
                    } else {
                        alarm.reset().is_ok()
                    }
                } else {
                    let source = source(object)?;
                    let alarm = alarm_of(source.wait())?;
                    if arming {
                        source.arm(&alarm)?
                    } else {
                        alarm.reset().is_ok()
                    }
                };
                safe.then_some(()).ok_or(Errno(FI_EAGAIN))?;
            }
        }
        Ok(())
    })
}

#[repr(C)]
pub struct PollSet {
    head: FidPoll,
    members: Members,
    _domain: Arc<Domain>,
}

// SAFETY: `head` comes first.
unsafe impl Class for PollSet {
    const CLASSES: &[usize] = &[FI_CLASS_POLL];
}

impl PollSet {
    const CALLS: &PollOps = &PollOps {
        size: size_of::<PollOps>(),
        poll: Self::poll,
        poll_add: Self::add,
        poll_del: Self::remove,
    };

    pub extern "C" fn open(domain: Handle<Domain>, _attr: Buffer, out: Out) -> c_int {
        let head = FidPoll {
            fid: Self::fid(std::ptr::null_mut()),
            ops: Self::CALLS,
        };
        status(|| {
            out.give(Self {
                head,
                members: Members::default(),
                _domain: domain.share(),
            })
        })
    }

    extern "C" fn poll(this: Handle<Self>, contexts: Array<Context>, room: c_int) -> c_int {
        counted(|| {
            let mut count = 0;
            this.members.any(|member| {
                if member.poll()? && count < room.max(0) as usize {
                    contexts.set(count, member.context());
                    count += 1;
                }
                Ok(false)
            })?;
            Ok(count)
        }) as c_int
    }

    extern "C" fn add(this: Handle<Self>, member: Object, flags: u64) -> c_int {
        status(|| only(flags, 0).and_then(|()| this.members.add(source(member)?)))
    }

    extern "C" fn remove(this: Handle<Self>, member: Object, _flags: u64) -> c_int {
        status(|| {
            let member = Arc::downgrade(&source(member)?);
            lock(&this.members.0).retain(|other| !other.ptr_eq(&member));
            Ok(())
        })
    }
}
