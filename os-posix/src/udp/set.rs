//! The sockets of one device, as one. There are several only for rails over loopback.

use std::net::{IpAddr, SocketAddr};

use tagwire_core::datagram::{Capacity, Inbox, Packet};
use tagwire_core::memory::try_push;
use tagwire_core::settings::Settings;
use tagwire_core::{Descriptor, Instant, Result};
use tagwire_devices::ip::{Network, Ports};
use tagwire_devices::udp::Socket;

use super::Bound;
use crate::readiness::{Interest, Readiness};

/// How long to sleep, in nanoseconds, when no one descriptor stands for all the sockets.
const NAP: u64 = 1_000_000;

/// Sockets on one port, one for each address that a [`Network`] wants bound.
pub struct SocketSet<S, R> {
    /// If there are several sockets. It comes first, so that it is closed before them.
    readiness: Option<R>,
    /// Never empty.
    sockets: Vec<(IpAddr, S)>,
    last_tick: Instant,
}

impl<S: Socket, R: Readiness> SocketSet<S, R> {
    /// Binds to a port that the settings allow, and has `wrap` make a [`Socket`] of each.
    pub fn bind(
        network: &Network,
        settings: &Settings,
        wrap: impl Fn(Bound) -> Result<S>,
    ) -> Result<Self> {
        let sockets = Ports::from_settings(settings)?.bind(|mut port| {
            let mut sockets = Vec::new();
            for address in network.bind_addresses() {
                let Some(bound) = Bound::new(SocketAddr::new(address, port), settings)? else {
                    return Ok(None);
                };
                port = bound.local.port();
                try_push(&mut sockets, (address, wrap(bound)?))?;
            }
            Ok(Some(sockets))
        })?;
        let mut readiness = (sockets.len() > 1).then(R::new).transpose()?;
        if let Some(readiness) = &mut readiness {
            for descriptor in sockets.iter().filter_map(|(_, socket)| socket.descriptor()) {
                readiness.add(descriptor, 0, Interest::READ)?;
            }
        }
        Ok(Self {
            readiness,
            sockets,
            last_tick: Instant(0),
        })
    }

    #[inline]
    fn towards(&mut self, to: SocketAddr) -> &mut S {
        let own = self.sockets.iter().rposition(|(ip, _)| *ip == to.ip());
        &mut self.sockets[own.unwrap_or(0)].1
    }
}

impl<S: Socket, R: Readiness> Socket for SocketSet<S, R> {
    fn port(&self) -> u16 {
        self.sockets[0].1.port()
    }

    fn capacity(&self) -> Capacity {
        self.sockets[0].1.capacity()
    }

    fn mtu(&mut self, to: SocketAddr) -> usize {
        self.towards(to).mtu(to)
    }

    #[inline]
    fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> usize {
        self.towards(to).send(to, packets)
    }

    fn probe(&mut self, to: SocketAddr, packet: &[u8]) {
        self.towards(to).probe(to, packet);
    }

    #[inline]
    fn receive(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        let mut any = false;
        for (_, socket) in &mut self.sockets {
            any |= socket.receive(inbox);
        }
        any
    }

    fn tick(&mut self, now: Instant) {
        self.last_tick = now;
        for (_, socket) in &mut self.sockets {
            socket.tick(now);
        }
    }

    fn arm(&mut self) -> Option<Instant> {
        let latest = match self.descriptor() {
            Some(_) => Instant::NEVER,
            None => Instant(self.last_tick.0 + NAP),
        };
        let mut sockets = self.sockets.iter_mut();
        sockets.try_fold(latest, |until, (_, socket)| Some(until.min(socket.arm()?)))
    }

    fn descriptor(&self) -> Option<Descriptor> {
        match &self.readiness {
            Some(readiness) => readiness.descriptor(),
            None => self.sockets[0].1.descriptor(),
        }
    }
}
