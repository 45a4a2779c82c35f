//! The [`Platform`] of a host with an OS.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tagwire_core::{Descriptor, ErrorKind, Instant, Platform, Result, error};

use crate::errno::OrExplain;
use crate::readiness::{Interest, PollSet, Readiness};
use crate::stderr;
use crate::wait::{self, Doorbell};

/// A device has one descriptor, so this is a limit on devices.
const MAX_WATCHED: usize = 31;

/// What differs between operating systems. The defaults are portable.
pub trait System: 'static {
    /// The best way to watch many descriptors.
    type Readiness: Readiness;

    /// A cheap clock that follows `CLOCK_MONOTONIC`.
    const COARSE_CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC;

    /// See [`Platform::host`].
    fn host() -> u32 {
        0
    }

    /// A nonblocking descriptor to read, and the one to write to if that is another.
    fn waker() -> io::Result<(OwnedFd, Option<OwnedFd>)> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok((reader.into(), Some(writer.into())))
    }

    /// See [`Platform::fill_random`].
    fn fill_random(bytes: &mut [u8]) -> io::Result<()> {
        File::open("/dev/urandom")?.read_exact(bytes)
    }
}

/// A system of which nothing is assumed beyond POSIX.
pub struct Portable;

impl System for Portable {
    type Readiness = PollSet;
}

/// Time, randomness and sleep for one endpoint on the system `S`.
pub struct Host<S: System> {
    host: u32,
    /// The process that opened the endpoint.
    process: u32,
    doorbell: Doorbell,
    watched: Mutex<Watched<S::Readiness>>,
}

struct Watched<R> {
    descriptors: Vec<Descriptor>,
    /// Made only for [`Platform::descriptor`], as it lengthens the path of every wake-up.
    set: Option<R>,
}

impl<S: System> Host<S> {
    /// Opens what [`Platform::wake`] needs.
    pub fn new() -> Result<Self> {
        let doorbell = Doorbell::new::<S>().or_explain("open a descriptor for wake-ups")?;
        let watched = Watched {
            descriptors: Vec::new(),
            set: None,
        };
        Ok(Self {
            host: S::host(),
            process: std::process::id(),
            doorbell,
            watched: Mutex::new(watched),
        })
    }

    fn watched(&self) -> MutexGuard<'_, Watched<S::Readiness>> {
        self.watched.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[inline]
fn read_clock(clock: libc::clockid_t) -> Instant {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Instant(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The time on the clock of every endpoint of this host.
#[inline]
pub fn now() -> Instant {
    read_clock(libc::CLOCK_MONOTONIC)
}

impl<S: System> Platform for Host<S> {
    fn now(&self) -> Instant {
        now()
    }

    fn coarse_now(&self) -> Instant {
        read_clock(S::COARSE_CLOCK)
    }

    fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        S::fill_random(bytes).or_explain("get random bytes")
    }

    fn host(&self) -> u32 {
        self.host
    }

    fn report(&self, message: fmt::Arguments<'_>) {
        stderr::print_folded(message);
    }

    fn is_inherited(&self) -> bool {
        std::process::id() != self.process
    }

    fn yield_now(&self) {
        std::thread::yield_now();
    }

    fn watch(&self, descriptors: &[Descriptor]) -> Result<()> {
        if descriptors.len() > MAX_WATCHED {
            return Err(error!(
                Exhausted,
                "an endpoint can sleep on at most {MAX_WATCHED} devices"
            ));
        }
        let Watched {
            descriptors: held,
            set,
        } = &mut *self.watched();
        held.try_reserve(descriptors.len())?;
        let earlier = held.drain(..);
        if let Some(set) = set {
            earlier.for_each(|descriptor| set.remove(descriptor));
            for descriptor in descriptors {
                set.add(*descriptor, 0, Interest::READ)?;
            }
        } else {
            drop(earlier);
        }
        held.extend_from_slice(descriptors);
        Ok(())
    }

    fn sleep(&self, until: Instant) {
        let mut members = [wait::Watched::new(self.doorbell.descriptor()); 1 + MAX_WATCHED];
        let mut len = 1;
        for descriptor in &self.watched().descriptors {
            members[len] = wait::Watched::new(*descriptor);
            len += 1;
        }
        // A signal only ends the sleep early.
        let slept = wait::sleep(&mut members[..len], Some(until - self.now()));
        if slept.is_ok() && members[0].is_ready() {
            self.doorbell.clear();
        }
    }

    fn wake(&self) {
        self.doorbell.ring();
    }

    fn descriptor(&self) -> Result<Descriptor> {
        let mut watched = self.watched();
        if watched.set.is_none() {
            let mut set = S::Readiness::new()?;
            for descriptor in watched
                .descriptors
                .iter()
                .chain([&self.doorbell.descriptor()])
            {
                set.add(*descriptor, 0, Interest::READ)?;
            }
            watched.set = Some(set);
        }
        let descriptor = watched.set.as_ref().and_then(Readiness::descriptor);
        descriptor.ok_or_else(|| ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::time::Duration;

    use super::*;

    fn sleeps_for(host: &impl Platform, span: Duration) -> bool {
        let until = host.now() + span;
        host.sleep(until);
        host.now() >= until
    }

    #[test]
    fn a_wake_ends_one_sleep_and_a_readable_descriptor_all() {
        let (long, short) = (Duration::from_secs(20), Duration::from_millis(5));
        let host = Host::<Portable>::new().unwrap();
        host.wake();
        host.wake();
        assert!(!sleeps_for(&host, long));
        assert!(sleeps_for(&host, short));

        let (reader, mut writer) = UnixStream::pair().unwrap();
        host.watch(&[reader.as_raw_fd()]).unwrap();
        writer.write_all(b"x").unwrap();
        assert!(!sleeps_for(&host, long) && !sleeps_for(&host, long));
        host.watch(&[]).unwrap();
        assert!(sleeps_for(&host, short));
    }
}
