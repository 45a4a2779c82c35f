//! The [`Device`] itself, which decides when to look at which socket.
//!
//! Asking the system which sockets are ready and then reading costs two calls for each message.
//! So the few busy links are simply read in every poll, and the system is asked about the others
//! in some polls only, or in all while it has news. A watch slows every arrival down, so a link that
//! stays busy is not watched at all until it goes quiet or we go to sleep.

use alloc::sync::Arc;
use core::time::Duration;

use tagwire_core::address::{RouteKind, Routes, Secret};
use tagwire_core::device::{Device, Limits, Link, Sink};
use tagwire_core::handshake::{Caller, Refusal};
use tagwire_core::memory::try_push;
use tagwire_core::{Address, Descriptor, Instant, Peer, Platform, Result};

use super::greeter::STREAM;
use super::links::{DELIVERY_CHECK, Links};
use super::listener::{Context, Incoming, Listener};
use super::rails::Handover;
use super::{Ready, Sockets, Timeouts, Token};
use crate::ip::{Network, Ports, Route};

const MAX_BUSY: usize = 2;
/// While the other links are quiet, one poll in this many asks about them.
const SCAN_PERIOD: u32 = 8;
/// For how many polls news of another link makes each of them ask.
const EAGER_SCANS: u32 = 64;
/// So many reads with news, and no sleep between them, repay ending a link's watch.
const STREAK: u32 = 64;
/// How often a sleeper must look when there is no descriptor to sleep on.
const NAP: Duration = Duration::from_millis(1);

/// A link that is read in every poll.
struct Busy {
    link: Link,
    /// Since the last tick.
    had_news: bool,
    streak: u32,
}

pub struct Tcp<S: Sockets> {
    links: Links<S>,
    listener: Option<Listener<S>>,
    /// Where callers that ask for a rail go, if we have rails.
    handover: Option<Handover<S::Socket>>,
    network: Network,
    local: Address,
    busy: heapless::Vec<Busy, MAX_BUSY>,
    polls: u32,
    eager_scans: u32,
    expects_proof: bool,
    /// Someone waits for a link to be drained.
    draining: bool,
}

impl<S: Sockets> Tcp<S> {
    /// One that makes calls, and takes none by itself.
    pub fn new(
        sockets: S,
        network: Network,
        timeouts: Timeouts,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        Ok(Self {
            links: Links::new(sockets, timeouts, platform)?,
            listener: None,
            handover: None,
            network,
            local: Address::new(0, 0, Secret::NONE, Routes::default()),
            busy: heapless::Vec::new(),
            polls: 0,
            eager_scans: 0,
            expects_proof: false,
            draining: false,
        })
    }

    pub fn listen(&mut self, ports: &Ports, handover: Option<Handover<S::Socket>>) -> Result<()> {
        let (sockets, timeout) = (&mut self.links.sockets, self.links.timeouts.peer);
        self.listener = Some(Listener::open(sockets, &self.network, ports, timeout)?);
        self.handover = handover;
        Ok(())
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Takes a caller that came to another device's port.
    pub fn admit(&mut self, incoming: Incoming<S::Socket>, sink: &mut dyn Sink) {
        self.links.admit(incoming, &self.local, None, sink);
    }

    /// Calls `remote` on at least one route, with `word` to say what for.
    pub fn dial(
        &mut self,
        peer: Peer,
        remote: &Address,
        routes: &[Route],
        word: u64,
    ) -> Result<Link> {
        let caller = Caller::new(&self.local, remote, self.links.platform.random()?, word);
        self.links.connect(peer, caller, routes)
    }

    /// Acts on every socket that has news.
    fn scan(&mut self, sink: &mut dyn Sink) -> bool {
        let mut news = [Ready::default(); 64];
        let count = self.links.sockets.ready(&mut news);
        if count == 0 {
            return false;
        }
        let now = self.links.platform.now();
        for &Ready { token, room } in &news[..count] {
            match Token::unpack(token) {
                Token::Link(link) => {
                    if self.links.service(link, room, now, sink) {
                        self.note_traffic(link);
                    }
                }
                token => self.service_listener(token, now, sink),
            }
        }
        true
    }

    fn note_traffic(&mut self, link: Link) {
        let fresh = Busy {
            link,
            had_news: true,
            streak: 0,
        };
        if let Some(busy) = self.busy.iter_mut().find(|busy| busy.link == link) {
            busy.had_news = true;
        } else if self.busy.push(fresh).is_err() {
            self.eager_scans = EAGER_SCANS;
        }
    }

    fn service_listener(&mut self, token: Token, now: Instant, sink: &mut dyn Sink) {
        let Some(listener) = &mut self.listener else {
            return;
        };
        let mut context = Context {
            sockets: &mut self.links.sockets,
            network: &self.network,
            local: &self.local,
            now,
        };
        match token {
            Token::Listening(index) => listener.accept(&mut context, index),
            Token::Pending(index) => {
                if let Some(incoming) = listener.read(&mut context, index) {
                    let shortage = listener.restock(context.sockets).err();
                    match (incoming.proof.word(), &self.handover) {
                        (STREAM, _) => self.links.admit(incoming, &self.local, shortage, sink),
                        // Without memory the connection closes, and the caller tries again.
                        (_, Some(handover)) if shortage.is_none() => {
                            _ = try_push(&mut handover.lock(), incoming)
                        }
                        (_, Some(_)) => incoming.refuse(Refusal::Exhausted),
                        (_, None) => incoming.refuse(Refusal::Sizes),
                    }
                }
            }
            Token::Link(_) => {}
        }
    }

    #[inline]
    fn scan_is_due(&mut self) -> bool {
        if core::mem::take(&mut self.links.needs_scan) {
            return true;
        }
        if self.links.len() <= self.busy.len() && !self.expects_proof {
            return false;
        }
        self.polls = self.polls.wrapping_add(1);
        self.eager_scans = self.eager_scans.saturating_sub(1);
        self.busy.is_empty() || self.eager_scans > 0 || self.polls.is_multiple_of(SCAN_PERIOD)
    }
}

impl<S: Sockets> Device for Tcp<S> {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn limits(&self) -> Limits {
        Limits {
            eager: 128 << 10,
            direct: usize::MAX,
            shares_memory: false,
        }
    }

