//! Whole frames on their way to a device.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use zerocopy::IntoBytes;

use super::buffers::Lent;
use crate::device::{AHEAD, Device, Link};
use crate::memory::{HAS_ROOM_FOR_CODE, Span};
use crate::wire::{Body, Pad};

/// Copying a payload this short is cheaper than giving the device one more part.
const COPY_LIMIT: usize = 256;
const PADDED: usize = 16 << 10;
const MAX_PARTS: usize = 64;

/// Some staged bytes, then some of the caller's, then perhaps the end of an operation.
struct Segment {
    staged: usize,
    borrowed: Span,
    op: Option<u32>,
}

/// Adding never fails: a lack of memory is remembered, and the connection is failed for it.
#[derive(Default)]
pub(super) struct Outbox {
    segments: VecDeque<Segment>,
    stage: Vec<u8>,
    /// How much of the stage has been sent.
    sent: usize,
    len: usize,
    /// How many bytes at the front a close must still send.
    owed: usize,
    out_of_memory: bool,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Whether a frame was lost for lack of memory.
    pub fn is_broken(&self) -> bool {
        self.out_of_memory
    }

    pub fn owed(&self) -> usize {
        self.owed
    }

    /// Notes that the peer is owed all that it holds now.
    pub fn owe(&mut self) {
        self.owed = self.len;
    }

    /// Whether it holds more than frames of our own.
    pub fn has_operations(&self) -> bool {
        self.segments.len() > 1 || self.segments.front().is_some_and(|only| only.op.is_some())
    }

    /// The bytes that have not been sent.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The part of them that we hold ourselves.
    pub fn staged(&self) -> usize {
        self.stage.len() - self.sent
    }

    #[inline]
    pub fn frame(&mut self, body: impl Body) {
        self.copy(body.header().as_bytes());
    }

    /// Comes before the header of a payload of `len` bytes. Behind a bare header, an aligned buffer
    /// would meet the slow case of [`copy`](crate::memory::copy) when the kernel copies it.
    #[inline]
    pub fn pad_for(&mut self, len: usize) {
        if len >= PADDED {
            self.frame(Pad { zeros: [0; _] });
        }
    }

    pub fn copy(&mut self, bytes: &[u8]) {
        self.stage_with(bytes.len(), |stage| stage.extend_from_slice(bytes));
    }

    /// Lets `append` add up to `most` bytes, which makes it the judge of how many there are.
    pub fn stage_with(&mut self, most: usize, append: impl FnOnce(&mut Vec<u8>)) {
        if self.stage.try_reserve(most).is_err() || self.open_segment().is_none() {
            self.out_of_memory = true;
            return;
        }
        let before = self.stage.len();
        append(&mut self.stage);
        let added = self.stage.len() - before;
        self.len += added;
        if let Some(last) = self.segments.back_mut() {
            last.staged += added;
        }
    }

    /// Adds `len` bytes from `offset` of `bytes`, and copies only the short pieces.
    ///
    /// # Safety
    /// `bytes` lives until they are written, or the outbox is dropped.
    pub unsafe fn borrow(&mut self, bytes: &Lent, offset: usize, len: usize) {
        for piece in bytes.slices(offset, len) {
            if piece.len() <= COPY_LIMIT {
                self.copy(piece);
            } else if let Some(segment) = self.open_segment() {
                segment.borrowed = Span::of(piece);
                self.len += piece.len();
            }
        }
    }

    /// Has `write` report `op` once the frame that was just added is gone.
    pub fn mark(&mut self, op: u32) {
        if let Some(last) = self.segments.back_mut() {
            last.op = Some(op);
        }
    }

    fn open_segment(&mut self) -> Option<&mut Segment> {
        if self
            .segments
            .back()
            .is_none_or(|last| last.borrowed.len > 0 || last.op.is_some())
        {
            if self.segments.try_reserve(1).is_err() {
                self.out_of_memory = true;
                return None;
            }
            self.segments.push_back(Segment {
                staged: 0,
                borrowed: Span::EMPTY,
                op: None,
            });
        }
        self.segments.back_mut()
    }

    /// Gives the device all that one call can carry. Returns how many bytes it took, for
    /// [`retire`](Self::retire), and whether that was all of them.
    pub fn write(&self, device: &mut dyn Device, link: Link) -> (usize, bool) {
        let mut parts = heapless::Vec::<&[u8], MAX_PARTS>::new();
        let (mut start, mut end) = (self.sent, self.sent);
        for segment in &self.segments {
            end += segment.staged;
            if segment.borrowed.len == 0 {
                continue;
            }
            if parts.len() + 3 > MAX_PARTS {
                break;
            }
            // SAFETY: the promise made to `borrow`.
            let pair = [&self.stage[start..end], unsafe { segment.borrowed.bytes() }];
            parts.extend(pair.into_iter().filter(|part| !part.is_empty()));
            start = end;
        }
        parts.extend((end > start).then(|| &self.stage[start..end]));
        let offered = parts.iter().map(|part| part.len()).sum();
        // Staged bytes may hold the ends of many messages, none of which may arrive untaken.
        let taken = match HAS_ROOM_FOR_CODE && self.staged() <= AHEAD {
            true => device.write_ahead(link, &parts),
            false => device.write(link, &parts),
        };
        let taken = taken.min(offered);
        (taken, taken == offered)
    }

    /// Drops `written` bytes from the front, stopping to return each operation that they end.
    pub fn retire(&mut self, written: &mut usize) -> Option<u32> {
        while let Some(segment) = self.segments.front_mut() {
            let staged = segment.staged.min(*written);
            let borrowed = segment.borrowed.len.min(*written - staged);
            segment.staged -= staged;
            segment.borrowed = segment.borrowed.skip(borrowed);
            self.sent += staged;
            self.len -= staged + borrowed;
            self.owed = self.owed.saturating_sub(staged + borrowed);
            *written -= staged + borrowed;
            if segment.staged > 0 || segment.borrowed.len > 0 {
                break;
            }
            if let Some(op) = self.segments.pop_front()?.op {
                return Some(op);
            }
        }
        if self.sent >= self.staged() {
            self.stage.drain(..self.sent);
            self.sent = 0;
        }
        None
    }

    /// Gives back its memory, if it is empty.
    pub fn trim(&mut self) {
        if self.is_empty() && !self.out_of_memory {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::testing::Tape;

    #[test]
    fn bytes_leave_in_order_however_little_the_device_takes() {
        let long: Vec<u8> = (0..=255).cycle().take(1000).collect();
        for room in [1, 7, 999, 5000] {
            let (mut outbox, mut tape, mut ended) =
                (Outbox::default(), Tape::default(), Vec::new());
            outbox.copy(b"head");
            // SAFETY: `long` outlives the outbox.
            unsafe { outbox.borrow(&Lent::new(Span::of(&long).into()), 10, 900) };
            outbox.mark(7);
            outbox.owe();
            outbox.copy(b"tail");
            while !outbox.is_empty() {
                tape.room = room;
                let (mut written, _) = outbox.write(&mut tape, 0);
                while let Some(op) = outbox.retire(&mut written) {
                    ended.push((op, tape.bytes.len() >= 904));
                }
                assert_eq!(outbox.owed(), 904usize.saturating_sub(tape.bytes.len()));
            }
            assert_eq!(tape.bytes, [b"head", &long[10..910], b"tail"].concat());
            assert_eq!(ended, [(7, true)]);
        }
    }
}
