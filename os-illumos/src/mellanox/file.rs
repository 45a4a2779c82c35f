//! Descriptors and mappings that are given back when dropped, and typed `ioctl`s.

use std::fmt::{self, Display};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use tagwire_core::memory::{Span, try_arc};
use tagwire_core::mmio::{Access, Region};
use tagwire_core::{Error, ErrorKind, Result, error};
use tagwire_os_posix::errno::{self, OrExplain, retry};

use crate::Calls;

/// The first descriptor that the `stdio` of a 32-bit process has no use for.
const ABOVE_STDIO: RawFd = 256;

/// The argument of an `ioctl`.
///
/// # Safety
/// It is at least as long as what the kernel copies for `NUMBER`, any bytes are valid where the
/// kernel changes them, and it holds every buffer that the kernel writes as a `&mut`.
pub unsafe trait Request {
    const NUMBER: u32;
    /// What it does, to follow "cannot".
    const PURPOSE: &str;
}

/// The failure of a call that reached the InfiniBand framework: an `ibt_status_t`.
#[derive(Clone, Copy, Debug)]
struct Status(i32);

impl Status {
    fn meaning(self) -> (ErrorKind, &'static str) {
        use ErrorKind::*;
        match self.0 {
            5 => (Exhausted, "the kernel is short of resources"),
            7 => (System, "another endpoint has this service id"),
            13 => (Unreachable, "the subnet manager knows no path to that port"),
            100 => (
                Exhausted,
                "the card is short of resources, or no more memory may be locked",
            ),
            101..=103 => (Exhausted, "the card has no queue so large"),
            206 => (Unreachable, "the port is down"),
            _ => (System, "the InfiniBand framework refused"),
        }
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (status {})", self.meaning().1, self.0)
    }
}

impl std::error::Error for Status {}

/// The error for a failed [`File::try_control`].
pub fn explain<R: Request>(cause: io::Error) -> Error {
    match cause.get_ref().and_then(|it| it.downcast_ref::<Status>()) {
        Some(status) => Error::format(
            status.meaning().0,
            format_args!("cannot {}: {status}", R::PURPOSE),
        ),
        None => errno::explain(R::PURPOSE, cause),
    }
}

/// An open descriptor.
pub struct File<C: Calls> {
    pub calls: C,
    number: RawFd,
}

impl<C: Calls> File<C> {
    fn own(calls: &C, number: RawFd) -> Self {
        let calls = calls.clone();
        Self { calls, number }
    }

    pub fn open(calls: &C, path: &str, writable: bool) -> Result<Self> {
        let number =
            retry(|| calls.open(path, writable)).or_explain(format_args!("open {path}"))?;
        Ok(Self::own(calls, number))
    }

    pub fn socket(calls: &C, ipv6: bool) -> io::Result<Self> {
        calls.socket(ipv6).map(|number| Self::own(calls, number))
    }

    /// For a descriptor that stays open: leaves the low numbers to the program, if that matters
    /// and can be done.
    pub fn out_of_the_way(self) -> Self {
        if !self.calls.process().is_narrow || self.number >= ABOVE_STDIO {
            return self;
        }
        match self.calls.duplicate(self.number, ABOVE_STDIO) {
            Ok(number) => Self::own(&self.calls, number),
            Err(cause) => {
                log::debug!("descriptor {} stays below 256: {cause}", self.number);
                self
            }
        }
    }

    /// Only an error of `errno` has a `raw_os_error`.
    pub fn try_control<R: Request>(&self, request: &mut R) -> io::Result<()> {
        let argument = Span {
            start: std::ptr::from_mut(request).cast(),
            len: size_of::<R>(),
        };
        // SAFETY: `Request` vouches for the argument.
        match retry(|| unsafe { self.calls.ioctl(self.number, R::NUMBER, argument) })? {
            0 => Ok(()),
            status => Err(io::Error::other(Status(status))),
        }
    }

    /// Makes a request, and returns it as the kernel left it.
    pub fn control<R: Request>(&self, mut request: R) -> Result<R> {
        self.try_control(&mut request).map_err(explain::<R>)?;
        Ok(request)
    }

    /// Makes a request whose failure nothing can mend.
    pub fn control_or_warn<R: Request>(&self, request: R) {
        if let Err(error) = self.control(request) {
            tagwire_core::warn!("mellanox: {error}");
        }
    }

    pub fn map(&self, what: &str, offset: u64, len: u64) -> Result<Arc<Mapping<C>>> {
        let len = usize::try_from(len).map_err(|_| error!(Protocol, "{what} is too long"))?;
        let span = retry(|| self.calls.map(self.number, offset, len));
        try_arc(Mapping {
            span: span.or_explain(format_args!("map {what}"))?,
            calls: self.calls.clone(),
        })
    }
}

impl<C: Calls> Drop for File<C> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { self.calls.close(self.number) };
    }
}

/// Memory of a card or of its driver.
pub struct Mapping<C: Calls> {
    calls: C,
    span: Span,
}

impl<C: Calls> Mapping<C> {
    pub fn region<K, A: Access>(self: &Arc<Self>) -> Region<K, A> {
        // SAFETY: the span is mapped until `self` is dropped, and no reference is made to it.
        unsafe { Region::new(self.span, self.clone()) }
    }
}

impl<C: Calls> Drop for Mapping<C> {
    fn drop(&mut self) {
        // SAFETY: every region of it holds `self`, so none is left.
        unsafe { self.calls.unmap(self.span) };
    }
}
