//! An endpoint, and how calls take turns at it.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tagwire::raw::{Engine, Idle, Instant, Rest};

use crate::abi::*;
use crate::active::Active;
use crate::epaddr::Peers;
use crate::error::{Failure, GLOBAL_HANDLER, Outcome, call, given};
use crate::library::help_endpoints;
use crate::lock::Lock;
use crate::mq::Requests;
use crate::settings::Choices;

/// Neither another thread's progress nor a call to another endpoint wakes a sleeper.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// What `psm2_ep_t` and `psm2_mq_t` point to.
pub struct Endpoint {
    open: Lock<Option<Box<Open>>>,
    /// Set by each progress, and cleared by each offer of help.
    polled: AtomicBool,
    pub(crate) handler: AtomicUsize,
    pub(crate) id: u64,
    pub(crate) key: Uuid,
    pub(crate) wants_thread: bool,
}

/// What an endpoint has until it is closed.
pub(crate) struct Open {
    pub engine: Engine,
    pub requests: Requests,
    pub peers: Peers,
    pub active: Active,
    pub service_level: u8,
    pub close_timeout: Option<Duration>,
}

#[cold]
pub(crate) fn closed() -> Box<Failure> {
    Failure::new(PSM2_EP_WAS_CLOSED, "the endpoint is closed")
}

impl Endpoint {
    pub(crate) fn new(mut engine: Engine, key: Uuid, choices: &Choices) -> Outcome<&'static Self> {
        let queue = engine.open_queue()?;
        let endpoint: &Self = Box::leak(Box::new(Self {
            open: Lock::new(None),
            polled: AtomicBool::new(false),
            handler: AtomicUsize::new(GLOBAL_HANDLER.load(Relaxed)),
            id: engine.address().id(),
            key,
            wants_thread: choices.receive_thread,
        }));
        *endpoint.open.lock() = Some(Box::new(Open {
            requests: Requests::new(endpoint, queue),
            peers: Peers::new(endpoint, &engine),
            active: Active::default(),
            service_level: choices.service_level,
            close_timeout: choices.close_timeout,
            engine,
        }));
        Ok(endpoint)
    }

    /// From now on, every call finds the endpoint closed.
    pub(crate) fn take(&self) -> Outcome<Box<Open>> {
        self.open.lock().take().ok_or_else(closed)
    }

    /// Runs `action` under the lock. It calls nothing of the program's.
    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Open) -> Outcome<R>) -> Outcome<R> {
        action(self.open.lock().as_deref_mut().ok_or_else(closed)?)
    }

    /// Makes progress, runs the handlers that are due, and returns whether anything happened.
    pub(crate) fn progress(&self) -> Outcome<bool> {
        let (worked, uses_active) =
            self.with(|open| Ok((self.advance(open), open.active.is_used)))?;
        Ok(worked | (uses_active && self.run_handlers()?))
    }

    #[inline(always)]
    fn advance(&self, open: &mut Open) -> bool {
        self.polled.store(true, Relaxed);
        open.engine.progress() | open.collect()
    }

    /// Looks, and if there is nothing, makes progress once and looks again.
    #[inline(always)]
    pub(crate) fn poll<R>(
        &self,
        mut look: impl FnMut(&mut Open) -> Outcome<Option<R>>,
    ) -> Outcome<Option<R>> {
        {
            let mut guard = self.open.lock();
            let open = guard.as_deref_mut().ok_or_else(closed)?;
            if let found @ Some(_) = look(open)? {
                return Ok(found);
            }
            let worked = self.advance(open);
            if !open.active.is_used {
                return if worked { look(open) } else { Ok(None) };
            }
        }
        self.run_handlers()?;
        self.with(look)
    }

    /// Makes progress until `look` finds something, or `timeout` has passed.
    pub(crate) fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Open) -> Outcome<Option<R>>,
    ) -> Outcome<Option<R>> {
        let deadline = match timeout {
            Some(timeout) => self.with(|open| Ok(open.engine.deadline(timeout)))?,
            None => Instant::NEVER,
        };
        let (mut idle, mut worked) = (Idle::default(), true);
        loop {
            let (found, rest) = self.with(|open| {
                Ok(match look(open)? {
                    None => (None, open.engine.plan_rest(&mut idle, worked, deadline)),
                    found => (found, Rest::TimedOut),
                })
            })?;
            match rest {
                Rest::Poll => {}
                Rest::Yield => self.yield_now()?,
                Rest::Sleep(until) => self.sleep(until)?,
                Rest::TimedOut => return Ok(found),
            }
            worked = self.progress()?;
        }
    }

    fn yield_now(&self) -> Outcome<()> {
        std::thread::yield_now();
        self.with(|open| {
            open.engine.note_yield();
            Ok(())
        })
    }

    /// What we wait for may itself wait for another endpoint of this process.
    fn sleep(&self, until: Instant) -> Outcome<()> {
        if !help_endpoints(|other| !ptr::eq(other, self)) {
            let platform = self.with(|open| Ok(open.engine.platform().clone()))?;
            platform.sleep(until.min(platform.now() + LONGEST_SLEEP));
        }
        Ok(())
    }

    /// Moves bytes, unless the program has done so since the last offer. Handlers are left for
    /// the program's next call.
    pub(crate) fn help(&self) -> bool {
        let progress = |open: &mut Open| {
            let worked = (0..64).take_while(|_| open.engine.progress()).count() > 0;
            open.collect();
            // The next progress then looks at every device, however soon it comes.
            Ok(worked | open.engine.arm().is_none())
        };
        !self.polled.swap(false, Relaxed) && self.with(progress).unwrap_or(false)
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
