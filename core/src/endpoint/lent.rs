//! What keeps a buffer safe while the engine points into it.

use core::mem::{ManuallyDrop, MaybeUninit};

/// A buffer that the engine may be using. It is not a plain `B`, as moving a `Box` or a `&mut`
/// would claim that nothing else points into it.
pub(super) struct InUse<B>(MaybeUninit<B>);

impl<B> InUse<B> {
    #[inline(always)]
    pub fn new(buffer: B) -> Self {
        Self(MaybeUninit::new(buffer))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn get_mut(&mut self) -> &mut B {
        // SAFETY: it is there until `into_inner` or the drop.
        unsafe { self.0.assume_init_mut() }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn into_inner(self) -> B {
        // SAFETY: it is moved out once, and not dropped in its old place.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for InUse<B> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn drop(&mut self) {
        // SAFETY: it is there, as `into_inner` skips this.
        unsafe { self.0.assume_init_drop() }
    }
}

/// Runs a call that leaves the engine holding a buffer which unwinding would free.
///
/// The engine calls the program's logger, platform and devices. If one of them panics, the
/// operation has no name by which to take it back, so the process is aborted.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(super) fn without_unwinding<R>(call: impl FnOnce() -> R) -> R {
    struct Abort;

    impl Drop for Abort {
        fn drop(&mut self) {
            // A panic during unwinding is the one abort that needs no operating system.
            panic!("a logger, platform or device panicked while the engine held a borrowed buffer");
        }
    }

    let abort = Abort;
    let value = call();
    core::mem::forget(abort);
    value
}
