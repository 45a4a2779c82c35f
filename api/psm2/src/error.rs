//! Failures, and the handlers that hear of them.

use std::any::Any;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fmt, mem};

use tagwire::{ErrorKind, diagnosis};

use crate::abi::*;

/// A code and its cause. It is also the token that an error handler is given.
#[derive(Debug)]
pub struct Failure {
    code: Code,
    message: String,
    /// It lies outside the program, so the user is told even if the program keeps it to itself.
    is_news: bool,
}

pub(crate) type Outcome<T = Code> = Result<T, Box<Failure>>;

/// `psm2_ep_errhandler_t`.
pub type ErrorHandler = unsafe extern "C" fn(Ep, Code, *const c_char, &Failure) -> Code;

/// An [`ErrorHandler`], or one of the two constants that stand for one.
pub(crate) static GLOBAL_HANDLER: AtomicUsize = AtomicUsize::new(PSM2_ERRHANDLER_NO_HANDLER);

impl Failure {
    /// A mistake of the caller's.
    #[cold]
    pub(crate) fn new(code: Code, message: impl fmt::Display) -> Box<Self> {
        Box::new(Self {
            code,
            message: message.to_string(),
            is_news: false,
        })
    }

    /// A failure of the settings, a device or a peer.
    #[cold]
    pub(crate) fn news(code: Code, message: impl fmt::Display) -> Box<Self> {
        let mut failure = Self::new(code, message);
        failure.is_news = true;
        failure
    }
}

impl From<tagwire::Error> for Box<Failure> {
    #[cold]
    fn from(error: tagwire::Error) -> Self {
        Failure::news(code_of(error.kind()), error)
    }
}

pub(crate) fn code_of(kind: ErrorKind) -> Code {
    match kind {
        ErrorKind::Invalid | ErrorKind::Unsupported => PSM2_PARAM_ERR,
        ErrorKind::OutOfMemory => PSM2_NO_MEMORY,
        ErrorKind::Exhausted | ErrorKind::Busy => PSM2_EP_NO_RESOURCES,
        ErrorKind::Truncated => PSM2_MQ_TRUNCATION,
        ErrorKind::TimedOut => PSM2_TIMEOUT,
        ErrorKind::Unreachable => PSM2_EPID_UNREACHABLE,
        ErrorKind::Refused => PSM2_EPID_INVALID_UUID_KEY,
        ErrorKind::Protocol => PSM2_EPID_INVALID_CONNECT,
        ErrorKind::PeerLost | ErrorKind::Closed => PSM2_EPID_NETWORK_ERROR,
        ErrorKind::System => PSM2_EP_DEVICE_FAILURE,
        _ => PSM2_INTERNAL_ERR,
    }
}

pub(crate) fn invalid(message: impl fmt::Display) -> Box<Failure> {
    Failure::new(PSM2_PARAM_ERR, message)
}

/// An argument that may not be null.
#[inline(always)]
pub(crate) fn given<T>(argument: Option<T>, name: &'static str) -> Outcome<T> {
    #[cold]
    fn missing(name: &str) -> Box<Failure> {
        invalid(format_args!("{name} is null"))
    }
    argument.ok_or_else(|| missing(name))
}

/// An array and its length as a slice.
///
/// # Safety
/// Unless it is null, `start` has `count` readable items.
pub(crate) unsafe fn array<'a, T>(
    start: *const T,
    count: impl TryInto<usize>,
    name: &'static str,
) -> Outcome<&'a [T]> {
    match count.try_into() {
        Ok(0) => Ok(&[]),
        Ok(_) if start.is_null() => given(None, name),
        // SAFETY: the caller's promise.
        Ok(count) => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
        Err(_) => Err(invalid(format_args!("{name} has a negative length"))),
    }
}

/// Runs the body of an exported function. A failure goes to the handler of `ep`, or else to the
/// global one, when no lock is held any more.
#[inline(always)]
pub(crate) fn call(ep: Ep, body: impl FnOnce() -> Outcome) -> Code {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(code)) => code,
        Ok(Err(failure)) => report(ep, failure),
        Err(panic) => report_panic(ep, panic),
    }
}

/// Runs the fast path of an exported function, which gives `None` to leave the call to [`call`].
#[inline(always)]
pub(crate) fn fast_path(body: impl FnOnce() -> Option<Code>) -> Option<Code> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Some(report_panic(None, panic)))
}

#[cold]
fn report_panic(ep: Ep, _panic: Box<dyn Any + Send>) -> Code {
    report(ep, Failure::new(PSM2_INTERNAL_ERR, "tagwire panicked"))
}

#[cold]
fn report(ep: Ep, failure: Box<Failure>) -> Code {
    let handler = ep.map_or(&GLOBAL_HANDLER, |ep| &ep.handler).load(Relaxed);
    if handler == PSM2_ERRHANDLER_PSM_HANDLER {
        return psm2_error_defer(Some(&failure));
    }
    if failure.is_news {
        tell(&failure.message);
    }
    if handler == PSM2_ERRHANDLER_NO_HANDLER {
        return failure.code;
    }
    let end = failure
        .message
        .floor_char_boundary(PSM2_ERRSTRING_MAXLEN - 1);
    let text = CString::new(&failure.message[..end]).unwrap_or_default();
    // SAFETY: the promise made when the handler was registered.
    unsafe {
        mem::transmute::<usize, ErrorHandler>(handler)(ep, failure.code, text.as_ptr(), &failure)
    }
}

/// Prints a line on stderr, unless the user has asked for silence.
pub(crate) fn tell(message: impl fmt::Display) {
    if env::var_os("PSM2_NO_VERBOSE_ERRORS").is_none_or(|value| value.is_empty()) {
        diagnosis::print_folded(message);
    }
}

/// Sets the error handler of an endpoint, or the global one, which new endpoints inherit.
///
/// # Safety
/// `handler` is the address of an [`ErrorHandler`], or one of the constants.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_error_register_handler(ep: Ep, handler: usize) -> Code {
    call(ep, || {
        given((handler != 0).then_some(()), "the handler")?;
        ep.map_or(&GLOBAL_HANDLER, |ep| &ep.handler)
            .store(handler, Relaxed);
        Ok(PSM2_OK)
    })
}

/// The library's own handler, which runs only if the program asks: it prints the error and exits.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_error_defer(token: Option<&Failure>) -> Code {
    let Some(Failure { code, message, .. }) = token else {
        return PSM2_PARAM_ERR;
    };
    diagnosis::print(format_args!("{message} (error {code})"));
    // SAFETY: no lock of ours is held, so exit handlers may call the library.
    unsafe { libc::exit(255) }
}

/// What a code means.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_error_get_string(code: Code) -> *const c_char {
    let known = CODES.iter().find(|known| known.1 == code);
    known.map_or(c"Unknown error", |known| known.2).as_ptr()
}
