//! The receive header queue of an Omni-Path context, and the eager buffers behind it.
//!
//! The card puts each packet's header in the next entry of the queue, and its payload, if any, in
//! a ring of eager buffers. It drops what finds no room. We give both back by writing registers,
//! which is slow, so seldom. Nothing that the card wrote is used before it has been checked.

mod flags;
mod replay;
#[cfg(test)]
mod tests;

pub use flags::Flags;
#[doc(hidden)]
pub use replay::replay;

use crate::mmio::{Dma, Field, ReadOnly, Region, Register, Uncached, fence};
use crate::pio::BLOCK;
use crate::{Result, error};

/// The bytes of each packet that the card keeps in the queue.
pub const HEADER: usize = 56;
/// The bytes that the card counts at the end of a packet but does not deliver.
pub const CRC: usize = 4;
/// The byte offset of the register that says how far we have read the queue, in dwords.
pub const HEAD_REGISTER: usize = 8;
/// The byte offset of the register that names the eager buffer which the card is filling.
pub const EAGER_TAIL_REGISTER: usize = 16;
/// The byte offset of the register that names the oldest eager buffer which we hold.
pub const EAGER_HEAD_REGISTER: usize = 24;

const LAST_SEQUENCE: usize = 13;
const MAX_BATCH: usize = 64;
/// In the head register: interrupt after one packet. The field is zero otherwise.
const INTERRUPT_AT_NEXT: u64 = 1 << 32;
/// Where a position keeps each field of a [`Cursor`].
const POSITION: [Field; 5] = [
    Field::bits(31, 0),
    Field::bits(35, 32),
    Field::bits(43, 36),
    Field::bits(59, 44),
    Field::bit(60),
];

/// The sizes of a queue, as the card reports them.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The number of entries.
    pub entries: usize,
    /// The bytes in each.
    pub entry_size: usize,
    /// The number of eager buffers.
    pub buffers: usize,
    /// The bytes in each.
    pub buffer_size: usize,
}

/// The memory of a queue.
pub struct Memory {
    /// The entries.
    pub headers: Region<Dma, ReadOnly>,
    /// The eager buffers.
    pub eager: Region<Dma, ReadOnly>,
    /// The context's registers.
    pub registers: Region<Uncached>,
    /// Where the card writes its tail, if it does. Otherwise sequence numbers mark new entries.
    pub tail: Option<Register<u64, ReadOnly>>,
}

/// A packet that arrived whole.
pub struct Packet<'a> {
    /// A copy of its header.
    pub header: &'a [u8; HEADER],
    /// Its payload, in an eager buffer.
    pub payload: &'a [u8],
}

/// Why an entry holds no packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The payload found no eager buffer.
    Overflow,
    /// The card found an error in the packet, or it is of a kind that we never ask for.
    Rejected(Flags),
    /// The flags point outside the entry or the buffers.
    Malformed(Flags),
}

/// The reader of a queue.
pub struct HeaderQueue {
    geometry: Geometry,
    headers: Region<Dma, ReadOnly>,
    eager: Region<Dma, ReadOnly>,
    tail: Option<Register<u64, ReadOnly>>,
    head_register: Register<u64>,
    eager_head_register: Register<u64>,
    eager_tail_register: Register<u64>,
    /// How many entries we read between writes of the head register.
    batch: usize,
    cursor: Cursor,
}

#[derive(Default)]
struct Cursor {
    /// The byte offset of the next entry.
    head: usize,
    /// The sequence number of the entry before it.
    sequence: usize,
    /// Entries read but not yet given back.
    held: usize,
    eager_head: usize,
    /// Whether a payload was lost since the queue was last empty.
    overflowed: bool,
}

impl HeaderQueue {
    /// The reader of a queue that the card has just started.
    pub fn new(geometry: Geometry, memory: Memory) -> Result<Self> {
        let Geometry {
            entries,
            entry_size,
            buffers,
            buffer_size,
        } = geometry;
        let fits = |count: usize, size, region: &Region<_, _>| {
            count >= 2 && count.checked_mul(size).is_some_and(|n| n <= region.size())
        };
        // With a multiple of 13 entries, one from the last lap would pass for new.
        let laps_differ = memory.tail.is_some() || entries % LAST_SEQUENCE != 0;
        let usable = matches!(entry_size, 64 | 128)
            && laps_differ
            && fits(entries, entry_size, &memory.headers)
            && fits(buffers, buffer_size, &memory.eager);
        if !usable {
            return Err(error!(
                Protocol,
                "the card offers an unusable receive queue: {geometry:?}"
            ));
        }
        Ok(Self {
            geometry,
            head_register: memory.registers.register(HEAD_REGISTER)?,
            eager_head_register: memory.registers.register(EAGER_HEAD_REGISTER)?,
            eager_tail_register: memory.registers.register(EAGER_TAIL_REGISTER)?,
            headers: memory.headers,
            eager: memory.eager,
            tail: memory.tail,
            batch: (entries / 4).clamp(1, MAX_BATCH),
            cursor: Cursor::default(),
        })
    }

    /// Its sizes.
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// Starts afresh, as the card does when receiving is turned on again.
    pub fn reset(&mut self) {
        self.cursor = Cursor::default();
    }

    /// How far it has got, for another process that shares it. A fresh queue is at 0.
    pub fn position(&self) -> u64 {
        let at = &self.cursor;
        let values = [
            at.head,
            at.sequence,
            at.held,
            at.eager_head,
            at.overflowed.into(),
        ];
        let fields = POSITION.into_iter().zip(values);
        fields.fold(0, |word, (field, value)| word | field.put(value as u64))
    }

