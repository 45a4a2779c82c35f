//! Connecting queue pairs with the datagram connection manager, over a carrier of its own.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use tagwire_core::address::Routes;
use tagwire_core::datagram::{self, Carrier, Fault, Inbox, Manager, Packet};
use tagwire_core::device::Link;
use tagwire_core::handshake::Refusal;
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Descriptor, ErrorKind, Instant, Platform, Result, error};
use zerocopy::{FromBytes, IntoBytes};

use super::path::{End, Paths, Steer};
use super::{Adapter, Connector, Event};

/// Tells the managers that connect queue pairs from those that open links of their own.
const TERMS: u64 = u64::from_be_bytes(*b"rc pairs");

/// A RoCE card looks for its peer's Ethernet address within a system call, for up to a second. After
/// so many of those have timed out, and none has succeeded, no more peers are allowed to hold us up.
const MOST_TIMEOUTS: u32 = 4;

/// Several descriptors as one.
pub trait Watch: Send {
    /// Adds a member, which stays open for as long as the set.
    fn add(&mut self, member: Descriptor) -> Result<()>;

    /// What is readable while any member is.
    fn descriptor(&self) -> Option<Descriptor>;
}

/// A pair whose link is not open yet.
struct Opening {
    connection: Link,
    end: End,
}

/// The [`Connector`] of an adapter that can [`Steer`].
pub struct DatagramConnector<C: Carrier> {
    watch: Box<dyn Watch>,
    carrier: C,
    manager: Manager<C::Route>,
    paths: Paths,
    platform: Arc<dyn Platform>,
    local: u64,
    opening: Vec<Opening>,
    /// The far end of the call that was just reported.
    caller: Option<End>,
    /// A pair that was just accepted.
    accepted: Option<u32>,
    /// Our partition key, or 0 if it is not known.
    partition: u16,
    peer_is_patient: bool,
    /// How many attempts to join a pair have timed out; `None` once one has succeeded.
    timeouts: Option<u32>,
}

impl<C: Carrier> DatagramConnector<C> {
    /// `watch` is empty; it is given the descriptors of the carrier and the adapter.
    pub fn new(
        carrier: C,
        watch: Box<dyn Watch>,
        settings: &Settings,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        Ok(Self {
            watch,
            carrier,
            manager: Manager::new(settings, TERMS, platform.random()?)?,
            paths: Paths::new(settings)?,
            platform,
            local: 0,
            opening: Vec::new(),
            caller: None,
            accepted: None,
            partition: 0,
            peer_is_patient: false,
            timeouts: Some(0),
        })
    }

    /// Tells it the key at the port's `pkey_index`, and the traffic class that suits the port.
    pub fn on_port(mut self, partition: u16, traffic_class: u8) -> Self {
        self.partition = partition;
        self.paths.prefer_traffic_class(traffic_class);
        self
    }

    fn join_ends(&mut self, adapter: &mut impl Steer, local: &End, remote: &End) -> Result<()> {
        if self.timeouts >= Some(MOST_TIMEOUTS) {
            return Err(error!(
                Unreachable,
                "the port has found no peer's Ethernet address; check its network"
            ));
        }
        let mut joined = Ok(());
        // One look-up may be lost on a network that works.
        for _ in 0..2 {
            joined = self.paths.join(adapter, local, remote);
            match joined.as_ref().map_err(|error| error.kind()) {
                Err(ErrorKind::TimedOut) => self.timeouts = self.timeouts.map(|it| it + 1),
                _ => break,
            }
        }
        joined.inspect(|()| self.timeouts = None)
    }

    /// Our end of a new connection, for which there is then room in `opening`.
    fn new_end(&mut self, adapter: &impl Steer, pair: u32) -> Result<End> {
        self.opening.try_reserve(1)?;
        let end = End::new(&adapter.port(), pair, self.platform.random()?);
        Ok(end.in_partition(self.partition))
    }

    fn end_of(&self, connection: Link) -> Option<End> {
        let found = self.opening.iter().find(|it| it.connection == connection);
        found.map(|it| it.end)
    }

    /// Once a pair works, its card watches the peer better than datagrams can.
    fn forget(&mut self, now: Instant, pair: u32) {
        if let Some(at) = self.opening.iter().position(|it| it.end.pair() == pair) {
            let connection = self.opening.swap_remove(at).connection;
            self.manager.disconnect(now, connection);
            self.transmit();
        }
    }

    fn transmit(&mut self) {
        while let Some(packet) = self.manager.next_transmit() {
            if packet.is_probe {
                self.carrier.probe(packet.route, &packet.bytes);
            } else {
                self.carrier
                    .send(packet.route, &[Packet::whole(&packet.bytes)]);
            }
        }
    }

