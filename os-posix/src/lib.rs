//! What the Linux and illumos shims share.
//!
//! Programs reach it through the `tagwire` crate.

#![doc(hidden)]

pub mod epoll;
pub mod errno;
pub mod interfaces;
pub mod platform;
pub mod readiness;
pub mod shm;
pub mod tcp;
pub mod thread;
pub mod udp;
pub mod wait;
