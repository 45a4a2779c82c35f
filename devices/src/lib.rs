//! The devices of tagwire: each moves bytes between two endpoints, and uses no OS directly.

#![no_std]
#![deny(unsafe_code)]

extern crate alloc;
#[cfg(test)]
extern crate std;

#[cfg(any(feature = "virtio", feature = "xdp"))]
#[doc(hidden)]
pub mod ethernet;
pub mod hfi1;
pub mod ip;
#[allow(unsafe_code)]
pub mod ivshmem;
#[allow(unsafe_code)]
pub mod loopback;
#[allow(unsafe_code)]
pub mod mellanox;
pub mod rdma;
#[allow(unsafe_code)]
pub mod shm;
pub mod tcp;
pub mod udp;
#[allow(unsafe_code)]
pub mod verbs;
#[cfg(feature = "virtio")]
pub mod virtio;
#[cfg(feature = "xdp")]
pub mod xdp;
