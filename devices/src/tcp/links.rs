//! The life of a link.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | | `connect` | connecting |
//! | | the endpoint accepts a caller | open |
//! | connecting | the peer accepts | open |
//! | connecting | a refusal, or the last route fails | closed, and reported |
//! | open | the stream ends or breaks, or the peer's host is silent | closed, and reported |
//! | open | `disconnect` | lingering |
//! | lingering | the peer's host has all our bytes, closes, or is silent | removed |
//! | connecting, closed | `disconnect` | removed |

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::IpAddr;
use core::time::Duration;

use tagwire_core::device::{Link, MAX_HEADER, MAX_INJECT, Sink};
use tagwire_core::handshake::{Caller, Refusal};
use tagwire_core::link::{LinkSet, LinkTable, Timers};
use tagwire_core::memory::{try_box, try_vec};
use tagwire_core::{Address, Error, Instant, Peer, Platform, Result, error};

use super::connecting::Connecting;
use super::greeter::greet;
use super::listener::Incoming;
use super::liveness::HostWatch;
use super::socket::tune;
use super::stream::Stream;
use super::{Await, Socket, Sockets, Timeouts, Token};
use crate::ip::Route;

/// What one read takes when the destination is not yet known.
const BUFFER: usize = 16 << 10;
const _: () = assert!(BUFFER >= MAX_HEADER + MAX_INJECT);
/// How soon to look whether a peer's host has all our bytes. Nothing signals that.
pub const DELIVERY_CHECK: Duration = Duration::from_millis(2);

enum State<S: Sockets> {
    Connecting(Box<Connecting<S>>),
    Open(Stream<S::Socket>),
    /// With the wait between two looks, which doubles.
    Lingering(Stream<S::Socket>, Duration),
    /// With the number of bytes that it accepted and may not have delivered.
    Closed(usize),
}

pub struct Links<S: Sockets> {
    pub sockets: S,
    pub timeouts: Timeouts,
    pub platform: Arc<dyn Platform>,
    table: LinkTable<State<S>>,
    timers: Timers,
    /// Those that turned bytes down.
    blocked: LinkSet,
    buffer: Vec<u8>,
    /// A write has met something that the next poll must look into.
    pub needs_scan: bool,
    /// A call could not get a descriptor.
    pub lacks_descriptors: bool,
}

impl<S: Sockets> Links<S> {
    pub fn new(sockets: S, timeouts: Timeouts, platform: Arc<dyn Platform>) -> Result<Self> {
        Ok(Self {
            sockets,
            timeouts,
            platform,
            table: LinkTable::default(),
            timers: Timers::default(),
            blocked: LinkSet::default(),
            buffer: try_vec(0, BUFFER)?,
            needs_scan: false,
            lacks_descriptors: false,
        })
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// When [`run_timers`](Self::run_timers) may next have work.
    pub fn deadline(&self) -> Instant {
        self.timers.deadline()
    }

    fn add(&mut self, peer: Option<Peer>) -> Result<Link> {
        let highest = self.table.reserve()?;
        self.timers.reserve(highest)?;
        self.blocked.reserve(highest)?;
        self.table.insert(peer, State::Closed(0))
    }

    fn remove(&mut self, link: Link) {
        self.close(link);
        self.blocked.remove(link);
        self.table.remove(link);
    }

    /// Starts to connect over at least one route.
    pub fn connect(&mut self, peer: Peer, caller: Caller, routes: &[Route]) -> Result<Link> {
        let link = self.add(Some(peer))?;
        let (token, now) = (Token::Link(link).pack(), self.platform.now());
        let begun = Connecting::begin(&mut self.sockets, caller, routes, token, self.timeouts, now);
        let connecting = begun.and_then(try_box).inspect_err(|_| self.remove(link))?;
        self.table[link] = State::Connecting(connecting);
        self.timers.set(link, now);
        Ok(link)
    }

    /// Asks `sink` about a caller. With a `shortage`, both sides are told that the link failed.
    pub fn admit(
        &mut self,
        incoming: Incoming<S::Socket>,
        local: &Address,
        shortage: Option<Error>,
        sink: &mut dyn Sink,
    ) {
        let Ok(link) = self.add(None) else {
            return incoming.refuse(Refusal::OutOfMemory);
        };
        if let Err(refusal) = self.table.accept(link, incoming.proof.caller(), sink) {
            self.remove(link);
            return incoming.refuse(refusal);
        }
        let opened = match shortage {
            Some(error) => {
                tagwire_core::warn!("tcp: refused a peer at {}: {error}", incoming.from);
                incoming.refuse(Refusal::Exhausted);
                Err(error)
            }
            None => greet(&incoming.socket, &incoming.proof.accept(local, 0))
                .and_then(|()| self.open(link, incoming.socket, incoming.from)),
        };
        if let Err(error) = opened {
            self.table.lose(link, error, sink);
        }
    }

    fn open(&mut self, link: Link, mut socket: S::Socket, far: IpAddr) -> Result<()> {
        let (token, now) = (Token::Link(link).pack(), self.platform.now());
        let watched = self.sockets.watch(&mut socket, token, Await::Input);
        let host = match watched.and_then(|()| tune(&socket, far, self.timeouts.host, now)) {
            Ok(host) => host,
            Err(error) => {
                self.sockets.close(socket);
                return Err(error);
            }
        };
        if host.is_some() {
            let interval = HostWatch::interval(self.timeouts.host);
            self.timers.set(link, now + interval);
        }
        self.table[link] = State::Open(Stream::new(socket, far, host));
        Ok(())
    }

    #[inline]
    pub fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let len = header.len() + payload.len();
        let (Some(stream), Some(message)) = (
            open_stream(&mut self.table, link),
            self.buffer.get_mut(..len),
        ) else {
            return false;
        };
        // One copy here is cheaper than a gathering call.
        message[..header.len()].copy_from_slice(header);
        message[header.len()..].copy_from_slice(payload);
        let sent = stream.send(message);
        if !sent || stream.has_remainder() {
            self.block(link);
        }
        sent
    }

