//! A carrier that loses packets on purpose.

use super::{Capacity, Carrier, DROP_PERCENT, Inbox, Packet};
use crate::address::{Address, Routes};
use crate::hash::{GOLDEN, mix};
use crate::settings::Settings;
use crate::{Descriptor, Instant, Result};

/// Wraps a carrier, and drops [`DROP_PERCENT`] of what is sent through it.
pub struct Lossy<C> {
    inner: C,
    percent: u64,
    state: u64,
}

impl<C> Lossy<C> {
    /// The same `seed` drops the same packets.
    pub fn new(inner: C, settings: &Settings, seed: u64) -> Result<Self> {
        Ok(Self {
            inner,
            percent: settings.number(&DROP_PERCENT)?,
            state: seed,
        })
    }

    #[cold]
    fn send_some(&mut self, route: C::Route, packets: &[Packet<'_>]) -> usize
    where
        C: Carrier,
    {
        let mut done = 0;
        while done < packets.len() {
            let kept = packets[done..].iter().take_while(|_| !self.drops()).count();
            let taken = match kept {
                0 => 0,
                _ => self.inner.send(route, &packets[done..done + kept]),
            };
            if taken < kept {
                return done + taken;
            }
            done += kept + 1;
        }
        packets.len()
    }

    fn drops(&mut self) -> bool {
        self.state = self.state.wrapping_add(GOLDEN);
        mix(self.state, self.state.rotate_left(32) ^ GOLDEN) % 100 < self.percent
    }
}

impl<C: Carrier> Carrier for Lossy<C> {
    type Route = C::Route;

    const HAS_EXPRESS: bool = C::HAS_EXPRESS;

    const IS_MAPPED: bool = C::IS_MAPPED;

    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn capacity(&self) -> Capacity {
        self.inner.capacity()
    }

    fn advertise(&mut self, routes: &mut Routes) {
        self.inner.advertise(routes);
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.inner.start(local)
    }

    fn routes(&mut self, remote: &Address, found: &mut dyn FnMut(Self::Route)) -> Result<()> {
        self.inner.routes(remote, found)
    }

    fn rail(&self, route: Self::Route) -> u8 {
        self.inner.rail(route)
    }

    fn mtu(&mut self, route: Self::Route) -> usize {
        self.inner.mtu(route)
    }

    #[inline(always)]
    fn send(&mut self, route: Self::Route, packets: &[Packet<'_>]) -> usize {
        match self.percent {
            0 => self.inner.send(route, packets),
            _ => self.send_some(route, packets),
        }
    }

    #[inline(always)]
    fn send_short(&mut self, route: Self::Route, packet: Packet<'_>) -> bool {
        (self.percent > 0 && self.drops()) || self.inner.send_short(route, packet)
    }

    #[inline]
    fn send_express(&mut self, route: Self::Route, packets: &[Packet<'_>]) -> bool {
        (C::HAS_EXPRESS && self.percent > 0 && self.drops())
            || self.inner.send_express(route, packets)
    }

    fn probe(&mut self, route: Self::Route, packet: &[u8]) {
        if !self.drops() {
            self.inner.probe(route, packet);
        }
    }

    #[inline]
    fn receive(&mut self, inbox: &mut impl Inbox<Self::Route>) -> bool {
        self.inner.receive(inbox)
    }

    fn tick(&mut self, now: Instant) {
        self.inner.tick(now);
    }

    fn arm(&mut self) -> Option<Instant> {
        self.inner.arm()
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.inner.descriptor()
    }
}
