//! The `tagwire` command.

mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Starts, inspects and measures tagwire jobs.
#[derive(Parser)]
#[command(name = "tagwire", version)]
enum Command {
    /// Start a job on this host
    Run(run::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(arguments) => run::main(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        complain(error);
        ExitCode::FAILURE
    })
}

/// Writes a line to stderr in one piece. Unlike `eprintln!`, it survives a closed stream.
fn complain(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("tagwire: {message}\n").as_bytes());
}
