//! The table of regions.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashTable;
use spin::{Mutex, MutexGuard, RwLock};

use super::lasting::{Lasting, Segments};
use super::{Backing, Bounds, Exposed, Region, RegionOptions, Rights};
use crate::hash::fold;
use crate::memory::{HAS_ROOM_FOR_CODE, Span, try_arc};
use crate::{Result, error};

/// A set of regions under distinct keys. Each endpoint has its own, unless it is opened with a
/// clone of another's: the peers of either then reach the regions of both.
#[derive(Clone)]
pub struct Domain(Arc<Tables>);

#[derive(Default)]
struct Tables {
    regions: RwLock<HashTable<Arc<Exposed>>>,
    segments: RwLock<Segments>,
    /// Whether an endpoint counts accesses. It changes only under the lock of `regions`.
    is_counted: AtomicBool,
    /// Whether a card has asked for a region. It is set under the lock of `regions`.
    serves_cards: AtomicBool,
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
    /// and for whatever the region's own methods are asked to do. If the region is
    /// [`lasting`](RegionOptions::lasting), they stay mapped to the same pages too.
    pub unsafe fn register(&self, spans: &[Span], options: &RegionOptions) -> Result<Region> {
        let key = options
            .key
            .ok_or_else(|| error!(Invalid, "the region needs a key"))?;
        self.insert(key, copy_of(spans)?, Backing::Borrowed, options)
    }

    /// Declares memory that messages will use again and again, so that a card registers it once.
    /// The region has no key, and peers cannot name it.
    ///
    /// # Safety
    /// The spans stay mapped to the same pages until [`Region::try_revoke`] has been called, and
    /// valid for whatever the region's own methods are asked to do.
    pub unsafe fn register_buffers(&self, spans: &[Span]) -> Result<Region> {
        let options = RegionOptions::default().rights(Rights::empty()).lasting();
        let exposed = describe(0, copy_of(spans)?, Backing::Borrowed, &options)?;
        Ok(self.list(exposed))
    }

    pub(crate) fn insert(
        &self,
        key: u64,
        spans: Vec<Span>,
        backing: Backing,
        options: &RegionOptions,
    ) -> Result<Region> {
        let exposed = describe(key, spans, backing, options)?;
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
        if HAS_ROOM_FOR_CODE && self.0.is_counted.load(Ordering::Relaxed) {
            exposed.start_counting();
        }
        if HAS_ROOM_FOR_CODE && self.0.serves_cards.load(Ordering::Relaxed) {
            claim_overlapping(&regions, &exposed);
        }
        Ok(self.list(exposed))
    }

    #[inline]
    fn list(&self, exposed: Arc<Exposed>) -> Region {
        if HAS_ROOM_FOR_CODE && !exposed.is_remappable {
            self.0.segments.write().add(&exposed);
        }
        Region {
            exposed,
            domain: self.clone(),
        }
    }

    /// The segment of a region that holds all of `buffer`.
    #[doc(hidden)]
    pub fn lasting_around(&self, buffer: Span) -> Option<Lasting> {
        self.0.segments.read().around(buffer)
    }

    /// The region with this key, if peers' cards may reach it: it is one segment, and no one counts
    /// its accesses.
    #[doc(hidden)]
    pub fn lasting(&self, key: u64) -> Option<Lasting> {
        let region = self.find(key).filter(|region| !region.is_counted())?;
        let regions = self.0.regions.read();
        self.0.serves_cards.store(true, Ordering::Relaxed);
        claim_overlapping(&regions, &region);
        match region.spans[..] {
            [span] if span.len > 0 && !region.is_remappable => Lasting::enter(&region, span),
            _ => None,
        }
    }

    /// Closes all regions to peers' cards, from now on.
    pub(crate) fn count_accesses(&self) {
        let regions = self.0.regions.write();
        if !self.0.is_counted.swap(true, Ordering::Relaxed) {
            regions.iter().for_each(|region| region.start_counting());
        }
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
        if HAS_ROOM_FOR_CODE {
            self.0.segments.write().remove(exposed);
        }
    }

    /// Orders the atomics that the CPU has no instruction for.
    pub(crate) fn lock_wide_atomics(&self) -> MutexGuard<'_, ()> {
        self.0.wide_atomics.lock()
    }
}

/// Leaves the atomics of regions that overlap to CPUs, since a card would have only one region's.
fn claim_overlapping(regions: &HashTable<Arc<Exposed>>, region: &Arc<Exposed>) {
    let starts_in = |a: &Span, b: &Span| a.start.addr().wrapping_sub(b.start.addr()) < b.len;
    let meets = |a: &Span| (region.spans.iter()).any(|b| starts_in(a, b) || starts_in(b, a));
    for other in regions.iter().filter(|it| !Arc::ptr_eq(it, region)) {
        if other.spans.iter().any(meets) {
            other.claim_atomics();
            region.claim_atomics();
        }
    }
}

#[inline]
fn copy_of(spans: &[Span]) -> Result<Vec<Span>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(spans.len())?;
    copy.extend_from_slice(spans);
    Ok(copy)
}

#[inline]
fn describe(
    key: u64,
    spans: Vec<Span>,
    backing: Backing,
    options: &RegionOptions,
) -> Result<Arc<Exposed>> {
    let bounds = Bounds::of(&spans, options)
        .ok_or_else(|| error!(Invalid, "the segments are longer than the address space"))?;
    try_arc(Exposed {
        kept: Mutex::default(),
        is_counted: options.counter.is_some().into(),
        has_cpu_atomics: false.into(),
        is_remappable: matches!(backing, Backing::Borrowed) && !options.is_lasting,
        key,
        bounds,
        backing,
        spans,
        counter: Mutex::new(options.counter.clone()),
        users: 0.into(),
    })
}

impl core::fmt::Debug for Domain {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Domain").finish_non_exhaustive()
    }
}
