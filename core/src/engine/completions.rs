//! Where the end of an operation is reported: queues of plain entries, and counters.
//!
//! Room for an entry is promised when its operation is posted, so that ending one cannot fail.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::num::NonZeroU16;

use hashbrown::HashTable;

use super::entry::{Entry, NAMELESS};
use super::post::{CounterId, Flags, OpId, Post, Queue};
use super::row::{Row, Rows};
use crate::config::MAX_OPERATIONS;
use crate::diagnosis::{Event, Tracer};
use crate::hash::fold;
use crate::memory::try_push;
use crate::slab::is_oversized;
use crate::spare::IfHosted;
use crate::{Counter, Error, ErrorKind, Result, error};

pub(super) struct Completions {
    rows: Rows,
    counters: Vec<Counter>,
    /// Entries that were taken off their queue, for [`take`](Self::take).
    set_aside: HashTable<(OpId, Entry)>,
    /// The user's guard against leaks, if one is set.
    limit: Option<usize>,
    tracer: IfHosted<Option<Box<dyn Tracer>>>,
}

impl Completions {
    pub fn new(limit: Option<usize>) -> Result<Self> {
        Ok(Self {
            rows: Rows::new()?,
            counters: Vec::new(),
            set_aside: HashTable::new(),
            limit,
            tracer: IfHosted::default(),
        })
    }

    pub fn set_tracer(&mut self, tracer: Box<dyn Tracer>) {
        self.tracer.update(|it| *it = Some(tracer));
    }

    /// Tells any tracer. The fast paths do not call this, and are closed while there is one.
    #[inline(always)]
    pub fn trace(&mut self, event: impl FnOnce() -> Event) {
        if let Some(Some(tracer)) = self.tracer.get_mut() {
            core::hint::cold_path();
            tracer.record(event());
        }
    }

    pub fn flush_trace(&mut self) {
        if let Some(Some(tracer)) = self.tracer.get_mut() {
            tracer.flush();
        }
    }

    #[inline(always)]
    pub fn row(&mut self, queue: Queue) -> Option<&mut Row> {
        self.rows.get_mut(queue)
    }

    /// Promises room with no [`prepare`](Self::prepare), or returns false.
    #[inline(always)]
    pub fn try_promise(&mut self, queue: Queue) -> bool {
        self.rows.try_promise(queue)
    }

    /// Makes room for one more promise. A post to a queue that is not open is changed to go nowhere.
    pub fn prepare(&mut self, post: &mut Post) -> Result<()> {
        self.check_limit(|| self.rows.iter().map(Row::promised).sum())?;
        match self.row(post.queue) {
            Some(row) if row.is_open() => row.make_room()?,
            _ if post.queue.is_listed() => post.queue = Queue::NONE,
            _ => {}
        }
        Ok(())
    }

    /// Fails if the user has limited the operations, and there are that many.
    pub fn check_limit(&self, count: impl FnOnce() -> usize) -> Result<()> {
        match self.limit {
            Some(limit) if count() >= limit => Err(too_many(limit)),
            _ => Ok(()),
        }
    }

