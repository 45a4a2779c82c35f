//! A simulated device that also moves bytes directly between buffers, late and not always.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tagwire_core::address::Routes;
use tagwire_core::datagram::Reliable;
use tagwire_core::device::{Device, Direction, Exposure, Limits, Link, Peer, Sink};
use tagwire_core::memory::Span;
use tagwire_core::{Address, Instant, Platform, Result};

use crate::network::{Network, Port};

/// The buffers that the cards of a cluster have exposed.
#[derive(Clone, Default)]
pub struct Fabric(Arc<Mutex<BTreeMap<Exposure, (Span, Direction)>>>);

impl Fabric {
    pub fn exposed(&self) -> MutexGuard<'_, BTreeMap<Exposure, (Span, Direction)>> {
        self.0.lock().unwrap_or_else(|failed| failed.into_inner())
    }
}

struct Transfer {
    link: Link,
    direction: Direction,
    local: Span,
    remote: Exposure,
    ticket: u64,
    due: Instant,
}

/// It makes direct transfers only where `TAGWIRE_DIRECT_THRESHOLD` is set.
pub struct Card {
    stream: Reliable<Port>,
    network: Network,
    fabric: Fabric,
    exposures: Vec<(Link, Exposure)>,
    transfers: Vec<Transfer>,
}

impl Card {
    pub fn new(stream: Reliable<Port>, network: &Network, fabric: &Fabric) -> Self {
        Self {
            stream,
            network: network.clone(),
            fabric: fabric.clone(),
            exposures: Vec::new(),
            transfers: Vec::new(),
        }
    }

    fn copy(&self, transfer: &Transfer) -> bool {
        let exposed = self.fabric.exposed().get(&transfer.remote).copied();
        let fails = self.network.random().unwrap().is_multiple_of(5);
        let (Some((remote, granted)), false) = (exposed, fails) else {
            return false;
        };
        let local = transfer.local;
        assert!(granted == transfer.direction && local.len <= remote.len);
        let (from, to) = match granted {
            Direction::Read => (remote, local),
            Direction::Write => (local, remote),
        };
        // SAFETY: the callers of `expose` and `transfer` vouch for the two buffers.
        unsafe { to.store(from.take(local.len).bytes()) };
        true
    }
}

impl Device for Card {
    fn name(&self) -> &'static str {
        self.stream.name()
    }

    fn limits(&self) -> Limits {
        self.stream.limits()
    }

    fn advertise(&mut self, routes: &mut Routes) {
        self.stream.advertise(routes);
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.stream.start(local)
    }

    fn connect(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        self.stream.connect(peer, remote)
    }

    fn disconnect(&mut self, link: Link) {
        for (_, exposure) in self.exposures.extract_if(.., |(on, _)| *on == link) {
            self.fabric.exposed().remove(&exposure);
        }
        self.transfers.retain(|transfer| transfer.link != link);
        self.stream.disconnect(link);
    }

    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        self.stream.send(link, header, payload)
    }

    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        self.stream.write(link, parts)
    }

    fn drained(&mut self, link: Link) -> bool {
        self.stream.drained(link)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let now = self.network.now();
        let due = self.transfers.extract_if(.., |it| it.due <= now);
        let due: Vec<_> = due.collect();
        for transfer in &due {
            sink.transferred(transfer.ticket, self.copy(transfer));
        }
        self.stream.poll(sink) || !due.is_empty()
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.stream.tick(now, sink)
    }

    fn arm(&mut self) -> Option<Instant> {
        let due = self.transfers.iter().map(|transfer| transfer.due);
        Some(due.fold(self.stream.arm()?, Instant::min))
    }

    unsafe fn expose(&mut self, link: Link, buffer: Span, way: Direction) -> Option<Exposure> {
        let mut exposure = Exposure::default();
        self.network.fill_random(&mut exposure).unwrap();
        self.fabric.exposed().insert(exposure, (buffer, way));
        self.exposures.push((link, exposure));
        Some(exposure)
    }

    fn conceal(&mut self, link: Link, exposure: &Exposure) {
        let place = (self.exposures.iter()).position(|it| *it == (link, *exposure));
        self.exposures
            .swap_remove(place.expect("only what is exposed is concealed"));
        self.fabric.exposed().remove(exposure);
    }

    unsafe fn transfer(
        &mut self,
        link: Link,
        direction: Direction,
        local: Span,
        remote: &Exposure,
        ticket: u64,
    ) -> bool {
        let delay = Duration::from_micros(self.network.random().unwrap() % 2000);
        self.transfers.push(Transfer {
            link,
            direction,
            local,
            remote: *remote,
            ticket,
            due: self.network.now() + delay,
        });
        true
    }
}
