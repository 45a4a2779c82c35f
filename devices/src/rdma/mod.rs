//! The device that `verbs` and `mellanox` both are: a link is a reliable-connected queue pair.
//!
//! The stream travels as sends into buffers that the receiver posted and gave credit for. Direct
//! transfers are RDMA reads and writes. An [`Adapter`] drives the card, and a [`Connector`] joins
//! the pairs: [`DatagramConnector`] where we may set a pair's destination ourselves, and
//! [`KernelConnector`] where only the kernel may.

#[allow(unsafe_code)]
mod adapter;
pub mod alarm;
#[allow(unsafe_code)]
mod buffers;
#[allow(unsafe_code)]
mod channel;
mod connector;
mod datagram;
#[allow(unsafe_code)]
mod direct;
mod kernel;
mod links;
mod opening;
pub mod path;
pub mod settings;
mod syndrome;

use alloc::sync::Arc;
use core::mem::ManuallyDrop;
use core::time::Duration;

use tagwire_core::address::Routes;
use tagwire_core::device::{Device, Direction, Exposure, Flow, Limits, Link, Sink};
use tagwire_core::memory::Span;
use tagwire_core::settings::SILENCE_TIMEOUT;
use tagwire_core::{Address, Descriptor, Error, Instant, Peer, Platform, Result, error};

pub use adapter::{
    Access, Adapter, Completion, Completions, Outcome, PairFacts, Piece, Registrar, Registration,
    Work,
};
pub use connector::{Connector, Event};
pub use datagram::{DatagramConnector, Watch};
pub use kernel::{KernelConnector, PRIVATE_LEN, Signal, Switchboard};
pub use settings::{SETTINGS, Tuning};
pub use syndrome::Syndrome;

use buffers::SendBuffers;
use channel::{Held, Kind};
use direct::Direct;
use links::{Links, State};

/// The pool has enough send buffers to fill this many links.
const BUSY_LINKS: u32 = 4;
/// Below this size, copying a buffer is taken to cost less than registering it on both sides.
const DIRECT: usize = 64 << 10;
/// How often a sleeper looks at a card that cannot wake it.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);
/// How long a device that is dropped waits for its goodbyes to leave.
const LINGER: Duration = Duration::from_millis(200);

/// A device over the queue pairs of one card.
pub struct Rdma<A: Adapter, C: Connector<A>> {
    name: &'static str,
    connector: C,
    card: A,
    tuning: Tuning,
    platform: Arc<dyn Platform>,
    local: Option<Address>,
    pool: ManuallyDrop<SendBuffers>,
    links: Links<A>,
    direct: Direct,
    /// Taken from the card, and not yet acted on.
    completions: Completions,
    /// Pairs destroyed since the completion queue was last empty, which may still take up room.
    departed: u32,
    next_probe: Instant,
}

impl<A: Adapter, C: Connector<A>> Rdma<A, C> {
    /// Makes the device called `name`. The `card` was opened with the same `tuning`.
    pub fn new(
        name: &'static str,
        mut card: A,
        connector: C,
        tuning: Tuning,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        let pool = SendBuffers::new(&mut card, tuning.slot_size, BUSY_LINKS * tuning.slots)?;
        Ok(Self {
            name,
            connector,
            card,
            tuning,
            platform,
            local: None,
            pool: ManuallyDrop::new(pool),
            links: Links::default(),
            direct: Direct::default(),
            completions: Completions::new(),
            departed: 0,
            next_probe: Instant(0),
        })
    }

    /// Whether there are completions to act on.
    #[inline]
    fn refill(&mut self) -> bool {
        if self.completions.is_empty() {
            self.card.poll(&mut self.completions);
            if self.completions.is_empty() {
                self.departed = 0;
                return false;
            }
        }
        true
    }

