//! An endpoint for several threads, and for async tasks.

mod closing;
mod group;
mod pending;
mod streams;
mod tasks;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

pub use pending::{Pending, PendingWhole};
pub use streams::{Incoming, PeerEvents};

use crate::raw::host::{Hosted, Progress, Wait, Waited, Wakeup, Worker};
use crate::raw::memory::try_arc;
use crate::{
    Endpoint, Envelope, ErrorKind, Filter, FromMessage, Op, Peer, ProgressThread, Result, Source,
    Target,
};
use closing::CloseOnDrop;
use tasks::State;

/// An [`Endpoint`] behind a fair lock, which no thread holds while it waits. Clones share it.
///
/// Its operations own their buffers, and can be awaited on any executor or waited for by a thread.
/// They move whether or not anything waits: the first one starts a thread that makes progress.
///
/// Dropping the last clone [closes](Self::close) it, and never blocks. What is left to wait for is
/// done by a thread, for which the process waits when it exits.
#[derive(Clone)]
pub struct SharedEndpoint(Arc<Shared>);

struct Shared {
    // The threads come first, so that they have ended when the endpoint closes.
    progress: Mutex<Option<Progress<State>>>,
    tasks: Mutex<Option<Worker>>,
    close: CloseOnDrop,
    host: Arc<Hosted<State>>,
    /// Whether `progress` has a thread.
    has_progress: AtomicBool,
    /// For the threads that wait. Nothing wakes it, as all their news comes under the lock.
    wakeup: Wakeup,
}

impl SharedEndpoint {
    /// Takes over an endpoint.
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        Ok(Self::of(try_arc(Hosted::new(State::new(endpoint)))?))
    }

    fn of(host: Arc<Hosted<State>>) -> Self {
        Self(Arc::new(Shared {
            progress: Mutex::new(None),
            tasks: Mutex::new(None),
            close: CloseOnDrop::new(host.clone()),
            host,
            has_progress: AtomicBool::new(false),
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
        let request = self.with(|endpoint| endpoint.start_returnable(op));
        self.keep_moving();
        Pending::new(self.clone(), request)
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

    /// Starts a receive of any length, as [`Endpoint::recv_whole`].
    pub fn recv_whole<M: FromMessage>(
        &self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
    ) -> PendingWhole<M> {
        let (source, filter) = (source.into(), filter.into());
        let request = self.with(|endpoint| endpoint.start_whole(source, filter));
        self.keep_moving();
        PendingWhole::new(Pending::new(self.clone(), request))
    }

    /// The messages that such receives would take, one after another.
    pub fn incoming<M: FromMessage>(
        &self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
    ) -> Incoming<M> {
        Incoming::new(self.clone(), source.into(), filter.into())
    }

    /// News of peers that connect, close and die, as from [`Endpoint::next_event`]. Each event goes
    /// to one stream.
    pub fn events(&self) -> PeerEvents {
        self.0.host.lock().has_event();
        self.keep_moving();
        PeerEvents::new(self.clone())
    }

    /// As [`Endpoint::remove_peer`].
    pub fn remove_peer(&self, peer: Peer) {
        self.with(|endpoint| endpoint.remove_peer(peer));
    }

    /// Starts the thread that makes progress now, or replaces it by one that runs as `thread` says.
    /// A program that starts no operation needs this for peers' one-sided ones to be served.
    pub fn progress_in_background(&self, thread: ProgressThread) -> Result<()> {
        let progress = self.start_progress(thread)?;
        let earlier = self.0.progress.lock().replace(progress);
        drop(earlier);
        Ok(())
    }

    fn start_progress(&self, thread: ProgressThread) -> Result<Progress<State>> {
        let progress = Progress::start(thread)?;
        progress.add(self.0.host.clone())?;
        self.0.has_progress.store(true, Relaxed);
        Ok(progress)
    }

    /// Without a thread, an operation still moves while it is waited for, and the next one tries again.
    fn keep_moving(&self) {
        if !self.0.has_progress.load(Relaxed)
            && let none @ None = &mut *self.0.progress.lock()
        {
            *none = self.start_progress(ProgressThread::default()).ok();
        }
    }

    /// Gives the endpoint back, unless a clone, an operation, a stream or a close still has it.
    pub fn into_endpoint(self) -> Result<Endpoint, Self> {
        let Shared {
            progress,
            tasks,
            close,
            host,
            ..
        } = Arc::try_unwrap(self.0).map_err(Self)?;
        drop((progress, tasks));
        close.disarm();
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
