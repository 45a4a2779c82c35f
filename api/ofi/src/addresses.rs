//! The entries of an address vector, which the ports that use it share.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use tagwire::names::Resolver;
use tagwire::{Address, AddressVector};

use crate::abi::*;
use crate::locks::lock;
use crate::name::Name;
use crate::settings::Choices;

/// How long an insertion waits for the name service. A server that is up answers in this time, so
/// the first transfer to it need not be tried again.
const ANSWER_TIME: Duration = Duration::from_millis(50);

pub struct AddressTable {
    entries: Mutex<Entries>,
    /// Made when the first service is met.
    resolver: OnceLock<Resolver>,
    choices: Choices,
    /// How many of an address's top bits name a receive context.
    context_bits: u32,
    /// Whether other processes may change it.
    pub is_shared: bool,
}

struct Entries {
    vector: AddressVector,
    /// The entries that name a service, with their indices.
    services: BTreeSet<(SocketAddr, usize)>,
}

/// An entry that has left the table.
pub struct Removed {
    pub index: usize,
    /// The id of its endpoint, if that is known.
    pub id: Option<u64>,
    /// Whether another entry names that endpoint too.
    pub has_twin: bool,
}

impl AddressTable {
    pub fn new(vector: AddressVector, context_bits: u32, choices: Choices) -> Self {
        Self {
            is_shared: vector.limit().is_some(),
            entries: Mutex::new(Entries {
                vector,
                services: BTreeSet::new(),
            }),
            resolver: OnceLock::new(),
            choices,
            context_bits,
        }
    }

    /// The index and the receive context in an address.
    #[inline(always)]
    pub fn split(&self, address: FiAddr) -> (usize, u16) {
        let index = address & u64::MAX >> self.context_bits;
        let context = (address ^ index).rotate_left(self.context_bits);
        (index as usize, context as u16)
    }

    pub fn resolver(&self) -> &Resolver {
        self.resolver
            .get_or_init(|| Resolver::new(self.choices.options()))
    }

    pub fn name(&self, address: FiAddr) -> Result<Name> {
        let index = self.split(address).0;
        let address = lock(&self.entries).vector.get(index);
        address
            .map(Name::from)
            .ok_or_else(|| refuse!(FI_EINVAL, "the address vector has no entry {index}"))
    }

    pub fn insert(&self, name: Name) -> Result<FiAddr> {
        if let Name::Service(service) = name
            && (service.port() == 0 || service.ip().is_unspecified())
        {
            return Err(refuse!(
                FI_EADDRNOTAVAIL,
                "{service} lacks a node or a service"
            ));
        }
        let mut entries = lock(&self.entries);
        let index = entries.vector.insert(&name.into())?;
        if let Name::Service(service) = name {
            entries.services.insert((service, index));
            self.resolver().prefetch(service);
        }
        Ok(index as FiAddr)
    }

    /// Gives the look-ups of services that were just inserted a moment to end.
    pub fn await_answers(&self, services: &[SocketAddr]) {
        if !services.is_empty() {
            self.resolver().wait_for(services, ANSWER_TIME);
        }
    }

    pub fn remove(&self, address: FiAddr) -> Result<Removed> {
        let index = self.split(address).0;
        let mut entries = lock(&self.entries);
        let endpoint = match Name::from(entries.vector.remove(index)?) {
            Name::Endpoint(address) => Some(address),
            Name::Service(service) => {
                entries.services.remove(&(service, index));
                let endpoint = self.resolver().last_answer(service);
                if entries.index_of(service).is_none() {
                    self.resolver().forget(service);
                }
                endpoint
            }
        };
        drop(entries);
        Ok(Removed {
            index,
            id: endpoint.map(|address| address.id()),
            has_twin: endpoint.is_some_and(|address| self.find(&address, false).is_some()),
        })
    }

    /// The index of the endpoint at `address`, which `is_local` if it is on this host.
    pub fn find(&self, address: &Address, is_local: bool) -> Option<usize> {
        let mut entries = lock(&self.entries);
        let listed = entries.vector.find(address).ok().flatten();
        listed.or_else(|| entries.index_of(self.resolver.get()?.service_of(address, is_local)?))
    }
}

impl Entries {
    fn index_of(&self, service: SocketAddr) -> Option<usize> {
        let mut indices = self.services.range((service, 0)..=(service, usize::MAX));
        indices.next().map(|(_, index)| *index)
    }
}
