//! Windows: offering ours to the peers of this host, and reaching theirs through our own mapping.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;
use core::sync::atomic::{Ordering, fence};

use hashbrown::HashTable;

use super::buffers::Lent;
use super::outgoing::{Outgoing, Update, Work};
use super::post::Flags;
use super::target::rights_for;
use crate::device::{Device, Link};
use crate::hash::fold;
use crate::memory::{HAS_ROOM_FOR_CODE, SharedMemory, Span, try_push};
use crate::region::{Backing, Bounds, Exposed, Window, words};
use crate::{Remote, Result, Rights, atomic};

/// Our windows, oldest first, for the links that have yet to hear of them.
#[derive(Default)]
pub(super) struct OwnWindows {
    windows: Vec<OwnWindow>,
    total: u64,
}

struct OwnWindow {
    serial: u64,
    /// Its name outlasts a restart, and its place may not.
    device: &'static str,
    region: Weak<Exposed>,
}

impl OwnWindows {
    pub fn add(&mut self, region: &Arc<Exposed>, device: &'static str) -> Result<()> {
        if self.windows.len() == self.windows.capacity() {
            self.windows.retain(|own| own.region.strong_count() > 0);
            self.windows.try_reserve(self.windows.len())?;
        }
        let (serial, region) = (self.total, Arc::downgrade(region));
        try_push(
            &mut self.windows,
            OwnWindow {
                serial,
                device,
                region,
            },
        )?;
        self.total += 1;
        Ok(())
    }

    /// Shares those that a link has not been offered. `offered` counts the ones that it has.
    #[inline]
    pub fn offer(&self, offered: &mut u64, device: &mut dyn Device, link: Link) {
        if *offered == self.total {
            return;
        }
        let first = self.windows.partition_point(|own| own.serial < *offered);
        for own in &self.windows[first..] {
            if own.device == device.name()
                && let Some(region) = own.region.upgrade()
                && let Backing::Shared(window) = &region.backing
            {
                region.claim_atomics();
                device.share(link, window.memory());
            }
        }
        *offered = self.total;
    }
}

struct Mapped {
    key: u64,
    bounds: Bounds,
    window: Window,
}

/// One peer's windows. An access that is to fail is left for the peer, so that there is one judge.
#[derive(Default)]
pub(super) struct PeerWindows {
    by_key: HashTable<Mapped>,
    /// Whether a put to one of them may not be visible to others yet.
    has_buffered_stores: Cell<bool>,
}

impl PeerWindows {
    pub fn is_empty(&self) -> bool {
        !HAS_ROOM_FOR_CODE || self.by_key.is_empty()
    }

    /// Without the mapping, a window is still reached through the stream, so this cannot fail.
    pub fn add(&mut self, memory: Box<dyn SharedMemory>) {
        let hash = |mapped: &Mapped| fold(mapped.key, 0);
        if HAS_ROOM_FOR_CODE
            && let Some(window) = Window::new(memory)
            && let Some((key, bounds)) = window.published()
            && self.by_key.try_reserve(1, hash).is_ok()
        {
            let mapped = Mapped {
                key,
                bounds,
                window,
            };
            let same = |known: &Mapped| known.key == key;
            self.by_key.entry(hash(&mapped), same, hash).insert(mapped);
        }
    }

    /// Unmaps the windows that have ended, of which no one tells us.
    pub fn sweep(&mut self) {
        self.by_key.retain(|mapped| mapped.window.is_live());
    }

    /// Waits for our stores to the windows to leave the CPU, as a later load would not.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn drain_stores(&self) {
        if self.has_buffered_stores.get() {
            self.has_buffered_stores.set(false);
            fence(Ordering::SeqCst);
        }
    }

    /// Carries out an operation here and now, if that needs nothing of the peer. Every earlier
    /// access must have taken effect.
    pub fn apply(&self, op: &Outgoing) -> bool {
        match &op.work {
            Work::Flush => {
                self.drain_stores();
                true
            }
            _ if self.is_empty() => false,
            Work::Send(_) | Work::Put { data: Some(_), .. } => false,
            Work::Put { at, data: None } => self.put(*at, &op.bytes, op.post.flags),
            Work::Get(at) => self.get(*at, &op.bytes),
            Work::Atomic(update) => self.update(update, &op.bytes, op.len).is_some(),
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn put(&self, at: Remote, bytes: &Lent, flags: Flags) -> bool {
        let Some(mut target) = self.range(at, bytes.len(), Rights::WRITE) else {
            return false;
        };
        let mut store = |piece: &[u8]| {
            // SAFETY: `range` has checked that the window holds all the pieces.
            unsafe { words::copy_in(piece.as_ptr(), target.take(piece.len())) };
            target = target.skip(piece.len());
        };
        match bytes.as_slice() {
            Some(whole) => store(whole),
            None => bytes.slices(0, usize::MAX).for_each(store),
        }
        self.has_buffered_stores.set(true);
        if !flags.contains(Flags::LOCAL) {
            self.drain_stores();
        }
        true
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn get(&self, at: Remote, into: &Lent) -> bool {
        let Some(mut source) = self.range(at, into.len(), Rights::READ) else {
            return false;
        };
        self.drain_stores();
        let mut load = |piece: Span| {
            // SAFETY: `range` has checked the window, and the pieces of a get are writable.
            unsafe { words::copy_out(source.take(piece.len), piece.start) };
            source = source.skip(piece.len);
        };
        match into.as_span() {
            Some(whole) => load(whole.span()),
            None => into.spans(0, usize::MAX).for_each(load),
        }
        true
    }

    /// `len` is that of the range in the window.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn update(&self, update: &Update, operands: &Lent, len: usize) -> Option<()> {
        let (datatype, operation, size) =
            (update.datatype, update.operation, update.datatype.size());
        let target = self.range(
            update.at,
            len,
            rights_for(operation, update.results.is_some()),
        )?;
        let operands = Span::of(operands.as_slice()?);
        // A copied operation holds its comparands behind its operands.
        let compare = match update.compare.as_slice()? {
            [] => operands.skip(len),
            apart => Span::of(apart),
        };
        if !datatype.is_native() || !target.start.addr().is_multiple_of(size) {
            return None;
        }
        self.drain_stores();
        for at in (0..len).step_by(size) {
            let old = &mut [0; 8][..size];
            // SAFETY: `range` has checked the window. The results may overlap the operands, so each
            // is stored only once its operand is out of use.
            unsafe {
                let [operand, compare] =
                    [operands, compare].map(|all| all.skip(at).take(size).bytes());
                atomic::apply(
                    datatype,
                    operation,
                    target.start.add(at),
                    1,
                    operand,
                    compare,
                    Some(old),
                );
            }
            match update
                .results
                .as_ref()
                .map(|results| (results, results.as_span()))
            {
                Some((_, Some(whole))) => _ = whole.part(at, size).store(old),
                Some((pieces, None)) => _ = pieces.store(at, old),
                None => {}
            }
        }
        Some(())
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn range(&self, at: Remote, len: usize, needs: Rights) -> Option<Span> {
        HAS_ROOM_FOR_CODE.then_some(())?;
        let mapped = self.by_key.find(fold(at.key, 0), |it| it.key == at.key)?;
        let offset = mapped.bounds.check(at.address, len as u64, needs).ok()?;
        // Earlier puts come first, as they would in the stream.
        fence(Ordering::AcqRel);
        let range = mapped.window.data().skip(offset).take(len);
        mapped.window.is_live().then_some(range)
    }
}
