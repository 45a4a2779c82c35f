//! Several rails: one connection on each carries the packets of the reliability layer, which
//! stripes them and hands a failed rail's traffic to the others.
//!
//! This is a device of its own, which the endpoint tries before the plain one. It declines peers
//! that share fewer than two rails with us, so those pay nothing for it. Both use one port: the
//! plain device listens, and hands over the callers that ask for a rail.

mod frames;
mod table;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::time::Duration;

pub use frames::Deframer;
use tagwire_core::address::{RouteKind, Routes, Secret};
use tagwire_core::datagram::{Capacity, Carrier, Inbox, Packet};
use tagwire_core::device::Device;
use tagwire_core::{Address, Descriptor, Error, ErrorKind, Instant, Result};

use super::Sockets;
use super::device::Tcp;
use super::greeter::FIRST_RAIL;
use super::listener::Incoming;
use crate::ip::port_of;
use table::{Rail, Reports, Table};

/// The least time between two calls on a broken rail.
const REDIAL_SPACING: Duration = Duration::from_secs(1);

/// Callers on their way from the plain device to this one.
pub type Handover<K> = Arc<spin::Mutex<Vec<Incoming<K>>>>;

pub struct RailCarrier<S: Sockets> {
    tcp: Tcp<S>,
    handover: Handover<S::Socket>,
    table: Table,
    /// Whether some connection has part of a packet left to write.
    has_unsent: bool,
    now: Instant,
    tick_is_due: bool,
}

impl<S: Sockets> RailCarrier<S> {
    pub fn new(tcp: Tcp<S>, handover: Handover<S::Socket>) -> Self {
        Self {
            tcp,
            handover,
            table: Table::default(),
            has_unsent: false,
            now: Instant(0),
            tick_is_due: false,
        }
    }

    /// The connection of `rail`, called for if there is none.
    fn connection(&mut self, rail: Rail) -> Option<u32> {
        let entry = self.table.get(rail)?;
        if entry.current.is_some() || self.now < entry.next_dial {
            return entry.current;
        }
        let (remote, route) = entry.way?;
        entry.next_dial = self.now + REDIAL_SPACING;
        let word = FIRST_RAIL + u64::from(rail.number);
        let dialled = self
            .table
            .attach(rail, |peer| self.tcp.dial(peer, &remote, &[route], word));
        dialled
            .inspect_err(|error| log::debug!("{rail}: {error}"))
            .ok()
    }

    fn flush(&mut self) {
        self.has_unsent = false;
        for (_, connection) in self.table.connections.iter_mut() {
            let link = connection.link;
            self.has_unsent |= !connection.framer.flush(|parts| self.tcp.write(link, parts));
        }
    }
}

impl<S: Sockets> Carrier for RailCarrier<S> {
    type Route = Rail;

    fn name(&self) -> &'static str {
        self.tcp.name()
    }

    fn capacity(&self) -> Capacity {
        Capacity {
            packet: frames::MTU,
            // A connection drops nothing, so this only sets the window.
            queue: 16 << 20,
        }
    }

    /// An empty entry tells peers that our port takes rails.
    fn advertise(&mut self, routes: &mut Routes) {
        routes.push(RouteKind::TCP, &[]);
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.tcp.start(local)
    }

    fn routes(&mut self, remote: &Address, found: &mut dyn FnMut(Rail)) -> Result<()> {
        let routes = self.tcp.network().rails_to(remote, RouteKind::TCP);
        let takes_rails = remote.routes().of(RouteKind::TCP).any(<[u8]>::is_empty);
        // Without the secret we are the callee, and learn of rails as packets come over them.
        if routes.len() < 2 || !takes_rails || *remote.secret() == Secret::NONE {
            return Err(Error::new(
                ErrorKind::Unreachable,
                "the peer does not share two rails with us",
            ));
        }
        for (route, number) in routes.into_iter().zip(0..) {
            let (peer, far) = (remote.id(), route.remote);
            let rail = Rail { peer, number, far };
            self.table.get_or_add(rail)?.way = Some((*remote, route));
            found(rail);
        }
        Ok(())
    }

    fn rail(&self, rail: Rail) -> u8 {
        rail.number
    }

    fn mtu(&mut self, _: Rail) -> usize {
        frames::MTU
    }

    fn send(&mut self, rail: Rail, packets: &[Packet<'_>]) -> usize {
        let Some(index) = self.connection(rail) else {
            return packets.len();
        };
        let connection = &mut self.table.connections[index];
        let link = connection.link;
        let taken = connection
            .framer
            .send(packets, |parts| self.tcp.write(link, parts));
        self.has_unsent |= !connection.framer.is_clear();
        taken
    }

    fn receive(&mut self, inbox: &mut impl Inbox<Rail>) -> bool {
        let mut reports = Reports {
            table: &mut self.table,
            inbox,
            arriving: None,
            delivered: false,
        };
        if core::mem::take(&mut self.tick_is_due) {
            while let Some(incoming) = self.handover.lock().pop() {
                let number = u8::try_from(incoming.proof.word() - FIRST_RAIL).ok();
                let caller = incoming.proof.caller();
                let port = port_of(caller, RouteKind::TCP).unwrap_or(0);
                let (peer, far) = (caller.id(), SocketAddr::new(incoming.from, port));
                reports.arriving = number.map(|number| Rail { peer, number, far });
                self.tcp.admit(incoming, &mut reports);
            }
            self.tcp.tick(self.now, &mut reports);
        }
        let mut worked = self.tcp.poll(&mut reports) || reports.delivered;
        while let Some(link) = self.table.take_ended(inbox) {
            self.tcp.disconnect(link);
            worked = true;
        }
        if self.has_unsent {
            self.flush();
        }
        worked
    }

    fn tick(&mut self, now: Instant) {
        (self.now, self.tick_is_due) = (now, true);
    }

    fn arm(&mut self) -> Option<Instant> {
        self.tcp.arm().filter(|_| self.handover.lock().is_empty())
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.tcp.descriptor()
    }
}
