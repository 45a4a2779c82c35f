//! The table of links, and which of them need attention.

use alloc::boxed::Box;
use alloc::collections::BinaryHeap;
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::mem;

use super::stream::Stream;
use super::wire::LINK_MASK;
use crate::device::{Link, Peer};
use crate::memory::try_box;
use crate::slab::Slab;
use crate::{Address, Error, Instant, Result, error};

pub enum Fate {
    Alive,
    /// Lost, but bytes that it sent may still wait in the carrier. The number says after how many
    /// more batches they cannot.
    Doomed(Error, usize),
    Reported,
}

pub struct Entry<R> {
    pub peer: Peer,
    /// The manager's number for the connection.
    pub connection: Link,
    /// Once the link is open.
    pub stream: Option<Stream<R>>,
    /// The peer's address, until its other rails have been looked up.
    pub unsurveyed: Option<Box<Address>>,
    pub fate: Fate,
    /// For [`Share::count`](super::share::Share::count).
    pub counted_in: u32,
    is_touched: bool,
    /// The time of its live entry among the timers.
    queued: Instant,
}

/// Each list has room for every link, so joining one cannot fail.
pub struct Links<R> {
    entries: Slab<Entry<R>>,
    /// The link of each of the manager's connections.
    by_connection: Vec<Option<Link>>,
    /// Added to a link to give its number on the wire, which strangers must guess.
    offset: u32,
    /// Those that got a packet in this poll.
    touched: Vec<Link>,
    /// An entry that an earlier one has replaced stays until its time, so there is room for two each.
    timers: BinaryHeap<Reverse<(Instant, Link)>>,
    doomed: Vec<Link>,
    /// No link's timer ends before this.
    pub due: Instant,
}

impl<R: Copy + Eq> Links<R> {
    pub fn new(offset: u32) -> Self {
        Self {
            entries: Slab::default(),
            by_connection: Vec::new(),
            offset,
            touched: Vec::new(),
            timers: BinaryHeap::new(),
            doomed: Vec::new(),
            due: Instant::NEVER,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bound(&self) -> Link {
        self.entries.bound()
    }

    /// Adds a link, to be given its connection by [`attach`](Self::attach).
    pub fn insert(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        let count = self.entries.len() + 1;
        if count > LINK_MASK as usize {
            return Err(error!(Exhausted, "a device has {LINK_MASK} links at most"));
        }
        for list in [&mut self.touched, &mut self.doomed] {
            list.try_reserve(count - list.len())?;
        }
        let missing = (2 * count).saturating_sub(self.timers.len());
        self.timers.try_reserve(missing)?;
        self.entries.insert(Entry {
            peer,
            connection: Link::MAX,
            stream: None,
            unsurveyed: Some(try_box(*remote)?),
            fate: Fate::Alive,
            counted_in: 0,
            is_touched: false,
            queued: Instant::NEVER,
        })
    }

    pub fn attach(&mut self, link: Link, connection: Link) -> Result<()> {
        let index = connection as usize;
        if let Some(missing) = (index + 1).checked_sub(self.by_connection.len()) {
            self.by_connection.try_reserve(missing)?;
            self.by_connection.resize(index + 1, None);
        }
        self.by_connection[index] = Some(link);
        self.entries[link].connection = connection;
        Ok(())
    }

    pub fn remove(&mut self, link: Link) -> Option<Entry<R>> {
        let entry = self.entries.remove(link)?;
        if let Some(place) = self.by_connection.get_mut(entry.connection as usize) {
            *place = None;
        }
        for list in [&mut self.touched, &mut self.doomed] {
            list.retain(|listed| *listed != link);
        }
        Some(entry)
    }

    #[inline]
    pub fn get(&mut self, link: Link) -> Option<&mut Entry<R>> {
        self.entries.get_mut(link)
    }

    /// The stream of a link that is open and not lost.
    #[inline]
    pub fn live(&mut self, link: Link) -> Option<&mut Stream<R>> {
        let entry = self.entries.get_mut(link)?;
        let is_alive = matches!(entry.fate, Fate::Alive);
        entry.stream.as_mut().filter(|_| is_alive)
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

    /// Has the link served at the end of this poll.
    #[inline]
    pub fn touch(&mut self, link: Link) {
        if !mem::replace(&mut self.entries[link].is_touched, true) {
            self.touched.push(link);
        }
    }

    #[inline]
    pub fn next_touched(&mut self) -> Option<Link> {
        let link = self.touched.pop()?;
        self.entries[link].is_touched = false;
        Some(link)
    }

    /// Has the link served when its next timer ends.
    #[inline]
    pub fn schedule(&mut self, link: Link, now: Instant) {
        let Some(due) = self.live(link).map(|stream| stream.due(now)) else {
            return;
        };
        if due < self.entries[link].queued {
            self.queue(link, due);
        }
    }

    fn queue(&mut self, link: Link, due: Instant) {
        self.entries[link].queued = due;
        self.due = self.due.min(due);
        if self.timers.len() < self.timers.capacity() {
            return self.timers.push(Reverse((due, link)));
        }
        self.timers.clear();
        for (link, entry) in self.entries.iter() {
            if entry.queued != Instant::NEVER {
                self.timers.push(Reverse((entry.queued, link)));
            }
        }
    }

    /// Touches the links whose time has come. Each is scheduled afresh when it has been served.
    pub fn touch_due(&mut self, now: Instant) {
        self.due = Instant::NEVER;
        while let Some(&Reverse((time, link))) = self.timers.peek() {
            if time > now {
                self.due = time;
                return;
            }
            self.timers.pop();
            if let Some(entry) = self.get(link).filter(|entry| entry.queued == time) {
                entry.queued = Instant::NEVER;
                self.touch(link);
            }
        }
    }

    /// Marks a link as lost, to be reported once the carrier is empty or has given `batches` more.
    pub fn doom(&mut self, link: Link, error: Error, batches: usize) {
        let fate = &mut self.entries[link].fate;
        if matches!(fate, Fate::Alive) {
            *fate = Fate::Doomed(error, batches);
            self.doomed.push(link);
        }
    }

    #[inline]
    pub fn any_doomed(&self) -> bool {
        !self.doomed.is_empty()
    }

    /// Counts one batch, or all if the carrier `is_empty`, and reports the links whose time is up.
    #[cold]
    pub fn report_doomed(&mut self, is_empty: bool, mut report: impl FnMut(Peer, Link, Error)) {
        self.doomed.retain(|&link| {
            let entry = &mut self.entries[link];
            if let Fate::Doomed(_, batches @ 1..) = &mut entry.fate
                && !is_empty
            {
                *batches -= 1;
                return true;
            }
            if let Fate::Doomed(error, _) = mem::replace(&mut entry.fate, Fate::Reported) {
                report(entry.peer, link, error);
            }
            false
        });
    }
}
