//! An engine behind its lock.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::lock::Lock;
use super::sleepers::Sleepers;
use crate::raw::{Engine, Instant};

/// An engine, with whatever an interface keeps under the same lock.
pub trait Driven: Send + 'static {
    /// The engine, unless it has been dropped. A state that never has one gets just the lock.
    fn engine(&mut self) -> Option<&mut Engine>;

    /// Moves things along, and returns whether there was anything to do. Any waiting thread, and
    /// the progress thread, may run it.
    #[inline(always)]
    fn progress(&mut self) -> bool {
        self.engine().is_some_and(Engine::progress)
    }
}

impl Driven for Engine {
    #[inline(always)]
    fn engine(&mut self) -> Option<&mut Engine> {
        Some(self)
    }
}

/// One engine's state, its lock, and the threads that sleep on it.
pub struct Hosted<T: Driven> {
    pub(super) lock: Lock,
    /// Set whenever the program makes progress, and cleared by the progress thread.
    pub(super) polled: AtomicBool,
    process: u32,
    state: UnsafeCell<T>,
    sleepers: UnsafeCell<Sleepers<T>>,
}

// SAFETY: only the holder of the lock touches the cells, and `T` is `Send`.
unsafe impl<T: Driven> Sync for Hosted<T> {}

impl<T: Driven> Hosted<T> {
    /// Puts `state` behind a lock that is nearly free for the thread that uses it most.
    pub fn new(state: T) -> Self {
        Self::behind(Lock::new(), state)
    }

    /// Like [`new`](Self::new), but no thread is ever kept out.
    ///
    /// # Safety
    /// One thread at a time uses it. A thread that waits on it counts as using it.
    pub unsafe fn without_lock(state: T) -> Self {
        Self::behind(Lock::open(), state)
    }

    fn behind(lock: Lock, state: T) -> Self {
        Self {
            lock,
            polled: AtomicBool::new(false),
            process: std::process::id(),
            state: UnsafeCell::new(state),
            sleepers: UnsafeCell::new(Sleepers::new()),
        }
    }

    /// Takes the lock, which this thread must not hold already.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock.lock();
        Guard(self, PhantomData)
    }

    /// Takes the lock, unless some thread holds it.
    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.lock.try_lock().then(|| Guard(self, PhantomData))
    }

    /// Runs `action` under the lock if that takes no call at all: the lock is biased to this thread,
    /// and no one sleeps here. A fast path that falls back on [`lock`](Self::lock) thus has no
    /// registers to save.
    ///
    /// # Safety
    /// This thread does not hold the lock.
    #[inline(always)]
    pub unsafe fn if_uncontended<R>(&self, action: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        struct Unlock<'a>(&'a Lock);

        impl Drop for Unlock<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                // SAFETY: it is made right after a plain lock.
                unsafe { self.0.unlock_plainly() }
            }
        }

        // SAFETY: the caller's promise.
        if !unsafe { self.lock.try_lock_plainly() } {
            return None;
        }
        let _unlock = Unlock(&self.lock);
        // SAFETY: we hold the lock.
        action(unsafe { &mut *self.state.get() })
    }

    /// Has a progress thread stand back, as [`Guard::progress`] does.
    #[inline(always)]
    pub fn note_polled(&self) {
        self.polled.store(true, Relaxed);
    }

    /// Takes the lock for a progress thread.
    pub(super) fn lock_as_helper(&self) -> Guard<'_, T> {
        self.lock.lock_as_helper();
        Guard(self, PhantomData)
    }

    /// The state, at no cost at all.
    ///
    /// # Safety
    /// Nothing else uses it while the reference lives, and no [`Alarm`](super::Alarm) or
    /// [`Progress`](super::Progress) watches it.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn state_unlocked(&self) -> &mut T {
        // SAFETY: by the caller's promise, this is the only reference.
        unsafe { &mut *self.state.get() }
    }

    /// Makes progress, unless the program has done so since the last offer of help, and returns
    /// whether there was any to make. It leaves an engine without a lock alone.
    pub fn help(&self) -> bool {
        const ROUNDS: usize = 64;
        if self.lock.is_open() || self.polled.swap(false, Relaxed) {
            return false;
        }
        let mut guard = self.lock_as_helper();
        // After an arming, the next progress looks at every device, however soon it comes.
        let worked = (0..ROUNDS).take_while(|_| guard.arm().is_none()).count() > 0;
        guard.unlock_quietly();
        worked
    }

    /// Whether this is a forked child's copy. Another thread may have held the lock at the fork, and
    /// would never give it up here.
    pub fn is_inherited(&self) -> bool {
        std::process::id() != self.process
    }

    /// Whether `state` is the one behind this lock.
    pub fn holds(&self, state: &T) -> bool {
        std::ptr::eq(self.state.get(), state)
    }

    /// Gives the state back.
    pub fn into_inner(self) -> T {
        self.state.into_inner()
    }
}

