//! Memory regions.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use tagwire::{RegionOptions, Rights};
use tagwire_core::memory::Span;

use crate::abi::*;
use crate::completion::Counter;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::error::{Errno, Result, only, refuse, required, status};
use crate::info::limits::IOV_LIMIT;
use crate::object::Class;

#[repr(C)]
struct Region {
    head: FidMr,
    /// Memory that only local operations use needs no registration, and its key may repeat.
    exposed: Option<tagwire::Region>,
    counter: Cell<Option<Arc<Counter>>>,
    domain: Arc<Domain>,
}

// SAFETY: `head` comes first.
unsafe impl Class for Region {
    const CLASSES: &[usize] = &[FI_CLASS_MR];

    fn close(&self) {
        if let Some(region) = self.exposed.as_ref().filter(|region| !region.try_revoke()) {
            let _visit = self.domain.gate.enter();
            self.domain.ports.progress_until(|| region.try_revoke());
        }
    }

    fn bind(this: Handle<Self>, other: Object, flags: u64) -> Result {
        // Every endpoint of the domain serves the region already.
        if other.downcast::<Endpoint>().is_some() {
            return Ok(());
        }
        let counter = other.expect::<Counter>()?;
        only(flags, FI_REMOTE_WRITE)?;
        let _visit = this.domain.gate.enter();
        if let Some(region) = this.exposed.as_ref().filter(|_| flags != 0) {
            region.bind(&counter.counts);
            this.counter.set(Some(counter.share()));
        }
        Ok(())
    }

    fn control(_: Handle<Self>, command: c_int, _: Buffer) -> Result {
        (command == FI_ENABLE).then_some(()).ok_or(Errno(FI_ENOSYS))
    }
}

pub static CALLS: MrOps = MrOps {
    size: size_of::<MrOps>(),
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
        let spans: [Span; IOV_LIMIT] =
            std::array::from_fn(|at| segments.get(at).map_or(Span::EMPTY, IoVec::span));
        let (spans, options) = (&spans[..segments.len()], options.key(key).rights(rights));
        // SAFETY: the application keeps the memory until it closes the region, which revokes it.
        let expose = || unsafe { domain.regions.register(spans, &options) };
        out.give(Region {
            head: FidMr {
                fid: Region::fid(self.context),
                mem_desc: std::ptr::null_mut(),
                key,
            },
            exposed: (!rights.is_empty()).then(expose).transpose()?,
            counter: Cell::new(None),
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
    let segments = [IoVec {
        iov_base: start,
        iov_len: len,
    }];
    status(|| {
        Request {
            access,
            offset,
            key,
            flags,
            context,
        }
        .register(domain, &segments, out)
    })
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
    status(|| {
        Request {
            access,
            offset,
            key,
            flags,
            context,
        }
        .register(domain, segments.items(count)?, out)
    })
}

extern "C" fn regattr(
    domain: Handle<Domain>,
    attr: Option<&MrAttr>,
    flags: u64,
    out: Out,
) -> c_int {
    status(|| {
        let attr = required(attr)?;
        if domain.api() >= version(1, 5) && attr.auth_key_size != 0 {
            return Err(refuse!(FI_ENOSYS, "regions take no authorization key"));
        }
        let MrAttr {
            access,
            offset,
            requested_key: key,
            context,
            ..
        } = *attr;
        Request {
            access,
            offset,
            key,
            flags,
            context,
        }
        .register(domain, attr.mr_iov.items(attr.iov_count)?, out)
    })
}
