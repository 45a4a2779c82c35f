//! Opens, watches and ends connections over datagrams, without I/O and without a clock.
//!
//! The owner feeds in packets, faults and the time, and after each call drains
//! [`Manager::next_transmit`] and [`Manager::next_event`].
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | | `connect` | connecting |
//! | | a valid proof | requested |
//! | connecting | an acceptance | open |
//! | connecting | a refusal, the last route fails, or silence | lost |
//! | requested | `accept` | accepted |
//! | requested | `refuse` or `disconnect` | retired |
//! | accepted | any sign of the caller | open |
//! | accepted, open | a closed port, "unknown", or silence | lost |
//! | connecting, requested, accepted, open | the peer's "disconnect" | lost |
//! | connecting after its proof, accepted, open | `disconnect` | closing |
//! | connecting before its proof, lost | `disconnect` | retired |
//! | closing | "unknown", a closed port, or 250 ms | retired |
//!
//! Nothing is left of a retired connection but, at the callee, a note that keeps its proof out.

mod accepting;
mod connecting;
mod directory;
mod liveness;
mod message;
mod retired;
#[cfg(test)]
mod tests;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::fmt::Display;
use core::ops::Range;
use core::time::Duration;

use hashbrown::HashTable;
use zerocopy::FromBytes;

use accepting::Request;
use connecting::Connecting;
use directory::Directory;
pub(super) use liveness::gone;
use message::{Bytes, End, Notice};
pub use message::{MAX_MESSAGE, MAX_PRIVATE, MAX_ROUTES, Private};
use retired::Retired;

use super::{Fault, KEEPALIVE};
use crate::device::Link;
use crate::handshake::Greeting;
use crate::link::{Silence, Timers};
use crate::settings::{SILENCE_TIMEOUT, Settings};
use crate::slab::Slab;
use crate::{Address, Error, Instant, Result, error};

/// The least wait before the first repeat of a message. Each later wait is twice the one before.
const FIRST_RETRY: Duration = Duration::from_millis(4);
/// Messages beyond this many are dropped, as the network might have dropped them.
const OUTBOX_LIMIT: usize = 256;
/// The most probes that one `advance` sends. An endpoint that seldom gets the CPU then spends little
/// of it on probes, and makes little work for its peers, which are probably as short of it.
const PROBES_AT_ONCE: usize = 4;

/// What the owner of a [`Manager`] must know.
#[derive(Debug)]
pub enum Event<R> {
    /// A caller has proved the secret. Answer with [`Manager::accept`] or [`Manager::refuse`], now
    /// or later. Calls that cross both get this far, and the owner refuses one as
    /// [`Crossed`](crate::handshake::Refusal::Crossed).
    Requested {
        /// The new connection.
        link: Link,
        /// The id of the local endpoint that is being called.
        callee: u64,
        /// Who calls, without its secret.
        caller: Address,
        /// Where the call came from.
        route: R,
        /// What the caller gave to `connect`.
        private: Private,
        /// A key that only the two ends have.
        key: [u8; 16],
    },
    /// Our call was accepted.
    Accepted {
        /// What `connect` returned.
        link: Link,
        /// The route that won.
        route: R,
        /// What the callee gave to `accept`.
        private: Private,
        /// A key that only the two ends have.
        key: [u8; 16],
    },
    /// The caller has seen our acceptance.
    Acknowledged {
        /// The connection that we accepted.
        link: Link,
    },
    /// A connection failed to open, broke or was ended by the peer. This is its last event.
    Lost {
        /// It stays valid until [`Manager::disconnect`].
        link: Link,
        /// Why.
        error: Error,
    },
}

impl<R> Event<R> {
    fn link(&self) -> Link {
        let (Self::Requested { link, .. }
        | Self::Accepted { link, .. }
        | Self::Acknowledged { link }
        | Self::Lost { link, .. }) = self;
        *link
    }
}

/// A packet to send. It need not arrive.
pub struct Transmit<R> {
    /// Where to.
    pub route: R,
    /// What.
    pub bytes: Bytes,
    /// Whether it asks if anyone is there, as for [`Carrier::probe`](super::Carrier::probe).
    pub is_probe: bool,
    /// If set, any other route that is known to reach the peer of this link should get it too.
    pub link: Option<Link>,
}

