//! Where things lie in a region: a page with the format, then the seats, all of one size. A seat
//! holds a header, two channel ends for each seat, and the pages that its owner allocates from.
//!
//! A region of zeros is valid. Any party can write any of it at any time, so it is reached only
//! through atomics, at offsets that come from our own copy of the format.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use tagwire_core::handshake::Greeting;
use tagwire_core::memory::Span;
use tagwire_core::{Result, error};

use super::SEATS;
use crate::shm::MAX_ENCLOSED;

pub const PAGE: usize = 4096;
pub const MOST_SEATS: usize = 1024;
/// The first word of a region, but for the number of seats in its low 16 bits.
const FORMAT: u64 = u64::from_be_bytes(*b"tagw\0\x01\0\0");
/// The pages for a doorbell and a few of the smallest rings.
const LEAST_PAGES: usize = 16;

/// A word of the region. None is on a message's path, so all use the strongest ordering.
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    pub fn replace_if(&self, expected: u64, value: u64) -> bool {
        (self.0.compare_exchange(expected, value, SeqCst, SeqCst)).is_ok()
    }
}

#[repr(C)]
pub struct Header {
    /// 0 if the seat is free, else a token that its owner drew.
    pub owner: Word,
    /// The id of the owner's endpoint.
    pub id: Word,
    /// Changes whenever the owner makes progress.
    pub pulse: Word,
}

/// Which of the two channels between two seats an end belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Caller,
    Callee,
}

impl Role {
    pub fn opposite(self) -> Self {
        match self {
            Self::Caller => Self::Callee,
            Self::Callee => Self::Caller,
        }
    }
}

/// One end of a channel, written by the owner of its seat. It carries one greeting for each
/// connection. The flags repeat the connection's number, so that a new one clears them.
#[repr(C)]
pub struct End {
    /// A random number, chosen by the side that connects; 0 while the owners are being written.
    pub number: Word,
    /// The owner of this seat when the connection began.
    pub from: Word,
    /// The owner of the other seat then.
    pub to: Word,
    pub sent: Word,
    pub closed: Word,
    pub greeting: [Word; Greeting::LEN / 8],
    /// The handles of the blocks that come with the greeting; 0 for none.
    pub enclosed: [Word; MAX_ENCLOSED],
}

const _: () = assert!(size_of::<Header>() == 24 && size_of::<End>() == 168);

/// A region, divided.
#[derive(Clone, Copy)]
pub struct Layout {
    span: Span,
    pub seats: usize,
    seat_len: usize,
}

impl Layout {
    /// Takes the region's format, after giving it one with `seats` if it has none.
    ///
    /// # Safety
    /// `span` stays readable and writable for as long as the result and its copies are used.
    pub unsafe fn adopt(span: Span, seats: usize) -> Result<Self> {
        // A handle counts pages in 32 bits.
        let span = span.take(PAGE.saturating_mul(u32::MAX as usize));
        if span.len < PAGE || !span.start.addr().is_multiple_of(PAGE) {
            let why = "an ivshmem region starts on a page boundary and is not empty";
            return Err(error!(Invalid, "{why}"));
        }
        // SAFETY: it is aligned and lies in the span.
        let format = unsafe { &*span.start.cast::<Word>() };
        if format.get() == 0 {
            Self::divide(span, seats)?;
            format.replace_if(0, FORMAT | seats as u64);
        }
        match format.get() ^ FORMAT {
            seats if (2..=MOST_SEATS as u64).contains(&seats) => Self::divide(span, seats as usize),
            _ => Err(error!(
                Protocol,
                "the ivshmem region holds something else, or another version's format; it must \
                 be all zeros at first"
            )),
        }
    }

    fn divide(span: Span, seats: usize) -> Result<Self> {
        let seat_len = (span.len / PAGE - 1) / seats * PAGE;
        let least = Self::tables_len(seats) + LEAST_PAGES * PAGE;
        if seat_len < least {
            let (len, needed, name) = (span.len, PAGE + seats * least, SEATS.name);
            return Err(error!(
                Invalid,
                "the ivshmem region has {len} bytes, and {seats} seats ({name}) need {needed}"
            ));
        }
        Ok(Self {
            span,
            seats,
            seat_len,
        })
    }

    fn tables_len(seats: usize) -> usize {
        (size_of::<Header>() + 2 * seats * size_of::<End>()).next_multiple_of(PAGE)
    }

    /// The offset of a seat.
    fn seat(&self, seat: usize) -> usize {
        assert!(seat < self.seats, "seat numbers never come from the region");
        PAGE + seat * self.seat_len
    }

    pub fn header(&self, seat: usize) -> &Header {
        // SAFETY: `divide` checked that it fits, and any bytes are a valid header.
        unsafe { &*self.span.start.add(self.seat(seat)).cast() }
    }

    /// The end in `seat` of the channel on which it has `role` towards `other`.
    pub fn end(&self, seat: usize, other: usize, role: Role) -> &End {
        assert!(other < self.seats, "as in `seat`");
        let index = 2 * other + role as usize;
        let offset = self.seat(seat) + size_of::<Header>() + index * size_of::<End>();
        // SAFETY: as for the header.
        unsafe { &*self.span.start.add(offset).cast() }
    }

    /// The pages that the owner of `seat` allocates from.
    pub fn pages(&self, seat: usize) -> Pages {
        let start = self.seat(seat);
        let end = start + self.seat_len;
        ((start + Self::tables_len(self.seats)) / PAGE) as u64..(end / PAGE) as u64
    }

    /// The memory of `pages`, if they belong to `seat`.
    pub fn memory(&self, seat: usize, pages: &Pages) -> Option<Span> {
        let all = self.pages(seat);
        (all.start <= pages.start && pages.start < pages.end && pages.end <= all.end).then(|| {
            let len = (pages.end - pages.start) as usize * PAGE;
            self.span.skip(pages.start as usize * PAGE).take(len)
        })
    }
}

/// Numbers of pages, counted from the start of the region.
pub type Pages = Range<u64>;

pub fn handle_of(pages: &Pages) -> u64 {
    pages.start << 32 | pages.end
}

pub fn pages_of(handle: u64) -> Pages {
    handle >> 32..handle & u64::from(u32::MAX)
}
