//! [`Calls`] on illumos itself.

mod dladm;

use std::ffi::CStr;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::ptr::null_mut;

use socket2::{Domain, Socket, Type};
use tagwire_core::Result;
use tagwire_core::memory::Span;
use tagwire_core::rings::{MappedBus, Page};
use tagwire_os_posix::errno::check;
use tagwire_os_posix::interfaces::interfaces;
use tagwire_os_posix::shm::Credentials;

use crate::{Calls, Doorbells, Process};

/// The real kernel.
#[derive(Clone, Copy, Debug)]
pub struct Native;

// SAFETY: each call goes straight to the system.
unsafe impl Calls for Native {
    type Bus = MappedBus;
    type Links = dladm::Handle;

    fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
        let mut peer = null_mut();
        // SAFETY: given a null pointer, the call allocates; the result is freed after its last use.
        unsafe {
            check(libc::getpeerucred(socket.as_raw_fd(), &mut peer))?;
            let (user, process) = (libc::ucred_geteuid(peer), libc::ucred_getpid(peer));
            libc::ucred_free(peer);
            let process = (process > 0).then_some(process);
            Ok(Credentials { user, process })
        }
    }

    fn process(&self) -> Process {
        Process {
            id: std::process::id(),
            // SAFETY: `sysconf` has no requirements.
            page_size: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize,
            is_narrow: cfg!(target_pointer_width = "32"),
        }
    }

    fn host_name(&self) -> io::Result<String> {
        let mut name = [0; 258];
        // SAFETY: the call writes no more than it is told to, which leaves a zero at the end.
        check(unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) })?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(name.to_string_lossy().into_owned())
    }

    fn interfaces(&self) -> Result<Vec<String>> {
        Ok(interfaces()?.into_iter().map(|it| it.name).collect())
    }

    fn links(&self) -> io::Result<Self::Links> {
        dladm::Handle::open()
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        fs::read(path)
    }

    // Both `std` and `socket2` ask for close-on-exec.
    fn open(&self, path: &str, writable: bool) -> io::Result<RawFd> {
        let file = OpenOptions::new().read(true).write(writable).open(path);
        file.map(IntoRawFd::into_raw_fd)
    }

    fn socket(&self, ipv6: bool) -> io::Result<RawFd> {
        let domain = if ipv6 { Domain::IPV6 } else { Domain::IPV4 };
        Socket::new(domain, Type::DGRAM, None).map(IntoRawFd::into_raw_fd)
    }

    fn duplicate(&self, file: RawFd, least: RawFd) -> io::Result<RawFd> {
        // SAFETY: the call takes no pointer.
        check(unsafe { libc::fcntl(file, libc::F_DUPFD_CLOEXEC, least) })
    }

    unsafe fn close(&self, file: RawFd) {
        // SAFETY: the caller's promise.
        unsafe { libc::close(file) };
    }

    unsafe fn ioctl(&self, file: RawFd, request: u32, argument: Span) -> io::Result<i32> {
        // SAFETY: the caller's promise.
        check(unsafe { libc::ioctl(file, request as _, argument.start) })
    }

    fn map(&self, file: RawFd, offset: u64, len: usize) -> io::Result<Span> {
        let offset = offset.try_into();
        let offset = offset.map_err(|_| io::Error::from_raw_os_error(libc::EOVERFLOW))?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the system chooses the place, so no other memory is affected.
        match unsafe { libc::mmap(null_mut(), len, access, libc::MAP_SHARED, file, offset) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Span {
                start: start.cast(),
                len,
            }),
        }
    }

    unsafe fn unmap(&self, span: Span) {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(span.start.cast(), span.len) };
    }

    fn page(&self, doorbells: Doorbells) -> Result<Page<MappedBus>> {
        Page::mapped(doorbells.uar, doorbells.blueflame)
    }
}
