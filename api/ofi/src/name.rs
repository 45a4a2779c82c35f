//! The names of endpoints, in each address format.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use tagwire::Address;
use tagwire::names::ip_addresses;
use tagwire::raw::address::{RouteKind, Routes, Secret};

use crate::abi::*;

const SCHEME: &str = "fi_addr_tagwire://";
const AF_INET: u16 = libc::AF_INET as u16;
const AF_INET6: u16 = libc::AF_INET6 as u16;

/// An endpoint's address, or the node and service under which the name service will know it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Name {
    Endpoint(Address),
    Service(SocketAddr),
}

impl Name {
    /// The name that the `node` and `service` arguments of a call give.
    pub fn parse(
        node: Option<&str>,
        service: Option<&str>,
        format: Format,
        flags: u64,
    ) -> Result<Self> {
        if let Some(text) = node.filter(|node| node.contains('/')) {
            let text = text.trim();
            return Ok(text
                .strip_prefix(SCHEME)
                .unwrap_or(text)
                .parse::<Address>()?
                .into());
        }
        let port = service.map_or(Ok(0), |service| service.trim().parse());
        let port = port.map_err(|_| {
            refuse!(
                FI_EINVAL,
                "a service is a number up to 65535, not {service:?}"
            )
        })?;
        let node = match (node, format, flags & FI_SOURCE != 0) {
            (Some(node), ..) => node.trim(),
            (None, Format::Ipv6, true) => "::",
            (None, Format::Ipv6, false) => "::1",
            (None, _, true) => "0.0.0.0",
            (None, _, false) => "127.0.0.1",
        };
        if flags & FI_NUMERICHOST != 0 && node.parse::<IpAddr>().is_err() {
            return Err(refuse!(FI_EINVAL, "node {node:?} is not a numeric address"));
        }
        let found = (node, port).to_socket_addrs();
        let found = found.map_err(|cause| refuse!(FI_EADDRNOTAVAIL, "node {node:?}: {cause}"))?;
        let best = found
            .filter(|socket| format.prefers(socket))
            .min_by_key(SocketAddr::is_ipv6);
        best.map(Self::Service)
            .ok_or_else(|| refuse!(FI_EADDRNOTAVAIL, "node {node:?} has no {format:?} address"))
    }

    /// The name as a C string holds it, but for the final zero.
    pub fn text(self) -> String {
        format!("{SCHEME}{}", Address::from(self))
    }
}

/// A service is kept as an address of no endpoint, with the service in place of the TCP port.
impl From<Name> for Address {
    fn from(name: Name) -> Self {
        let socket = match name {
            Name::Endpoint(address) => return address,
            Name::Service(socket) => socket,
        };
        let mut routes = Routes::default();
        routes.push(RouteKind::TCP, &socket.port().to_be_bytes());
        match socket.ip() {
            IpAddr::V4(ip) => routes.push(RouteKind::IP, &ip.octets()),
            IpAddr::V6(ip) => routes.push(RouteKind::IP, &ip.octets()),
        };
        Self::new(0, 0, Secret::NONE, routes)
    }
}

impl From<Address> for Name {
    fn from(address: Address) -> Self {
        let service = || {
            let port = address
                .routes()
                .of(RouteKind::TCP)
                .next()?
                .try_into()
                .ok()?;
            let ip = ip_addresses(&address).next()?;
            Some(Self::Service(SocketAddr::new(ip, u16::from_be_bytes(port))))
        };
        service()
            .filter(|_| address.id() == 0)
            .unwrap_or(Self::Endpoint(address))
    }
}

/// How the application sees names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// The 56 bytes of an [`Address`].
    Binary,
    Text,
    /// A `sockaddr_in`, which can only name a service.
    Ipv4,
    /// A `sockaddr_in6`, likewise.
    Ipv6,
    /// Either of those.
    AnyIp,
}

impl Format {
    pub fn from_code(code: u32) -> Result<Self> {
        match code {
            FI_FORMAT_UNSPEC => Ok(Self::Binary),
            FI_ADDR_STR => Ok(Self::Text),
            FI_SOCKADDR | FI_SOCKADDR_IP => Ok(Self::AnyIp),
            FI_SOCKADDR_IN => Ok(Self::Ipv4),
            FI_SOCKADDR_IN6 => Ok(Self::Ipv6),
            _ => Err(refuse!(FI_EINVAL, "address format {code} is not offered")),
        }
    }

    pub fn code(self) -> u32 {
        match self {
            Self::Binary => FI_FORMAT_UNSPEC,
            Self::Text => FI_ADDR_STR,
            Self::Ipv4 => FI_SOCKADDR_IN,
            Self::Ipv6 => FI_SOCKADDR_IN6,
            Self::AnyIp => FI_SOCKADDR,
        }
    }

    pub fn is_socket(self) -> bool {
        matches!(self, Self::Ipv4 | Self::Ipv6 | Self::AnyIp)
    }

    /// Where the application leaves the family open, that of `name`, or else IPv4.
    pub fn narrowed(self, name: Option<Name>) -> Self {
        match (self, name) {
            (Self::AnyIp, Some(Name::Service(SocketAddr::V6(_)))) => Self::Ipv6,
            (Self::AnyIp, _) => Self::Ipv4,
            _ => self,
        }
    }

