//! The calls of `fi_av(3)`. A table and a map are the same here: an `fi_addr_t` is an index.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use tagwire::AddressVector;
use tagwire::raw::memory::{try_arc, try_push};

use crate::abi::*;
use crate::addresses::AddressTable;
use crate::domain::Domain;
use crate::locks::lock;
use crate::name::Name;
use crate::object::{Control, fid};
use crate::port::set::PortSet;

/// The fewest entries of a shared vector, which cannot grow.
const SHARED_CAPACITY: usize = 1024;

#[repr(C)]
pub struct Vector {
    head: FidAv<Self>,
    pub table: Arc<AddressTable>,
    /// The ports that use the table, and must hear of a removal.
    pub ports: PortSet,
    /// Keeps an index from being used again before every port has forgotten it.
    changing: Mutex<()>,
    /// The `map_addr` of a shared vector: the address of each entry.
    _map: Vec<FiAddr>,
    pub domain: Arc<Domain>,
}

class!(Vector: FI_CLASS_AV);

impl Control for Vector {}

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
                    fid: fid::<Self>(context),
                    ops: &CALLS,
                },
                table: try_arc(AddressTable::new(
                    entries,
                    attr.rx_ctx_bits as u32,
                    domain.choices.clone(),
                ))?,
                ports: PortSet::default(),
                changing: Mutex::default(),
                _map: map,
                domain: domain.share(),
            })
        })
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
        let (mut good, mut services) = (0, Vec::new());
        for at in 0..count {
            let address = name(at).and_then(|name| {
                if let Name::Service(service) = name {
                    try_push(&mut services, service)?;
                }
                let _one_change_at_a_time = lock(&self.changing);
                self.table.insert(name)
            });
            addresses.set(at, address.unwrap_or(FI_ADDR_NOTAVAIL));
            if flags & FI_SYNC_ERR != 0 {
                errors
                    .cast()
                    .set(at, address.map_or_else(|errno| errno.0, |_| 0));
            }
            good += usize::from(address.is_ok());
        }
        self.table.await_answers(&services);
        Ok(good)
    }
}

static CALLS: AvOps<Vector> = AvOps {
    size: size_of::<AvOps<Vector>>(),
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
        let _one_change_at_a_time = lock(&this.changing);
        let mut outcome = Ok(());
        for address in addresses.items(count)? {
            let removed = this.table.remove(*address);
            if let Ok(removed) = &removed {
                this.ports.each(|port| port.forget(removed));
            }
            outcome = outcome.and(removed.map(drop));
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
        let name = this.table.name(address)?;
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
