//! Reading completions, counting them, and cancelling.

use super::engine::Engine;
use crate::config::MAX_OPERATIONS;
use crate::device::Device;
use crate::engine::entry::Entry;
use crate::engine::post::{Completion, CounterId, OpId, OpKind, Post, Queue};
use crate::engine::records::Operation;
use crate::engine::tables::Tables;
use crate::{Counter, Error, ErrorKind, Result, error};

impl<F: Device> Engine<F> {
    /// Opens a completion queue.
    pub fn open_queue(&mut self) -> Result<Queue> {
        self.state.tables.completions.open_queue()
    }

    /// Closes a queue. Its entries are dropped, as are those of operations that are still pending.
    pub fn close_queue(&mut self, queue: Queue) {
        self.state.tables.completions.close_queue(queue);
        self.state.tables.target.forget_queue(queue);
    }

    /// Takes the oldest entry of a queue. It makes no progress.
    #[inline(always)]
    pub fn pop(&mut self, queue: Queue) -> Option<Completion> {
        Some(self.state.tables.completions.pop(queue)?.1.completion())
    }

    /// Shows `take` the entries of a queue, oldest first, and drops each that it returns true for,
    /// until it returns false. It makes no progress.
    #[doc(hidden)]
    #[inline(always)]
    pub fn pop_while(&mut self, queue: Queue, mut take: impl FnMut(&Completion) -> bool) {
        if let Some(row) = self.state.tables.completions.row(queue) {
            let mut taken = 0;
            for (_, entry) in row.unread() {
                if !take(&entry.completion()) {
                    break;
                }
                taken += 1;
            }
            row.advance(taken);
        }
    }

    /// Takes the oldest entry off a queue, and keeps its completion for [`take`](Self::take).
    #[doc(hidden)]
    pub fn pop_and_keep(&mut self, queue: Queue) -> Option<OpId> {
        self.state.tables.completions.pop_and_keep(queue)
    }

    /// The oldest entry of a queue, which stays there.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn peek(&self, queue: Queue) -> Option<Completion> {
        self.state
            .tables
            .completions
            .peek(queue)
            .map(Entry::completion)
    }

    /// Takes the completion of one operation, wherever it waits. It makes no progress. One that is
    /// in a queue has to be searched for.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        let tables = &mut self.state.tables;
        match tables.receives.records_mut().take(op) {
            Some(entry) => Some(entry.completion()),
            None => take_other(tables, op).map(|entry| entry.completion()),
        }
    }

    /// Whether an operation has yet to end.
    #[inline(always)]
    pub fn is_pending(&self, op: OpId) -> bool {
        self.state.tables.is_pending(op)
    }

    /// Whether any operation has yet to end.
    #[doc(hidden)]
    pub fn has_pending(&self) -> bool {
        self.state.tables.has_pending()
    }

    /// Sends the completion of a pending operation elsewhere. Returns false if it has ended, or if
    /// there is no memory for that.
    #[doc(hidden)]
    pub fn redirect(&mut self, op: OpId, queue: Queue, context: u64) -> bool {
        let Tables {
            receives,
            backlog,
            completions,
            ..
        } = &mut self.state.tables;
        let (receives, backlog) = (receives.records_mut(), backlog.records_mut());
        let post = match (receives.find_pending(op.0), backlog.find_pending(op.0)) {
            (Some(index), _) => receives[index].post_mut(),
            (_, Some(index)) => backlog[index].post_mut(),
            _ => return false,
        };
        let mut new = Post {
            queue,
            context,
            ..*post
        };
        completions.withdraw(post.queue);
        let is_moved = completions.prepare(&mut new).is_ok();
        if is_moved {
            *post = new;
        }
        completions.promise(post.queue);
        is_moved
    }

    /// The pending operations that were posted with this queue, and their contexts.
    #[doc(hidden)]
    pub fn pending(&self, queue: Queue) -> impl Iterator<Item = (OpId, u64)> {
        let tables = &self.state.tables;
        // The search ends with the last of them, and at once if there is none.
        let count = tables.completions.pending(queue).unwrap_or(usize::MAX);
        let own = tables
            .pending()
            .filter(move |(_, post)| post.queue == queue);
        own.take(count).map(|(id, post)| (id, post.context))
    }

    /// Makes a counter usable in posts and triggers. The id holds while the caller keeps a clone.
    pub fn attach(&mut self, counter: &Counter) -> Result<CounterId> {
        let (tables, triggers) = (&self.state.tables, &self.state.triggers);
        let is_posted = |id| tables.pending().any(|(_, post)| post.counter == Some(id));
        let in_use = |id| triggers.uses(id) || tables.target.uses(id) || is_posted(id);
        let id = tables.completions.place_for(counter, in_use)?;
        self.state
            .tables
            .completions
            .attach(id, counter)
            .map(|()| id)
    }

    /// Starts an operation that was posted with [`Flags::HELD`](crate::raw::Flags::HELD) once the
    /// value of `counter` is at least `threshold`. Its buffers are not touched before that. On an
    /// error, the operation is still held, and can be cancelled.
    pub fn start_when(&mut self, op: OpId, counter: CounterId, threshold: u64) -> Result<()> {
        let state = &mut self.state;
        if !state.tables.is_held(op) || state.tables.completions.counter(counter).is_none() {
            return Err(error!(
                Invalid,
                "a trigger needs a held operation and an attached counter"
            ));
        }
        state.triggers.add(counter, threshold, op)?;
        state.serve(&mut self.devices);
        Ok(())
    }

    /// Counts a success that had no [`Post`], which is what an inject is.
    #[doc(hidden)]
    #[inline(always)]
    pub fn count(&self, counter: Option<CounterId>) {
        self.state.tables.completions.count(counter, None);
    }

    /// Cancels a receive that has not matched, or any other operation that has not begun to leave.
    /// It then ends with [`ErrorKind::Cancelled`]. Returns false if it is too late.
    pub fn cancel(&mut self, op: OpId) -> bool {
        self.state.cancel(op, ErrorKind::Cancelled)
    }

    /// Cancels the unmatched receives that were posted with this queue.
    pub fn cancel_receives(&mut self, queue: Queue) {
        if self.state.tables.completions.pending(queue) != Some(0) {
            self.state.cancel_receives(|it| it.post().queue == queue);
        }
    }

    /// The error of a failed completion, with all that is known of its cause.
    #[cold]
    pub fn explain(&self, completion: Completion) -> Option<Error> {
        let (kind, setting) = (completion.error?, MAX_OPERATIONS.name);
        let of_peer = completion
            .peer
            .and_then(|peer| self.state.peers.error(peer));
        let error = match kind {
            ErrorKind::Truncated => Error::truncated(completion.len, completion.stored),
            _ if of_peer.as_ref().is_some_and(|error| error.kind() == kind) => {
                let sought = completion.kind == OpKind::Receive;
                self.state.explained(completion.peer?, of_peer?, sought)
            }
            ErrorKind::Exhausted if completion.kind == OpKind::MultiReceive => {
                error!(Exhausted, "unread messages have reached {setting}")
            }
            ErrorKind::Exhausted => error!(Exhausted, "the target has reached its {setting}"),
            _ => kind.into(),
        };
        let has_tag = matches!(completion.kind, OpKind::Send | OpKind::Receive);
        Some(error.about(completion.peer, has_tag.then_some(completion.tag)))
    }
}

#[inline(never)]
fn take_other(tables: &mut Tables, op: OpId) -> Option<Entry> {
    if tables.is_pending(op) {
        return None;
    }
    let kept = tables.backlog.records_mut().take(op);
    kept.or_else(|| tables.completions.take(op))
}
