//! The Linux shim: mappings, descriptors, sockets and discovery.
//!
//! Programs reach it through the `tagwire` crate.

#![doc(hidden)]
#![cfg(target_os = "linux")]

pub mod affinity;
pub mod hfi1;
pub mod ivshmem;
mod placement;
mod platform;
pub mod rdma;
pub mod shm;
mod sockopt;
pub mod tcp;
pub mod udp;
pub mod xdp;

pub use platform::{Linux, LinuxPlatform};
pub use tagwire_os_posix::epoll::Epoll;
