//! What lies under the safe API, for libraries that translate another interface into this one.

pub use tagwire_core::error;
pub use tagwire_os_linux::affinity;
