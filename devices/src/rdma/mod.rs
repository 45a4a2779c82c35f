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
mod card;
#[allow(unsafe_code)]
mod channel;
mod connector;
mod datagram;
#[allow(unsafe_code)]
mod direct;
mod kernel;
#[allow(unsafe_code)]
mod keys;
mod links;
mod note;
mod opening;
pub mod path;
pub(crate) mod queues;
#[allow(unsafe_code)]
mod reach;
mod regions;
pub mod settings;
#[allow(unsafe_code)]
mod side;
mod sides;
mod syndrome;
mod tending;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::ManuallyDrop;
use core::time::Duration;

use tagwire_core::address::Routes;
use tagwire_core::device::{Device, Direction, Exposure, Limits, Link, Reach, Sink};
use tagwire_core::memory::{Span, try_push};
use tagwire_core::{Address, Descriptor, Instant, Peer, Platform, Result, error};

pub use adapter::{
    Abilities, Access, Adapter, Batch, Change, Completion, Completions, Outcome, PairFacts, Piece,
    Pin, Registrar, Registration, Reported, Work,
};
pub use connector::{Connector, Event};
pub use datagram::{DatagramConnector, Watch};
pub use kernel::{KernelConnector, PRIVATE_LEN, Signal, Switchboard};
pub use settings::{SETTINGS, Tuning};
pub use syndrome::Syndrome;

use buffers::Pools;
use card::Card;
use channel::Kind;
use direct::{Direct, STRIPED};
use links::{Links, RAILS, State};

/// From this size a direct transfer pays, if neither side has to register memory for it.
const DIRECT: usize = 32 << 10;
/// How often a sleeper looks for what cannot wake it.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);
/// The same, while the second rail is moving bytes.
const RAIL_INTERVAL: Duration = Duration::from_micros(100);
/// How long a device that is dropped waits for its goodbyes to leave.
const LINGER: Duration = Duration::from_millis(200);

/// A device over the queue pairs of a card.
pub struct Rdma<A: Adapter, C: Connector<A>> {
    name: &'static str,
    connector: C,
    /// One for each rail. The first carries the streams.
    cards: Vec<Card<A>>,
    tuning: Tuning,
    platform: Arc<dyn Platform>,
    local: Option<Address>,
    pools: ManuallyDrop<Pools>,
    links: Links<A>,
    direct: Direct,
    /// Links destroyed since the completion queue was last empty, which may still take up room.
    departed: u32,
    next_probe: Instant,
}

impl<A: Adapter, C: Connector<A>> Rdma<A, C> {
    /// Makes the device called `name`. The `card` was opened with the same `tuning`.
    pub fn new(
        name: &'static str,
        card: A,
        connector: C,
        tuning: Tuning,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        let mut cards = Vec::new();
        try_push(&mut cards, Card::new(card, &tuning, &platform)?)?;
        let pools = Pools::new(&mut cards[0].adapter, &tuning)?;
        Ok(Self {
            name,
            connector,
            cards,
            tuning,
            platform,
            local: None,
            pools: ManuallyDrop::new(pools),
            links: Links::default(),
            direct: Direct::default(),
            departed: 0,
            next_probe: Instant(0),
        })
    }

    /// Adds a second rail, which carries half of each long transfer. Call it before `start`.
    pub fn add_rail(&mut self, card: A) -> Result<()> {
        if self.cards.len() == RAILS || card.abilities().shared_slots == 0 {
            return Err(error!(
                Unsupported,
                "there can be one further rail, with a shared receive queue"
            ));
        }
        try_push(
            &mut self.cards,
            Card::new(card, &self.tuning, &self.platform)?,
        )
    }

    /// Whether more of a link's stream may leave. Notes go first: so a peer learns that a region has
    /// ended before it can hear of a new one with the same key.
    #[inline]
    fn is_clear(&mut self, link: Link) -> bool {
        if self.cards[0].keys.has_revoked() {
            self.withdraw_regions();
        }
        match self.links.open(link).map(|entry| entry.has_notes()) {
            Some(true) => self.settle(link),
            clear => return clear.is_some(),
        }
        !self.links.table[link].has_notes()
    }

