//! The hfi1 driver on its model, and both against things that we did not write: a driver and a
//! model that shared one misreading of the card would pass every other test.

#![cfg(target_os = "linux")]

mod faults;
mod headers;
mod preload;
mod vendor;
