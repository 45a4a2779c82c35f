//! The thread that makes progress for a program that computes.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tagwire_core::error;
use tagwire_core::settings::{Kind, Setting, Settings};

use super::{Control, Driven, Hosted, Worker};
use crate::diagnosis::presence;
use crate::raw::affinity;
use crate::raw::memory::{try_arc, try_push};
use crate::{Options, Result};

static INTERVAL: Setting = Setting {
    name: "TAGWIRE_PROGRESS_INTERVAL",
    kind: Kind::Time(Duration::from_micros(1), Duration::from_secs(3600)),
    default: "",
    help: "How often a C library's progress thread looks for work. Unset, it sleeps until there \
           is some.",
};

static CPUS: Setting = Setting {
    name: "TAGWIRE_PROGRESS_CPUS",
    kind: Kind::Text("CPU numbers or ranges such as 4-7, divided by commas"),
    default: "",
    help: "The CPUs on which a C library's progress thread runs. Unset, those of the thread that \
           starts it.",
};

pub(crate) static SETTINGS: &[&Setting] = &[&INTERVAL, &CPUS];

/// No system has more.
const MAX_CPUS: usize = 1 << 16;

/// How long the thread leaves an engine alone after the program has polled it.
const GRACE: Duration = Duration::from_millis(1);
/// That time doubles up to this while the program goes on polling, since each look interrupts it.
const LONGEST_GRACE: Duration = Duration::from_millis(8);

/// How a progress thread runs. By default it sleeps until there is work, on any CPU.
#[derive(Clone, Debug, Default)]
pub struct ProgressThread {
    interval: Option<Duration>,
    cpus: Vec<usize>,
    grace: Option<Duration>,
}

impl ProgressThread {
    /// What `TAGWIRE_PROGRESS_INTERVAL` and `TAGWIRE_PROGRESS_CPUS` choose.
    pub fn from_env() -> Result<Self> {
        Self::from_settings(&Options::new().settings()?)
    }

    #[doc(hidden)]
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let interval = settings.chosen(&INTERVAL).map(|_| settings.time(&INTERVAL));
        let text = settings.text(&CPUS);
        let mut cpus = Vec::new();
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (first.trim().parse::<usize>(), last.trim().parse()) {
                (Ok(first), Ok(last)) if first <= last && last < MAX_CPUS => {
                    cpus.extend(first..=last);
                }
                _ => return Err(CPUS.reject(text)),
            }
        }
        Ok(Self {
            interval: interval.transpose()?,
            cpus,
            grace: None,
        })
    }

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

    /// Has it leave an engine alone for this long after the program has polled it.
    #[doc(hidden)]
    pub fn grace(self, grace: Duration) -> Self {
        Self {
            grace: Some(grace),
            ..self
        }
    }

    /// Runs `work` on a new thread, once that is on its CPUs.
    fn spawn(&self, work: impl FnOnce(&Control) + Send + 'static) -> Result<Worker> {
        // A channel would park this thread, and so swallow a wake-up meant for an executor on it.
        let pinned = try_arc((Mutex::new(None), Condvar::new()))?;
        let (cpus, report) = (self.cpus.clone(), pinned.clone());
        let thread = Worker::start(move |control| {
            let outcome = match cpus.is_empty() {
                true => Ok(()),
                false => affinity::pin_this_thread(&cpus),
            };
            let may_run = outcome.is_ok();
            *report.0.lock() = Some(outcome);
            report.1.notify_one();
            if may_run {
                work(control);
            }
        })?;
        let mut outcome = pinned.0.lock();
        pinned.1.wait_while(&mut outcome, |known| known.is_none());
        match outcome.take() {
            Some(Err(cause)) => Err(error!(
                Invalid,
                "cannot run a progress thread on CPUs {:?}: {cause}", self.cpus
            )),
            _ => Ok(thread),
        }
    }
}

