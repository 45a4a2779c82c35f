//! The `tagwire` command, and the programs that it starts, as real processes.

mod bench;
#[cfg(target_os = "linux")]
mod cards;
#[cfg(target_os = "linux")]
mod diagnosis;
mod env;
mod examples;
mod harness;
mod info;
mod job;
mod keep_going;
mod run;
mod site;
