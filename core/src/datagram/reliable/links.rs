//! The links of a reliable device, and which of them need attention.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | opening | the manager's acceptance | open |
//! | opening, open | the manager loses the connection, or the stream fails | failing |
//! | failing | the carrier holds no more of its packets | lost, and reported |
//! | any | `disconnect` | removed |

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::stream::Stream;
use super::wire::LINK_MASK;
use crate::device::{Link, Peer, Sink};
use crate::link::{LinkSet, LinkTable, Timers};
use crate::memory::try_box;
use crate::{Address, Error, Instant, Result, error};

/// Why a link is lost, while bytes that it sent may still wait in the carrier.
struct Failure {
    error: Error,
    /// After so many more batches they cannot.
    batches: usize,
}

pub struct Entry<R> {
    /// The manager's number for the connection.
    pub connection: Link,
    /// Once the link is open.
    pub stream: Option<Stream<R>>,
    /// The peer's address, until its other rails have been looked up.
    pub unsurveyed: Option<Box<Address>>,
    /// For [`Share::count`](super::share::Share::count).
    pub counted_in: u32,
    failure: Option<Failure>,
}

pub struct Links<R> {
    pub table: LinkTable<Entry<R>>,
    /// Those to serve at the end of this poll or, between polls, those that may have a train.
    pub touched: LinkSet,
    pub timers: Timers,
    failing: LinkSet,
    /// The link of each of the manager's connections.
    by_connection: Vec<Option<Link>>,
    /// Added to a link to give its number on the wire, which an outsider must guess.
    offset: u32,
}

impl<R: Copy + Eq> Links<R> {
    pub fn new(offset: u32) -> Self {
        Self {
            table: LinkTable::default(),
            touched: LinkSet::default(),
            timers: Timers::default(),
            failing: LinkSet::default(),
            by_connection: Vec::new(),
            offset,
        }
    }

    /// Adds a link, to be given its connection by [`attach`](Self::attach).
    pub fn insert(&mut self, peer: Option<Peer>, remote: &Address) -> Result<Link> {
        if self.table.len() >= LINK_MASK as usize {
            return Err(error!(Exhausted, "a device has {LINK_MASK} links at most"));
        }
        let highest = self.table.reserve()?;
        self.touched.reserve(highest)?;
        self.failing.reserve(highest)?;
        self.timers.reserve(highest)?;
        let entry = Entry {
            connection: Link::MAX,
            stream: None,
            unsurveyed: Some(try_box(*remote)?),
            counted_in: 0,
            failure: None,
        };
        self.table.insert(peer, entry)
    }

    pub fn attach(&mut self, link: Link, connection: Link) -> Result<()> {
        let index = connection as usize;
        if let Some(missing) = (index + 1).checked_sub(self.by_connection.len()) {
            self.by_connection.try_reserve(missing)?;
            self.by_connection.resize(index + 1, None);
        }
        self.by_connection[index] = Some(link);
        self.table[link].connection = connection;
        Ok(())
    }

    pub fn remove(&mut self, link: Link) -> Option<Entry<R>> {
        let entry = self.table.remove(link)?;
        if let Some(place) = self.by_connection.get_mut(entry.connection as usize) {
            *place = None;
        }
        self.touched.remove(link);
        self.failing.remove(link);
        self.timers.cancel(link);
        Some(entry)
    }

    /// The stream of a link that is open, and neither failing nor lost.
    #[inline]
    pub fn open(&mut self, link: Link) -> Option<&mut Stream<R>> {
        let (_, entry) = self.table.live(link)?;
        match entry.failure {
            None => entry.stream.as_mut(),
            Some(_) => None,
        }
    }

    pub fn of_connection(&self, connection: Link) -> Option<Link> {
        *self.by_connection.get(connection as usize)?
    }

    pub fn wire_number(&self, link: Link) -> u32 {
        link.wrapping_add(self.offset) & LINK_MASK
    }

    #[inline]
    pub fn of_wire_number(&self, number: u32) -> Link {
        number.wrapping_sub(self.offset) & LINK_MASK
    }

    /// Has the link served when its stream next has work.
    #[inline]
    pub fn schedule(&mut self, link: Link, now: Instant) {
        if let Some(due) = self.open(link).map(|stream| stream.due(now)) {
            self.timers.set(link, due);
        }
    }

    /// Marks a link as lost, to be reported once the carrier is empty or has given `batches` more.
    pub fn fail(&mut self, link: Link, error: Error, batches: usize) {
        if let Some((_, entry)) = self.table.live(link) {
            entry.failure.get_or_insert(Failure { error, batches });
            self.failing.insert(link);
        }
    }

    #[inline]
    pub fn any_failing(&self) -> bool {
        !self.failing.is_empty()
    }

    /// Counts one batch, or all if the carrier `is_empty`, and reports the links whose time is up.
    #[cold]
    pub fn report_failures(&mut self, is_empty: bool, sink: &mut dyn Sink) {
        self.failing.retain(|link| {
            let failure = &mut self.table[link].failure;
            if let Some(Failure { error, .. }) = failure.take_if(|it| is_empty || it.batches == 0) {
                self.table.lose(link, error, sink);
                return false;
            }
            failure.iter_mut().for_each(|it| it.batches -= 1);
            true
        });
    }
}
