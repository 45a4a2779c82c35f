//! Omni-Path (hfi1) cards, driven from user space. **This driver has not run on silicon.**
//!
//! A card moves datagrams between contexts and may lose them, so this is a [`Carrier`], and the
//! common layers above it connect, acknowledge and resend. An OS opens and maps the contexts; from
//! then on it is needed only to sleep and to recover.

mod context;
#[cfg(feature = "model")]
#[doc(hidden)]
pub mod model;
pub mod packet;
mod settings;

use alloc::vec::Vec;
use core::fmt;

pub use context::{Context, Events, Kernel, Lock, MOST_SHARERS, Parts, Sharing, Status, Turn};
pub use settings::{MAX_RAILS, Options, SETTINGS, Units, chosen_sharers};
use tagwire_core::address::{RouteKind, Routes};
use tagwire_core::datagram::{Capacity, Carrier, Fault, Inbox, MIN_MTU, Packet};
use tagwire_core::mmio::Owner;
use tagwire_core::{Address, Descriptor, Instant, Result, error};
use zerocopy::byteorder::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::packet::{Party, Place};

/// A subcontext, as an address names it. Subcontext 0 leaves out the last byte, and is then what the
/// first release takes for a context.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Advertised {
    lid: U16,
    context: u8,
    subnet: U16,
    subcontext: u8,
}

impl Advertised {
    fn bytes(&self) -> &[u8] {
        &self.as_bytes()[..size_of::<Self>() - usize::from(self.subcontext == 0)]
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        match *bytes {
            [a, b, c, d, e] => Some(zerocopy::transmute!([a, b, c, d, e, 0])),
            _ => Self::read_from_bytes(bytes).ok(),
        }
    }

    fn party(&self) -> Party {
        let (lid, context, subcontext) = (self.lid.get(), self.context, self.subcontext);
        let place = Place { lid, context };
        Party { place, subcontext }
    }
}

/// The part of a subnet prefix that tells the fabrics of one site apart.
fn subnet_of(rail: &Context) -> u16 {
    rail.identity().subnet as u16
}

/// The way from one of our contexts to one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    rail: u8,
    to: Party,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Party { place, subcontext } = self.to;
        write!(f, "LID {} context {}", place.lid, place.context)?;
        if subcontext > 0 {
            write!(f, ".{subcontext}")?;
        }
        write!(f, " (rail {})", self.rail)
    }
}

/// The contexts of one endpoint, one for each rail.
pub struct Hfi1 {
    name: &'static str,
    descriptor: Descriptor,
    _descriptor_owner: Owner,
    rails: Vec<Context>,
    fault: Option<(Route, Fault)>,
    now: Instant,
}

impl Hfi1 {
    /// A carrier over `rails`. A packet on any of them makes `descriptor` readable, and that stays
    /// open while `owner` lives.
    pub fn new(
        name: &'static str,
        rails: Vec<Context>,
        descriptor: Descriptor,
        owner: Owner,
    ) -> Self {
        Self {
            name,
            descriptor,
            _descriptor_owner: owner,
            rails,
            fault: None,
            now: Instant::default(),
        }
    }

    /// Takes two slices and not a `Packet`, so that the caller can keep that in registers.
    #[inline(never)]
    fn send_apart(&mut self, route: Route, head: &[u8], body: &[u8]) -> bool {
        self.send(route, &[Packet { head, body }]) == 1
    }
}

impl Carrier for Hfi1 {
    type Route = Route;

    const IS_MAPPED: bool = true;

    fn name(&self) -> &'static str {
        self.name
    }

    fn capacity(&self) -> Capacity {
        let rails = || self.rails.iter().map(Context::capacity);
        Capacity {
            packet: rails().map(|rail| rail.packet).min().unwrap_or(MIN_MTU),
            queue: rails().map(|rail| rail.queue).min().unwrap_or(0),
        }
    }

    fn advertise(&mut self, routes: &mut Routes) {
        for rail in &self.rails {
            let Party { place, subcontext } = rail.party();
            let entry = Advertised {
                lid: place.lid.into(),
                context: place.context,
                subnet: subnet_of(rail).into(),
                subcontext,
            };
            if !routes.push(RouteKind::HFI1, entry.bytes()) {
                let unit = rail.identity().unit;
                tagwire_core::warn!(
                    "the address has no room for hfi1 unit {unit}: use fewer devices"
                );
            }
        }
    }

    fn routes(&mut self, remote: &Address, found: &mut dyn FnMut(Route)) -> Result<()> {
        let theirs = remote.routes().of(RouteKind::HFI1);
        let theirs = theirs.filter_map(Advertised::read);
        let mut any = false;
        for (index, rail) in self.rails.iter().enumerate() {
            // Our rails on a subnet pair off with theirs, in order.
            let subnet = subnet_of(rail);
            let earlier = self.rails[..index]
                .iter()
                .filter(|r| subnet_of(r) == subnet);
            let reachable = theirs.clone().filter(|entry| entry.subnet == subnet);
            if let Some(entry) = reachable.cycle().nth(earlier.count()) {
                let (rail, to) = (index as u8, entry.party());
                found(Route { rail, to });
                any = true;
            }
        }
        match theirs.count() {
            _ if any => Ok(()),
            0 => Err(error!(Unreachable, "the peer has no Omni-Path context")),
            _ => Err(error!(
                Unreachable,
                "the peer is on another Omni-Path subnet: set TAGWIRE_HFI1_UNIT or \
                 TAGWIRE_HFI1_RAILS"
            )),
        }
    }

    fn rail(&self, route: Route) -> u8 {
        route.rail
    }

    fn mtu(&mut self, route: Route) -> usize {
        let rail = self.rails.get(usize::from(route.rail));
        rail.map_or(MIN_MTU, Context::mtu)
    }

    fn send(&mut self, route: Route, packets: &[Packet<'_>]) -> usize {
        let Some(rail) = self.rails.get_mut(usize::from(route.rail)) else {
            return packets.len();
        };
        for (taken, packet) in packets.iter().enumerate() {
            match rail.send(route.to, packet) {
                Ok(true) => {}
                Ok(false) => return taken,
                Err(fault) => self.fault = Some((route, fault)),
            }
        }
        packets.len()
    }

    #[inline(always)]
    fn send_short(&mut self, route: Route, packet: Packet<'_>) -> bool {
        let is_sent = match self.rails.get_mut(usize::from(route.rail)) {
            Some(rail) => rail.send_block(route.to, &packet),
            None => false,
        };
        is_sent || self.send_apart(route, packet.head, packet.body)
    }

    #[inline]
    fn receive(&mut self, inbox: &mut impl Inbox<Route>) -> bool {
        let mut any = false;
        for (rail, context) in (0..).zip(&mut self.rails) {
            any |= context.receive(|to, packet| inbox.packet(Route { rail, to }, packet));
        }
        if let Some((route, fault)) = self.fault {
            inbox.fault(route, fault, None);
            (self.fault, any) = (None, true);
        }
        any
    }

    fn tick(&mut self, now: Instant) {
        self.now = now;
        self.rails.iter_mut().for_each(|rail| rail.tick(now));
    }

    fn arm(&mut self) -> Option<Instant> {
        if self.fault.is_some() {
            return None;
        }
        let mut rails = self.rails.iter_mut();
        rails.try_fold(Instant::NEVER, |until, rail| {
            Some(until.min(self.now + rail.arm()?))
        })
    }

    fn descriptor(&self) -> Option<Descriptor> {
        Some(self.descriptor)
    }
}
