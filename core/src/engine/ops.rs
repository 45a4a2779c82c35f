//! The table of operations, and what happens when one ends.

use alloc::vec::Vec;
use core::num::NonZeroU16;
use core::ops::{Index, IndexMut};

use super::op::{Detail, Op, Stage};
use super::{Completion, CounterId, Flags, OpId, OpKind, Post, Queue};
use crate::config::MAX_OPERATIONS;
use crate::memory::try_push;
use crate::slab::{List, Slab};
use crate::{Counter, Error, ErrorKind, Result, error};

/// An ended operation keeps its slot until it is read, so a queue needs no memory of its own.
pub(super) struct Ops {
    pub slab: Slab<Op>,
    /// `None` where a queue is closed, or is one of those that list nothing.
    queues: Vec<Option<List>>,
    counters: Vec<Counter>,
    limit: usize,
}

impl Ops {
    pub fn new(limit: usize) -> Result<Self> {
        let mut queues = Vec::new();
        queues.try_reserve(Queue::BUILT_IN)?;
        queues.extend([None, None, Some(List::default())]);
        Ok(Self {
            slab: Slab::default(),
            queues,
            counters: Vec::new(),
            limit,
        })
    }

    /// Makes sure that the next `insert` succeeds.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.slab.len() >= self.limit {
            return Err(self.too_many());
        }
        self.slab.reserve()
    }

    #[cold]
    fn too_many(&self) -> Error {
        let (limit, setting) = (self.limit, MAX_OPERATIONS.name);
        error!(
            Exhausted,
            "{limit} operations are pending or unread: finish some, or raise {setting}"
        )
    }

    #[inline(always)]
    pub fn insert(&mut self, make: impl FnOnce() -> Op) -> Result<u32> {
        self.reserve()?;
        self.slab.insert_with(make)
    }

    #[inline(always)]
    pub fn id(&self, op: u32) -> OpId {
        OpId(self.slab.ticket(op))
    }

    /// Ends an operation that is on no list.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn complete(&mut self, index: u32, error: Option<ErrorKind>) {
        let op = &mut self.slab[index];
        (op.stage, op.error) = (Stage::Done, error);
        let post = op.post;
        let quiet = error.is_none() && post.flags.contains(Flags::QUIET);
        if let Detail::Part { parent } = op.detail {
            return self.complete_part(index, parent, quiet);
        }
        self.report(index, post, error, quiet);
    }

    #[inline(always)]
    fn report(&mut self, index: u32, post: Post, error: Option<ErrorKind>, quiet: bool) {
        self.count(post, error);
        match self.queues.get_mut(usize::from(post.queue.0)) {
            _ if post.queue == Queue::KEEP && !quiet => {}
            Some(Some(queue)) if !quiet => queue.push(&mut self.slab, index),
            _ => self.slab.delete(index),
        }
    }

    #[inline(always)]
    pub fn count(&self, post: Post, error: Option<ErrorKind>) {
        if let Some(counter) = post.counter.and_then(|id| self.counter(id)) {
            match error {
                None => counter.add(1),
                Some(_) => counter.add_errors(1),
            }
        }
    }

    /// The last message of a retired buffer releases it, unless the buffer has a failure of its
    /// own to report after that.
    #[cold]
    fn complete_part(&mut self, index: u32, parent: u32, mut quiet: bool) {
        let buffer = &mut self.slab[parent];
        let Detail::Multi { arriving, .. } = &mut buffer.detail else {
            return;
        };
        *arriving -= 1;
        let last = *arriving == 0 && buffer.stage == Stage::Retired;
        let failure = buffer.error;
        self.slab[index].detail = Detail::None;
        if last && failure.is_none() {
            self.slab.delete(parent);
            self.slab[index].detail = Detail::Releasing;
            quiet = false;
        }
        self.report(index, self.slab[index].post, self.slab[index].error, quiet);
        if last && failure.is_some() {
            self.complete(parent, failure);
        }
    }

    /// Fails an operation that is on no list. A multi-receive waits for its last message first.
    pub fn fail(&mut self, index: u32, error: ErrorKind) {
        let op = &mut self.slab[index];
        match op.detail {
            Detail::Multi { arriving: 1.., .. } => {
                (op.stage, op.error) = (Stage::Retired, Some(error))
            }
            // Its owner is the peer, who hears of it through the link.
            Detail::Serving { .. } | Detail::Applying { .. } => self.slab.delete(index),
            _ => self.complete(index, Some(error)),
        }
    }

    /// Ends a receive whose bytes are stored.
    #[inline(always)]
    pub fn complete_receive(&mut self, index: u32) {
        let op = &self.slab[index];
        self.complete(
            index,
            (op.len > op.moved as u64).then_some(ErrorKind::Truncated),
        );
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn pop(&mut self, queue: Queue) -> Option<Completion> {
        self.unlink_first(queue).map(|index| self.release(index))
    }

    pub fn pop_and_keep(&mut self, queue: Queue) -> Option<OpId> {
        let index = self.unlink_first(queue)?;
        self.slab[index].post.queue = Queue::KEEP;
        Some(self.id(index))
    }

    #[inline(always)]
    fn unlink_first(&mut self, queue: Queue) -> Option<u32> {
        self.queues
            .get_mut(usize::from(queue.0))?
            .as_mut()?
            .pop(&mut self.slab)
    }

    #[inline(always)]
    pub fn peek(&self, queue: Queue) -> Option<&Op> {
        Some(&self.slab[self.queues.get(usize::from(queue.0))?.as_ref()?.first()?])
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn take(&mut self, id: OpId) -> Option<Completion> {
        let index = self
            .slab
            .find(id.0)
            .filter(|index| self.slab[*index].stage == Stage::Done)?;
        if let Some(Some(queue)) = self
            .queues
            .get_mut(usize::from(self.slab[index].post.queue.0))
        {
            queue.unlink(&mut self.slab, index);
        }
        Some(self.release(index))
    }

    #[inline(always)]
    fn release(&mut self, index: u32) -> Completion {
        let completion = self.slab[index].completion();
        self.slab.delete(index);
        completion
    }

    pub fn open_queue(&mut self) -> Result<Queue> {
        let closed = self
            .queues
            .iter()
            .skip(Queue::BUILT_IN)
            .position(Option::is_none);
        let at = closed.map_or(self.queues.len(), |at| at + Queue::BUILT_IN);
        let number = u16::try_from(at)
            .map_err(|_| error!(Exhausted, "an endpoint has at most 65,533 queues"))?;
        if closed.is_none() {
            try_push(&mut self.queues, None)?;
        }
        self.queues[at] = Some(List::default());
        Ok(Queue(number))
    }

    pub fn close_queue(&mut self, queue: Queue) {
        if usize::from(queue.0) < Queue::BUILT_IN {
            return;
        }
        while self.pop(queue).is_some() {}
        for (_, op) in self
            .slab
            .iter_mut()
            .filter(|(_, op)| op.post.queue == queue)
        {
            op.post.queue = Queue::NONE;
        }
        if let Some(list) = self.queues.get_mut(usize::from(queue.0)) {
            *list = None;
        }
    }

    #[inline(always)]
    pub fn counter(&self, id: CounterId) -> Option<&Counter> {
        self.counters.get(usize::from(id.0.get()) - 1)
    }

    /// A counter that no one else holds gives its place up, if `in_use` and no operation need it.
    pub fn attach(
        &mut self,
        counter: &Counter,
        in_use: impl Fn(CounterId) -> bool,
    ) -> Result<CounterId> {
        let id = |at: usize| {
            u16::try_from(at + 1)
                .ok()
                .and_then(NonZeroU16::new)
                .map(CounterId)
        };
        let is_free =
            |id| !in_use(id) && self.slab.iter().all(|(_, op)| op.post.counter != Some(id));
        let known = self.counters.iter().position(|known| known == counter);
        let free = || {
            (0..self.counters.len())
                .find(|at| self.counters[*at].is_sole() && id(*at).is_some_and(is_free))
        };
        let at = known.or_else(free).unwrap_or(self.counters.len());
        let id =
            id(at).ok_or_else(|| error!(Exhausted, "an endpoint has at most 65,535 counters"))?;
        match self.counters.get_mut(at) {
            Some(_) if known.is_some() => {}
            Some(place) => *place = counter.clone(),
            None => try_push(&mut self.counters, counter.clone())?,
        }
        Ok(id)
    }

    /// Reports an operation that ended within its call. `reserve` came first, if it is heard of.
    #[inline(always)]
    pub fn complete_at_once(&mut self, post: Post, make: impl FnOnce() -> Op) {
        if !is_listed(post) {
            self.count(post, None);
        } else if let Ok(index) = self.slab.insert_with(make) {
            self.complete(index, None);
        }
    }

    pub fn is_receive(&self, index: u32) -> bool {
        matches!(
            self.slab[index].kind,
            OpKind::Receive | OpKind::MultiReceive
        )
    }
}

/// Whether the success of an operation leaves an entry in a queue.
#[inline(always)]
pub(super) fn is_listed(post: Post) -> bool {
    post.queue.0 > Queue::NONE.0 && !post.flags.contains(Flags::QUIET)
}

impl Index<u32> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, index: u32) -> &Op {
        &self.slab[index]
    }
}

impl IndexMut<u32> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut Op {
        &mut self.slab[index]
    }
}
