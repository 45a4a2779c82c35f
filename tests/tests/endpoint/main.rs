//! The parts of the Rust API that do not depend on the device, or that mix several.

mod completion;
mod handles;
mod limits;
mod pressure;
mod shared;
mod soundness;
mod windows;