    #[inline]
    fn complete(&mut self, link: Link, outcome: Outcome, sink: &mut dyn Sink) -> Result<Flow> {
        let table = &mut self.links.table;
        let peer = table.live(link).map(|(peer, _)| peer);
        let entry = &mut table[link];
        let (card, channel) = (&mut self.card, &mut entry.channel);
        let reader = peer.filter(|_| matches!(entry.state, State::Open));
        match (outcome, reader) {
            (Outcome::Received { len, immediate }, Some(peer)) => {
                let deliver = |kind, bytes: &[u8]| match kind {
                    Kind::Bytes if bytes.is_empty() => Ok(Flow::More),
                    Kind::Bytes => Ok(sink.receive(peer, bytes)),
                    Kind::Goodbye => Err(error!(PeerLost, "the peer ended the link")),
                    Kind::Greeting => Err(error!(Protocol, "the peer greeted an open link")),
                };
                return channel.receive(card, len, immediate, deliver)?;
            }
            (Outcome::Received { len, immediate }, None) => {
                self.hear(link, len, immediate, sink)?
            }
            (Outcome::Sent, _) => match channel.complete()? {
                Held::Nothing => {}
                Held::Buffer(index) => self.pool.free.push(index),
                Held::Transfer(index) => {
                    if let Some(ticket) = self.direct.finish(card, index) {
                        sink.transferred(ticket, true);
                    }
                }
            },
            (Outcome::Failed(syndrome), _) => {
                let name = self.name;
                return Err(card.failure().unwrap_or_else(|| match reader {
                    Some(_) => error!(PeerLost, "the {name} link broke: {syndrome}"),
                    None => error!(Unreachable, "the {name} link did not open: {syndrome}"),
                }));
            }
        }
        Ok(Flow::More)
    }

    /// Sends whatever a link was keeping for lack of room or credit.
    #[inline]
    fn settle(&mut self, link: Link) {
        let entry = &mut self.links.table[link];
        let (card, channel) = (&mut self.card, &mut entry.channel);
        if let Some(greeting) = &entry.unsent {
            if !(entry.connected && channel.greet(card, greeting)) {
                return;
            }
            entry.unsent = None;
        }
        match &mut entry.state {
            State::Open => {
                channel.return_credits(card);
                if !entry.waiting.is_empty() {
                    self.direct.pump(card, channel, &mut entry.waiting);
                }
            }
            State::Closing { said_goodbye: true } if channel.is_idle() => self.release(link),
            State::Closing { said_goodbye: said } => *said = *said || channel.say_goodbye(card),
            _ => {}
        }
    }

    /// Reports a link as lost if the endpoint knows of it, and else forgets it.
    #[cold]
    fn fail(&mut self, link: Link, error: Error, sink: &mut dyn Sink) {
        if !self.links.table.lose(link, error, sink) {
            self.release(link);
        }
    }

    /// Destroys a link's queue pair, and then what that may have been using.
    fn release(&mut self, link: Link) {
        let Some(entry) = self.links.remove(link) else {
            return;
        };
        let pair = entry.channel.number();
        (self.connector).hang_up(&mut self.card, self.platform.now(), pair);
        entry.channel.destroy(&mut self.card, &mut self.pool);
        self.direct.end_link(&mut self.card, link);
        for completion in self.completions.iter_mut().filter(|it| it.pair == pair) {
            completion.pair = 0;
        }
        self.departed += 1;
    }

    /// A card says nothing of a peer's death until it has something to send there.
    fn probe_links(&mut self, now: Instant, sink: &mut dyn Sink) {
        let failure = self.card.failure();
        for link in self.links.table.numbers() {
            let is_lost = self.links.table.is_lost(link);
            let Some(entry) = self.links.table.get_mut(link).filter(|_| !is_lost) else {
                continue;
            };
            // Counted in rounds, since time in which we did not look is no fault of the card's.
            let unanswered = self.tuning.probe.saturating_mul(entry.channel.age());
            let proof_is_overdue = match &mut entry.state {
                State::Accepting(_, silence) => {
                    silence.count(now, self.tuning.probe) > self.tuning.silence
                }
                _ => false,
            };
            match (&entry.state, &failure) {
                (_, Some(error)) => self.fail(link, error.clone(), sink),
                _ if unanswered > self.tuning.silence => {
                    let (name, setting) = (self.name, SILENCE_TIMEOUT.name);
                    let error = error!(PeerLost, "the {name} link completed nothing for {setting}");
                    self.fail(link, error, sink);
                }
                _ if proof_is_overdue => self.release(link),
                (State::Connecting(_) | State::Open, _) if entry.connected => {
                    entry.channel.probe(&mut self.card);
                }
                _ => {}
            }
        }
    }
}

