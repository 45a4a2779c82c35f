//! The areas that a context can map, laid end to end in one block of memory.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering};

use tagwire_core::mmio::{Dma, Region};
use tagwire_core::{Result, error};

use super::Config;

/// An area, numbered as in the kernel's mapping tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Area {
    PioBody = 1,
    PioStart = 2,
    Credits = 3,
    Headers = 4,
    Eager = 5,
    Registers = 6,
    Events = 7,
    Status = 8,
    Tail = 9,
    SharedPage = 10,
    SharedHeaders = 11,
    SharedEager = 12,
    Completions = 13,
}

impl Area {
    pub(super) const ALL: [Self; 13] = {
        use Area::*;
        [
            PioBody,
            PioStart,
            Credits,
            Headers,
            Eager,
            Registers,
            Events,
            Status,
            Tail,
            SharedPage,
            SharedHeaders,
            SharedEager,
            Completions,
        ]
    };
}

/// Where each area lies, in bytes.
pub struct Layout {
    ranges: [Range<usize>; 14],
    page: usize,
    size: usize,
}

impl Layout {
    /// For a system with pages of `page` bytes.
    pub fn new(config: &Config, page: usize) -> Self {
        Self::shared(config, page, 0)
    }

    /// The same, for a context that has so many subcontexts.
    pub fn shared(config: &Config, page: usize, subcontexts: usize) -> Self {
        let headers = (config.entries * config.entry).next_multiple_of(page);
        let eager = (config.buffers * config.buffer).next_multiple_of(page);
        let (mut ranges, mut size) = ([const { 0..0 }; 14], 0);
        for area in Area::ALL {
            let len = match area {
                Area::PioBody | Area::PioStart => config.credits * 64,
                Area::Headers => headers,
                Area::Eager => eager,
                Area::SharedPage => page * subcontexts.min(1),
                Area::SharedHeaders => headers * subcontexts,
                Area::SharedEager => eager * subcontexts,
                _ => page,
            };
            ranges[area as usize] = size..size + len.next_multiple_of(page);
            size = ranges[area as usize].end;
        }
        Self { ranges, page, size }
    }

    /// The bytes that all of them take.
    pub fn size(&self) -> usize {
        self.size
    }
}

pub(super) struct Memory {
    layout: Layout,
    region: Region<Dma>,
}

impl Memory {
    pub(super) fn new(layout: Layout, region: Region<Dma>) -> Result<Self> {
        match region.at::<u64>(layout.size - 8) {
            Some(_) => Ok(Self { layout, region }),
            None => Err(error!(Invalid, "the model's memory is too small")),
        }
    }

    /// Where `area` starts, if it is `len` bytes long once that is rounded to pages.
    pub(super) fn offset(&self, area: Area, len: usize) -> Option<usize> {
        let range = &self.layout.ranges[area as usize];
        (len.checked_next_multiple_of(self.layout.page)? == range.len()).then_some(range.start)
    }

    pub(super) fn words(&self, area: Area) -> &[AtomicU64] {
        let range = &self.layout.ranges[area as usize];
        let start = self.region.span().skip(range.start).start;
        // SAFETY: `new` checked the region's size and alignment, and atomics allow other writers.
        unsafe { core::slice::from_raw_parts(start.cast(), range.len() / 8) }
    }

    pub(super) fn get(&self, area: Area, offset: usize) -> u64 {
        u64::from_le(self.words(area)[offset / 8].load(Ordering::Acquire))
    }

    pub(super) fn set(&self, area: Area, offset: usize, value: u64) {
        self.words(area)[offset / 8].store(value.to_le(), Ordering::Release);
    }

    pub(super) fn fill(&self, area: Area, value: u64) {
        for word in self.words(area) {
            word.store(value, Ordering::Relaxed);
        }
    }

    pub(super) fn write(&self, area: Area, offset: usize, bytes: &[u8]) {
        let stored = self
            .region
            .copy_in(self.layout.ranges[area as usize].start + offset, bytes);
        debug_assert!(stored);
    }
}
