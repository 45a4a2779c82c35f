//! Threads of our own, in a process that is not.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

use tagwire_core::Result;

use crate::errno::OrExplain;

/// Starts a thread that takes no signal, so that the program's handlers run where it expects.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // A new thread starts with the mask of its maker.
    // SAFETY: each set is filled in before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().name(name.into()).spawn(work);
    // SAFETY: the first call filled in `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread.or_explain("start a thread")
}

/// A number that no other living thread of this process has. It is neither 0 nor `usize::MAX`.
///
/// This reads a register, as a call would have every caller save its arguments.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[inline(always)]
pub fn current() -> usize {
    let block;
    // SAFETY: by the ABI, a thread's control block begins with its own address.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) block, options(nostack, pure, readonly, preserves_flags));
    }
    block
}

/// A number that no other living thread of this process has. It is neither 0 nor `usize::MAX`.
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
#[inline(always)]
pub fn current() -> usize {
    // SAFETY: it has no requirements.
    unsafe { libc::pthread_self() as usize }
}

/// Has every running thread of this process pass a full fence. False if the system refuses.
#[cfg(target_os = "linux")]
pub fn fence_all() -> bool {
    // SAFETY: it takes no pointer.
    let run = |command: i32| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 };
    let fence = || run(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    fence() || (run(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) && fence())
}

/// Has every running thread of this process pass a full fence. False if the system refuses.
#[cfg(not(target_os = "linux"))]
pub fn fence_all() -> bool {
    false
}
