//! The libfabric that loaded us. Its functions are looked up, not linked, so that one binary
//! serves every version and builds without any.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_NOW};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::abi::*;
use crate::error::{Errno, Result};
use crate::provider;

type Text = *const c_char;

pub struct Host {
    pub version: extern "C" fn() -> u32,
    dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    freeinfo: unsafe extern "C" fn(*mut Info),
    log_enabled: unsafe extern "C" fn(*const Provider, c_int, c_int) -> c_int,
    log: unsafe extern "C" fn(*const Provider, c_int, c_int, Text, c_int, Text, ...),
    param_define: unsafe extern "C" fn(*const Provider, Text, c_int, Text, ...) -> c_int,
}

static HOST: OnceLock<Option<Host>> = OnceLock::new();

impl Host {
    pub fn get() -> Result<&'static Self> {
        HOST.get_or_init(Self::find)
            .as_ref()
            .ok_or(Errno(FI_ENOSYS))
    }

    fn find() -> Option<Self> {
        // SAFETY: the library is loaded already, so no initialiser runs, and it outlives every
        // call into us. The fields have the types of the functions.
        unsafe {
            // Python loads libfabric outside the global scope, and a program may link it in.
            let library = Library::open(Some("libfabric.so.1"), RTLD_NOW | libc::RTLD_NOLOAD)
                .unwrap_or_else(|_| Library::this());
            Some(Self {
                version: *library.get(b"fi_version").ok()?,
                dupinfo: *library.get(b"fi_dupinfo").ok()?,
                freeinfo: *library.get(b"fi_freeinfo").ok()?,
                log_enabled: *library.get(b"fi_log_enabled").ok()?,
                log: *library.get(b"fi_log").ok()?,
                param_define: *library.get(b"fi_param_define").ok()?,
            })
        }
    }

    /// A new `fi_info`, with the sizes of the host's version, that `fill` has filled in.
    pub fn new_info(&self, fill: impl FnOnce(&mut Info) -> Result) -> Result<*mut Info> {
        // SAFETY: given null, it returns a zeroed structure with all its parts, or null.
        let info = unsafe { (self.dupinfo)(std::ptr::null()).as_mut() }.ok_or(Errno(FI_ENOMEM))?;
        let filled = fill(info);
        if filled.is_err() {
            // SAFETY: it is ours, and all that it points to is on C's heap.
            unsafe { (self.freeinfo)(info) };
        }
        filled.map(|()| &raw mut *info)
    }

    /// Lists `FI_TAGWIRE_` and `name` in `fi_info -e`.
    pub fn define_setting(&self, name: &str, help: &str) {
        let (name, help) = (c_string(name), c_string(help));
        let (name, help) = (name.as_ptr(), help.as_ptr());
        // SAFETY: they are C strings, which it copies.
        unsafe {
            (self.param_define)(
                provider::record(),
                name,
                FI_PARAM_STRING,
                PLAIN.as_ptr(),
                help,
            )
        };
    }

    /// Sends our log to libfabric's, if that is on. `TAGWIRE_LOG` is left to work otherwise.
    pub fn forward_log(&'static self) {
        let enabled = |level: &Level| self.enabled(&Metadata::builder().level(*level).build());
        let level = Level::iter().filter(enabled).last();
        if level.is_some() && log::set_logger(self).is_ok() {
            log::set_max_level(level.map_or(LevelFilter::Off, |level| level.to_level_filter()));
        }
    }
}

const PLAIN: &CStr = c"%s";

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

impl Log for Host {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: the record is static.
        unsafe { (self.log_enabled)(provider::record(), level_of(metadata), FI_LOG_CORE) != 0 }
    }

    fn log(&self, record: &Record<'_>) {
        let (level, line) = (
            level_of(record.metadata()),
            record.line().unwrap_or(0) as c_int,
        );
        let (place, text) = (
            c_string(record.target()),
            c_string(format!("{}\n", record.args())),
        );
        let (place, text) = (place.as_ptr(), text.as_ptr());
        // SAFETY: the record is static, and the rest are C strings.
        unsafe {
            (self.log)(
                provider::record(),
                level,
                FI_LOG_CORE,
                place,
                line,
                PLAIN.as_ptr(),
                text,
            )
        };
    }

    fn flush(&self) {}
}
