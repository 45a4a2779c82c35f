//! Which CPUs a thread runs on. Nothing here is called unless the user asks for it.

use std::io;
use std::ptr::null_mut;

use libc::{P_LWPID, processorid_t};
use tagwire_os_posix::errno::check;

const P_MYID: libc::id_t = -1;
const PBIND_NONE: processorid_t = -1;
const PBIND_QUERY: processorid_t = -2;

/// The CPUs on which the calling thread may run, in order.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mut bound = PBIND_NONE;
    // SAFETY: `bound` is writable.
    check(unsafe { libc::processor_bind(P_LWPID, P_MYID, PBIND_QUERY, &mut bound) })?;
    if let Ok(cpu) = usize::try_from(bound) {
        return Ok(vec![cpu]);
    }
    // SAFETY: `sysconf` has no requirements.
    let highest = check(unsafe { libc::sysconf(libc::_SC_CPUID_MAX) })?;
    let mut cpus = vec![0; highest as usize + 1];
    let mut count = cpus.len() as libc::c_uint;
    // SAFETY: `cpus` has room for `count` entries.
    check(unsafe { libc::pset_info(libc::PS_MYID, null_mut(), &mut count, cpus.as_mut_ptr()) })?;
    cpus.truncate(count as usize);
    cpus.sort_unstable();
    Ok(cpus.into_iter().map(|cpu| cpu as usize).collect())
}

/// Confines the calling thread to the first of `cpus`, since only an administrator can make a set
/// of them. It does not allocate, so it may follow a fork.
pub fn pin_this_thread(cpus: &[usize]) -> io::Result<()> {
    let first = cpus.first().and_then(|cpu| (*cpu).try_into().ok());
    let cpu = first.ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: the earlier binding is not wanted, so its place may be null.
    check(unsafe { libc::processor_bind(P_LWPID, P_MYID, cpu, null_mut()) }).map(drop)
}
