//! What the Linux and illumos shims share.
//!
//! Programs reach it through the `tagwire` crate.

#![doc(hidden)]

// Every other part that needs an OS depends on this crate, so this is the only error that shows.
#[cfg(not(any(target_os = "linux", target_os = "illumos")))]
compile_error!(
    "tagwire runs on Linux and illumos. On macOS or Windows, build it in a Linux container or \
     virtual machine; for an image with no OS, use the crate tagwire-bare."
);

#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod epoll;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod errno;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod interfaces;
#[cfg(target_os = "linux")]
pub mod netlink;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod platform;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod readiness;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod sheet;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod shm;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod stderr;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod tcp;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod thread;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod udp;
#[cfg(any(target_os = "linux", target_os = "illumos"))]
pub mod wait;
