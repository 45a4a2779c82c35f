//! Endpoints, and the contexts and aliases that look like them.

pub mod bind;
pub mod checkpoint;
mod links;
pub mod owner;
pub mod posting;
pub mod state;
