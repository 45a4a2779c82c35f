//! From the results of system calls to tagwire's errors.

use std::ffi::CStr;
use std::fmt::{self, Display};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use tagwire_core::{Error, ErrorKind};

/// The error for a system call that failed while trying to do `what`, as in "open a socket".
/// Where a limit was reached, it names the limit.
#[cold]
pub fn explain(what: impl Display, cause: io::Error) -> Error {
    use ErrorKind::*;
    let (kind, advice) = match cause.raw_os_error().unwrap_or(0) {
        libc::EMFILE => (Exhausted, "; raise the descriptor limit (ulimit -n)"),
        libc::ENFILE => (Exhausted, "; raise the system's limit on open files"),
        libc::ETOOMANYREFS => (
            Exhausted,
            "; descriptors in transit count against the descriptor limit (ulimit -n)",
        ),
        libc::EFBIG => (Exhausted, "; raise the file size limit (ulimit -f)"),
        libc::ENOSPC => (Exhausted, "; free some space, or raise its limit"),
        libc::ENOBUFS => (Exhausted, "; the system's socket buffers are used up"),
        libc::ENOMEM => (
            OutOfMemory,
            "; check the limits on address space (ulimit -v), memory and mappings",
        ),
        libc::ECONNREFUSED | libc::ENETUNREACH | libc::EHOSTUNREACH => (Unreachable, ""),
        libc::ECONNRESET | libc::EPIPE => (PeerLost, ""),
        libc::ETIMEDOUT => (TimedOut, ""),
        libc::ENOSYS | libc::EAFNOSUPPORT | libc::EOPNOTSUPP => (Unsupported, ""),
        _ => (System, ""),
    };
    let cause = Cause(cause);
    Error::format(kind, format_args!("cannot {what}: {cause}{advice}"))
}

/// Reads as the error does, whose own `Display` aborts the process if memory has run out.
struct Cause(io::Error);

impl Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(code) = self.0.raw_os_error() else {
            return self.0.fmt(f);
        };
        let mut text = [0u8; 128];
        // SAFETY: `text` is writable for that length.
        unsafe { libc::strerror_r(code, text.as_mut_ptr().cast(), text.len()) };
        let text = CStr::from_bytes_until_nul(&text).map(CStr::to_str);
        write!(
            f,
            "{} (os error {code})",
            text.unwrap_or(Ok("")).unwrap_or("")
        )
    }
}

/// [`explain`] as a method: `socket.listen(8).or_explain("listen")?`.
pub trait OrExplain<T> {
    /// Turns a failure to do `what` into an [`Error`].
    fn or_explain(self, what: impl Display) -> Result<T, Error>;
}

impl<T> OrExplain<T> for io::Result<T> {
    fn or_explain(self, what: impl Display) -> Result<T, Error> {
        self.map_err(|cause| explain(what, cause))
    }
}

/// The result of a C function that returns a negative number and sets `errno` when it fails.
#[inline]
pub fn check<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}

/// [`check`] for a C function that returns a new descriptor.
///
/// # Safety
/// Nothing else owns the descriptor.
pub unsafe fn own(result: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    check(result).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// Repeats `call` for as long as a signal interrupts it.
#[inline]
pub fn retry<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_named() {
        let error = explain("open a socket", io::Error::from_raw_os_error(libc::EMFILE));
        assert_eq!(error.kind(), ErrorKind::Exhausted);
        let text = error.to_string();
        let cause = io::Error::from_raw_os_error(libc::EMFILE);
        assert!(text.starts_with(&format!("cannot open a socket: {cause};")));
        assert!(text.contains("ulimit -n"));
    }

    #[test]
    fn only_an_interruption_is_retried() {
        let mut codes = [libc::EINTR, libc::EINTR, libc::EBADF, libc::EINTR].into_iter();
        let result = retry(|| Err::<(), _>(io::Error::from_raw_os_error(codes.next().unwrap())));
        assert_eq!(result.unwrap_err().raw_os_error(), Some(libc::EBADF));
    }
}
