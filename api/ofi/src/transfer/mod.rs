//! Data transfers. Each of libfabric's many calls fills in one of a few plain requests.

pub mod atomic;
pub mod call;
mod entry_points;
pub mod message;
pub mod receive;
pub mod rma;
pub mod send;
pub mod tagged;
