//! Finds an endpoint by host, service number and job key, where no launcher passes addresses on.
//!
//! There is no daemon: each [`Publication`] answers for itself, on a UDP port that follows from
//! the key and the service number. Both sides prove the key, and no secret crosses the network.
//!
//! ```no_run
//! # use std::time::Duration;
//! # use tagwire::names::{Names, Settings};
//! # fn example(key: tagwire::JobKey, server: &tagwire::Address) -> tagwire::Result<()> {
//! let names = Names::new(&Settings::default(), key)?;
//! // On node7, for an endpoint that was opened with `key`:
//! let publication = names.publish(42, server)?;
//! // Anywhere, before or after that:
//! let address = names.resolve("node7", 42, Duration::from_secs(60))?;
//! # Ok(()) }
//! ```

mod lookup;
mod message;
mod publication;
mod resolver;
mod server;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::Duration;

pub use lookup::Lookup;
pub use publication::Publication;
pub use tagwire_core::settings::Settings;
use tagwire_core::settings::{Kind, Setting};
use tagwire_core::{Address, Error, JobKey, Result, error};
use tagwire_devices::ip::{Network, Ports};
use tagwire_os_posix::interfaces;

#[doc(hidden)]
pub use message::Service;
#[doc(hidden)]
pub use resolver::Resolver;
#[doc(hidden)]
pub use server::{Server, ip_addresses, own_service};

/// The key for programs that have none. It is no secret: whoever can reach an endpoint that was
/// opened with it can connect.
pub const DEFAULT_KEY: JobKey = JobKey(*b"tagwire, no key.");

/// How many ports a service may be on, since others may hold the first.
const CHOICES: usize = 8;

static NAME_PORTS: Setting = Setting {
    name: "TAGWIRE_NAME_PORTS",
    kind: Kind::Text("a list of ports and ranges from 1 to 65535 (`5000-5099,6000`)"),
    default: "24576-28671",
    help: "The UDP ports of the name service, one for each published endpoint. Servers and \
           clients must agree on them.",
};

#[doc(hidden)]
pub static SETTINGS: &[&Setting] = &[&NAME_PORTS];

/// The name service of one job key.
#[derive(Clone, Debug)]
pub struct Names {
    key: JobKey,
    network: Network,
    ports: Vec<u16>,
}

impl Names {
    /// It keeps to `TAGWIRE_INTERFACES` and `TAGWIRE_NAME_PORTS` of `settings`.
    pub fn new(settings: &Settings, key: JobKey) -> Result<Self> {
        let ports: Vec<u16> = Ports::read(settings, &NAME_PORTS)?.listed().collect();
        if ports.is_empty() {
            return Err(NAME_PORTS.reject(settings.text(&NAME_PORTS)));
        }
        let network = interfaces::network(settings)?;
        Ok(Self {
            key,
            network,
            ports,
        })
    }

    /// Answers for `address` as `service` of this host, from a thread, until the result is dropped.
    /// The endpoint must have been opened with our key, from which clients derive its secret.
    pub fn publish(&self, service: u32, address: &Address) -> Result<Publication> {
        if *address.secret() != self.key.secret_of(address.id()) {
            return Err(error!(
                Invalid,
                "service {service} cannot be published: its endpoint was not opened with this job key"
            ));
        }
        Publication::start(self, Service::new(self.key, service), address)
    }

    /// Starts to ask `host`, a name or an IP address, for `service`.
    pub fn lookup(&self, host: &str, service: u32) -> Result<Lookup> {
        Lookup::start(self, host, Service::new(self.key, service))
    }

    /// Asks `host` until it has `service`, or `timeout` has passed.
    pub fn resolve(&self, host: &str, service: u32, timeout: Duration) -> Result<Address> {
        let answer = self.lookup(host, service)?.wait(timeout)?;
        answer.ok_or_else(|| silence(host, service, timeout))
    }

    /// Where `service` may be, in the order in which a server tries them.
    fn ports_of(&self, service: &Service) -> impl Iterator<Item = u16> {
        let first = service.scatter() as usize % self.ports.len();
        let (before, after) = self.ports.split_at(first);
        after.iter().chain(before).copied().take(CHOICES)
    }

    /// Where to ask for what is on `host`. A server here listens on the addresses that we use,
    /// whichever name of this host the user gave.
    fn addresses_for(&self, host: IpAddr) -> Vec<IpAddr> {
        let ours = self
            .network
            .addresses()
            .take(1)
            .filter(|_| self.network.is_own(host));
        ours.chain(Some(host).filter(|host| self.network.may_reach(*host)))
            .collect()
    }
}

fn silence(host: &str, service: u32, timeout: Duration) -> Error {
    error!(
        TimedOut,
        "service {service} on {host} did not answer in {timeout:?}: it is not published, its job \
         key or {} differs, or a firewall drops UDP",
        NAME_PORTS.name
    )
}
