//! Registering memory.

use alloc::sync::Arc;
use core::ptr;

use tagwire_core::Result;
use tagwire_core::hash::fold;
use tagwire_core::memory::{Span, try_box};

use super::Verbs;
use super::abi::*;
use super::context::{Handle, Root};
use crate::rdma::{Access, Pin, Registrar, Registration};

/// A registration. The fields are dropped in their order.
pub(super) struct Region {
    handle: Handle<ibv_mr>,
    _root: Arc<Root>,
}

impl Region {
    /// The local and the remote key.
    pub fn keys(&self) -> [u32; 2] {
        // SAFETY: the registration is live.
        unsafe { [(*self.handle.get()).lkey, (*self.handle.get()).rkey] }
    }

    fn name(&self) -> u64 {
        self.handle.get().addr() as u64
    }
}

fn hash(region: &Region) -> u64 {
    fold(region.name(), 0)
}

impl Verbs {
    /// # Safety
    /// As for [`Adapter::pin`](crate::rdma::Adapter::pin).
    unsafe fn region(&self, span: Span, flags: u32, in_order: bool) -> Result<Region> {
        let (calls, root) = (&self.library.functions, &self.context.root);
        let (domain, start) = (root.domain.get(), span.start.cast());
        // SAFETY: the caller's promise, and the region keeps the domain alive.
        let handle = unsafe {
            // A kernel or a card that does not know the flag ignores it.
            let region = match calls
                .ibv_reg_mr_iova2
                .filter(|_| self.is_relaxed && !in_order)
            {
                Some(register) => {
                    let flags = flags | IBV_ACCESS_RELAXED_ORDERING;
                    register(domain, start, span.len, start.addr() as u64, flags)
                }
                None => (calls.ibv_reg_mr)(domain, start, span.len, flags as i32),
            };
            Handle::new(self.library, "register memory", region, calls.ibv_dereg_mr)?
        };
        log::debug!("verbs registered {} bytes", span.len);
        let _root = root.clone();
        Ok(Region { handle, _root })
    }

    /// One registration for all memory, whose pages the card looks up as it needs them.
    pub(super) fn register_everything(&self, access: Access) -> Option<Region> {
        let everything = Span {
            start: ptr::null_mut(),
            len: usize::MAX,
        };
        let flags = access.bits() | IBV_ACCESS_ON_DEMAND;
        let is_able = self.context.root.pages_on_demand(self.library);
        // SAFETY: the card writes only what we post, since `access` lets no peer write.
        is_able.then(|| unsafe { self.region(everything, flags, true) }.ok())?
    }

    /// # Safety
    /// As for [`Adapter::pin`](crate::rdma::Adapter::pin).
    pub(super) unsafe fn make_pin(
        &self,
        span: Span,
        access: Access,
        in_order: bool,
    ) -> Result<Pin> {
        // SAFETY: the caller's promise.
        let region = unsafe { self.region(span, access.bits(), in_order)? };
        let [local_key, remote_key] = region.keys();
        Ok(Pin {
            local_key,
            remote_key,
            owner: try_box(region)?,
        })
    }
}

impl Registrar for Verbs {
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        self.regions.try_reserve(1, hash)?;
        // SAFETY: the caller's promise.
        let region = unsafe { self.region(span, access.bits(), false)? };
        let ([local_key, remote_key], handle) = (region.keys(), region.name());
        self.regions.insert_unique(hash(&region), region, hash);
        Ok(Registration {
            handle,
            local_key,
            remote_key,
        })
    }

    fn deregister(&mut self, Registration { handle, .. }: Registration) {
        // Anyone can build a `Registration`, so the handle is only a name.
        if let Ok(live) = (self.regions).find_entry(fold(handle, 0), |it| it.name() == handle) {
            live.remove();
        }
    }

    fn largest_request(&self) -> usize {
        self.largest_request.clamp(1, 1 << 30)
    }
}
