//! What the shm device's fabric needs of an operating system.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use socket2::SockAddr;
use tagwire_core::device::Direction;
use tagwire_core::memory::Span;
#[cfg(doc)]
use tagwire_devices::shm::Fabric;
use tagwire_devices::shm::{CopyError, RemoteRange};

#[cfg(doc)]
use super::{Sockets, private_folder};
use crate::platform::System;

/// Who is at the other end of a socket, as the kernel tells it.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// Its effective user.
    pub user: libc::uid_t,
    /// Its process, unless that has no id where we are.
    pub process: Option<libc::pid_t>,
}

/// What [`Sockets`] needs of an operating system. The methods with defaults are optional, and
/// are described at their namesakes in [`Fabric`].
pub trait Sharing: System {
    /// Where the endpoint with this id listens. A path must lie in a [`private_folder`] that holds
    /// nothing else, and have no extension.
    fn socket_address(id: u64) -> io::Result<SockAddr>;

    /// Who is at the other end of `socket`.
    fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials>;

    /// A nameless file of `len` bytes whose pages are all there.
    fn memory_file(len: u64) -> io::Result<OwnedFd>;

    /// Whether a file from a peer can never shrink, which would fault a mapping of it.
    fn is_stable(file: BorrowedFd<'_>) -> bool;

    /// Flags for `recvmsg`, to close the descriptors that it brings on `exec`.
    const RECEIVE_FLAGS: libc::c_int = 0;

    /// Whether [`copy`](Self::copy) exists.
    const COPIES: bool = false;

    /// Whether a socket that is shut for reading still yields what it had taken. Frames can then
    /// follow a request.
    const DRAINS_AFTER_SHUTDOWN: bool = false;

    /// Whether `process` could [`borrow`](Self::borrow) a memory file of ours.
    fn can_lend(_process: libc::pid_t) -> bool {
        false
    }

    /// Opens the memory file that `process` has open as `file`, with no descriptor in transit.
    fn borrow(_process: libc::pid_t, _file: RawFd) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// See [`Fabric::restricts_copies`].
    fn restricts_copies() -> bool {
        false
    }

    /// See [`Fabric::permit_copies`].
    fn permit_copies(_process: libc::pid_t) {}

    /// See [`Fabric::written_by_peer`].
    fn written_by_peer(_bytes: Span) {}

    #[doc(hidden)]
    #[deprecated = "the device needs no barriers"]
    fn join_barriers() -> bool {
        false
    }

    #[doc(hidden)]
    #[deprecated = "the device needs no barriers"]
    fn barrier() -> bool {
        false
    }

    /// See [`Fabric::copy`].
    ///
    /// # Safety
    /// `local` is valid for that use.
    unsafe fn copy(
        _process: libc::pid_t,
        _direction: Direction,
        _local: Span,
        _remote: &RemoteRange,
    ) -> Result<(), CopyError> {
        Err(CopyError::Denied)
    }

    /// Whether every thread of `process` is stopped or gone.
    fn is_halted(_process: libc::pid_t) -> bool {
        false
    }
}
