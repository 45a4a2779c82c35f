//! An endpoint for several threads, and for async tasks.

mod background;
mod pending;
mod turns;

use std::sync::Arc;
use std::time::Duration;

pub use background::ProgressThread;
pub use pending::Pending;

use crate::{Endpoint, Envelope, Filter, Op, Peer, Result, Source, Target};
use background::Background;
use turns::Turns;

/// An [`Endpoint`] behind a fair lock, which no thread holds while it waits. Clones share it, and
/// the last one closes it.
///
/// Its operations own their buffers, and can be awaited on any executor or waited for by a thread.
/// The first one that is left pending by a task starts a thread, which wakes tasks from then on.
#[derive(Clone)]
pub struct SharedEndpoint(Arc<Background>);

impl SharedEndpoint {
    /// Takes over an endpoint.
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        Ok(Self(Arc::new(Background::new(Turns::new(endpoint)?))))
    }

    /// Runs `action` with the lock held. Other threads wait meanwhile, so it should not block, and
    /// it must not use this `SharedEndpoint` or drop a [`Pending`] of it.
    pub fn with<R>(&self, action: impl FnOnce(&mut Endpoint) -> R) -> R {
        self.0.turns.with(|inner| action(&mut inner.endpoint))
    }

    /// As [`Endpoint::wait_until`]. `done` runs with the lock held, after any thread's progress.
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Endpoint) -> bool,
    ) -> Result<()> {
        self.0
            .turns
            .wait_until(timeout, |inner| done(&mut inner.endpoint))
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
        self.0.run_always(thread)
    }

    /// Gives the endpoint back, unless there is a clone or a [`Pending`] left.
    pub fn into_endpoint(self) -> Result<Endpoint, Self> {
        Arc::try_unwrap(self.0)
            .map_err(Self)?
            .into_turns()
            .map(Turns::into_endpoint)
            .map_err(|rest| Self(Arc::new(rest)))
    }
}
