//! The illumos shim, against a stand-in for its kernel.

#![cfg(target_os = "linux")]

mod cards;
mod connections;
mod discovery;
mod faults;
mod host;
mod memory;
mod platform;
