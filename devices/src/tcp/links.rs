//! The life of a link: calling, open, then ended or lingering.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::net::IpAddr;
use core::time::Duration;

use tagwire_core::device::{Link, MAX_HEADER, MAX_INJECT, Sink};
use tagwire_core::handshake::Refusal;
use tagwire_core::memory::{try_box, try_vec};
use tagwire_core::slab::Slab;
use tagwire_core::{Address, Error, ErrorKind, Instant, Peer, Result, error};

use super::call::Call;
use super::greeter::greet;
use super::lobby::Arrival;
use super::stream::Stream;
use super::{Await, HOST_TIMEOUT, Patience, Socket, Sockets, Token};

/// What one read takes when the destination is not yet known.
const BUFFER: usize = 16 << 10;
const _: () = assert!(BUFFER >= MAX_HEADER + MAX_INJECT);
/// How often to look whether a peer's host has all our bytes. Nothing signals that.
pub const DELIVERY_CHECK: Duration = Duration::from_millis(2);

struct Entry<S: Sockets> {
    peer: Peer,
    /// The peer's end, once the link is open.
    far: Option<IpAddr>,
    state: State<S>,
    /// It turned bytes down, and is among `Links::blocked`.
    blocked: bool,
    /// What its socket is watched for, once it is open.
    watched: Option<Await>,
}

enum State<S: Sockets> {
    Calling(Box<Call<S>>),
    Open(Stream<S::Socket>),
    /// Reported as lost, and not yet disconnected.
    Ended,
    /// Disconnected, but the peer has yet to get our last bytes.
    Lingering(Stream<S::Socket>, Instant),
}

pub struct Links<S: Sockets> {
    pub sockets: S,
    pub patience: Patience,
    entries: Slab<Entry<S>>,
    /// Has room for every link.
    blocked: Vec<Link>,
    buffer: Vec<u8>,
    /// When [`run_timers`](Self::run_timers) next has work.
    deadline: Instant,
    next_health_check: Instant,
    /// A write has met something that the next poll must look into.
    pub troubled: bool,
    /// A call could not get a descriptor.
    pub starved: bool,
}

