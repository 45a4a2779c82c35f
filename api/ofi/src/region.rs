//! Memory regions.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tagwire::raw::host::{Wait, Waited, Wakeup};
use tagwire::{RegionOptions, Rights};

use crate::abi::*;
use crate::completion::counter::Counter;
use crate::domain::Domain;
use crate::endpoint::state::Endpoint;
use crate::info::limits::IOV_LIMIT;
use crate::lent;
use crate::locks::lock;
use crate::object::{Control, fid};

/// Nothing wakes us when a peer's direct copy ends, so a revocation looks this often.
const REVOCATION_CHECK: Duration = Duration::from_millis(1);

#[repr(C)]
struct Region {
    head: FidMr,
    /// Memory that only local operations use is not known by its key, which may repeat.
    exposed: tagwire::Region,
    counter: Mutex<Option<Arc<Counter>>>,
    domain: Arc<Domain>,
}

class!(Region: FI_CLASS_MR);

impl Control for Region {
    /// Waits for the transfers that use the memory. If one outlasts the close timeout, the region
    /// stays open, though it admits no new ones.
    fn close(&self) -> Result {
        let region = &self.exposed;
        if region.try_revoke() {
            return Ok(());
        }
        let (ports, wakeup) = (self.domain.ports.snapshot(), Wakeup::new());
        let timeouts = ports
            .iter()
            .map(|port| port.lock().engine.close_timeout(None));
        let timeout = timeouts.max().unwrap_or(REVOCATION_CHECK);
        let mut wait = Wait::new(&wakeup, Some(timeout)).looking_every(REVOCATION_CHECK);
        while !region.try_revoke() {
            if wait.until_here(&ports, |_| region.try_revoke()) == Waited::TimedOut {
                tagwire::raw::warn!(
                    "a peer still uses the region after {timeout:?}; close it again later"
                );
                return Err(Errno(FI_EBUSY));
            }
        }
        Ok(())
    }

    fn bind(this: Handle<Self>, other: Object, flags: u64) -> Result {
        // Every endpoint of the domain serves the region already.
        if other.downcast::<Endpoint>().is_some() {
            return Ok(());
        }
        let counter = other.expect::<Counter>()?;
        only(flags, FI_REMOTE_WRITE)?;
        if flags != 0 {
            this.exposed.bind(counter.counts_for_domain());
            *lock(&this.counter) = Some(counter.share());
        }
        Ok(())
    }

    fn control(_: Handle<Self>, command: c_int, _: Buffer) -> Result {
        (command == FI_ENABLE).then_some(()).ok_or(Errno(FI_ENOSYS))
    }
}

pub static CALLS: MrOps<Domain> = MrOps {
    size: size_of::<MrOps<Domain>>(),
    reg,
    regv,
    regattr,
};

/// All that a registration names but the memory.
struct Request {
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    context: Context,
}

impl Request {
    fn register(self, domain: Handle<Domain>, segments: &[IoVec], out: Out) -> Result {
        only(self.flags, FI_RMA_EVENT)?;
        if self.offset != 0 || segments.len() > IOV_LIMIT {
            return Err(refuse!(
                FI_EINVAL,
                "a region has offset 0 and at most {IOV_LIMIT} segments"
            ));
        }
        let mut rights = Rights::empty();
        rights.set(Rights::READ, self.access & FI_REMOTE_READ != 0);
        rights.set(Rights::WRITE, self.access & FI_REMOTE_WRITE != 0);
        let (key, options) = match domain.basic_regions {
            true => (
                RandomState::new().hash_one(self.key),
                RegionOptions::default().virtual_addresses(),
            ),
            false => (self.key, RegionOptions::default()),
        };
        let (options, segments) = match (domain.lasting_regions, options.key(key).rights(rights)) {
            (true, options) => (options.lasting(), segments),
            (false, options) if rights.is_empty() => (options, &[][..]),
            (false, options) => (options, segments),
        };
        let options = (!rights.is_empty()).then_some(&options);
        out.give(Region {
            head: FidMr {
                fid: fid::<Region>(self.context),
                mem_desc: 0,
                key,
            },
            exposed: lent::register(&domain.regions, segments, options)?,
            counter: Mutex::default(),
            domain: domain.share(),
        })
    }
}

extern "C" fn reg(
    domain: Handle<Domain>,
    start: Buffer,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: Out,
    context: Context,
) -> c_int {
    let segment = IoVec {
        iov_base: start,
        iov_len: len,
    };
    let request = Request {
        access,
        offset,
        key,
        flags,
        context,
    };
    status(|| request.register(domain, &[segment], out))
}

extern "C" fn regv(
    domain: Handle<Domain>,
    segments: Array<IoVec>,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: Out,
    context: Context,
) -> c_int {
    let request = Request {
        access,
        offset,
        key,
        flags,
        context,
    };
    status(|| request.register(domain, segments.items(count)?, out))
}

extern "C" fn regattr(
    domain: Handle<Domain>,
    attr: Option<&MrAttr>,
    flags: u64,
    out: Out,
) -> c_int {
    status(|| {
        let attr = required(attr)?;
        if domain.api() >= version(1, 5) {
            domain
                .choices
                .check_key(attr.auth_key, attr.auth_key_size)?;
        }
        let request = Request {
            access: attr.access,
            offset: attr.offset,
            key: attr.requested_key,
            flags,
            context: attr.context,
        };
        request.register(domain, attr.mr_iov.items(attr.iov_count)?, out)
    })
}
