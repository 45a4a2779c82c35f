//! Nodes and services, through tagwire's name service.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tagwire::names::{DEFAULT_KEY, Names, Publication};
use tagwire::{Address, Options, Result};
use tagwire_core::address::RouteKind;

use crate::name::{Format, Name, ip_from};
use crate::provider;

fn names(options: &Options) -> Result<Names> {
    let config = options.config()?;
    Names::new(&config.settings, config.job_key.unwrap_or(DEFAULT_KEY))
}

/// The endpoint that is bound to a service.
pub fn resolve(service: SocketAddr, patience: Duration) -> Result<Address> {
    names(&provider::options())?.resolve(&service.ip().to_string(), service.port().into(), patience)
}

/// Where an endpoint is to be found, from the source address that it is opened with.
#[derive(Clone, Copy)]
pub struct Place {
    source: SocketAddr,
    format: Format,
}

impl Place {
    /// Every endpoint draws a new address, so a source that is one asks for nothing.
    pub fn new(format: Format, source: Option<Name>) -> Self {
        let source = match (source, format) {
            (Some(Name::Service(source)), _) => source,
            (_, Format::Ipv6) => (Ipv6Addr::UNSPECIFIED, 0).into(),
            _ => (Ipv4Addr::UNSPECIFIED, 0).into(),
        };
        Self { source, format }
    }

    /// A socket address can name only a service, so in those formats every endpoint has one.
    fn has_service(self) -> bool {
        self.source.port() != 0 || self.format.is_socket()
    }

    /// The options of an endpoint in this place. The user's own choices come first.
    pub fn options(self) -> Result<Options> {
        let mut options = provider::options();
        let (config, node) = (options.config()?, self.source.ip());
        if !node.is_unspecified()
            && config
                .settings
                .names()
                .all(|name| name != "TAGWIRE_INTERFACES")
        {
            // Host names often stand for a loopback address that no interface lists.
            let node = if node.is_loopback() {
                "lo".into()
            } else {
                node.to_string()
            };
            options = options.set("INTERFACES", node);
        }
        if self.has_service() && config.job_key.is_none() {
            options = options.job_key(DEFAULT_KEY);
        }
        Ok(options)
    }

    /// Publishes `address` if there is a service to publish, and says as what.
    pub fn publish(self, address: &Address) -> Result<Option<(SocketAddr, Publication)>> {
        if !self.has_service() {
            return Ok(None);
        }
        let (names, mut attempts) = (names(&self.options()?)?, 0..8);
        loop {
            let random = || RandomState::new().hash_one(()) as u16 | 0x8000;
            let port = Some(self.source.port())
                .filter(|port| *port != 0)
                .unwrap_or_else(random);
            match names.publish(port.into(), address) {
                Err(_) if self.source.port() == 0 && attempts.next().is_some() => {}
                published => {
                    return Ok(Some((
                        SocketAddr::new(self.node(address), port),
                        published?,
                    )));
                }
            }
        }
    }

    fn node(self, address: &Address) -> IpAddr {
        let node = self.source.ip();
        let loopback = if node.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        };
        let advertised = address.routes().of(RouteKind::IP).filter_map(ip_from);
        let mut usable = [node].into_iter().chain(advertised);
        usable
            .find(|ip| !ip.is_unspecified() && ip.is_ipv4() == node.is_ipv4())
            .unwrap_or(loopback)
    }
}
