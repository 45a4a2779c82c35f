//! The frames that one station on an Ethernet reads and writes: ARP, and UDP and ICMP over IPv4.

use core::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame,
    EthernetProtocol, IPV4_HEADER_LEN, Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet,
    IpProtocol, Ipv4Cidr, Ipv4Packet, UDP_HEADER_LEN, UdpPacket,
};
use tagwire_core::datagram::{Fault, Packet};

use super::socket::Card;
use crate::ethernet::{IpPacket, Link, Way, is_remote};

/// What an IP packet holds besides a UDP payload.
pub const OVERHEAD: usize = IPV4_HEADER_LEN + UDP_HEADER_LEN;
const ICMP_HEADER_LEN: usize = 8;
/// The most that an ICMP message of ours holds after its header, which every network can carry.
pub const MAX_ICMP_DATA: usize = 576 - IPV4_HEADER_LEN - ICMP_HEADER_LEN;

/// Who we are on the network.
pub struct Station {
    pub mac: EthernetAddress,
    pub subnet: Ipv4Cidr,
    pub gateway: Option<Ipv4Addr>,
    pub port: u16,
}

/// The sender of a frame, or its receiver. The hardware address may be a router's.
#[derive(Clone, Copy)]
pub struct Party {
    pub mac: EthernetAddress,
    pub address: Ipv4Addr,
}

