//! A network on virtual time, in which everything follows from a seed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tagwire_core::address::{RouteKind, Routes};
use tagwire_core::datagram::{Capacity, Carrier, Fault, Inbox, Packet, Reliable};
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Instant, Platform, Result};

use crate::random::{Choices, Random};

const ROUTE: RouteKind = RouteKind(15);
const QUEUE: usize = 256 << 10;
const BATCH: usize = 16;
const RAILS: u8 = 4;

/// A port, as reached over one rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub port: u32,
    pub rail: u8,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} on rail {}", self.port, self.rail)
    }
}

/// How the network behaves. Shares are in percent.
#[derive(Clone, Debug)]
pub struct Weather {
    pub loss: u64,
    pub duplicates: u64,
    /// The share of packets that are held up by as much as `jitter`.
    pub delays: u64,
    pub jitter: Duration,
    pub latency: Duration,
    /// The share of calls to `send` that find no room.
    pub refusals: u64,
    /// What carriers believe that they can send, and what really gets through.
    pub mtu: usize,
    pub real_mtu: usize,
    /// Whether a host answers for a closed port.
    pub icmp: bool,
    pub cut_rails: BTreeSet<u8>,
    /// Ports that reach only each other.
    pub island: BTreeSet<u32>,
}

impl Default for Weather {
    fn default() -> Self {
        Self {
            loss: 0,
            duplicates: 0,
            delays: 0,
            jitter: Duration::from_millis(2),
            latency: Duration::from_micros(20),
            refusals: 0,
            mtu: 1472,
            real_mtu: usize::MAX,
            icmp: true,
            cut_rails: BTreeSet::new(),
            island: BTreeSet::new(),
        }
    }
}

/// A packet, or with a fault, the news of one.
#[derive(Clone)]
pub struct Letter {
    pub from: Route,
    pub to: u32,
    pub bytes: Vec<u8>,
    pub fault: Option<Fault>,
}

impl Letter {
    fn load(&self) -> usize {
        self.bytes.len() + 512
    }
}

#[derive(Default)]
struct Mailbox {
    letters: VecDeque<Letter>,
    load: usize,
}

pub struct World {
    pub now: Instant,
    pub weather: Weather,
    /// The bytes sent on each rail.
    pub traffic: [usize; RAILS as usize],
    /// How many packets found a full queue.
    pub overflows: usize,
    /// If set, it gets a copy of every packet.
    pub tape: Option<Vec<Letter>>,
    random: Random,
    /// By time of arrival, then in the order sent.
    in_flight: BTreeMap<(Instant, u64), Letter>,
    posted: u64,
    mailboxes: BTreeMap<u32, Mailbox>,
}

impl World {
    pub fn post(&mut self, letter: Letter) {
        let Weather {
            loss,
            duplicates,
            delays,
            jitter,
            latency,
            real_mtu,
            ref cut_rails,
            ref island,
            ..
        } = self.weather;
        self.traffic[usize::from(letter.from.rail)] += letter.bytes.len();
        if let Some(tape) = &mut self.tape {
            tape.push(letter.clone());
        }
        if cut_rails.contains(&letter.from.rail)
            || island.contains(&letter.from.port) != island.contains(&letter.to)
            || letter.bytes.len() > real_mtu
            || self.random.chance(loss)
        {
            return;
        }
        let copy = self.random.chance(duplicates).then(|| letter.clone());
        for letter in copy.into_iter().chain([letter]) {
            let mut arrival = self.now + latency;
            if self.random.chance(delays) {
                arrival.0 += self.random.below(jitter.as_nanos() as u64);
            }
            self.posted += 1;
            self.in_flight.insert((arrival, self.posted), letter);
        }
    }

    pub fn next_arrival(&self) -> Instant {
        let first = self.in_flight.first_key_value();
        first.map_or(Instant::NEVER, |((arrival, _), _)| *arrival)
    }

    /// Moves the clock on, and returns the ports that got something.
    pub fn advance(&mut self, to: Instant) -> BTreeSet<u32> {
        self.now = self.now.max(to);
        let mut woken = BTreeSet::new();
        while self.next_arrival() <= self.now
            && let Some((_, letter)) = self.in_flight.pop_first()
        {
            match self.mailboxes.get_mut(&letter.to) {
                Some(mailbox) if mailbox.load >= QUEUE => self.overflows += 1,
                Some(mailbox) => {
                    woken.insert(letter.to);
                    mailbox.load += letter.load();
                    mailbox.letters.push_back(letter);
                }
                None if self.weather.icmp && letter.fault.is_none() => self.bounce(letter),
                None => {}
            }
        }
        woken
    }

    fn bounce(&mut self, mut letter: Letter) {
        letter.bytes.truncate(64);
        std::mem::swap(&mut letter.from.port, &mut letter.to);
        letter.fault = Some(Fault::Gone);
        self.post(letter);
    }
}

/// A handle to the world, which is also the platform of every endpoint in it.
#[derive(Clone)]
pub struct Network(Arc<Mutex<World>>);

