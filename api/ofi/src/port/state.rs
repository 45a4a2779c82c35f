//! The state behind a port's lock.

use std::sync::Arc;

use tagwire::raw::host::{Driven, Hosted};
use tagwire::raw::{Completion, Engine, Policy, Queue, memory::try_push};
use tagwire::{ErrorKind, Peer};

use super::cancel::CancelIndex;
use super::entry::{Cause, Entry, SOURCE_REQUIRED, SOURCE_WANTED, translate};
use super::feed::{Feed, QueueId, SetAside};
use super::peers::PeerCache;
use crate::abi::*;
use crate::addresses::Removed;
use crate::deferred::CounterUpdates;

pub type SharedPort = Arc<Hosted<Port>>;

pub struct Port {
    pub peers: PeerCache,
    pub cancellable: CancelIndex,
    /// A closed feed keeps its place, with no queue, until a new one takes it.
    pub feeds: Vec<Feed>,
    counter_updates: Arc<CounterUpdates>,
    pub engine: Engine,
}

impl Driven for Port {
    fn engine(&mut self) -> Option<&mut Engine> {
        Some(&mut self.engine)
    }

    #[inline(always)]
    fn progress(&mut self) -> bool {
        self.engine.progress() | self.run_counter_updates()
    }
}

impl Port {
    pub fn new(mut engine: Engine, counter_updates: Arc<CounterUpdates>) -> Self {
        engine.set_policy(Policy::REDIAL | Policy::QUIET_CLOSE | Policy::FORGET_CALLERS);
        engine.count_fetches_as_reads();
        Self {
            peers: PeerCache::default(),
            cancellable: CancelIndex::default(),
            feeds: Vec::new(),
            counter_updates,
            engine,
        }
    }

    /// The part of progress that is not the engine's.
    #[inline(always)]
    pub fn run_counter_updates(&self) -> bool {
        self.counter_updates.run()
    }

    pub fn forget(&mut self, removed: &Removed) {
        self.peers.forget(&mut self.engine, removed);
    }

    /// Cancels one operation that has this context and one of these queues, if it still can be.
    pub fn cancel(&mut self, queues: [Queue; 2], context: Context) -> Result {
        for queue in queues {
            if self
                .cancellable
                .cancel(&mut self.engine, queue, context.bits())?
            {
                break;
            }
        }
        Ok(())
    }

    /// Opens a feed for a completion queue, and returns its place and its queue in the engine.
    pub fn open_feed(&mut self, reader: QueueId) -> Result<(usize, Queue)> {
        self.feeds.try_reserve(1)?;
        let queue = self.engine.open_queue()?;
        let set_aside = SetAside::default();
        let feed = Feed {
            reader,
            queue,
            set_aside,
        };
        let free = self.feeds.iter().position(|feed| feed.queue == Queue::NONE);
        match free {
            Some(place) => self.feeds[place] = feed,
            None => try_push(&mut self.feeds, feed)?,
        }
        Ok((free.unwrap_or(self.feeds.len() - 1), queue))
    }

    /// Closes a feed, and returns what had completed. Receives that had not matched vanish.
    pub fn close_feed(&mut self, feed: usize) -> SetAside {
        while self.set_aside_next(feed) {}
        let Feed {
            queue, set_aside, ..
        } = &mut self.feeds[feed];
        let queue = std::mem::replace(queue, Queue::NONE);
        self.engine.cancel_receives(queue);
        self.engine.close_queue(queue);
        self.cancellable = CancelIndex::default();
        std::mem::take(set_aside)
    }

    /// Whether there is anything for a completion queue to read.
    pub fn has_entries_for(&self, reader: QueueId) -> bool {
        let open = |feed: &&Feed| feed.reader == reader && feed.queue != Queue::NONE;
        let mut feeds = self.feeds.iter().filter(open);
        feeds.any(|feed| !feed.set_aside.is_empty() || self.engine.peek(feed.queue).is_some())
    }

    /// Takes a feed's oldest error, even from behind other entries.
    pub fn pop_error(&mut self, feed: usize) -> Option<(Entry, Cause)> {
        while !self.feeds[feed].set_aside.has_error() && self.set_aside_next(feed) {}
        self.feeds[feed].set_aside.pop_error()
    }

    /// Makes room at the very end of a feed for an entry that does not come from the engine. If it
    /// went ahead of the engine's, a program that keeps peeking would never read those.
    #[inline(always)]
    pub fn prepare_to_append(&mut self, feed: usize) -> Result {
        while self.set_aside_next(feed) {}
        self.feeds[feed].set_aside.reserve()
    }

    /// Sets a feed's next completion aside. Returns false if there is none, or no room.
    #[inline(always)]
    pub fn set_aside_next(&mut self, feed: usize) -> bool {
        let Feed {
            queue, set_aside, ..
        } = &mut self.feeds[feed];
        if self.engine.peek(*queue).is_none() {
            return false;
        }
        let next = set_aside
            .reserve()
            .ok()
            .and_then(|()| self.engine.pop(*queue));
        next.map(|completion| self.set_aside(feed, completion))
            .is_some()
    }

    /// Sets a completion aside, with its source and its error.
    #[inline(never)]
    fn set_aside(&mut self, feed: usize, completion: Completion) {
        let (mut entry, mut cause) =
            self.with_source(translate(&completion), completion.peer, completion.label);
        if let Some(error) = self.engine.explain(completion) {
            let mut overflow = 0;
            match error.kind() {
                ErrorKind::Truncated => overflow = entry.fields.len - completion.stored,
                ErrorKind::Cancelled => {}
                _ => tagwire::raw::warn!("{error}"),
            }
            if entry.fields.flags & FI_RECV != 0 {
                entry.fields.len = completion.stored;
            }
            cause = Some(Cause::Failed { error, overflow });
        }
        self.feeds[feed].set_aside.push(entry, cause);
    }

    /// Gives an entry its source, if `label` asks for that. An unknown one may be an error.
    #[inline(always)]
    pub fn with_source(
        &mut self,
        fields: CqTaggedEntry,
        peer: Option<Peer>,
        label: u16,
    ) -> (Entry, Option<Cause>) {
        let peer = peer.filter(|_| label & SOURCE_WANTED != 0);
        let source = peer.and_then(|peer| self.peers.source(&mut self.engine, peer));
        let unknown = peer.filter(|_| source.is_none() && label & SOURCE_REQUIRED != 0);
        let cause =
            unknown.map(|peer| Cause::UnknownSource(self.engine.peer_address(peer).ok().copied()));
        let source = source.unwrap_or(FI_ADDR_NOTAVAIL);
        (Entry { fields, source }, cause)
    }
}
