//! Hears of the process's exit from the C library.

use std::ptr::null_mut;

use tagwire_core::{Result, error};

use super::session::take_leave;

/// Has `take_leave` called when the process exits.
pub fn watch() -> Result<()> {
    match register() {
        0 => Ok(()),
        _ => Err(error!(Exhausted, "cannot register an exit handler")),
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn register() -> libc::c_int {
    use libc::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        take_leave(status as u8);
    }

    // SAFETY: all zeros is a `Dl_info`, whose name `dladdr` points at a C string. The handler stays
    // valid, since the library that holds it, if it is in one, is first marked as never to unload.
    unsafe {
        let mut holder: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(handler as *const c_void, &mut holder) != 0 {
            let keep = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(holder.dli_fname, keep);
        }
        on_exit(handler, null_mut())
    }
}

/// Other C libraries do not tell a handler the status, which leaves it to the launcher.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn register() -> libc::c_int {
    extern "C" fn handler() {
        take_leave(0);
    }
    // SAFETY: the C library runs the handler before it unloads the code.
    unsafe { libc::atexit(handler) }
}

/// The launcher may kill us before `exit` gets to this.
pub fn flush_c_streams() {
    // SAFETY: a null stream stands for all of them.
    unsafe { libc::fflush(null_mut()) };
}
