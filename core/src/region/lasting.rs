//! Lets a card keep memory registered for as long as its region lasts.
//!
//! The region itself holds each registration, and drops it when it is revoked. So revocation needs
//! no progress, and memory that is later mapped at the same address is never taken for the old.
//!
//! Most cards' atomics are atomic only with each other. So a region's are all done by one such card,
//! or all by CPUs. The first that a CPU does ends the card's registration, and no card gets another.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::sync::atomic::Ordering;

use super::{Exposed, Rights};
use crate::memory::{Span, try_push};
use crate::{ErrorKind, Result};

/// A shorter segment is never worth a direct copy, so it is not found by its address.
const SHORTEST: usize = 16 << 10;
/// How many segments that start nearer to an address may hide one that holds it.
const MOST_OVERLAPS: usize = 8;

type Thing = Arc<dyn Any + Send + Sync>;

/// The registrations that a region holds.
#[derive(Default)]
pub(crate) struct Kept {
    things: Vec<Thing>,
    /// The one through which a card does all of the region's atomics.
    atomics: Option<Thing>,
}

impl Kept {
    pub fn clear(&mut self) {
        self.things.clear();
        self.end_atomics();
    }

    #[cold]
    pub fn end_atomics(&mut self) {
        // Another thread may be looking at it, and it must end here.
        while (self.atomics.as_ref()).is_some_and(|it| Arc::strong_count(it) > 1) {
            core::hint::spin_loop();
        }
        self.atomics = None;
    }
}

/// One segment of a region, which cannot be revoked while this lives.
pub struct Lasting {
    region: Arc<Exposed>,
    span: Span,
}

impl Lasting {
    pub(super) fn enter(region: &Arc<Exposed>, span: Span) -> Option<Self> {
        region.enter().then(|| Self {
            region: region.clone(),
            span,
        })
    }

    /// The memory.
    pub fn span(&self) -> Span {
        self.span
    }

    /// What peers call the region's first byte.
    pub fn base(&self) -> u64 {
        self.region.bounds.base
    }

    /// What peers may do to the region.
    pub fn rights(&self) -> Rights {
        self.region.bounds.rights
    }

    /// The first thing of this type and description that the region holds.
    pub fn kept<T: Any + Send + Sync>(&self, is_it: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        let kept = self.region.kept.lock();
        let mut all = kept.things.iter().chain(&kept.atomics);
        let found = all.find(|it| it.downcast_ref().is_some_and(&is_it));
        found?.clone().downcast().ok()
    }

    /// Has the region hold `thing` until it is revoked, or accesses to it come to be counted.
    pub fn keep(&self, thing: Thing) -> Result<()> {
        try_push(&mut self.region.kept.lock().things, thing)
    }

    /// Like [`keep`](Self::keep), for what lets peers in unseen. It fails if accesses are counted.
    pub fn keep_open(&self, thing: Thing) -> Result<()> {
        let mut kept = self.region.kept.lock();
        // Looked at under the lock, so that whoever starts to count finds `thing`.
        if self.region.is_counted() {
            return Err(ErrorKind::Denied.into());
        }
        try_push(&mut kept.things, thing)
    }

    /// Whether neither a CPU nor a card has the region's atomics yet.
    pub fn has_free_atomics(&self) -> bool {
        self.are_atomics_free(&self.region.kept.lock())
    }

    fn are_atomics_free(&self, kept: &Kept) -> bool {
        kept.atomics.is_none() && !self.region.has_cpu_atomics.load(Ordering::Relaxed)
    }

    /// Like [`keep_open`](Self::keep_open), for what lets a card do atomics, if those are free.
    /// `thing` is dropped before a CPU does one, which waits for its clones: keep none.
    pub fn keep_atomics(&self, thing: Thing) -> Result<()> {
        let mut kept = self.region.kept.lock();
        if self.region.is_counted() || !self.are_atomics_free(&kept) {
            return Err(ErrorKind::Denied.into());
        }
        kept.atomics = Some(thing);
        Ok(())
    }
}

impl Drop for Lasting {
    fn drop(&mut self) {
        self.region.leave();
    }
}

/// The long segments of a domain's regions, in the order of their addresses.
#[derive(Default)]
pub(super) struct Segments(Vec<(Span, Arc<Exposed>)>);

impl Segments {
    /// A segment that there is no memory to list is only slower to move.
    pub fn add(&mut self, region: &Arc<Exposed>) {
        for span in region.spans.iter().filter(|span| span.len >= SHORTEST) {
            if self.0.try_reserve(1).is_ok() {
                self.0.insert(self.after(*span), (*span, region.clone()));
            }
        }
    }

    pub fn remove(&mut self, region: &Arc<Exposed>) {
        for span in region.spans.iter().filter(|span| span.len >= SHORTEST) {
            let before = self.0[..self.after(*span)].iter().enumerate().rev();
            let mut same = before.take_while(|(_, it)| it.0.start == span.start);
            if let Some((at, _)) = same.find(|(_, it)| Arc::ptr_eq(&it.1, region)) {
                self.0.remove(at);
            }
        }
    }

