//! On whose behalf an engine is polled.
//!
//! A program does not wait for its operations while only a progress thread polls, or while it
//! merely keeps its peers served from the launcher's barrier.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Dialect;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Poller {
    /// The program, or a thread that stands in for it while it sleeps in the library.
    Program,
    /// A progress thread, while the program is elsewhere.
    Helper,
    /// The program, from the launcher's barrier.
    Barrier,
}

thread_local! {
    static THIS_THREAD: Cell<Poller> = const { Cell::new(Poller::Program) };
}

static SLEEPERS: AtomicUsize = AtomicUsize::new(0);

/// What a poll by this thread counts as.
pub(super) fn poller() -> Poller {
    match THIS_THREAD.get() {
        Poller::Helper if SLEEPERS.load(Relaxed) > 0 => Poller::Program,
        poller => poller,
    }
}

/// Marks this thread as a progress thread. That of a Rust program serves futures, which do wait.
pub(crate) fn become_helper() {
    if Dialect::spoken() != Dialect::Rust {
        THIS_THREAD.set(Poller::Helper);
    }
}

/// Runs `wait`, in which this thread is at the launcher's barrier.
pub(crate) fn at_barrier<R>(wait: impl FnOnce() -> R) -> R {
    let before = THIS_THREAD.replace(Poller::Barrier);
    let outcome = wait();
    THIS_THREAD.set(before);
    outcome
}

/// Lives while one of the program's threads sleeps in the library.
pub(crate) struct Sleeper(());

impl Sleeper {
    pub fn new() -> Self {
        SLEEPERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        SLEEPERS.fetch_sub(1, Relaxed);
    }
}
