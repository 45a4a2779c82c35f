//! `tagwire env`: the shell settings that make MPI choose the libfabric provider.

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use tagwire::Result;
use tagwire::raw::error;
use tagwire_os_posix::errno::OrExplain;

use crate::output;

const PROVIDER: &str = "libtagwire-fi.so";
const SEARCH_PATH: &str = "FI_PROVIDER_PATH";
/// What Open MPI passes to ranks on other hosts, beside its own settings.
const FORWARDED: &str = "OMPI_MCA_mca_base_env_list";

const CHOICES: &[(&str, &str)] = &[
    ("FI_PROVIDER", "tagwire"),
    // Open MPI sends messages through its mtl, and does one-sided operations through a btl.
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_btl", "self,ofi"),
    ("OMPI_MCA_mtl_ofi_provider_include", "tagwire"),
    ("OMPI_MCA_btl_ofi_provider_include", "tagwire"),
    ("OMPI_MCA_opal_common_ofi_provider_include", "tagwire"),
    // MPICH would otherwise keep to its own shared memory within a host.
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder that holds the provider [default: ../lib/libfabric, seen from this command]
    #[arg(long, value_name = "FOLDER")]
    provider_dir: Option<PathBuf>,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let folder = match &arguments.provider_dir {
        Some(folder) => folder.clone(),
        None => env::current_exe()
            .or_explain("find this command")?
            .with_file_name("../lib/libfabric"),
    };
    let current = |name: &str| env::var(name).unwrap_or_default();
    output::print(&script(&checked(&folder)?, current))?;
    Ok(ExitCode::SUCCESS)
}

/// The folder as libfabric's search path needs it.
fn checked(folder: &Path) -> Result<String> {
    let found = folder
        .canonicalize()
        .ok()
        .filter(|folder| folder.join(PROVIDER).is_file());
    let found = found.ok_or_else(|| {
        let folder = folder.display();
        error!(
            Invalid,
            "{folder} has no {PROVIDER}: run `make install`, or give --provider-dir"
        )
    })?;
    let text = found
        .to_str()
        .filter(|text| !text.contains(':'))
        .map(String::from);
    text.ok_or_else(|| {
        error!(
            Invalid,
            "{SEARCH_PATH} cannot hold {found:?}: install under a plainer name"
        )
    })
}

fn script(folder: &str, current: impl Fn(&str) -> String) -> String {
    let lists = [
        (SEARCH_PATH, prepend(&[folder], ":", &current(SEARCH_PATH))),
        (
            FORWARDED,
            prepend(&[SEARCH_PATH, "FI_PROVIDER"], ";", &current(FORWARDED)),
        ),
    ];
    let lists = lists.iter().map(|(name, value)| (*name, value.as_str()));
    let line =
        |(name, value): (&str, &str)| format!("export {name}='{}'\n", value.replace('\'', r"'\''"));
    lists.chain(CHOICES.iter().copied()).map(line).collect()
}

/// Keeps what the user has listed, and changes nothing when it is done twice.
fn prepend(ours: &[&str], separator: &str, list: &str) -> String {
    let theirs = list
        .split(separator)
        .filter(|item| !item.is_empty() && !ours.contains(item));
    ours.iter()
        .copied()
        .chain(theirs)
        .collect::<Vec<_>>()
        .join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_any_folder_ahead_of_the_users_own() {
        let folder = "/it's a $HOME/`x`";
        let script = script(folder, |_| format!("/other:{folder}")) + "printenv FI_PROVIDER_PATH";
        let shell = std::process::Command::new("sh")
            .args(["-c", &script])
            .output()
            .unwrap();
        assert_eq!(
            String::from_utf8_lossy(&shell.stdout),
            format!("{folder}:/other\n")
        );
    }

    #[test]
    fn a_missing_provider_is_named() {
        assert!(
            checked(Path::new("/"))
                .unwrap_err()
                .to_string()
                .contains(PROVIDER)
        );
    }
}