    /// Keeps room for an operation's entry, until it is finished or the promise is withdrawn.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn promise(&mut self, queue: Queue) {
        if let Some(row) = self.row(queue).filter(|_| queue.is_listed()) {
            row.promise();
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn withdraw(&mut self, queue: Queue) {
        if let Some(row) = self.row(queue).filter(|_| queue.is_listed()) {
            row.withdraw(1);
        }
    }

    /// Reports the end of an operation that has a promise. Returns true if its owner is to keep
    /// the entry until the caller takes it.
    #[must_use]
    pub fn finish(&mut self, id: OpId, post: Post, entry: Entry) -> bool {
        self.trace(|| Event::Ended(Some(id), entry.completion()));
        self.count(post.counter, entry.error());
        let is_wanted = !post.flags.contains(Flags::QUIET) || entry.is_noteworthy();
        match self.row(post.queue) {
            Some(row) if row.is_open() && is_wanted => {
                row.push(id, entry);
                false
            }
            _ => {
                self.withdraw(post.queue);
                post.queue == Queue::KEEP && is_wanted
            }
        }
    }

    /// Reports a success that came within its call. If it leaves an entry, its queue was prepared.
    pub fn finish_at_once(&mut self, post: Post, entry: Entry) {
        self.trace(|| Event::Ended(None, entry.completion()));
        self.count(post.counter, None);
        if let Some(row) = self.row(post.queue).filter(|_| leaves_entry(post)) {
            row.promise();
            row.push(NAMELESS, entry);
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn count(&self, counter: Option<CounterId>, error: Option<ErrorKind>) {
        if let Some(counter) = counter {
            self.count_apart(counter, error);
        }
    }

    #[inline(never)]
    fn count_apart(&self, counter: CounterId, error: Option<ErrorKind>) {
        match (self.counter(counter), error) {
            (Some(counter), None) => counter.add(1),
            (Some(counter), Some(_)) => counter.add_errors(1),
            (None, _) => {}
        }
    }

    #[inline(always)]
    pub fn pop(&mut self, queue: Queue) -> Option<(OpId, Entry)> {
        self.row(queue)?.pop()
    }

    #[inline(always)]
    pub fn peek(&self, queue: Queue) -> Option<&Entry> {
        Some(&self.rows.get(queue)?.unread().first()?.1)
    }

    /// Moves the oldest entry of a queue to where [`take`](Self::take) finds it at once.
    pub fn pop_and_keep(&mut self, queue: Queue) -> Option<OpId> {
        self.peek(queue)?;
        let hash = |(id, _): &(OpId, Entry)| fold(id.0, 0);
        self.set_aside.try_reserve(1, hash).ok()?;
        let (mut id, entry) = self.pop(queue)?;
        // One that had no name gets the highest that is free, which no table hands out.
        if id == NAMELESS {
            while self
                .set_aside
                .find(fold(id.0, 0), |it| it.0 == id)
                .is_some()
            {
                id.0 -= 1 << 32;
            }
        }
        self.set_aside
            .insert_unique(fold(id.0, 0), (id, entry), hash);
        Some(id)
    }

    /// Takes the entry of one operation from wherever it waits. Queues are searched one by one.
    #[inline(never)]
    pub fn take(&mut self, id: OpId) -> Option<Entry> {
        if let Ok(found) = self.set_aside.find_entry(fold(id.0, 0), |it| it.0 == id) {
            return Some(found.remove().0.1);
        }
        self.rows.iter_mut().find_map(|row| row.take(id))
    }

    /// Every entry that has not been read.
    pub fn unread(&self) -> impl Iterator<Item = &Entry> {
        let listed = self.rows.iter().flat_map(Row::unread);
        listed.chain(&self.set_aside).map(|(_, entry)| entry)
    }

    pub fn unread_count(&self) -> usize {
        let listed: usize = self.rows.iter().map(|row| row.unread().len()).sum();
        listed + self.set_aside.len()
    }

    /// How many operations that report to `queue` have yet to end, unless it is one that lists nothing.
    pub fn pending(&self, queue: Queue) -> Option<usize> {
        let row = self.rows.get(queue).filter(|it| it.is_open());
        queue.is_listed().then(|| row.map_or(0, Row::pending))
    }

    pub fn open_queue(&mut self) -> Result<Queue> {
        self.rows.open()
    }

    pub fn close_queue(&mut self, queue: Queue) {
        if let Some(row) = (self.row(queue)).filter(|_| usize::from(queue.0) >= Queue::BUILT_IN) {
            row.close();
        }
    }

    #[inline(always)]
    pub fn counter(&self, id: CounterId) -> Option<&Counter> {
        self.counters.get(usize::from(id.0.get()) - 1)
    }

    /// The id for a counter. One that no one else holds gives its place up, unless that is `in_use`.
    pub fn place_for(
        &self,
        counter: &Counter,
        in_use: impl Fn(CounterId) -> bool,
    ) -> Result<CounterId> {
        let id = |at: usize| Some(CounterId(NonZeroU16::new(u16::try_from(at + 1).ok()?)?));
        let is_free = |at: &usize| self.counters[*at].is_sole() && !id(*at).is_none_or(&in_use);
        let known = self.counters.iter().position(|known| known == counter);
        let free = || (0..self.counters.len()).find(is_free);
        let place = known.or_else(free).unwrap_or(self.counters.len());
        id(place).ok_or_else(|| error!(Exhausted, "an endpoint has at most 65,535 counters"))
    }

    /// Puts a counter in the place that [`place_for`](Self::place_for) gave.
    pub fn attach(&mut self, id: CounterId, counter: &Counter) -> Result<()> {
        match self.counters.get_mut(usize::from(id.0.get()) - 1) {
            Some(known) if known == counter => {}
            Some(unused) => *unused = counter.clone(),
            None => try_push(&mut self.counters, counter.clone())?,
        }
        Ok(())
    }

    pub fn is_oversized(&self) -> bool {
        self.rows.iter().any(Row::is_oversized)
    }

    /// Gives back the memory of a burst.
    pub fn trim(&mut self) {
        self.rows.iter_mut().for_each(Row::trim);
        if self.set_aside.is_empty() && is_oversized(0, self.set_aside.capacity()) {
            self.set_aside = HashTable::new();
        }
    }
}

#[cold]
fn too_many(limit: usize) -> Error {
    let setting = MAX_OPERATIONS.name;
    error!(
        Exhausted,
        "{limit} operations are pending or unread: finish some, or raise {setting}"
    )
}

/// Whether the success of an operation leaves an entry in a queue.
#[inline(always)]
pub(super) fn leaves_entry(post: Post) -> bool {
    post.queue.is_listed() && !post.flags.contains(Flags::QUIET)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::post::{OpKind, Status};
    use crate::memory::Span;
    use crate::{Envelope, Peer};

    fn post_to(completions: &mut Completions, queue: Queue, context: u64, flags: Flags) -> Post {
        let mut post = Post {
            context,
            queue,
            flags,
            ..Post::default()
        };
        completions.prepare(&mut post).unwrap();
        completions.promise(post.queue);
        post
    }

    fn end(completions: &mut Completions, post: Post, error: Option<ErrorKind>) -> bool {
        let status = Status::new(Peer(0), Envelope::untagged(), 0);
        let entry = Entry::new(OpKind::Send, post, status, Span::EMPTY).with_error(error);
        completions.finish(OpId(post.context), post, entry)
    }

    fn contexts(completions: &mut Completions, queue: Queue) -> Vec<u64> {
        let entries = core::iter::from_fn(|| completions.pop(queue));
        entries
            .map(|(_, entry)| entry.completion().context)
            .collect()
    }

    #[test]
    fn entries_come_in_the_order_of_ending() {
        let mut completions = Completions::new(None).unwrap();
        let queue = completions.open_queue().unwrap();
        let posts = [0, 1, 2, 3, 4].map(|n| post_to(&mut completions, queue, n, Flags::empty()));
        assert!(
            posts
                .iter()
                .rev()
                .all(|it| !end(&mut completions, *it, None))
        );
        assert_eq!(completions.take(OpId(2)).unwrap().completion().context, 2);
        assert_eq!(completions.pop_and_keep(queue), Some(OpId(4)));
        assert_eq!(contexts(&mut completions, queue), [3, 1, 0]);
        assert!(completions.take(OpId(4)).is_some() && completions.take(OpId(4)).is_none());
    }

    #[test]
    fn a_quiet_operation_is_heard_of_only_if_it_fails() {
        let mut completions = Completions::new(None).unwrap();
        let queue = completions.open_queue().unwrap();
        for (context, error) in [(1, None), (2, Some(ErrorKind::PeerLost))] {
            let listed = post_to(&mut completions, queue, context, Flags::QUIET);
            end(&mut completions, listed, error);
            let kept = post_to(&mut completions, Queue::KEEP, context, Flags::QUIET);
            assert_eq!(end(&mut completions, kept, error), error.is_some());
        }
        assert_eq!(contexts(&mut completions, queue), [2]);
        assert_eq!(completions.pending(queue), Some(0));
    }

    #[test]
    fn an_operation_of_a_closed_queue_never_reaches_a_later_one() {
        let mut completions = Completions::new(None).unwrap();
        let closed = completions.open_queue().unwrap();
        let late = post_to(&mut completions, closed, 1, Flags::empty());
        completions.close_queue(closed);
        assert_ne!(completions.open_queue().unwrap(), closed);
        end(&mut completions, late, None);
        assert_eq!(completions.open_queue().unwrap(), closed);
        assert_eq!(contexts(&mut completions, closed), []);
    }
}
