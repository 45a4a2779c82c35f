//! Finds out which MPI a launcher belongs to.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt};

use tagwire::Result;
use tagwire::raw::error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    OpenMpi {
        major: u32,
        minor: u32,
    },
    /// Also MVAPICH, which has MPICH's launcher and variables.
    Mpich,
    Intel,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OpenMpi { major, minor } => write!(f, "Open MPI {major}.{minor}"),
            Self::Mpich => f.write_str("MPICH or MVAPICH"),
            Self::Intel => f.write_str("Intel MPI"),
        }
    }
}

pub struct Mpi {
    pub launcher: PathBuf,
    pub family: Family,
    version: String,
}

impl Mpi {
    /// The MPI that `named` stands for, which must be one that we know; else any on `PATH`.
    pub fn find(named: Option<&Path>) -> Result<Option<Self>> {
        let Some(named) = named else {
            return Ok(on_path("mpiexec".as_ref()).and_then(|found| Self::of(found).ok()));
        };
        let nearby = [
            named.join("bin/mpiexec"),
            named.join("mpiexec"),
            named.into(),
        ];
        let launcher = (nearby.into_iter().find(|path| path.is_file()))
            .or_else(|| on_path(named))
            .ok_or_else(|| {
                error!(
                    Invalid,
                    "--mpi: {named:?} is neither an mpiexec nor a folder that holds one"
                )
            })?;
        Self::of(launcher).map(Some)
    }

    fn of(launcher: PathBuf) -> Result<Self> {
        let launcher = std::path::absolute(&launcher).unwrap_or(launcher);
        let answer = Command::new(&launcher)
            .arg("--version")
            .stdin(Stdio::null())
            .output()
            .map_err(|cause| error!(Invalid, "cannot start {launcher:?}: {cause}"))?;
        let version =
            String::from_utf8_lossy(&[answer.stdout, answer.stderr].concat()).into_owned();
        let family = family(&version).ok_or_else(|| {
            let first_line = version.lines().next().unwrap_or_default();
            error!(
                Invalid,
                "{launcher:?} is not of Open MPI, MPICH, Intel MPI or MVAPICH: \
                 its version is {first_line:?}"
            )
        })?;
        Ok(Self {
            launcher,
            family,
            version,
        })
    }

    /// Whether it says that it was built without libfabric, so that choosing that would break it.
    pub fn lacks_libfabric(&self) -> bool {
        let Family::OpenMpi { .. } = self.family else {
            let device = self.version.split("--with-device=").nth(1);
            let device = device.and_then(|rest| rest.split_whitespace().next());
            return device
                .is_some_and(|it| it.contains("ch3") || (it.contains(':') && !it.contains("ofi")));
        };
        let components = Command::new(self.launcher.with_file_name("ompi_info"))
            .arg("--parsable")
            .env_remove("OMPI_MCA_mtl")
            .stdin(Stdio::null())
            .output();
        let listed = components.ok().filter(|answer| answer.status.success());
        listed.is_some_and(|it| !String::from_utf8_lossy(&it.stdout).contains("mca:mtl:ofi:"))
    }
}

fn on_path(name: &Path) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// Reads the answer to `mpiexec --version`.
fn family(version: &str) -> Option<Family> {
    let open_mpi = ["(Open MPI) ", "(OpenRTE) "];
    if let Some((_, number)) = open_mpi.iter().find_map(|name| version.split_once(name)) {
        let mut parts = number.split(|c: char| !c.is_ascii_digit());
        let mut next = || parts.next()?.parse().ok();
        return Some(Family::OpenMpi {
            major: next()?,
            minor: next()?,
        });
    }
    let others = [("Intel(R) MPI", Family::Intel), ("HYDRA", Family::Mpich)];
    let (_, family) = others.iter().find(|(name, _)| version.contains(name))?;
    Some(*family)
}
