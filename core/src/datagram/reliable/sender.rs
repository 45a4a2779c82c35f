//! The outgoing half of a link: keeps bytes until they are acknowledged, and spreads them over the
//! paths that work.
//!
//! Bytes are mostly copied into the ring and then sent, so `acked <= sent <= written`. Those of a
//! long write are instead *lent*: sent from the caller's buffer, ahead of `written`, and taken
//! without a copy once they are acknowledged. Whatever ends the loan (a loss, a full window, the end
//! of the buffer, a caller that was away) has the rest copied as usual.
//!
//! Where a packet costs only a few stores, reading the clock and recording the packet would cost
//! more than sending it. So short ones join a *train*, which is booked when the link is next used.

use core::ops::Range;
use core::time::Duration;

use zerocopy::IntoBytes;

use super::path::{OVERHEAD, Path, Train};
use super::rails::PathSet;
use super::ring::{GUARANTEED, Ring, RingPool};
use super::wire::{HEADER, Header, Kind, MAX_WINDOW, MIN_WINDOW, Place, Run, START, Stamp};
use super::{Store, runs_trains};
use crate::datagram::{Carrier, MAX_BURST, Packet};
use crate::device::AHEAD;
use crate::link::Silence;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::slab::List;
use crate::{Instant, Result, error};

/// The bytes of one burst: what segmentation offload takes at once, and a rail's share of a stripe.
const BURST_BYTES: usize = 65000;
/// For how long the peer may answer our pings and yet get none of our data. Each answer has the
/// data sent again, and counts for at most `STALL_STEP`, so that chance losses never add up to it.
const STALL_LIMIT: Duration = Duration::from_secs(10);
const STALL_STEP: Duration = Duration::from_millis(100);
/// A caller that took longer to come back for more of a loan has other work, which a copy overlaps.
const PROMPT_RETURN: Duration = Duration::from_micros(500);

pub struct Sender<R> {
    pub rails: PathSet<R>,
    /// Holds `acked..written`, and has room for all up to `sent`.
    ring: Ring,
    acked: u64,
    sent: u64,
    written: u64,
    /// How far beyond `acked` the receiver lets us send.
    window: usize,
    /// The last bytes sent, which their path does not know of yet.
    train: Train,
    /// Segments to send again.
    pub lost: List,
    /// Until this is acknowledged, packets may be in flight out of order.
    repaired: u64,
    /// Until this is acknowledged, a packet sent express could overtake others, which would then
    /// pass for lost. At first that is the end of the handshake.
    plain_until: u64,
    /// When bytes were lent, if that was the caller's last write.
    lent_at: Option<Instant>,
    /// Whether the ring has turned bytes down since the last acknowledgement.
    is_full: bool,
    /// What was acknowledged at the last echo, and for how long echoes have said no more.
    stall: (u64, Silence),
}

/// What [`Sender::transmit`] needs from the rest of the link.
pub struct Outlet<'a, C> {
    pub carrier: &'a mut C,
    pub stamp: &'a Stamp,
    /// The acknowledgement that every packet carries.
    pub ack: u64,
    pub now: Instant,
}

impl<R: Copy + Eq> Sender<R> {
    pub fn new(rails: PathSet<R>, window: u32) -> Self {
        let mut sender = Self {
            rails,
            ring: Ring::default(),
            acked: START,
            sent: START,
            written: START,
            window: 0,
            train: Train::default(),
            lost: List::default(),
            repaired: START,
            plain_until: START + 1,
            lent_at: None,
            is_full: false,
            stall: (START, Silence::new(Instant(0))),
        };
        sender.set_window(window);
        sender
    }

    pub fn set_window(&mut self, window: u32) {
        self.window = (window as usize).clamp(MIN_WINDOW, MAX_WINDOW);
    }

    #[inline]
    pub fn acked(&self) -> u64 {
        self.acked
    }

    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// The number of bytes that were taken and are not yet acknowledged.
    #[inline]
    pub fn held(&self) -> usize {
        self.written.saturating_sub(self.acked) as usize
    }

