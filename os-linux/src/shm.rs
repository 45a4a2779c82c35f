//! The shm device on Linux: sealed memory files, abstract sockets and cross-memory attach.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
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
    Shm::new(Sockets::new()?, settings, platform)
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

impl Sharing for Linux {
    const RECEIVE_FLAGS: libc::c_int = libc::MSG_CMSG_CLOEXEC;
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

    fn join_barriers() -> bool {
        membarrier(libc::MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED)
    }

    fn barrier() -> bool {
        membarrier(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED)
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
            || all_threads_halted(process).unwrap_or(false)
    }
}

fn all_threads_halted(process: libc::pid_t) -> io::Result<bool> {
    // A /proc from another PID namespace would describe some other process.
    if fs::read_link("/proc/self")?.as_os_str() != std::process::id().to_string().as_str() {
        return Ok(false);
    }
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let status = fs::read(thread?.path().join("stat"))?;
        // The state follows the thread's name, which is in parentheses and may hold more.
        let after_name = status.rsplit(|byte| *byte == b')').next();
        if !matches!(after_name, Some([b' ', b'T' | b't' | b'Z' | b'X', ..])) {
            return Ok(false);
        }
    }
    Ok(true)
}