/// What a frame for us says.
pub enum Heard<'a> {
    /// An ARP request for our address, a reply or an announcement.
    Neighbour { asks: bool },
    /// A UDP payload for our port, and the sender's port.
    Datagram(u16, &'a [u8]),
    /// A UDP packet for another port, from its IP header on.
    Stray(&'a [u8]),
    /// The identifier and number of an ICMP echo request, and its data.
    Ping([u8; 4], &'a [u8]),
    /// A datagram of ours did not arrive.
    Returned {
        to: SocketAddrV4,
        fault: Fault,
        /// What the path takes, for [`Fault::TooBig`].
        mtu: u16,
        quotes: &'a [u8],
    },
}

/// The ICMP messages that we send.
#[derive(Clone, Copy)]
pub enum Icmp {
    EchoReply([u8; 4]),
    PortUnreachable,
}

impl Station {
    /// The neighbour that leads to `address`.
    pub fn next_hop(&self, address: Ipv4Addr) -> Option<Ipv4Addr> {
        let is_near = self.subnet.contains_addr(&address);
        is_near.then_some(address).or(self.gateway)
    }

    /// `None` for a frame that is damaged, or of no concern to us.
    pub fn read<'a>(&self, bytes: &'a [u8]) -> Option<(Party, Heard<'a>)> {
        let frame = EthernetFrame::new_checked(bytes).ok()?;
        let (from, heard) = match frame.ethertype() {
            EthernetProtocol::Arp => self.read_arp(frame.payload())?,
            EthernetProtocol::Ipv4 if frame.dst_addr() == self.mac => {
                self.read_ip(frame.src_addr(), bytes)?
            }
            _ => return None,
        };
        (from.mac.is_unicast() && is_remote(from.address.into())).then_some((from, heard))
    }

    fn read_arp(&self, bytes: &[u8]) -> Option<(Party, Heard<'static>)> {
        let ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: mac,
            source_protocol_addr: address,
            target_protocol_addr: target,
            ..
        } = ArpRepr::parse(&ArpPacket::new_checked(bytes).ok()?).ok()?
        else {
            return None;
        };
        let is_ours = target == self.subnet.address();
        let asks = is_ours && operation == ArpOperation::Request;
        (is_ours || target == address)
            .then_some((Party { mac, address }, Heard::Neighbour { asks }))
    }

    fn read_ip<'a>(&self, mac: EthernetAddress, frame: &'a [u8]) -> Option<(Party, Heard<'a>)> {
        let packet = IpPacket::read(frame).filter(|it| it.to == self.subnet.address())?;
        let IpAddr::V4(address) = packet.from else {
            return None;
        };
        let heard = match packet.protocol {
            IpProtocol::Udp => match packet.datagram()? {
                udp if udp.to.port() != self.port => Heard::Stray(&frame[ETHERNET_HEADER_LEN..]),
                udp => Heard::Datagram(udp.from.port(), udp.payload),
            },
            IpProtocol::Icmp => self.read_icmp(packet.payload)?,
            _ => return None,
        };
        Some((Party { mac, address }, heard))
    }

    fn read_icmp<'a>(&self, bytes: &'a [u8]) -> Option<Heard<'a>> {
        let packet = Icmpv4Packet::new_checked(bytes).ok();
        let packet = packet.filter(Icmpv4Packet::verify_checksum)?;
        let (&[_, _, _, _, rest @ ..], data) = bytes.split_first_chunk::<ICMP_HEADER_LEN>()?;
        let fault = match (packet.msg_type(), packet.msg_code().into()) {
            (Icmpv4Message::EchoRequest, _) => return Some(Heard::Ping(rest, data)),
            (Icmpv4Message::DstUnreachable, Icmpv4DstUnreachable::PortUnreachable) => Fault::Gone,
            (Icmpv4Message::DstUnreachable, Icmpv4DstUnreachable::FragRequired) => Fault::TooBig,
            (Icmpv4Message::DstUnreachable, _) => Fault::Unreachable,
            _ => return None,
        };
        // The quoted packet is cut short, so smoltcp's own checks of its lengths would fail.
        let ip = Ipv4Packet::new_unchecked(data.get(..IPV4_HEADER_LEN)?);
        let (udp, quotes) =
            (data.get(ip.header_len().into()..)?).split_at_checked(UDP_HEADER_LEN)?;
        let udp = UdpPacket::new_unchecked(udp);
        let sender = (ip.next_header(), ip.src_addr(), udp.src_port());
        (sender == (IpProtocol::Udp, self.subnet.address(), self.port)).then(|| Heard::Returned {
            to: SocketAddrV4::new(ip.dst_addr(), udp.dst_port()),
            fault,
            mtu: u16::from_be_bytes([rest[2], rest[3]]),
            quotes,
        })
    }

    /// Like the other senders, returns whether the card had room.
    pub fn send_arp(&self, card: &mut impl Card, operation: ArpOperation, to: Party) -> bool {
        let arp = ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: self.mac,
            source_protocol_addr: self.subnet.address(),
            target_hardware_addr: to.mac,
            target_protocol_addr: to.address,
        };
        card.send(ETHERNET_HEADER_LEN + arp.buffer_len(), |frame| {
            let bytes = self.link_to(to).write(frame, EthernetProtocol::Arp);
            arp.emit(&mut ArpPacket::new_unchecked(bytes));
        })
    }

    pub fn send_udp(&self, card: &mut impl Card, to: Party, port: u16, packet: Packet<'_>) -> bool {
        let way = self.way_to(to);
        card.send(way.frame_len(packet), |frame| {
            way.write(frame, [self.port, port], packet);
        })
    }

    pub fn send_icmp(&self, card: &mut impl Card, to: Party, kind: Icmp, data: &[u8]) -> bool {
        let (kind, code, rest) = match kind {
            Icmp::EchoReply(rest) => (Icmpv4Message::EchoReply, 0, rest),
            Icmp::PortUnreachable => {
                let code = Icmpv4DstUnreachable::PortUnreachable.into();
                (Icmpv4Message::DstUnreachable, code, [0; 4])
            }
        };
        let way = self.way_to(to);
        card.send(way.ip_frame_len(ICMP_HEADER_LEN + data.len()), |frame| {
            let bytes = way.write_ip(frame, IpProtocol::Icmp);
            bytes[ICMP_HEADER_LEN - rest.len()..ICMP_HEADER_LEN].copy_from_slice(&rest);
            bytes[ICMP_HEADER_LEN..].copy_from_slice(data);
            let mut icmp = Icmpv4Packet::new_unchecked(bytes);
            icmp.set_msg_type(kind);
            icmp.set_msg_code(code);
            icmp.fill_checksum();
        })
    }

    fn link_to(&self, to: Party) -> Link {
        let (from, to) = (self.mac, to.mac);
        Link { from, to }
    }

    fn way_to(&self, to: Party) -> Way {
        Way::v4(self.link_to(to), self.subnet.address(), to.address)
    }
}
