//! Counters of completed operations.

use alloc::sync::Arc;
use core::sync::atomic::{AtomicU64, Ordering};

use crate::Result;
use crate::memory::try_arc;

/// Counts operations that succeeded and, apart from them, ones that failed. Clones share the
/// counts, across endpoints and threads. A thread that sees a count also sees the data behind it.
#[derive(Clone, Debug)]
pub struct Counter(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    successes: AtomicU64,
    errors: AtomicU64,
}

impl Counter {
    /// A counter at zero.
    pub fn new() -> Result<Self> {
        try_arc(Counts::default()).map(Self)
    }

    /// How many succeeded.
    pub fn value(&self) -> u64 {
        self.0.successes.load(Ordering::Acquire)
    }

    /// How many failed.
    pub fn errors(&self) -> u64 {
        self.0.errors.load(Ordering::Acquire)
    }

    /// Adds to the value.
    pub fn add(&self, count: u64) {
        self.0.successes.fetch_add(count, Ordering::AcqRel);
    }

    /// Adds to the errors.
    pub fn add_errors(&self, count: u64) {
        self.0.errors.fetch_add(count, Ordering::AcqRel);
    }

    /// Replaces the value.
    pub fn set(&self, value: u64) {
        self.0.successes.store(value, Ordering::Release);
    }

    /// Replaces the errors.
    pub fn set_errors(&self, errors: u64) {
        self.0.errors.store(errors, Ordering::Release);
    }

    /// Whether no clone is left.
    pub(crate) fn is_sole(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

/// Clones of one counter are equal.
impl PartialEq for Counter {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