/// A thread that runs the engines which the program is not polling. It takes no signals. Dropping
/// this ends it. `H` is how it holds an engine.
pub struct Progress<T: Driven, H = Arc<Hosted<T>>> {
    // First, so that the engines are let go of here and not on that thread.
    thread: Worker,
    shared: Arc<Shared<H>>,
    state: std::marker::PhantomData<fn(T)>,
}

struct Shared<H> {
    /// The thread holds this lock except while someone asks for it.
    hosts: Mutex<Vec<H>>,
    askers: AtomicUsize,
}

impl<T: Driven, H: Deref<Target = Hosted<T>> + Send + 'static> Progress<T, H> {
    /// Starts the thread, with no engine yet.
    pub fn start(how: ProgressThread) -> Result<Self> {
        let shared = try_arc(Shared {
            hosts: Mutex::new(Vec::new()),
            askers: AtomicUsize::new(0),
        })?;
        let (theirs, interval, grace) = (shared.clone(), how.interval, how.grace.unwrap_or(GRACE));
        Ok(Self {
            thread: how.spawn(move |control| theirs.serve(control, interval, grace))?,
            shared,
            state: std::marker::PhantomData,
        })
    }

    /// Has the thread run `host` too. The caller holds no engine's lock.
    pub fn add(&self, host: H) -> Result<()> {
        if host.lock.is_open() {
            return Err(error!(Invalid, "a progress thread needs a locked engine"));
        }
        let inherited = || error!(Invalid, "a forked child has no progress thread");
        try_push(&mut *self.hosts().ok_or_else(inherited)?, host)
    }

    /// Returns once the thread has let go of `host`. The caller holds no engine's lock.
    pub fn remove(&self, host: &Hosted<T>) {
        if let Some(mut hosts) = self.hosts() {
            hosts.retain(|held| !std::ptr::eq(&**held, host));
        }
    }

    fn hosts(&self) -> Option<MutexGuard<'_, Vec<H>>> {
        (!self.is_inherited()).then(|| {
            self.shared.askers.fetch_add(1, SeqCst);
            self.thread.wake();
            let hosts = self.shared.hosts.lock();
            self.shared.askers.fetch_sub(1, SeqCst);
            hosts
        })
    }

    /// Whether this is a forked child's copy, which has no thread.
    pub fn is_inherited(&self) -> bool {
        self.thread.is_inherited()
    }
}

impl<T: Driven, H: Deref<Target = Hosted<T>>> Shared<H> {
    fn serve(&self, control: &Control, interval: Option<Duration>, grace: Duration) {
        presence::become_helper();
        let mut pause = grace;
        while let Some(wait) = control.next_wait() {
            if self.askers.load(SeqCst) > 0 {
                std::thread::yield_now();
                continue;
            }
            let hosts = self.hosts.lock();
            let mut neglected = Vec::new();
            for host in hosts
                .iter()
                .filter(|host| !host.polled.swap(false, Relaxed))
            {
                // If memory is short, the engine waits for the next round.
                let _ = try_push(&mut neglected, &**host);
            }
            if interval.is_some() {
                neglected
                    .iter()
                    .for_each(|host| self.catch_up(control, host));
                wait.for_helper(interval).idle();
            } else {
                let look_again = (neglected.len() < hosts.len()).then_some(pause);
                pause = match neglected.is_empty() && !hosts.is_empty() {
                    true => (2 * pause).min(LONGEST_GRACE.max(grace)),
                    false => grace,
                };
                wait.for_helper(look_again).until(&neglected, |_| false);
            }
        }
    }

    /// Makes progress until there is no more to do, or this thread is wanted elsewhere.
    fn catch_up(&self, control: &Control, host: &Hosted<T>) {
        let mut worked = true;
        while worked && !control.is_stopping() && self.askers.load(Relaxed) == 0 {
            let mut guard = host.lock_as_helper();
            worked = T::progress(&mut guard);
            guard.unlock_after_poll(worked);
        }
    }
}
