//! BlueFlame: handing Hermon a copy of an entry, which saves it the trip to memory.

use super::{Bus, CHUNK, MappedBus, register};
use crate::Result;
use crate::mmio::{Region, Uncached, WriteCombining, WriteOnly};

/// A doorbell page, and the BlueFlame page that may come with it. All queues that ring this page
/// share one `Page`, from any thread.
pub struct Page<B> {
    bus: B,
    buffer_len: usize,
    /// The offset of the buffer to use next. The card expects the two in turn, whoever writes.
    toggle: spin::Mutex<usize>,
}

impl Page<MappedBus> {
    /// The pages of a real card. `blueflame` comes with the length of each of its two buffers; one
    /// that cannot hold them is left unused.
    pub fn mapped(
        doorbells: Region<Uncached, WriteOnly>,
        blueflame: Option<(Region<WriteCombining, WriteOnly>, usize)>,
    ) -> Result<Self> {
        doorbells.register::<u64>(register::COMPLETION)?;
        let usable = |(page, len): &(Region<_, _>, usize)| {
            len.is_multiple_of(CHUNK) && *len <= page.size() / 2 && page.at::<u64>(0).is_some()
        };
        let (blueflame, buffer_len) = blueflame.filter(usable).unzip();
        let bus = MappedBus {
            doorbells,
            blueflame,
            #[cfg(not(target_pointer_width = "64"))]
            halves: spin::Mutex::new(()),
        };
        Ok(Self::new(bus, buffer_len.unwrap_or(0)))
    }
}

impl<B: Bus> Page<B> {
    /// A page behind any bus. A `buffer_len` of 0 means that there is no BlueFlame.
    pub fn new(bus: B, buffer_len: usize) -> Self {
        Self {
            bus,
            buffer_len,
            toggle: spin::Mutex::new(0),
        }
    }

    /// The way to the card.
    #[inline]
    pub fn bus(&self) -> &B {
        &self.bus
    }

    /// The longest entry that BlueFlame takes, or 0.
    #[inline]
    pub fn blueflame_len(&self) -> usize {
        self.buffer_len
    }

    /// Copies an entry that is complete in its ring, in whole chunks.
    #[inline]
    pub(super) fn blueflame(&self, words: impl ExactSizeIterator<Item = u64>) {
        let mut toggle = self.toggle.lock();
        self.bus.flush();
        self.bus.combine(*toggle, words);
        // The copy must leave this CPU before another one fills the other buffer.
        self.bus.flush();
        *toggle ^= self.buffer_len;
    }
}
