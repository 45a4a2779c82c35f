//! Reads the entries of a completion queue from its ports.

use std::sync::Arc;

use tagwire::raw::{Completion, Queue};

use crate::abi::*;
use crate::port::entry::{
    Cause, Entry, SOURCE_REQUIRED, SOURCE_WANTED, translate, translate_receive,
};
use crate::port::feed::{Feed, QueueId, SetAside};
use crate::port::peers::PeerCache;
use crate::port::state::{Port, SharedPort};

/// A format of entries.
pub trait EntryFormat: From<CqTaggedEntry> {}

impl<E: From<CqTaggedEntry>> EntryFormat for E {}

/// The application's arrays, and how far they are filled.
pub struct Output<E> {
    entries: Array<E>,
    sources: Array<FiAddr>,
    room: usize,
    count: usize,
    /// An error is next, so nothing more may be read.
    blocked: bool,
}

impl<E: EntryFormat> Output<E> {
    #[inline(always)]
    pub fn new(entries: Buffer, sources: Array<FiAddr>, room: usize) -> Self {
        Self {
            entries: entries.cast(),
            sources,
            room: if entries.is_null() { 0 } else { room },
            count: 0,
            blocked: false,
        }
    }

    #[inline(always)]
    pub fn result(&self) -> Result<usize> {
        match self.count {
            0 if self.blocked => Err(Errno(FI_EAVAIL)),
            0 => Err(Errno(FI_EAGAIN)),
            count => Ok(count),
        }
    }

    #[inline(always)]
    fn push(&mut self, fields: CqTaggedEntry, source: FiAddr) {
        self.entries.set(self.count, fields.into());
        self.sources.set(self.count, source);
        self.count += 1;
    }

    #[inline(always)]
    fn take_set_aside(&mut self, set_aside: &mut SetAside) {
        while self.count < self.room {
            match set_aside.pop() {
                Some(entry) => self.push(entry.fields, entry.source),
                None if set_aside.is_empty() => return,
                None => break,
            }
        }
        self.blocked = set_aside.starts_with_error();
        self.room = self.count;
    }

    /// Makes progress, and takes the receives that succeed meanwhile. Nothing has been read yet.
    #[inline(always)]
    fn take_fresh(&mut self, port: &mut Port, feed: usize) -> bool {
        let Feed {
            queue, set_aside, ..
        } = &port.feeds[feed];
        // Receives that report their source are left to the queue.
        let is_open = set_aside.is_empty() && self.sources.is_null();
        let entries = self.entries;
        let worked;
        (self.count, worked) = port.engine.progress_into(
            *queue,
            if is_open { self.room } else { 0 },
            #[inline(always)]
            move |index, completion| {
                let is_plain = completion.label & SOURCE_REQUIRED == 0;
                if is_plain {
                    entries.set(index, translate_receive(completion).into());
                }
                is_plain
            },
        );
        worked | port.run_counter_updates()
    }

    /// Usually there is nothing, or the answer to one peek, or only plain entries.
    #[inline(always)]
    fn take_feed(&mut self, port: &mut Port, feed: usize) {
        let Feed {
            queue, set_aside, ..
        } = &mut port.feeds[feed];
        let queue = *queue;
        if !set_aside.is_empty() && !self.blocked {
            self.take_set_aside(set_aside);
        }
        if self.count < self.room && port.engine.peek(queue).is_some() {
            self.take_plain(port, queue);
            if self.count < self.room && port.engine.peek(queue).is_some() {
                *self = self.take_unusual(port, feed);
            }
        }
    }

    /// Goes on from an entry that is an error, or whose source needs a look-up.
    #[cold]
    fn take_unusual(mut self, port: &mut Port, feed: usize) -> Self {
        while self.count < self.room && port.set_aside_next(feed) {
            self.take_set_aside(&mut port.feeds[feed].set_aside);
            self.take_plain(port, port.feeds[feed].queue);
        }
        self
    }

    #[inline(always)]
    fn take_plain(&mut self, port: &mut Port, queue: Queue) {
        let (entries, room) = (self.entries.skip(self.count), self.room - self.count);
        self.count += match self.sources.skip(self.count) {
            sources if sources.is_null() => {
                take_plain::<E, false>(port, queue, entries, sources, room)
            }
            sources => take_plain::<E, true>(port, queue, entries, sources, room),
        };
    }
}

