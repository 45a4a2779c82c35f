//! What libfabric finds when it loads us, and the settings that we take through it.

use std::cell::UnsafeCell;
use std::env;
use std::ffi::CStr;

use tagwire::Options;

use crate::abi::*;
use crate::error::status;
use crate::host::Host;
use crate::{fabric, info};

pub const NAME: &CStr = c"tagwire";

/// The newest interface whose headers we were checked against.
const CHECKED: u32 = version(2, 6);

/// libfabric keeps state of its own in the record.
struct Record(UnsafeCell<Provider>);

// SAFETY: we write to it only while loading, when libfabric holds its lock.
unsafe impl Sync for Record {}

static RECORD: Record = Record(UnsafeCell::new(Provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    fi_version: CHECKED,
    context: [0; 4],
    name: NAME.as_ptr(),
    getinfo: info::getinfo,
    fabric: fabric::open,
    cleanup,
}));

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("cargo's version numbers are decimal"),
    }
}

pub fn record() -> *mut Provider {
    RECORD.0.get()
}

/// The entry point of a libfabric provider.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut Provider {
    let loaded = status(|| {
        let host = Host::get()?;
        // A request for a version newer than this would pass us over.
        // SAFETY: libfabric does not have the record yet.
        unsafe { (*record()).fi_version = CHECKED.max((host.version)()) };
        for setting in tagwire::catalog::settings() {
            let default = if setting.default.is_empty() {
                "none"
            } else {
                setting.default
            };
            let (name, help, kind) = (setting.name, setting.help, setting.kind);
            let help = format!("{help} It takes {kind} (default: {default}). The same as {name}.");
            host.define_setting(name.trim_start_matches("TAGWIRE_"), &help);
        }
        Ok(())
    });
    if loaded == 0 {
        record()
    } else {
        std::ptr::null_mut()
    }
}

extern "C" fn cleanup() {
    // The library stays mapped for the sake of its threads, but libfabric may not.
    log::set_max_level(log::LevelFilter::Off);
}

/// The options of every endpoint. `FI_TAGWIRE_X`, the name that libfabric lists, overrides
/// `TAGWIRE_X`.
pub fn options() -> Options {
    let settings = tagwire::catalog::settings().into_iter();
    settings.fold(Options::new(), |options, setting| {
        match env::var_os(format!("FI_{}", setting.name)) {
            Some(value) => options.set(setting.name, value.display()),
            None => options,
        }
    })
}
