//! Systems and fabrics that differ from this machine's.

use std::cell::RefCell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use socket2::SockAddr;
use tagwire_core::device::{Direction, Link};
use tagwire_core::handshake::Greeting;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{Address, ErrorKind, Result};
use tagwire_devices::shm::{CopyError, Fabric, Letter, RemoteRange};
use tagwire_os_linux::{Epoll, Linux};
use tagwire_os_posix::platform::System;
use tagwire_os_posix::shm::{Credentials, Sharing};

thread_local! {
    /// A model of Yama for the two sides of a test: whether each lets the other in.
    pub static OPEN: RefCell<[bool; 2]> = const { RefCell::new([false; 2]) };
    /// The sides that have changed that, in order.
    pub static PERMITS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// Linux under that model, and with one socket name, as the first release had.
pub struct Restricted<const SIDE: usize>;

impl<const SIDE: usize> System for Restricted<SIDE> {
    type Readiness = Epoll;
}

impl<const SIDE: usize> Sharing for Restricted<SIDE> {
    const COPIES: bool = true;

    fn socket_address(id: u64) -> io::Result<SockAddr> {
        Linux::socket_address(id)
    }

    fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
        Linux::credentials(socket)
    }

    fn memory_file(len: u64) -> io::Result<OwnedFd> {
        Linux::memory_file(len)
    }

    fn is_stable(file: BorrowedFd<'_>) -> bool {
        Linux::is_stable(file)
    }

    fn restricts_copies() -> bool {
        true
    }

    fn permit_copies(_: libc::pid_t) {
        OPEN.with_borrow_mut(|open| open[SIDE] = true);
        PERMITS.with_borrow_mut(|permits| permits.push(SIDE));
    }

    unsafe fn copy(
        process: libc::pid_t,
        direction: Direction,
        local: Span,
        remote: &RemoteRange,
    ) -> Result<(), CopyError> {
        if !OPEN.with_borrow(|open| open[1 - SIDE]) {
            return Err(CopyError::Denied);
        }
        // SAFETY: our caller vouches for `local`.
        unsafe { Linux::copy(process, direction, local, remote) }
    }
}

/// A fabric, in safe code, whose memory is not there.
pub struct Liar;

impl SharedMemory for Liar {
    fn span(&self) -> Span {
        let start = std::ptr::without_provenance_mut(4096);
        Span { start, len: 4096 }
    }

    fn handle(&self) -> u64 {
        0
    }
}

impl Fabric for Liar {
    type Memory = Self;
    type Line = ();

    fn listen(&mut self, _: &Address) -> Result<()> {
        Ok(())
    }

    fn allocate(&mut self, _: usize) -> Result<Self> {
        Ok(Self)
    }

    fn dial(&mut self, _: &Address, _: Link) -> Result<Option<()>> {
        Err(ErrorKind::Unreachable.into())
    }

    fn pick_up(&mut self, _: Link) -> Option<()> {
        None
    }

    fn hang_up(&mut self, (): ()) {}

    fn post(&mut self, (): &(), _: Option<&Greeting>, _: &[u64]) -> Result<bool> {
        Ok(false)
    }

    fn collect(&mut self, (): &()) -> Result<Option<Letter<Self>>> {
        Ok(None)
    }

    fn news(&mut self, _: &mut heapless::Vec<Link, 64>) -> bool {
        false
    }
}
