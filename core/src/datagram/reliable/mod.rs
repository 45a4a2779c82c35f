//! The one adapter that makes reliable, ordered links out of a lossy carrier.
//!
//! A poll has four steps: book the trains that have left (`sender`), take a batch from the carrier
//! (`arrivals`), serve the links that got a packet or whose timer ended (`stream`), and report the
//! links that are lost.

mod arrivals;
mod estimates;
mod links;
mod path;
mod rails;
mod receiver;
mod ring;
mod sender;
mod share;
mod stream;
mod wire;

use alloc::sync::Arc;
use alloc::vec::Vec;

use zerocopy::IntoBytes;

use arrivals::Arrivals;
use links::Links;
use path::{OVERHEAD, Segment};
use ring::RingPool;
use share::Share;
use wire::{Kind, Offer, PingId, TERMS};

use super::{BUFFERS, Carrier, MAX_ROUTES, Manager, Packet};
use crate::address::{Address, Routes};
use crate::device::{AHEAD, Device, Limits, Link, Peer, Sink};
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::settings::Settings;
use crate::slab::Slab;
use crate::spare::IfCounting;
use crate::{Descriptor, Error, ErrorKind, Instant, Platform, Result};

/// How much of a long write is copied before it is sent, so that it is still in the cache then.
const STRIDE: usize = 64 << 10;
/// The most batches that a tick takes from the carrier before it repeats anything.
const BATCHES_BEFORE_TIMERS: usize = 64;
/// The longest send that tries the short way first.
const SHORT: usize = 64;

/// Whether short sends go by [`Sender::send_at_once`](sender::Sender::send_at_once).
const fn runs_trains<C: Carrier>() -> bool {
    HAS_ROOM_FOR_CODE && (C::IS_MAPPED || C::HAS_EXPRESS)
}

/// A [`Device`] over a [`Carrier`].
pub struct Reliable<C: Carrier> {
    carrier: C,
    protocol: Protocol<C::Route>,
    local_id: u64,
    eager: usize,
    /// A write has stopped short only so that a poll can take acknowledgements first.
    is_lending: bool,
}

/// All but the carrier, so that this can be lent to it as an inbox.
struct Protocol<R> {
    platform: Arc<dyn Platform>,
    manager: Manager<R>,
    links: Links<R>,
    store: Store,
    echoes: Vec<Echo<R>>,
    longest_packet: usize,
    /// The most packets that can wait in the carrier.
    queue_packets: usize,
}

/// What the links of an endpoint draw on together.
struct Store {
    pool: RingPool,
    segments: Slab<Segment>,
    share: Share,
    resends: IfCounting<u64>,
}

/// A ping that is still to be answered.
struct Echo<R> {
    link: Link,
    from: R,
    ping: PingId,
}

impl<R: Copy + Eq> Protocol<R> {
    fn offer(&self, link: Link) -> Offer {
        Offer {
            link: self.links.wire_number(link).into(),
            window: self.store.share.first_window().into(),
            longest_packet: (self.longest_packet.try_into().unwrap_or(u32::MAX)).into(),
        }
    }

    fn fail(&mut self, link: Link, error: Error) {
        let is_open = self.links.open(link).is_some();
        let batches = if is_open { self.queue_packets } else { 0 };
        self.links.fail(link, error, batches);
    }
}

impl<C: Carrier> Reliable<C> {
    /// Makes a device of `carrier`.
    pub fn new(carrier: C, settings: &Settings, platform: Arc<dyn Platform>) -> Result<Self> {
        let (budget, capacity) = (settings.size(&BUFFERS)?, carrier.capacity());
        // With one record, packets still leave one by one when memory has run out.
        let mut segments = Slab::default();
        segments.reserve()?;
        let mut pool = RingPool::new(budget);
        if runs_trains::<C>() {
            pool.let_idle_links_keep_some();
        }
        let protocol = Protocol {
            manager: Manager::new(settings, TERMS, platform.random()?)?,
            links: Links::new(platform.random()? as u32),
            store: Store {
                pool,
                segments,
                // A whole window may have to wait for its first packet.
                share: Share::new(capacity.queue.min(budget / 4)),
                resends: IfCounting::default(),
            },
            echoes: Vec::new(),
            longest_packet: capacity.packet,
            queue_packets: capacity.queue / OVERHEAD,
            platform,
        };
        Ok(Self {
            carrier,
            protocol,
            local_id: 0,
            eager: (budget / 16).min(128 << 10),
            is_lending: false,
        })
    }

    /// The carrier.
    #[deprecated = "the device owns its carrier"]
    pub fn carrier(&mut self) -> &mut C {
        &mut self.carrier
    }

