//! What happens to packets, faults and the manager's events as they come in.
//!
//! The carrier is busy receiving meanwhile, so whatever must be sent waits for the end of the poll.

use core::fmt::Display;

use zerocopy::{FromBytes, IntoBytes};

use super::stream::Stream;
use super::wire::{HEADER, Header, Kind, Offer};
use super::{Echo, Protocol};
use crate::datagram::manager::gone;
use crate::datagram::{Event, Fault, Inbox, MIN_MTU, Packet};
use crate::device::{Link, Sink};
use crate::handshake::Refusal;
use crate::memory::try_push;
use crate::{Address, Error, ErrorKind, Instant, Result};

pub struct Arrivals<'a, R> {
    pub protocol: &'a mut Protocol<R>,
    pub sink: &'a mut dyn Sink,
    /// Read when the first thing arrives, as most polls find nothing.
    pub now: Option<Instant>,
}

impl<R: Copy + Eq + Display> Inbox<R> for Arrivals<'_, R> {
    #[inline]
    fn packet(&mut self, from: R, packet: Packet<'_>) {
        if let Ok((header, head)) = Header::read_from_prefix(packet.head)
            && let Some(kind) = Kind::of(header.kind)
        {
            let body = packet.body;
            self.take_stream_packet(from, kind, &header, Packet { head, body });
        } else {
            self.take_other_packet(from, packet);
        }
    }

    #[cold]
    fn fault(&mut self, route: R, fault: Fault, quotes: Option<&[u8]>) {
        let now = self.now();
        let protocol = &mut *self.protocol;
        let header = quotes.and_then(|quoted| Header::read_from_prefix(quoted).ok());
        let header = header.map(|(header, _)| header);
        let header = header.filter(|header| Kind::of(header.kind).is_some());
        if header.is_none() {
            protocol.manager.fault(now, route, fault, quotes);
        }
        if header.is_some() || quotes.is_none() {
            for link in protocol.links.table.numbers() {
                let Some(stream) = protocol.links.open(link) else {
                    continue;
                };
                if header.is_none_or(|header| stream.has_sent(&header)) {
                    if stream.take_fault(&mut protocol.store, route, fault, now) {
                        protocol.fail(link, gone(route));
                    } else {
                        protocol.links.touched.insert(link);
                    }
                }
            }
        }
        self.take_events();
    }
}

impl<R: Copy + Eq + Display> Arrivals<'_, R> {
    #[inline]
    pub fn now(&mut self) -> Instant {
        *self.now.get_or_insert_with(|| self.protocol.platform.now())
    }

    #[inline]
    fn take_stream_packet(&mut self, from: R, kind: Kind, header: &Header, rest: Packet<'_>) {
        let now = self.now();
        let Protocol { links, store, .. } = self.protocol;
        let link = links.of_wire_number(header.link());
        let Some((peer, entry)) = links.table.live(link) else {
            return;
        };
        let Some(stream) = &mut entry.stream else {
            return;
        };
        let Some(place) = stream.verify(header) else {
            return;
        };
        self.protocol.manager.heard(entry.connection);
        if let Kind::Data | Kind::UrgentData = kind {
            let deliver = |bytes: &[u8]| _ = self.sink.receive(peer, bytes);
            stream.take_data(store, place, rest, now, deliver);
            stream.owe_ack(from, kind == Kind::UrgentData, now);
            if kind == Kind::UrgentData {
                store.share.count(&mut entry.counted_in);
            }
        } else if let Some(body) = rest.gather(&mut [0; MIN_MTU])
            && let Some(ping) = stream.take_status(store, kind, place, body, now)
        {
            // Without memory, it is as if the ping were lost.
            _ = try_push(&mut self.protocol.echoes, Echo { link, from, ping });
        } else if kind == Kind::Echo
            && let Err(error) = stream.sender.check_headway(now)
        {
            links.fail(link, error, self.protocol.queue_packets);
        }
        links.touched.insert(link);
    }

    #[cold]
    fn take_other_packet(&mut self, from: R, packet: Packet<'_>) {
        let mut buffer = [0; MIN_MTU];
        let start = packet.head.iter().chain(packet.body).take(MIN_MTU);
        buffer
            .iter_mut()
            .zip(start)
            .for_each(|(to, byte)| *to = *byte);
        // The carrier may have cut the packet inside its header.
        if packet.size() >= HEADER && Kind::of(buffer[0]).is_some() {
            let (head, body) = (
                &buffer[..HEADER],
                &packet.body[HEADER - packet.head.len()..],
            );
            return self.packet(from, Packet { head, body });
        }
        if let Some(message) = buffer.get(..packet.size()) {
            let now = self.now();
            self.protocol.manager.receive(now, from, message);
            self.take_events();
        }
    }

    pub fn take_events(&mut self) {
        while let Some(event) = self.protocol.manager.next_event() {
            match event {
                Event::Requested {
                    link: connection,
                    caller,
                    route,
                    private,
                    key,
                    ..
                } => {
                    if let Err(refusal) = self.admit(connection, &caller, route, &private, key) {
                        let now = self.now();
                        self.protocol.manager.refuse(now, connection, refusal);
                    }
                }
                Event::Accepted {
                    link: connection,
                    route,
                    private,
                    key,
                } => {
                    if let Some(link) = self.protocol.links.of_connection(connection) {
                        match self.open(link, route, &private, key, true) {
                            Ok(()) => self.protocol.links.table.connected(link, self.sink),
                            Err(error) => self.protocol.fail(link, error),
                        }
                    }
                }
                Event::Lost {
                    link: connection,
                    error,
                } => {
                    if let Some(link) = self.protocol.links.of_connection(connection) {
                        self.protocol.fail(link, error);
                    }
                }
                Event::Acknowledged { .. } => {}
            }
        }
    }

    fn admit(
        &mut self,
        connection: Link,
        caller: &Address,
        route: R,
        offer: &[u8],
        key: [u8; 16],
    ) -> Result<(), Refusal> {
        let links = &mut self.protocol.links;
        let link = links.insert(None, caller)?;
        // The endpoint is asked last, since its yes is final.
        let verdict = (links.attach(link, connection))
            .and_then(|()| self.open(link, route, offer, key, false))
            .map_err(Refusal::from)
            .and_then(|()| self.protocol.links.table.accept(link, caller, self.sink));
        let now = self.now();
        let protocol = &mut *self.protocol;
        verdict.inspect_err(|_| _ = protocol.links.remove(link))?;
        let offer = protocol.offer(link);
        if let Err(error) = protocol.manager.accept(now, connection, offer.as_bytes()) {
            protocol.fail(link, error);
        }
        Ok(())
    }

    fn open(
        &mut self,
        link: Link,
        route: R,
        offer: &[u8],
        key: [u8; 16],
        is_caller: bool,
    ) -> Result<()> {
        let offer = Offer::read_from_bytes(offer)
            .map_err(|_| Error::new(ErrorKind::Protocol, "the peer's offer is malformed"))?;
        let links = &mut self.protocol.links;
        let stream = Stream::new(route, key, is_caller, links.wire_number(link), &offer)?;
        links.touched.insert(link);
        links.table[link].stream = Some(stream);
        Ok(())
    }
}
