//! Ethernet frames that hold IP packets and UDP datagrams, for the devices that have no kernel to
//! make and check them.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
pub use smoltcp::wire::EthernetAddress;
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, EthernetRepr, IPV4_HEADER_LEN,
    IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr, Ipv6Packet, Ipv6Repr, UDP_HEADER_LEN,
    UdpPacket, UdpRepr,
};
use tagwire_core::datagram::Packet;

/// The identification of each IPv4 packet that is made here, and the flow label of each IPv6 one.
pub const MARK: u16 = 0x7477;
const HOP_LIMIT: u8 = 64;

/// The IP packet in a frame.
pub struct IpPacket<'a> {
    /// Its source, which a reply can be sent to.
    pub from: IpAddr,
    /// Its destination.
    pub to: IpAddr,
    pub(crate) protocol: IpProtocol,
    pub(crate) payload: &'a [u8],
}

/// The UDP datagram in an IP packet.
#[derive(Debug, PartialEq, Eq)]
pub struct Datagram<'a> {
    /// Its source.
    pub from: SocketAddr,
    /// Its destination.
    pub to: SocketAddr,
    /// What it carries.
    pub payload: &'a [u8],
}

/// Whether another host could have this address.
pub(crate) fn is_remote(address: IpAddr) -> bool {
    let is_odd = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.to_ipv4_mapped().is_some(),
    };
    !(is_odd || address.is_multicast() || address.is_unspecified() || address.is_loopback())
}

impl<'a> IpPacket<'a> {
    /// `None` for a frame that is damaged, or holds a fragment or no IP at all.
    #[inline]
    pub fn read(frame: &'a [u8]) -> Option<Self> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let packet = match frame.ethertype() {
            EthernetProtocol::Ipv4 => {
                let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
                let header = Ipv4Repr::parse(&packet, &checksums()).ok()?;
                let is_whole = !packet.more_frags() && packet.frag_offset() == 0;
                is_whole.then(|| Self {
                    from: header.src_addr.into(),
                    to: header.dst_addr.into(),
                    protocol: header.next_header,
                    payload: packet.payload(),
                })?
            }
            EthernetProtocol::Ipv6 => {
                let packet = Ipv6Packet::new_checked(frame.payload()).ok()?;
                let header = Ipv6Repr::parse(&packet).ok()?;
                Self {
                    from: header.src_addr.into(),
                    to: header.dst_addr.into(),
                    protocol: header.next_header,
                    payload: packet.payload(),
                }
            }
            _ => return None,
        };
        is_remote(packet.from).then_some(packet)
    }

    /// `None` unless it holds an undamaged datagram.
    #[inline]
    pub fn datagram(&self) -> Option<Datagram<'a>> {
        let udp = UdpPacket::new_checked(self.payload).ok()?;
        // Only IPv4 lets a sender leave the checksum out.
        if self.protocol != IpProtocol::Udp || (self.from.is_ipv6() && udp.checksum() == 0) {
            return None;
        }
        let ports = UdpRepr::parse(&udp, &self.from.into(), &self.to.into(), &checksums()).ok()?;
        Some(Datagram {
            from: (self.from, ports.src_port).into(),
            to: (self.to, ports.dst_port).into(),
            payload: udp.payload(),
        })
    }
}

/// The addresses in the frames from us to one host.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    link: Link,
    ends: Ends,
}

/// Our IP address, and the host's.
#[derive(Clone, Copy, Debug)]
enum Ends {
    V4(Ipv4Addr, Ipv4Addr),
    V6(Ipv6Addr, Ipv6Addr),
}

/// The hardware addresses in a frame.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// Ours.
    pub from: EthernetAddress,
    /// That of the host, or of the router that leads to it.
    pub to: EthernetAddress,
}

