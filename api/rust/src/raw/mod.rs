//! What lies under the safe API, for libraries that translate another interface into this one.

#[doc(hidden)]
pub mod host;

pub use tagwire_core::raw::{
    Atomic, Buffers, ClaimId, Completion, CounterId, Flags, Idle, Inject, MAX_ACTIVE_ARGS,
    MAX_ACTIVE_PAYLOAD, MAX_ATOMIC, MAX_INJECT, OpId, OpKind, Policy, Post, Queue, Reporting, Rest,
    Span,
};
pub use tagwire_core::{Config, Instant, Platform};
#[doc(hidden)]
pub use tagwire_core::{address, atomic, error, memory, slab, warn};
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use tagwire_os_linux::hfi1::units as hfi1_units;
#[doc(hidden)]
pub use tagwire_os_posix::{errno::OrExplain, thread::spawn as spawn_thread, wait::readable};

#[doc(hidden)]
pub use crate::system::Primary;
pub use crate::system::affinity;

/// The engine on this host's devices, from [`Options::open_engine`](crate::Options::open_engine).
pub type Engine = tagwire_core::raw::Engine<Primary>;
