//! Registered buffers of one size.

use alloc::vec::Vec;

use tagwire_core::Result;
use tagwire_core::mmio::{Dma, Region, Scratch};

use super::card::Room;
use super::{Access, Adapter, Piece, Registrar, Registration, Tuning};

/// Buffers have their pages to themselves, since libibverbs may keep those from forked children.
const PAGE: usize = 4096;
/// The pool has enough send buffers to fill this many links.
const BUSY_LINKS: u32 = 4;

/// A run of buffers under one registration, which its owner ends with `free`.
pub(super) struct Buffers {
    memory: Region<Dma>,
    size: usize,
    registration: Registration,
}

impl Buffers {
    pub fn new(card: &mut impl Registrar, size: usize, count: u32, access: Access) -> Result<Self> {
        let len = size * count as usize;
        let scratch = Scratch::new(len.next_multiple_of(PAGE) + PAGE)?;
        // SAFETY: each buffer belongs either to the card or to the device's one thread.
        let memory: Region<Dma> = unsafe { scratch.region() };
        let memory = memory.part(memory.span().start.align_offset(PAGE), len)?;
        // SAFETY: `free` deregisters the memory before it drops it.
        let registration = unsafe { card.register(memory.span(), Access::LOCAL_WRITE | access)? };
        Ok(Self {
            memory,
            size,
            registration,
        })
    }

    pub fn free(self, card: &mut impl Registrar) {
        card.deregister(self.registration);
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The first `len` bytes of a buffer.
    #[inline]
    pub fn piece(&self, index: u32, len: usize) -> Piece {
        Piece {
            address: (self.memory.span().start as usize + index as usize * self.size) as u64,
            len: len as u32,
            key: self.registration.local_key,
        }
    }

    /// Stores `bytes` from offset `at` of a buffer that has room for them.
    #[inline]
    pub fn fill(&self, index: u32, at: usize, bytes: &[u8]) {
        let fits = self.memory.copy_in(index as usize * self.size + at, bytes);
        debug_assert!(fits && at + bytes.len() <= self.size);
    }

    /// The first `len` bytes of a buffer, unless it is shorter.
    ///
    /// # Safety
    /// The card has completed the buffer, and does not get it back while the bytes are lent.
    #[inline]
    pub unsafe fn bytes(&self, index: u32, len: usize) -> Option<&[u8]> {
        // SAFETY: the caller's promise.
        unsafe { self.memory.bytes(index as usize * self.size, self.size) }?.get(..len)
    }
}

/// The send buffers that all links share.
pub(super) struct SendBuffers {
    pub buffers: Buffers,
    free: Vec<u32>,
    /// So many are only for those that hold none.
    reserve: u32,
}

impl SendBuffers {
    /// A buffer for a pair that holds `held` already. A send to a dead or busy peer keeps its
    /// buffer for long, so the more a pair holds, the more must be free.
    #[inline]
    pub fn take(&mut self, held: u32, room: &mut Room) -> Option<u32> {
        let is_fair = held == 0 || self.free.len() as u32 > self.reserve + held;
        let index = self.free.pop_if(|_| is_fair);
        room.was_short |= index.is_none() && held == 0;
        index
    }

    #[inline]
    pub fn give(&mut self, index: u32) {
        self.free.push(index);
    }
}

/// The buffers that belong to no one link. Their owner ends them with `free`.
pub(super) struct Pools {
    pub send: SendBuffers,
    /// Those of the shared receive queue.
    pub shared: Option<Buffers>,
    /// A byte for peers' probes to write, made for the first peer that needs one.
    spot: Option<Buffers>,
}

impl Pools {
    pub fn new(card: &mut impl Adapter, tuning: &Tuning) -> Result<Self> {
        let (size, count) = (tuning.slot_size, BUSY_LINKS * tuning.slots);
        let mut free = Vec::new();
        free.try_reserve_exact(count as usize)?;
        free.extend(0..count);
        // One more stays blank, for `filler`.
        let buffers = Buffers::new(card, size, count + 1, Access::empty())?;
        let reserve = count / 4;
        let mut pools = Self {
            send: SendBuffers {
                buffers,
                free,
                reserve,
            },
            shared: None,
            spot: None,
        };
        let receives = card.abilities().shared_slots;
        match (receives > 0).then(|| Buffers::new(card, size, receives, Access::empty())) {
            Some(Err(error)) => {
                pools.free(card);
                return Err(error);
            }
            shared => pools.shared = shared.transpose()?,
        }
        (0..receives).for_each(|index| pools.post_shared(card, index));
        Ok(pools)
    }

    /// Frees them all, once no pair is left.
    pub fn free(self, card: &mut impl Registrar) {
        let all = [Some(self.send.buffers), self.shared, self.spot];
        all.into_iter().flatten().for_each(|it| it.free(card));
    }

    /// Gives the shared queue a buffer that it does not have.
    #[inline]
    pub fn post_shared(&self, card: &mut impl Adapter, index: u32) {
        let is_ours = |all: &&Buffers| index as usize * all.size < all.memory.size();
        if let Some(all) = self.shared.as_ref().filter(is_ours) {
            // SAFETY: the buffers outlive all pairs, and the queue holds them all.
            unsafe { card.post_shared(index, all.piece(index, all.size)) };
        }
    }

    /// The spot, as a peer's card names it.
    pub fn spot(&mut self, card: &mut impl Registrar) -> Result<Piece> {
        let spot = match &self.spot {
            Some(spot) => spot,
            None => self
                .spot
                .insert(Buffers::new(card, 1, 1, Access::REMOTE_WRITE)?),
        };
        let key = spot.registration.remote_key;
        Ok(Piece {
            key,
            ..spot.piece(0, 1)
        })
    }

    /// A byte that a probe may send, and that tells the peer nothing.
    pub fn filler(&self) -> Piece {
        let buffers = &self.send.buffers;
        buffers.piece((buffers.memory.size() / buffers.size - 1) as u32, 1)
    }
}
