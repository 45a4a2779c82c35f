//! Which CPUs a thread runs on. Nothing here is called unless the user asks for it.

use std::{io, mem};

use tagwire_os_posix::errno::check;

/// Eight times the C library's set, which is too small for the largest machines.
type Mask = [libc::c_ulong; MAX_CPUS / BITS];
const MAX_CPUS: usize = 8192;
const BITS: usize = libc::c_ulong::BITS as usize;

/// The CPUs on which the calling thread may run, in order.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mut mask: Mask = [0; _];
    // SAFETY: the size is that of `mask`.
    check(unsafe {
        libc::sched_getaffinity(0, mem::size_of_val(&mask), mask.as_mut_ptr().cast())
    })?;
    let allowed = |cpu: &usize| mask[cpu / BITS] >> (cpu % BITS) & 1 != 0;
    Ok((0..MAX_CPUS).filter(allowed).collect())
}

/// Confines the calling thread to `cpus`. It does not allocate, so it may follow a fork.
pub fn pin_this_thread(cpus: &[usize]) -> io::Result<()> {
    let mut mask: Mask = [0; _];
    for cpu in cpus {
        let word = mask.get_mut(cpu / BITS);
        *word.ok_or(io::ErrorKind::InvalidInput)? |= 1 << (cpu % BITS);
    }
    // SAFETY: the size is that of `mask`.
    check(unsafe { libc::sched_setaffinity(0, mem::size_of_val(&mask), mask.as_ptr().cast()) })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_is_pinned_alone() {
        let before = allowed_cpus().unwrap();
        let last = [*before.last().unwrap()];
        let pinned =
            std::thread::spawn(move || pin_this_thread(&last).and_then(|()| allowed_cpus()));
        assert_eq!(pinned.join().unwrap().unwrap(), last);
        assert_eq!(allowed_cpus().unwrap(), before);
        assert!(pin_this_thread(&[MAX_CPUS]).is_err());
    }
}
