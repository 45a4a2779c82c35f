//! Waits for descriptors, and the doorbell and timer that end such a wait.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

#[cfg(not(target_os = "illumos"))]
use libc::ppoll;

use crate::errno::{check, retry};
use crate::platform::System;
use crate::readiness::{Interest, pollfd};

// illumos has it too, but the `libc` crate does not say so.
#[cfg(target_os = "illumos")]
unsafe extern "C" {
    fn ppoll(
        members: *mut libc::pollfd,
        len: libc::nfds_t,
        timeout: *const libc::timespec,
        signals: *const libc::sigset_t,
    ) -> libc::c_int;
}

/// A descriptor for [`sleep`] to watch. A negative one is never ready.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Watched(libc::pollfd);

impl Watched {
    /// Watches `descriptor` for something to read.
    pub fn new(descriptor: RawFd) -> Self {
        Self(pollfd(descriptor, Interest::READ))
    }

    /// Whether the last sleep found that a read would not block.
    pub fn is_ready(&self) -> bool {
        self.0.revents != 0
    }
}

/// Sleeps until one of `members` is ready or `timeout` has passed. A signal ends it with
/// [`io::ErrorKind::Interrupted`].
pub fn sleep(members: &mut [Watched], timeout: Option<Duration>) -> io::Result<()> {
    let timeout = timeout.map(timespec);
    let timeout = timeout.as_ref().map_or(std::ptr::null(), |time| time);
    let (start, len) = (members.as_mut_ptr().cast(), members.len() as _);
    // SAFETY: a `Watched` is a `pollfd`, and the timeout outlives the call.
    check(unsafe { ppoll(start, len, timeout, std::ptr::null()) }).map(drop)
}

/// Waits until a read from any of `descriptors` would not block, and says for which. A negative
/// descriptor is never ready. Signals neither end the wait nor lengthen it.
pub fn readable<const N: usize>(
    descriptors: [RawFd; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut members = descriptors.map(Watched::new);
    let start = Instant::now();
    let left = || timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
    retry(|| sleep(&mut members, left()))?;
    Ok(members.map(|member| member.is_ready()))
}

fn timespec(span: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: span.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: span.subsec_nanos() as _,
    }
}

/// A descriptor that any thread can make readable.
pub struct Doorbell {
    reader: File,
    /// `None` where one descriptor serves both ends.
    writer: Option<File>,
}

impl Doorbell {
    /// A silent one, of the kind that suits the system `S`.
    pub fn new<S: System>() -> io::Result<Self> {
        let (reader, writer) = S::waker()?;
        Ok(Self {
            reader: reader.into(),
            writer: writer.map(File::from),
        })
    }

    /// Readable from a [`ring`](Self::ring) until the next [`clear`](Self::clear).
    pub fn descriptor(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    /// Makes the descriptor readable.
    pub fn ring(&self) {
        let mut writer = self.writer.as_ref().unwrap_or(&self.reader);
        // This fails only when the descriptor is full of earlier rings.
        let _ = retry(|| writer.write(&1u64.to_ne_bytes()));
    }

    /// Forgets every ring so far.
    pub fn clear(&self) {
        let mut rings = [0; 512];
        while retry(|| (&self.reader).read(&mut rings)).is_ok_and(|len| len == rings.len()) {}
    }
}

/// A descriptor that becomes readable after a set time.
#[cfg(target_os = "linux")]
pub struct Timer(std::os::fd::OwnedFd);

#[cfg(target_os = "linux")]
impl Timer {
    /// One that is not running.
    pub fn new() -> io::Result<Self> {
        let (clock, flags) = (libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC);
        // SAFETY: the descriptor is new.
        unsafe { crate::errno::own(libc::timerfd_create(clock, flags)) }.map(Self)
    }

    /// Readable from when the time is up until the next [`set`](Self::set).
    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Starts it anew, or stops it.
    pub fn set(&self, after: Option<Duration>) -> io::Result<()> {
        // The kernel takes zero to mean "stop".
        let after = after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1)));
        let once = libc::itimerspec {
            it_interval: timespec(Duration::ZERO),
            it_value: timespec(after),
        };
        // SAFETY: `once` outlives the call.
        check(unsafe { libc::timerfd_settime(self.descriptor(), 0, &once, std::ptr::null_mut()) })
            .map(drop)
    }
}
