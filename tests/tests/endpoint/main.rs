//! The parts of the Rust API that do not depend on the device, or that mix several.

mod cancel_safety;
mod completion;
mod ease;
mod groups;
mod handles;
mod limits;
mod pressure;
mod services;
mod shared;
mod soundness;
mod stats;
mod windows;
