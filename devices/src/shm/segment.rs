//! The memory of one direction of a link, which its reader allocates: a header, slots and data.

use core::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

use tagwire_core::memory::SharedMemory;
use tagwire_core::settings::Settings;
use tagwire_core::{Result, error};

use super::direct::Board;
use super::ring::{Control, LINE, Ring, Slot};
use super::sync::Shared;
use super::{MEMORY, RING};

const HEADER: usize = 1024;
const PAGE: usize = 4096;

#[repr(C)]
struct Header {
    control: Control,
    board: Board,
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<Header>() <= HEADER && size_of::<Slot>() == LINE);

/// The size of a ring: the binary logarithm of the length of its data area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(u8);

impl Size {
    /// Three quarters of it, which an idle reader leaves free, hold the longest `send`.
    pub const LEAST: Self = Self(13);
    pub const MOST: Self = Self(24);

    pub fn from_code(code: u8) -> Option<Self> {
        (Self::LEAST.0..=Self::MOST.0)
            .contains(&code)
            .then_some(Self(code))
    }

    pub fn code(self) -> u8 {
        self.0
    }

    pub const fn data(self) -> usize {
        1 << self.0
    }

    const fn slots(self) -> usize {
        self.data() / 4 / LINE
    }

    /// The length of the segment.
    pub const fn footprint(self) -> usize {
        (HEADER + self.slots() * LINE + self.data()).next_multiple_of(PAGE)
    }
}

/// Memory that is known to hold a ring of its size.
pub struct Segment<M> {
    pub memory: M,
    pub size: Size,
}

impl<M: SharedMemory> Segment<M> {
    pub fn new(memory: M, size: Size) -> Result<Self> {
        let span = memory.span();
        if span.len < size.footprint() || !span.start.cast::<Header>().is_aligned() {
            return Err(error!(Protocol, "the peer's ring is smaller than it says"));
        }
        Ok(Self { memory, size })
    }

    /// See [`Ring::mark_closed`].
    pub fn mark_closed(&self) {
        // SAFETY: the ring is used only here.
        unsafe { self.parts() }.0.mark_closed();
    }

    pub fn is_closed(&self) -> bool {
        // SAFETY: the ring is used only here.
        unsafe { self.parts() }.0.is_closed()
    }

    /// # Safety
    /// The segment outlives the results.
    pub unsafe fn parts(&self) -> (Ring, Shared<Board>) {
        let start = self.memory.span().start;
        let header = start.cast::<Header>();
        // SAFETY: `new` checked that all of it fits, and any bytes are valid for each part.
        unsafe {
            let slots = start.add(HEADER);
            let data = slots.add(self.size.slots() * LINE);
            let ring = Ring::new(
                Shared::new(&raw const (*header).control),
                slice_from_raw_parts(slots.cast::<Slot>(), self.size.slots()),
                slice_from_raw_parts_mut(data, self.size.data()),
            );
            (ring, Shared::new(&raw const (*header).board))
        }
    }
}

/// Shares an endpoint's memory for rings among however many peers come.
pub struct RingMemory {
    total: usize,
    longest: usize,
    used: usize,
    rings: usize,
}

impl RingMemory {
    pub fn new(settings: &Settings, capacity: usize) -> Result<Self> {
        Ok(Self {
            total: settings.size(&MEMORY)?.min(capacity),
            longest: settings.size(&RING)?,
            used: 0,
            rings: 0,
        })
    }

    /// Rings halve each time that their number doubles, so each doubling costs the same.
    pub fn take(&mut self, most: Size) -> Result<Size> {
        let share = (self.total / 16 / (self.rings + 1)).min(self.longest.min(most.data()));
        let wanted = Size(share.max(Size::LEAST.data()).ilog2() as u8);
        let fits = |size: &Size| size.footprint() <= self.total - self.used;
        let Some(size) = [wanted, Size::LEAST].into_iter().find(fits) else {
            let (name, rings) = (MEMORY.name, self.rings);
            return Err(error!(
                Exhausted,
                "{name} is used up by the rings of {rings} peers"
            ));
        };
        self.used += size.footprint();
        self.rings += 1;
        Ok(size)
    }

    pub fn is_spent(&self) -> bool {
        self.total - self.used < Size::LEAST.footprint()
    }

    pub fn give_back(&mut self, size: Size) {
        self.used -= size.footprint();
        self.rings -= 1;
    }
}
