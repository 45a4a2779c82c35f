//! The table of regions.

use alloc::sync::Arc;
use alloc::vec::Vec;

use hashbrown::HashTable;
use spin::{Mutex, MutexGuard, RwLock};

use super::{Backing, Bounds, Exposed, Region, RegionOptions};
use crate::hash::fold;
use crate::memory::{Span, try_arc};
use crate::{Result, error};

/// A set of regions under distinct keys. Each endpoint has its own, unless it is opened with a
/// clone of another's: the peers of either then reach the regions of both.
#[derive(Clone)]
pub struct Domain(Arc<Tables>);

#[derive(Default)]
struct Tables {
    regions: RwLock<HashTable<Arc<Exposed>>>,
    wide_atomics: Mutex<()>,
}

impl Domain {
    /// A domain with no regions.
    pub fn new() -> Result<Self> {
        try_arc(Tables::default()).map(Self)
    }

    /// Registers memory that the caller keeps, under the key that `options` must name.
    ///
    /// # Safety
    /// The spans stay valid for the rights granted until [`Region::try_revoke`] has returned true,
    /// and for whatever the region's own methods are asked to do.
    pub unsafe fn register(&self, spans: &[Span], options: &RegionOptions) -> Result<Region> {
        let key = options
            .key
            .ok_or_else(|| error!(Invalid, "the region needs a key"))?;
        let mut owned = Vec::new();
        owned.try_reserve_exact(spans.len())?;
        owned.extend_from_slice(spans);
        self.insert(key, owned, Backing::Borrowed, options)
    }

    pub(crate) fn insert(
        &self,
        key: u64,
        spans: Vec<Span>,
        backing: Backing,
        options: &RegionOptions,
    ) -> Result<Region> {
        let bounds = Bounds::of(&spans, options)
            .ok_or_else(|| error!(Invalid, "the segments are longer than the address space"))?;
        let counter = Mutex::new(options.counter.clone());
        let exposed = try_arc(Exposed {
            key,
            bounds,
            backing,
            spans,
            counter,
            users: 0.into(),
        })?;
        let rehash = |region: &Arc<Exposed>| fold(region.key, 0);
        let mut regions = self.0.regions.write();
        if regions
            .find(fold(key, 0), |region| region.key == key)
            .is_some()
        {
            return Err(error!(BadKey, "another region has the key {key:#x}"));
        }
        regions.try_reserve(1, rehash)?;
        regions.insert_unique(fold(key, 0), exposed.clone(), rehash);
        Ok(Region {
            exposed,
            domain: self.clone(),
        })
    }

    pub(crate) fn find(&self, key: u64) -> Option<Arc<Exposed>> {
        self.0
            .regions
            .read()
            .find(fold(key, 0), |region| region.key == key)
            .cloned()
    }

    pub(super) fn remove(&self, exposed: &Arc<Exposed>) {
        let mut regions = self.0.regions.write();
        if let Ok(entry) =
            regions.find_entry(fold(exposed.key, 0), |region| Arc::ptr_eq(region, exposed))
        {
            entry.remove();
        }
    }

    /// Orders the atomics that the CPU has no instruction for.
    pub(crate) fn lock_wide_atomics(&self) -> MutexGuard<'_, ()> {
        self.0.wide_atomics.lock()
    }
}

impl core::fmt::Debug for Domain {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Domain").finish_non_exhaustive()
    }
}
