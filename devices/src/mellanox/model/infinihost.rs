//! How Tavor and Arbel read a send ring: by following the links from where a doorbell points.

use alloc::vec::Vec;

use tagwire_core::rings::Generation;

use super::request::Request;
use super::ring::{RecordMemory, Ring, word};
use super::violation::Violation::*;
use super::violation::{Checked, require};

/// What one entry, or a doorbell, says of the next entry.
pub(super) struct Link {
    pub address: u32,
    pub opcode: u8,
    pub doorbelled: bool,
    pub len: usize,
}

impl Link {
    pub fn new(first: u32, second: u32) -> Self {
        Self {
            address: first & !0x3f,
            opcode: first as u8 & 0x1f,
            doorbelled: second & 0x80 != 0,
            len: 16 * (second & 0x3f) as usize,
        }
    }

    pub fn of(slot: &[u8]) -> Self {
        Self::new(word(slot, 0), word(slot, 4))
    }
}

pub(super) struct SendQueue {
    pub ring: Ring,
    /// Arbel's count of entries.
    pub record: Option<RecordMemory>,
    fenced_record: u32,
    /// The number of the first entry that no doorbell has announced.
    next: u32,
}

impl SendQueue {
    pub fn new(ring: Ring, record: Option<RecordMemory>) -> Self {
        Self {
            ring,
            record,
            fenced_record: 0,
            next: 0,
        }
    }

    fn count(&self) -> u32 {
        self.record.as_ref().map_or(0, |record| record.read(0))
    }

    /// Judges the stores since the last fence, any subset of which a card could have seen.
    pub fn observe(&mut self) -> Checked {
        let count = self.count();
        let counted_more = core::mem::replace(&mut self.fenced_record, count) != count;
        if self.ring.is_fenced() {
            return Ok(());
        }
        require(!counted_more, MissingFence)?;
        for n in 0..self.ring.count {
            let (now, before) = (self.ring.now(n), self.ring.fenced(n));
            if word(now, 4) != word(before, 4) && Link::of(now).len != 0 {
                // The first word of the target may already be on its way to the entry after.
                let target_is_visible = self.ring.now(n + 1)[4..] == self.ring.fenced(n + 1)[4..];
                require(now[..4] == before[..4] && target_is_visible, EarlyOwner)?;
            }
        }
        Ok(())
    }

    /// Whether Tavor's newest entry has taken the slot that held the link to the next one to run.
    fn chain_fills_ring(&self) -> bool {
        let ends_chain = |ahead| Link::of(self.ring.now(self.next.wrapping_add(ahead))).len == 0;
        (0..self.ring.count).position(ends_chain) == Some(self.ring.count as usize - 1)
    }

    /// The requests that a doorbell announces. `flushed` says that a flush came just before.
    pub fn doorbell(
        &mut self,
        words: [u32; 2],
        flushed: bool,
        running: usize,
    ) -> Checked<Vec<Request>> {
        require(self.ring.is_fenced(), MissingFence)?;
        let first = Link::new(words[0], words[1]);
        let (generation, count) = if self.record.is_some() {
            require(flushed && self.count() == self.fenced_record, MissingFence)?;
            let (count, counter) = (words[0] >> 24, words[0] >> 8 & 0xffff);
            let follows = count > 0 && counter == self.next & 0xffff;
            require(follows, BadDoorbell("does not count from the next entry"))?;
            let agrees = self.count() == (counter + count) & 0xffff;
            require(agrees, BadDoorbell("disagrees with its record"))?;
            (Generation::Arbel, Some(count as usize))
        } else {
            let follows = first.address == self.ring.address(self.next);
            require(follows, BadDoorbell("does not point at the next entry"))?;
            (Generation::Tavor, None)
        };

        let mut requests = Vec::new();
        loop {
            let mut link = Link::of(self.ring.now(self.next.wrapping_sub(1)));
            if requests.is_empty() {
                if count.is_none() && self.chain_fills_ring() {
                    link = Link {
                        doorbelled: true,
                        ..first
                    };
                }
                let agrees = (link.opcode, link.len) == (first.opcode, first.len);
                require(agrees, BadDoorbell("disagrees with the link to its entry"))?;
            } else if count.map_or(link.len == 0, |count| count == requests.len()) {
                return Ok(requests);
            }
            let has_room = running + requests.len() < self.ring.count as usize;
            require(has_room, Overrun("send queue"))?;
            let follows = link.address == self.ring.address(self.next);
            require(follows, BadRequest("does not link to the next slot"))?;
            let is_marked = link.doorbelled == (count.is_some() || requests.is_empty());
            require(is_marked, BadRequest("has the wrong doorbell bit"))?;
            let entry = self.ring.now(self.next).get(..link.len);
            let entry = entry.filter(|entry| !entry.is_empty());
            let entry = entry.ok_or(BadRequest("does not fit its slot"))?;
            let name = link.address | (link.len / 16) as u32;
            requests.push(Request::parse(generation, link.opcode, entry, name)?);
            self.next = self.next.wrapping_add(1);
        }
    }
}