    fn dial(&mut self, link: Link, remote: &Address) -> Result<()> {
        let mut routes = heapless::Vec::<_, MAX_ROUTES>::new();
        (self.carrier).routes(remote, &mut |route| _ = routes.push(route))?;
        let offer = self.protocol.offer(link);
        let Protocol {
            platform,
            manager,
            links,
            ..
        } = &mut self.protocol;
        let (now, nonce) = (platform.now(), platform.random()?);
        let connection =
            manager.connect(now, self.local_id, remote, &routes, nonce, offer.as_bytes())?;
        let attached = links.attach(link, connection);
        attached.inspect_err(|_| manager.disconnect(now, connection))
    }

    /// Appends and sends a few bytes, unless anything unusual stands in the way.
    #[inline(always)]
    fn send_at_once(&mut self, link: Link, parts: [&[u8]; 2]) -> bool {
        let links = &mut self.protocol.links;
        let Some(stream) = links.open(link) else {
            return false;
        };
        let is_sent = stream.send_at_once(&mut self.carrier, parts);
        if is_sent {
            links.touched.insert(link);
        }
        is_sent
    }

    /// Whether a poll may have trains to book, and then links to serve.
    #[inline]
    fn has_trains(&self) -> bool {
        runs_trains::<C>() && !self.protocol.links.touched.is_empty()
    }

    /// Records every train as sent now, and returns that time.
    fn book_trains(&mut self) -> Instant {
        let Protocol {
            platform,
            links,
            store,
            ..
        } = &mut self.protocol;
        let now = platform.now();
        for &link in links.touched.iter() {
            if let Some(stream) = &mut links.table[link].stream {
                stream.sender.book::<C>(store, now);
            }
        }
        now
    }

    /// Takes what it can of `parts`: first what was lent and has arrived, and then copies.
    fn take(&mut self, link: Link, mut parts: &[&[u8]], may_lend: bool) -> usize {
        let is_long = |part: &[u8]| may_lend && part.len() > AHEAD;
        let mut taken = 0;
        while let [first, others @ ..] = parts
            && let Some(stream) = self.protocol.links.open(link)
        {
            let (arrived, first) = first.split_at(stream.sender.take_arrived(first.len()));
            (taken, parts) = (taken + arrived.len(), others);
            if first.is_empty() {
                continue;
            }
            if is_long(first) {
                let now = self.protocol.platform.now();
                if stream.lend(&mut self.carrier, &mut self.protocol.store, first, now) {
                    self.protocol.links.schedule(link, now);
                    self.is_lending = true;
                    break;
                }
            }
            let short;
            (short, parts) = others.split_at(others.iter().take_while(|it| !is_long(it)).count());
            let (room, is_all) = self.append(link, first, short, 1);
            taken += room;
            if !is_all {
                break;
            }
        }
        taken
    }

    /// Appends `first` and `others` and sends them: as much as there is room for, if that is `least`
    /// or more. Returns how much that was, and whether it was all.
    #[inline(never)]
    fn append(
        &mut self,
        link: Link,
        first: &[u8],
        others: &[&[u8]],
        least: usize,
    ) -> (usize, bool) {
        let Protocol {
            platform,
            links,
            store,
            ..
        } = &mut self.protocol;
        let Some(stream) = links.open(link) else {
            return (0, false);
        };
        let parts = core::iter::once(first).chain(others.iter().copied());
        let wanted = parts.clone().map(|part| part.len()).sum();
        let room = stream.sender.reserve(&mut store.pool, wanted);
        if room < least {
            // The budget grants an idle link this much, so the allocator has refused it.
            if stream.sender.is_idle() && wanted > 0 {
                links.fail(link, ErrorKind::OutOfMemory.into(), 0);
            }
            return (0, false);
        }
        let (mut left, mut unsent) = (room, 0);
        for piece in parts.flat_map(|part| part.chunks(STRIDE)) {
            if unsent >= STRIDE && left > 0 {
                stream.transmit(&mut self.carrier, store, true, platform.now());
                unsent = 0;
            }
            let len = piece.len().min(left);
            stream.sender.append(&piece[..len]);
            (left, unsent) = (left - len, unsent + len);
            if left == 0 {
                break;
            }
        }
        let now = platform.now();
        stream.transmit(&mut self.carrier, store, false, now);
        links.schedule(link, now);
        (room, room == wanted)
    }

    /// Sends what the manager and the links have to send.
    #[inline]
    fn serve(&mut self, now: Instant) {
        self.send_for_manager();
        let Protocol {
            links,
            store,
            echoes,
            ..
        } = &mut self.protocol;
        let carrier = &mut self.carrier;
        while let Some(link) = links.timers.pop_due(now) {
            links.touched.insert(link);
        }
        while let Some(link) = links.touched.pop() {
            let remote = links.table[link].unsurveyed.take();
            let Some(stream) = links.open(link) else {
                continue;
            };
            if let Some(remote) = remote {
                stream.sender.rails.survey(carrier, &remote);
                stream.ping_overdue(carrier, store, now);
            }
            stream.serve(carrier, store, now);
            links.schedule(link, now);
        }
        while let Some(Echo { link, from, ping }) = echoes.pop() {
            if let Some(stream) = links.open(link) {
                stream.send_status(carrier, store, from, Kind::Echo, ping);
                stream.sender.rails.consider(from, carrier.rail(from));
            }
        }
    }

