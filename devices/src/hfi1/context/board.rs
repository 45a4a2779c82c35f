//! What the endpoints that share a context keep in the memory that the kernel gives them all.
//! It starts as zeros.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU64};

use tagwire_core::datagram::Packet;
use tagwire_core::mmio::{Dma, Region};
use tagwire_core::{Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::hfi1::packet::{Party, Place};

/// The most endpoints of one context.
pub const MOST_SHARERS: usize = 8;
/// A longer inbox would only take up more of the cache.
const LONGEST_INBOX: usize = 1 << 20;

/// A word on a cache line of its own.
#[repr(C, align(64))]
pub(super) struct Line(pub AtomicU64);

/// Only the holder of the lock changes these, but for each inbox's `read`.
#[repr(C)]
pub(super) struct Words {
    /// The positions of the send ring and of the receive queue.
    pub ring: Line,
    pub queue: Line,
    /// The bytes that have gone into each inbox, and out of it.
    written: [Line; MOST_SHARERS],
    read: [Line; MOST_SHARERS],
    pub state: AtomicU8,
    /// A bit for each subcontext whose event word has been cleared since the last freeze.
    pub witnesses: AtomicU8,
}

const _: () = assert!(size_of::<Words>() == 19 * 64);

/// What precedes a datagram in an inbox. Each starts on a multiple of its size.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Label {
    len: u32,
    lid: u16,
    context: u8,
    subcontext: u8,
}

const LABEL: usize = size_of::<Label>();
/// In place of a label: the next is at the start of the inbox.
const WRAP: [u8; LABEL] = [0xff; LABEL];

/// The words, and a ring of datagrams for each subcontext.
pub(super) struct Board {
    words: Region<Dma>,
    inboxes: Region<Dma>,
    pub sharers: usize,
    pub inbox_len: usize,
}

impl Board {
    pub fn new(words: Region<Dma>, inboxes: Region<Dma>, sharers: usize) -> Result<Self> {
        let is_aligned = words.span().start.cast::<Words>().is_aligned();
        let room = inboxes.size().checked_div(sharers).unwrap_or(0);
        if !is_aligned || words.size() < size_of::<Words>() || sharers > MOST_SHARERS || room < 4096
        {
            return Err(error!(
                Protocol,
                "the card offers unusable memory for sharing a context"
            ));
        }
        Ok(Self {
            words,
            inboxes,
            sharers,
            inbox_len: 1 << room.min(LONGEST_INBOX).ilog2(),
        })
    }

    #[inline]
    pub fn words(&self) -> &Words {
        // SAFETY: `new` checked the size and the alignment, and atomics allow other writers.
        unsafe { &*self.words.span().start.cast() }
    }

    /// Where a count of bytes falls in the inbox of `owner`, and how many follow before its end.
    fn place(&self, owner: usize, count: u64) -> (usize, usize) {
        let offset = count as usize & (self.inbox_len - LABEL);
        (owner * self.inbox_len + offset, self.inbox_len - offset)
    }

    /// Adds a datagram to the inbox of `owner`, or drops it as a card would. It takes the lock.
    pub fn post(&self, owner: usize, from: Party, packet: Packet<'_>) {
        if owner >= self.sharers {
            return;
        }
        let (words, needed) = (self.words(), LABEL + packet.size().next_multiple_of(LABEL));
        let written = words.written[owner].0.load(Relaxed);
        let (next, left) = self.place(owner, written);
        let start = written + if needed > left { left as u64 } else { 0 };
        let end = start + needed as u64;
        // Pairs with the release in `take`, after which the bytes are no longer lent.
        if end.wrapping_sub(words.read[owner].0.load(Acquire)) > self.inbox_len as u64 {
            return;
        }
        let label = Label {
            len: packet.size() as u32,
            lid: from.place.lid,
            context: from.place.context,
            subcontext: from.subcontext,
        };
        let (at, memory) = (self.place(owner, start).0, &self.inboxes);
        if memory.copy_in(next, &WRAP)
            && memory.copy_in(at, label.as_bytes())
            && memory.copy_in(at + LABEL, packet.head)
            && memory.copy_in(at + LABEL + packet.head.len(), packet.body)
        {
            // Pairs with the acquire in `has_mail`.
            words.written[owner].0.store(end, Release);
        }
    }

    #[inline]
    pub fn has_mail(&self, owner: usize) -> bool {
        let words = self.words();
        words.written[owner].0.load(Acquire) != words.read[owner].0.load(Relaxed)
    }

    /// Lends `deliver` the oldest datagram of our own inbox. Returns false if there was nothing.
    pub fn take(&self, owner: usize, deliver: impl FnOnce(Party, Packet<'_>)) -> bool {
        if !self.has_mail(owner) {
            return false;
        }
        let counter = &self.words().read[owner].0;
        let (read, mut label) = (counter.load(Relaxed), WRAP);
        let (at, mut taken) = self.place(owner, read);
        _ = self.inboxes.copy_out(at, &mut label);
        let Label {
            len,
            lid,
            context,
            subcontext,
        } = zerocopy::transmute!(label);
        let len = len as usize;
        if len <= taken - LABEL
            // SAFETY: no one writes these bytes until the counter has passed them.
            && let Some(bytes) = unsafe { self.inboxes.bytes(at + LABEL, len) }
        {
            let place = Place { lid, context };
            deliver(Party { place, subcontext }, Packet::whole(bytes));
            taken = LABEL + len.next_multiple_of(LABEL);
        }
        counter.store(read + taken as u64, Release);
        true
    }
}
