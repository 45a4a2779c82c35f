//! The devices of tagwire: each moves bytes between two endpoints, and uses no OS directly.

#![no_std]

extern crate alloc;
#[cfg(test)]
extern crate std;

pub mod hfi1;
pub mod ip;
pub mod ivshmem;
pub mod loopback;
pub mod mellanox;
pub mod rdma;
pub mod shm;
pub mod tcp;
pub mod udp;
pub mod verbs;
#[cfg(feature = "virtio")]
pub mod virtio;
