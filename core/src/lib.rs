//! The state machines of tagwire. Nothing here calls an OS or reads a clock of its own.

#![no_std]
#![deny(unsafe_code)]

extern crate alloc;
#[cfg(any(test, feature = "std"))]
extern crate std;

pub mod address;
#[allow(unsafe_code)]
pub mod atomic;
mod config;
mod counter;
pub mod datagram;
pub mod device;
#[doc(hidden)]
pub mod diagnosis;
#[allow(unsafe_code)]
mod endpoint;
mod engine;
mod envelope;
mod error;
#[cfg(test)]
mod golden;
mod group;
#[doc(hidden)]
pub mod handshake;
#[doc(hidden)]
pub mod hash;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod header_queue;
#[doc(hidden)]
pub mod link;
mod matching;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod memory;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod mmio;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod pio;
mod platform;
#[allow(unsafe_code)]
mod region;
#[doc(hidden)]
pub mod rings;
pub mod settings;
#[doc(hidden)]
pub mod slab;
mod spare;
mod stats;
#[doc(hidden)]
pub mod warning;
mod wire;

pub use address::{Address, JobKey};
pub use config::{Config, DIRECT_THRESHOLD, SEND_BUDGET, SETTINGS, UNEXPECTED_BUDGET};
pub use counter::Counter;
pub use device::{Devices, Peer};
pub use endpoint::{
    Borrowed, Claim, Element, Endpoint, Entry, Failed, FromMessage, MultiReceive, Op, Queue,
    Registered, Reply, Request, Scope, Scoped, Source, Target, Vectored,
};
pub use engine::{ActiveMessage, PeerEvent, Status};
pub use envelope::{Envelope, Filter, Tag};
pub use error::{Error, ErrorKind, Result};
pub use group::{AsyncCollectives, AsyncEndpoint, Collectives, Group, Parts, Plain, reduction};
pub use platform::{Descriptor, Instant, Platform};
pub use region::{Domain, Region, RegionOptions, Remote, Rights};
pub use stats::{DeviceStats, PeerStats, Stats, Tally, Traffic};

/// Operations on raw buffers, for bindings to other languages.
pub mod raw {
    pub use crate::device::MAX_INJECT;
    #[doc(hidden)]
    pub use crate::endpoint::Returnable;
    pub use crate::engine::{
        Atomic, Buffers, ClaimId, Completion, CounterId, Engine, Flags, Idle, Inject,
        MAX_ACTIVE_ARGS, MAX_ACTIVE_PAYLOAD, MAX_ATOMIC, OpId, OpKind, Policy, Post, Queue,
        Reporting, Rest,
    };
    pub use crate::memory::Span;
}
