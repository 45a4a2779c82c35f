//! The public calls of the engine. They check, take the short way if there is one, and else forward.
//!
//! This is where a caller's promise about a buffer is taken, so the files that post may use `unsafe`.

#[allow(unsafe_code)]
mod active;
mod active_message;
mod checkpoint;
mod close;
mod completions;
mod diagnosis;
mod engine;
#[allow(unsafe_code)]
mod one_sided;
mod peers;
#[allow(unsafe_code)]
mod probe;
#[allow(unsafe_code)]
mod receive;
mod regions;
#[allow(unsafe_code)]
mod returns;
#[allow(unsafe_code)]
mod send;
mod wait;

pub use active_message::{ActiveMessage, MAX_ACTIVE_ARGS, MAX_ACTIVE_PAYLOAD};
pub use engine::Engine;
pub use one_sided::Atomic;