/// Holds the lock. Its holder may have done what a sleeper waits for, or disarmed the devices that
/// it sleeps on, so dropping it wakes those whom that concerns.
pub struct Guard<'a, T: Driven>(&'a Hosted<T>, PhantomData<*mut T>);

impl<T: Driven> Guard<'_, T> {
    /// [`Driven::progress`] on the program's behalf: a progress thread then stands back.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.0.note_polled();
        T::progress(self)
    }

    #[inline(always)]
    pub(super) fn parts(&mut self) -> (&mut T, &mut Sleepers<T>) {
        // SAFETY: this is the only guard.
        unsafe { (&mut *self.0.state.get(), &mut *self.0.sleepers.get()) }
    }

    /// Makes progress and arms the devices, so that a sleep on them is safe. Returns when that
    /// sleep must end, or `None` if there was work. Whoever sleeps on them already is left asleep.
    pub(super) fn arm(&mut self) -> Option<Instant> {
        let (state, sleepers) = self.parts();
        let until = match state.progress() {
            true => None,
            false => state.engine().map_or(Some(Instant::NEVER), Engine::arm),
        };
        match until {
            Some(until) => sleepers.note_arming(state, until),
            None => sleepers.note_visit(state, true),
        }
        until
    }

    /// Unlocks after one poll of a wait, which `worked` or changed nothing.
    #[inline(always)]
    pub(super) fn unlock_after_poll(self, worked: bool) {
        ManuallyDrop::new(self).unlock(worked, true);
    }

    /// Unlocks and wakes no one: the holder has done that, or only looked.
    pub(super) fn unlock_quietly(self) {
        let mut this = ManuallyDrop::new(self);
        let has_sleepers = !this.parts().1.is_empty();
        // SAFETY: we hold the lock, and are not dropped.
        unsafe {
            this.0.lock.mark(has_sleepers);
            this.0.lock.unlock(false);
        }
    }

    #[inline(always)]
    fn unlock(&mut self, changed: bool, fair: bool) {
        // SAFETY: we hold the lock, and both callers end the guard.
        if !unsafe { self.0.lock.try_unlock_plainly() } {
            Self::wake_and_unlock(self.0, changed, fair);
        }
    }

    #[cold]
    fn wake_and_unlock(host: &Hosted<T>, changed: bool, fair: bool) {
        let mut guard = ManuallyDrop::new(Guard(host, PhantomData));
        let (state, sleepers) = guard.parts();
        sleepers.note_visit(state, changed);
        let has_sleepers = !sleepers.is_empty();
        // SAFETY: the caller held the lock, and has passed it on to us.
        unsafe {
            host.lock.mark(has_sleepers);
            host.lock.unlock(fair);
        }
    }
}

impl<T: Driven> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.unlock(true, false);
    }
}

impl<T: Driven> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.state.get() }
    }
}

impl<T: Driven> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.parts().0
    }
}
