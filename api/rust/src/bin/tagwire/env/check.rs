//! `tagwire env --check`: runs a job of two ranks, and reads from their log how they talked.

use std::collections::BTreeSet;
use std::env;
use std::process::{Command, Stdio};

use tagwire::Result;
use tagwire::raw::error;
use tagwire_os_posix::errno::OrExplain;

use super::mpi::{Family, Mpi};
use super::rank::EXCHANGED;
use super::undo::Changes;

/// Launchers end a job that outlasts this many seconds.
const DEADLINE: &str = "60";

/// `changes` gives the settings, with or without `--everywhere`.
pub fn report(
    mpi: &Mpi,
    everywhere: bool,
    changes: impl Fn(bool) -> Result<Changes>,
) -> Result<String> {
    let heading = format!("MPI: {} ({})\n", mpi.family, mpi.launcher.display());
    if let Some(route) = run(mpi, &changes(everywhere)?)? {
        return Ok(format!("{heading}Within a host: {route}\n"));
    }
    // The MPI has kept to its own shared memory, which says nothing of its route to other hosts.
    if !everywhere && let Some(route) = run(mpi, &changes(true)?)? {
        let own = "Within a host: the MPI's own shared memory";
        return Ok(format!("{heading}{own}\nWith --everywhere: {route}\n"));
    }
    Err(error!(
        Invalid,
        "the job ran, but not through tagwire: was this MPI built with libfabric?"
    ))
}

/// The route and the device of the job's messages, or `None` if they did not go through tagwire.
fn run(mpi: &Mpi, changes: &Changes) -> Result<Option<String>> {
    let mut job = Command::new(&mpi.launcher);
    for (name, value) in changes {
        match value {
            Some(value) => job.env(name, value),
            None => job.env_remove(name),
        };
    }
    if let Family::OpenMpi { .. } = mpi.family {
        job.arg("--oversubscribe");
    }
    let command = env::current_exe().or_explain("find this command")?;
    // Open MPI 4 would refuse `-x` beside a user's own list of variables to pass on.
    let ended = (job
        .args(["-n", "2", "env", "TAGWIRE_LOG=info"])
        .arg(command))
    .args(["env", "--as-rank", "--mpi"])
    .arg(&mpi.launcher)
    .envs([
        ("MPIEXEC_TIMEOUT", DEADLINE),
        ("I_MPI_JOB_TIMEOUT", DEADLINE),
    ])
    .stdin(Stdio::null())
    .output()
    .or_explain("start the launcher")?;
    let log = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    if !ended.status.success() || log.matches(EXCHANGED).count() != 2 {
        // An error's text has a limit, which a launcher's complaints soon pass.
        crate::output::complain(format_args!("the job printed:\n{log}"));
        return Err(error!(
            Invalid,
            "a job of two ranks failed ({})", ended.status
        ));
    }
    let devices: BTreeSet<_> = (log.lines())
        .filter_map(|line| {
            line.split_once("connected to peer ")?
                .1
                .split_once(" over ")
        })
        .map(|(_, device)| device.trim())
        .filter(|device| *device != "self")
        .collect();
    let route = match log.contains("messages take the PML") {
        true => "the PML",
        false => "the libfabric provider",
    };
    let devices = Vec::from_iter(devices).join(" and ");
    Ok((!devices.is_empty()).then(|| format!("{route}, over {devices}")))
}