enum State<R> {
    Connecting(Box<Connecting<R>>),
    /// The owner has yet to answer.
    Requested(Box<Request>),
    /// We have accepted with this message, and the caller may not have it yet.
    Accepted(Box<Bytes>),
    Open,
    /// The owner has been told, and has yet to disconnect.
    Lost,
    /// The owner has disconnected, and the peer may not know yet.
    Closing,
}

struct Connection<R> {
    end: End,
    route: R,
    state: State<R>,
    /// Whether the peer has shown life since the timer last ran.
    heard: bool,
    silence: Silence,
    /// The length of the current wait.
    wait: Duration,
}

/// The connections of one or more endpoints that share a datagram port. `R` names a route.
pub struct Manager<R> {
    directory: Directory,
    terms: u64,
    keepalive: Duration,
    silence_limit: Duration,
    connections: Slab<Connection<R>>,
    by_end: HashTable<Link>,
    /// Those of open connections, which can wait.
    probe_timers: Timers,
    /// Those of all other connections.
    timers: Timers,
    retired: Retired,
    outbox: VecDeque<Transmit<R>>,
    events: VecDeque<Event<R>>,
}

impl<R: Copy + Eq + Display> Manager<R> {
    /// `terms` sums up what both sides must agree on: a caller with other terms is refused as
    /// [`Sizes`](crate::handshake::Refusal::Sizes). `seed` is random.
    pub fn new(settings: &Settings, terms: u64, seed: u64) -> Result<Self> {
        // With these, a caller can still be refused and a loss reported when memory has run out.
        let (mut outbox, mut events) = (VecDeque::new(), VecDeque::new());
        outbox.try_reserve(1)?;
        events.try_reserve(1)?;
        Ok(Self {
            directory: Directory::new(seed),
            terms,
            keepalive: settings.time(&KEEPALIVE)?,
            silence_limit: settings.time(&SILENCE_TIMEOUT)?,
            connections: Slab::default(),
            by_end: HashTable::new(),
            probe_timers: Timers::default(),
            timers: Timers::default(),
            retired: Retired::default(),
            outbox,
            events,
        })
    }

    /// Consecutive ids for a set of endpoints. None is bound, or was handed out before.
    #[deprecated = "choose ids at random"]
    pub fn reserve_ids(&mut self, count: u32) -> Range<u64> {
        self.directory.reserve(count)
    }

    /// Answers calls to `local` from now on.
    pub fn bind(&mut self, local: &Address) -> Result<()> {
        self.directory.bind(local)
    }

    /// Stops answering calls to an endpoint. Its connections go on.
    pub fn unbind(&mut self, id: u64) {
        self.directory.unbind(id);
    }

    /// Takes a packet from anyone.
    pub fn receive(&mut self, now: Instant, from: R, bytes: &[u8]) {
        // A packet causes one event at most. Without room for that, it counts as lost.
        if self.events.try_reserve(1).is_err() {
            return;
        }
        if let Ok(notice) = Notice::read_from_bytes(bytes) {
            return self.take_notice(now, from, &notice);
        }
        match bytes.get(..Greeting::LEN).and_then(Greeting::parse) {
            Some(call) if call.is_call() => self.take_greeting(now, from, &call, bytes),
            Some(reply) => self.take_reply(now, from, &reply, bytes),
            None => {}
        }
    }

    /// Takes bad news, as for [`Inbox::fault`](super::Inbox::fault).
    pub fn fault(&mut self, now: Instant, route: R, fault: Fault, quotes: Option<&[u8]>) {
        let Some(quoted) = quotes else {
            for link in 0..self.connections.bound() {
                self.route_faulted(now, link, route, fault);
                if self.connections.get(link).is_some_and(|c| c.route == route) {
                    self.connection_faulted(now, link, route, fault);
                }
            }
            return;
        };
        let Some((end, was_greeting)) = End::quoted_in(quoted) else {
            return;
        };
        match self.find(end) {
            Some(link) if was_greeting => self.route_faulted(now, link, route, fault),
            Some(link) => self.connection_faulted(now, link, route, fault),
            None => {}
        }
    }