    fn advertise(&mut self, routes: &mut Routes) {
        if let Some(listener) = &self.listener {
            self.network
                .advertise(routes, RouteKind::TCP, listener.port());
        }
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.local = *local;
        Ok(())
    }

    fn connect(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        let mut routes = self
            .network
            .routes_to(self.local.host(), remote, RouteKind::TCP)?;
        // Left to choose our end, the kernel can use one port for many peers.
        routes.iter_mut().for_each(|route| route.local = None);
        self.dial(peer, remote, &routes, STREAM)
    }

    fn disconnect(&mut self, link: Link) {
        self.busy.retain(|busy| busy.link != link);
        self.links.disconnect(link);
    }

    #[inline]
    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        self.links.send(link, header, payload)
    }

    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        self.links.write(link, parts)
    }

    fn drained(&mut self, link: Link) -> bool {
        !self.links.is_open(link) || self.undelivered(link) == 0
    }

    fn undelivered(&mut self, link: Link) -> usize {
        let undelivered = self.links.undelivered(link);
        self.draining |= undelivered > 0;
        undelivered
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut worked = self.scan_is_due() && self.scan(sink);
        let scanned = worked;
        for busy in &mut self.busy {
            // A scan that has news has covered the links that are still watched.
            if (!scanned || busy.streak >= STREAK) && self.links.read(busy.link, sink) {
                (busy.had_news, worked) = (true, true);
                busy.streak = busy.streak.saturating_add(1);
                if busy.streak == STREAK {
                    self.links.unwatch(busy.link);
                }
            }
        }
        worked
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let links = &mut self.links;
        self.busy.retain_mut(|busy| {
            links.is_open(busy.link)
                && (core::mem::take(&mut busy.had_news) || !links.rewatch(busy.link))
        });
        self.scan(sink);
        self.links.run_timers(now, sink);
        if let Some(listener) = &mut self.listener {
            let links = &mut self.links;
            if core::mem::take(&mut links.lacks_descriptors) {
                while listener.evict_unsigned(&mut links.sockets) {}
            }
            listener.tick(&mut links.sockets, now);
            self.expects_proof = listener.expects_proof(now);
        }
        self.links.len() > 0 || self.expects_proof
    }

    fn arm(&mut self) -> Option<Instant> {
        self.links.watch_blocked();
        let mut deadline = self.links.deadline();
        if let Some(listener) = &self.listener {
            deadline = deadline.min(listener.deadline());
        }
        if core::mem::take(&mut self.draining) {
            deadline = deadline.min(self.links.platform.now() + DELIVERY_CHECK);
        }
        let mut wakes_us = self.descriptor().is_some();
        for busy in &mut self.busy {
            match self.links.rewatch(busy.link) {
                true => busy.streak = 0,
                false => wakes_us = false,
            }
        }
        if !wakes_us {
            deadline = deadline.min(self.links.platform.now() + NAP);
        }
        Some(deadline)
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.links.sockets.descriptor()
    }
}
