//! The `tagwire` command, and the programs that it starts, as real processes.

mod bench;
#[cfg(target_os = "linux")]
mod cards;
mod env;
mod examples;
mod harness;
mod info;
mod job;
mod run;
