//! What lies under the safe API, for libraries that translate another interface into this one.

pub use tagwire_core::raw::*;
pub use tagwire_core::{Config, Instant, Platform, address, atomic, error, memory, slab};

pub use crate::system::{Primary, affinity};

/// The engine on this host's devices, from [`Options::open_engine`](crate::Options::open_engine).
pub type Engine = tagwire_core::raw::Engine<Primary>;
