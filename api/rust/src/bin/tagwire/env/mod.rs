//! `tagwire env`: the shell settings that make an MPI run on tagwire.

mod check;
mod choices;
mod mpi;
mod rank;
mod shell;
mod undo;

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use tagwire::raw::error;
use tagwire::{Options, Result, catalog};

use self::choices::{Reach, Route, Setting};
use self::mpi::{Family, Mpi};
use self::shell::Shell;
use crate::output;

const PROVIDER: &str = "libtagwire-fi.so";
const PML: &str = "mca_pml_tagwire.so";

#[derive(clap::Args)]
pub struct Arguments {
    /// The MPI's mpiexec, or the folder that it is installed in [default: the mpiexec on PATH]
    #[arg(long, value_name = "MPIEXEC")]
    mpi: Option<PathBuf>,
    /// Send everything through tagwire, even where the MPI's own shared memory is faster
    #[arg(long)]
    everywhere: bool,
    /// How the MPI reaches tagwire [default: the PML if it was built for this Open MPI]
    #[arg(long, ignore_case = true)]
    route: Option<RouteName>,
    /// The language to print
    #[arg(long, ignore_case = true, default_value = "sh")]
    shell: Shell,
    /// Print what takes the settings back
    #[arg(long, conflicts_with_all = ["everywhere", "route"])]
    undo: bool,
    /// Run two ranks with the settings, and say which route and device they took
    #[arg(long, conflicts_with_all = ["undo", "shell"])]
    check: bool,
    /// Be one of those ranks
    #[arg(long, hide = true)]
    as_rank: bool,
    /// The folder that holds the provider [default: where `make install` put it]
    #[arg(long, value_name = "FOLDER")]
    provider_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum RouteName {
    /// Our Open MPI component
    Pml,
    /// Our libfabric provider
    Provider,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let now = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect();
    let (original, taking_back) = undo::take_back(&now);
    if arguments.undo {
        if arguments.shell == Shell::Modulefile {
            let advice = "a modulefile needs no --undo: `module unload` takes it back";
            return Err(error!(Invalid, "{advice}"));
        }
        output::print(&arguments.shell.script(&taking_back))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mpi = Mpi::find(arguments.mpi.as_deref())?;
    let settings = |everywhere| settings(arguments, mpi.as_ref(), everywhere, &original);
    let changes = |everywhere| {
        Ok(undo::apply(
            &settings(everywhere)?,
            &original,
            taking_back.clone(),
        ))
    };
    let found = || {
        let advice = "no mpiexec of Open MPI, MPICH, Intel MPI or MVAPICH is on PATH: give --mpi";
        mpi.as_ref().ok_or_else(|| error!(Invalid, "{advice}"))
    };
    if arguments.as_rank {
        rank::main(found()?)?;
    } else if arguments.check {
        output::print(&check::report(found()?, arguments.everywhere, changes)?)?;
    } else if arguments.shell == Shell::Modulefile {
        output::print(&shell::modulefile(&settings(arguments.everywhere)?))?;
    } else {
        output::print(&arguments.shell.script(&changes(arguments.everywhere)?))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn settings(
    arguments: &Arguments,
    mpi: Option<&Mpi>,
    everywhere: bool,
    original: &undo::Variables,
) -> Result<Vec<Setting>> {
    let libraries = crate::installation::libraries()?;
    let provider_dir = arguments.provider_dir.clone();
    let provider_dir = provider_dir.unwrap_or_else(|| libraries.join("libfabric"));
    let provider = folder_of(
        PROVIDER,
        &provider_dir,
        "`make install`, or give --provider-dir",
    );
    let not_open_mpi = || {
        error!(
            Invalid,
            "only Open MPI takes a PML: put its mpiexec on PATH, or give --mpi"
        )
    };
    let family = match (mpi, arguments.route) {
        (Some(mpi), _) => mpi.family,
        (None, Some(RouteName::Pml)) => return Err(not_open_mpi()),
        (None, _) => return Ok(choices::for_any_mpi(&provider?)),
    };
    let pml = match family {
        Family::OpenMpi { major, minor } => {
            let folder = libraries.join(format!("tagwire/openmpi-{major}.{minor}"));
            folder_of(
                PML,
                &folder,
                "`make install-ompi` with this Open MPI's mpicc",
            )
        }
        _ => Err(not_open_mpi()),
    };
    let route = match (arguments.route, pml) {
        (Some(RouteName::Provider), _) | (None, Err(_))
            if mpi.is_some_and(Mpi::lacks_libfabric) =>
        {
            let remedy = match family {
                Family::OpenMpi { .. } => "run `make install-ompi` with its mpicc",
                _ => "use one that was configured --with-device=ch4:ofi",
            };
            return Err(error!(
                Unsupported,
                "this {family} was built without libfabric: {remedy}"
            ));
        }
        (Some(RouteName::Provider), _) | (None, Err(_)) => Route::Provider(provider?),
        (_, pml) => Route::Pml {
            folder: pml?,
            provider: match arguments.provider_dir {
                Some(_) => Some(provider?),
                None => provider.ok(),
            },
        },
    };
    let reach = match everywhere {
        true => Reach::Everywhere,
        false if has_card()? => Reach::Card,
        false => Reach::Sockets,
    };
    Ok(choices::for_mpi(family, &route, reach, original))
}

/// Whether a card that endpoints take by default is usable on this host.
fn has_card() -> Result<bool> {
    let settings = Options::new().settings()?;
    let mut cards = ["hfi1", "verbs"].into_iter().filter_map(catalog::device);
    Ok(cards.any(|card| card.probe(&settings).is_ok()))
}

/// The folder, if it holds `library`, as a search path needs it.
fn folder_of(library: &str, folder: &Path, remedy: &str) -> Result<String> {
    let found = folder.canonicalize().ok();
    let Some(found) = found.filter(|found| found.join(library).is_file()) else {
        let folder = folder.display();
        return Err(error!(Invalid, "{folder} has no {library}: run {remedy}"));
    };
    let text = found.to_str().filter(|text| !text.contains([':', '\n']));
    text.map(String::from).ok_or_else(|| {
        error!(
            Invalid,
            "a search path cannot hold {found:?}: install under a plainer name"
        )
    })
}