impl<E> Clone for Output<E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<E> Copy for Output<E> {}

/// Takes up to `room` entries from the engine while they are successes whose source needs no
/// look-up, and returns how many.
#[inline(never)]
fn take_plain<E: EntryFormat, const WITH_SOURCES: bool>(
    port: &mut Port,
    queue: Queue,
    entries: Array<E>,
    sources: Array<FiAddr>,
    room: usize,
) -> usize {
    let (mut count, peers) = (0, &port.peers);
    port.engine.pop_while(
        queue,
        #[inline(always)]
        |completion| {
            let is_taken = count < room
                && store::<E, WITH_SOURCES>(completion, peers, (entries, sources), count);
            count += usize::from(is_taken);
            is_taken
        },
    );
    count
}

/// Stores a completion at `index`, if it is a success whose source needs no look-up.
#[inline(always)]
fn store<E: EntryFormat, const WITH_SOURCES: bool>(
    completion: &Completion,
    peers: &PeerCache,
    (entries, sources): (Array<E>, Array<FiAddr>),
    index: usize,
) -> bool {
    let needs_source = if WITH_SOURCES {
        SOURCE_WANTED
    } else {
        SOURCE_REQUIRED
    };
    let source = match completion.label & needs_source {
        _ if completion.error.is_some() => None,
        0 => Some(FI_ADDR_NOTAVAIL),
        _ => completion.peer.and_then(|peer| peers.known_source(peer)),
    };
    let Some(source) = source else { return false };
    entries.set(index, translate(completion).into());
    if WITH_SOURCES {
        sources.set(index, source);
    }
    true
}

/// Where a completion queue's entries wait.
#[derive(Default)]
pub struct Reader {
    /// Each port, and the place of our feed in it.
    feeds: Vec<(SharedPort, usize)>,
    /// What endpoints that have closed left behind.
    leftover: SetAside,
}

impl Reader {
    /// Opens a feed in `port`, and returns its place there and its queue in the engine.
    pub fn add(&mut self, port: &SharedPort, id: QueueId) -> Result<(usize, Queue)> {
        self.feeds.try_reserve(1)?;
        let (feed, queue) = port.lock().open_feed(id)?;
        self.feeds.push((port.clone(), feed));
        Ok((feed, queue))
    }

    pub fn remove(&mut self, port: &SharedPort, feed: usize) {
        self.feeds
            .retain(|other| !(Arc::ptr_eq(&other.0, port) && other.1 == feed));
        self.leftover.append(port.lock().close_feed(feed));
    }

    pub fn ports(&self) -> impl Iterator<Item = &SharedPort> {
        self.feeds.iter().map(|(port, _)| port)
    }

    pub fn has_leftover(&self) -> bool {
        !self.leftover.is_empty()
    }

    /// Makes progress, and reads until an error comes up. Returns whether there was any work.
    #[inline(always)]
    pub fn read<E: EntryFormat>(&mut self, output: &mut Output<E>) -> bool {
        if let ([(host, feed)], false) = (&self.feeds[..], self.has_leftover()) {
            let mut port = host.lock();
            host.note_polled();
            let worked = output.take_fresh(&mut port, *feed);
            output.take_feed(&mut port, *feed);
            return worked;
        }
        let worked;
        (*output, worked) = self.read_several(*output);
        worked
    }

    #[inline(never)]
    fn read_several<E: EntryFormat>(&mut self, mut output: Output<E>) -> (Output<E>, bool) {
        if self.has_leftover() {
            output.take_set_aside(&mut self.leftover);
        }
        let mut worked = false;
        for (port, feed) in &self.feeds {
            let mut port = port.lock();
            worked |= port.progress();
            output.take_feed(&mut port, *feed);
        }
        // No endpoint may keep the others waiting.
        if !self.feeds.is_empty() {
            self.feeds.rotate_left(1);
        }
        (output, worked)
    }

    pub fn pop_error(&mut self) -> Option<(Entry, Cause)> {
        // An error that a read has stopped at comes before any that are still in an engine.
        let met =
            |(port, feed): &(SharedPort, usize)| port.lock().feeds[*feed].set_aside.pop_error();
        let any = |(port, feed): &(SharedPort, usize)| port.lock().pop_error(*feed);
        let error = self.leftover.pop_error();
        error
            .or_else(|| self.feeds.iter().find_map(met))
            .or_else(|| self.feeds.iter().find_map(any))
    }
}
