//! An endpoint for several threads, and for async tasks.

mod pending;
mod tasks;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use pending::Pending;

use crate::raw::host::{Hosted, Progress, Wait, Waited, Wakeup, Worker};
use crate::raw::memory::try_arc;
use crate::{
    Endpoint, Envelope, ErrorKind, Filter, Op, Peer, ProgressThread, Result, Source, Target,
};
use tasks::State;

/// An [`Endpoint`] behind a fair lock, which no thread holds while it waits. Clones share it, and
/// the last one closes it.
///
/// Its operations own their buffers, and can be awaited on any executor or waited for by a thread.
/// The first one that is left pending by a task starts a thread, which wakes tasks from then on.
#[derive(Clone)]
pub struct SharedEndpoint(Arc<Shared>);

struct Shared {
    // The threads come first, so that they have ended when the endpoint closes.
    progress: Mutex<Option<Progress<State>>>,
    tasks: Mutex<Option<Worker>>,
    host: Arc<Hosted<State>>,
    /// For the threads that wait. Nothing wakes it, as all their news comes under the lock.
    wakeup: Wakeup,
}

impl SharedEndpoint {
    /// Takes over an endpoint.
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let wakers = HashMap::new();
        let host = try_arc(Hosted::new(State { endpoint, wakers }))?;
        Ok(Self::of(host))
    }

    fn of(host: Arc<Hosted<State>>) -> Self {
        Self(Arc::new(Shared {
            progress: Mutex::new(None),
            tasks: Mutex::new(None),
            host,
            wakeup: Wakeup::new(),
        }))
    }

    /// Runs `action` with the lock held. Other threads wait meanwhile, so it should not block, and
    /// it must not use this `SharedEndpoint` or drop a [`Pending`] of it.
    pub fn with<R>(&self, action: impl FnOnce(&mut Endpoint) -> R) -> R {
        action(&mut self.0.host.lock().endpoint)
    }

    /// As [`Endpoint::wait_until`]. `done` runs with the lock held, after any thread's progress.
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Endpoint) -> bool,
    ) -> Result<()> {
        let mut wait = Wait::new(&self.0.wakeup, timeout);
        match wait.until_here(&[&*self.0.host], |state| done(&mut state.endpoint)) {
            Waited::Ready => Ok(()),
            _ => Err(ErrorKind::TimedOut.into()),
        }
    }

    /// Starts an operation now, whether or not the result is polled.
    pub fn start<B: Send>(&self, op: Op<B>) -> Pending<B> {
        Pending::new(self.clone(), self.with(|endpoint| endpoint.start(op)))
    }

    /// Starts a send.
    pub fn send<B: Source + Send>(
        &self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        buffer: B,
    ) -> Pending<B> {
        self.start(Op::send(peer, envelope, buffer))
    }

    /// Starts a receive from `source`, or from anyone if that is `None`.
    pub fn recv<B: Target + Send>(
        &self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        buffer: B,
    ) -> Pending<B> {
        self.start(Op::recv(source, filter, buffer))
    }

    /// Has a thread make progress from now on, so that peers' one-sided operations and our pending
    /// ones finish while the program computes. It replaces an earlier one.
    pub fn progress_in_background(&self, thread: ProgressThread) -> Result<()> {
        let progress = Progress::start(thread)?;
        progress.add(self.0.host.clone())?;
        let earlier = self.0.progress.lock().replace(progress);
        drop(earlier);
        Ok(())
    }

    /// Gives the endpoint back, unless there is a clone or a [`Pending`] left.
    pub fn into_endpoint(self) -> Result<Endpoint, Self> {
        let Shared {
            progress,
            tasks,
            host,
            ..
        } = Arc::try_unwrap(self.0).map_err(Self)?;
        drop((progress, tasks));
        // This fails only on one of those threads, which still holds its share.
        let host = Arc::try_unwrap(host).map_err(Self::of)?;
        Ok(host.into_inner().endpoint)
    }

    /// Sees to it that a thread wakes tasks. `is_first` says that no other task waits.
    fn serve_tasks(&self, is_first: bool) -> Result<()> {
        match &mut *self.0.tasks.lock() {
            Some(thread) if is_first => thread.wake(),
            Some(_) => {}
            none => {
                let host = self.0.host.clone();
                *none = Some(Worker::start(move |control| tasks::serve(&host, control))?);
            }
        }
        Ok(())
    }
}

/// Takes no lock, so it shows nothing of the endpoint.
impl fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedEndpoint").finish_non_exhaustive()
    }
}
