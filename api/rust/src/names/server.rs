//! Endpoints that are known by a socket address: a host, and a service number as its port.
//!
//! The low 16 bits of such an endpoint's id are its service number. So whoever it connects to can
//! tell its socket address without asking anyone.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use tagwire_core::address::RouteKind;
use tagwire_core::{Address, Result};
use tagwire_devices::ip::INTERFACES;

use super::{DEFAULT_KEY, Names, Publication};
use crate::Options;
use crate::raw::Engine;

/// How many random service numbers to try, since another endpoint of the host may hold one.
const ATTEMPTS: usize = 8;

/// A socket address, and what keeps it answering.
type Published = (SocketAddr, Publication);

thread_local! {
    /// The service of the endpoint that this thread is opening. `choose_id` takes no closure.
    static OPENING: Cell<u16> = const { Cell::new(0) };
}

/// Opens and publishes endpoints at a socket address, either part of which may be left open.
pub struct Server {
    options: Options,
    source: SocketAddr,
    has_service: bool,
}

impl Server {
    /// With port 0, there is a service only if `needs_service`, and its number is random. What
    /// `options` say of interfaces and of the job key comes first.
    pub fn new(mut options: Options, source: SocketAddr, needs_service: bool) -> Result<Self> {
        let (config, node) = (options.config()?, source.ip());
        if !node.is_unspecified() && config.settings.names().all(|name| name != INTERFACES.name) {
            // Host names often stand for a loopback address that no interface lists.
            let interface = if node.is_loopback() {
                "lo".into()
            } else {
                node.to_string()
            };
            options = options.set(INTERFACES.name, interface);
        }
        let has_service = needs_service || source.port() != 0;
        if has_service && config.job_key.is_none() {
            options = options.job_key(DEFAULT_KEY);
        }
        Ok(Self {
            options,
            source,
            has_service,
        })
    }

    /// Opens an engine, and publishes it if there is a service.
    pub fn open(&self) -> Result<(Engine, Option<Published>)> {
        if !self.has_service {
            return Ok((self.options.open_engine()?, None));
        }
        let options = self.options.clone();
        let options = options.choose_id(|_, random| random << 16 | u64::from(OPENING.get()));
        self.try_services(|service| {
            OPENING.set(service);
            let engine = options.open_engine()?;
            let published = self.publish_as(service, engine.address())?;
            Ok((engine, Some(published)))
        })
    }

    /// Publishes an endpoint that is open already, if there is a service.
    pub fn publish(&self, address: &Address) -> Result<Option<Published>> {
        let publish = || self.try_services(|service| self.publish_as(service, address));
        self.has_service.then(publish).transpose()
    }

    fn try_services<T>(&self, attempt: impl Fn(u16) -> Result<T>) -> Result<T> {
        if self.source.port() != 0 {
            return attempt(self.source.port());
        }
        let random = || attempt(RandomState::new().hash_one(()) as u16 | 0x8000);
        (1..ATTEMPTS)
            .find_map(|_| random().ok())
            .map_or_else(random, Ok)
    }

    fn publish_as(&self, service: u16, address: &Address) -> Result<Published> {
        let publication = names_of(&self.options)?.publish(service.into(), address)?;
        let node = match self.source.ip() {
            node if node.is_unspecified() => own_service(address, node.is_ipv6()).ip(),
            node => node,
        };
        Ok((SocketAddr::new(node, service), publication))
    }
}

/// The name service that `options` choose.
pub(super) fn names_of(options: &Options) -> Result<Names> {
    let config = options.config()?;
    Names::new(&config.settings, config.job_key.unwrap_or(DEFAULT_KEY))
}

/// The IP addresses that an endpoint advertises.
pub fn ip_addresses(address: &Address) -> impl Iterator<Item = IpAddr> {
    address.routes().of(RouteKind::IP).filter_map(|route| {
        let v4 = <[u8; 4]>::try_from(route).map(IpAddr::from);
        v4.or(<[u8; 16]>::try_from(route).map(IpAddr::from)).ok()
    })
}

/// The socket address of an endpoint that a [`Server`] opened.
pub fn own_service(address: &Address, ipv6: bool) -> SocketAddr {
    let loopback = if ipv6 {
        Ipv6Addr::LOCALHOST.into()
    } else {
        Ipv4Addr::LOCALHOST.into()
    };
    let node = ip_addresses(address).find(|ip| ip.is_ipv6() == ipv6);
    SocketAddr::new(node.unwrap_or(loopback), address.id() as u16)
}
