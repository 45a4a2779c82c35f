//! The `tagwire` command, and the programs that it starts, as real processes.

mod bench;
mod examples;
mod harness;
mod info;
mod job;
mod run;
