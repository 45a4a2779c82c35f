//! The thread that makes progress for tasks, or for a program that computes.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tagwire_core::error;

use super::turns::{Inner, Turns};
use crate::Result;
use crate::raw::affinity;

/// How a progress thread runs. By default it sleeps until there is work, on any CPU.
#[derive(Clone, Debug, Default)]
pub struct ProgressThread {
    interval: Option<Duration>,
    cpus: Vec<usize>,
}

impl ProgressThread {
    /// Has it look for work once in each `interval`, so that it never takes more of a CPU.
    pub fn interval(self, interval: Duration) -> Self {
        Self {
            interval: Some(interval),
            ..self
        }
    }

    /// Keeps it on these CPUs. No other thread's affinity changes.
    pub fn cpus(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self {
            cpus: cpus.into_iter().collect(),
            ..self
        }
    }

    /// Runs `work` on a new thread, once that is on its CPUs.
    fn spawn(&self, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        let (cpus, (report, pinned)) = (self.cpus.clone(), mpsc::channel());
        let thread = tagwire_os_posix::thread::spawn("tagwire", move || {
            let outcome = if cpus.is_empty() {
                Ok(())
            } else {
                affinity::pin_this_thread(&cpus)
            };
            if outcome.is_ok() & report.send(outcome).is_ok() {
                work();
            }
        })?;
        match pinned.recv() {
            Ok(Err(cause)) => Err(error!(
                Invalid,
                "cannot run a progress thread on CPUs {:?}: {cause}", self.cpus
            )),
            _ => Ok(thread),
        }
    }
}

pub(super) struct Background {
    pub turns: Arc<Turns>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Background {
    pub fn new(turns: Turns) -> Self {
        Self {
            turns: Arc::new(turns),
            thread: Mutex::new(None),
        }
    }

    /// Makes sure that there is a thread to wake tasks.
    pub fn run_for_tasks(&self) -> Result<()> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let turns = self.turns.clone();
            *thread = Some(ProgressThread::default().spawn(move || serve_tasks(&turns))?);
        }
        Ok(())
    }

    pub fn run_always(&self, how: ProgressThread) -> Result<()> {
        let turns = self.turns.clone();
        let (go, earlier_has_ended) = mpsc::channel::<()>();
        let interval = how.interval;
        let thread = how.spawn(move || {
            let _ = earlier_has_ended.recv();
            serve_always(&turns, interval);
        })?;
        let earlier = self.thread.lock().replace(thread);
        self.end(earlier);
        drop(go);
        Ok(())
    }

    /// Fails only on the background thread itself, which still holds its share.
    pub fn into_turns(self) -> Result<Turns, Self> {
        let turns = self.turns.clone();
        drop(self);
        Arc::try_unwrap(turns).map_err(|turns| Self {
            turns,
            thread: Mutex::new(None),
        })
    }

    fn end(&self, thread: Option<JoinHandle<()>>) {
        let Some(thread) = thread else { return };
        self.turns.with(|inner| inner.stop = true);
        // Waking a task may drop the last handle, on that very thread.
        if thread.thread().id() != std::thread::current().id() {
            // A handler's panic has been printed already.
            let _ = thread.join();
            self.turns.with(|inner| inner.stop = false);
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let thread = self.thread.get_mut().take();
        self.end(thread);
    }
}

fn serve_tasks(turns: &Turns) {
    while !turns.with(|inner| inner.stop) {
        turns.stand_by(Duration::MAX, |inner| {
            inner.stop || !inner.wakers.is_empty()
        });
        // With no timeout, it cannot fail.
        let _ = turns.wait_until(None, |inner| inner.stop || inner.wakers.is_empty());
    }
}

fn serve_always(turns: &Turns, interval: Option<Duration>) {
    let stopped = |inner: &mut Inner| inner.stop;
    let Some(interval) = interval else {
        return drop(turns.wait_until(None, stopped));
    };
    while !turns.with(stopped) {
        while turns.with(|inner| !inner.stop && inner.endpoint.progress()) {}
        turns.stand_by(interval, stopped);
    }
}
