//! `tagwire run`: starts a job on this host and sees it to its end.

mod guard;
mod rank;
mod server;
mod streams;
mod supervisor;
mod sys;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use tagwire::Result;
use tagwire::settings::parse_time;

pub use rank::LOOPBACK;
use supervisor::Supervisor;

/// What to run, and how.
#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start; `-np N` means the same
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count)]
    pub ranks: u32,

    /// Pin each rank to one of the CPUs that this command may use, in turn
    #[arg(long)]
    pub bind: bool,

    /// Let the other ranks finish when one fails; the status is still that of the failure
    #[arg(long)]
    pub keep_going: bool,

    /// How long ranks may take to end once told to, before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    pub grace: Duration,

    /// Begin each line of output with its rank, as in `[3] `
    #[arg(short, long)]
    pub label: bool,

    /// After this long, such as 90 or 10min, print what the ranks wait for and end them
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub timeout: Option<Duration>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

fn rank_count(text: &str) -> Result<u32, &'static str> {
    match text.trim().parse() {
        Ok(count @ 1..) => Ok(count),
        _ => Err("it takes a whole number from 1"),
    }
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse() {
        Ok(seconds @ 0.0..=86_400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("it takes a number from 0 to 86400"),
    }
}

pub fn time(text: &str) -> Result<Duration, &'static str> {
    let time = parse_time(text).filter(|time| !time.is_zero());
    time.ok_or("it takes a time above 0, such as 90, 500ms, 10min or 2h")
}

/// Runs the job, and returns the status of the first rank that failed.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    Supervisor::new(arguments)?.run().map(ExitCode::from)
}
