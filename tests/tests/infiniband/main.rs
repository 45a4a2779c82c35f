//! The InfiniBand devices against the system's headers, and against a real kernel.

#![cfg(target_os = "linux")]

mod headers;
mod kernel;
