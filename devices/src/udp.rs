//! The `udp` device: the common reliability layer over one UDP port.

use alloc::sync::Arc;
use core::fmt;
use core::net::SocketAddr;

use tagwire_core::address::{RouteKind, Routes};
use tagwire_core::datagram::{Capacity, Carrier, Fault, Inbox, Lossy, MIN_MTU, Packet, Reliable};
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Address, Descriptor, Instant, Platform, Result};

use crate::ip::Network;

/// The most bytes that a UDP packet holds.
pub const MAX_PAYLOAD: usize = 65507;

/// The settings of this module.
pub static SETTINGS: &[&Setting] = &[&MAX_PACKET, &SOCKET_BUFFER, &OFFLOAD];

/// A cap on the path MTU.
pub static MAX_PACKET: Setting = Setting {
    name: "TAGWIRE_UDP_MAX_PACKET",
    kind: Kind::Bytes(MIN_MTU as u64, MAX_PAYLOAD as u64),
    default: "65507",
    help: "The longest UDP payload to send, if the path would take more.",
};

/// What to ask of the system for each direction of a socket.
pub static SOCKET_BUFFER: Setting = Setting {
    name: "TAGWIRE_UDP_SOCKET_BUFFER",
    kind: Kind::Bytes(16 << 10, 1 << 29),
    default: "4M",
    help: "The socket buffers to ask for. Linux grants at most net.core.rmem_max and wmem_max.",
};

/// Whether to use GSO and GRO.
pub static OFFLOAD: Setting = Setting {
    name: "TAGWIRE_UDP_OFFLOAD",
    kind: Kind::Switch,
    default: "on",
    help: "Whether the kernel or the card cuts and joins runs of UDP packets, where it can.",
};

/// A bound UDP port that never blocks. Its methods mean what those of [`Carrier`] do. An IPv4
/// address is never given in its IPv6 form.
pub trait Socket: Send {
    /// See [`Carrier::name`].
    const NAME: &str = "udp";

    /// See [`Carrier::HAS_EXPRESS`].
    const HAS_EXPRESS: bool = false;

    /// The port that it is bound to.
    fn port(&self) -> u16;

    /// See [`Carrier::capacity`].
    fn capacity(&self) -> Capacity;

    /// The longest payload that reaches `to` in one piece, as far as is known.
    fn mtu(&mut self, to: SocketAddr) -> usize;

    /// See [`Carrier::send`].
    fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> usize;

