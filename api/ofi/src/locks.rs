//! Locks for what belongs to no single engine.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tagwire::raw::Engine;
use tagwire::raw::host::{Driven, Guard, Hosted};

/// Locks state that only control calls use. A panic under the lock has been reported as an error
/// already, and does not spread.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The biased lock of an engine, for other state that every poll reads.
pub struct Lock<T: Send + 'static>(Hosted<WithoutEngine<T>>);

pub struct Locked<'a, T: Send + 'static>(Guard<'a, WithoutEngine<T>>);

struct WithoutEngine<T>(T);

impl<T: Send + 'static> Driven for WithoutEngine<T> {
    fn engine(&mut self) -> Option<&mut Engine> {
        None
    }
}

impl<T: Send> Lock<T> {
    pub fn new(state: T) -> Self {
        Self(Hosted::new(WithoutEngine(state)))
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, T> {
        Locked(self.0.lock())
    }
}

impl<T: Send> Deref for Locked<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0.0
    }
}

impl<T: Send> DerefMut for Locked<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.0
    }
}
