//! The reliability layer and whole clusters, on a simulated network and virtual time.

mod links;
mod network;
mod random;