    #[inline]
    fn send_for_manager(&mut self) {
        let Protocol { manager, links, .. } = &mut self.protocol;
        while let Some(transmit) = manager.next_transmit() {
            let link = transmit.link.and_then(|link| links.of_connection(link));
            let stream = link.and_then(|link| links.open(link));
            let others = stream
                .iter()
                .flat_map(|stream| stream.sender.rails.proven());
            let others = others.filter(|route| *route != transmit.route);
            for route in others.chain([transmit.route]) {
                match transmit.is_probe {
                    true => self.carrier.probe(route, &transmit.bytes),
                    false => _ = self.carrier.send(route, &[Packet::whole(&transmit.bytes)]),
                }
            }
        }
    }
}

impl<C: Carrier> Device for Reliable<C> {
    fn name(&self) -> &'static str {
        self.carrier.name()
    }

    fn limits(&self) -> Limits {
        Limits {
            eager: self.eager,
            direct: usize::MAX,
            shares_memory: false,
        }
    }

    fn is_lossy(&self) -> bool {
        true
    }

    fn resends(&self) -> u64 {
        self.protocol.store.resends.get().copied().unwrap_or(0)
    }

    fn advertise(&mut self, routes: &mut Routes) {
        self.carrier.advertise(routes);
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.carrier.start(local)?;
        self.protocol.manager.unbind(self.local_id);
        self.local_id = local.id();
        self.protocol.manager.bind(local)
    }

    fn connect(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        let link = self.protocol.links.insert(Some(peer), remote)?;
        let dialled = self.dial(link, remote);
        dialled.inspect_err(|_| _ = self.protocol.links.remove(link))?;
        self.send_for_manager();
        Ok(link)
    }

    fn disconnect(&mut self, link: Link) {
        self.drained(link);
        let protocol = &mut self.protocol;
        if let Some(entry) = protocol.links.table.get(link) {
            (protocol.manager).disconnect(protocol.platform.now(), entry.connection);
        }
        self.send_for_manager();
        let entry = self.protocol.links.remove(link);
        if let Some(mut stream) = entry.and_then(|entry| entry.stream) {
            stream.release(&mut self.protocol.store);
        }
    }

    #[inline]
    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let len = header.len() + payload.len();
        (runs_trains::<C>()
            && (1..=SHORT).contains(&len)
            && self.send_at_once(link, [header, payload]))
            || self.append(link, header, &[payload], len).0 == len
    }

    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        self.take(link, parts, false)
    }

    fn write_ahead(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        self.take(link, parts, true)
    }

    fn drained(&mut self, link: Link) -> bool {
        self.undelivered(link) == 0 || self.protocol.links.open(link).is_none()
    }

    fn undelivered(&mut self, link: Link) -> usize {
        let Protocol { links, store, .. } = &mut self.protocol;
        if let Some(stream) = links.open(link) {
            // The peer is probably asking the same.
            stream.flush_ack(&mut self.carrier, store);
        }
        let stream = links.table.get(link).and_then(|it| it.stream.as_ref());
        stream.map_or(0, |stream| stream.sender.held())
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let booked = self.has_trains().then(|| self.book_trains());
        let mut arrivals = Arrivals {
            protocol: &mut self.protocol,
            sink,
            now: booked,
        };
        let mut worked = self.carrier.receive(&mut arrivals);
        let is_timed = arrivals.protocol.links.timers.deadline() != Instant::NEVER;
        if worked || is_timed || booked.is_some() {
            let now = arrivals.now();
            self.serve(now);
        }
        let links = &mut self.protocol.links;
        if links.any_failing() {
            links.report_failures(!worked, sink);
            worked = true;
        }
        core::mem::take(&mut self.is_lending) || worked
    }

    fn tick(&mut self, _coarse: Instant, sink: &mut dyn Sink) -> bool {
        let now = self.protocol.platform.now();
        self.carrier.tick(now);
        self.protocol.store.share.tick(now);
        let worked = self.poll(sink);
        if self.protocol.manager.needs_progress(now) {
            // Answers that are waiting come first, or their senders would seem silent.
            for _ in 0..BATCHES_BEFORE_TIMERS {
                if !(worked && self.poll(sink)) {
                    break;
                }
            }
            self.protocol.manager.advance(now);
            let (protocol, now) = (&mut self.protocol, Some(now));
            Arrivals {
                protocol,
                sink,
                now,
            }
            .take_events();
            self.send_for_manager();
        }
        worked || !self.protocol.links.table.is_empty()
    }

    fn arm(&mut self) -> Option<Instant> {
        let Protocol { links, manager, .. } = &self.protocol;
        if links.any_failing() || self.is_lending || self.has_trains() {
            return None;
        }
        let deadline = links.timers.deadline().min(manager.deadline());
        Some(self.carrier.arm()?.min(deadline))
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.carrier.descriptor()
    }
}
