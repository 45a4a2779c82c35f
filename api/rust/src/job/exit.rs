//! Hears of the process's exit from the C library.

#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::thread;
use std::time::{Duration, Instant};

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

/// Sees our last words to the launcher. Once it hears of an abort it kills us before `exit` can
/// flush them, and `mpiexec` drops what it has yet to read.
pub fn hand_over_output() {
    const PATIENCE: Duration = Duration::from_secs(1);
    // SAFETY: a null stream stands for all of them.
    unsafe { libc::fflush(null_mut()) };
    let (start, streams) = (Instant::now(), [libc::STDOUT_FILENO, libc::STDERR_FILENO]);
    while streams.into_iter().any(is_unread_pipe) && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(1));
    }
}

fn is_unread_pipe(descriptor: RawFd) -> bool {
    let mut unread: libc::c_int = 0;
    // SAFETY: all zeros is a `stat`, and each call writes only the value that it is given.
    unsafe {
        let mut file: libc::stat = std::mem::zeroed();
        libc::fstat(descriptor, &mut file) == 0
            && file.st_mode & libc::S_IFMT == libc::S_IFIFO
            && libc::ioctl(descriptor, libc::FIONREAD, &mut unread) == 0
            && unread > 0
    }
}
