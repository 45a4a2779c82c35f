//! Which ranks this process and its peers are, for what we tell the user.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tagwire::diagnosis::{self, Dialect};

static OWN_JOB: AtomicU32 = AtomicU32::new(0);

#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_introduce(job: u32, rank: u32) {
    OWN_JOB.store(job, Relaxed);
    diagnosis::set_rank(rank);
    Dialect::OpenMpi.speak();
}

/// The rank of a process in `MPI_COMM_WORLD`, unless it belongs to another job.
pub fn rank_of(process: u64) -> Option<u32> {
    ((process >> 32) as u32 == OWN_JOB.load(Relaxed)).then_some(process as u32)
}
