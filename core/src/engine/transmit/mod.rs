//! The sending half of a connection: from its queues into its outbox, and from there to its device.

mod answers;
mod by_card;
mod emit;
mod queues;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;

pub(super) use queues::{Route, Tx};