    /// Whether a node's address is of the family that this format asks for, if any.
    fn prefers(self, socket: &SocketAddr) -> bool {
        match self {
            Self::Ipv4 => socket.is_ipv4(),
            Self::Ipv6 => socket.is_ipv6(),
            _ => true,
        }
    }

    /// The bytes of a name.
    pub fn encode(self, name: Name) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve(Self::LONGEST)?;
        match (self, name) {
            (Self::Binary, _) => bytes.extend(Address::from(name).to_bytes()),
            (Self::Text, _) => drop(write!(bytes, "{}\0", name.text())),
            (_, Name::Service(SocketAddr::V4(socket))) => {
                bytes.extend(AF_INET.to_ne_bytes());
                bytes.extend(socket.port().to_be_bytes());
                bytes.extend(socket.ip().octets());
                bytes.resize(size_of::<libc::sockaddr_in>(), 0);
            }
            (_, Name::Service(SocketAddr::V6(socket))) => {
                bytes.extend(AF_INET6.to_ne_bytes());
                bytes.extend(socket.port().to_be_bytes());
                bytes.extend(socket.flowinfo().to_be_bytes());
                bytes.extend(socket.ip().octets());
                bytes.extend(socket.scope_id().to_ne_bytes());
            }
            _ => return Err(refuse!(FI_EINVAL, "{name:?} has no {self:?} form")),
        }
        Ok(bytes)
    }

    /// Stores as much of a name as fits in `room`, which then says how long it is.
    pub fn store(self, name: Name, into: Buffer, room: &mut usize) -> Result {
        let bytes = self.encode(name)?;
        let stored = into.store(std::mem::replace(room, bytes.len()), &bytes);
        (stored == bytes.len())
            .then_some(())
            .ok_or(Errno(FI_ETOOSMALL))
    }

    /// No name is longer than this.
    pub const LONGEST: usize = 288;

    /// The format of the name at `bytes`. A socket address has its own family, since a program
    /// that asked for either was told only the family of its own address.
    fn of(self, bytes: Buffer) -> Result<Self> {
        if !self.is_socket() {
            return Ok(self);
        }
        Ok(match bytes.cast().read()? {
            AF_INET => Self::Ipv4,
            AF_INET6 => Self::Ipv6,
            _ => self,
        })
    }

    /// Reads one name, and moves `bytes` past it even if it is bad.
    pub fn decode(self, bytes: &mut Buffer) -> Result<Name> {
        fn next<T: Copy>(bytes: &mut Buffer) -> Result<T> {
            std::mem::replace(bytes, bytes.skip(size_of::<T>()))
                .cast()
                .read()
        }
        let (family, ip, port) = match self.of(*bytes)? {
            Self::Binary => {
                return Ok(Address::from_bytes(&next::<[u8; Address::LEN]>(bytes)?)?.into());
            }
            Self::Text => {
                // The manual asks for an array of pointers, yet some programs pass the strings
                // end to end. No pointer is spelt like the start of the scheme.
                let inline = bytes.cast::<[u8; 8]>().read()? == SCHEME.as_bytes()[..8];
                let text = if inline {
                    bytes.as_text()
                } else {
                    next(bytes)?
                };
                let text = text.get().ok_or(Errno(FI_EINVAL))?;
                if inline {
                    *bytes = bytes.skip(text.len() + 1);
                }
                return Ok(text
                    .trim()
                    .trim_start_matches(SCHEME)
                    .parse::<Address>()?
                    .into());
            }
            Self::Ipv4 | Self::AnyIp => {
                let raw: libc::sockaddr_in = next(bytes)?;
                let ip = Ipv4Addr::from(raw.sin_addr.s_addr.to_ne_bytes());
                (raw.sin_family, ip.into(), raw.sin_port)
            }
            Self::Ipv6 => {
                let raw: libc::sockaddr_in6 = next(bytes)?;
                let ip = Ipv6Addr::from(raw.sin6_addr.s6_addr);
                (raw.sin6_family, ip.into(), raw.sin6_port)
            }
        };
        if ![AF_INET, AF_INET6].contains(&family) {
            return Err(refuse!(
                FI_EINVAL,
                "address family {family} is not IPv4 or IPv6"
            ));
        }
        Ok(Name::Service(SocketAddr::new(ip, u16::from_be(port))))
    }

    /// Reads the source or destination of an `fi_info`, if it has one.
    pub fn decode_sized(self, mut bytes: Buffer, len: usize) -> Result<Option<Name>> {
        if bytes.is_null() {
            return Ok(None);
        }
        let least = |format| match format {
            Self::Binary => Address::LEN,
            Self::Text => SCHEME.len(),
            Self::Ipv4 | Self::AnyIp => size_of::<libc::sockaddr_in>(),
            Self::Ipv6 => size_of::<libc::sockaddr_in6>(),
        };
        if len < size_of_val(&AF_INET) || len < least(self.of(bytes)?) {
            return Err(refuse!(FI_EINVAL, "{len} bytes are too few for an address"));
        }
        match self {
            Self::Text => Name::parse(bytes.as_text().get().as_deref(), None, self, 0).map(Some),
            _ => self.decode(&mut bytes).map(Some),
        }
    }
}