    pub fn around(&self, buffer: Span) -> Option<Lasting> {
        let end = |span: Span| span.start.addr().saturating_add(span.len);
        let nearest = self.0[..self.after(buffer)].iter().rev();
        let (span, region) = (nearest.take(MOST_OVERLAPS)).find(|it| end(it.0) >= end(buffer))?;
        Lasting::enter(region, *span)
    }

    /// The place of the first segment that starts after `span` does.
    fn after(&self, span: Span) -> usize {
        self.0.partition_point(|it| it.0.start <= span.start)
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;
    use crate::{Counter, Domain, RegionOptions};

    fn lasting_as(key: u64) -> RegionOptions {
        RegionOptions::default().key(key).lasting()
    }

    #[test]
    fn no_card_has_the_atomics_of_regions_that_overlap() {
        let (domain, all) = (Domain::new().unwrap(), Span::of(&[0; 64]));
        // SAFETY: the memory is static, and no one touches it.
        let lend = |key, span| unsafe { domain.register(&[span], &lasting_as(key)) }.unwrap();
        let is_free = |key| domain.lasting(key).unwrap().has_free_atomics();
        let _early = [
            lend(1, all.take(16)),
            lend(2, all.skip(8).take(16)),
            lend(3, all.skip(24)),
        ];
        assert_eq!([1, 2, 3].map(is_free), [false, false, true]);
        let thing = Arc::new(());
        let held = Arc::downgrade(&thing);
        domain.lasting(3).unwrap().keep_atomics(thing).unwrap();
        let _late = lend(4, all.skip(56));
        assert_eq!(held.strong_count(), 0);
    }

    #[test]
    fn a_region_holds_a_registration_until_it_is_revoked() {
        let (domain, memory) = (Domain::new().unwrap(), vec![0u8; 4 * SHORTEST]);
        let all = Span::of(&memory);
        // SAFETY: the memory outlives both, and no one touches it.
        let lend = |span| unsafe { domain.register_buffers(&[span]) }.unwrap();
        let (outer, inner) = (lend(all.skip(1)), lend(all.skip(9).take(SHORTEST)));
        let found = |span| domain.lasting_around(span).map(|it| it.span().len);
        assert_eq!(found(all.skip(9).take(5)), Some(SHORTEST));
        assert_eq!(found(all.skip(9)), Some(all.len - 1));
        assert_eq!(found(all), None);
        assert!(domain.lasting(outer.key()).is_none());

        let (lasting, thing) = (domain.lasting_around(all.skip(1)).unwrap(), Arc::new(7u8));
        lasting.keep(thing.clone()).unwrap();
        assert!(lasting.kept(|it: &u8| *it == 7).is_some() && !outer.try_revoke());
        drop(lasting);
        assert!(outer.try_revoke() && inner.try_revoke());
        assert_eq!(
            (Arc::strong_count(&thing), found(all.skip(9).take(5))),
            (1, None)
        );
    }

    #[test]
    fn atomics_belong_to_one_card_until_a_cpu_does_one() {
        let (domain, mut word) = (Domain::new().unwrap(), 0u64);
        let span = Span::of_mut(zerocopy::IntoBytes::as_mut_bytes(&mut word));
        // SAFETY: the word outlives the region.
        let region = unsafe { domain.register(&[span], &lasting_as(5)) }.unwrap();
        let (lasting, first) = (domain.lasting(5).unwrap(), Arc::new(()));
        let held = Arc::downgrade(&first);
        lasting.keep_atomics(first).unwrap();
        assert!(lasting.keep_atomics(Arc::new(())).is_err() && held.strong_count() == 1);
        region.word(0).unwrap();
        assert!(lasting.keep_atomics(Arc::new(())).is_err() && held.strong_count() == 0);
    }

    #[test]
    fn memory_that_may_be_remapped_is_never_kept() {
        let (domain, memory) = (Domain::new().unwrap(), vec![0u8; SHORTEST]);
        let (all, options) = (Span::of(&memory), RegionOptions::default().key(5));
        // SAFETY: the memory outlives the region, and no one touches it.
        let _region = unsafe { domain.register(&[all], &options) }.unwrap();
        assert!(domain.lasting(5).is_none() && domain.lasting_around(all).is_none());
    }

    #[test]
    fn a_region_whose_accesses_are_counted_is_closed_to_cards() {
        let counts: [fn(&Domain, &crate::Region); 2] = [
            |domain, _| domain.count_accesses(),
            |_, region| region.bind(&Counter::new().unwrap()),
        ];
        for count in counts {
            let (domain, options) = (Domain::new().unwrap(), lasting_as(5));
            // SAFETY: the memory is static, and no one touches it.
            let region = unsafe { domain.register(&[Span::of(&[0; 8])], &options) }.unwrap();
            let (lasting, thing) = (domain.lasting(5).unwrap(), Arc::new(()));
            lasting.keep_open(thing.clone()).unwrap();
            count(&domain, &region);
            assert!(domain.lasting(5).is_none() && lasting.keep_open(thing.clone()).is_err());
            assert_eq!(Arc::strong_count(&thing), 1);
        }
    }
}
