//! Making regions, and hearing of what peers do to them.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::engine::Engine;
use crate::device::{Device, DeviceList};
use crate::engine::post::Reporting;
use crate::memory::{SharedMemory, Span, try_vec};
use crate::region::{Backing, Window};
use crate::{ErrorKind, Region, RegionOptions, Result};

impl<F: Device> Engine<F> {
    /// Registers these segments as one region, which owns them. On an error they stay where they
    /// are.
    pub fn register(
        &mut self,
        segments: &mut Vec<Vec<u8>>,
        options: &RegionOptions,
    ) -> Result<Region> {
        let mut spans = Vec::new();
        spans.try_reserve_exact(segments.len())?;
        spans.extend(segments.iter_mut().map(|segment| Span {
            start: segment.as_mut_ptr(),
            len: segment.len(),
        }));
        let region = self.insert_region(spans, Backing::Owned(Vec::new().into()), options)?;
        if let Backing::Owned(owner) = &region.exposed().backing {
            core::mem::swap(&mut *owner.lock(), segments);
        }
        Ok(region)
    }

    /// Allocates a window: a region of zeros that peers on this host map, so that their puts, gets
    /// and native atomics need no help from us. Without a device for that, it is a plain region.
    pub fn allocate(&mut self, len: usize, options: &RegionOptions) -> Result<Region> {
        let whole = len
            .checked_add(Window::OVERHEAD)
            .ok_or(ErrorKind::OutOfMemory)?;
        for place in (0..self.devices.count()).filter(|_| options.counter.is_none()) {
            if !self.devices.is_trusted(place) {
                continue;
            }
            let device = self.devices.at(place);
            match device.allocate(whole) {
                Ok(memory) => {
                    let name = device.name();
                    return self.publish_window(memory, len, name, options);
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                Err(error) => return Err(error),
            }
        }
        // Words, so that atomics find it aligned.
        let mut words = try_vec(0u128, len.div_ceil(16))?;
        let span = Span {
            start: words.as_mut_ptr().cast(),
            len,
        };
        self.insert_region(
            try_vec(span, 1)?,
            Backing::Aligned { _words: words },
            options,
        )
    }

    /// Chooses how one receive context hears of one-sided operations. What a peer does through
    /// its own mapping of a window is not seen.
    pub fn set_reporting(&mut self, context: u16, reporting: Reporting) -> Result<()> {
        self.state.tables.target.set_reporting(context, reporting)
    }

    /// Has [`Reporting`] count every atomic that fetches as a read, as libfabric does.
    #[doc(hidden)]
    pub fn count_fetches_as_reads(&mut self) {
        self.state.tables.target.count_fetches_as_reads();
    }

    fn insert_region(
        &self,
        spans: Vec<Span>,
        backing: Backing,
        options: &RegionOptions,
    ) -> Result<Region> {
        let key = options.key.map_or_else(|| self.platform().random(), Ok)?;
        self.domain().insert(key, spans, backing, options)
    }

    fn publish_window(
        &mut self,
        memory: Box<dyn SharedMemory>,
        len: usize,
        device: &'static str,
        options: &RegionOptions,
    ) -> Result<Region> {
        let window = Window::new(memory)
            .filter(|window| window.data().len >= len)
            .ok_or(ErrorKind::OutOfMemory)?;
        let region = self.insert_region(
            try_vec(window.data().take(len), 1)?,
            Backing::Shared(window),
            options,
        )?;
        let exposed = region.exposed();
        if let Backing::Shared(window) = &exposed.backing {
            window.publish(exposed.key, exposed.bounds);
        }
        self.state.windows.add(exposed, device)?;
        // Each peer must have the mapping before any message that tells it the key.
        self.state.wake_all();
        Ok(region)
    }
}
