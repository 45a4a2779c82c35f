//! The shm device on Linux: sealed memory files, abstract sockets and cross-memory attach.

mod memcheck;
mod procfs;
mod yama;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use socket2::SockAddr;
use tagwire_core::device::Direction;
use tagwire_core::memory::Span;
use tagwire_core::settings::Settings;
use tagwire_core::{Platform, Result};
use tagwire_devices::shm::{CopyError, RemoteRange};
use tagwire_os_posix::errno::{check, own, retry};
use tagwire_os_posix::shm::{Credentials, Sharing, Sockets};

use crate::Linux;

/// The shm device.
pub type Shm = tagwire_devices::shm::Shm<Sockets<Linux>>;

/// Opens the shm device for one endpoint.
pub fn open(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Shm> {
    // SAFETY: `Sockets` has sound memory, and `copy` and `is_halted` below keep their word.
    unsafe { Shm::new_trusted(Sockets::new()?, settings, platform) }
}

impl Sharing for Linux {
    const RECEIVE_FLAGS: libc::c_int = libc::MSG_CMSG_CLOEXEC;
    const DRAINS_AFTER_SHUTDOWN: bool = true;
    /// Only there is a [`RemoteRange`] an `iovec`.
    const COPIES: bool = cfg!(target_pointer_width = "64");

    fn socket_address(id: u64) -> io::Result<SockAddr> {
        let mut name = [0; 25];
        write!(&mut name[..], "\0tagwire-{id:016x}")?;
        SockAddr::unix(OsStr::from_bytes(&name))
    }

    fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
        let mut peer = libc::ucred {
            pid: 0,
            uid: 0,
            gid: 0,
        };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (socket, place) = (socket.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `place` holds `len` bytes.
        check(unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
        })?;
        // The kernel translates the id into our namespace, and gives 0 if it has none there.
        Ok(Credentials {
            user: peer.uid,
            process: (peer.pid > 0).then_some(peer.pid),
        })
    }

    fn memory_file(len: u64) -> io::Result<OwnedFd> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: the name is a C string, the descriptor is new, and the rest take no pointer.
        unsafe {
            let file = own(libc::memfd_create(c"tagwire".as_ptr(), flags))?;
            // A signal undoes a whole call, so long ones would never end under a profiler's timer.
            const STEP: u64 = 1 << 20;
            for start in (0..len).step_by(STEP as usize) {
                let step = STEP.min(len - start);
                retry(|| check(libc::fallocate(file.as_raw_fd(), 0, start as _, step as _)))?;
            }
            check(libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals))?;
            Ok(file)
        }
    }

    fn is_stable(file: BorrowedFd<'_>) -> bool {
        // SAFETY: the call takes no pointer.
        let seals = check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) });
        seals.is_ok_and(|seals| seals & libc::F_SEAL_SHRINK != 0)
    }

    fn can_lend(process: libc::pid_t) -> bool {
        procfs::can_open_our_files(process)
    }

    fn borrow(process: libc::pid_t, file: RawFd) -> io::Result<OwnedFd> {
        procfs::open_memory_file(process, file)
    }

    fn restricts_copies() -> bool {
        yama::is_restricting()
    }

    fn permit_copies(process: libc::pid_t) {
        yama::admit(process);
    }

    fn written_by_peer(bytes: Span) {
        memcheck::mark_defined(bytes);
    }

    unsafe fn copy(
        process: libc::pid_t,
        direction: Direction,
        local: Span,
        remote: &RemoteRange,
    ) -> Result<(), CopyError> {
        let ours = libc::iovec {
            iov_base: local.start.cast(),
            iov_len: local.len,
        };
        let theirs = std::ptr::from_ref(remote).cast();
        let call = match direction {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        // SAFETY: the caller vouches for our side, and the kernel checks the other.
        match check(unsafe { call(process, &ours, 1, theirs, 1, 0) }) {
            Ok(len) if len as usize == local.len => Ok(()),
            Err(cause) if !matches!(cause.raw_os_error(), Some(libc::EFAULT | libc::ENOMEM)) => {
                Err(CopyError::Denied)
            }
            _ => Err(CopyError::Buffer),
        }
    }

    fn is_halted(process: libc::pid_t) -> bool {
        // SAFETY: signal 0 is not sent.
        let probe = check(unsafe { libc::kill(process, 0) });
        probe.is_err_and(|cause| cause.raw_os_error() == Some(libc::ESRCH))
            || procfs::all_threads_halted(process).unwrap_or(false)
    }
}