    fn second_rail_is_busy(&self) -> bool {
        self.cards.get(1).is_some_and(|card| !card.room.is_unused())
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
        self.connector.advertise(&mut self.cards[0].adapter, routes);
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.local = Some(*local);
        self.connector.start(&mut self.cards[0].adapter, local)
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
        // Only the end of its queue pair stops these at once.
        if !works || self.direct.is_transferring(link) || entry.exposures.outlive_clear() {
            return self.release(link);
        }
        entry.state = State::Closing {
            said_goodbye: false,
        };
        self.end_sides(link);
        self.links.table[link].exposures.clear(&mut self.cards);
        self.links.table.release(link);
        self.settle(link);
    }

    #[inline]
    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        self.is_clear(link) && {
            let (card, pool) = (&mut self.cards[0], &mut self.pools.send);
            (self.links.table[link].channel).send(card, pool, Kind::Bytes, [header, payload])
        }
    }

    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        if !self.is_clear(link) {
            return 0;
        }
        let (card, pool) = (&mut self.cards[0], &mut self.pools.send);
        self.links.table[link].channel.write(card, pool, parts)
    }

    fn drained(&mut self, link: Link) -> bool {
        let Some(entry) = self.links.open(link).filter(|it| !it.channel.is_idle()) else {
            return true;
        };
        entry.channel.probe(&mut self.cards[0], &self.pools);
        false
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let worked = self.poll_rail(0, sink);
        if !worked {
            self.departed = 0;
        }
        worked | (self.second_rail_is_busy() && self.poll_rail(1, sink))
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.take_calls(now, sink);
        if self.cards[0].keys.has_revoked() {
            self.withdraw_regions();
        }
        let rooms = self.cards.iter_mut().map(|card| &mut card.room);
        if rooms.fold(false, |any, room| {
            any | core::mem::take(&mut room.was_short)
        }) {
            self.settle_all();
        }
        if now >= self.next_probe {
            self.next_probe = now + self.tuning.probe;
            self.probe_links(now, sink);
        }
        !self.links.table.is_empty() || self.departed > 0 || self.second_rail_is_busy()
    }

    fn arm(&mut self) -> Option<Instant> {
        let mut until = self.connector.arm()?;
        let can_wake = self.descriptor().is_some();
        let must_look = |card: &Card<A>| card.room.was_short || card.keys.has_grants();
        if self.second_rail_is_busy() {
            until = until.min(self.platform.now() + RAIL_INTERVAL);
        } else if !can_wake || self.cards.iter().any(must_look) {
            until = until.min(self.platform.now() + LOOK_INTERVAL);
        }
        if can_wake {
            self.cards[0].adapter.arm();
        }
        if !self.links.table.is_empty() {
            until = until.min(self.next_probe);
        }
        (!self.cards[0].refill()).then_some(until)
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.connector.descriptor(&self.cards[0].adapter)
    }

    #[allow(unsafe_code)]
    unsafe fn expose(&mut self, link: Link, buffer: Span, way: Direction) -> Option<Exposure> {
        let entry = self.links.open(link).filter(|_| buffer.len > 0)?;
        let has_second = (entry.extras.as_ref()).is_some_and(|it| it.theirs[1].is_some());
        let cards = &mut self.cards[..=usize::from(has_second)];
        // SAFETY: the caller's promise.
        unsafe { entry.exposures.add(cards, buffer, way) }
    }

    fn conceal(&mut self, link: Link, exposure: &Exposure) {
        if let Some(entry) = self.links.table.get_mut(link) {
            entry.exposures.remove(&mut self.cards, exposure);
        }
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
        if self.links.open(link).is_none() {
            return false;
        }
        let stripes = self.cards.len() > 1 && local.len >= STRIPED && self.side(link, 1).is_some();
        let entry = &mut self.links.table[link];
        let extras = entry.extras.as_mut().filter(|_| stripes);
        let queues = (
            link,
            &mut entry.waiting,
            extras.and_then(|it| it.ours[1].as_mut()),
        );
        // SAFETY: the caller's promise.
        let queued = unsafe {
            (self.direct).queue(&mut self.cards, queues, (direction, local), remote, ticket)
        };
        self.settle(link);
        queued.is_some()
    }

    fn reach(&mut self) -> Option<&mut dyn Reach> {
        Some(self)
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
                self.settle_all();
                self.platform.yield_now();
            }
        }
        self.links
            .table
            .numbers()
            .for_each(|link| self.release(link));
        // SAFETY: the pools are not used again.
        let pools = unsafe { ManuallyDrop::take(&mut self.pools) };
        pools.free(&mut self.cards[0].adapter);
    }
}