impl Link {
    /// Writes the header of `frame`, and returns the rest.
    #[inline]
    pub(crate) fn write(self, frame: &mut [u8], ethertype: EthernetProtocol) -> &mut [u8] {
        let header = EthernetRepr {
            src_addr: self.from,
            dst_addr: self.to,
            ethertype,
        };
        header.emit(&mut EthernetFrame::new_unchecked(&mut *frame));
        &mut frame[ETHERNET_HEADER_LEN..]
    }
}

impl Way {
    /// `None` if the two addresses are not of one family.
    pub fn new(link: Link, from: IpAddr, to: IpAddr) -> Option<Self> {
        let ends = match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => Ends::V4(from, to),
            (IpAddr::V6(from), IpAddr::V6(to)) => Ends::V6(from, to),
            _ => return None,
        };
        Some(Self { link, ends })
    }

    #[cfg(feature = "virtio")]
    pub(crate) fn v4(link: Link, from: Ipv4Addr, to: Ipv4Addr) -> Self {
        let ends = Ends::V4(from, to);
        Self { link, ends }
    }

    /// The length of a frame whose IP packet carries `len` bytes.
    #[inline]
    pub(crate) fn ip_frame_len(&self, len: usize) -> usize {
        let header = match self.ends {
            Ends::V4(..) => IPV4_HEADER_LEN,
            Ends::V6(..) => IPV6_HEADER_LEN,
        };
        ETHERNET_HEADER_LEN + header + len
    }

    /// The length of the frame for `packet`.
    #[inline]
    pub fn frame_len(&self, packet: Packet<'_>) -> usize {
        self.ip_frame_len(UDP_HEADER_LEN + packet.size())
    }

    /// Writes the headers of a frame of [`ip_frame_len`](Self::ip_frame_len), and returns the rest.
    #[inline]
    pub(crate) fn write_ip<'a>(&self, frame: &'a mut [u8], protocol: IpProtocol) -> &'a mut [u8] {
        let headers = self.ip_frame_len(0);
        let payload_len = frame.len() - headers;
        match self.ends {
            Ends::V4(src_addr, dst_addr) => {
                let header = Ipv4Repr {
                    src_addr,
                    dst_addr,
                    next_header: protocol,
                    payload_len,
                    hop_limit: HOP_LIMIT,
                };
                let bytes = self.link.write(frame, EthernetProtocol::Ipv4);
                let mut packet = Ipv4Packet::new_unchecked(bytes);
                header.emit(&mut packet, &ChecksumCapabilities::ignored());
                packet.set_ident(MARK);
                packet.fill_checksum();
            }
            Ends::V6(src_addr, dst_addr) => {
                let header = Ipv6Repr {
                    src_addr,
                    dst_addr,
                    next_header: protocol,
                    payload_len,
                    hop_limit: HOP_LIMIT,
                };
                let bytes = self.link.write(frame, EthernetProtocol::Ipv6);
                let mut packet = Ipv6Packet::new_unchecked(bytes);
                header.emit(&mut packet);
                packet.set_flow_label(MARK.into());
            }
        }
        &mut frame[headers..]
    }

    /// Makes `frame`, which has the [length](Self::frame_len) for it, a datagram of `packet` from
    /// the first port to the second.
    #[inline]
    pub fn write(&self, frame: &mut [u8], [src_port, dst_port]: [u16; 2], packet: Packet<'_>) {
        let (from, to) = match self.ends {
            Ends::V4(from, to) => (from.into(), to.into()),
            Ends::V6(from, to) => (from.into(), to.into()),
        };
        let udp = &mut UdpPacket::new_unchecked(self.write_ip(frame, IpProtocol::Udp));
        let fill = |payload: &mut [u8]| _ = packet.gather(payload);
        UdpRepr { src_port, dst_port }.emit(udp, &from, &to, packet.size(), fill, &checksums());
    }
}

/// No card does any of them for us.
fn checksums() -> ChecksumCapabilities {
    ChecksumCapabilities::default()
}
