//! The `tagwire` command.

#![deny(unsafe_code)]

mod bench;
mod env;
mod info;
mod inspect;
mod installation;
mod manual;
mod output;
#[cfg(target_os = "linux")]
mod psm2;
mod run;
mod trace;

use std::process::ExitCode;
use std::sync::LazyLock;

use clap::{CommandFactory, Parser};

static VERSION: LazyLock<String> = LazyLock::new(|| {
    let (own, wire) = (
        env!("CARGO_PKG_VERSION"),
        tagwire_core::handshake::WIRE_VERSION,
    );
    format!("{own} (wire version {wire})")
});

/// Starts, inspects and measures tagwire jobs.
#[derive(Parser)]
#[command(name = "tagwire", version = VERSION.as_str())]
enum Command {
    /// Start a job on this host
    Run(run::Arguments),
    /// List the devices, usable or why not, and the settings with their values
    Info(info::Arguments),
    /// Show what this user's endpoints on this host wait for, and why
    Inspect(inspect::Arguments),
    /// Merge the traces of a job into one timeline
    Trace(trace::Arguments),
    /// Measure the speed between two ranks
    Bench(bench::Arguments),
    /// Print the shell settings that make MPI run on tagwire
    Env(env::Arguments),
    /// Run a command with tagwire in place of libpsm2
    #[cfg(target_os = "linux")]
    Psm2(psm2::Arguments),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manual(manual::Arguments),
}

/// Users of mpirun type `-np N`. It reads as `-n p`, which is never valid, and only then is it
/// rewritten: after the program's name it is the program's own.
fn parse() -> Command {
    let mut words: Vec<_> = std::env::args_os().collect();
    Command::try_parse_from(&words).unwrap_or_else(|_| {
        let is_run = words.get(1).is_some_and(|word| word == "run");
        if let Some(word) = (words.iter_mut()).find(|it| is_run && (*it == "-np" || *it == "--np"))
        {
            *word = "-n".into();
        }
        Command::parse_from(words)
    })
}

fn main() -> ExitCode {
    let outcome = match parse() {
        Command::Run(arguments) => run::main(&arguments),
        Command::Info(arguments) => info::main(&arguments),
        Command::Inspect(arguments) => inspect::main(&arguments),
        Command::Trace(arguments) => trace::main(&arguments),
        Command::Bench(arguments) => bench::main(&arguments),
        Command::Env(arguments) => env::main(&arguments),
        #[cfg(target_os = "linux")]
        Command::Psm2(arguments) => psm2::main(&arguments),
        Command::Manual(arguments) => manual::main(&arguments, Command::command()),
    };
    outcome.unwrap_or_else(|error| {
        output::complain(error);
        ExitCode::FAILURE
    })
}
