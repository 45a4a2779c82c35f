//! The `tagwire` command, and the programs that it starts, as real processes.

mod harness;
mod run;
