//! Address vectors. A table and a map are the same here: an `fi_addr_t` is an index.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tagwire::{Address, AddressVector};

use crate::abi::*;
use crate::domain::Domain;
use crate::error::{Errno, Result, counted, only, refuse, required, status};
use crate::name::Name;
use crate::object::Class;
use crate::services;

/// The fewest entries of a shared vector, which cannot grow.
const SHARED_CAPACITY: usize = 1024;
/// How long the first transfer to a service waits for it to be published.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a service may take to show that it is the source of a message.
const BRIEF_PATIENCE: Duration = Duration::from_millis(100);

#[repr(C)]
pub struct Vector {
    head: FidAv,
    state: RefCell<State>,
    /// How many of an address's top bits name a receive context.
    context_bits: u32,
    /// The `map_addr` of a shared vector: the address of each entry.
    map: Vec<FiAddr>,
    pub domain: Arc<Domain>,
}

#[derive(Default)]
struct State {
    entries: AddressVector,
    /// The entries that name a service, and the endpoint that has answered for each.
    services: HashMap<usize, (SocketAddr, Option<Address>)>,
    /// The sources that are none of those services.
    strangers: HashSet<u64>,
}

// SAFETY: `head` comes first.
unsafe impl Class for Vector {
    const CLASSES: &[usize] = &[FI_CLASS_AV];
}

impl Vector {
    pub extern "C" fn open(
        domain: Handle<Domain>,
        attr: Option<&mut AvAttr>,
        out: Out,
        context: Context,
    ) -> c_int {
        status(|| {
            let attr = required(attr)?;
            if attr.flags & FI_EVENT != 0 {
                return Err(refuse!(FI_ENOSYS, "insertion is always synchronous"));
            }
            only(attr.flags, FI_READ | FI_SYMMETRIC)?;
            if !(0..=16).contains(&attr.rx_ctx_bits)
                || !(FI_AV_UNSPEC..=FI_AV_TABLE).contains(&attr.r#type)
            {
                return Err(refuse!(
                    FI_EINVAL,
                    "a vector is a map or a table, with up to 16 context bits"
                ));
            }
            let entries = match attr.name.get() {
                None => AddressVector::new(),
                Some(name) if attr.flags & FI_READ != 0 => AddressVector::shared_read_only(&name)?,
                Some(name) => AddressVector::shared(&name, attr.count.max(SHARED_CAPACITY))?,
            };
            let mut map = Vec::new();
            if let Some(limit) = entries.limit() {
                map.try_reserve_exact(limit)?;
                map.extend(0..limit as FiAddr);
                attr.map_addr = map.as_mut_ptr().cast();
            }
            if attr.r#type != FI_AV_MAP {
                attr.r#type = FI_AV_TABLE;
            }
            out.give(Self {
                head: FidAv {
                    fid: Self::fid(context),
                    ops: &CALLS,
                },
                state: RefCell::new(State {
                    entries,
                    ..State::default()
                }),
                context_bits: attr.rx_ctx_bits as u32,
                map,
                domain: domain.share(),
            })
        })
    }

    pub fn is_shared(&self) -> bool {
        !self.map.is_empty()
    }

    /// The index and the receive context in an address.
    pub fn split(&self, address: FiAddr) -> (usize, u16) {
        let index = address & u64::MAX >> self.context_bits;
        (
            index as usize,
            (address ^ index).rotate_left(self.context_bits) as u16,
        )
    }

    /// The endpoint at `index`. If a service is there, this may wait for the name service.
    pub fn resolve(&self, index: usize) -> Result<Address> {
        self.state.borrow_mut().resolve(index, PATIENCE)
    }

