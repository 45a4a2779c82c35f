//! How the application hears that something has happened.

pub mod counter;
mod errors;
pub mod events;
pub mod poll;
pub mod queue;
mod reader;
pub mod wait;
