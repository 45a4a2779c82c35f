//! One UDP port on a card that is ours alone.

use core::net::{Ipv4Addr, SocketAddr};
use core::time::Duration;

use smoltcp::wire::{ArpOperation, EthernetAddress};
use tagwire_core::Instant;
use tagwire_core::datagram::{Capacity, Fault, Inbox, MIN_MTU, Packet};

use super::neighbours::Neighbours;
use super::station::{Heard, Icmp, MAX_ICMP_DATA, OVERHEAD, Party, Station};
use crate::udp::Socket;

/// The card raises no interrupt, so a sleeper looks this often.
const NAP: Duration = Duration::from_millis(1);

/// Moves Ethernet frames.
pub trait Card: Send {
    /// How many frames can wait for [`receive`](Self::receive).
    const DEPTH: usize;

    /// Its hardware address.
    fn mac(&self) -> EthernetAddress;

    /// Sends the `len` bytes that `fill` writes, or returns false if there is no room.
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool;

    /// Lends the next frame to `take`.
    fn receive<R>(&mut self, take: impl FnOnce(&[u8]) -> R) -> Option<R>;

    /// Whether there is one.
    fn has_frames(&self) -> bool;
}

/// What a frame asks of us, kept until the card has the frame back.
#[expect(clippy::large_enum_variant, reason = "one at a time, on the stack")]
enum Reply {
    Arp,
    Icmp(Icmp, heapless::Vec<u8, MAX_ICMP_DATA>),
}

/// See the module.
pub struct CardSocket<C> {
    card: C,
    station: Station,
    neighbours: Neighbours,
    longest_received: usize,
    /// The least that any router has asked for.
    longest_sent: usize,
    /// A destination that we had no gateway for, still to be reported.
    unroutable: Option<SocketAddr>,
    now: Instant,
}

impl<C: Card> CardSocket<C> {
    pub(super) fn new(card: C, station: Station, mtu: usize, now: Instant) -> Self {
        Self {
            card,
            station,
            neighbours: Neighbours::default(),
            longest_received: mtu - OVERHEAD,
            longest_sent: mtu - OVERHEAD,
            unroutable: None,
            now,
        }
    }

    /// Corrects the neighbours that know our address from an earlier boot with another card.
    pub(super) fn announce(&mut self) {
        self.ask_for(self.station.subnet.address());
    }

    fn ask_for(&mut self, address: Ipv4Addr) {
        let mac = EthernetAddress::BROADCAST;
        (self.station).send_arp(
            &mut self.card,
            ArpOperation::Request,
            Party { mac, address },
        );
    }

    fn resolve(&mut self, address: Ipv4Addr) -> Option<EthernetAddress> {
        let (known, ask) = self.neighbours.look_up(address, self.now);
        if ask {
            self.ask_for(address);
        }
        known
    }

    /// Acts on the next frame, and returns whether there was one.
    fn take_frame(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        let taken = self.card.receive(|frame| {
            let (from, heard) = self.station.read(frame)?;
            if let Some(neighbour) = self.station.next_hop(from.address) {
                self.neighbours.learn(neighbour, from.mac, self.now);
            }
            let reply = match heard {
                Heard::Datagram(port, payload) => {
                    inbox.packet((from.address, port).into(), Packet::whole(payload));
                    return None;
                }
                Heard::Returned {
                    to,
                    fault,
                    mtu,
                    quotes,
                } => {
                    if fault == Fault::TooBig {
                        let fits = usize::from(mtu).saturating_sub(OVERHEAD).max(MIN_MTU);
                        self.longest_sent = self.longest_sent.min(fits);
                    }
                    inbox.fault(to.into(), fault, Some(quotes));
                    return None;
                }
                Heard::Neighbour { asks } => asks.then_some(Reply::Arp)?,
                Heard::Ping(id, data) => Reply::Icmp(Icmp::EchoReply(id), data.try_into().ok()?),
                // This is how the peers of an earlier boot learn that it is over.
                Heard::Stray(packet) => {
                    let start = packet.iter().copied().take(MAX_ICMP_DATA);
                    Reply::Icmp(Icmp::PortUnreachable, start.collect())
                }
            };
            Some((from, reply))
        });
        let (station, card) = (&self.station, &mut self.card);
        match &taken {
            Some(Some((to, Reply::Arp))) => _ = station.send_arp(card, ArpOperation::Reply, *to),
            Some(Some((to, Reply::Icmp(kind, data)))) => {
                _ = station.send_icmp(card, *to, *kind, data)
            }
            _ => {}
        }
        taken.is_some()
    }
}

impl<C: Card> Socket for CardSocket<C> {
    fn port(&self) -> u16 {
        self.station.port
    }

    fn capacity(&self) -> Capacity {
        Capacity {
            packet: self.longest_received,
            queue: C::DEPTH * self.longest_received,
        }
    }

    fn mtu(&mut self, _to: SocketAddr) -> usize {
        self.longest_sent
    }

    fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> usize {
        let way = match to {
            SocketAddr::V4(to) => self.station.next_hop(*to.ip()).map(|hop| (*to.ip(), hop)),
            SocketAddr::V6(_) => None,
        };
        let Some((address, hop)) = way else {
            self.unroutable = Some(to);
            return packets.len();
        };
        // Until the neighbour has answered, its packets are lost, and sent again like any others.
        let Some(mac) = self.resolve(hop) else {
            return packets.len();
        };
        let (party, card) = (Party { mac, address }, &mut self.card);
        let sent = |packet: &&Packet<'_>| self.station.send_udp(card, party, to.port(), **packet);
        packets.iter().take_while(sent).count()
    }

    fn receive(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        let unroutable = self.unroutable.take();
        if let Some(to) = unroutable {
            inbox.fault(to, Fault::Unreachable, None);
        }
        let frames = (0..C::DEPTH / 2).take_while(|_| self.take_frame(inbox));
        frames.count() > 0 || unroutable.is_some()
    }

    fn tick(&mut self, now: Instant) {
        self.now = now;
    }

    fn arm(&mut self) -> Option<Instant> {
        (!self.card.has_frames() && self.unroutable.is_none()).then_some(self.now + NAP)
    }
}
