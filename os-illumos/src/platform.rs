//! What the platform and the shm and tcp devices need to know of illumos.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use socket2::SockAddr;
use tagwire_core::address::Secret;
use tagwire_os_posix::epoll::Epoll;
use tagwire_os_posix::errno::{check, own, retry};
use tagwire_os_posix::platform::System;
use tagwire_os_posix::shm::{Credentials, Sharing, private_folder};
use tagwire_os_posix::tcp;
use zerocopy::IntoBytes;

use crate::Calls;

/// illumos, as a [`System`].
pub struct Illumos<C>(PhantomData<C>);

/// Not `TMPDIR`, which may differ between the processes of a job.
const TEMPORARY: &str = "/tmp";

fn user() -> libc::uid_t {
    // SAFETY: `geteuid` has no requirements.
    unsafe { libc::geteuid() }
}

impl<C: Calls> System for Illumos<C> {
    type Readiness = Epoll;

    /// Sharing memory takes one machine, one `/tmp`, which each zone has its own of, and one user.
    fn host() -> u32 {
        // SAFETY: all zeros is a valid `utsname`, and the call fills it in.
        let names = unsafe {
            let mut names = std::mem::zeroed();
            check(libc::uname(&mut names)).map(|_| names)
        };
        let (Ok(names), Ok(folder)) = (names, fs::metadata(TEMPORARY)) else {
            return 0;
        };
        let numbers = [folder.dev(), folder.ino(), user().into()];
        let identity = [names.nodename.as_bytes(), numbers.as_bytes()].concat();
        (u128::from_le_bytes(Secret::NONE.sign(&identity)) as u32).max(1)
    }

    fn fill_random(bytes: &mut [u8]) -> io::Result<()> {
        bytes.chunks_mut(256).try_for_each(|chunk| {
            // SAFETY: `chunk` is writable, and no longer than the call allows.
            check(unsafe { libc::getentropy(chunk.as_mut_ptr().cast(), chunk.len()) }).map(drop)
        })
    }
}

impl<C: Calls> Sharing for Illumos<C> {
    /// Releases that do not know the flag ignore it.
    const RECEIVE_FLAGS: libc::c_int = libc::MSG_CMSG_CLOEXEC;

    fn socket_address(id: u64) -> io::Result<SockAddr> {
        let folder = PathBuf::from(format!("{TEMPORARY}/tagwire-{}", user()));
        private_folder(&folder)?;
        SockAddr::unix(folder.join(format!("{id:016x}")))
    }

    fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
        C::credentials(socket)
    }

    fn memory_file(len: u64) -> io::Result<OwnedFd> {
        let mut random = 0u64;
        Self::fill_random(random.as_mut_bytes())?;
        let name = CString::new(format!("/tagwire-{random:016x}"))?;
        let flags = libc::O_RDWR | libc::O_CREAT | libc::O_EXCL;
        // SAFETY: the name is a C string, and the descriptor is new. It is closed on `exec`.
        let file = unsafe {
            let file = File::from(own(libc::shm_open(name.as_ptr(), flags, 0o600))?);
            check(libc::shm_unlink(name.as_ptr()))?;
            file
        };
        // SAFETY: the call takes no pointer.
        let reserve = || match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, len as _) } {
            0 => Ok(()),
            // illumos's tmpfs lacks that call, and reserves swap when a file grows.
            libc::EINVAL | libc::EOPNOTSUPP => file.set_len(len),
            code => Err(io::Error::from_raw_os_error(code)),
        };
        retry(reserve)?;
        Ok(file.into())
    }

    /// There are no seals. The peer is a process of our own user, which could as well kill us.
    fn is_stable(_: BorrowedFd<'_>) -> bool {
        true
    }
}

impl<C: Calls> tcp::Kernel for Illumos<C> {
    type Readiness = Epoll;
}
