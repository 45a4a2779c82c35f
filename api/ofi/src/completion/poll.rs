//! Poll sets and `fi_trywait`, which take any mix of queues and counters.

use std::sync::Arc;

use super::counter::Counter;
use super::events::EventQueue;
use super::queue::CompletionQueue;
use super::wait::{Members, Source, WaitSet};
use crate::abi::*;
use crate::domain::{Domain, Fabric};
use crate::object::{Control, fid};

fn source(object: Object) -> Result<Arc<dyn Source>> {
    if let Some(queue) = object.downcast::<CompletionQueue>() {
        Ok(queue.share())
    } else if let Some(counter) = object.downcast::<Counter>() {
        Ok(counter.share())
    } else {
        Ok(object.expect::<EventQueue>()?.share())
    }
}

/// Prepares for a sleep on the descriptors of `objects`.
pub extern "C" fn trywait(_: Handle<Fabric>, objects: Array<Object>, count: c_int) -> c_int {
    status(|| {
        let mut sources = Vec::new();
        for object in objects.items(count.max(0) as usize)? {
            let armed = match object.downcast::<WaitSet>() {
                Some(set) => set.arm()?,
                None => {
                    let source = source(*object)?;
                    sources.push(source.clone());
                    source.wait_object().arm(&sources)?
                }
            };
            if !armed {
                return Err(Errno(FI_EAGAIN));
            }
        }
        Ok(())
    })
}

#[repr(C)]
pub struct PollSet {
    head: FidPoll<Self>,
    members: Members,
    _domain: Arc<Domain>,
}

class!(PollSet: FI_CLASS_POLL);

impl Control for PollSet {}

impl PollSet {
    const CALLS: &PollOps<Self> = &PollOps {
        size: size_of::<PollOps<Self>>(),
        poll: Self::poll,
        poll_add: Self::add,
        poll_del: Self::remove,
    };

    pub extern "C" fn open(domain: Handle<Domain>, _attr: Buffer, out: Out) -> c_int {
        status(|| {
            out.give(Self {
                head: FidPoll {
                    fid: fid::<Self>(Context::NONE),
                    ops: Self::CALLS,
                },
                members: Members::default(),
                _domain: domain.share(),
            })
        })
    }

    extern "C" fn poll(this: Handle<Self>, contexts: Array<Context>, room: c_int) -> c_int {
        counted(|| {
            let members = this.members.all();
            let with_news = members.iter().filter(|member| member.poll());
            let mut count = 0;
            for member in with_news.take(room.max(0) as usize) {
                contexts.set(count, member.context());
                count += 1;
            }
            Ok(count)
        }) as c_int
    }

    extern "C" fn add(this: Handle<Self>, member: Object, flags: u64) -> c_int {
        status(|| only(flags, 0).and_then(|()| this.members.add(&source(member)?)))
    }

    extern "C" fn remove(this: Handle<Self>, member: Object, _flags: u64) -> c_int {
        status(|| source(member).map(|member| this.members.remove(&member)))
    }
}
