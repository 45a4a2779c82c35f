//! A thread of our own that ends with its handle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use super::{Wait, Wakeup};
use crate::Result;
use crate::raw::memory::try_arc;
use crate::raw::spawn_thread;

/// Dropping it stops the thread, and waits for that.
pub(crate) struct Worker {
    control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

/// What the thread sees of its handle.
#[derive(Default)]
pub(crate) struct Control {
    stop: AtomicBool,
    wakeup: Wakeup,
}

impl Control {
    /// A wait that [`Worker::wake`] ends, or `None` if the thread is to stop.
    pub fn next_wait(&self) -> Option<Wait<'_>> {
        let wait = Wait::new(&self.wakeup, None);
        (!self.is_stopping()).then_some(wait)
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.load(SeqCst)
    }
}

impl Worker {
    /// The thread takes no signals. This neither blocks nor parks, so an executor may call it.
    pub fn start(work: impl FnOnce(&Control) + Send + 'static) -> Result<Self> {
        let control = try_arc(Control::default())?;
        let theirs = control.clone();
        Ok(Self {
            control,
            thread: Some(spawn_thread("tagwire", move || work(&theirs))?),
            process: std::process::id(),
        })
    }

    pub fn wake(&self) {
        self.control.wakeup.wake();
    }

    /// Whether this is a forked child's copy, which has no thread.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_inherited() {
            return std::mem::forget(thread);
        }
        self.control.stop.store(true, SeqCst);
        self.wake();
        // A handler or a task may drop the last handle, on that very thread.
        if let Some(thread) = thread.filter(|it| it.thread().id() != thread::current().id()) {
            // A handler's panic has been printed already.
            let _ = thread.join();
        }
    }
}
