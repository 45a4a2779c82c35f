//! Taking a seat in a region, and allocating from it.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use spin::Mutex;
use tagwire_core::memory::{SharedMemory, Span, try_push};
use tagwire_core::settings::Settings;
use tagwire_core::{Platform, Result, error};

use super::layout::{End, Layout, PAGE, Pages, Role, handle_of, pages_of};
use super::{Hold, Region, SEAT, SEATS};

/// Set in the token of an owner that has a [`Hold::Held`] on its seat.
const HELD: u64 = 1;

/// Our place in a region. It is given up when the last block is gone.
pub struct Seat {
    pub layout: Layout,
    pub number: usize,
    pub token: u64,
    /// The pages of our blocks. The region could not be trusted with them.
    allocated: Mutex<Vec<Pages>>,
    region: Box<dyn Region>,
    platform: Arc<dyn Platform>,
}

impl Seat {
    pub fn take(
        region: Box<dyn Region>,
        settings: &Settings,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        let random = platform.random()?;
        let named = settings.chosen(&SEAT).map(|_| settings.size(&SEAT));
        let named = named.transpose()?;
        // SAFETY: the region is kept beside it.
        let layout = unsafe { Layout::adopt(region.span(), settings.size(&SEATS)?) }?;
        let seats = layout.seats;
        vacate_abandoned(&layout, &*region, None);
        let sit = |number: usize| {
            let owner = &layout.header(number).owner;
            let evicted = if named.is_some() { owner.get() } else { 0 };
            let token = match region.hold(number) {
                Hold::Held => random << 2 | 2 | HELD,
                Hold::Unsupported => random << 2 | 2,
                Hold::Taken => return None,
            };
            // A guest cannot ask whether a process that holds its seat is alive.
            let free = evicted & HELD == 0 || token & HELD != 0;
            if free && owner.replace_if(evicted, token) {
                return Some((number, token));
            }
            region.release(number);
            None
        };
        let (number, token) = match named {
            Some(number) if number >= seats => {
                let name = SEAT.name;
                return Err(error!(
                    Invalid,
                    "{name}={number} is not among the region's {seats} seats"
                ));
            }
            Some(number) => sit(number).ok_or_else(|| {
                error!(Exhausted, "a process has the seat {}={number}", SEAT.name)
            })?,
            // From the last, as people name the first ones.
            None => (0..seats).rev().find_map(sit).ok_or_else(|| {
                error!(
                    Exhausted,
                    "all {seats} seats of the ivshmem region are taken, perhaps by guests that \
                     were killed; make it anew, or see {} and {}",
                    SEATS.name,
                    SEAT.name
                )
            })?,
        };
        layout.header(number).id.set(0);
        Ok(Self {
            layout,
            number,
            token,
            allocated: Mutex::default(),
            region,
            platform,
        })
    }

    /// False once another party has overwritten our token.
    pub fn is_ours(&self) -> bool {
        self.owner_of(self.number) == self.token
    }

    pub fn owner_of(&self, seat: usize) -> u64 {
        self.layout.header(seat).owner.get()
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let number = self.number;
        (0..self.layout.seats).filter(move |other| *other != number)
    }

    /// Our end and theirs of the channel on which we have `role` towards `other`.
    pub fn ends(&self, other: usize, role: Role) -> (&End, &End) {
        let theirs = self.layout.end(other, self.number, role.opposite());
        (self.layout.end(self.number, other, role), theirs)
    }

    /// Whether the peer may still read our end of a channel, and write to the blocks that it names.
    /// The end may be one that an earlier owner of our seat left.
    pub fn is_in_use(&self, other: usize, role: Role) -> bool {
        let (ours, theirs) = self.ends(other, role);
        let number = ours.number.get();
        number != 0
            && ours.to.get() == self.owner_of(other)
            && theirs.closed.get() != number
            && (role == Role::Caller || theirs.number.get() == number)
    }

    /// Frees the seats of processes that have died, which is how their peers learn of it.
    pub fn vacate_abandoned(&self) {
        vacate_abandoned(&self.layout, &*self.region, Some(self.number));
    }

    /// The bytes that there are to allocate.
    pub fn capacity(&self) -> usize {
        let pages = self.layout.pages(self.number);
        (pages.end - pages.start) as usize * PAGE
    }

    /// The first free pages that hold `len` bytes, cleared.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Block> {
        let mut allocated = self.allocated.lock();
        let mut taken = Vec::new();
        for pages in allocated.iter().cloned().chain(self.lent()) {
            // They are few, and a sort would take an image 4 KiB of code.
            let place = taken.partition_point(|it: &Pages| it.start < pages.start);
            taken.try_reserve(1)?;
            taken.insert(place, pages);
        }
        let count = len.div_ceil(PAGE).max(1) as u64;
        let first = self.layout.pages(self.number).start;
        let start = taken.iter().fold(first, |start, taken| {
            let fits = start + count <= taken.start;
            if fits { start } else { start.max(taken.end) }
        });
        let pages = start..start + count;
        let Some(span) = self.layout.memory(self.number, &pages) else {
            return Err(error!(
                Exhausted,
                "our seat in the ivshmem region is full; enlarge the region or lower {}",
                SEATS.name
            ));
        };
        try_push(&mut allocated, pages.clone())?;
        // SAFETY: the pages lie in the region, and no block of ours has them.
        unsafe { span.start.write_bytes(0, span.len) };
        Ok(Block {
            seat: self.clone(),
            span,
            pages,
        })
    }

    /// A peer that is slow to see a connection end goes on writing to its ring, so those pages must not
    /// serve another link yet.
    fn lent(&self) -> impl Iterator<Item = Pages> {
        let channels = (self.others()).flat_map(|it| [(it, Role::Caller), (it, Role::Callee)]);
        let in_use = channels.filter(|&(other, role)| self.is_in_use(other, role));
        let handles = in_use.flat_map(|(other, role)| &self.ends(other, role).0.enclosed);
        handles.map(|handle| pages_of(handle.get()))
    }

    /// A block that the owner of `other` has posted.
    pub fn adopt(self: &Arc<Self>, other: usize, handle: u64) -> Result<Block> {
        let pages = pages_of(handle);
        let outside = || error!(Protocol, "the peer offered memory outside its seat");
        Ok(Block {
            seat: self.clone(),
            span: self.layout.memory(other, &pages).ok_or_else(outside)?,
            pages,
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // The seat and its lock belong to the parent of a forked child.
        if self.platform.is_inherited() {
            return;
        }
        (self.layout.header(self.number).owner).replace_if(self.token, 0);
        self.region.release(self.number);
    }
}

fn vacate_abandoned(layout: &Layout, region: &dyn Region, ours: Option<usize>) {
    for seat in (0..layout.seats).filter(|seat| Some(*seat) != ours) {
        // An owner takes hold before it writes its token, so the token is read first.
        let owner = &layout.header(seat).owner;
        let token = owner.get();
        if token & HELD != 0 && region.is_released(seat) {
            owner.replace_if(token, 0);
        }
    }
}

/// Pages of the region: ours, or a peer's.
pub struct Block {
    seat: Arc<Seat>,
    span: Span,
    pages: Pages,
}

impl SharedMemory for Block {
    fn span(&self) -> Span {
        self.span
    }

    fn handle(&self) -> u64 {
        handle_of(&self.pages)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        (self.seat.allocated.lock()).retain(|pages| *pages != self.pages);
    }
}
