//! `tagwire env`, with scripts in place of the launchers. `tests/clients/ompi` has the real ones.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::harness::{Finish, Outcome, TAGWIRE, program};

const VERSIONS: &[(&str, &str)] = &[
    ("ompi4", "mpiexec (OpenRTE) 4.1.4"),
    ("ompi5", "mpiexec (Open MPI) 5.0.11"),
    ("mpich", "HYDRA build details:"),
    (
        "intel",
        "Intel(R) MPI Library for Linux* OS, Version 2021.19",
    ),
    ("other", "Some MPI 1.0"),
];

/// An installation with a PML for Open MPI 4.1 alone, and a folder for each MPI.
struct Site(PathBuf);

impl Site {
    fn new(name: &str) -> Self {
        let name = format!("env {name}, it's $HOME!-{}", std::process::id());
        let site = Self(PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name));
        site.write("lib/libfabric/libtagwire-fi.so", "");
        site.write("lib/tagwire/openmpi-4.1/mca_pml_tagwire.so", "");
        for (mpi, version) in VERSIONS {
            site.write(
                &format!("{mpi}/bin/mpiexec"),
                &format!("#!/bin/sh\necho '{version}'\n"),
            );
        }
        fs::create_dir_all(site.0.join("bin")).unwrap();
        fs::hard_link(TAGWIRE, site.0.join("bin/tagwire")).unwrap();
        site
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // Another test's child would inherit a descriptor of ours, and so keep the script busy.
        let mut writer = program("/bin/sh");
        writer
            .args(["-c", r#"printf %s "$1" >"$0""#])
            .arg(&path)
            .arg(text)
            .finish()
            .success();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn path(&self, folder: &str) -> String {
        self.0
            .join(folder)
            .canonicalize()
            .unwrap()
            .to_str()
            .unwrap()
            .into()
    }

    /// In `script`, `apply` evaluates what `tagwire env` prints. No MPI is on `PATH` at first.
    fn shell(&self, script: &str) -> Outcome {
        let prelude =
            r#"set -e; export PATH=bin; apply() { text=$(tagwire env "$@"); eval "$text"; };"#;
        let mut shell = program("/bin/sh");
        shell.env_clear().current_dir(&self.0);
        shell.args(["-c", &format!("{prelude} {script}")]).finish()
    }

    fn variables_after(&self, script: &str) -> BTreeMap<String, String> {
        let all = self.shell(&format!("{script}; /usr/bin/env")).success();
        let pairs = all.lines().filter_map(|line| line.split_once('='));
        let pairs = pairs.filter(|(name, _)| !["PWD", "PATH", "SHLVL", "_"].contains(name));
        pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn open_mpi_gets_the_pml_only_if_it_was_built_for_its_series() {
    let site = Site::new("series");
    let set = site.variables_after("PATH=ompi4/bin:bin; apply");
    assert_eq!(set["OMPI_MCA_pml"], "tagwire");
    let folder = site.path("lib/tagwire/openmpi-4.1");
    assert_eq!(
        set["OMPI_MCA_mca_base_component_path"],
        folder + ":SYSTEM_DEFAULT:USER_DEFAULT"
    );
    assert!(
        !set.contains_key("OMPI_MCA_mca_base_env_list"),
        "it bars -x"
    );
    assert!(!set.contains_key("MPIR_CVAR_CH4_NETMOD"));
    for options in ["--mpi ompi5", "--mpi ompi4/bin/mpiexec --route Provider"] {
        let set = site.variables_after(&format!("apply {options}"));
        assert_eq!([&set["OMPI_MCA_pml"], &set["OMPI_MCA_mtl"]], ["cm", "ofi"]);
    }
    site.shell("apply --mpi ompi5 --route pml")
        .fails_with(1, "make install-ompi");
}

#[test]
fn other_mpis_keep_their_shared_memory_unless_told_otherwise() {
    let site = Site::new("others");
    let set = site.variables_after("apply --mpi mpich");
    let names = [
        "FI_PROVIDER",
        "FI_PROVIDER_PATH",
        "MPIR_CVAR_CH4_NETMOD",
        "_TAGWIRE_ENV",
    ];
    assert_eq!(Vec::from_iter(set.keys()), names);
    assert_eq!(
        site.variables_after("apply --mpi mpich --everywhere")["MPIR_CVAR_NOLOCAL"],
        "1"
    );
    assert_eq!(
        site.variables_after("apply --mpi intel")["I_MPI_FABRICS"],
        "shm:ofi"
    );
    assert_eq!(
        site.variables_after("apply --mpi intel --everywhere")["I_MPI_FABRICS"],
        "ofi"
    );
}

#[test]
fn without_a_known_mpi_it_prints_the_settings_for_any() {
    let site = Site::new("none");
    let folder = site.path("lib/libfabric").replace('\'', r"'\''");
    let expected = format!(
        "export FI_PROVIDER_PATH='{folder}'
export OMPI_MCA_mca_base_env_list='FI_PROVIDER_PATH;FI_PROVIDER'
export FI_PROVIDER='tagwire'
export OMPI_MCA_pml='cm'
export OMPI_MCA_mtl='ofi'
export OMPI_MCA_btl='self,ofi'
export OMPI_MCA_mtl_ofi_provider_include='tagwire'
export OMPI_MCA_btl_ofi_provider_include='tagwire'
export OMPI_MCA_opal_common_ofi_provider_include='tagwire'
export MPIR_CVAR_CH4_NETMOD='ofi'
export MPIR_CVAR_NOLOCAL='1'
"
    );
    assert_eq!(site.shell("tagwire env").success(), expected);
    assert_eq!(
        site.shell("PATH=other/bin:bin; tagwire env").success(),
        expected
    );
}

#[test]
fn each_run_replaces_the_last_and_undo_restores_the_users_values() {
    let site = Site::new("undo");
    let own = "export OMPI_MCA_pml=ob1 FI_PROVIDER_PATH=/own OMPI_MCA_mca_base_env_list=HOME";
    let choices = [
        "",
        "--mpi ompi4",
        "--mpi ompi5 --everywhere",
        "--mpi mpich --everywhere",
    ];
    for user in [":", own] {
        for last in choices {
            let alone = site.variables_after(&format!("{user}; apply {last}"));
            for first in choices {
                let both = format!("{user}; apply {first}; apply {last}");
                assert_eq!(site.variables_after(&both), alone, "{both}");
            }
            let undone = site.variables_after(&format!("{user}; apply {last}; apply --undo"));
            assert_eq!(undone, site.variables_after(user), "{last}");
        }
    }
    let set = site.variables_after(&format!("{own}; apply --mpi ompi4"));
    assert_eq!(
        set["FI_PROVIDER_PATH"],
        site.path("lib/libfabric") + ":/own"
    );
    assert_eq!(
        set["OMPI_MCA_mca_base_env_list"],
        "FI_PROVIDER_PATH;FI_PROVIDER;HOME"
    );
}

#[test]
fn undo_keeps_what_the_user_has_set_since() {
    let site = Site::new("since");
    let since = "FI_PROVIDER=tcp FI_PROVIDER_PATH=/new:$FI_PROVIDER_PATH";
    let left = site.variables_after(&format!("apply --mpi mpich; {since}; apply --undo"));
    assert_eq!(Vec::from_iter(left.values()), ["tcp", "/new"]);
    let name = "OMPI_MCA_mca_base_component_path";
    let left = site.variables_after(&format!(
        "apply --mpi ompi4; {name}=/new:${name}; apply --undo"
    ));
    assert_eq!(left[name], "/new:SYSTEM_DEFAULT:USER_DEFAULT");
}

#[test]
fn settings_that_only_look_like_ours_are_left_alone() {
    let site = Site::new("alike");
    let own =
        "export FI_PROVIDER_PATH=/own OMPI_MCA_mca_base_env_list='FI_PROVIDER_PATH;FI_PROVIDER'";
    let undone = site.variables_after(&format!("{own}; apply --mpi mpich; apply --undo"));
    assert_eq!(undone, site.variables_after(own));
}

#[test]
fn an_mpi_without_libfabric_gets_no_settings() {
    let site = Site::new("lacking");
    site.write(
        "ompi5/bin/ompi_info",
        "#!/bin/sh\necho mca:mtl:psm2:version:1\n",
    );
    let hydra = "#!/bin/sh\necho \"HYDRA '--with-device=ch4:ucx' '--prefix=/profile'\"\n";
    site.write("mpich/bin/mpiexec", hydra);
    for mpi in ["ompi5", "mpich"] {
        site.shell(&format!("tagwire env --mpi {mpi}"))
            .fails_with(1, "built without libfabric");
    }
}

#[test]
fn bad_input_is_named() {
    let site = Site::new("bad");
    for (options, cause) in [
        (
            "--mpi nowhere",
            "\"nowhere\" is neither an mpiexec nor a folder",
        ),
        ("--mpi other", "its version is \"Some MPI 1.0\""),
        ("--mpi mpich --route pml", "only Open MPI takes a PML"),
        ("--provider-dir /", "/ has no libtagwire-fi.so"),
        ("--undo --shell modulefile", "module unload"),
        ("--check", "no mpiexec"),
        ("--check --mpi mpich", "a job of two ranks failed"),
    ] {
        site.shell(&format!("tagwire env {options}"))
            .fails_with(1, cause);
    }
}
