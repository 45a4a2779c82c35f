//! The public calls of the engine. They check, take the short way if there is one, and else forward.
//!
//! This is where a caller's promise about a buffer is taken, so these files may use `unsafe`.

#![allow(unsafe_code)]

mod active;
mod active_message;
mod checkpoint;
mod close;
mod completions;
mod engine;
mod one_sided;
mod peers;
mod probe;
mod receive;
mod regions;
mod send;
mod wait;

pub use active_message::{ActiveMessage, MAX_ACTIVE_ARGS, MAX_ACTIVE_PAYLOAD};
pub use engine::Engine;
pub use one_sided::Atomic;