    /// Runs the timers that are due: repeats, probes and deadlines.
    pub fn advance(&mut self, now: Instant) {
        self.retired.expire(now);
        while self.outbox.len() < OUTBOX_LIMIT / 2
            && self.events.try_reserve(1).is_ok()
            && let Some(link) = self.timers.pop_due(now)
        {
            self.expire(now, link);
        }
        let limit = self.outbox.len() + PROBES_AT_ONCE;
        while self.outbox.len() < limit.min(OUTBOX_LIMIT)
            && self.events.try_reserve(1).is_ok()
            && let Some(link) = self.probe_timers.pop_due(now)
        {
            self.expire(now, link);
        }
    }

    /// When [`advance`](Self::advance) may next have work.
    #[inline]
    pub fn deadline(&self) -> Instant {
        let timers = self.timers.deadline().min(self.probe_timers.deadline());
        timers.min(self.retired.deadline())
    }

    /// Whether a timer is due, or a packet or an event waits.
    #[inline]
    pub fn needs_progress(&self, now: Instant) -> bool {
        !self.outbox.is_empty() || !self.events.is_empty() || self.deadline() <= now
    }

    /// The next packet to send.
    #[inline]
    pub fn next_transmit(&mut self) -> Option<Transmit<R>> {
        self.outbox.pop_front()
    }

    /// The next piece of news.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event<R>> {
        self.events.pop_front()
    }

    fn insert(&mut self, now: Instant, end: End, route: R, state: State<R>) -> Result<Link> {
        let connections = &self.connections;
        self.by_end
            .try_reserve(1, |link| connections[*link].end.hash())?;
        self.connections.reserve()?;
        for timers in [&mut self.timers, &mut self.probe_timers] {
            timers.reserve(self.connections.bound() - 1)?;
        }
        let link = self.connections.insert(Connection {
            end,
            route,
            state,
            heard: false,
            silence: Silence::new(now),
            wait: Duration::ZERO,
        })?;
        let connections = &self.connections;
        self.by_end
            .insert_unique(end.hash(), link, |link| connections[*link].end.hash());
        Ok(link)
    }

    fn find(&self, end: End) -> Option<Link> {
        let is_it = |link: &Link| self.connections[*link].end == end;
        self.by_end.find(end.hash(), is_it).copied()
    }

    fn remove(&mut self, link: Link) {
        self.timers.cancel(link);
        self.probe_timers.cancel(link);
        if let Some(connection) = self.connections.remove(link)
            && let Ok(entry) = self
                .by_end
                .find_entry(connection.end.hash(), |found| *found == link)
        {
            entry.remove();
        }
    }

    /// Enters `state`, with a first wait and no silence counted.
    fn enter(&mut self, now: Instant, link: Link, state: State<R>, wait: Duration) {
        let connection = &mut self.connections[link];
        connection.state = state;
        connection.silence = Silence::new(now);
        self.wait(now, link, wait);
    }

    fn wait(&mut self, now: Instant, link: Link, wait: Duration) {
        let connection = &mut self.connections[link];
        connection.wait = wait;
        let (used, unused) = match connection.state {
            State::Open => (&mut self.probe_timers, &mut self.timers),
            _ => (&mut self.timers, &mut self.probe_timers),
        };
        unused.cancel(link);
        used.set(link, now + wait);
    }

    fn enqueue(&mut self, transmit: Transmit<R>) {
        if self.outbox.len() < OUTBOX_LIMIT && self.outbox.try_reserve(1).is_ok() {
            self.outbox.push_back(transmit);
        }
    }

    fn reply(&mut self, route: R, bytes: Bytes) {
        self.enqueue(Transmit {
            route,
            bytes,
            is_probe: false,
            link: None,
        });
    }

    /// Reports a connection lost. Without memory for that, it stays as it is until the next cause.
    fn lose(&mut self, link: Link, error: Error) {
        if self.events.try_reserve(1).is_ok() {
            self.connections[link].state = State::Lost;
            self.events.push_back(Event::Lost { link, error });
        }
    }
}

fn private_from(bytes: &[u8]) -> Result<Private> {
    Private::from_slice(bytes).map_err(|_| {
        let len = bytes.len();
        error!(
            Invalid,
            "{len} bytes of private data are more than the {MAX_PRIVATE} that fit"
        )
    })
}
