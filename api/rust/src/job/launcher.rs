//! What a job needs from whatever started it.

use std::env;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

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
    fn publish(&mut self, address: &str) -> Result<()>;

    fn look_up(&mut self, rank: usize) -> Result<String>;

    /// Enters a barrier, and returns a descriptor that becomes readable once it is over.
    fn enter_barrier(&mut self) -> Result<RawFd>;

    /// Waits for the barrier's outcome.
    fn leave_barrier(&mut self) -> Result<()>;

    /// Says that this rank is ending in good order.
    fn finish(&mut self) -> Result<()>;
}

/// Whether a launcher started this process.
pub fn is_present() -> bool {
    let signs = ["PMI_FD", "PMI_PORT", "PMIX_NAMESPACE"];
    signs.iter().any(|name| variable(name).is_some())
}

/// Two sessions at once would take each other's replies.
static IN_SESSION: AtomicBool = AtomicBool::new(false);

/// The process's one session with its launcher.
pub struct Session(Box<dyn Launcher>);

impl Session {
    /// Opens a session with the launcher that the environment names, if any.
    pub fn open(settings: &Settings) -> Result<Option<Self>> {
        if !is_present() {
            return check_alone().map(|()| None);
        }
        if IN_SESSION.swap(true, Ordering::Acquire) {
            return Err(error!(
                Invalid,
                "this rank has a Job already; open further endpoints with Options"
            ));
        }
        let launcher =
            connect(settings).inspect_err(|_| IN_SESSION.store(false, Ordering::Release));
        Ok(Some(Self(launcher?)))
    }
}

impl Deref for Session {
    type Target = dyn Launcher;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.0
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A rank that leaves without a word has failed, and the launcher stops the rest.
        if !thread::panicking()
            && let Err(error) = self.0.finish()
        {
            log::warn!("{error}");
        }
        IN_SESSION.store(false, Ordering::Release);
    }
}

fn connect(settings: &Settings) -> Result<Box<dyn Launcher>> {
    if let Some(descriptor) = variable("PMI_FD") {
        return Ok(Box::new(Pmi::inherit(&descriptor)?));
    }
    if let Some(port) = variable("PMI_PORT") {
        return Ok(Box::new(Pmi::call(&port)?));
    }
    Ok(Box::new(Pmix::load(settings)?))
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
