//! Which connection serves which rail, kept up to date by what the connections report.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;
use core::mem::MaybeUninit;
use core::net::SocketAddr;

use tagwire_core::datagram::{Fault, Inbox, Packet};
use tagwire_core::device::{Flow, Link, Sink};
use tagwire_core::handshake::Refusal;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::slab::Slab;
use tagwire_core::{Address, Error, Instant, Peer, Result};

use super::frames::{Deframer, Framer};
use crate::ip::Route;

/// One rail to one peer. It outlives the connections that serve it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rail {
    pub peer: u64,
    /// As the side that called counts them.
    pub number: u8,
    /// With the port that the peer listens on, which a restart from a checkpoint changes.
    pub far: SocketAddr,
}

impl Rail {
    fn shares_peer_with(self, other: Self) -> bool {
        (self.peer, self.far.port()) == (other.peer, other.far.port())
    }
}

impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tcp rail {} to {}", self.number, self.far)
    }
}

pub struct Entry {
    pub rail: Rail,
    /// The newest connection. Older ones, as when both sides called at once, are only read.
    pub current: Option<u32>,
    /// Only the side that called knows the secret, so only it can mend the rail.
    pub way: Option<(Address, Route)>,
    pub next_dial: Instant,
}

pub struct Connection {
    rail: Rail,
    pub link: Link,
    pub framer: Framer,
    deframer: Deframer,
    was_open: bool,
    has_ended: bool,
}

/// The inner device knows each connection as a [`Peer`], by its index here.
#[derive(Default)]
pub struct Table {
    /// In order.
    entries: Vec<Entry>,
    pub connections: Slab<Connection>,
    /// Links to disconnect. It has room for every connection.
    ended: Vec<u32>,
}

impl Table {
    fn position(&self, rail: Rail) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&rail, |entry| entry.rail)
    }

    pub fn get(&mut self, rail: Rail) -> Option<&mut Entry> {
        self.position(rail).ok().map(|at| &mut self.entries[at])
    }

    pub fn get_or_add(&mut self, rail: Rail) -> Result<&mut Entry> {
        let at = self.position(rail).or_else(|at| {
            self.entries.try_reserve(1)?;
            let entry = Entry {
                rail,
                current: None,
                way: None,
                next_dial: Instant(0),
            };
            self.entries.insert(at, entry);
            Ok::<_, Error>(at)
        })?;
        Ok(&mut self.entries[at])
    }

    /// Makes the link that `open` gives the current connection of `rail`.
    pub fn attach(&mut self, rail: Rail, open: impl FnOnce(Peer) -> Result<Link>) -> Result<u32> {
        self.get_or_add(rail)?;
        self.ended.try_reserve(self.connections.len() + 1)?;
        let index = self.connections.insert(Connection {
            rail,
            link: 0,
            framer: Framer::new()?,
            deframer: Deframer::new()?,
            was_open: false,
            has_ended: false,
        })?;
        let link = open(Peer::from_index(index));
        self.connections[index].link = link.inspect_err(|_| _ = self.connections.remove(index))?;
        self.get_or_add(rail)?.current = Some(index);
        Ok(index)
    }

    fn end(&mut self, index: u32, error: &Error) {
        let connection = &mut self.connections[index];
        if !core::mem::replace(&mut connection.has_ended, true) {
            log::debug!("{}: {error}", connection.rail);
            self.ended.push(index);
        }
    }

    /// Removes a connection that has ended, says what that means, and returns its link.
    ///
    /// The end of one connection may be the rail's fault. The peer is gone when its last one ends.
    pub fn take_ended(&mut self, inbox: &mut impl Inbox<Rail>) -> Option<Link> {
        let index = self.ended.pop()?;
        let Connection {
            rail,
            link,
            was_open,
            ..
        } = self.connections.remove(index)?;
        let lives =
            |(_, other): (u32, &Connection)| other.rail.shares_peer_with(rail) && other.was_open;
        let is_last = !self.connections.iter().any(lives);
        if was_open && is_last {
            for entry in self
                .entries
                .extract_if(.., |entry| entry.rail.shares_peer_with(rail))
            {
                inbox.fault(entry.rail, Fault::Gone, None);
            }
        } else if let Some(entry) = self.get(rail).filter(|entry| entry.current == Some(index)) {
            entry.current = None;
            if is_last {
                // The connection has had its retries, so the call gives this route up. It names the
                // route afresh if another one wins.
                self.entries.retain(|entry| entry.rail != rail);
                inbox.fault(rail, Fault::Gone, None);
            } else {
                inbox.fault(rail, Fault::Unreachable, None);
            }
        }
        Some(link)
    }
}

/// Hears the inner device, and passes its packets on.
pub struct Reports<'a, I> {
    pub table: &'a mut Table,
    pub inbox: &'a mut I,
    /// The rail of the caller that is being admitted.
    pub arriving: Option<Rail>,
    pub delivered: bool,
}

impl<I: Inbox<Rail>> Sink for Reports<'_, I> {
    fn accept(&mut self, link: Link, _: &Address) -> Result<Peer, Refusal> {
        let rail = self.arriving.take().ok_or(Refusal::Sizes)?;
        let index = self.table.attach(rail, |_| Ok(link))?;
        self.table.connections[index].was_open = true;
        Ok(Peer::from_index(index))
    }

    fn connected(&mut self, peer: Peer, _: Link) {
        self.table.connections[peer.index()].was_open = true;
    }

    fn lost(&mut self, peer: Peer, _: Link, error: Error) {
        self.table.end(peer.index(), &error);
    }

    fn receive(&mut self, peer: Peer, bytes: &[u8]) -> Flow {
        let Connection { rail, deframer, .. } = &mut self.table.connections[peer.index()];
        let pushed = deframer.push(bytes, |packet| {
            self.inbox.packet(*rail, Packet::whole(packet))
        });
        self.delivered = true;
        pushed.unwrap_or_else(|error| self.table.end(peer.index(), &error));
        Flow::More
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        false
    }

    #[allow(unsafe_code)]
    fn fill(&mut self, peer: Peer, fill: &mut dyn FnMut(&mut [MaybeUninit<u8>]) -> usize) -> bool {
        let fill = &mut |span: Span| {
            // SAFETY: the span is the free part of the deframer's buffer. Only our own inner device
            // gets it, and that stores nothing but bytes from a socket.
            fill(unsafe { core::slice::from_raw_parts_mut(span.start.cast(), span.len) })
        };
        let Connection { rail, deframer, .. } = &mut self.table.connections[peer.index()];
        let filled = deframer.fill(fill, |packet| {
            self.delivered = true;
            self.inbox.packet(*rail, Packet::whole(packet));
        });
        // An error has already ended the connection, when `receive` met it.
        filled == Ok(true)
    }

    fn transferred(&mut self, _: u64, _: bool) {}

    fn mapped(&mut self, _: Peer, _: Box<dyn SharedMemory>) {}
}
