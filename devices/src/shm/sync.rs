//! Access to shared memory, in a form that loom can stand in for.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use core::arch::asm;
use core::ops::Deref;
#[cfg(not(all(test, loom)))]
pub use core::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};

#[cfg(all(test, loom))]
pub use super::model::{AtomicU32, AtomicU64, compiler_fence, fence, reading, writing};

/// Tells the model checker that these plain bytes are being read.
#[cfg(not(all(test, loom)))]
#[inline(always)]
pub fn reading(_start: *const u8, _len: usize) {}

/// Tells the model checker that these plain bytes are being written.
#[cfg(not(all(test, loom)))]
#[inline(always)]
pub fn writing(_start: *const u8, _len: usize) {}

/// A reference into a mapping that its holder keeps alive.
pub struct Shared<T>(core::ptr::NonNull<T>);

// SAFETY: it only lends `&T`.
unsafe impl<T: Sync> Send for Shared<T> {}

impl<T> Shared<T> {
    /// # Safety
    /// `place` is aligned, any bytes are a valid `T`, and it outlives this and every copy.
    pub unsafe fn new(place: *const T) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { core::ptr::NonNull::new_unchecked(place.cast_mut()) })
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn deref(&self) -> &T {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.as_ref() }
    }
}

/// Keeps a value away from its neighbours' cache lines, which CPUs fetch in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

impl<T> Deref for Apart<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

macro_rules! prefetch {
    ($place:expr, $offset:expr, $x86:literal, $arm:literal) => {
        // SAFETY: a prefetch has no effect but on speed, whatever the address. The x86 CPUs that
        // lack one of these skip it.
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!($x86, in(reg) $place, const $offset, options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            asm!($arm, in(reg) $place, const $offset, options(nostack, preserves_flags, readonly));
        }
        let _ = $place;
    };
}

/// Starts to fetch for reading the cache line that lies `OFFSET` bytes past `place`.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub fn prepare_to_read<const OFFSET: usize>(place: *const u8) {
    prefetch!(
        place,
        OFFSET,
        "prefetcht0 [{} + {}]",
        "prfm pldl1keep, [{}, #{}]"
    );
}

/// Starts to fetch for writing the cache line that lies `OFFSET` bytes past `place`.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub fn prepare_to_write<const OFFSET: usize>(place: *const u8) {
    prefetch!(
        place,
        OFFSET,
        "prefetchw [{} + {}]",
        "prfm pstl1keep, [{}, #{}]"
    );
}
