//! What endpoints need from the system in order to share a context.

use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};

use tagwire_core::Result;
use tagwire_core::mmio::{Dma, Region};
use tagwire_devices::hfi1::{Lock, MOST_SHARERS, Turn};
use tagwire_os_posix::errno::explain;

/// Where launchers say how many ranks they have put on a host.
const RANKS_HERE: [&str; 4] = [
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
];

/// The fewest endpoints for each of so many `contexts` that let every rank of this host have one.
pub(super) fn sharers_for(contexts: u32, variable: impl Fn(&str) -> Option<String>) -> u8 {
    // Slurm lists all hosts, as in `48(x3),20`, and we go by the fullest.
    let most = |list: String| {
        let count = |item: &str| item.split('(').next()?.trim().parse::<u32>().ok();
        list.split(',').filter_map(count).max()
    };
    let ranks = RANKS_HERE.iter().find_map(|name| most(variable(name)?));
    (ranks.unwrap_or(1).div_ceil(contexts.max(1))).clamp(1, MOST_SHARERS as u32) as u8
}

#[repr(C)]
struct Page {
    mutex: libc::pthread_mutex_t,
    is_ready: AtomicBool,
}

/// A robust mutex, in a page that starts as zeros. No one ever sleeps on it, which the kernel would
/// refuse in a device's memory.
pub(super) struct Mutex(Region<Dma>);

impl Mutex {
    /// `page` is a whole page. Only one process at a time has `is_first`, and the first to come does.
    pub fn new(page: Region<Dma>, is_first: bool) -> Result<Self> {
        let (this, mut kind) = (Self(page), MaybeUninit::uninit());
        if !is_first || this.is_ready().load(Ordering::Acquire) {
            return Ok(this);
        }
        // SAFETY: no one uses the mutex until it is ready.
        let code = unsafe {
            libc::pthread_mutexattr_init(kind.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(kind.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(kind.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(this.raw(), kind.as_ptr())
        };
        if code != 0 {
            let cause = io::Error::from_raw_os_error(code);
            return Err(explain("make the lock of a shared hfi1 context", cause));
        }
        this.is_ready().store(true, Ordering::Release);
        Ok(this)
    }

    fn raw(&self) -> *mut libc::pthread_mutex_t {
        self.0.span().start.cast()
    }

    fn is_ready(&self) -> &AtomicBool {
        // SAFETY: the page holds the structure, and is mapped while `self` lives.
        unsafe { &(*self.0.span().start.cast::<Page>()).is_ready }
    }
}

impl Lock for Mutex {
    fn try_lock(&self) -> Option<Turn> {
        self.is_ready().load(Ordering::Acquire).then_some(())?;
        // SAFETY: the mutex is ready, and is marked consistent only by its holder.
        unsafe {
            match libc::pthread_mutex_trylock(self.raw()) {
                0 => Some(Turn::Free),
                libc::EOWNERDEAD => {
                    libc::pthread_mutex_consistent(self.raw());
                    Some(Turn::Abandoned)
                }
                _ => None,
            }
        }
    }

    fn unlock(&self) {
        // SAFETY: a robust mutex refuses anyone but its holder.
        unsafe { libc::pthread_mutex_unlock(self.raw()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contexts_are_shared_only_as_far_as_the_ranks_of_a_host_need() {
        for (name, value, sharers) in [
            ("PATH", "96", 1),
            ("MPI_LOCALNRANKS", "48", 1),
            ("MPI_LOCALNRANKS", " 49\r\n", 2),
            ("MPI_LOCALNRANKS", "many", 1),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", "1000", 8),
            ("SLURM_STEP_TASKS_PER_NODE", "20,97(x200),96", 3),
        ] {
            let variable = |asked: &str| (asked == name).then(|| value.into());
            assert_eq!(sharers_for(48, variable), sharers, "{name}={value}");
        }
    }
}
