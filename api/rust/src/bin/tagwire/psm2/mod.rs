//! `tagwire psm2`: runs a command with our libpsm2.

mod stand_in;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, io};

use tagwire::Result;
use tagwire::raw::error;

use crate::output;

const LIBRARY: &str = "libpsm2.so.2";
const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder that holds the library [default: where `make install` put it]
    #[arg(long, value_name = "FOLDER")]
    library_dir: Option<PathBuf>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Returns only if the command does not start.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let folder = match &arguments.library_dir {
        Some(folder) => folder.clone(),
        None => crate::installation::libraries()?.join("tagwire"),
    };
    let mut search_path = checked(&folder)?;
    // An empty item would stand for the current folder.
    if let Some(theirs) = env::var_os(SEARCH_PATH).filter(|list| !list.is_empty()) {
        search_path.extend([":".into(), theirs]);
    }
    stand_in::provide()?;
    let program = &arguments.command[0];
    let cause = Command::new(program)
        .args(&arguments.command[1..])
        .env(SEARCH_PATH, search_path)
        .exec();
    output::complain(format_args!("cannot start {}: {cause}", program.display()));
    let is_missing = cause.kind() == io::ErrorKind::NotFound;
    Ok(ExitCode::from(if is_missing { 127 } else { 126 }))
}

/// The folder as the loader needs it. One that the loader misread would leave the command with the
/// system's library, unnoticed.
fn checked(folder: &Path) -> Result<OsString> {
    let found = folder.canonicalize().ok();
    let Some(found) = found.filter(|found| found.join(LIBRARY).is_file()) else {
        let folder = folder.display();
        return Err(error!(
            Invalid,
            "{folder} has no {LIBRARY}: run `make install`, or give --library-dir"
        ));
    };
    if found.to_string_lossy().contains([':', ';', '$']) {
        return Err(error!(
            Invalid,
            "{SEARCH_PATH} cannot hold {found:?}: install under a plainer name"
        ));
    }
    Ok(found.into())
}
