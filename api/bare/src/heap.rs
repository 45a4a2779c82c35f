//! The machine's memory, as a heap and as memory for cards.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

use spin::Mutex;
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};

use crate::machine::started;

struct Arena {
    holes: linked_list_allocator::Heap,
    peak: usize,
}

static ARENA: Mutex<Arena> = Mutex::new(Arena {
    holes: linked_list_allocator::Heap::empty(),
    peak: 0,
});

pub fn start(memory: &'static mut [MaybeUninit<u8>]) {
    ARENA.lock().holes.init_from_slice(memory);
}

/// Allocates from [`Machine::memory`](crate::Machine::memory). Make it the `#[global_allocator]`,
/// unless the image has one. It takes a spin lock, so interrupt handlers must not allocate.
pub struct Heap;

/// Bytes of the [`Heap`], those of cards included.
#[derive(Clone, Copy, Debug)]
pub struct HeapUse {
    /// How many there are.
    pub size: usize,
    /// How many are in use.
    pub used: usize,
    /// The most that ever were.
    pub peak: usize,
}

impl Heap {
    /// How full it is.
    pub fn usage() -> HeapUse {
        let arena = ARENA.lock();
        let used = arena.holes.used();
        let started = !arena.holes.bottom().is_null();
        HeapUse {
            size: if started { arena.holes.size() } else { 0 },
            used,
            peak: arena.peak,
        }
    }
}

// SAFETY: the allocator hands out each part of its memory once, with the layout asked for.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut arena = ARENA.lock();
        let place = arena.holes.allocate_first_fit(layout);
        arena.peak = arena.peak.max(arena.holes.used());
        place.map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, place: *mut u8, layout: Layout) {
        // SAFETY: the caller got `place` from `alloc`, with this layout.
        unsafe { (ARENA.lock().holes).deallocate(NonNull::new_unchecked(place), layout) }
    }
}

/// What `virtio_drivers` needs of the machine, for making a transport by hand.
pub struct Dma;

fn layout_of(pages: usize) -> Option<Layout> {
    let len = pages.max(1).checked_mul(PAGE_SIZE)?;
    Layout::from_size_align(len, PAGE_SIZE).ok()
}

fn physical(place: *const u8) -> PhysAddr {
    started().map_or(0, |machine| (machine.to_physical)(place))
}

// SAFETY: the pages are fresh from the heap and cleared; the rest was promised to `Machine::start`.
unsafe impl Hal for Dma {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        // SAFETY: the layout is not empty.
        let place = layout_of(pages).and_then(|it| NonNull::new(unsafe { Heap.alloc_zeroed(it) }));
        place.map_or((0, NonNull::dangling()), |it| (physical(it.as_ptr()), it))
    }

    unsafe fn dma_dealloc(_: PhysAddr, place: NonNull<u8>, pages: usize) -> i32 {
        if let Some(layout) = layout_of(pages) {
            // SAFETY: the caller got these pages from `dma_alloc`.
            unsafe { Heap.dealloc(place.as_ptr(), layout) };
        }
        0
    }

    /// The driver has no way to hear of a failure here, so [`Pci`](crate::Pci) tries beforehand.
    unsafe fn mmio_phys_to_virt(address: PhysAddr, len: usize) -> NonNull<u8> {
        crate::pci::map(address, len).expect("the machine cannot map a virtio card")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        physical(buffer.as_ptr().cast())
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}