    /// The index of an endpoint.
    pub fn find(&self, address: &Address) -> Option<usize> {
        let state = &mut *self.state.borrow_mut();
        let known = state
            .entries
            .find(address)
            .ok()
            .flatten()
            .or_else(|| state.service_of(address));
        if known.is_some() || state.services.is_empty() || state.strangers.contains(&address.id()) {
            return known;
        }
        let silent = state
            .services
            .iter()
            .filter(|(_, (_, answer))| answer.is_none());
        let is_source = |found: Address| found.id() == address.id();
        let mut silent = silent
            .map(|(index, _)| *index)
            .collect::<Vec<_>>()
            .into_iter();
        let found = silent.find(|index| state.resolve(*index, BRIEF_PATIENCE).is_ok_and(is_source));
        if found.is_none() {
            state.strangers.insert(address.id());
        }
        found
    }

    /// Inserts `count` names, and returns how many were good.
    fn insert(
        &self,
        count: usize,
        mut name: impl FnMut(usize) -> Result<Name>,
        addresses: Array<FiAddr>,
        flags: u64,
        errors: Buffer,
    ) -> Result<usize> {
        only(flags, FI_MORE | FI_SYNC_ERR)?;
        let (_visit, mut good) = (self.domain.gate.enter(), 0);
        for at in 0..count {
            let index = name(at).and_then(|name| self.state.borrow_mut().insert(name));
            addresses.set(at, index.map_or(FI_ADDR_NOTAVAIL, |index| index as FiAddr));
            if flags & FI_SYNC_ERR != 0 {
                errors
                    .cast()
                    .set(at, index.map_or_else(|errno| errno.0, |_| 0));
            }
            good += usize::from(index.is_ok());
        }
        Ok(good)
    }
}

impl State {
    fn name(&self, index: usize) -> Result<Name> {
        let address = self.entries.get(index);
        address
            .map(Name::from)
            .ok_or_else(|| refuse!(FI_EINVAL, "the address vector has no entry {index}"))
    }

    fn insert(&mut self, name: Name) -> Result<usize> {
        let Name::Service(service) = name else {
            return Ok(self.entries.insert(&name.into())?);
        };
        if service.port() == 0 || service.ip().is_unspecified() {
            return Err(refuse!(
                FI_EADDRNOTAVAIL,
                "{service} lacks a node or a service"
            ));
        }
        self.services.try_reserve(1)?;
        let index = self.entries.insert(&name.into())?;
        self.services.insert(index, (service, None));
        self.strangers.clear();
        Ok(index)
    }

    fn resolve(&mut self, index: usize, patience: Duration) -> Result<Address> {
        match (self.name(index)?, self.services.get(&index)) {
            (Name::Endpoint(address), _) => Ok(address),
            (Name::Service(service), Some((asked, Some(address)))) if service == *asked => {
                Ok(*address)
            }
            (Name::Service(service), _) => {
                let address = services::resolve(service, patience)?;
                self.services.try_reserve(1)?;
                self.services.insert(index, (service, Some(address)));
                Ok(address)
            }
        }
    }

    fn service_of(&self, address: &Address) -> Option<usize> {
        let is_it =
            |answer: &Option<Address>| answer.is_some_and(|found| found.id() == address.id());
        self.services
            .iter()
            .filter(|(_, (_, answer))| is_it(answer))
            .map(|(index, _)| *index)
            .min()
    }
}

static CALLS: AvOps = AvOps {
    size: size_of::<AvOps>(),
    insert,
    insertsvc,
    insertsym,
    remove,
    lookup,
    straddr,
    av_set: missing,
};

extern "C" fn insert(
    this: Handle<Vector>,
    mut names: Buffer,
    count: usize,
    addresses: Array<FiAddr>,
    flags: u64,
    errors: Buffer,
) -> c_int {
    counted(|| {
        this.insert(
            count,
            |_| this.domain.format.decode(&mut names),
            addresses,
            flags,
            errors,
        )
    }) as c_int
}

extern "C" fn insertsvc(
    this: Handle<Vector>,
    node: Text,
    service: Text,
    addresses: Array<FiAddr>,
    flags: u64,
    errors: Buffer,
) -> c_int {
    insertsym(this, node, 1, service, 1, addresses, flags, errors)
}

