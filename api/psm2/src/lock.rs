//! A lock that is nearly free for the thread that made it.
//!
//! Any thread may call the library, but most programs use one. An atomic instruction in each call
//! would wait for the last message's cache line to reach us from its reader. So the favoured thread
//! enters with plain stores, and another thread pays for both: it has the kernel order the favoured
//! thread's accesses, after which all use a mutex until that thread is alone again.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// How many turns in a row win the favour back. They cost about as much as ending it does.
const STREAK: u32 = 1000;

pub(crate) struct Lock<T> {
    favourite: usize,
    /// Written only under `streak`.
    favoured: AtomicBool,
    /// The favourite has entered without the mutex, or is about to find that it may not.
    inside: AtomicBool,
    streak: Mutex<u32>,
    value: UnsafeCell<T>,
}

// SAFETY: one guard exists at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    mutex: Option<MutexGuard<'a, u32>>,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        LazyLock::force(&HAS_BARRIER);
        Self {
            favourite: this_thread(),
            favoured: AtomicBool::new(false),
            inside: AtomicBool::new(false),
            streak: Mutex::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// A thread that holds the lock must not ask for it again, which would deadlock.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if self.favourite == this_thread() && !self.inside.load(Relaxed) {
            self.inside.store(true, Relaxed);
            // `barrier` makes this a full fence whenever that matters.
            compiler_fence(SeqCst);
            if self.favoured.load(Relaxed) {
                return Guard {
                    lock: self,
                    mutex: None,
                };
            }
            self.inside.store(false, Release);
        }
        Guard {
            lock: self,
            mutex: Some(self.lock_mutex()),
        }
    }

    #[cold]
    fn lock_mutex(&self) -> MutexGuard<'_, u32> {
        let mut streak = self.streak.lock().unwrap_or_else(PoisonError::into_inner);
        if self.favoured.load(Relaxed) {
            self.favoured.store(false, Relaxed);
            barrier();
            // Pairs with the release stores of the favourite.
            while self.inside.load(Acquire) {
                thread::yield_now();
            }
        }
        *streak = if self.favourite == this_thread() {
            streak.saturating_add(1)
        } else {
            0
        };
        streak
    }

    #[cold]
    fn unlock_mutex(&self, streak: MutexGuard<'_, u32>) {
        self.favoured
            .store(*streak >= STREAK && *HAS_BARRIER, Relaxed);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.mutex.take() {
            None => self.lock.inside.store(false, Release),
            Some(streak) => self.lock.unlock_mutex(streak),
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

/// A call here would have every caller save its arguments.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[inline(always)]
fn this_thread() -> usize {
    let block;
    // SAFETY: by the ABI, a thread's control block begins with its own address.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) block, options(nostack, pure, readonly, preserves_flags));
    }
    block
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
#[inline(always)]
fn this_thread() -> usize {
    // SAFETY: it has no requirements.
    unsafe { libc::pthread_self() as usize }
}

const PRIVATE_EXPEDITED: libc::c_int = 1 << 3;
const REGISTER_PRIVATE_EXPEDITED: libc::c_int = 1 << 4;

static HAS_BARRIER: LazyLock<bool> = LazyLock::new(|| membarrier(REGISTER_PRIVATE_EXPEDITED));

/// Has every running thread of the process pass a full fence.
fn barrier() {
    // Once registered, it fails only for a passing lack of memory.
    while !membarrier(PRIVATE_EXPEDITED) {
        thread::sleep(Duration::from_millis(1));
    }
}

#[cfg(target_os = "linux")]
fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: it takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn membarrier(_: libc::c_int) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn no_update_is_lost_as_the_favour_comes_and_goes() {
        const VISITS: u64 = 100;
        let lock = Lock::new(0u64);
        let add = || {
            let mut count = lock.lock();
            *count = black_box(*count) + 1;
            count.mutex.is_none()
        };
        let (mut turns, mut favoured_turns) = (0, 0);
        thread::scope(|scope| {
            let visitor = scope.spawn(|| {
                for _ in 0..VISITS {
                    while *HAS_BARRIER && !lock.favoured.load(Relaxed) {
                        thread::sleep(Duration::from_micros(50));
                    }
                    thread::sleep(Duration::from_micros(50));
                    assert!(!add());
                }
            });
            while !visitor.is_finished() {
                favoured_turns += u64::from(add());
                turns += 1;
            }
        });
        assert_eq!(*lock.lock(), turns + VISITS);
        assert_eq!(favoured_turns > 0, *HAS_BARRIER);
    }
}
