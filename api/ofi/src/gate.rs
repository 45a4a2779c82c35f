//! What keeps two threads out of one domain.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tagwire_core::memory::{try_arc, try_push};

use crate::completion::Alarm;
use crate::error::Result;

/// The alarms of those who sleep on the domain's endpoints.
type Sleepers = Vec<Arc<Alarm>>;

/// A domain's lock, or nothing where the application keeps its threads apart by itself.
#[derive(Clone)]
pub struct Gate(Option<Arc<Mutex<Sleepers>>>);

/// A thread's stay in a domain. It may take the news that a sleeper waits for, or undo its
/// preparations, so all sleepers wake when it ends.
pub struct Visit<'a>(Option<MutexGuard<'a, Sleepers>>);

impl Gate {
    pub fn new(locks: bool) -> Result<Self> {
        Ok(Self(locks.then(|| try_arc(Mutex::default())).transpose()?))
    }

    #[inline(always)]
    pub fn enter(&self) -> Visit<'_> {
        Visit(self.0.as_deref().map(lock))
    }
}

impl Visit<'_> {
    /// Ends a stay that changed nothing. `alarm` rings after the next one that may have.
    pub fn leave_to_sleep(mut self, alarm: &Arc<Alarm>) -> Result {
        match self.0.take() {
            Some(mut sleepers) if !sleepers.iter().any(|other| Arc::ptr_eq(other, alarm)) => {
                Ok(try_push(&mut sleepers, alarm.clone())?)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(sleepers) = self.0.take() {
            wake(sleepers);
        }
    }
}

#[inline(never)]
fn wake(mut sleepers: MutexGuard<'_, Sleepers>) {
    while let Some(alarm) = sleepers.pop() {
        alarm.ring();
    }
}

/// Locks a mutex. A panic has been reported as an error already, and does not spread.
#[inline(never)]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
