//! The site file, and what the command gives to those who install it.

use std::fs;

use crate::harness::*;

/// Runs the command with `text` as its site file.
fn with_site(name: &str, text: &str, arguments: &str, variables: &[(&str, &str)]) -> Outcome {
    let folder = Folder::new(name);
    fs::write(folder.join("site.toml"), text).unwrap();
    let mut command = tagwire(arguments);
    command
        .current_dir(&*folder)
        .env("TAGWIRE_CONFIG", "site.toml");
    command.envs(variables.iter().copied()).finish()
}

#[test]
fn it_lies_below_the_environment_and_info_says_which_line_holds() {
    let clean = "# Our cluster\ndevices = [\"shm\", \"tcp\"]\nspin_time = \"0ns\"\nlog = \"warning\"\n\
                 send_budget = \"0.1G\"\neager_limit = 4_096\ninspect = false\n[tcp]\nretries = 3\n";
    let saved_on_windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let shouted = clean
        .replace("spin_time", "TAGWIRE_SPIN_TIME")
        .replace("send_budget", "Send-Budget");
    for text in [clean, &saved_on_windows, &shouted] {
        let outcome = with_site(
            "layers",
            text,
            "info --json",
            &[("TAGWIRE_EAGER_LIMIT", "4M")],
        );
        assert_eq!(outcome.err, "");
        let objects = json_lines(&outcome.success());
        for (name, value, from) in [
            ("DEVICES", "shm,tcp", "site.toml:2"),
            ("SPIN_TIME", "0ns", "site.toml:3"),
            ("SEND_BUDGET", "0.1G", "site.toml:5"),
            ("EAGER_LIMIT", "4M", "environment"),
            ("INSPECT", "false", "site.toml:7"),
            ("TCP_RETRIES", "3", "site.toml:9"),
            ("YIELD_TIME", "500us", "default"),
        ] {
            let row = objects
                .iter()
                .find(|it| it["setting"] == format!("TAGWIRE_{name}"))
                .unwrap();
            assert_eq!((&row["value"], &row["from"]), (&value.into(), &from.into()));
        }
    }
}

#[test]
fn a_job_takes_its_devices() {
    let outcome = with_site(
        "job",
        "devices = 'udp'",
        "bench latency --seconds 0 --json",
        &[],
    );
    assert_eq!(json_lines(&outcome.success())[0]["device"], "udp");
}

#[test]
fn a_mistake_names_the_file_the_line_and_the_setting() {
    for (line, complaint) in [
        (
            "eager_limit = 'lots'",
            "site.toml:2: TAGWIRE_EAGER_LIMIT=\"lots\" is not valid",
        ),
        ("eager_limit = 4M", "site.toml:2: eager_limit: "),
        (
            "devices = 'smh'",
            "site.toml:2: TAGWIRE_DEVICES names \"smh\"",
        ),
        (
            "ports = 'all'",
            "site.toml:2: TAGWIRE_PORTS=\"all\" is not valid",
        ),
        (
            "stats = 'xml'",
            "site.toml:2: TAGWIRE_STATS=\"xml\" is not valid: it takes on, off or json",
        ),
        ("job_key = hunter2", "site.toml:2: job_key: "),
        (
            "job_key = 'hunter2'",
            "site.toml:2: TAGWIRE_JOB_KEY is not valid",
        ),
        (
            "log = 'off'",
            "site.toml:2: TAGWIRE_LOG is also set at site.toml:1",
        ),
    ] {
        let outcome = with_site("mistakes", &format!("LOG = 'warn'\n{line}\n"), "bench", &[]);
        outcome.fails_with(1, complaint);
        assert!(!outcome.err.contains("hunter2"));
    }
    let outcome = with_site("mistakes", "\ndevice = 'shm'", "info", &[]);
    let warning = "site.toml:2: TAGWIRE_DEVICE is not a setting and is ignored; did you mean TAGWIRE_DEVICES?";
    assert!(outcome.err.contains(warning), "{outcome:?}");
    let outcome = tagwire("info")
        .env("TAGWIRE_CONFIG", "/no/such.toml")
        .finish();
    outcome.fails_with(
        1,
        "cannot read the site file /no/such.toml (TAGWIRE_CONFIG)",
    );
}

#[test]
fn the_version_names_the_wire_version() {
    let expected = concat!("tagwire ", env!("CARGO_PKG_VERSION"), " (wire version 1)\n");
    assert_eq!(tagwire("--version").finish().success(), expected);
}

#[test]
fn the_manual_has_each_subcommand_and_its_options() {
    let folder = Folder::new("manual");
    tagwire("manual").arg(&*folder).finish().success();
    for (file, text) in [
        ("man/man1/tagwire.1", "tagwire\\-inspect(1)"),
        ("man/man1/tagwire-run.1", "\\-\\-timeout"),
        ("bash-completion/completions/tagwire", "--watch"),
        ("zsh/site-functions/_tagwire", "--label"),
        ("fish/vendor_completions.d/tagwire.fish", "-l everywhere"),
    ] {
        assert!(
            fs::read_to_string(folder.join(file))
                .unwrap()
                .contains(text),
            "{file}"
        );
    }
}

#[test]
fn several_tasks_with_no_protocol_are_an_error_for_bench() {
    let outcome = tagwire("bench").env("SLURM_STEP_NUM_TASKS", "2").finish();
    outcome.fails_with(1, "use srun --mpi=pmi2 or --mpi=pmix");
}
