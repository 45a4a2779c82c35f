//! The `tagwire` command.

#![deny(unsafe_code)]

mod bench;
mod env;
mod info;
mod output;
#[cfg(target_os = "linux")]
mod psm2;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// Starts, inspects and measures tagwire jobs.
#[derive(Parser)]
#[command(name = "tagwire", version)]
enum Command {
    /// Start a job on this host
    Run(run::Arguments),
    /// List the devices, usable or why not, and the settings with their values
    Info(info::Arguments),
    /// Measure the speed between two ranks
    Bench(bench::Arguments),
    /// Print the shell settings that make MPI run on tagwire
    Env(env::Arguments),
    /// Run a command with tagwire in place of libpsm2
    #[cfg(target_os = "linux")]
    Psm2(psm2::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(arguments) => run::main(&arguments),
        Command::Info(arguments) => info::main(&arguments),
        Command::Bench(arguments) => bench::main(&arguments),
        Command::Env(arguments) => env::main(&arguments),
        #[cfg(target_os = "linux")]
        Command::Psm2(arguments) => psm2::main(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        output::complain(error);
        ExitCode::FAILURE
    })
}
