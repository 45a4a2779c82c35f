//! The listening sockets, and the connections that have not yet proved the secret.
//!
//! | A pending connection that is | After | Is |
//! |---|---|---|
//! | unsigned | a signed request | challenged |
//! | challenged | the proof | an [`Incoming`], for the device to accept or refuse |
//! | unsigned | 5 s, or 16 newer ones, or a lack of descriptors | closed |
//! | challenged | `TAGWIRE_SILENCE_TIMEOUT`, or 4096 newer ones | closed |
//! | either | anything else that it sends | closed |
//!
//! So a connection from someone without the secret never takes the place of a peer's.

use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use tagwire_core::handshake::{Callee, Greeting, Refusal, Verdict};
use tagwire_core::link::{Silence, Timers};
use tagwire_core::slab::{List, Slab};
use tagwire_core::{Address, Error, ErrorKind, Instant, Result};

use super::greeter::{Greeter, greet};
use super::{Await, Socket, Sockets, Token};
use crate::ip::{MAX_ROUTES, Network, Ports};

const MAX_UNSIGNED: usize = 16;
const UNSIGNED_TIMEOUT: Duration = Duration::from_secs(5);
/// A signed request may be a recording, so these are bounded too.
const MAX_CHALLENGED: usize = 4096;
/// The most connections taken at one look.
const BATCH: usize = 32;
/// How long to leave the listening sockets alone when nothing can be accepted.
const PAUSE: Duration = Duration::from_millis(50);

/// A connection whose caller has proved the secret and awaits our answer.
pub struct Incoming<K> {
    pub socket: K,
    pub from: IpAddr,
    pub proof: Greeting,
}

impl<K: Socket> Incoming<K> {
    pub fn refuse(self, refusal: Refusal) {
        // If this fails, the caller is gone or will try again.
        let _ = greet(&self.socket, &self.proof.refuse(refusal));
    }
}

struct Pending<K> {
    greeter: Greeter<K>,
    from: IpAddr,
    callee: Callee,
    silence: Silence,
}

/// What the listener needs from its device at each step.
pub struct Context<'a, S> {
    pub sockets: &'a mut S,
    pub network: &'a Network,
    pub local: &'a Address,
    pub now: Instant,
}

pub struct Listener<S: Sockets> {
    listening: heapless::Vec<S::Socket, MAX_ROUTES>,
    port: u16,
    /// Given up when descriptors run out, so that a caller can be told why it is refused.
    spare: Option<S::Socket>,
    resume: Instant,
    pending: Slab<Pending<S::Socket>>,
    timers: Timers,
    proof_timeout: Duration,
    /// Each is oldest first.
    unsigned: List,
    challenged: List,
    unsigned_count: usize,
    /// When a signed request last came.
    last_request: Option<Instant>,
}

impl<S: Sockets> Listener<S> {
    pub fn open(
        sockets: &mut S,
        network: &Network,
        ports: &Ports,
        proof_timeout: Duration,
    ) -> Result<Self> {
        let (listening, port) = ports.bind(|mut port| {
            let mut listening = heapless::Vec::new();
            for address in network.bind_addresses() {
                let Some(socket) = sockets.listen(SocketAddr::new(address, port))? else {
                    return Ok(None);
                };
                port = socket.local()?.port();
                let _ = listening.push(socket);
            }
            Ok(Some((listening, port)))
        })?;
        let mut listener = Self {
            listening,
            port,
            spare: Some(sockets.placeholder()?),
            resume: Instant::NEVER,
            pending: Slab::default(),
            timers: Timers::default(),
            proof_timeout,
            unsigned: List::default(),
            challenged: List::default(),
            unsigned_count: 0,
            last_request: None,
        };
        // With room for one connection, a caller can still be told that memory has run out.
        listener.reserve()?;
        listener.watch(sockets)?;
        Ok(listener)
    }

    fn reserve(&mut self) -> Result<()> {
        self.pending.reserve()?;
        self.timers.reserve(self.pending.bound() - 1)
    }

