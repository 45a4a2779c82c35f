//! How one thread ends another's sleep.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use tagwire_os_posix::wait::Doorbell;

use crate::Result;
use crate::raw::OrExplain;
use crate::raw::memory::{try_arc, try_push};
use crate::system::System;

/// Wakes one sleeper, with at most one system call for each sleep.
pub(super) struct Signal {
    doorbell: Doorbell,
    /// The sleeper is awake or about to be, and will look at everything before it sleeps again.
    awake: AtomicBool,
}

impl Signal {
    pub fn new() -> Result<Arc<Self>> {
        try_arc(Self {
            doorbell: Doorbell::new::<System>().or_explain("open a descriptor for wake-ups")?,
            awake: AtomicBool::new(false),
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.doorbell.descriptor()
    }

    pub fn is_awake(&self) -> bool {
        self.awake.load(Relaxed)
    }

    pub fn wake(&self) {
        if !self.awake.swap(true, SeqCst) {
            self.doorbell.ring();
        }
    }

    /// The sleeper calls this before its last look. Any later `wake` ends the sleep.
    pub fn reset(&self) {
        self.doorbell.clear();
        self.awake.swap(false, SeqCst);
    }

    pub fn note_awake(&self) {
        self.awake.store(true, Relaxed);
    }
}

/// Ends [`Wait`](super::Wait)s from another thread, for news that no engine's lock covers.
#[derive(Default)]
pub struct Wakeup {
    count: AtomicU64,
    /// One for each thread that ever slept here at the same time as the others.
    signals: Mutex<Vec<Arc<Signal>>>,
}

impl Wakeup {
    /// One that has not been woken.
    pub const fn new() -> Self {
        Self {
            count: AtomicU64::new(0),
            signals: Mutex::new(Vec::new()),
        }
    }

    /// Ends every wait that has been made with this, or else its next `until`.
    pub fn wake(&self) {
        self.count.fetch_add(1, SeqCst);
        self.signals.lock().iter().for_each(|signal| signal.wake());
    }

    #[inline(always)]
    pub(super) fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    /// A signal for the caller alone, until it drops its last reference.
    pub(super) fn lend_signal(&self) -> Result<Arc<Signal>> {
        let mut signals = self.signals.lock();
        if let Some(free) = signals.iter().find(|held| Arc::strong_count(held) == 1) {
            return Ok(free.clone());
        }
        let signal = Signal::new()?;
        try_push(&mut signals, signal.clone())?;
        Ok(signal)
    }
}
