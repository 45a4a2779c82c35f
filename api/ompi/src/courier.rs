//! The thread that delivers short sends which had to be copied and queued.
//!
//! Such a send is complete for MPI, so the program may next compute, or block where nothing polls,
//! as Open MPI itself does when it connects two jobs. The thread runs the engine only until the
//! queue is empty. At other times it takes no CPU from the program, and no peer has to wake it.
//!
//! Buffered sends need it likewise, and those that wait for a batch. With a device that sends lost
//! packets again, so does any send.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tagwire::raw::host::{Hosted, Progress};
use tagwire::{ProgressThread, Result};

use crate::pml::{Pml, host};

struct Courier {
    how: ProgressThread,
    /// Started on first need.
    thread: Option<Progress<Pml, &'static Hosted<Pml>>>,
}

/// Locked before the engine, never after it.
static COURIER: Mutex<Option<Courier>> = Mutex::new(None);
/// Whether the thread has the engine. It changes under the lock above.
static ON_DUTY: AtomicBool = AtomicBool::new(false);

pub fn configure() -> Result<()> {
    let how = ProgressThread::from_env()?;
    *COURIER.lock() = Some(Courier { how, thread: None });
    Ok(())
}

pub fn stop() {
    *COURIER.lock() = None;
    ON_DUTY.store(false, Relaxed);
}

#[inline(always)]
pub fn is_on_duty() -> bool {
    ON_DUTY.load(Relaxed)
}

/// Hands the engine to the thread if anything is undelivered, and else takes it back. The caller
/// does not hold the engine's lock.
#[cold]
pub fn review() {
    let Some(courier) = &mut *COURIER.lock() else {
        return;
    };
    let is_needed = {
        let mut pml = host().lock();
        let is_needed = pml.is_lossy
            || pml.buffered > 0
            || pml.burst.needs_courier()
            || !pml.engine.has_delivered();
        // Under the engine's lock, so a thread that queues a copy after this sees the change.
        if ON_DUTY.swap(is_needed, Relaxed) == is_needed {
            return;
        }
        is_needed
    };
    if let Err(error) = courier.set_duty(is_needed) {
        tagwire::raw::warn!("queued sends wait for the next MPI call: {error}");
    }
}

impl Courier {
    fn set_duty(&mut self, is_needed: bool) -> Result<()> {
        match (&self.thread, is_needed) {
            (Some(thread), true) => thread.add(host())?,
            (Some(thread), false) => thread.remove(host()),
            (None, true) => (self.thread.insert(Progress::start(self.how.clone())?)).add(host())?,
            (None, false) => {}
        }
        Ok(())
    }
}

/// Counts a buffered send that has been posted, or has ended.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_count_buffered(change: isize) {
    host().lock().buffered += change;
    if change > 0 && !is_on_duty() {
        review();
    }
}
