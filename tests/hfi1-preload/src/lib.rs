//! Under `LD_PRELOAD`, makes the hfi1 model appear as `/dev/hfi1_N` and in sysfs, so that a
//! program which knows nothing of the model runs on it. `TAGWIRE_HFI1_MODEL` shapes the card.
//!
//! Each function here replaces the C library's, whose contract its caller keeps. Those that are
//! variadic in C get their last argument in the same register on the targets below.

#![cfg(all(
    target_os = "linux",
    any(
        target_arch = "x86_64",
        target_arch = "aarch64",
        target_arch = "riscv64"
    )
))]

mod files;

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::io;

use tagwire_devices::hfi1::model::Card;
use tagwire_os_linux::hfi1::Node;

use self::files::File;

/// Reports a failure as C does.
fn answer(result: io::Result<c_int>) -> c_int {
    result.unwrap_or_else(|cause| {
        // SAFETY: every thread has an `errno`.
        unsafe { *libc::__errno_location() = cause.raw_os_error().unwrap_or(libc::EIO) };
        -1
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        match File::named(CStr::from_ptr(path)) {
            Some(file) => answer(file.open()),
            None => libc::openat(libc::AT_FDCWD, path, flags, mode),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the same contract.
    unsafe { open(path, flags, mode) }
}

/// What `open` becomes under `_FORTIFY_SOURCE`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __open_2(path: *const c_char, flags: c_int) -> c_int {
    // SAFETY: the same contract.
    unsafe { open(path, flags, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let stand_in = File::named(CStr::from_ptr(path)).map(|file| file.look_alike());
        libc::fstatat(
            libc::AT_FDCWD,
            stand_in.map_or(path, CStr::as_ptr),
            status,
            0,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    files::forget(descriptor);
    // SAFETY: the caller's contract.
    unsafe { libc::syscall(libc::SYS_close, descriptor) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: *mut u8) -> c_int {
    // SAFETY: the caller's contract, by which the request gives the argument's size.
    unsafe {
        let Some(node) = files::node(descriptor) else {
            return libc::syscall(libc::SYS_ioctl, descriptor, request, argument) as c_int;
        };
        let argument = match Card::argument_size(request as u32) {
            len if len == 0 || argument.is_null() => &mut [],
            len => std::slice::from_raw_parts_mut(argument, len),
        };
        answer(node.ioctl(request as u32, argument).map(|()| 0))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    start: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> *mut c_void {
    let backing = match files::node(descriptor) {
        None => Ok((descriptor, offset, flags)),
        Some(_) if flags & libc::MAP_SHARED == 0 => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        // The model's memory need not be locked, and an ordinary user may not be able to.
        Some(node) => node
            .backing(offset as u64, len, protection)
            .map(|(memory, offset)| (memory, offset, flags & !libc::MAP_LOCKED)),
    };
    let mapped = match backing {
        // SAFETY: the caller's contract.
        Ok((file, offset, flags)) => unsafe {
            let [protection, flags, file] = [protection, flags, file].map(i64::from);
            libc::syscall(libc::SYS_mmap, start, len, protection, flags, file, offset)
        },
        Err(cause) => answer(Err(cause)).into(),
    };
    mapped as *mut c_void
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    start: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> *mut c_void {
    // SAFETY: the same contract.
    unsafe { mmap(start, len, protection, flags, descriptor, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn poll(members: *mut libc::pollfd, count: libc::nfds_t, millis: c_int) -> c_int {
    let timeout = libc::timespec {
        tv_sec: (millis / 1000).into(),
        tv_nsec: (millis % 1000 * 1_000_000).into(),
    };
    let timeout = if millis < 0 {
        std::ptr::null()
    } else {
        &timeout
    };
    // SAFETY: the same contract.
    unsafe { ppoll(members, count, timeout, std::ptr::null()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ppoll(
    members: *mut libc::pollfd,
    count: libc::nfds_t,
    timeout: *const libc::timespec,
    signals: *const libc::sigset_t,
) -> c_int {
    // SAFETY: the caller's contract, by which there are `count` members.
    unsafe {
        for index in 0..count as usize {
            let member = &mut *members.add(index);
            if files::node(member.fd).is_some_and(|node| node.poll()) {
                (0..count as usize).for_each(|other| (*members.add(other)).revents = 0);
                (*members.add(index)).revents = libc::POLLIN;
                return 1;
            }
        }
        // The kernel changes the timeout, and its set of signals is one word.
        let mut left = timeout.as_ref().copied();
        let left = left
            .as_mut()
            .map_or(std::ptr::null_mut(), std::ptr::from_mut);
        libc::syscall(
            libc::SYS_ppoll,
            members,
            count,
            left,
            signals,
            size_of::<u64>(),
        ) as c_int
    }
}
