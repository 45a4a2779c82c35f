//! What libfabric finds when it loads us.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;

use crate::abi::*;
use crate::calls::fabric;
use crate::info::limits::NAME;
use crate::info::offer;
use crate::{libfabric, settings};

/// The newest interface whose headers we were checked against.
const CHECKED: u32 = version(2, 6);

const PROVIDER: Provider = Provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    fi_version: CHECKED,
    context: [0; 4],
    name: NAME.as_ptr(),
    getinfo: offer::getinfo,
    fabric: fabric::open,
    cleanup,
};

/// libfabric keeps state of its own in the record.
struct Record(UnsafeCell<Provider>);

// SAFETY: we write to it only while loading, when libfabric holds its lock.
unsafe impl Sync for Record {}

static RECORD: Record = Record(UnsafeCell::new(PROVIDER));

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("cargo's version numbers are decimal"),
    }
}

/// The entry point of a libfabric provider.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut Provider {
    let record = RECORD.0.get();
    let loaded = status(|| {
        // SAFETY: the record is static, and libfabric calls `cleanup` before it goes.
        let host = unsafe { libfabric::attach(record) };
        // A request for a version newer than ours would pass us over.
        let fi_version = host.map_or(CHECKED, |host| host.max(CHECKED));
        // SAFETY: libfabric does not have the record yet. This clears what an earlier load left.
        unsafe {
            record.write(Provider {
                fi_version,
                ..PROVIDER
            })
        };
        settings::define();
        tagwire::diagnosis::Dialect::Libfabric.speak();
        Ok(())
    });
    if loaded == 0 {
        record
    } else {
        std::ptr::null_mut()
    }
}

extern "C" fn cleanup() {
    libfabric::detach();
}