    fn watch(&mut self, sockets: &mut S) -> Result<()> {
        for (socket, index) in self.listening.iter_mut().zip(0..) {
            sockets.watch(socket, Token::Listening(index).pack(), Await::Input)?;
        }
        Ok(())
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether a proof is likely to come before the next tick.
    pub fn expects_proof(&self, now: Instant) -> bool {
        let recent = |request| now - request < Duration::from_millis(10);
        !self.challenged.is_empty() && self.last_request.is_some_and(recent)
    }

    /// Takes connections off a listening socket that has some.
    pub fn accept(&mut self, context: &mut Context<'_, S>, index: u32) {
        // Without a free descriptor, accepting fails even when no one waits.
        let mut someone_waits = true;
        for _ in 0..BATCH {
            match self.listening[index as usize].accept() {
                Ok(Some((socket, from))) => {
                    someone_waits = false;
                    if let Err(error) = self.add(context, socket, from) {
                        log::debug!("tcp: dropped a connection from {from}: {error}");
                    }
                }
                Err(error) if someone_waits => {
                    let freed = error.kind() == ErrorKind::Exhausted
                        && (self.evict_unsigned(context.sockets) || self.spare.take().is_some());
                    if !freed {
                        return self.pause(context, &error);
                    }
                }
                Ok(None) | Err(_) => return,
            }
        }
    }

    fn pause(&mut self, context: &mut Context<'_, S>, error: &Error) {
        log::debug!("tcp: {error}");
        for socket in &mut self.listening {
            context.sockets.forget(socket);
        }
        self.resume = context.now + PAUSE;
    }

    fn add(&mut self, context: &mut Context<'_, S>, socket: S::Socket, from: IpAddr) -> Result<()> {
        let to = socket.local()?.ip();
        if !context.network.addresses().any(|ours| ours == to) {
            return Err(Error::new(
                ErrorKind::Refused,
                "it came to an address that we do not use",
            ));
        }
        self.reserve()?;
        let index = self.pending.insert(Pending {
            greeter: Greeter::new(socket),
            from,
            callee: Callee::default(),
            silence: Silence::new(context.now),
        })?;
        self.unsigned.push(&mut self.pending, index);
        self.unsigned_count += 1;
        self.run_timer(context.sockets, index, context.now);
        let (socket, token) = (
            &mut self.pending[index].greeter.socket,
            Token::Pending(index),
        );
        let watched = context.sockets.watch(socket, token.pack(), Await::Input);
        // A true caller's request is mostly here already.
        if watched.is_err() || self.answer(context, index).is_err() {
            self.close(context.sockets, index);
        }
        if self.unsigned_count > MAX_UNSIGNED {
            self.evict_unsigned(context.sockets);
        }
        watched
    }

    /// Acts on what a pending connection has sent.
    pub fn read(
        &mut self,
        context: &mut Context<'_, S>,
        index: u32,
    ) -> Option<Incoming<S::Socket>> {
        self.pending.get(index)?;
        let Ok(proof) = self.answer(context, index) else {
            self.close(context.sockets, index);
            return None;
        };
        let proof = proof?;
        let Pending { greeter, from, .. } = self.remove(index)?;
        let mut socket = greeter.socket;
        context.sockets.forget(&mut socket);
        Some(Incoming {
            socket,
            from,
            proof,
        })
    }

    /// Gives the caller's proof once it has come. After an error the connection is to be closed.
    fn answer(&mut self, context: &mut Context<'_, S>, index: u32) -> Result<Option<Greeting>> {
        let pending = &mut self.pending[index];
        let Some(greeting) = pending.greeter.read()? else {
            return Ok(None);
        };
        let was_unsigned = !pending.callee.has_challenged();
        let challenge = match pending.callee.hear(context.local, &greeting, context.now)? {
            Verdict::Proved => return Ok(Some(greeting)),
            Verdict::Challenge(challenge) => challenge,
            Verdict::Refuse(refusal) => {
                greet(&pending.greeter.socket, &refusal)?;
                return Err(ErrorKind::Refused.into());
            }
        };
        if was_unsigned {
            self.promote(context, index);
        }
        greet(&self.pending[index].greeter.socket, &challenge).map(|()| None)
    }

    /// Moves a connection to the challenged ones.
    fn promote(&mut self, context: &mut Context<'_, S>, index: u32) {
        if self.pending.len() - self.unsigned_count >= MAX_CHALLENGED
            && let Some(oldest) = self.challenged.first()
        {
            self.close(context.sockets, oldest);
        }
        self.unsigned.unlink(&mut self.pending, index);
        self.unsigned_count -= 1;
        self.challenged.push(&mut self.pending, index);
        self.last_request = Some(context.now);
        self.pending[index].silence = Silence::new(context.now);
        self.run_timer(context.sockets, index, context.now);
    }

    /// Makes sure that the spare descriptor is in hand. If not, the last one went to a caller.
    pub fn restock(&mut self, sockets: &mut S) -> Result<()> {
        while self.spare.is_none() {
            match sockets.placeholder() {
                Ok(spare) => self.spare = Some(spare),
                Err(_) if self.evict_unsigned(sockets) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Frees the descriptor of the oldest connection without a signed request, if there is one.
    pub fn evict_unsigned(&mut self, sockets: &mut S) -> bool {
        let oldest = self.unsigned.first();
        oldest.map(|index| self.close(sockets, index)).is_some()
    }

    fn close(&mut self, sockets: &mut S, index: u32) {
        if let Some(pending) = self.remove(index) {
            sockets.close(pending.greeter.socket);
        }
    }

    fn remove(&mut self, index: u32) -> Option<Pending<S::Socket>> {
        if self.pending.get(index)?.callee.has_challenged() {
            self.challenged.unlink(&mut self.pending, index);
        } else {
            self.unsigned.unlink(&mut self.pending, index);
            self.unsigned_count -= 1;
        }
        self.timers.cancel(index);
        self.pending.remove(index)
    }

    /// Closes a connection whose time is up, or else plans the next look at it.
    fn run_timer(&mut self, sockets: &mut S, index: u32, now: Instant) {
        let Pending {
            callee, silence, ..
        } = &mut self.pending[index];
        let limit = if callee.has_challenged() {
            self.proof_timeout
        } else {
            UNSIGNED_TIMEOUT
        };
        if silence.reaches(limit, now) {
            self.close(sockets, index);
        } else {
            self.timers.set(index, silence.next_look(limit));
        }
    }

    pub fn deadline(&self) -> Instant {
        self.timers.deadline().min(self.resume)
    }

    pub fn tick(&mut self, sockets: &mut S, now: Instant) {
        while let Some(index) = self.timers.pop_due(now) {
            self.run_timer(sockets, index, now);
        }
        if self.pending.is_empty() {
            let _ = self.restock(sockets);
        }
        if self.resume <= now {
            let resumed = self.watch(sockets).is_ok();
            self.resume = if resumed { Instant::NEVER } else { now + PAUSE };
        }
    }
}
