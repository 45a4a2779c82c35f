//! Tells the user why something failed.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::ptr;

use parking_lot::Mutex;
use tagwire::Result;

use crate::abi::{self, Outcome};

/// Open MPI never frees an error code, so causes past this many share a plain one.
const MOST_CODES: usize = 256;

static CODES: Mutex<BTreeMap<String, Outcome>> = Mutex::new(BTreeMap::new());

/// The MPI error code that stands for `cause`. The caller does not hold the engine's lock.
///
/// A new cause is printed too, since collectives and windows put their own code in place of ours.
#[cold]
pub fn code(cause: &dyn Display) -> Outcome {
    let cause = cause.to_string();
    let known = CODES.lock().get(&cause).copied();
    known.unwrap_or_else(|| {
        tagwire::diagnosis::print_folded(&cause);
        let has_room = CODES.lock().len() < MOST_CODES;
        let text = CString::new(cause.as_str()).ok().filter(|_| has_room);
        // SAFETY: it takes a C string or null.
        let code = unsafe {
            abi::tagwire_ompi_error_code(text.as_deref().map_or(ptr::null(), CStr::as_ptr))
        };
        if has_room {
            CODES.lock().insert(cause, code);
        }
        code
    })
}

/// The caller does not hold the engine's lock.
#[inline(always)]
pub fn outcome(result: Result<()>) -> Outcome {
    match result {
        Ok(()) => abi::DONE,
        Err(error) => code(&error),
    }
}

/// Reports a failure of the C half.
#[unsafe(no_mangle)]
unsafe extern "C" fn tagwire_pml_fail(cause: *const c_char) -> Outcome {
    // SAFETY: the C half passes a string.
    code(&unsafe { CStr::from_ptr(cause) }.to_string_lossy())
}
