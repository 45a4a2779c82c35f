//! Checks of the hfi1 driver and its model against things that we did not write. A driver and a
//! model that shared one misreading of the card would pass every other test.

#![cfg(target_os = "linux")]

mod headers;
mod preload;
mod vendor;
