//! The `self` device: an endpoint's one link to itself.

use alloc::vec::Vec;

use tagwire_core::device::{Device, Direction, Exposure, Limits, Link, Peer, Sink};
use tagwire_core::memory::Span;
use tagwire_core::slab::Slab;
use tagwire_core::{Address, Instant, Result, error};

const CAPACITY: usize = 32 << 10;

/// Delivers what is sent on its link as coming from the same link.
#[derive(Default)]
pub struct Loopback {
    id: u64,
    link: Option<Loop>,
}

struct Loop {
    peer: Peer,
    announced: bool,
    bytes: Vec<u8>,
    exposed: Slab<(Span, Direction)>,
    /// The tickets of transfers that are done but not yet reported.
    copied: Vec<u64>,
}

impl Loop {
    fn has_news(&self) -> bool {
        !(self.announced && self.bytes.is_empty() && self.copied.is_empty())
    }

    fn find(&self, exposure: &Exposure) -> Option<u32> {
        let [ticket, _, _]: [u64; 3] = zerocopy::transmute!(*exposure);
        self.exposed.find(ticket)
    }
}

impl Loopback {
    /// A device that holds no memory until it is used.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Device for Loopback {
    fn name(&self) -> &'static str {
        "self"
    }

    fn limits(&self) -> Limits {
        Limits {
            eager: 16 << 10,
            direct: 4 << 10,
            shares_memory: true,
        }
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.id = local.id();
        Ok(())
    }

    fn connect(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        if remote.id() != self.id {
            return Err(error!(Unreachable, "the peer is another endpoint"));
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(CAPACITY)?;
        self.link = Some(Loop {
            peer,
            announced: false,
            bytes,
            exposed: Slab::default(),
            copied: Vec::new(),
        });
        Ok(0)
    }

    fn disconnect(&mut self, _: Link) {
        self.link = None;
    }

    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let len = header.len() + payload.len();
        let fits = |open: &Loop| open.bytes.len() + len <= CAPACITY;
        self.link.as_ref().is_some_and(fits) && self.write(link, &[header, payload]) == len
    }

    fn write(&mut self, _: Link, parts: &[&[u8]]) -> usize {
        let Some(Loop { bytes, .. }) = &mut self.link else {
            return 0;
        };
        let before = bytes.len();
        for part in parts {
            bytes.extend_from_slice(&part[..part.len().min(CAPACITY - bytes.len())]);
        }
        bytes.len() - before
    }

    fn drained(&mut self, _: Link) -> bool {
        self.link.as_ref().is_none_or(|link| link.bytes.is_empty())
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let Some(link) = self.link.as_mut().filter(|link| link.has_news()) else {
            return false;
        };
        if !core::mem::replace(&mut link.announced, true) {
            sink.connected(link.peer, 0);
        }
        if !link.bytes.is_empty() {
            sink.receive(link.peer, &link.bytes);
            link.bytes.clear();
        }
        for ticket in link.copied.drain(..) {
            sink.transferred(ticket, true);
        }
        true
    }

    fn tick(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        self.link.as_ref().is_some_and(Loop::has_news)
    }

    fn arm(&mut self) -> Option<Instant> {
        (!self.link.as_ref().is_some_and(Loop::has_news)).then_some(Instant::NEVER)
    }

    unsafe fn expose(&mut self, _: Link, buffer: Span, direction: Direction) -> Option<Exposure> {
        let exposed = &mut self.link.as_mut()?.exposed;
        let index = exposed.insert((buffer, direction)).ok()?;
        // The last word keeps the first exposure from being all zeros.
        Some(zerocopy::transmute!([exposed.ticket(index), 0, 1]))
    }

    fn conceal(&mut self, _: Link, exposure: &Exposure) {
        if let Some(link) = &mut self.link
            && let Some(index) = link.find(exposure)
        {
            link.exposed.remove(index);
        }
    }

    unsafe fn transfer(
        &mut self,
        _: Link,
        direction: Direction,
        local: Span,
        remote: &Exposure,
        ticket: u64,
    ) -> bool {
        let Some(link) = &mut self.link else {
            return false;
        };
        let Some((remote, granted)) = link.find(remote).map(|index| link.exposed[index]) else {
            return false;
        };
        if granted != direction || remote.len < local.len || link.copied.try_reserve(1).is_err() {
            return false;
        }
        let (from, to) = match direction {
            Direction::Read => (remote, local),
            Direction::Write => (local, remote),
        };
        // SAFETY: the callers of `expose` and `transfer` vouch for `local.len` bytes of each. A
        // put from a region into itself may overlap, which `copy` allows.
        unsafe { core::ptr::copy(from.start, to.start, local.len) };
        link.copied.push(ticket);
        true
    }
}
