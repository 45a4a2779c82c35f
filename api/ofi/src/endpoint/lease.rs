//! The opening and closing of a port.

use std::cell::RefCell;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;

use tagwire::names::Publication;
use tagwire_core::memory::try_arc;

use crate::domain::Domain;
use crate::error::{Errno, Result};
use crate::name::Name;
use crate::port::{Port, SharedPort};
use crate::services::Place;

/// Keeps a port open for as long as any endpoint uses it.
pub struct Lease {
    pub port: SharedPort,
    services: RefCell<Vec<(SocketAddr, Publication)>>,
    domain: Arc<Domain>,
}

impl Lease {
    pub fn open(domain: &Arc<Domain>, place: Place) -> Result<Arc<Self>> {
        let opened = place
            .options()
            .and_then(|options| options.domain(domain.regions.clone()).open_engine());
        let port = try_arc(RefCell::new(Port::new(opened.map_err(complain)?)))?;
        domain.ports.add(&port)?;
        let lease = try_arc(Self {
            port,
            services: RefCell::default(),
            domain: domain.clone(),
        })?;
        lease.publish(place)?;
        Ok(lease)
    }

    pub fn publish(&self, place: Place) -> Result {
        let published = place
            .publish(self.port.borrow_mut().engine.address())
            .map_err(complain)?;
        self.services.borrow_mut().extend(published);
        Ok(())
    }

    pub fn name(&self) -> Name {
        match self.services.borrow().first() {
            Some((service, _)) if self.domain.format.is_socket() => Name::Service(*service),
            _ => Name::Endpoint(*self.port.borrow_mut().engine.address()),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.services.get_mut().clear();
        self.domain.ports.close(&self.port);
    }
}

/// The user can usually mend this, but the log is off by default and MPI shows only a number.
fn complain(error: tagwire::Error) -> Errno {
    let _ = std::io::stderr()
        .write_all(format!("tagwire: cannot open an endpoint: {error}\n").as_bytes());
    error.kind().into()
}
