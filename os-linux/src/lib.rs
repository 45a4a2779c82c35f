//! The Linux shim: mappings, descriptors, sockets and discovery.

#![cfg(target_os = "linux")]

pub mod affinity;
mod epoll;
pub mod hfi1;
mod platform;
pub mod rdma;
pub mod shm;
pub mod tcp;
pub mod udp;

pub use epoll::Epoll;
pub use platform::{Linux, LinuxPlatform};
