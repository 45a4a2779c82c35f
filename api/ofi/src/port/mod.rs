//! A port is one engine with what the provider keeps beside it, all under one lock.

mod cancel;
pub mod entry;
pub mod feed;
pub mod peers;
pub mod set;
pub mod state;