    /// Goes on from a [`position`](Self::position).
    pub fn resume(&mut self, position: u64) {
        let [head, sequence, held, eager_head, overflowed] =
            POSITION.map(|field| field.get(position) as usize);
        self.cursor = Cursor {
            head,
            sequence,
            held,
            eager_head,
            overflowed: overflowed != 0,
        };
    }

    /// Whether there is no new entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next_flags().is_none()
    }

    /// Lends the next entry to `take`, if there is one, and then gives its memory back.
    #[inline]
    pub fn pop<R>(&mut self, take: impl FnOnce(Result<Packet<'_>, Fault>) -> R) -> Option<R> {
        let Some(flags) = self.next_flags() else {
            if self.cursor.overflowed {
                self.reclaim_eager();
            }
            return None;
        };
        fence::from_device();
        let mut header = [0; HEADER];
        let payload = self.read(flags, &mut header);
        let overflowed = payload == Err(Fault::Overflow);
        let header = &header;
        let taken = take(payload.map(|payload| Packet { header, payload }));
        fence::from_device();
        self.retire(flags, overflowed);
        Some(taken)
    }

    /// Prepares for sleep. The OS takes the queue to be empty only if the head register says so.
    pub fn request_interrupt(&mut self) {
        self.write_head(INTERRUPT_AT_NEXT);
    }

    #[inline(always)]
    fn next_flags(&self) -> Option<Flags> {
        let Cursor { head, sequence, .. } = self.cursor;
        if let Some(tail) = &self.tail {
            if u64::from_le(tail.read()) == head as u64 / 4 {
                return None;
            }
            fence::from_device();
        }
        let word = self.headers.at(head + self.geometry.entry_size - 8)?;
        let flags = Flags(u64::from_le(word.read()));
        (self.tail.is_some() || flags.get(Flags::SEQUENCE) == after(sequence)).then_some(flags)
    }

    /// Copies the header of the entry at the head, and finds its payload.
    #[inline(always)]
    fn read(&self, flags: Flags, header: &mut [u8; HEADER]) -> Result<&[u8], Fault> {
        let is_eager = flags.get(Flags::KIND) == Flags::EAGER;
        if !is_eager || flags.get(Flags::ERRORS) != 0 {
            let overflow = is_eager && flags.get(Flags::TID_ERROR) != 0;
            return Err(if overflow {
                Fault::Overflow
            } else {
                Fault::Rejected(flags)
            });
        }
        let malformed = Fault::Malformed(flags);
        let start = 4 * flags.get(Flags::HEADER_OFFSET);
        if start + HEADER + 8 > self.geometry.entry_size
            || !self.headers.copy_out(self.cursor.head + start, header)
        {
            return Err(malformed);
        }
        let len = (4 * flags.get(Flags::LENGTH)).checked_sub(HEADER + CRC);
        let len = len.ok_or(malformed)?;
        if len == 0 {
            return Ok(&[]);
        }
        let index = self.eager_index(flags).ok_or(malformed)?;
        let (offset, size) = (
            BLOCK * flags.get(Flags::EAGER_OFFSET),
            self.geometry.buffer_size,
        );
        if offset + len > size {
            return Err(malformed);
        }
        // SAFETY: the card leaves these bytes alone until the eager head passes their buffer,
        // which takes `&mut self`.
        unsafe { self.eager.bytes(index * size + offset, len) }.ok_or(malformed)
    }

    #[inline(always)]
    fn eager_index(&self, flags: Flags) -> Option<usize> {
        let index = flags.get(Flags::EAGER_INDEX);
        (flags.get(Flags::USES_EAGER) != 0 && index < self.geometry.buffers).then_some(index)
    }

    #[inline(always)]
    fn retire(&mut self, flags: Flags, overflowed: bool) {
        if overflowed {
            self.cursor.overflowed = true;
        } else if let Some(index) = self.eager_index(flags)
            && index != self.cursor.eager_head
        {
            // Later packets may share this buffer, so only those before it are freed.
            self.write_eager_head(index);
        }
        let (cursor, geometry) = (&mut self.cursor, &self.geometry);
        cursor.sequence = after(cursor.sequence);
        cursor.head += geometry.entry_size;
        if cursor.head == geometry.entries * geometry.entry_size {
            cursor.head = 0;
        }
        cursor.held += 1;
        if cursor.held == self.batch {
            self.write_head(0);
        }
    }

    /// Payloads whose headers were dropped can fill the buffers with nothing left to free them.
    #[cold]
    fn reclaim_eager(&mut self) {
        let buffers = self.geometry.buffers;
        let tail = u64::from_le(self.eager_tail_register.read()) as usize % buffers;
        fence::from_device();
        // Looking again after reading the tail proves that no entry refers to an earlier buffer.
        if self.is_empty() {
            self.cursor.overflowed = false;
            if (tail + 1) % buffers == self.cursor.eager_head {
                self.write_eager_head(tail);
            }
        }
    }

    fn write_head(&mut self, interrupt: u64) {
        self.cursor.held = 0;
        let dwords = self.cursor.head as u64 / 4;
        self.head_register.write((dwords | interrupt).to_le());
    }

    fn write_eager_head(&mut self, index: usize) {
        self.cursor.eager_head = index;
        self.eager_head_register.write((index as u64).to_le());
    }
}

#[inline(always)]
fn after(sequence: usize) -> usize {
    if sequence == LAST_SEQUENCE {
        1
    } else {
        sequence + 1
    }
}