extern "C" fn insertsym(
    this: Handle<Vector>,
    node: Text,
    nodes: usize,
    service: Text,
    services: usize,
    addresses: Array<FiAddr>,
    flags: u64,
    errors: Buffer,
) -> c_int {
    counted(|| {
        let (node, service) = (node.get(), service.get());
        let name = |at: usize| {
            let node = node
                .as_deref()
                .map(|node| successor(node, at / services))
                .transpose()?;
            let service = service
                .as_deref()
                .map(|service| successor(service, at % services))
                .transpose()?;
            Name::parse(node.as_deref(), service.as_deref(), this.domain.format, 0)
        };
        this.insert(
            required(nodes.checked_mul(services))?,
            name,
            addresses,
            flags,
            errors,
        )
    }) as c_int
}

/// The `steps`th after an IP address, or after a name that ends in a number.
fn successor(first: &str, steps: usize) -> Result<String> {
    let stem = first.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = &first[stem.len()..];
    let next = || match first.parse() {
        _ if steps == 0 => Some(first.into()),
        Ok(IpAddr::V4(ip)) => Some(
            IpAddr::from(
                ip.to_bits()
                    .checked_add(steps.try_into().ok()?)?
                    .to_be_bytes(),
            )
            .to_string(),
        ),
        Ok(IpAddr::V6(ip)) => {
            Some(IpAddr::from(ip.to_bits().checked_add(steps as u128)?.to_be_bytes()).to_string())
        }
        Err(_) => Some(format!(
            "{stem}{:01$}",
            digits.parse::<usize>().ok()?.checked_add(steps)?,
            digits.len()
        )),
    };
    next().ok_or_else(|| refuse!(FI_EINVAL, "cannot count on from {first:?}"))
}

extern "C" fn remove(
    this: Handle<Vector>,
    addresses: Array<FiAddr>,
    count: usize,
    flags: u64,
) -> c_int {
    status(|| {
        only(flags, 0)?;
        let (_visit, mut outcome) = (this.domain.gate.enter(), Ok(()));
        for (index, _) in addresses
            .items(count)?
            .iter()
            .map(|address| this.split(*address))
        {
            let mut state = this.state.borrow_mut();
            outcome = outcome.and(state.entries.remove(index).map(drop).map_err(Errno::from));
            state.services.remove(&index);
            this.domain.ports.each(|port| port.forget(&this, index));
        }
        outcome
    })
}

extern "C" fn lookup(
    this: Handle<Vector>,
    address: FiAddr,
    into: Buffer,
    room: Option<&mut usize>,
) -> c_int {
    status(|| {
        let _visit = this.domain.gate.enter();
        let name = this.state.borrow().name(this.split(address).0)?;
        // Here, unlike in `fi_getname`, only the length tells that the name was cut short.
        match this.domain.format.store(name, into, required(room)?) {
            Err(Errno(FI_ETOOSMALL)) => Ok(()),
            stored => stored,
        }
    })
}

extern "C" fn straddr(
    this: Handle<Vector>,
    mut name: Buffer,
    into: Buffer,
    room: Option<&mut usize>,
) -> *const u8 {
    let mut stored = std::ptr::null();
    status(|| {
        let (text, room) = (
            this.domain.format.decode(&mut name)?.text(),
            required(room)?,
        );
        stored = into.store_text(std::mem::replace(room, text.len() + 1), &text);
        Ok(())
    });
    stored
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_counted_as_people_number_them() {
        assert_eq!(successor("node09", 2).unwrap(), "node11");
        assert_eq!(successor("n007", 1).unwrap(), "n008");
        assert_eq!(successor("10.0.0.255", 1).unwrap(), "10.0.1.0");
        assert_eq!(successor("fe80::9", 1).unwrap(), "fe80::a");
        assert_eq!(successor("head", 0).unwrap(), "head");
        assert_eq!(successor("head", 1), Err(Errno(FI_EINVAL)));
    }
}
