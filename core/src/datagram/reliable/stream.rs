//! An open link: its two halves, and the acknowledgements and pings between them and the peer's.

use zerocopy::{FromBytes, IntoBytes};

use super::Store;
use super::estimates::{ACK_DELAY, Mtu};
use super::path::Health;
use super::rails::PathSet;
use super::receiver::Receiver;
use super::sender::{Outlet, Sender};
use super::wire::{Header, Kind, Offer, PingId, Place, Run, Stamp, Status};
use crate::datagram::{Carrier, Fault, MIN_MTU, Packet};
use crate::{Instant, Result};

pub struct Stream<R> {
    pub sender: Sender<R>,
    receiver: Receiver,
    outgoing: Stamp,
    incoming: Stamp,
    /// Where data last came from, which is therefore likely to work.
    ack_route: R,
    ack_due: Instant,
}

impl<R: Copy + Eq> Stream<R> {
    /// `number` is ours for the link, and `offer` the peer's.
    pub fn new(
        route: R,
        key: [u8; 16],
        is_caller: bool,
        number: u32,
        offer: &Offer,
    ) -> Result<Self> {
        let rails = PathSet::new(route, offer.longest_packet.get() as usize)?;
        Ok(Self {
            sender: Sender::new(rails, offer.window.get()),
            receiver: Receiver::new(),
            outgoing: Stamp::new(key, is_caller, offer.link.get()),
            incoming: Stamp::new(key, !is_caller, number),
            ack_route: route,
            ack_due: Instant::NEVER,
        })
    }

    /// The place of a header that the peer made.
    #[inline]
    pub fn verify(&self, header: &Header) -> Option<Place> {
        let (position, ack) = (self.receiver.next(), self.sender.acked());
        self.incoming.verify(header, Place { position, ack })
    }

    /// Whether we made this header.
    pub fn has_sent(&self, header: &Header) -> bool {
        self.outgoing.verify(header, self.place()).is_some()
    }

    /// Takes the bytes of a data packet.
    #[inline]
    pub fn take_data(
        &mut self,
        store: &mut Store,
        place: Place,
        data: Packet<'_>,
        now: Instant,
        mut deliver: impl FnMut(&[u8]),
    ) {
        let mut position = place.position;
        for bytes in [data.head, data.body] {
            if bytes.is_empty() {
                continue;
            }
            if !(self.receiver).take(&mut store.pool, position, bytes, &mut deliver) {
                self.ack_due = now;
            }
            position += bytes.len() as u64;
        }
        if place.ack > self.sender.acked() {
            self.sender.acknowledge(store, place.ack, &[], now);
        }
    }

    /// Plans the acknowledgement of data that came `from` a route.
    #[inline]
    pub fn owe_ack(&mut self, from: R, is_urgent: bool, now: Instant) {
        self.ack_route = from;
        self.ack_due = self
            .ack_due
            .min(if is_urgent { now } else { now + ACK_DELAY });
    }

    /// Takes the body of an acknowledgement, ping or echo. Returns the ping to answer, if any.
    pub fn take_status(
        &mut self,
        store: &mut Store,
        kind: Kind,
        place: Place,
        body: &[u8],
        now: Instant,
    ) -> Option<PingId> {
        let (status, runs) = Status::read_from_prefix(body).ok()?;
        let runs = <[Run]>::ref_from_bytes(runs).ok()?;
        let number = status.ping.path.into();
        if kind == Kind::Echo && self.sender.rails.is_wanted(number) {
            self.sender.rails.paths_mut()[number].echoed(status.ping.serial.get(), now);
        }
        self.sender.set_window(status.window.get());
        self.sender.acknowledge(store, place.ack, runs, now);
        (kind == Kind::Ping).then_some(status.ping)
    }

    /// Takes bad news about a route, and returns whether it means that the peer is dead.
    pub fn take_fault(&mut self, store: &mut Store, route: R, fault: Fault, now: Instant) -> bool {
        let Sender { rails, lost, .. } = &mut self.sender;
        let Some(number) = rails.paths().iter().position(|path| path.route == route) else {
            return false;
        };
        match fault {
            Fault::Gone => return rails.paths()[number].health != Health::Untried,
            Fault::Unreachable => rails.fail(number, &mut store.segments, lost, now),
            Fault::TooBig => rails.paths_mut()[number].mtu = Mtu::unknown(),
        }
        false
    }

    /// Sends the data that the windows allow; see [`Sender::transmit`].
    #[inline]
    pub fn transmit<C>(&mut self, carrier: &mut C, store: &mut Store, more: bool, now: Instant)
    where
        C: Carrier<Route = R>,
    {
        self.with_outlet(carrier, now, |sender, outlet| {
            sender.transmit(outlet, store, more)
        });
    }

