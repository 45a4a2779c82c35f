//! An endpoint, and how calls reach its engine.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tagwire::raw::host::{Driven, Hosted, Wait, Waited, Wakeup};
use tagwire::raw::{Engine, Policy};

use crate::abi::*;
use crate::active::Active;
use crate::epaddr::{Peers, Way};
use crate::error::{Failure, GLOBAL_HANDLER, Outcome, call, given};
use crate::library::{has_several_endpoints, library};
use crate::mq::Requests;
use crate::settings::{Choices, Timeouts};

/// What `psm2_ep_t` and `psm2_mq_t` point to.
pub struct Endpoint {
    pub(crate) host: Hosted<Slot>,
    /// For the threads that wait. Nothing wakes it, as all their news comes under the lock.
    pub(crate) wakeup: Wakeup,
    pub(crate) handler: AtomicUsize,
    pub(crate) id: u64,
    pub(crate) key: Uuid,
    pub(crate) timeouts: Timeouts,
}

/// Empty once the endpoint is closed.
pub(crate) struct Slot(pub Option<Box<Open>>);

/// What an endpoint has until it is closed.
pub(crate) struct Open {
    pub engine: Engine,
    pub requests: Requests,
    pub peers: Peers,
    pub active: Active,
    pub service_level: u8,
}

impl Slot {
    #[inline(always)]
    fn open(&mut self) -> Outcome<&mut Open> {
        self.0.as_deref_mut().ok_or_else(closed)
    }
}

impl Driven for Slot {
    #[inline(always)]
    fn engine(&mut self) -> Option<&mut Engine> {
        Some(&mut self.0.as_mut()?.engine)
    }

    /// Handlers are left for the program's own calls.
    #[inline(always)]
    fn progress(&mut self) -> bool {
        self.0.as_deref_mut().is_some_and(Open::progress)
    }
}

impl Open {
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        let worked = self.progress_requests();
        worked | (self.active.is_used && self.collect_active())
    }
}

#[cold]
pub(crate) fn closed() -> Box<Failure> {
    Failure::new(PSM2_EP_WAS_CLOSED, "the endpoint is closed")
}

impl Endpoint {
    pub(crate) fn new(mut engine: Engine, key: Uuid, choices: &Choices) -> Outcome<&'static Self> {
        engine.set_policy(Policy::REDIAL | Policy::QUIET_CLOSE);
        let queue = engine.open_queue()?;
        let endpoint: &Self = Box::leak(Box::new(Self {
            host: Hosted::new(Slot(None)),
            wakeup: Wakeup::new(),
            handler: AtomicUsize::new(GLOBAL_HANDLER.load(Relaxed)),
            id: engine.address().id(),
            key,
            timeouts: choices.timeouts,
        }));
        let mut peers = Peers::new(endpoint, &engine);
        for (way, limit) in [Way::Shm, Way::Network]
            .into_iter()
            .zip(choices.eager_limits)
        {
            if let Some(limit) = limit {
                peers.set_eager_limit(&mut engine, way, limit as usize);
            }
        }
        endpoint.host.lock().0 = Some(Box::new(Open {
            requests: Requests::new(endpoint, queue),
            peers,
            active: Active::default(),
            service_level: choices.service_level,
            engine,
        }));
        Ok(endpoint)
    }

    /// Runs `action` under the lock. It calls nothing of the program's.
    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Open) -> Outcome<R>) -> Outcome<R> {
        action(self.host.lock().open()?)
    }

    /// The fast form of [`with`](Self::with), for the usual case of a call. If this gives `None`,
    /// nothing has changed, and the call starts again in its general form.
    #[inline(always)]
    pub(crate) fn quickly<R>(&self, action: impl FnOnce(&mut Open) -> Option<R>) -> Option<R> {
        // SAFETY: exported functions call this first, and none of them is called under the lock.
        unsafe {
            self.host
                .if_uncontended(|slot| action(slot.0.as_deref_mut()?))
        }
    }

    /// Makes progress, runs the handlers that are due, and returns whether anything happened.
    fn progress(&self) -> Outcome<bool> {
        let mut slot = self.host.lock();
        let worked = slot.progress();
        let has_due = slot.open()?.active.has_due();
        drop(slot);
        Ok(worked | (has_due && self.run_handlers()?))
    }

    /// Looks, and if there is nothing, makes progress once and looks again.
    #[inline(always)]
    pub(crate) fn poll<R>(
        &self,
        mut look: impl FnMut(&mut Open) -> Outcome<Option<R>>,
    ) -> Outcome<Option<R>> {
        {
            let mut slot = self.host.lock();
            if let found @ Some(_) = look(slot.open()?)? {
                return Ok(found);
            }
            let worked = slot.progress();
            let open = slot.open()?;
            if !open.active.has_due() {
                return if worked { look(open) } else { Ok(None) };
            }
        }
        self.run_handlers()?;
        self.with(look)
    }

    /// Makes progress and runs handlers until `ready` holds, and then runs `finish`. Other threads
    /// ask `ready` too, so that only this thread's own news wakes it.
    #[inline(always)]
    pub(crate) fn wait_for<R>(
        &self,
        ready: impl Fn(&Open) -> bool + Sync,
        finish: impl FnOnce(&mut Open) -> Outcome<R>,
    ) -> Outcome<R> {
        let concerns_us = |slot: &mut Slot| {
            (slot.0.as_deref()).is_none_or(|open| ready(open) || open.active.has_due())
        };
        loop {
            self.waiting(None).until(&[&self.host], concerns_us);
            let mut slot = self.host.lock();
            if slot.open()?.active.has_due() {
                drop(slot);
                self.run_handlers()?;
                slot = self.host.lock();
            }
            let open = slot.open()?;
            if ready(open) {
                return finish(open);
            }
        }
    }

    /// Makes progress and runs handlers until `look` finds something, or `timeout` has passed.
    pub(crate) fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Open) -> Outcome<Option<R>>,
    ) -> Outcome<Option<R>> {
        let (mut wait, mut found) = (self.waiting(timeout), Ok(None));
        loop {
            let waited = wait.until_here(&[&self.host], |slot| {
                found = slot.open().and_then(&mut look);
                let has_due = slot.0.as_ref().is_some_and(|open| open.active.has_due());
                has_due || !matches!(found, Ok(None))
            });
            if waited != Waited::Ready || !matches!(found, Ok(None)) || wait.is_late() {
                return found;
            }
            self.run_handlers()?;
        }
    }

    /// What we wait for may itself wait for another endpoint of this process.
    #[inline(always)]
    pub(crate) fn waiting(&self, timeout: Option<Duration>) -> Wait<'_> {
        let wait = Wait::new(&self.wakeup, timeout);
        match has_several_endpoints() {
            true => wait.helping(self),
            false => wait,
        }
    }
}

impl tagwire::raw::host::Neighbours for Endpoint {
    fn help(&self) -> bool {
        let endpoints = (0..).map_while(|at| library().endpoints.get(at).copied());
        let others = endpoints.filter(|other| !ptr::eq(*other, self));
        others.filter(|other| other.host.help()).count() > 0
    }
}

/// A timeout in nanoseconds, of which 0 means none.
pub(crate) fn timeout_of(nanoseconds: i64) -> Option<Duration> {
    (nanoseconds > 0).then(|| Duration::from_nanos(nanoseconds.unsigned_abs()))
}

/// Makes progress without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_poll(ep: Ep) -> Code {
    call(ep, || match given(ep, "the endpoint")?.progress()? {
        true => Ok(PSM2_OK),
        false => Ok(PSM2_OK_NO_PROGRESS),
    })
}
