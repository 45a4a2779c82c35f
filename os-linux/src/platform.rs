//! What Linux adds to the portable platform.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use tagwire_core::address::Secret;
use tagwire_os_posix::errno::{check, own, retry};
use tagwire_os_posix::platform::{Host, Portable, System};

use crate::Epoll;

/// The [`Platform`](tagwire_core::Platform) of one endpoint on Linux.
pub type LinuxPlatform = Host<Linux>;

/// Linux, as a [`System`].
pub struct Linux;

impl System for Linux {
    type Readiness = Epoll;

    const COARSE_CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC_COARSE;

    /// Sharing memory takes one kernel and one set of abstract socket names. It takes one user
    /// too, but namespaces number users as they like, so only a connected socket can tell.
    fn host() -> u32 {
        let identity = || -> io::Result<Vec<u8>> {
            let mut identity = fs::read("/proc/sys/kernel/random/boot_id")?;
            identity.extend(
                fs::metadata("/proc/thread-self/ns/net")?
                    .ino()
                    .to_le_bytes(),
            );
            Ok(identity)
        };
        identity().map_or(0, |identity| {
            let hash = u128::from_le_bytes(Secret::NONE.sign(&identity));
            (hash as u32).max(1)
        })
    }

    fn waker() -> io::Result<(OwnedFd, Option<OwnedFd>)> {
        // SAFETY: the descriptor is new.
        let counter = unsafe { own(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }?;
        Ok((counter, None))
    }

    fn fill_random(mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            // SAFETY: `bytes` is writable for its length.
            let draw =
                || check(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) });
            match retry(draw) {
                Ok(len) => bytes = &mut bytes[len as usize..],
                Err(_) => return Portable::fill_random(bytes),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use tagwire_core::{Instant, Platform};
    use tagwire_os_posix::readiness::{Event, Interest, PollSet, Readiness};

    use super::*;

    #[test]
    fn the_descriptor_follows_wakes_and_what_is_watched() {
        let platform = LinuxPlatform::new().unwrap();
        let mut outer = PollSet::new().unwrap();
        let descriptor = platform.descriptor().unwrap();
        outer.add(descriptor, 0, Interest::READ).unwrap();
        let mut readable = || !outer.ready(&mut [Event::default()]).is_empty();
        assert!(!readable());
        platform.wake();
        assert!(readable());
        platform.sleep(Instant(0));
        assert!(!readable());

        let (reader, mut writer) = UnixStream::pair().unwrap();
        writer.write_all(b"x").unwrap();
        platform.watch(&[reader.as_raw_fd()]).unwrap();
        assert!(readable());
        platform.watch(&[]).unwrap();
        assert!(!readable());
    }
}
