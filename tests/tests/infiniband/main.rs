//! The InfiniBand devices against the system's headers, a real kernel and a stand-in libibverbs.

#![cfg(target_os = "linux")]

mod features;
mod headers;
mod kernel;
mod links;
mod quirks;
mod rig;
