//! Completion queues that own the buffers of their operations.

use core::fmt;

use spin::Mutex;

use super::contexts::Contexts;
use super::lent::InUse;
use super::op::Started;
use super::orphans::{Owner, Resource};
use super::{Endpoint, Failed, Op};
use crate::device::Device;
use crate::engine::{self, Flags, OpId, Post};
use crate::slab::Slab;
use crate::{Result, Status};

/// Hears of operations in the order in which they end. It holds any number, and loses none.
///
/// Dropping it treats its operations as dropped [`Request`](super::Request)s.
pub struct Queue<B: Send + 'static> {
    queue: engine::Queue,
    submitted: Slab<Submitted<B>>,
    /// Made by the first cancel, and dropped when most of it is out of date.
    contexts: Mutex<Option<Contexts>>,
    owner: Owner,
}

struct Submitted<B> {
    context: u64,
    quiet: bool,
    op: Option<OpId>,
    buffer: InUse<B>,
}

/// The end of a submitted operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Entry<B> {
    /// What it was submitted with.
    pub context: u64,
    /// How it ended.
    pub result: Result<Status>,
    /// Its buffer.
    pub buffer: B,
}

impl<B: Send> Queue<B> {
    /// How many operations are pending or unread.
    pub fn len(&self) -> usize {
        self.submitted.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.submitted.is_empty()
    }

    #[inline]
    fn note_pending(&mut self, index: u32, op: OpId) {
        let submitted = &mut self.submitted[index];
        submitted.op = Some(op);
        let (context, contexts) = (submitted.context, self.contexts.get_mut());
        // Making it anew takes a step for each slot, which as many submissions have paid for.
        let most = 2 * self.submitted.bound() as usize + 64;
        contexts.take_if(|known| known.added() > most || known.add(context, op).is_err());
    }

    fn index_contexts(&self) -> Result<Contexts> {
        let mut contexts = Contexts::default();
        for (_, submitted) in self.submitted.iter() {
            if let Some(op) = submitted.op {
                contexts.add(submitted.context, op)?;
            }
        }
        Ok(contexts)
    }
}

impl<B: Send> Drop for Queue<B> {
    fn drop(&mut self) {
        self.owner.abandon(
            Resource::Queue(self.queue),
            InUse::new(core::mem::take(&mut self.submitted)),
        );
    }
}

impl<F: Device> Endpoint<F> {
    /// Opens a queue for operations whose buffers have the type `B`.
    pub fn queue<B: Send>(&mut self) -> Result<Queue<B>> {
        Ok(Queue {
            queue: self.engine.open_queue()?,
            submitted: Slab::default(),
            contexts: Mutex::new(None),
            owner: self.orphans.token(),
        })
    }

    /// Starts an operation, whose end `queue` reports with `context`.
    pub fn submit<B: Send>(
        &mut self,
        queue: &mut Queue<B>,
        context: u64,
        op: Op<B>,
    ) -> Result<(), Failed<B>> {
        let quiet = op.plan.flags.contains(Flags::QUIET);
        if let Err(error) = self.orphans.check(&queue.owner).and_then(|()| {
            if quiet {
                self.drop_quiet_successes(queue);
            }
            queue.submitted.reserve()
        }) {
            return Err(Failed {
                error,
                buffer: Some(op.buffer),
            });
        }
        let submitted = Submitted {
            context,
            quiet,
            op: None,
            buffer: InUse::new(op.buffer),
        };
        let index = queue.submitted.insert(submitted).map_err(|error| Failed {
            error,
            buffer: None,
        })?;
        let post = Post {
            context: index.into(),
            queue: queue.queue,
            ..Post::default()
        };
        let submitted = &mut queue.submitted[index];
        // SAFETY: the queue keeps the buffer until the completion is read, or hands it on as an orphan.
        match unsafe { self.post(op.plan, op.handles, submitted.buffer.get_mut(), post) } {
            Ok(Started::Pending(op)) => queue.note_pending(index, op),
            Ok(Started::Ended(_)) => {}
            Err(error) => {
                return Err(Failed {
                    error,
                    buffer: queue
                        .submitted
                        .remove(index)
                        .map(|it| it.buffer.into_inner()),
                });
            }
        }
        Ok(())
    }

    /// Takes the oldest entry of a queue. It makes no progress: call it inside
    /// [`wait_until`](Self::wait_until), beside any other queues and counters of interest.
    pub fn next_entry<B: Send>(&mut self, queue: &mut Queue<B>) -> Result<Option<Entry<B>>> {
        self.orphans.check(&queue.owner)?;
        self.drop_quiet_successes(queue);
        let entry = self.engine.pop(queue.queue).and_then(|completion| {
            let submitted = queue.submitted.remove(completion.context as u32)?;
            Some(Entry {
                context: submitted.context,
                result: self.result_of(&completion),
                buffer: submitted.buffer.into_inner(),
            })
        });
        Ok(entry)
    }

    /// Frees those at the front of a queue, which a caller that only counts may never read.
    fn drop_quiet_successes<B: Send>(&mut self, queue: &mut Queue<B>) {
        while let Some(front) = self
            .engine
            .peek(queue.queue)
            .filter(|it| it.error.is_none())
            && queue
                .submitted
                .get(front.context as u32)
                .is_none_or(|it| it.quiet)
        {
            self.engine.pop(queue.queue);
            queue.submitted.remove(front.context as u32);
        }
    }

    /// Cancels the operations that were submitted with `context`, as [`cancel`](Self::cancel)
    /// does, and returns how many it was in time for.
    pub fn cancel_submitted<B: Send>(&mut self, queue: &Queue<B>, context: u64) -> Result<usize> {
        self.orphans.check(&queue.owner)?;
        let known = queue.contexts.lock().take();
        let mut contexts = known.map_or_else(|| queue.index_contexts(), Ok)?;
        let cancelled = contexts
            .take(context)
            .filter(|op| self.engine.cancel(*op))
            .count();
        *queue.contexts.lock() = Some(contexts);
        Ok(cancelled)
    }
}

impl<B: Send> fmt::Debug for Queue<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue")
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
