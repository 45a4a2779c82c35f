//! Closing a shared endpoint without blocking an executor.

use std::future::poll_fn;
use std::sync::{Arc, Once};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tagwire_core::error;

use super::SharedEndpoint;
use super::tasks::State;
use crate::Result;
use crate::raw::host::{Driven, Hosted};
use crate::raw::{Engine, spawn_thread};

/// The threads that are closing endpoints, each with the process that has it.
static CLOSERS: Mutex<Vec<(u32, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// What a close and its future share.
#[derive(Default)]
struct Report {
    result: Option<Result<()>>,
    waker: Option<Waker>,
}

impl SharedEndpoint {
    /// Begins to close gracefully, for all clones, with the waits of
    /// [`Endpoint::close`](tagwire_core::Endpoint::close). Receives that have not matched are
    /// cancelled, and streams end. The close goes on if the future is dropped.
    pub fn close(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let report = Arc::new(Mutex::new(Report::default()));
        let theirs = report.clone();
        close(&self.0.host, move |result| {
            let mut report = theirs.lock();
            report.result = Some(result);
            let waker = report.waker.take();
            drop(report);
            waker.into_iter().for_each(Waker::wake);
        });
        poll_fn(move |task| {
            let mut report = report.lock();
            report.waker = Some(task.waker().clone());
            report.result.take().map_or(Poll::Pending, Poll::Ready)
        })
    }

    /// Closes at once, for all clones, and waits for nothing. Pending operations fail, as do those
    /// of peers that depend on us.
    pub fn abort(&self) {
        with_engine(&self.0.host, Engine::abort);
    }
}

/// Closes an endpoint when its last handle goes.
pub(super) struct CloseOnDrop(Option<Arc<Hosted<State>>>);

impl CloseOnDrop {
    pub fn new(host: Arc<Hosted<State>>) -> Self {
        Self(Some(host))
    }

    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        // A close that has begun has its own thread, or is over.
        if let Some(host) = self.0.take()
            && !host.is_inherited()
            && let Some((platform, false)) =
                with_engine(&host, |it| (it.platform().clone(), it.is_closing()))
        {
            close(&host, move |result| {
                if let Err(error) = result {
                    platform.report(format_args!("{error}"));
                }
            });
        }
    }
}

fn with_engine<R>(host: &Hosted<State>, action: impl FnOnce(&mut Engine) -> R) -> Option<R> {
    host.lock().engine().map(action)
}

/// Closes within the call if there is nothing to wait for, or no thread to be had.
fn close(host: &Arc<Hosted<State>>, report: impl Fn(Result<()>) + Clone + Send + 'static) {
    let is_settled = with_engine(host, |engine| {
        engine.begin_close();
        engine.is_settled()
    });
    let host = host.clone();
    let work = move || report(wait_and_close(&host));
    if is_settled == Some(false)
        && let Ok(thread) = spawn_thread("tagwire-close", work.clone())
    {
        return join_at_exit(thread);
    }
    work();
}

fn wait_and_close(host: &Hosted<State>) -> Result<()> {
    host.settle(&[host], None);
    let has_pending = with_engine(host, |engine| engine.has_pending()) == Some(true);
    if host.close(&[host], None) && !has_pending {
        return Ok(());
    }
    Err(error!(
        TimedOut,
        "peers had not taken all that was sent in the time of a close (TAGWIRE_CLOSE_TIMEOUT)"
    ))
}

/// A send that was reported complete must reach its peer even if `main` returns now.
#[allow(unsafe_code)]
fn join_at_exit(thread: JoinHandle<()>) {
    extern "C" fn join_all() {
        // A forked child has the list, perhaps locked for good, but none of the threads.
        let closers = CLOSERS.try_lock_for(Duration::from_secs(1));
        for (process, thread) in closers.map_or_else(Vec::new, |mut it| std::mem::take(&mut *it)) {
            if process == std::process::id() {
                // A handler's panic has been printed already.
                let _ = thread.join();
            }
        }
    }

    static REGISTERED: Once = Once::new();
    // SAFETY: the C library runs the handler before it unloads the code.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(join_all) });
    let mut closers = CLOSERS.lock();
    closers.retain(|(_, thread)| !thread.is_finished());
    closers.push((std::process::id(), thread));
}