impl Network {
    pub fn new(seed: u64, weather: Weather) -> Self {
        Self(Arc::new(Mutex::new(World {
            now: Instant(1),
            weather,
            traffic: [0; _],
            overflows: 0,
            tape: None,
            random: Random::new(seed),
            in_flight: BTreeMap::new(),
            posted: 0,
            mailboxes: BTreeMap::new(),
        })))
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(|failed| failed.into_inner())
    }

    /// A device on a free port.
    pub fn device(&self, port: u32, rails: u8, settings: &Settings) -> Reliable<Port> {
        self.any_device(port, rails, settings)
    }

    /// The same, mapped or not.
    pub fn any_device<const IS_MAPPED: bool>(
        &self,
        port: u32,
        rails: u8,
        settings: &Settings,
    ) -> Reliable<Port<IS_MAPPED>> {
        let taken = self.world().mailboxes.insert(port, Mailbox::default());
        assert!(taken.is_none(), "port {port} is in use");
        let network = self.clone();
        let carrier = Port {
            network,
            number: port,
            rails,
        };
        Reliable::new(carrier, settings, Arc::new(self.clone())).unwrap()
    }

    /// Closes a port under its device, whose last words then reach no one.
    pub fn kill(&self, port: u32) {
        self.world().mailboxes.remove(&port);
    }
}

impl Platform for Network {
    fn now(&self) -> Instant {
        self.world().now
    }

    fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        let random = &mut self.world().random;
        bytes.fill_with(|| random.word() as u8);
        Ok(())
    }
}

/// The carrier. If it is mapped, as a card is, short sends form trains.
pub struct Port<const IS_MAPPED: bool = false> {
    network: Network,
    number: u32,
    rails: u8,
}

impl<const IS_MAPPED: bool> Drop for Port<IS_MAPPED> {
    fn drop(&mut self) {
        self.network.kill(self.number);
    }
}

/// The routes of an address that offers these.
pub fn routes(offered: impl IntoIterator<Item = Route>) -> Routes {
    let mut routes = Routes::default();
    for Route { port, rail } in offered {
        let [a, b, c, d] = port.to_le_bytes();
        assert!(routes.push(ROUTE, &[a, b, c, d, rail]));
    }
    routes
}

impl<const IS_MAPPED: bool> Carrier for Port<IS_MAPPED> {
    type Route = Route;

    const IS_MAPPED: bool = IS_MAPPED;

    fn name(&self) -> &'static str {
        "simulated"
    }

    fn capacity(&self) -> Capacity {
        Capacity {
            packet: 9000,
            queue: QUEUE,
        }
    }

    fn advertise(&mut self, advertised: &mut Routes) {
        let port = self.number;
        *advertised = routes((0..self.rails).map(|rail| Route { port, rail }));
    }

    fn routes(&mut self, remote: &Address, found: &mut dyn FnMut(Route)) -> Result<()> {
        for entry in remote.routes().of(ROUTE) {
            if let [a, b, c, d, rail @ ..RAILS] = *entry {
                let port = u32::from_le_bytes([a, b, c, d]);
                found(Route { port, rail });
            }
        }
        Ok(())
    }

    fn rail(&self, route: Route) -> u8 {
        route.rail
    }

    fn mtu(&mut self, _: Route) -> usize {
        self.network.world().weather.mtu
    }

    fn send(&mut self, route: Route, packets: &[Packet<'_>]) -> usize {
        let world = &mut *self.network.world();
        let taken = match world.random.chance(world.weather.refusals) {
            true => world.random.below(packets.len() as u64) as usize,
            false => packets.len(),
        };
        if !world.mailboxes.contains_key(&self.number) {
            return taken;
        }
        for packet in &packets[..taken] {
            let port = self.number;
            world.post(Letter {
                from: Route { port, ..route },
                to: route.port,
                bytes: [packet.head, packet.body].concat(),
                fault: None,
            });
        }
        taken
    }

    fn receive(&mut self, inbox: &mut impl Inbox<Route>) -> bool {
        let mut world = self.network.world();
        let Some(mailbox) = world.mailboxes.get_mut(&self.number) else {
            return false;
        };
        let count = mailbox.letters.len().min(BATCH);
        let mut batch: Vec<_> = mailbox.letters.drain(..count).collect();
        mailbox.load -= batch.iter().map(Letter::load).sum::<usize>();
        drop(world);
        // As on Linux, errors overtake the packets that are waiting.
        batch.sort_by_key(|letter| letter.fault.is_none());
        for letter in batch {
            // A card may cut a packet anywhere.
            let (head, body) = letter.bytes.split_at(letter.bytes.len() % 61);
            match letter.fault {
                Some(fault) => inbox.fault(letter.from, fault, Some(&letter.bytes)),
                None => inbox.packet(letter.from, Packet { head, body }),
            }
        }
        count > 0
    }

    fn arm(&mut self) -> Option<Instant> {
        let world = self.network.world();
        let mailbox = world.mailboxes.get(&self.number);
        let is_idle = mailbox.is_none_or(|mailbox| mailbox.letters.is_empty());
        is_idle.then_some(Instant::NEVER)
    }
}
