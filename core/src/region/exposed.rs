//! A region as the endpoints that serve it see it.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering};

use spin::Mutex;

use super::{Bounds, Window};
use crate::Counter;
use crate::memory::{self, Span};

const REVOKED: usize = 1 << (usize::BITS - 1);

/// What keeps the memory alive.
pub(crate) enum Backing {
    /// The caller does, until revocation succeeds.
    Borrowed,
    Owned(Mutex<Vec<Vec<u8>>>),
    Aligned {
        _words: Vec<u128>,
    },
    Shared(Window),
}

pub(crate) struct Exposed {
    pub key: u64,
    pub bounds: Bounds,
    pub backing: Backing,
    pub(super) spans: Vec<Span>,
    pub(super) counter: Mutex<Option<Counter>>,
    /// How many accesses are under way, and whether new ones are barred.
    pub(super) users: AtomicUsize,
}

impl Exposed {
    /// Starts an access, unless the region is revoked. [`leave`](Self::leave) ends it.
    pub fn enter(&self) -> bool {
        let admit = |users| (users & REVOKED == 0).then_some(users + 1);
        self.users
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, admit)
            .is_ok()
    }

    /// Pairs with the acquire in `revoke`, so that the owner sees all that was written.
    pub fn leave(&self) {
        self.users.fetch_sub(1, Ordering::Release);
    }

    /// Runs `access` while the memory is sure to stay, or not at all.
    pub fn with<R>(&self, access: impl FnOnce() -> R) -> Option<R> {
        self.enter().then(|| {
            let result = access();
            self.leave();
            result
        })
    }

    pub(super) fn revoke(&self) -> bool {
        if let Backing::Shared(window) = &self.backing {
            window.revoke();
        }
        self.users.fetch_or(REVOKED, Ordering::AcqRel) & !REVOKED == 0
    }

    pub fn pieces(&self, offset: usize, len: usize) -> impl Iterator<Item = Span> {
        memory::pieces(&self.spans, offset, len)
    }

    pub fn count_write(&self) {
        if let Some(counter) = &*self.counter.lock() {
            counter.add(1);
        }
    }
}
