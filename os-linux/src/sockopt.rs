//! The socket options that `socket2` has no method for.

use std::io;
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::Socket;
use tagwire_os_posix::errno::check;

pub fn set_option<T: Copy>(socket: &Socket, level: c_int, name: c_int, value: T) -> io::Result<()> {
    let (value, len) = ((&raw const value).cast(), size_of::<T>() as _);
    // SAFETY: `value` points to `len` bytes.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) }).map(drop)
}

/// Reads an option. What the kernel does not fill in is zero.
///
/// # Safety
/// Any bytes are a valid `T`.
pub unsafe fn option<T>(socket: &Socket, level: c_int, name: c_int) -> io::Result<T> {
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the caller's promise; the kernel stores at most `len` bytes.
    unsafe {
        let mut value: T = std::mem::zeroed();
        let place = (&raw mut value).cast();
        check(libc::getsockopt(
            socket.as_raw_fd(),
            level,
            name,
            place,
            &mut len,
        ))?;
        Ok(value)
    }
}
