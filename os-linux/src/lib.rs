//! The Linux shim: mappings, descriptors, sockets and discovery.

#![cfg(target_os = "linux")]
