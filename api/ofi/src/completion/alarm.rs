//! One descriptor for all that should end a sleep.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tagwire_os_linux::Epoll;
use tagwire_os_posix::errno::{OrExplain, check, own};
use tagwire_os_posix::readiness::{Interest, Readiness};

use crate::error::Result;
use crate::gate::lock;

/// Readable once it is rung, a watched engine has news, or an engine's timer is due.
pub struct Alarm {
    descriptor: RawFd,
    bell: File,
    timer: OwnedFd,
    setting: Mutex<Setting>,
}

struct Setting {
    watched: Epoll,
    due: Option<Instant>,
}

impl Alarm {
    pub fn new() -> Result<Self> {
        let mut watched = Epoll::new()?;
        // SAFETY: the descriptors are new.
        let (bell, timer) = unsafe {
            let bell = own(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK));
            (
                bell,
                own(libc::timerfd_create(
                    libc::CLOCK_MONOTONIC,
                    libc::TFD_CLOEXEC,
                )),
            )
        };
        let (bell, timer) = (
            bell.or_explain("open an eventfd")?,
            timer.or_explain("open a timer")?,
        );
        for part in [&bell, &timer] {
            watched.add(part.as_raw_fd(), 0, Interest::READ)?;
        }
        Ok(Self {
            descriptor: watched.descriptor().unwrap_or(-1),
            bell: bell.into(),
            timer,
            setting: Mutex::new(Setting { watched, due: None }),
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.descriptor
    }

    pub fn ring(&self) {
        // This fails only if it is ringing already.
        let _ = (&self.bell).write(&1u64.to_ne_bytes());
    }

    /// Silences the bell and stops the timer.
    pub fn reset(&self) -> Result {
        // This fails only if it is silent already.
        let _ = (&self.bell).read(&mut [0; 8]);
        match lock(&self.setting).due.take() {
            Some(_) => self.set_timer(Duration::ZERO),
            None => Ok(()),
        }
    }

    /// Adds an engine's descriptor, and how long that engine can do without progress.
    pub fn watch(&self, descriptor: RawFd, patience: Option<Duration>) -> Result {
        let mut setting = lock(&self.setting);
        if setting
            .watched
            .modify(descriptor, 0, Interest::READ)
            .is_err()
        {
            setting.watched.add(descriptor, 0, Interest::READ)?;
        }
        if let Some(patience) = patience
            && let Some(due) = Instant::now().checked_add(patience)
            && setting.due.is_none_or(|set| due < set)
        {
            setting.due = Some(due);
            self.set_timer(patience.max(Duration::from_nanos(1)))?;
        }
        Ok(())
    }

    /// Zero stops it.
    fn set_timer(&self, after: Duration) -> Result {
        let time = |span: Duration| libc::timespec {
            tv_sec: span.as_secs() as _,
            tv_nsec: span.subsec_nanos() as _,
        };
        let once = libc::itimerspec {
            it_interval: time(Duration::ZERO),
            it_value: time(after),
        };
        // SAFETY: `once` outlives the call.
        let set = unsafe {
            libc::timerfd_settime(self.timer.as_raw_fd(), 0, &once, std::ptr::null_mut())
        };
        Ok(check(set).map(drop).or_explain("set a timer")?)
    }
}
