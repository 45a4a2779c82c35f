//! The opening and closing of a port.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use tagwire::Address;
use tagwire::names::{Publication, Server};
use tagwire::raw::address::Secret;
use tagwire::raw::memory::try_arc;

use crate::abi::*;
use crate::domain::Domain;
use crate::locks::lock;
use crate::name::{Format, Name};
use crate::port::state::SharedPort;
use crate::vector::Vector;

/// Keeps a port open for as long as any endpoint uses it.
pub struct PortOwner {
    pub port: SharedPort,
    services: Mutex<Vec<(SocketAddr, Publication)>>,
    vector: Mutex<Option<Arc<Vector>>>,
    domain: Arc<Domain>,
}

impl PortOwner {
    /// `source` is the source address that the endpoint was opened with.
    pub fn open(domain: &Arc<Domain>, source: Option<Name>) -> Result<Arc<Self>> {
        let (engine, service) = server(domain, source)?.open().map_err(complain)?;
        Ok(try_arc(Self {
            port: domain.add_port(engine)?,
            services: Mutex::new(service.into_iter().collect()),
            vector: Mutex::default(),
            domain: domain.clone(),
        })?)
    }

    /// Makes the port answer to a further source address, and returns the name that this gives.
    pub fn publish(&self, source: Option<Name>) -> Result<Name> {
        let address = self.address();
        let service = server(&self.domain, source)?
            .publish(&address)
            .map_err(complain)?;
        lock(&self.services).extend(service);
        Ok(self.newest_name())
    }

    pub fn newest_name(&self) -> Name {
        match lock(&self.services).last() {
            Some((service, _)) if self.domain.format.is_socket() => Name::Service(*service),
            // Without its secret, a name lets in only those who have the key too.
            _ if self.domain.choices.has_key() => {
                Name::Endpoint(self.address().with_secret(Secret::NONE))
            }
            _ => Name::Endpoint(self.address()),
        }
    }

    fn address(&self) -> Address {
        *self.port.lock().engine.address()
    }

    pub fn has_service(&self) -> bool {
        !lock(&self.services).is_empty()
    }

    pub fn use_vector(&self, vector: &Arc<Vector>) -> Result {
        let mut bound = lock(&self.vector);
        if bound.is_none() {
            vector.ports.add(&self.port)?;
            self.port.lock().peers.table = Some(vector.table.clone());
        }
        bind_once(&mut bound, vector.clone())
    }
}

impl Drop for PortOwner {
    fn drop(&mut self) {
        lock(&self.services).clear();
        if let Some(vector) = &*lock(&self.vector) {
            vector.ports.remove(&self.port);
        }
        self.domain.close_port(&self.port);
    }
}

/// Fills a place that takes one object.
pub fn bind_once<T>(place: &mut Option<Arc<T>>, object: Arc<T>) -> Result {
    if !Arc::ptr_eq(place.get_or_insert_with(|| object.clone()), &object) {
        return Err(refuse!(
            FI_EINVAL,
            "another object of that kind is bound there already"
        ));
    }
    Ok(())
}

fn server(domain: &Domain, source: Option<Name>) -> Result<Server> {
    // Every endpoint draws a new address, so a source that is one asks for nothing.
    let source = match (source, domain.format) {
        (Some(Name::Service(source)), _) => source,
        (_, Format::Ipv6) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        _ => (Ipv4Addr::UNSPECIFIED, 0).into(),
    };
    let options = domain.choices.options().domain(domain.regions.clone());
    // A socket address can name only a service, so in those formats every endpoint has one.
    Server::new(options, source, domain.format.is_socket()).map_err(complain)
}

/// The user can usually mend this, so it is printed even if the log is off.
fn complain(error: tagwire::Error) -> Errno {
    tagwire::diagnosis::print_folded(format_args!("cannot open an endpoint: {error}"));
    error.kind().into()
}
