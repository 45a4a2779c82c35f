//! How threads take turns at one endpoint.
//!
//! Of the threads that wait, one leads: it makes progress, and sleeps on the endpoint's
//! descriptors when there is none. The others sleep on a condition variable, and look again
//! whenever the leader, or a thread that only passed by, may have changed something.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tagwire_core::raw::{Idle, OpId, Queue, Rest};
use tagwire_core::{Instant, Platform};

use crate::raw::Engine;
use crate::{Endpoint, ErrorKind, Result};

pub(super) struct Turns {
    inner: Mutex<Inner>,
    changed: Condvar,
}

pub(super) struct Inner {
    pub endpoint: Endpoint,
    /// The tasks that wait, by their operations.
    pub wakers: HashMap<OpId, Waker>,
    /// Asks the background thread to end.
    pub stop: bool,
    /// Where the operations of those tasks are reported.
    queue: Queue,
    id: u64,
    led: bool,
    /// What the leader sleeps on, while it does.
    leader_sleeps: Option<Arc<dyn Platform>>,
}

impl Inner {
    fn engine(&mut self) -> &mut Engine {
        // SAFETY: the engine stays, and completions are left for their requests to take.
        unsafe { self.endpoint.raw() }
    }

    /// A caller of `with` could have swapped it, and `queue` means something else to another.
    fn has_own_endpoint(&self) -> bool {
        self.endpoint.address().id() == self.id
    }

    /// Has `waker` woken when a pending operation ends.
    pub fn watch(&mut self, op: OpId, waker: &Waker) {
        let queue = self.queue;
        if self.has_own_endpoint() && self.engine().redirect(op, queue, op.0) {
            self.wakers
                .entry(op)
                .and_modify(|known| known.clone_from(waker))
                .or_insert_with(|| waker.clone());
        } else {
            waker.wake_by_ref();
        }
    }

    fn next_waker(&mut self) -> Option<Waker> {
        let queue = self.queue;
        while !self.wakers.is_empty() && self.has_own_endpoint() {
            let op = self.engine().pop_and_keep(queue)?;
            if let Some(waker) = self.wakers.remove(&op) {
                return Some(waker);
            }
        }
        None
    }
}

/// Holds the lock, and passes on the news when it ends, even by a panic.
struct Turn<'a> {
    turns: &'a Turns,
    inner: MutexGuard<'a, Inner>,
    leads: bool,
}

impl Turn<'_> {
    fn tell_others(&mut self) {
        while let Some(waker) = self.inner.next_waker() {
            // An executor may poll the task from here.
            MutexGuard::unlocked(&mut self.inner, || waker.wake());
        }
        self.turns.changed.notify_all();
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.inner.led &= !self.leads;
        // We may have disarmed the devices that it sleeps on, or done what it waits for.
        if let Some(platform) = self.inner.leader_sleeps.take() {
            platform.wake();
        }
        self.tell_others();
    }
}

impl Turns {
    pub fn new(mut endpoint: Endpoint) -> Result<Self> {
        let id = endpoint.address().id();
        // SAFETY: the queue is a new one.
        let queue = unsafe { endpoint.raw() }.open_queue()?;
        let inner = Inner {
            endpoint,
            wakers: HashMap::new(),
            stop: false,
            queue,
            id,
            led: false,
            leader_sleeps: None,
        };
        Ok(Self {
            inner: Mutex::new(inner),
            changed: Condvar::new(),
        })
    }

    pub fn into_endpoint(self) -> Endpoint {
        self.inner.into_inner().endpoint
    }

    fn turn(&self) -> Turn<'_> {
        Turn {
            turns: self,
            inner: self.inner.lock(),
            leads: false,
        }
    }

    pub fn with<R>(&self, action: impl FnOnce(&mut Inner) -> R) -> R {
        action(&mut self.turn().inner)
    }

    /// Sleeps, making no progress, until `done` says so or `timeout` has passed.
    pub fn stand_by(&self, timeout: Duration, mut done: impl FnMut(&mut Inner) -> bool) {
        self.changed
            .wait_while_for(&mut self.inner.lock(), |inner| !done(inner), timeout);
    }

    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Inner) -> bool,
    ) -> Result<()> {
        let mut turn = self.turn();
        let deadline = timeout.map_or(Instant::NEVER, |timeout| {
            turn.inner.engine().deadline(timeout)
        });
        while turn.inner.led {
            if done(&mut turn.inner) {
                return Ok(());
            }
            let left = deadline - turn.inner.engine().platform().now();
            if self.changed.wait_for(&mut turn.inner, left).timed_out() {
                return if done(&mut turn.inner) {
                    Ok(())
                } else {
                    Err(ErrorKind::TimedOut.into())
                };
            }
        }
        (turn.inner.led, turn.leads) = (true, true);
        let (mut idle, mut worked) = (Idle::default(), true);
        while !done(&mut turn.inner) {
            match turn.inner.engine().plan_rest(&mut idle, worked, deadline) {
                Rest::Poll => MutexGuard::bump(&mut turn.inner),
                Rest::Yield => {
                    MutexGuard::unlocked(&mut turn.inner, std::thread::yield_now);
                    turn.inner.engine().note_yield();
                }
                Rest::Sleep(until) => {
                    let platform = turn.inner.engine().platform().clone();
                    turn.inner.leader_sleeps = Some(platform.clone());
                    turn.tell_others();
                    MutexGuard::unlocked(&mut turn.inner, || platform.sleep(until));
                    turn.inner.leader_sleeps = None;
                }
                Rest::TimedOut => return Err(ErrorKind::TimedOut.into()),
            }
            worked = turn.inner.endpoint.progress();
            if worked {
                turn.tell_others();
            }
        }
        Ok(())
    }
}