impl<A: Adapter, C: Connector<A>> Device for Rdma<A, C> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn limits(&self) -> Limits {
        Limits {
            eager: self.tuning.slot_size * self.tuning.slots as usize / 8,
            direct: DIRECT,
            shares_memory: false,
        }
    }

    fn advertise(&mut self, routes: &mut Routes) {
        self.connector.advertise(&mut self.card, routes);
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.local = Some(*local);
        self.connector.start(&mut self.card, local)
    }

    fn connect(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        self.dial(peer, remote)
    }

    fn disconnect(&mut self, link: Link) {
        let is_lost = self.links.table.is_lost(link);
        let Some(entry) = self.links.table.get_mut(link) else {
            return;
        };
        let works = entry.connected && !is_lost;
        // Only the end of its queue pair stops a transfer at once.
        if !works || self.direct.is_transferring(link) {
            return self.release(link);
        }
        entry.state = State::Closing {
            said_goodbye: false,
        };
        self.links.table.release(link);
        self.direct.end_link(&mut self.card, link);
        self.settle(link);
    }

    #[inline]
    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let (card, pool) = (&mut self.card, &mut self.pool);
        (self.links.open(link)).is_some_and(|it| it.channel.send(card, pool, [header, payload]))
    }

    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        let (card, pool) = (&mut self.card, &mut self.pool);
        (self.links.open(link)).map_or(0, |it| it.channel.write(card, pool, parts))
    }

    fn drained(&mut self, link: Link) -> bool {
        let Some(entry) = self.links.open(link).filter(|it| !it.channel.is_idle()) else {
            return true;
        };
        entry.channel.probe(&mut self.card);
        false
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if !self.refill() {
            return false;
        }
        while let Some(Completion { pair, outcome }) = self.completions.pop_front() {
            let link = self.links.of_pair(pair);
            let Some(link) = link.filter(|link| !self.links.table.is_lost(*link)) else {
                continue;
            };
            match self.complete(link, outcome, sink) {
                Err(error) => self.fail(link, error, sink),
                Ok(flow) => {
                    self.settle(link);
                    if flow == Flow::Enough {
                        break;
                    }
                }
            }
        }
        true
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.take_calls(now, sink);
        if now >= self.next_probe {
            self.next_probe = now + self.tuning.probe;
            self.probe_links(now, sink);
        }
        !self.links.table.is_empty() || self.departed > 0
    }

    fn arm(&mut self) -> Option<Instant> {
        let mut until = self.connector.arm()?;
        match self.descriptor() {
            Some(_) => self.card.arm(),
            None => until = until.min(self.platform.now() + LOOK_INTERVAL),
        }
        if !self.links.table.is_empty() {
            until = until.min(self.next_probe);
        }
        (!self.refill()).then_some(until)
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.connector.descriptor(&self.card)
    }

    #[allow(unsafe_code)]
    unsafe fn expose(&mut self, link: Link, buffer: Span, way: Direction) -> Option<Exposure> {
        self.links.open(link)?;
        // SAFETY: the caller's promise.
        unsafe { self.direct.expose(&mut self.card, link, buffer, way) }
    }

    fn conceal(&mut self, link: Link, exposure: &Exposure) {
        self.direct.conceal(&mut self.card, link, exposure);
    }

    #[allow(unsafe_code)]
    unsafe fn transfer(
        &mut self,
        link: Link,
        direction: Direction,
        local: Span,
        remote: &Exposure,
        ticket: u64,
    ) -> bool {
        let Some(entry) = self.links.open(link) else {
            return false;
        };
        let (card, queue) = (&mut self.card, (link, &mut entry.waiting));
        // SAFETY: the caller's promise.
        let queued = unsafe {
            self.direct
                .queue(card, queue, direction, local, remote, ticket)
        };
        self.settle(link);
        queued.is_some()
    }
}

impl<A: Adapter, C: Connector<A>> Drop for Rdma<A, C> {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        for link in self.links.table.numbers() {
            match self.links.table.get(link).map(|entry| &entry.state) {
                Some(State::Accepting(..)) => self.release(link),
                Some(State::Closing { .. }) | None => {}
                Some(_) => self.disconnect(link),
            }
        }
        let until = self.platform.now() + LINGER;
        while !self.links.table.is_empty() && self.platform.now() < until {
            if !self.poll(&mut opening::NoEndpoint) {
                self.platform.yield_now();
            }
        }
        self.links
            .table
            .numbers()
            .for_each(|link| self.release(link));
        // SAFETY: the pool is not used again.
        let pool = unsafe { ManuallyDrop::take(&mut self.pool) };
        pool.buffers.free(&mut self.card);
    }
}
