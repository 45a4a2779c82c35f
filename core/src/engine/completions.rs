//! Reading completions, and cancelling.

use super::op::Stage;
use super::{Completion, CounterId, Engine, OpId, OpKind, Post, Queue, State};
use crate::config::MAX_OPERATIONS;
use crate::device::Device;
use crate::{Counter, Error, ErrorKind, Result, error};

impl<F: Device> Engine<F> {
    /// Opens a completion queue.
    pub fn open_queue(&mut self) -> Result<Queue> {
        self.state.ops.open_queue()
    }

    /// Closes a queue. Its entries are dropped, as are those of operations that are still pending.
    pub fn close_queue(&mut self, queue: Queue) {
        self.state.ops.close_queue(queue);
        for reporting in self
            .state
            .reporting
            .iter_mut()
            .filter(|reporting| reporting.queue == queue)
        {
            reporting.queue = Queue::NONE;
        }
    }

    /// Takes the oldest entry of a queue. It makes no progress.
    #[inline(always)]
    pub fn pop(&mut self, queue: Queue) -> Option<Completion> {
        self.state.ops.pop(queue)
    }

    /// Takes the oldest entry off a queue, and keeps its completion for [`take`](Self::take).
    pub fn pop_and_keep(&mut self, queue: Queue) -> Option<OpId> {
        self.state.ops.pop_and_keep(queue)
    }

    /// The oldest entry of a queue, which stays there.
    #[inline(always)]
    pub fn peek(&self, queue: Queue) -> Option<Completion> {
        self.state.ops.peek(queue).map(super::op::Op::completion)
    }

    /// Takes the completion of one operation, wherever it waits. It makes no progress.
    #[inline(always)]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        self.state.ops.take(op)
    }

    /// Whether an operation has yet to end.
    #[inline(always)]
    pub fn is_pending(&self, op: OpId) -> bool {
        self.state
            .ops
            .slab
            .find(op.0)
            .is_some_and(|index| self.state.ops[index].stage != Stage::Done)
    }

    /// Sends the completion of a pending operation elsewhere. Returns false if it has ended.
    pub fn redirect(&mut self, op: OpId, queue: Queue, context: u64) -> bool {
        let index = self
            .state
            .ops
            .slab
            .find(op.0)
            .filter(|_| self.is_pending(op));
        index
            .map(|index| &mut self.state.ops[index].post)
            .map(|post| (post.queue, post.context) = (queue, context))
            .is_some()
    }

    /// The pending operations that were posted with this queue, and their contexts.
    pub fn pending(&self, queue: Queue) -> impl Iterator<Item = (OpId, u64)> {
        let ops = &self.state.ops;
        let pending = ops
            .slab
            .iter()
            .filter(move |(_, op)| op.post.queue == queue && op.stage != Stage::Done);
        pending.map(|(index, op)| (ops.id(index), op.post.context))
    }

    /// Makes a counter usable in posts and triggers. The id holds while the caller keeps a clone.
    pub fn attach(&mut self, counter: &Counter) -> Result<CounterId> {
        let State {
            ops,
            triggers,
            reporting,
            ..
        } = &mut self.state;
        let reported = |id| {
            reporting
                .iter()
                .any(|to| to.writes == Some(id) || to.reads == Some(id))
        };
        ops.attach(counter, |id| triggers.watch(id) || reported(id))
    }

    /// Counts a success that had no [`Post`], which is what an inject is.
    #[inline(always)]
    pub fn count(&self, counter: Option<CounterId>) {
        let post = Post {
            counter,
            ..Post::default()
        };
        self.state.ops.count(post, None);
    }

    /// Cancels a receive that has not matched, or any other operation that has not begun to leave.
    /// It then ends with [`ErrorKind::Cancelled`]. Returns false if it is too late.
    pub fn cancel(&mut self, op: OpId) -> bool {
        self.state
            .ops
            .slab
            .find(op.0)
            .is_some_and(|index| self.state.cancel(index, ErrorKind::Cancelled))
    }

    /// Cancels the unmatched receives that were posted with this queue.
    pub fn cancel_receives(&mut self, queue: Queue) {
        for index in 0..self.state.ops.slab.bound() {
            let ops = &self.state.ops;
            if ops
                .slab
                .get(index)
                .is_some_and(|op| op.post.queue == queue && ops.is_receive(index))
            {
                self.state.cancel(index, ErrorKind::Cancelled);
            }
        }
    }

    /// Fails a held operation whose trigger there was no memory for.
    pub(crate) fn fail_held(&mut self, op: OpId) {
        self.state
            .ops
            .slab
            .find(op.0)
            .map(|index| self.state.cancel(index, ErrorKind::OutOfMemory));
    }

    /// Ends these operations by any means, and drops their completions. Those that cannot be
    /// cancelled get the time of a close; after that, their peers are disconnected.
    #[cold]
    pub(crate) fn give_up<I: IntoIterator<Item = OpId>>(&mut self, ops: impl Fn() -> I) {
        for op in ops() {
            self.cancel(op);
        }
        let deadline = self.deadline(self.close_timeout(None));
        for op in ops() {
            if !self.wait_until(deadline, |engine| !engine.is_pending(op))
                && let Some(index) = self.state.ops.slab.find(op.0)
            {
                self.disconnect(self.state.ops[index].peer);
            }
            self.take(op);
        }
    }

    /// The error of a failed completion, with all that is known of its cause.
    #[cold]
    pub fn explain(&self, completion: Completion) -> Option<Error> {
        let kind = completion.error?;
        let of_peer = completion
            .peer
            .and_then(|peer| self.state.peers.failure(peer));
        Some(match kind {
            ErrorKind::Truncated => Error::truncated(completion.len, completion.stored),
            _ if of_peer.as_ref().is_some_and(|error| error.kind() == kind) => of_peer?,
            ErrorKind::Exhausted if completion.kind == OpKind::MultiReceive => error!(
                Exhausted,
                "unread messages have reached {}", MAX_OPERATIONS.name
            ),
            ErrorKind::Exhausted => error!(
                Exhausted,
                "the target has reached its {}", MAX_OPERATIONS.name
            ),
            _ => kind.into(),
        })
    }
}

impl State {
    pub(super) fn cancel(&mut self, index: u32, why: ErrorKind) -> bool {
        let op = &self.ops[index];
        match op.stage {
            Stage::Held => self.triggers.forget(self.ops.id(index).0),
            Stage::Posted => self.unlist_receive(index),
            Stage::Waiting => {
                let peer = op.peer;
                self.peers[peer].waiting.unlink(&mut self.ops.slab, index);
                self.peers.schedule(peer);
            }
            _ => return false,
        }
        self.drop_copy(index);
        self.ops.fail(index, why);
        true
    }
}