    /// Whether every byte is acknowledged, lent ones too.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.acked == self.end()
    }

    #[inline]
    fn end(&self) -> u64 {
        self.written.max(self.sent)
    }

    /// Takes up to `most` of the lent bytes that are acknowledged, and returns how many.
    #[inline]
    pub fn take_arrived(&mut self, most: usize) -> usize {
        let count = most.min(self.acked.saturating_sub(self.written) as usize);
        self.written += count as u64;
        count
    }

    /// Sends more of `bytes`, which come next in the stream, without taking any. Returns whether it
    /// did. It never sends their last, so no message arrives before its send could complete.
    pub fn lend<C: Carrier<Route = R>>(
        &mut self,
        outlet: &mut Outlet<'_, C>,
        store: &mut Store,
        bytes: &[u8],
    ) -> bool {
        self.book::<C>(store, outlet.now);
        let was_away = (self.lent_at.take()).is_some_and(|then| outlet.now - then > PROMPT_RETURN);
        let start = self.sent;
        if was_away || self.has_backlog() || bytes.len() <= (start - self.written) as usize + AHEAD
        {
            return false;
        }
        // A loss may need all of them copied, whatever the other links hold by then.
        let wanted = (start - self.written) as usize + AHEAD;
        if self.reserve(&mut store.pool, wanted) < wanted {
            return false;
        }
        let bytes = &bytes[wanted - AHEAD..wanted];
        while let rest = &bytes[(self.sent - start) as usize..]
            && (self.transmit_burst(outlet, store, true, rest)).is_some_and(|count| count > 0)
        {
        }
        self.lent_at = (self.sent > start).then_some(outlet.now);
        self.lent_at.is_some()
    }

    /// Whether any byte waits to be sent, for the first time or again.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.sent < self.written || !self.lost.is_empty()
    }

    /// Makes room for up to `wanted` more bytes, and returns for how many.
    #[inline]
    pub fn reserve(&mut self, pool: &mut RingPool, wanted: usize) -> usize {
        let held = self.held();
        let mut size = held.saturating_add(wanted);
        if size > GUARANTEED {
            let useful = self.window.min(2 * self.rails.limit());
            size = size.min(useful.max(GUARANTEED).next_power_of_two());
        }
        while !self.ring.reserve(pool, self.acked..self.written, size) {
            size = size.next_power_of_two() / 2 * usize::from(size > 1);
        }
        let room = wanted.min(self.ring.capacity() - held);
        self.is_full |= room < wanted;
        room
    }

    /// Appends bytes for which there is room.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) {
        self.ring.store(self.written, bytes);
        self.written += bytes.len() as u64;
    }

    /// Sends what the windows allow, lost bytes first, and returns whether that was anything. With
    /// `more` to be appended at once, it keeps back what would not fill a packet.
    #[inline]
    pub fn transmit<C: Carrier<Route = R>>(
        &mut self,
        outlet: &mut Outlet<'_, C>,
        store: &mut Store,
        more: bool,
    ) -> bool {
        self.book::<C>(store, outlet.now);
        let mut any = false;
        while self.has_backlog()
            && let Some(count) = self.transmit_burst(outlet, store, more, &[])
        {
            any |= count > 0;
        }
        any
    }

    /// Appends a few bytes and sends them as one more packet of the train on the first path, or
    /// returns false having appended nothing.
    #[inline(always)]
    pub fn send_at_once<C: Carrier<Route = R>>(
        &mut self,
        carrier: &mut C,
        header: impl FnOnce(u64) -> Header,
        parts: [&[u8]; 2],
    ) -> bool {
        let (position, len) = (self.written, parts[0].len() + parts[1].len());
        // Neither a backlog nor lent bytes.
        let is_clear = self.sent == position && self.lost.is_empty();
        let fits = is_clear
            && (position - self.acked) as usize + len <= self.ring.capacity().min(self.window);
        let may_overtake = self.may_overtake::<C>();
        let route = match self.rails.paths().first() {
            Some(path) if fits && path.takes_quietly(self.train.and(len), self.window) => {
                path.route
            }
            _ => return false,
        };
        let Some(body) = self.ring.store_unbroken(position, parts) else {
            return false;
        };
        let header = header(position);
        let head = header.as_bytes();
        let packet = Packet { head, body };
        let is_express = may_overtake && carrier.send_express(route, &[packet]);
        if !is_express && !carrier.send_short(route, packet) {
            return false;
        }
        self.train = self.train.and(len);
        self.written += len as u64;
        self.sent = self.written;
        self.note_way::<C>(is_express);
        true
    }

    /// Records the train, if there is one. That must come before anything else that is sent or
    /// acknowledged.
    #[inline]
    pub fn book<C: Carrier>(&mut self, store: &mut Store, now: Instant) {
        if runs_trains::<C>()
            && self.train.packets > 0
            && let Some(path) = self.rails.paths_mut().first_mut()
        {
            let train = core::mem::take(&mut self.train);
            let start = self.sent - train.len as u64;
            path.note_unasked(train);
            if !path.record(&mut store.segments, (start, train), false, now) {
                self.sent = start;
                path.pause(now);
            }
        }
    }

    /// Whether new bytes may be sent express.
    #[inline(always)]
    fn may_overtake<C: Carrier>(&self) -> bool {
        C::HAS_EXPRESS && self.acked >= self.plain_until
    }

    /// Notes which way the last bytes took.
    #[inline(always)]
    fn note_way<C: Carrier>(&mut self, is_express: bool) {
        if C::HAS_EXPRESS && !is_express {
            self.plain_until = self.plain_until.max(self.sent);
        }
    }

    /// Returns how many bytes went out, or `None` if no path would take any. New bytes come from
    /// the ring, unless some are `lent`.
    #[inline]
    fn transmit_burst<C: Carrier<Route = R>>(
        &mut self,
        outlet: &mut Outlet<'_, C>,
        store: &mut Store,
        more: bool,
        lent: &[u8],
    ) -> Option<usize> {
        let resending = self.lost.first();
        let Range { start, end } = match resending {
            Some(index) => store.segments[index].positions(),
            None => self.sent..self.acked + self.window as u64,
        };
        let at_hand = match lent.len() {
            0 => self.written,
            len => self.sent + len as u64,
        };
        let (start, end) = (start.max(self.acked), end.min(at_hand));
        let waiting = end.checked_sub(start).filter(|len| *len > 0)? as usize;
        let may_overtake = resending.is_none() && self.may_overtake::<C>();
        let path = self.rails.choose(waiting, self.window, outlet)?;
        let body = path.mtu.get() - HEADER;
        let mut bytes = match lent {
            [] => self.ring.piece(start..end),
            _ => &lent[..waiting],
        };
        let will_grow = resending.is_none() && (more || end < self.written) && start > self.acked;
        if will_grow && waiting < body {
            return None;
        }
        if bytes.len() > body {
            let room = path.room(self.window, outlet.now);
            let count = (room.div_ceil(body + OVERHEAD).min(MAX_BURST))
                .min(1.max(BURST_BYTES / path.mtu.get()));
            let whole = match resending.is_none() && (more || end < self.written) {
                true => bytes.len() / body * body,
                false => bytes.len(),
            };
            bytes = &bytes[..whole.min(count * body)];
        }
        let is_last = start + bytes.len() as u64 == self.written;
        // What is acknowledged by the end of a loan needs no copy.
        let ends_loan = !lent.is_empty() && waiting - bytes.len() < body;
        let is_urgent = resending.is_some() || self.is_full && is_last || ends_loan;
        let (route, mut is_express) = (path.route, false);
        let send = |carrier: &mut C, packets: &[Packet<'_>]| {
            is_express = may_overtake && carrier.send_express(route, packets);
            match is_express {
                true => packets.len(),
                false => carrier.send(route, packets),
            }
        };
        let taken = outlet.cut(path, (start, bytes), self.window, is_urgent, send);

        if resending.is_some() {
            store.resends.update(|count| *count += taken as u64);
        }

        let mut done = 0;
        for piece in bytes.chunks(body).take(taken) {
            let place = (start + done as u64, Train::of(piece.len()));
            if !path.record(&mut store.segments, place, resending.is_some(), outlet.now) {
                break;
            }
            done += piece.len();
        }
        if done < bytes.len() {
            path.pause(outlet.now);
        }
        self.advance(store, resending, start + done as u64);
        self.note_way::<C>(is_express);
        Some(done)
    }

    /// What comes before `position` has gone out, of new bytes or of the segment being resent.
    #[inline]
    fn advance(&mut self, store: &mut Store, resending: Option<u32>, position: u64) {
        let Some(index) = resending else {
            self.sent = position;
            return;
        };
        self.repaired = self.sent;
        let segment = &mut store.segments[index];
        (segment.start, segment.len) = (position, (segment.positions().end - position) as u32);
        if segment.len == 0 {
            self.lost.unlink(&mut store.segments, index);
            store.segments.remove(index);
        }
    }

    /// The receiver has every byte before `ack`, and the `runs` after it.
    #[inline]
    pub fn acknowledge(&mut self, store: &mut Store, ack: u64, runs: &[Run], now: Instant) {
        if ack > self.end() {
            return;
        }
        let in_order = runs.is_empty() && self.acked >= self.repaired;
        self.is_full &= ack <= self.acked;
        self.acked = self.acked.max(ack);
        self.sent = self.sent.max(ack);
        let acked = self.acked;
        let have_arrived = |positions: Range<u64>| {
            positions.end <= acked || {
                let after = runs.partition_point(|run| run.positions(ack).end < positions.end);
                let run = runs.get(after);
                run.is_some_and(|run| run.positions(ack).start <= positions.start)
            }
        };
        let segments = &mut store.segments;
        let mut cursor = self.lost.first();
        while let Some(index) = cursor {
            cursor = segments.next(index);
            if have_arrived(segments[index].positions()) {
                self.lost.unlink(segments, index);
                segments.remove(index);
            }
        }
        for path in self.rails.paths_mut() {
            path.settle(segments, have_arrived, in_order, now);
            path.find_losses(segments, &mut self.lost, now);
        }
        if self.is_idle() {
            self.ring.rest(&mut store.pool, acked);
        }
    }

    /// Takes note of an echo. It is an error if pings get through for long, and data does not.
    pub fn check_headway(&mut self, now: Instant) -> Result<()>
    where
        R: core::fmt::Display,
    {
        if self.stall.0 != self.acked || self.is_idle() {
            self.stall = (self.acked, Silence::new(now));
        }
        if self.stall.1.count(now, STALL_STEP) < STALL_LIMIT {
            return Ok(());
        }
        let path = &self.rails.paths()[0];
        let (route, size) = (path.route, path.mtu.get());
        Err(error!(
            PeerLost,
            "{route} answers pings, but for {STALL_LIMIT:?} has had none of our data, in packets \
             of up to {size} bytes; check the MTUs and firewalls on the way"
        ))
    }

    /// Gives up whatever is not acknowledged.
    pub fn release(&mut self, store: &mut Store) {
        self.acknowledge(store, self.end(), &[], Instant(0));
        if HAS_ROOM_FOR_CODE {
            self.ring.release(&mut store.pool);
        }
    }
}

