//! Loads libibverbs, the first time that a card needs it.

use std::ffi::c_void;
use std::io;
use std::sync::OnceLock;

use tagwire_core::{Error, Result, error};
use tagwire_devices::verbs::{Functions, Library};

const NAME: &str = "libibverbs.so.1";

/// The library stays loaded, as it and its providers keep state for the whole process.
pub(super) fn load() -> Result<&'static Library> {
    static LOADED: OnceLock<Result<Library>> = OnceLock::new();
    LOADED
        .get_or_init(|| open(NAME))
        .as_ref()
        .map_err(Error::clone)
}

fn open(name: &str) -> Result<Library> {
    // SAFETY: loading libibverbs runs nothing that a program could object to.
    let library = unsafe { libloading::Library::new(name) };
    let library = library.map_err(|cause| error!(Unsupported, "{cause}; install libibverbs"))?;
    // SAFETY: only the address is taken.
    let find = |symbol: &str| unsafe {
        library
            .get::<*mut c_void>(symbol.as_bytes())
            .ok()
            .map(|it| *it)
    };
    // SAFETY: these are its functions, and it is never unloaded.
    let functions = unsafe { Functions::load(find) };
    let functions = functions.map_err(|symbol| error!(Unsupported, "{name} lacks {symbol}"))?;
    std::mem::forget(library);
    let library = Library {
        functions,
        explain: |what, code| {
            super::explain(
                what,
                code.map_or_else(io::Error::last_os_error, io::Error::from_raw_os_error),
            )
        },
        unblock: super::unblock,
    };
    if let Err(error) = library.guard_against_forks() {
        tagwire_core::warn!("{error}; set RDMAV_FORK_SAFE=1 if this process forks");
    }
    Ok(library)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_foreign_library_is_named() {
        let reason = |name| open(name).err().unwrap().to_string();
        assert!(reason("libtagwire-absent.so").ends_with("install libibverbs"));
        assert_eq!(reason("libc.so.6"), "libc.so.6 lacks ibv_get_device_list");
    }
}
