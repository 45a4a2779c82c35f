//! How a job explains itself: to `tagwire inspect`, in warnings of stalls, in a summary at the
//! close, and in traces.
//!
//! | File | Job |
//! |---|---|
//! | `dialect` | The words for peers and tags, which differ between the APIs |
//! | `presence` | Whether a poll means that the program waits |
//! | `board` | An endpoint's last snapshot, where other processes can read it |
//! | `report`, `causes` | A board in words, and what its evidence points to |
//! | `monitor` | The engine's observer, which keeps the board and gives the warnings |
//! | `summary` | The counts, as text or JSON |
//! | `trace` | The engine's tracer, and its file |

mod board;
mod causes;
mod dialect;
mod monitor;
pub(crate) mod presence;
mod report;
mod summary;
pub mod trace;

use std::env;

use tagwire_core::diagnosis::{Observer, Tracer};
use tagwire_core::settings::{Setting, Settings};
use tagwire_core::{Address, Result};

pub use board::{Activity, Board};
pub use dialect::{Dialect, Span, bits_of, counted};
pub use report::Report;
pub use tagwire_core::diagnosis::{Action, Class, Label, LinkPhase, Party, Step};
pub use tagwire_os_posix::stderr::{print, print_folded, set_rank};

pub(crate) static SETTINGS: &[&Setting] = &[
    &summary::STATS,
    &summary::STATS_FILE,
    &monitor::STALL_WARNING,
    &monitor::INSPECT,
    &trace::TRACE,
    &trace::TRACE_SIZE,
];

/// Where launchers say which rank a process is. An MPI's own come first, as it may run inside Slurm.
const RANK_VARIABLES: [&str; 5] = [
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMI_ID",
    "PMIX_RANK",
    "SLURM_PROCID",
];

/// Takes the launcher's word for this process's rank, unless the API knows better.
pub(crate) fn guess_rank() {
    let read = |name: &&str| env::var(name).ok()?.trim().parse().ok();
    if tagwire_os_posix::stderr::rank().is_none()
        && let Some(rank) = RANK_VARIABLES.iter().find_map(read)
    {
        set_rank(rank);
    }
}

/// Checks the settings whose kind does not say what they accept.
pub(crate) fn check(settings: &Settings) -> Result<()> {
    summary::Summary::chosen(settings).map(drop)
}

pub(crate) type Equipment = (Box<dyn Observer>, Option<Box<dyn Tracer>>);

/// The observer of the endpoint at `address`, and its tracer if the settings ask for one.
pub(crate) fn equip(settings: &Settings, address: &Address) -> Result<Equipment> {
    let monitor = monitor::Monitor::new(settings, address)?;
    let recorder = trace::Recorder::open(settings, address)?;
    Ok((Box::new(monitor), recorder.map(|it| Box::new(it) as _)))
}
