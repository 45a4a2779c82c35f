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
