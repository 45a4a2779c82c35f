//! The listening sockets, and the connections that have not yet proved the secret.
//!
//! A visitor is a stranger until it sends a signed request. Strangers have few places and little
//! time, and only ever take the place of another stranger.

use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use tagwire_core::handshake::{Answer, Greeting, Refusal};
use tagwire_core::slab::{List, Slab};
use tagwire_core::{Address, Error, ErrorKind, Instant, Result};

use super::greeter::{Greeter, greet};
use super::{Await, Socket, Sockets, Token};
use crate::ip::{MAX_ROUTES, Network, Ports};

const MAX_STRANGERS: usize = 16;
const STRANGER_TIME: Duration = Duration::from_secs(5);
/// A signed request may be a recording, so these are bounded too.
const MAX_KNOWN: usize = 4096;
/// The most connections taken at one look.
const BATCH: usize = 32;
/// How long to leave the listeners alone when nothing can be accepted.
const PAUSE: Duration = Duration::from_millis(50);

/// A connection whose caller has proved the secret and awaits our answer.
pub struct Arrival<K> {
    pub socket: K,
    pub from: IpAddr,
    pub proof: Greeting,
}

impl<K: Socket> Arrival<K> {
    pub fn refuse(self, refusal: Refusal) {
        // If this fails, the caller is gone or will try again.
        let _ = greet(&self.socket, &self.proof.refuse(refusal));
    }
}

struct Visitor<K> {
    greeter: Greeter<K>,
    from: IpAddr,
    since: Instant,
    known: bool,
}

/// What the lobby needs from its device at each step.
pub struct Desk<'a, S> {
    pub sockets: &'a mut S,
    pub network: &'a Network,
    pub local: &'a Address,
    pub now: Instant,
}

pub struct Lobby<S: Sockets> {
    listeners: heapless::Vec<S::Socket, MAX_ROUTES>,
    port: u16,
    /// Given up when descriptors run out, so that a caller can be told why it is refused.
    spare: Option<S::Socket>,
    resume: Instant,
    visitors: Slab<Visitor<S::Socket>>,
    /// Each is oldest first.
    strangers: List,
    known: List,
    stranger_count: usize,
    /// When a signed request last came.
    last_request: Option<Instant>,
}

impl<S: Sockets> Lobby<S> {
    pub fn open(sockets: &mut S, network: &Network, ports: &Ports) -> Result<Self> {
        let (listeners, port) = ports.bind(|mut port| {
            let mut listeners = heapless::Vec::new();
            for address in network.bind_addresses() {
                let Some(listener) = sockets.listen(SocketAddr::new(address, port))? else {
                    return Ok(None);
                };
                port = listener.local()?.port();
                let _ = listeners.push(listener);
            }
            Ok(Some((listeners, port)))
        })?;
        let mut lobby = Self {
            listeners,
            port,
            spare: Some(sockets.placeholder()?),
            resume: Instant::NEVER,
            visitors: Slab::default(),
            strangers: List::default(),
            known: List::default(),
            stranger_count: 0,
            last_request: None,
        };
        // Without a seat, a caller could not be told that memory has run out.
        lobby.visitors.reserve()?;
        lobby.watch_listeners(sockets)?;
        Ok(lobby)
    }