impl<S: Sockets> Links<S> {
    pub fn new(sockets: S, patience: Patience) -> Result<Self> {
        Ok(Self {
            sockets,
            patience,
            entries: Slab::default(),
            blocked: Vec::new(),
            buffer: try_vec(0, BUFFER)?,
            deadline: Instant::NEVER,
            next_health_check: Instant::NEVER,
            troubled: false,
            starved: false,
        })
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    fn add(&mut self, peer: Peer) -> Result<Link> {
        self.blocked
            .try_reserve(self.entries.len() + 1 - self.blocked.len())?;
        self.entries.insert(Entry {
            peer,
            far: None,
            state: State::Ended,
            blocked: false,
            watched: None,
        })
    }

    fn remove(&mut self, link: Link) {
        if self.entries.remove(link).is_some_and(|entry| entry.blocked) {
            self.blocked.retain(|blocked| *blocked != link);
        }
    }

    /// Starts the call that `make` builds from its token.
    pub fn call(
        &mut self,
        peer: Peer,
        now: Instant,
        make: impl FnOnce(u64) -> Result<Call<S>>,
    ) -> Result<Link> {
        let link = self.add(peer)?;
        let begun = make(Token::Link(link).pack())
            .and_then(try_box)
            .and_then(|mut call| {
                call.begin(&mut self.sockets, now)?;
                Ok(call)
            });
        self.entries[link].state = State::Calling(begun.inspect_err(|_| self.remove(link))?);
        self.deadline = now;
        Ok(link)
    }

    /// Asks `sink` about a caller. With a `shortage`, both sides are told that the link failed.
    pub fn admit(
        &mut self,
        arrival: Arrival<S::Socket>,
        local: &Address,
        shortage: Option<Error>,
        now: Instant,
        sink: &mut dyn Sink,
    ) {
        let Ok(link) = self.add(Peer::from_index(0)) else {
            return arrival.refuse(Refusal::OutOfMemory);
        };
        match sink.accept(link, arrival.proof.caller()) {
            Ok(peer) => self.entries[link].peer = peer,
            Err(refusal) => {
                self.remove(link);
                return arrival.refuse(refusal);
            }
        }
        let opened = match shortage {
            Some(error) => {
                log::warn!("tcp: refused a peer at {}: {error}", arrival.from);
                arrival.refuse(Refusal::Exhausted);
                Err(error)
            }
            None => greet(&arrival.socket, &arrival.proof.accept(local, 0))
                .and_then(|()| self.open(link, arrival.socket, arrival.from, now)),
        };
        if let Err(error) = opened {
            sink.lost(self.entries[link].peer, link, error);
        }
    }

    fn open(&mut self, link: Link, mut socket: S::Socket, far: IpAddr, now: Instant) -> Result<()> {
        let within_host = far.is_loopback() || socket.local().is_ok_and(|near| near.ip() == far);
        let ready = (socket.tune(self.patience.host, within_host)).and_then(|()| {
            self.sockets
                .watch(&mut socket, Token::Link(link).pack(), Await::Input)
        });
        if let Err(error) = ready {
            self.sockets.close(socket);
            return Err(error);
        }
        let entry = &mut self.entries[link];
        (entry.far, entry.state) = (Some(far), State::Open(Stream::new(socket, within_host)));
        entry.watched = Some(Await::Input);
        if !within_host {
            self.next_health_check = self.next_health_check.min(now + self.patience.host / 4);
            self.deadline = self.deadline.min(self.next_health_check);
        }
        Ok(())
    }

    #[inline]
    pub fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let len = header.len() + payload.len();
        let (Some(stream), Some(message)) = (
            open_stream(&mut self.entries, link),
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
        let Some(stream) = open_stream(&mut self.entries, link) else {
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
        if let Some(stream) = open_stream(&mut self.entries, link)
            && (stream.is_broken() || stream.has_remainder())
        {
            self.troubled = true;
            self.await_room(link, true);
        }
        if !core::mem::replace(&mut self.entries[link].blocked, true) {
            self.blocked.push(link);
        }
    }

    /// Has room on each link that turned bytes down count as news.
    pub fn watch_blocked(&mut self) {
        while let Some(link) = self.blocked.pop() {
            self.entries[link].blocked = false;
            self.await_room(link, true);
        }
    }

    fn await_room(&mut self, link: Link, wanted: bool) {
        let what = match wanted {
            true => Await::InputOrRoom,
            false => Await::Input,
        };
        let (entry, token) = (&mut self.entries[link], Token::Link(link).pack());
        if let State::Open(stream) | State::Lingering(stream, _) = &mut entry.state
            && entry.watched != Some(what)
            && (self.sockets.watch(&mut stream.socket, token, what)).is_ok()
        {
            entry.watched = Some(what);
        }
    }

    /// Stops watching a link that will be read in every poll.
    pub fn unwatch(&mut self, link: Link) {
        let entry = &mut self.entries[link];
        if let (State::Open(stream), Some(Await::Input)) = (&mut entry.state, entry.watched) {
            self.sockets.forget(&mut stream.socket);
            entry.watched = None;
        }
    }

    /// Undoes `unwatch`. If the system refuses, this returns false and the link must be polled.
    pub fn rewatch(&mut self, link: Link) -> bool {
        if self.entries[link].watched.is_none() {
            self.await_room(link, false);
        }
        self.entries[link].watched.is_some()
    }

    pub fn drained(&mut self, link: Link) -> bool {
        open_stream(&mut self.entries, link).is_none_or(|stream| stream.delivered() != Some(false))
    }

    pub fn is_open(&self, link: Link) -> bool {
        (self.entries.get(link)).is_some_and(|entry| matches!(entry.state, State::Open(_)))
    }

    /// Delivers what has arrived on an open link, and returns whether there was any news.
    #[inline]
    pub fn read(&mut self, link: Link, sink: &mut dyn Sink) -> bool {
        let Some(Entry {
            peer,
            state: State::Open(stream),
            ..
        }) = self.entries.get_mut(link)
        else {
            return false;
        };
        stream.flush();
        stream
            .deliver(*peer, &mut self.buffer, sink)
            .unwrap_or_else(|error| {
                self.lose(link, &error, sink);
                true
            })
    }

    /// Acts on news of a link in any state, and returns whether bytes came.
    pub fn attend(&mut self, link: Link, room: bool, now: Instant, sink: &mut dyn Sink) -> bool {
        match self.entries.get_mut(link).map(|entry| &mut entry.state) {
            Some(State::Open(stream)) => {
                if room && stream.flush() {
                    stream.trust_room();
                    self.await_room(link, false);
                }
                return self.read(link, sink);
            }
            Some(State::Calling(_)) => self.advance_call(link, now, sink),
            Some(State::Lingering(..)) => self.linger(link, now),
            Some(State::Ended) | None => {}
        }
        false
    }

    fn advance_call(&mut self, link: Link, now: Instant, sink: &mut dyn Sink) {
        let Entry {
            peer,
            state: State::Calling(call),
            ..
        } = &mut self.entries[link]
        else {
            return;
        };
        let peer = *peer;
        let Some(outcome) = call.advance(&mut self.sockets, now).transpose() else {
            self.starved |= call.lacks_descriptors();
            self.deadline = self.deadline.min(call.deadline());
            return;
        };
        self.end(link);
        match outcome.and_then(|(socket, route)| self.open(link, socket, route.remote.ip(), now)) {
            Ok(()) => sink.connected(peer, link),
            Err(error) => sink.lost(peer, link, error),
        }
    }

    #[cold]
    fn lose(&mut self, link: Link, cause: &Error, sink: &mut dyn Sink) {
        self.end(link);
        let entry = &self.entries[link];
        let error = match entry.far {
            Some(far) => error!(
                PeerLost,
                "lost the tcp connection to the peer at {far}: {cause}"
            ),
            None => ErrorKind::PeerLost.into(),
        };
        sink.lost(entry.peer, link, error);
    }

    /// Closes the link's sockets.
    fn end(&mut self, link: Link) {
        match core::mem::replace(&mut self.entries[link].state, State::Ended) {
            State::Calling(mut call) => call.hang_up(&mut self.sockets),
            State::Open(mut stream) | State::Lingering(mut stream, _) => {
                stream.flush();
                stream.discard_input(&mut self.buffer);
                self.sockets.close(stream.socket);
            }
            State::Ended => {}
        }
    }

    pub fn disconnect(&mut self, link: Link, now: Instant) {
        let Some(entry) = self.entries.get_mut(link) else {
            return;
        };
        entry.state = match core::mem::replace(&mut entry.state, State::Ended) {
            State::Open(stream) => State::Lingering(stream, now + self.patience.peer),
            other => other,
        };
        self.linger(link, now);
    }

    /// Removes a disconnected link, unless that could still lose bytes.
    fn linger(&mut self, link: Link, now: Instant) {
        if let State::Lingering(stream, until) = &mut self.entries[link].state
            && stream.discard_input(&mut self.buffer)
            && stream.delivered() != Some(true)
            && now < *until
        {
            let unfinished = stream.has_remainder();
            if !unfinished {
                stream.socket.finish();
            }
            // The peer closes in turn, which is news; until then a slow look is enough.
            self.deadline = self.deadline.min(now + 100 * DELIVERY_CHECK);
            return self.await_room(link, unfinished);
        }
        self.end(link);
        self.remove(link);
    }

    pub fn run_timers(&mut self, now: Instant, sink: &mut dyn Sink) {
        if now < self.deadline {
            return;
        }
        let check_health = self.next_health_check <= now;
        if check_health {
            self.next_health_check = Instant::NEVER;
        }
        self.deadline = Instant::NEVER;
        for link in 0..self.entries.bound() {
            match self.entries.get(link).map(|entry| &entry.state) {
                Some(State::Calling(call)) if now < call.deadline() => {
                    self.deadline = self.deadline.min(call.deadline());
                }
                Some(State::Calling(_)) => self.advance_call(link, now, sink),
                Some(State::Lingering(..)) => self.linger(link, now),
                Some(State::Open(stream)) if check_health && !stream.within_host => {
                    self.next_health_check = now + self.patience.host / 4;
                    // Keep-alive only covers a connection that has nothing in flight.
                    if stream.socket.unanswered_for() >= Some(self.patience.host) {
                        let (name, limit) = (HOST_TIMEOUT.name, self.patience.host);
                        let cause = error!(TimedOut, "its host was silent for {limit:?} ({name})");
                        self.lose(link, &cause, sink);
                    }
                }
                _ => {}
            }
        }
        self.deadline = self.deadline.min(self.next_health_check);
    }
}

#[inline]
fn open_stream<S: Sockets>(
    entries: &mut Slab<Entry<S>>,
    link: Link,
) -> Option<&mut Stream<S::Socket>> {
    match &mut entries.get_mut(link)?.state {
        State::Open(stream) => Some(stream),
        _ => None,
    }
}

impl<S: Sockets> Drop for Links<S> {
    fn drop(&mut self) {
        for link in 0..self.entries.bound() {
            if self.entries.get(link).is_some() {
                self.end(link);
            }
        }
    }
}
