//! How each generation reads a receive ring.

use alloc::vec;
use alloc::vec::Vec;

use tagwire_core::Result;
use tagwire_core::rings::Generation;

use super::infinihost::Link;
use super::request::Extent;
use super::ring::{RecordMemory, Ring, word};
use super::violation::Violation::*;
use super::violation::{Checked, require};

pub(super) struct ReceiveQueue {
    generation: Generation,
    pub ring: Ring,
    pub record: Option<RecordMemory>,
    /// How many entries Tavor's doorbells have announced.
    announced: u32,
    taken: u32,
}

/// A posted receive.
pub(super) struct Buffer {
    pub extents: Vec<Extent>,
    /// How its completion names it.
    pub name: u32,
}

impl ReceiveQueue {
    pub fn new(generation: Generation, depth: u32) -> Result<Self> {
        let stride = if generation == Generation::Hermon {
            16
        } else {
            64
        };
        let has_record = generation != Generation::Tavor;
        Ok(Self {
            generation,
            ring: Ring::new(depth.next_power_of_two(), stride, 0)?,
            record: has_record.then(RecordMemory::new).transpose()?,
            announced: 0,
            taken: 0,
        })
    }

    /// Tavor's doorbell.
    pub fn doorbell(&mut self, words: [u32; 2]) -> Checked {
        require(
            self.record.is_none(),
            BadDoorbell("for receives is Tavor's alone"),
        )?;
        require(self.ring.is_fenced(), MissingFence)?;
        let link = Link::of(self.ring.now(self.announced.wrapping_sub(1)));
        let expected = self.ring.address(self.announced) | (link.len / 16) as u32;
        require(
            words[0] == expected,
            BadDoorbell("does not describe the next receive"),
        )?;
        self.announced = self
            .announced
            .wrapping_add((words[1].wrapping_sub(1) & 0xff) + 1);
        Ok(())
    }

    /// The oldest posted receive. Any thread may ask.
    pub fn take(&mut self) -> Checked<Option<Buffer>> {
        let posted = self
            .record
            .as_ref()
            .map_or(self.announced, |record| record.read(0));
        let waiting = posted.wrapping_sub(self.taken) & 0xffff;
        require(waiting <= self.ring.count, Overrun("receive queue"))?;
        if waiting == 0 {
            return Ok(None);
        }
        let n = self.taken;
        self.taken = n.wrapping_add(1);
        let slot = self.ring.fenced(n);
        let (segments, name) = match self.generation {
            Generation::Hermon => (0..slot.len(), n << 16),
            _ => {
                let len = self.linked_len(n)?;
                (16..len, self.ring.address(n) | (len / 16) as u32)
            }
        };
        let mut now = vec![0; segments.len()];
        let copied = (self.ring.memory).copy_out(self.ring.offset(n) + segments.start, &mut now);
        require(copied && now == slot[segments], MissingFence)?;
        let ends_list = |segment: &&[u8]| (word(segment, 0), word(segment, 4)) == (0, 0x100);
        let segments = now.chunks(16).take_while(|segment| !ends_list(segment));
        let extents = segments.map(Extent::from_data_segment).collect();
        Ok(Some(Buffer { extents, name }))
    }

    fn linked_len(&self, n: u32) -> Checked<usize> {
        let (previous, slot) = (self.ring.fenced(n.wrapping_sub(1)), self.ring.fenced(n));
        let link = Link::of(previous);
        let follows = link.address == self.ring.address(n);
        require(follows, BadRequest("does not link to the next slot"))?;
        let is_well_formed = match self.generation {
            // In a full ring the newest entry, which ends the chain, lies just before the oldest.
            Generation::Tavor => link.doorbelled && link.opcode == 1 && word(slot, 8) == 8,
            _ => link.len == slot.len(),
        };
        require(
            is_well_formed,
            BadRequest("to receive has a malformed link"),
        )?;
        Ok(if link.len == 0 {
            slot.len()
        } else {
            link.len.min(slot.len())
        })
    }
}
