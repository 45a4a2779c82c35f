//! Finds an operation by its context, which is all that `fi_cancel` is given.
//!
//! Most programs never cancel, so posting keeps no index until one does. The first cancel lists
//! the pending operations, and later posts add themselves. The index is dropped again after as
//! many posts as it took steps to build, so each call costs constant time on average.

use std::collections::{HashMap, VecDeque};

use tagwire::raw::{Engine, OpId, Post, Queue};

use crate::abi::Result;

/// The fewest posts that an index lasts for.
const LEAST_LIFETIME: usize = 1024;

#[derive(Default)]
pub struct CancelIndex {
    queues: Vec<(Queue, ByContext)>,
    posts_left: usize,
}

/// Operations that may still be pending. Contexts need not be distinct.
type ByContext = HashMap<u64, VecDeque<OpId>>;

impl CancelIndex {
    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        self.posts_left != 0
    }

    /// Notes a new operation.
    #[inline(always)]
    pub fn note(&mut self, post: Post, operation: OpId) {
        if self.is_in_use() {
            self.add(post.queue, post.context, operation);
        }
    }

    #[cold]
    fn add(&mut self, queue: Queue, context: u64, operation: OpId) {
        self.posts_left -= 1;
        let index = self
            .queues
            .iter_mut()
            .find(|(indexed, _)| *indexed == queue);
        let added = index.map_or(Ok(()), |(_, index)| insert(index, context, operation));
        if self.posts_left == 0 || added.is_err() {
            *self = Self::default();
        }
    }

    /// Cancels one operation that was posted with this queue and context, if it still can be.
    pub fn cancel(&mut self, engine: &mut Engine, queue: Queue, context: u64) -> Result<bool> {
        let at = match self
            .queues
            .iter()
            .position(|(indexed, _)| *indexed == queue)
        {
            Some(at) => at,
            None => self.build(engine, queue)?,
        };
        let index = &mut self.queues[at].1;
        let Some(operations) = index.get_mut(&context) else {
            return Ok(false);
        };
        let cancelled = std::iter::from_fn(|| operations.pop_front()).any(|id| engine.cancel(id));
        if operations.is_empty() {
            index.remove(&context);
        }
        Ok(cancelled)
    }

    fn build(&mut self, engine: &Engine, queue: Queue) -> Result<usize> {
        let mut index = ByContext::new();
        for (operation, context) in engine.pending(queue) {
            insert(&mut index, context, operation)?;
        }
        self.queues.try_reserve(1)?;
        self.queues.push((queue, index));
        self.posts_left += LEAST_LIFETIME.max(engine.table_size());
        Ok(self.queues.len() - 1)
    }
}

fn insert(index: &mut ByContext, context: u64, operation: OpId) -> Result {
    index.try_reserve(1)?;
    let operations = index.entry(context).or_default();
    operations.try_reserve(1)?;
    operations.push_back(operation);
    Ok(())
}