    fn translate(
        &mut self,
        adapter: &mut impl Steer,
        now: Instant,
        news: datagram::Event<C::Route>,
    ) -> Option<Event> {
        match news {
            datagram::Event::Requested { link, private, .. } => {
                self.caller = End::read_from_bytes(&private).ok();
                self.peer_is_patient = self.caller.is_some_and(|it| it.partition().is_some());
                if self.caller.is_none() {
                    self.manager.refuse(now, link, Refusal::Sizes);
                }
                self.caller.map(|_| Event::Called(link.into()))
            }
            datagram::Event::Accepted { link, private, .. } => {
                let local = self.end_of(link)?;
                let joined = End::read_from_bytes(&private)
                    .map_err(|_| error!(Protocol, "the peer named no queue pair"))
                    .and_then(|remote| {
                        self.peer_is_patient = remote.partition().is_some();
                        self.join_ends(adapter, &local, &remote)
                    });
                Some(match joined {
                    Ok(()) => Event::Connected(local.pair()),
                    Err(error) => Event::Ended(local.pair(), error),
                })
            }
            datagram::Event::Acknowledged { .. } => None,
            datagram::Event::Lost { link, error } => {
                Some(Event::Ended(self.end_of(link)?.pair(), error))
            }
        }
    }
}

struct Delivery<'a, R>(&'a mut Manager<R>, Instant);

impl<R: Copy + Eq + core::fmt::Display> Inbox<R> for Delivery<'_, R> {
    fn packet(&mut self, from: R, packet: Packet<'_>) {
        if let Some(bytes) = packet.gather(&mut [0; datagram::MAX_MESSAGE]) {
            self.0.receive(self.1, from, bytes);
        }
    }

    fn fault(&mut self, route: R, fault: Fault, quotes: Option<&[u8]>) {
        self.0.fault(self.1, route, fault, quotes);
    }
}

impl<A: Adapter + Steer, C: Carrier> Connector<A> for DatagramConnector<C> {
    fn advertise(&mut self, _: &mut A, routes: &mut Routes) {
        self.carrier.advertise(routes);
    }

    fn start(&mut self, adapter: &mut A, local: &Address) -> Result<()> {
        self.local = local.id();
        self.carrier.start(local)?;
        let members = [self.carrier.descriptor(), adapter.descriptor()];
        (members.into_iter().flatten()).try_for_each(|member| self.watch.add(member))?;
        self.manager.bind(local)
    }

    fn dial(&mut self, adapter: &mut A, now: Instant, pair: u32, remote: &Address) -> Result<()> {
        let mut routes = heapless::Vec::<_, { datagram::MAX_ROUTES }>::new();
        self.carrier
            .routes(remote, &mut |route| _ = routes.push(route))?;
        let (end, nonce) = (self.new_end(adapter, pair)?, self.platform.random()?);
        let connection =
            (self.manager).connect(now, self.local, remote, &routes, nonce, end.as_bytes())?;
        self.opening.push(Opening { connection, end });
        self.transmit();
        Ok(())
    }

    fn accept(&mut self, adapter: &mut A, now: Instant, call: u64, pair: u32) -> Result<()> {
        let connection = call as Link;
        let accepted = self.new_end(adapter, pair).and_then(|end| {
            let caller = self
                .caller
                .take()
                .ok_or_else(|| error!(Closed, "no one is calling"))?;
            // A caller that cannot reach us still gets our end, from which it can tell why.
            let can_talk = end.check(&caller).is_ok();
            if can_talk {
                self.join_ends(adapter, &end, &caller)?;
            }
            self.manager.accept(now, connection, end.as_bytes())?;
            self.opening.push(Opening { connection, end });
            Ok(can_talk)
        });
        match accepted {
            // The caller's pair is not ready yet, but a callee only ever answers it.
            Ok(can_talk) => self.accepted = can_talk.then_some(pair),
            Err(_) => self.manager.refuse(now, connection, Refusal::Sizes),
        }
        self.transmit();
        accepted.map(drop)
    }

    fn refuse(&mut self, _: &mut A, now: Instant, call: u64, refusal: Refusal) {
        self.manager.refuse(now, call as Link, refusal);
        self.transmit();
    }

    fn opened(&mut self, now: Instant, pair: u32) {
        self.forget(now, pair);
    }

    fn hang_up(&mut self, _: &mut A, now: Instant, pair: u32) {
        self.accepted.take_if(|accepted| *accepted == pair);
        self.forget(now, pair);
    }

    fn peer_is_patient(&self) -> bool {
        self.peer_is_patient
    }

    fn describe(&mut self, adapter: &mut A, pair: u32) -> Result<End> {
        Ok(End::new(&adapter.port(), pair, self.platform.random()?))
    }

    fn join(&mut self, adapter: &mut A, local: &End, remote: &End) -> Result<()> {
        self.join_ends(adapter, local, remote)
    }

    fn next_event(&mut self, adapter: &mut A, now: Instant) -> Option<Event> {
        if let Some(pair) = self.accepted.take() {
            return Some(Event::Connected(pair));
        }
        self.carrier.tick(now);
        self.carrier.receive(&mut Delivery(&mut self.manager, now));
        self.manager.advance(now);
        let mut event = None;
        while event.is_none()
            && let Some(news) = self.manager.next_event()
        {
            event = self.translate(adapter, now, news);
        }
        self.transmit();
        event
    }

    fn arm(&mut self) -> Option<Instant> {
        if self.accepted.is_some() || self.manager.needs_progress(self.platform.now()) {
            return None;
        }
        Some(self.carrier.arm()?.min(self.manager.deadline()))
    }

    fn descriptor(&self, adapter: &A) -> Option<Descriptor> {
        adapter.descriptor().and(self.watch.descriptor())
    }
}
