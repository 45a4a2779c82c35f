//! Links over packets that may be lost.

mod carrier;

pub use carrier::{Capacity, Carrier, Fault, Inbox, MAX_BURST, MIN_MTU, Packet};
