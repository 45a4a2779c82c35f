//! A lock that is nearly free for the thread that uses it most.
//!
//! Any thread may call a library, but most programs use one. An atomic instruction in each call
//! would wait for the last message's cache line to come back from its reader. So the lock can be
//! biased to one thread, its owner, which then enters with plain stores. Another thread pays for
//! both: it has the kernel order the owner's accesses.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | unbiased: all take the mutex | the owner takes [`STREAK`] turns in a row | biased |
//! | biased | another thread takes the mutex | unbiased, once the owner has left |
//!
//! The owner is the first thread to have such a streak. It never changes, because a former owner
//! could be about to write `inside` at any time.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::time::Duration;

use parking_lot::RawMutex;
use parking_lot::lock_api::{RawMutex as _, RawMutexFair};
use tagwire_os_posix::thread;

/// So many turns at the mutex cost about as much as ending a bias does.
pub(super) const STREAK: u32 = 1000;

/// Longer than a CPU keeps a store to itself: the timer's tick alone flushes it within this time.
const STORES_LAND: Duration = Duration::from_millis(20);

const NOBODY: usize = 0;
const ANYBODY: usize = usize::MAX;

/// The holder took the mutex.
const MUTEX: u8 = 1;
/// See [`Lock::mark`].
const MARKED: u8 = 2;

pub(super) struct Lock {
    /// Who may enter without the mutex. Written only under the mutex.
    biased_to: AtomicUsize,
    /// The owner has entered without the mutex, or is about to find that it may not.
    inside: AtomicBool,
    /// What unlocking involves besides a store. Only the holder uses it.
    duties: Cell<u8>,
    mutex: RawMutex,
    /// Only the holder of the mutex uses it.
    history: Cell<History>,
}

#[derive(Clone, Copy)]
struct History {
    owner: usize,
    last: usize,
    streak: u32,
    /// The system has refused the fence that ends a bias.
    no_fence: bool,
}

impl Lock {
    pub const fn new() -> Self {
        Self::biased_to(NOBODY)
    }

    /// A lock that keeps no thread out, and so only notices re-entry.
    pub const fn open() -> Self {
        Self::biased_to(ANYBODY)
    }

    const fn biased_to(thread: usize) -> Self {
        Self {
            biased_to: AtomicUsize::new(thread),
            inside: AtomicBool::new(false),
            duties: Cell::new(0),
            mutex: RawMutex::INIT,
            history: Cell::new(History {
                owner: NOBODY,
                last: NOBODY,
                streak: 0,
                no_fence: false,
            }),
        }
    }

    pub fn is_open(&self) -> bool {
        self.biased_to.load(Relaxed) == ANYBODY
    }

    /// A thread that holds the lock and asks for it again panics or blocks for ever.
    #[inline(always)]
    pub fn lock(&self) {
        if !self.try_lock_biased() {
            self.lock_contended();
        }
    }

    #[inline(always)]
    fn try_lock_biased(&self) -> bool {
        let biased_to = self.biased_to.load(Relaxed);
        if (biased_to == thread::current() || biased_to == ANYBODY) && !self.inside.load(Relaxed) {
            self.inside.store(true, Relaxed);
            // `end_bias` makes this a full fence whenever that matters.
            compiler_fence(SeqCst);
            if self.biased_to.load(Relaxed) == biased_to {
                return true;
            }
            self.inside.store(false, Release);
        }
        false
    }

    /// Locks if this thread owns the bias and a [plain unlock](Self::unlock_plainly) will do.
    ///
    /// # Safety
    /// This thread does not hold the lock.
    #[inline(always)]
    pub unsafe fn try_lock_plainly(&self) -> bool {
        let me = thread::current();
        if self.biased_to.load(Relaxed) != me {
            return false;
        }
        self.inside.store(true, Relaxed);
        // `end_bias` makes this a full fence whenever that matters.
        compiler_fence(SeqCst);
        let plain = self.biased_to.load(Relaxed) == me && self.duties.get() == 0;
        if !plain {
            std::hint::cold_path();
            self.inside.store(false, Release);
        }
        plain
    }