    /// See [`Carrier::send_express`].
    fn send_express(&mut self, _to: SocketAddr, _packets: &[Packet<'_>]) -> bool {
        false
    }

    /// See [`Carrier::probe`].
    fn probe(&mut self, to: SocketAddr, packet: &[u8]) {
        self.send(to, &[Packet::whole(packet)]);
    }

    /// See [`Carrier::receive`].
    fn receive(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool;

    /// See [`Carrier::tick`].
    fn tick(&mut self, _now: Instant) {}

    /// See [`Carrier::arm`].
    fn arm(&mut self) -> Option<Instant>;

    /// See [`Carrier::descriptor`].
    fn descriptor(&self) -> Option<Descriptor> {
        None
    }
}

/// The `udp` device over sockets of type `S`.
pub type Udp<S> = Reliable<Lossy<UdpCarrier<S>>>;

/// Makes the `udp` device of a socket that is bound to the addresses of `network`.
pub fn open<S: Socket>(
    socket: S,
    network: Network,
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Udp<S>> {
    let carrier = UdpCarrier::new(socket, network, RouteKind::UDP, settings)?;
    let lossy = Lossy::new(carrier, settings, platform.random()?)?;
    Reliable::new(lossy, settings, platform)
}

/// A peer's port at one of its addresses.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Route {
    to: SocketAddr,
    /// Unknown for the sender of a packet, and so left out of comparisons.
    rail: Option<u8>,
}

impl PartialEq for Route {
    fn eq(&self, other: &Self) -> bool {
        self.to == other.to
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to.fmt(f)
    }
}

/// A [`Socket`] as a [`Carrier`].
pub struct UdpCarrier<S> {
    socket: S,
    network: Network,
    kind: RouteKind,
    max_packet: usize,
    host: u32,
}

impl<S: Socket> UdpCarrier<S> {
    /// The port appears in addresses as an entry of `kind`.
    pub fn new(socket: S, network: Network, kind: RouteKind, settings: &Settings) -> Result<Self> {
        Ok(Self {
            socket,
            network,
            kind,
            max_packet: settings.size(&MAX_PACKET)?,
            host: 0,
        })
    }

    /// The rail that leads to `to` by its subnet, or else the first.
    fn rail_towards(&self, to: SocketAddr) -> usize {
        let mut rails = self.network.addresses().take(self.network.rail_count());
        let reaches =
            |ours| (self.network.interface_of(ours)).is_some_and(|it| it.reaches(to.ip()));
        let own = rails.clone().position(|ours| ours == to.ip());
        own.or_else(|| rails.position(reaches)).unwrap_or(0)
    }
}

impl<S: Socket> Carrier for UdpCarrier<S> {
    type Route = Route;

    const HAS_EXPRESS: bool = S::HAS_EXPRESS;

    fn name(&self) -> &'static str {
        S::NAME
    }

    fn capacity(&self) -> Capacity {
        self.socket.capacity()
    }

    fn advertise(&mut self, routes: &mut Routes) {
        (self.network).advertise(routes, self.kind, self.socket.port());
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.host = local.host();
        Ok(())
    }

    fn routes(&mut self, remote: &Address, found: &mut dyn FnMut(Route)) -> Result<()> {
        let mut rails = self.network.rails_to(remote, self.kind);
        if rails.len() < 2 {
            rails.clear();
        }
        for pair in &rails {
            let rail = self
                .network
                .addresses()
                .position(|ours| Some(ours) == pair.local);
            let (to, rail) = (pair.remote, rail.map(|rail| rail as u8));
            found(Route { to, rail });
        }
        for other in self.network.routes_to(self.host, remote, self.kind)? {
            if rails.iter().all(|pair| pair.remote != other.remote) {
                let to = other.remote;
                found(Route { to, rail: None });
            }
        }
        Ok(())
    }

    fn rail(&self, route: Route) -> u8 {
        (route.rail).unwrap_or_else(|| self.rail_towards(route.to) as u8)
    }

    fn mtu(&mut self, route: Route) -> usize {
        self.socket.mtu(route.to).clamp(MIN_MTU, self.max_packet)
    }

    #[inline]
    fn send(&mut self, route: Route, packets: &[Packet<'_>]) -> usize {
        self.socket.send(route.to, packets)
    }

    #[inline]
    fn send_express(&mut self, route: Route, packets: &[Packet<'_>]) -> bool {
        self.socket.send_express(route.to, packets)
    }

    fn probe(&mut self, route: Route, packet: &[u8]) {
        self.socket.probe(route.to, packet);
    }

    #[inline]
    fn receive(&mut self, inbox: &mut impl Inbox<Route>) -> bool {
        self.socket.receive(&mut AsRoutes(inbox))
    }

    fn tick(&mut self, now: Instant) {
        self.socket.tick(now);
    }

    fn arm(&mut self) -> Option<Instant> {
        self.socket.arm()
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.socket.descriptor()
    }
}

struct AsRoutes<'a, I>(&'a mut I);

impl<I: Inbox<Route>> Inbox<SocketAddr> for AsRoutes<'_, I> {
    #[inline]
    fn packet(&mut self, to: SocketAddr, packet: Packet<'_>) {
        self.0.packet(Route { to, rail: None }, packet);
    }

    fn fault(&mut self, to: SocketAddr, fault: Fault, quotes: Option<&[u8]>) {
        self.0.fault(Route { to, rail: None }, fault, quotes);
    }
}
