//! Asks the kernel how it would send a packet, so that ours go the same way.

use std::net::IpAddr;

use tagwire_core::{Result, error};
use tagwire_devices::ethernet::{EthernetAddress, Link, Way};
use tagwire_devices::ip::Network;
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::netlink::{LINK_HEADER, Netlink, attribute};
use zerocopy::IntoBytes;

/// The length of `rtmsg`, and of `ndmsg`.
const HEADER: usize = 12;
const IFLA_XDP_ATTACHED: u16 = 2;
/// A gateway of the other family, and a tunnel's header.
const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;

/// A network interface, as it was when the device opened.
pub struct Card {
    pub name: String,
    pub index: u32,
    pub mtu: usize,
    /// How many receive queues it could have.
    pub queues: u32,
    pub is_ethernet: bool,
    pub is_veth: bool,
    pub has_program: bool,
}

pub struct Routing {
    netlink: Netlink,
    /// That of the endpoint's first address.
    pub card: Card,
    /// Those of the endpoint's addresses that the card has.
    pub addresses: Vec<IpAddr>,
    /// The address that the socket is bound to, unless that is a wildcard.
    source: Option<IpAddr>,
}

impl Routing {
    pub fn open(network: &Network) -> Result<Self> {
        // An alias such as `eth0:1` names its interface too.
        let name_of = |address| network.interface_of(address)?.name.split(':').next();
        let name = network.addresses().find_map(name_of).unwrap_or_default();
        let mut netlink = Netlink::open().or_explain("open a netlink socket")?;
        let by_name = [(libc::IFLA_IFNAME, name.as_bytes())];
        let link = netlink.get(libc::RTM_GETLINK, &[0; LINK_HEADER], &by_name);
        let card = Card::read(name, link.or_explain(format_args!("look {name} up"))?);
        let card = card.ok_or_else(|| error!(System, "the kernel tells too little of {name}"))?;
        let addresses = network.addresses().filter(|it| name_of(*it) == Some(name));
        let bound = network.bind_addresses().first().copied();
        Ok(Self {
            netlink,
            card,
            addresses: addresses.collect(),
            source: bound.filter(|it| !it.is_unspecified()),
        })
    }

    /// `None` unless the route is a plain one through our card, to a neighbour that is known.
    #[cold]
    pub fn way_to(&mut self, host: IpAddr) -> Option<Way> {
        let (source, neighbour) = self.route_to(host)?;
        let (from, to) = (self.own_address()?, self.address_of(neighbour)?);
        Way::new(Link { from, to }, source, host)
    }

    /// The address to send from, and the neighbour to send to.
    fn route_to(&mut self, host: IpAddr) -> Option<(IpAddr, IpAddr)> {
        let (to, from) = (Octets::of(host), self.source.map(Octets::of));
        let from = from.as_ref().map_or(&[][..], Octets::bytes);
        let mut header = [0; HEADER];
        let lengths = [to.bytes(), from].map(|bytes| 8 * bytes.len() as u8);
        header[..3].copy_from_slice(&[family(host), lengths[0], lengths[1]]);
        let question = [(libc::RTA_DST, to.bytes()), (libc::RTA_SRC, from)];
        let question = &question[..1 + usize::from(!from.is_empty())];
        let route = self
            .netlink
            .get(libc::RTM_GETROUTE, &header, question)
            .ok()?;
        let (&[_, _, _, _, _, _, _, kind, ..], route) = route.split_first_chunk::<HEADER>()?;
        let is_plain = kind == libc::RTN_UNICAST
            && number(route, libc::RTA_OIF) == Some(self.card.index)
            && attribute(route, RTA_VIA)
                .or(attribute(route, RTA_ENCAP))
                .is_none();
        let source = self.source.or_else(|| ip(route, libc::RTA_PREFSRC))?;
        is_plain.then(|| (source, ip(route, libc::RTA_GATEWAY).unwrap_or(host)))
    }

    /// The kernel gives a neighbour's hardware address only while it would use it.
    fn address_of(&mut self, neighbour: IpAddr) -> Option<EthernetAddress> {
        let header = [
            u32::from_ne_bytes([family(neighbour), 0, 0, 0]),
            self.card.index,
            0,
        ];
        let octets = Octets::of(neighbour);
        let question = [(libc::NDA_DST, octets.bytes())];
        let entry = (self.netlink).get(libc::RTM_GETNEIGH, header.as_bytes(), &question);
        hardware_address(entry.ok()?.get(HEADER..)?, libc::NDA_LLADDR)
    }

    fn own_address(&mut self) -> Option<EthernetAddress> {
        let header = [0, self.card.index, 0, 0];
        let link = self.netlink.get(libc::RTM_GETLINK, header.as_bytes(), &[]);
        hardware_address(link.ok()?.get(LINK_HEADER..)?, libc::IFLA_ADDRESS)
    }
}

impl Card {
    fn read(name: &str, link: &[u8]) -> Option<Self> {
        let (&[_, _, a, b, c, d, e, f, ..], link) = link.split_first_chunk::<LINK_HEADER>()?;
        let nested = |outer, inner| attribute(attribute(link, outer)?, inner);
        Some(Self {
            name: name.into(),
            index: u32::from_ne_bytes([c, d, e, f]),
            mtu: number(link, libc::IFLA_MTU)? as usize,
            queues: number(link, libc::IFLA_NUM_RX_QUEUES).unwrap_or(1),
            is_ethernet: u16::from_ne_bytes([a, b]) == libc::ARPHRD_ETHER,
            is_veth: nested(libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND) == Some(b"veth\0"),
            has_program: nested(libc::IFLA_XDP, IFLA_XDP_ATTACHED).is_some_and(|it| it != [0]),
        })
    }
}

/// An IP address as it is sent.
pub enum Octets {
    V4([u8; 4]),
    V6([u8; 16]),
}

impl Octets {
    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::V4(address.octets()),
            IpAddr::V6(address) => Self::V6(address.octets()),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::V4(bytes) => bytes,
            Self::V6(bytes) => bytes,
        }
    }
}

fn family(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(_) => libc::AF_INET as u8,
        IpAddr::V6(_) => libc::AF_INET6 as u8,
    }
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_ne_bytes(
        attribute(attributes, kind)?.try_into().ok()?,
    ))
}

fn ip(attributes: &[u8], kind: u16) -> Option<IpAddr> {
    let bytes = attribute(attributes, kind)?;
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn hardware_address(attributes: &[u8], kind: u16) -> Option<EthernetAddress> {
    Some(EthernetAddress(
        attribute(attributes, kind)?.try_into().ok()?,
    ))
}
