//! The caller's receives: their stages, the short paths through those, and giving a message back.

mod express;
#[allow(unsafe_code)]
mod loans;
mod record;
mod returns;
mod stages;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;

pub(super) use express::{Delivery, Taker};
pub(crate) use loans::LONGEST_RESCUE;
pub(super) use loans::Message;
pub(super) use record::Receive;
pub(super) use stages::Receives;