    /// See [`Sender::lend`].
    pub fn lend<C>(
        &mut self,
        carrier: &mut C,
        store: &mut Store,
        bytes: &[u8],
        now: Instant,
    ) -> bool
    where
        C: Carrier<Route = R>,
    {
        self.with_outlet(carrier, now, |sender, outlet| {
            sender.lend(outlet, store, bytes)
        })
    }

    /// `send` returns whether it sent data, which then carried our acknowledgement.
    #[inline]
    fn with_outlet<C>(
        &mut self,
        carrier: &mut C,
        now: Instant,
        send: impl FnOnce(&mut Sender<R>, &mut Outlet<'_, C>) -> bool,
    ) -> bool {
        let mut outlet = Outlet {
            carrier,
            stamp: &self.outgoing,
            ack: self.receiver.next(),
            now,
        };
        let has_sent = send(&mut self.sender, &mut outlet);
        // An acknowledgement that is due at once has a window or a gap to report too.
        if has_sent && self.ack_due > now {
            self.ack_due = Instant::NEVER;
        }
        has_sent
    }

    /// As [`Sender::send_at_once`].
    #[inline(always)]
    pub fn send_at_once<C: Carrier<Route = R>>(
        &mut self,
        carrier: &mut C,
        parts: [&[u8]; 2],
    ) -> bool {
        let ack = self.receiver.next();
        let is_sent = self.sender.send_at_once(
            carrier,
            #[inline(always)]
            |position| self.outgoing.header(Kind::Data, Place { position, ack }),
            parts,
        );
        // An acknowledgement with more to report has left by the end of the poll that made it due.
        if is_sent {
            self.ack_due = Instant::NEVER;
        }
        is_sent
    }

    /// Does whatever is due.
    #[inline]
    pub fn serve<C>(&mut self, carrier: &mut C, store: &mut Store, now: Instant)
    where
        C: Carrier<Route = R>,
    {
        if self.ack_due <= now {
            self.flush_ack(carrier, store);
        }
        if !self.sender.is_idle() {
            self.ping_overdue(carrier, store, now);
            self.transmit(carrier, store, false, now);
        }
    }

    /// When `serve` next has work, unless a packet comes first.
    #[inline]
    pub fn due(&self, now: Instant) -> Instant {
        if self.sender.is_idle() {
            return self.ack_due;
        }
        let rails = &self.sender.rails;
        let paths = rails.paths().iter().enumerate();
        paths
            .filter(|(number, _)| rails.is_wanted(*number))
            .map(|(_, path)| path.ping_due().min(path.pause_end(now)))
            .fold(self.ack_due, Instant::min)
    }

    /// Pings each path that has been quiet for too long, or is still to be tried.
    pub fn ping_overdue<C>(&mut self, carrier: &mut C, store: &mut Store, now: Instant)
    where
        C: Carrier<Route = R>,
    {
        for number in 0..self.sender.rails.paths().len() {
            let Sender { rails, lost, .. } = &mut self.sender;
            if rails.paths()[number].ping_due() > now || !rails.is_wanted(number) {
                continue;
            }
            if rails.paths()[number].seems_dead() {
                rails.fail(number, &mut store.segments, lost, now);
            }
            let path = &mut rails.paths_mut()[number];
            let ping = PingId {
                path: number as u8,
                serial: path.ping(now).into(),
            };
            let route = path.route;
            self.send_status(carrier, store, route, Kind::Ping, ping);
        }
    }

    /// Sends the acknowledgement that we owe, if any, without further delay.
    pub fn flush_ack<C: Carrier<Route = R>>(&mut self, carrier: &mut C, store: &Store) {
        if core::mem::replace(&mut self.ack_due, Instant::NEVER) != Instant::NEVER {
            self.send_status(carrier, store, self.ack_route, Kind::Ack, PingId::default());
        }
    }

    pub fn send_status<C: Carrier<Route = R>>(
        &self,
        carrier: &mut C,
        store: &Store,
        route: R,
        kind: Kind,
        ping: PingId,
    ) {
        let place = self.place();
        let window = store.share.window().into();
        let mut bytes = heapless::Vec::<u8, MIN_MTU>::new();
        // The receiver keeps no more runs than fit.
        _ = bytes.extend_from_slice(self.outgoing.header(kind, place).as_bytes());
        _ = bytes.extend_from_slice(Status { window, ping }.as_bytes());
        for run in self.receiver.runs() {
            _ = bytes.extend_from_slice(Run::new(place.ack, run).as_bytes());
        }
        // A ping must follow the data that it asks about, and with its echo tests the plain way.
        let packets = &[Packet::whole(&bytes)];
        if !(kind == Kind::Ack && carrier.send_express(route, packets)) {
            carrier.send(route, packets);
        }
    }

    pub fn release(&mut self, store: &mut Store) {
        self.sender.release(store);
        self.receiver.release(&mut store.pool);
    }

    fn place(&self) -> Place {
        Place {
            position: self.sender.sent(),
            ack: self.receiver.next(),
        }
    }
}