    /// # Safety
    /// This thread got the lock from [`try_lock_plainly`](Self::try_lock_plainly).
    #[inline(always)]
    pub unsafe fn unlock_plainly(&self) {
        self.inside.store(false, Release);
    }

    #[cold]
    fn lock_contended(&self) {
        let (me, biased_to) = (thread::current(), self.biased_to.load(Relaxed));
        let reentered = (biased_to == me || biased_to == ANYBODY) && self.inside.load(Relaxed);
        assert!(!reentered, "an endpoint was used from inside its own call");
        self.lock_as(me);
    }

    /// Locks on behalf of a thread of our own, which must not become the owner.
    pub fn lock_as_helper(&self) {
        self.lock_as(NOBODY);
    }

    /// Locks, unless another thread or this one holds the lock.
    #[inline]
    pub fn try_lock(&self) -> bool {
        if self.try_lock_biased() {
            return true;
        }
        if self.is_open() || !self.mutex.try_lock() {
            return false;
        }
        self.end_bias();
        // Pairs with the owner's release stores.
        if self.inside.load(Acquire) {
            // SAFETY: we have just locked it.
            unsafe { self.mutex.unlock() };
            return false;
        }
        self.count_turn(thread::current());
        true
    }

    fn lock_as(&self, thread: usize) {
        self.mutex.lock();
        self.end_bias();
        // Pairs with the owner's release stores.
        while self.inside.load(Acquire) {
            std::thread::yield_now();
        }
        self.count_turn(thread);
    }

    fn count_turn(&self, thread: usize) {
        let mut history = self.history.get();
        if history.last != thread {
            history.last = thread;
            history.streak = 0;
        }
        history.streak = history.streak.saturating_add(1);
        self.history.set(history);
        self.duties.set(self.duties.get() | MUTEX);
    }

    /// After this, the owner either shows in `inside` or will take the mutex, which we hold.
    fn end_bias(&self) {
        if self.biased_to.load(Relaxed) == NOBODY {
            return;
        }
        self.biased_to.store(NOBODY, SeqCst);
        let no_fence = !thread::fence_all();
        if no_fence {
            // A filter has been installed since the bias began, so time must do the fence's work.
            std::thread::sleep(STORES_LAND);
        }
        self.history.set(History {
            streak: 0,
            no_fence,
            ..self.history.get()
        });
    }

    /// While it is marked, [`try_unlock_plainly`](Self::try_unlock_plainly) fails. The holder thus
    /// learns of other work to do on leaving, at no cost when there is none.
    ///
    /// # Safety
    /// This thread holds the lock.
    pub unsafe fn mark(&self, marked: bool) {
        let mark = if marked { MARKED } else { 0 };
        self.duties.set(self.duties.get() & !MARKED | mark);
    }

    /// Unlocks if that takes only a store.
    ///
    /// # Safety
    /// This thread holds the lock.
    #[inline(always)]
    pub unsafe fn try_unlock_plainly(&self) -> bool {
        let plain = self.duties.get() == 0;
        if plain {
            self.inside.store(false, Release);
        }
        plain
    }

    /// Unlocks. If `fair`, a blocked thread gets the lock before this one can have it again.
    ///
    /// # Safety
    /// This thread holds the lock.
    pub unsafe fn unlock(&self, fair: bool) {
        let duties = self.duties.get();
        if duties & MUTEX == 0 {
            return self.inside.store(false, Release);
        }
        self.duties.set(duties & !MUTEX);
        self.consider_bias();
        // SAFETY: `MUTEX` was set, so we hold it.
        unsafe {
            if fair {
                self.mutex.unlock_fair();
            } else {
                self.mutex.unlock();
            }
        }
    }

    fn consider_bias(&self) {
        let mut history = self.history.get();
        if history.streak < STREAK || history.no_fence || history.last == NOBODY {
            return;
        }
        if history.owner == NOBODY {
            history.owner = history.last;
            history.no_fence = !thread::fence_all();
            self.history.set(history);
        }
        if history.owner == history.last && !history.no_fence {
            self.biased_to.store(history.owner, Relaxed);
        }
    }

    #[cfg(test)]
    pub fn is_biased(&self) -> bool {
        self.biased_to.load(Relaxed) != NOBODY
    }
}