    fn watch_listeners(&mut self, sockets: &mut S) -> Result<()> {
        (self.listeners.iter_mut().zip(0..)).try_for_each(|(listener, index)| {
            sockets.watch(listener, Token::Listener(index).pack(), Await::Input)
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether a proof is likely to come before the next tick.
    pub fn expects_proof(&self, now: Instant) -> bool {
        let recent = |request| now - request < Duration::from_millis(10);
        !self.known.is_empty() && self.last_request.is_some_and(recent)
    }

    /// Takes connections off a listener that has some.
    pub fn accept(&mut self, desk: &mut Desk<'_, S>, listener: u32) {
        // Without a free descriptor, accepting fails even when no one waits.
        let mut someone_waits = true;
        for _ in 0..BATCH {
            match self.listeners[listener as usize].accept() {
                Ok(Some((socket, from))) => {
                    someone_waits = false;
                    if let Err(error) = self.seat(desk, socket, from) {
                        log::debug!("tcp: dropped a connection from {from}: {error}");
                    }
                }
                Err(error) if someone_waits => {
                    let freed = error.kind() == ErrorKind::Exhausted
                        && (self.evict_stranger(desk.sockets) || self.spare.take().is_some());
                    if !freed {
                        return self.pause(desk, &error);
                    }
                }
                Ok(None) | Err(_) => return,
            }
        }
    }

    fn pause(&mut self, desk: &mut Desk<'_, S>, error: &Error) {
        log::debug!("tcp: {error}");
        (self.listeners.iter_mut()).for_each(|listener| desk.sockets.forget(listener));
        self.resume = desk.now + PAUSE;
    }

    fn seat(&mut self, desk: &mut Desk<'_, S>, socket: S::Socket, from: IpAddr) -> Result<()> {
        let to = socket.local()?.ip();
        if !desk.network.addresses().any(|ours| ours == to) {
            return Err(Error::new(
                ErrorKind::Refused,
                "it came to an address that we do not use",
            ));
        }
        let index = self.visitors.insert(Visitor {
            greeter: Greeter::new(socket),
            from,
            since: desk.now,
            known: false,
        })?;
        self.strangers.push(&mut self.visitors, index);
        self.stranger_count += 1;
        let socket = &mut self.visitors[index].greeter.socket;
        let watched = desk
            .sockets
            .watch(socket, Token::Visitor(index).pack(), Await::Input);
        // A true caller's request is mostly here already.
        if watched.is_err() || self.converse(desk, index).is_err() {
            self.dismiss(desk.sockets, index);
        }
        if self.stranger_count > MAX_STRANGERS {
            self.evict_stranger(desk.sockets);
        }
        watched
    }

    /// Answers what a visitor has sent.
    pub fn hear(&mut self, desk: &mut Desk<'_, S>, index: u32) -> Option<Arrival<S::Socket>> {
        self.visitors.get(index)?;
        let Ok(proof) = self.converse(desk, index) else {
            self.dismiss(desk.sockets, index);
            return None;
        };
        let proof = proof?;
        let Visitor { greeter, from, .. } = self.remove(index)?;
        let mut socket = greeter.socket;
        desk.sockets.forget(&mut socket);
        Some(Arrival {
            socket,
            from,
            proof,
        })
    }

    /// Gives the visitor's proof once it has come. Any error ends the visit.
    fn converse(&mut self, desk: &mut Desk<'_, S>, index: u32) -> Result<Option<Greeting>> {
        let visitor = &mut self.visitors[index];
        let Some(greeting) = visitor.greeter.hear()? else {
            return Ok(None);
        };
        match greeting.answer(desk.local, desk.now) {
            Answer::Proved if visitor.known => return Ok(Some(greeting)),
            Answer::Reply(reply) => greet(&visitor.greeter.socket, &reply)?,
            Answer::Proved | Answer::Ignore => return Err(ErrorKind::Protocol.into()),
        }
        if !matches!(greeting.answer_at_once(desk.local), Answer::Proved) {
            return Err(ErrorKind::Refused.into());
        }
        if !core::mem::replace(&mut visitor.known, true) {
            visitor.since = desk.now;
            self.strangers.unlink(&mut self.visitors, index);
            self.stranger_count -= 1;
            self.known.push(&mut self.visitors, index);
            self.last_request = Some(desk.now);
        }
        if self.visitors.len() - self.stranger_count > MAX_KNOWN
            && let Some(oldest) = self.known.first()
        {
            self.dismiss(desk.sockets, oldest);
        }
        Ok(None)
    }

    /// Makes sure that the spare descriptor is in hand. If not, the last one went to a visitor.
    pub fn restock(&mut self, sockets: &mut S) -> Result<()> {
        while self.spare.is_none() {
            match sockets.placeholder() {
                Ok(spare) => self.spare = Some(spare),
                Err(_) if self.evict_stranger(sockets) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Frees the descriptor of the oldest stranger, if there is one.
    pub fn evict_stranger(&mut self, sockets: &mut S) -> bool {
        let oldest = self.strangers.first();
        oldest.map(|index| self.dismiss(sockets, index)).is_some()
    }

    fn dismiss(&mut self, sockets: &mut S, index: u32) {
        if let Some(visitor) = self.remove(index) {
            sockets.close(visitor.greeter.socket);
        }
    }

    fn remove(&mut self, index: u32) -> Option<Visitor<S::Socket>> {
        if self.visitors.get(index)?.known {
            self.known.unlink(&mut self.visitors, index);
        } else {
            self.strangers.unlink(&mut self.visitors, index);
            self.stranger_count -= 1;
        }
        self.visitors.remove(index)
    }

    /// The visitor whose time is up first, and when. One that is known has `patience`.
    fn next_to_leave(&self, patience: Duration) -> Option<(Instant, u32)> {
        let oldest =
            [(&self.strangers, STRANGER_TIME), (&self.known, patience)].map(|(list, time)| {
                list.first()
                    .map(|index| (self.visitors[index].since + time, index))
            });
        oldest.into_iter().flatten().min()
    }

    pub fn deadline(&self, patience: Duration) -> Instant {
        let leave = self.next_to_leave(patience);
        leave.map_or(self.resume, |(leave, _)| leave.min(self.resume))
    }

    pub fn tick(&mut self, sockets: &mut S, now: Instant, patience: Duration) {
        while let Some((_, index)) = self.next_to_leave(patience).filter(|next| next.0 <= now) {
            self.dismiss(sockets, index);
        }
        if self.visitors.is_empty() {
            let _ = self.restock(sockets);
        }
        if self.resume <= now {
            let resumed = self.watch_listeners(sockets).is_ok();
            self.resume = if resumed { Instant::NEVER } else { now + PAUSE };
        }
    }
}