    pub fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        let Some(stream) = open_stream(&mut self.table, link) else {
            return 0;
        };
        let written = stream.write(parts);
        if written < parts.iter().map(|part| part.len()).sum() {
            self.block(link);
        }
        written
    }

    #[cold]
    fn block(&mut self, link: Link) {
        if let Some(stream) = open_stream(&mut self.table, link)
            && (stream.is_broken() || stream.has_remainder())
        {
            self.needs_scan = true;
            self.watch(link, Await::InputOrRoom);
        }
        self.blocked.insert(link);
    }

    /// Has room on each link that turned bytes down count as news.
    pub fn watch_blocked(&mut self) {
        while let Some(link) = self.blocked.pop() {
            self.watch(link, Await::InputOrRoom);
        }
    }

    fn watch(&mut self, link: Link, what: Await) {
        let token = Token::Link(link).pack();
        if let State::Open(stream) | State::Lingering(stream, _) = &mut self.table[link]
            && stream.watched != Some(what)
            && self.sockets.watch(&mut stream.socket, token, what).is_ok()
        {
            stream.watched = Some(what);
        }
    }

    /// Stops watching a link that will be read in every poll.
    pub fn unwatch(&mut self, link: Link) {
        if let Some(stream) = open_stream(&mut self.table, link)
            && stream.watched == Some(Await::Input)
        {
            self.sockets.forget(&mut stream.socket);
            stream.watched = None;
        }
    }

    /// Undoes `unwatch`. If the system refuses, this returns false and the link must be polled.
    pub fn rewatch(&mut self, link: Link) -> bool {
        if self.is_unwatched(link) {
            self.watch(link, Await::Input);
        }
        !self.is_unwatched(link)
    }

    fn is_unwatched(&self, link: Link) -> bool {
        matches!(self.table.get(link), Some(State::Open(stream)) if stream.watched.is_none())
    }

    pub fn undelivered(&mut self, link: Link) -> usize {
        match self.table.get_mut(link) {
            Some(State::Open(stream)) => stream.undelivered().unwrap_or(0),
            Some(State::Closed(undelivered)) => *undelivered,
            _ => 0,
        }
    }

    pub fn is_open(&self, link: Link) -> bool {
        matches!(self.table.get(link), Some(State::Open(_)))
    }

    /// Delivers what has arrived on an open link, and returns whether there was any news.
    #[inline]
    pub fn read(&mut self, link: Link, sink: &mut dyn Sink) -> bool {
        let Some((peer, State::Open(stream))) = self.table.live(link) else {
            return false;
        };
        stream.flush();
        let (far, outcome) = (stream.far, stream.deliver(peer, &mut self.buffer, sink));
        outcome.unwrap_or_else(|error| {
            self.lose(link, far, &error, sink);
            true
        })
    }

    /// Acts on news of a link in any state, and returns whether bytes came.
    pub fn service(&mut self, link: Link, room: bool, now: Instant, sink: &mut dyn Sink) -> bool {
        match self.table.get_mut(link) {
            Some(State::Open(stream)) => {
                if room && stream.flush() {
                    stream.trust_room();
                    self.watch(link, Await::Input);
                }
                return self.read(link, sink);
            }
            Some(State::Connecting(_)) => self.advance(link, now, sink),
            Some(State::Lingering(..)) => self.linger(link),
            Some(State::Closed(_)) | None => {}
        }
        false
    }

    fn advance(&mut self, link: Link, now: Instant, sink: &mut dyn Sink) {
        let State::Connecting(connecting) = &mut self.table[link] else {
            return;
        };
        let outcome = connecting.advance(&mut self.sockets, &*self.platform, now);
        let Some(outcome) = outcome.transpose() else {
            self.lacks_descriptors |= connecting.lacks_descriptors();
            // A route that is due again at once waits for the next tick, so that this one ends.
            let soonest = now + Duration::from_nanos(1);
            return self.timers.set(link, connecting.deadline().max(soonest));
        };
        self.close(link);
        match outcome.and_then(|(socket, route)| self.open(link, socket, route.remote.ip())) {
            Ok(()) => self.table.connected(link, sink),
            Err(error) => _ = self.table.lose(link, error, sink),
        }
    }

    #[cold]
    fn lose(&mut self, link: Link, far: IpAddr, cause: &Error, sink: &mut dyn Sink) {
        let undelivered = self.undelivered(link);
        self.close(link);
        self.table[link] = State::Closed(undelivered);
        let error = error!(
            PeerLost,
            "lost the tcp connection to the peer at {far}: {cause}"
        );
        self.table.lose(link, error, sink);
    }

    /// Closes the link's sockets.
    fn close(&mut self, link: Link) {
        self.timers.cancel(link);
        match core::mem::replace(&mut self.table[link], State::Closed(0)) {
            State::Connecting(mut connecting) => connecting.close(&mut self.sockets),
            State::Open(mut stream) | State::Lingering(mut stream, _) => {
                stream.flush();
                stream.discard_input(&mut self.buffer);
                self.sockets.close(stream.socket);
            }
            State::Closed(_) => {}
        }
    }

    pub fn disconnect(&mut self, link: Link) {
        let Some(state) = self.table.get_mut(link) else {
            return;
        };
        *state = match core::mem::replace(state, State::Closed(0)) {
            State::Open(stream) => State::Lingering(stream, DELIVERY_CHECK),
            other => other,
        };
        self.table.release(link);
        self.timers.set(link, self.platform.now() + DELIVERY_CHECK);
        self.linger(link);
    }

    /// Removes a disconnected link, unless that could still lose bytes.
    fn linger(&mut self, link: Link) {
        if let State::Lingering(stream, _) = &mut self.table[link]
            && stream.discard_input(&mut self.buffer)
            && stream.undelivered() != Some(0)
        {
            if stream.has_remainder() {
                return self.watch(link, Await::InputOrRoom);
            }
            stream.socket.finish();
            return self.watch(link, Await::Input);
        }
        self.remove(link);
    }

    pub fn run_timers(&mut self, now: Instant, sink: &mut dyn Sink) {
        let limit = self.timeouts.host;
        let interval = HostWatch::interval(limit);
        while let Some(link) = self.timers.pop_due(now) {
            match &mut self.table[link] {
                State::Connecting(_) => self.advance(link, now, sink),
                State::Open(stream) => {
                    self.timers.set(link, now + interval);
                    // What the peer sent before its host went silent is delivered first.
                    if let (far, Err(cause)) = (stream.far, stream.check_host(limit, now))
                        && !self.read(link, sink)
                    {
                        self.lose(link, far, &cause, sink);
                    }
                }
                State::Lingering(stream, wait) => {
                    *wait = interval.min(*wait * 2);
                    self.timers.set(link, now + *wait);
                    if *wait == interval && stream.check_host(limit, now).is_err() {
                        self.remove(link);
                    } else {
                        self.linger(link);
                    }
                }
                State::Closed(_) => {}
            }
        }
    }
}

#[inline]
fn open_stream<S: Sockets>(
    table: &mut LinkTable<State<S>>,
    link: Link,
) -> Option<&mut Stream<S::Socket>> {
    match table.get_mut(link)? {
        State::Open(stream) => Some(stream),
        _ => None,
    }
}

impl<S: Sockets> Drop for Links<S> {
    fn drop(&mut self) {
        // A forked child shares the sockets, and must not read what is meant for its parent.
        if self.platform.is_inherited() {
            return;
        }
        for link in self.table.numbers() {
            if self.table.get(link).is_some() {
                self.close(link);
            }
        }
    }
}
