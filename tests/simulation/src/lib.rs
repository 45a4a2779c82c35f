//! The reliability layer and whole clusters, on a simulated network and virtual time.

#![expect(missing_docs, reason = "only the tests and fuzz targets use it")]

pub mod cluster;
pub mod members;
pub mod network;
pub mod random;
