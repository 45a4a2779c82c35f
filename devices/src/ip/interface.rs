//! One address of a network interface, and the ways in which a user can name it.

use alloc::string::String;
use core::fmt;
use core::net::IpAddr;

/// How the bridges of container and virtual machine managers are named. Every host gives its own
/// the same address, so they seldom lead to another host.
const PRIVATE_BRIDGES: [&str; 8] = [
    "docker", "br-", "virbr", "podman", "cni", "lxcbr", "lxdbr", "vboxnet",
];

/// An address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// Its address.
    pub address: IpAddr,
    /// How many leading bits of the address name its subnet.
    pub prefix: u8,
    /// Whether it has a carrier.
    pub running: bool,
}

/// How likely an interface is to lead to another host, as far as the system can tell.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// It is a card, has the default route, or nothing is known of it.
    Outward,
    /// It is a bridge or a tunnel, or leads to another network namespace.
    Virtual,
    /// It ends on this host.
    DeadEnd,
}

impl Interface {
    /// Whether `address` lies on its subnet.
    pub fn reaches(&self, address: IpAddr) -> bool {
        subnet(address, self.prefix) == self.subnet()
    }

    /// Sorts IPv4 before IPv6, then by number.
    pub(super) fn subnet(&self) -> (bool, u128) {
        subnet(self.address, self.prefix)
    }

    /// Whether it is unlikely to lead to another host.
    pub(super) fn looks_like_dead_end(&self) -> bool {
        let self_assigned = matches!(self.address, IpAddr::V4(address) if address.is_link_local());
        let bridge = |start: &&str| self.name.starts_with(start);
        !self.running || self_assigned || PRIVATE_BRIDGES.iter().any(bridge)
    }

    /// A link-local IPv6 address means nothing without a scope, which a route cannot carry.
    pub(super) fn needs_scope(&self) -> bool {
        matches!(self.address, IpAddr::V6(address) if address.is_unicast_link_local())
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.name, self.address, self.prefix)
    }
}

fn subnet(address: IpAddr, prefix: u8) -> (bool, u128) {
    let bits = match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    };
    let host_part = u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
    (address.is_ipv6(), bits & !host_part)
}

/// An item of `TAGWIRE_INTERFACES` or `TAGWIRE_RAILS`.
#[derive(Clone, Copy)]
pub(super) enum Pattern<'a> {
    Name(&'a str),
    NameStart(&'a str),
    Address(IpAddr),
    Subnet(IpAddr, u8),
}

impl<'a> Pattern<'a> {
    pub fn parse(item: &'a str) -> Option<Self> {
        let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        if let Some((base, prefix)) = item.split_once('/') {
            let (base, prefix) = (address(base)?, prefix.parse().ok()?);
            let longest = if base.is_ipv4() { 32 } else { 128 };
            return (prefix <= longest).then_some(Self::Subnet(base, prefix));
        }
        Some(match (address(item), item.strip_suffix('*')) {
            (Some(address), _) => Self::Address(address),
            (None, Some(start)) => Self::NameStart(start),
            (None, None) => Self::Name(item),
        })
    }

    /// The address of `interface` that this names, if any.
    pub fn pick(self, interface: &Interface) -> Option<IpAddr> {
        let named =
            |name: Option<&str>, wanted| name.is_some_and(|n| n.eq_ignore_ascii_case(wanted));
        let matches = match self {
            // A loopback interface answers on its whole subnet.
            Self::Address(address) if address.is_loopback() && interface.reaches(address) => {
                return Some(address);
            }
            Self::Address(address) => address == interface.address,
            Self::Subnet(base, prefix) => subnet(base, prefix) == subnet(interface.address, prefix),
            // Scripts say `lo` on every system, and illumos calls it `lo0`.
            Self::Name("lo") => interface.address.is_loopback(),
            Self::Name(name) => named(Some(&interface.name), name),
            Self::NameStart(start) => named(interface.name.get(..start.len()), start),
        };
        matches.then_some(interface.address)
    }
}
