//! Errors as numbers, and the text of the last one.

use core::ffi::{CStr, c_char};
use core::fmt::{self, Write};

use spin::Mutex;
use tagwire_core::{Error, ErrorKind, Result, error};

/// How a call or an operation ended. `tagwire_explain` says more about any but the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    /// It worked.
    Ok,
    /// An argument, a setting or an address is not acceptable.
    Invalid,
    /// The heap is full, or a budget was reached. The endpoint still works.
    NoRoom,
    /// The message was longer than the buffer, which holds its start.
    Truncated,
    /// A deadline passed.
    TimedOut,
    /// No route leads to the peer, or it turned us down.
    Unreachable,
    /// The peer closed, died or broke the protocol.
    PeerGone,
    /// Something else, such as a card that is missing.
    Failed,
}

static LAST: Mutex<Error> = Mutex::new(Error::new(ErrorKind::Invalid, "nothing has failed"));

/// Keeps the error, if any, for [`tagwire_explain`].
pub(crate) fn report(outcome: Result<()>) -> Status {
    use ErrorKind::*;
    let Err(error) = outcome else {
        return Status::Ok;
    };
    let status = match error.kind() {
        Invalid => Status::Invalid,
        OutOfMemory | Exhausted => Status::NoRoom,
        Truncated => Status::Truncated,
        TimedOut => Status::TimedOut,
        Unreachable | Refused => Status::Unreachable,
        PeerLost | Closed | Protocol => Status::PeerGone,
        _ => Status::Failed,
    };
    *LAST.lock() = error;
    status
}

/// [`report`] for a body that uses `?`.
pub(crate) fn attempt(body: impl FnOnce() -> Result<()>) -> Status {
    report(body())
}

pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| error!(Invalid, "`{name}` is null"))
}

/// # Safety
/// `text` is null or a string that outlives the result.
pub(crate) unsafe fn read_text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    (required(text, name)?.to_str()).map_err(|_| error!(Invalid, "`{name}` is not UTF-8"))
}

/// Stores as much as fits before a closing zero, and returns whether that was all.
///
/// # Safety
/// `place` is null or has `size` writable bytes.
pub(crate) unsafe fn write_text(place: *mut c_char, size: usize, text: &dyn fmt::Display) -> bool {
    struct Room<'a>(&'a mut [u8]);

    impl Write for Room<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let len = text.len().min(self.0.len());
            let taken = self.0.split_off_mut(..len).ok_or(fmt::Error)?;
            taken.copy_from_slice(&text.as_bytes()[..len]);
            (len == text.len()).then_some(()).ok_or(fmt::Error)
        }
    }

    if place.is_null() || size == 0 {
        return false;
    }
    // SAFETY: the caller's promise.
    let room = unsafe {
        place.write_bytes(0, size);
        core::slice::from_raw_parts_mut(place.cast(), size - 1)
    };
    write!(Room(room), "{text}").is_ok()
}

/// Says why the last call or completion that failed did so, on whichever endpoint. The text is
/// cut to fit.
///
/// # Safety
/// `text` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_explain(text: *mut c_char, size: usize) {
    // SAFETY: the caller's promise.
    unsafe { write_text(text, size, &*LAST.lock()) };
}
