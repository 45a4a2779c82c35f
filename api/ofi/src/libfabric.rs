//! The libfabric that loaded us. Its functions are looked up, not linked, so that one binary
//! serves every version and builds without any.
//!
//! We stay in memory when libfabric is unloaded, so they are looked up at each load. An MPI that
//! links libfabric statically may export none; we then do without its log and its list of settings.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::sync::{PoisonError, RwLock};

use libloading::os::unix::{Library, RTLD_NOW};
use log::{Level, Log, Metadata, Record};

use crate::abi::*;

type Text = *const c_char;

/// The format that passes one string through.
const PLAIN: &CStr = c"%s";

#[derive(Clone, Copy)]
struct Functions {
    provider: *const Provider,
    version: extern "C" fn() -> u32,
    log_enabled: unsafe extern "C" fn(*const Provider, c_int, c_int) -> c_int,
    log: unsafe extern "C" fn(*const Provider, c_int, c_int, Text, c_int, Text, ...),
    param_define: unsafe extern "C" fn(*const Provider, Text, c_int, Text, ...) -> c_int,
}

// SAFETY: `provider` is static, and only libfabric reads through it.
unsafe impl Send for Functions {}
// SAFETY: as above.
unsafe impl Sync for Functions {}

static LOADED: RwLock<Option<Functions>> = RwLock::new(None);

/// Finds the functions of the libfabric that is loading us, and returns its version.
///
/// # Safety
/// `provider` is our static record, and libfabric stays loaded until [`detach`].
pub unsafe fn attach(provider: *const Provider) -> Option<u32> {
    // SAFETY: the library is loaded already, so no initialiser runs. The fields have the types of
    // the functions.
    let find = || unsafe {
        // Python loads libfabric outside the global scope, and a program may link it in.
        let library = Library::open(Some("libfabric.so.1"), RTLD_NOW | libc::RTLD_NOLOAD)
            .unwrap_or_else(|_| Library::this());
        Some(Functions {
            provider,
            version: *library.get(b"fi_version").ok()?,
            log_enabled: *library.get(b"fi_log_enabled").ok()?,
            log: *library.get(b"fi_log").ok()?,
            param_define: *library.get(b"fi_param_define").ok()?,
        })
    };
    let found = find();
    *LOADED.write().unwrap_or_else(PoisonError::into_inner) = found;
    found.map(|functions| (functions.version)())
}

/// Stops calling libfabric, which is about to be unloaded.
pub fn detach() {
    *LOADED.write().unwrap_or_else(PoisonError::into_inner) = None;
}

/// Runs `call` while libfabric cannot be unloaded.
fn with<R>(call: impl FnOnce(Functions) -> R) -> Option<R> {
    let loaded = LOADED.read().unwrap_or_else(PoisonError::into_inner);
    loaded.map(call)
}

/// Lists `FI_TAGWIRE_` and `name` in `fi_info -e`.
pub fn define_setting(name: &str, help: &str) {
    let (name, help) = (c_string(name), c_string(help));
    let (name, format, help) = (name.as_ptr(), PLAIN.as_ptr(), help.as_ptr());
    // SAFETY: they are C strings, which it copies.
    with(|fi| unsafe { (fi.param_define)(fi.provider, name, FI_PARAM_STRING, format, help) });
}

/// Sends our log to libfabric's, if that is on. `TAGWIRE_LOG` is left to work otherwise.
pub fn forward_log() {
    let enabled = |level: &Level| Forward.enabled(&Metadata::builder().level(*level).build());
    if let Some(level) = Level::iter().filter(enabled).last()
        && log::set_logger(&Forward).is_ok()
    {
        log::set_max_level(level.to_level_filter());
    }
}

fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).unwrap_or_default()
}

fn level_of(metadata: &Metadata<'_>) -> c_int {
    match metadata.level() {
        Level::Error | Level::Warn => FI_LOG_WARN,
        Level::Info => FI_LOG_INFO,
        Level::Debug | Level::Trace => FI_LOG_DEBUG,
    }
}

struct Forward;

impl Log for Forward {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: the record is static.
        with(|fi| unsafe { (fi.log_enabled)(fi.provider, level_of(metadata), FI_LOG_CORE) })
            .is_some_and(|enabled| enabled != 0)
    }

    fn log(&self, record: &Record<'_>) {
        let level = level_of(record.metadata());
        let line = record.line().unwrap_or(0) as c_int;
        let place = c_string(record.target());
        let text = c_string(format!("{}\n", record.args()));
        let (place, format, text) = (place.as_ptr(), PLAIN.as_ptr(), text.as_ptr());
        // SAFETY: the record is static, and the rest are C strings.
        with(|fi| unsafe { (fi.log)(fi.provider, level, FI_LOG_CORE, place, line, format, text) });
    }

    fn flush(&self) {}
}
