//! What a job needs from whatever started it.

use std::env;
use std::os::fd::RawFd;

use tagwire_core::settings::Settings;
use tagwire_core::{Result, error};

use super::pmi::Pmi;
use super::pmix::Pmix;

/// Where launchers that we cannot talk to say how many ranks they started, and the remedy.
const UNSERVED: [(&str, &str); 3] = [
    ("PMI_SIZE", "use a launcher that serves PMI-1 or PMIx"),
    ("OMPI_COMM_WORLD_SIZE", "use Open MPI 4 or later"),
    ("SLURM_STEP_NUM_TASKS", "use srun --mpi=pmi2 or --mpi=pmix"),
];

/// A rank's place in its job.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
}

impl Place {
    pub const ALONE: Self = Self { rank: 0, size: 1 };

    pub fn new(rank: usize, size: usize) -> Result<Self> {
        if rank >= size {
            return Err(error!(
                Protocol,
                "the launcher calls this process rank {rank} of {size}"
            ));
        }
        Ok(Self { rank, size })
    }
}

/// A client of a launcher.
pub trait Launcher: Send {
    fn place(&self) -> Place;

    /// Offers this rank's address, which the others can look up after the next barrier.
    /// Each `Job` of a process has its own `suffix` for the key, since a key is written once.
    fn publish(&mut self, suffix: &str, address: &str) -> Result<()>;

    fn look_up(&mut self, suffix: &str, rank: usize) -> Result<String>;

    /// Enters a barrier, and returns a descriptor that becomes readable once it is over.
    fn enter_barrier(&mut self) -> Result<RawFd>;

    /// Waits for the barrier's outcome.
    fn leave_barrier(&mut self) -> Result<()>;

    /// Says that this rank is ending in good order.
    fn finish(&mut self) -> Result<()>;

    /// Whether the job is meant to outlive a rank that fails.
    fn keeps_going(&self) -> bool {
        false
    }

    /// Asks for every rank to be ended, and for the job to have this status.
    fn abort(&mut self, status: u8) -> Result<()>;
}

/// Whether a launcher started this process, even one that we cannot talk to.
pub fn is_present() -> bool {
    let signs = ["PMI_FD", "PMI_PORT", "PMIX_NAMESPACE"];
    signs.iter().any(|name| variable(name).is_some()) || check_alone().is_err()
}

/// Connects to the launcher that started this process, if any.
///
/// A launcher that runs inside another's job passes the outer one's variables on. `PMI_FD` is then
/// told from a leftover by its socket, which the PMIx launchers do not pass on.
pub fn connect(settings: &Settings) -> Result<Option<Box<dyn Launcher>>> {
    let serves_pmix = variable("PMIX_NAMESPACE").is_some();
    let under_open_mpi = serves_pmix && variable("OMPI_COMM_WORLD_SIZE").is_some();
    let port = variable("PMI_PORT").filter(|_| !under_open_mpi);
    if variable("PMI_FD").is_some() && (Pmi::is_inherited() || !serves_pmix && port.is_none()) {
        return Ok(Some(Box::new(Pmi::inherit()?)));
    }
    if let Some(port) = port {
        return Ok(Some(Box::new(Pmi::connect(&port)?)));
    }
    if serves_pmix {
        return Ok(Some(Box::new(Pmix::load(settings)?)));
    }
    check_alone().map(|()| None)
}

/// Many jobs of one, each taking itself for the whole, would give wrong answers quietly.
fn check_alone() -> Result<()> {
    for (name, remedy) in UNSERVED {
        if let Ok(ranks @ 2..) = number(name) {
            return Err(error!(
                Unsupported,
                "{name} says that this is one of {ranks} ranks, but their launcher offers no way \
                 to find the others: {remedy}"
            ));
        }
    }
    Ok(())
}

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

/// A number that the launcher left in the environment.
pub fn number(name: &str) -> Result<usize> {
    let text = variable(name).ok_or_else(|| error!(Invalid, "the launcher did not set {name}"))?;
    let number = text.trim().parse();
    number.map_err(|_| error!(Invalid, "{name}={text:?} is not a whole number"))
}
