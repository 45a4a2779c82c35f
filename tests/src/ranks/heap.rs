//! An allocator that counts, and runs dry on request.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static MOST_ALLOCATIONS: AtomicUsize = AtomicUsize::new(usize::MAX);
static LIVE: AtomicUsize = AtomicUsize::new(0);

/// How often this process has allocated or reallocated.
pub fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

/// The bytes that it holds now.
pub fn live() -> usize {
    LIVE.load(Relaxed)
}

/// Grants `count` more allocations and then none, or with `None` all again.
pub fn ration(count: Option<usize>) {
    let last = count.map_or(usize::MAX, |count| allocations() + count);
    MOST_ALLOCATIONS.store(last, Relaxed);
}

/// The global allocator of a program that uses this module.
pub struct Counting;

fn count(allocate: impl FnOnce() -> *mut u8, more: usize, less: usize) -> *mut u8 {
    if allocations() >= MOST_ALLOCATIONS.load(Relaxed) {
        return std::ptr::null_mut();
    }
    let block = allocate();
    if !block.is_null() {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE.fetch_add(more.wrapping_sub(less), Relaxed);
    }
    block
}

// SAFETY: every call is passed on to the system's allocator, with the caller's promises.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        count(|| unsafe { System.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        count(|| unsafe { System.alloc_zeroed(layout) }, layout.size(), 0)
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        let reallocate = || unsafe { System.realloc(block, layout, size) };
        count(reallocate, size, layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
