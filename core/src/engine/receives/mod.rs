//! The caller's receives: their stages, and the short paths through those.

mod express;
mod stages;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;

pub(super) use express::{Delivery, Taker};
pub(super) use stages::{Receive, Receives};