impl<C: Carrier> Outlet<'_, C> {
    /// Cuts `bytes` into packets, and returns how many of those `send` got the carrier to take.
    #[inline]
    fn cut(
        &mut self,
        path: &mut Path<C::Route>,
        (start, bytes): (u64, &[u8]),
        window: usize,
        is_urgent: bool,
        send: impl FnOnce(&mut C, &[Packet<'_>]) -> usize,
    ) -> usize {
        let body = path.mtu.get() - HEADER;
        let count = bytes.len().div_ceil(body);
        let asks = path.should_ask(bytes.len() + count * OVERHEAD, window) || is_urgent;
        let header = |number: usize| {
            let kind = match asks && number + 1 == count {
                true => Kind::UrgentData,
                false => Kind::Data,
            };
            let (position, ack) = (start + (number * body) as u64, self.ack);
            self.stamp.header(kind, Place { position, ack })
        };
        if count == 1 {
            let header = header(0);
            let (head, body) = (header.as_bytes(), bytes);
            return send(self.carrier, &[Packet { head, body }]);
        }
        // `collect` would copy the whole array.
        let mut headers = heapless::Vec::<Header, MAX_BURST>::new();
        headers.extend((0..count).map(header));
        let mut packets = heapless::Vec::<Packet<'_>, MAX_BURST>::new();
        packets.extend(
            headers
                .iter()
                .zip(bytes.chunks(body))
                .map(|(header, body)| {
                    let head = header.as_bytes();
                    Packet { head, body }
                }),
        );
        send(self.carrier, &packets)
    }
}
