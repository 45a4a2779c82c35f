//! Error numbers, and the boundary that no panic crosses.

use std::collections::TryReserveError;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tagwire::{Error, ErrorKind};

use super::constants::*;

/// A positive libfabric error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Errno>;

/// Logs why a call fails, and makes its error.
macro_rules! refuse {
    ($errno:expr, $($reason:tt)+) => {{
        log::info!($($reason)+);
        Errno($errno)
    }};
}
pub(crate) use refuse;

impl From<ErrorKind> for Errno {
    fn from(kind: ErrorKind) -> Self {
        Self(match kind {
            ErrorKind::Invalid => FI_EINVAL,
            ErrorKind::Unsupported => FI_EOPNOTSUPP,
            ErrorKind::Busy => FI_EAGAIN,
            ErrorKind::OutOfMemory => FI_ENOMEM,
            ErrorKind::Exhausted => FI_ENOSPC,
            ErrorKind::Truncated => FI_ETRUNC,
            ErrorKind::Cancelled => FI_ECANCELED,
            ErrorKind::TimedOut => FI_ETIMEDOUT,
            ErrorKind::Unreachable => FI_EHOSTUNREACH,
            ErrorKind::Refused => FI_ECONNREFUSED,
            ErrorKind::PeerLost => FI_ECONNRESET,
            ErrorKind::Closed => FI_ESHUTDOWN,
            ErrorKind::Protocol => FI_ECONNABORTED,
            ErrorKind::BadKey => FI_ENOKEY,
            ErrorKind::BadRange | ErrorKind::Denied => FI_EACCES,
            _ => FI_EIO,
        })
    }
}

/// A number cannot carry the message, so that goes to the log.
impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        if error.kind() != ErrorKind::Busy {
            tagwire::raw::warn!("{error}");
        }
        error.kind().into()
    }
}

impl From<TryReserveError> for Errno {
    fn from(_: TryReserveError) -> Self {
        Self(FI_ENOMEM)
    }
}

/// An argument that must not be null.
#[inline]
pub fn required<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or(Errno(FI_EINVAL))
}

/// Fails if `flags` has any beyond `known`.
#[inline]
pub fn only(flags: u64, known: u64) -> Result {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(bad_flags(unknown)),
    }
}

#[cold]
fn bad_flags(flags: u64) -> Errno {
    refuse!(FI_EBADFLAGS, "this call does not take the flags {flags:#x}")
}

/// Runs the body of an entry point that returns a count or a negated error.
#[inline(always)]
pub fn counted(body: impl FnOnce() -> Result<usize>) -> isize {
    let body = || body().map_or_else(|errno| -errno.0 as isize, |count| count as isize);
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(-FI_EOTHER as isize)
}

/// Runs the body of an entry point that returns zero or a negated error, as an `ssize_t`.
#[inline(always)]
pub fn posted(body: impl FnOnce() -> Result) -> isize {
    counted(|| body().map(|()| 0))
}

/// Runs the body of an entry point that returns zero or a negated error, as an `int`.
pub fn status(body: impl FnOnce() -> Result) -> c_int {
    posted(body) as c_int
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status(|| panic!("on purpose")), -FI_EOTHER);
    }
}
