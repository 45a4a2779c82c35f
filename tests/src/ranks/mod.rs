//! Ranks in real processes, for the fault suite and the scale benchmark.
//!
//! A director opens no endpoint. It starts each rank as a [`process::Process`], and gives whatever
//! it waits for a deadline.

pub mod crowd;
pub mod heap;
pub mod process;
pub mod rank;
pub mod system;
