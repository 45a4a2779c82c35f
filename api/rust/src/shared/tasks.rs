//! The tasks that await a shared endpoint's operations, and the thread that wakes them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use crate::raw::host::{Driven, Hosted, Wait, Wakeup};
use crate::raw::memory::try_arc;
use crate::raw::{Engine, OpId, spawn_thread};
use crate::{Endpoint, Result};

/// What lies behind a shared endpoint's lock.
pub(super) struct State {
    pub endpoint: Endpoint,
    /// The tasks that wait, by their operations.
    pub wakers: HashMap<OpId, Waker>,
}

impl Driven for State {
    #[inline]
    fn engine(&mut self) -> Option<&mut Engine> {
        // SAFETY: the hosting layer only arms it and asks it when to rest.
        Some(unsafe { self.endpoint.raw() })
    }

    #[inline]
    fn progress(&mut self) -> bool {
        self.endpoint.progress()
    }
}

impl State {
    fn next_waker(&mut self) -> Option<Waker> {
        loop {
            if let Some(waker) = self.wakers.remove(&self.endpoint.next_ended()?) {
                return Some(waker);
            }
        }
    }
}

/// A thread that makes progress while any task waits. Dropping this ends it.
pub(super) struct TaskThread {
    control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Control {
    stop: AtomicBool,
    wakeup: Wakeup,
}

impl TaskThread {
    /// This neither blocks nor parks, as it runs inside an executor's `poll`.
    pub fn start(host: Arc<Hosted<State>>) -> Result<Self> {
        let control = try_arc(Control::default())?;
        let theirs = control.clone();
        let thread = spawn_thread("tagwire", move || serve(&host, &theirs))?;
        Ok(Self {
            control,
            thread: Some(thread),
        })
    }

    /// Tells the thread that a task waits, where none did.
    pub fn resume(&self) {
        self.control.wakeup.wake();
    }
}

impl Drop for TaskThread {
    fn drop(&mut self) {
        self.control.stop.store(true, SeqCst);
        self.control.wakeup.wake();
        // Waking a task may drop the last handle, on that very thread.
        let is_other = |handle: &JoinHandle<()>| handle.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take().filter(is_other) {
            // A handler's panic has been printed already.
            let _ = thread.join();
        }
    }
}

fn serve(host: &Hosted<State>, control: &Control) {
    loop {
        let mut wait = Wait::new(&control.wakeup, None);
        if control.stop.load(SeqCst) {
            return;
        }
        let mut state = host.lock();
        let (waker, is_needed) = (state.next_waker(), !state.wakers.is_empty());
        // An executor may poll the task from inside `wake`.
        drop(state);
        match waker {
            Some(waker) => waker.wake(),
            None if is_needed => drop(wait.until(&[host], |state| {
                state.endpoint.has_ended() || state.wakers.is_empty()
            })),
            None => drop(wait.idle()),
        }
    }
}
