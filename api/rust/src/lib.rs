//! Tagged messages, remote reads and writes, and atomics for parallel jobs.
//!
//! A rank of a launched job starts with [`Job::from_env`]. Any other program opens an [`Endpoint`]
//! with [`Options`], and passes its [`Address`] to its peers by means of its own or through
//! [`names`]. The operations are the methods of [the core's endpoint](tagwire_core::Endpoint), and
//! the [`guide`] shows each part once.
//!
//! ```
//! let mut endpoint = tagwire::Options::new().devices("self").open()?;
//! let me = endpoint.add_peer(&endpoint.address())?;
//!
//! let request = endpoint.irecv(me, 1, vec![0.0; 3])?;
//! endpoint.send(me, 1, &[1.0, 2.0, 3.0])?;
//! let (status, values) = endpoint.wait(request)?;
//! assert_eq!((status.len, values), (24, vec![1.0, 2.0, 3.0]));
//! # Ok::<(), tagwire::Error>(())
//! ```

#![deny(unsafe_code)]

pub mod catalog;
#[doc(hidden)]
pub mod diagnosis;
#[doc = include_str!("../guide.md")]
pub mod guide {}
mod job;
pub mod names;
mod options;
#[doc(hidden)]
pub mod pmi;
pub mod raw;
mod shared;
mod system;
#[cfg(feature = "serde")]
mod value;
mod vector;

pub use job::{Job, Ranks, Recipient};
pub use options::{Options, Origin};
#[doc(inline)]
pub use raw::host::ProgressThread;
pub use shared::{Incoming, PeerEvents, Pending, PendingWhole, SharedEndpoint};
pub use tagwire_core::atomic::{Datatype, Operation};
pub use tagwire_core::raw::Inject;
pub use tagwire_core::{
    ActiveMessage, Address, Borrowed, Claim, Counter, Descriptor, Domain, Element, Entry, Envelope,
    Error, ErrorKind, Failed, Filter, FromMessage, JobKey, MultiReceive, Op, Peer, PeerEvent,
    Queue, Region, RegionOptions, Registered, Remote, Reply, Request, Result, Rights, Scoped,
    Source, Status, Tag, Target, Vectored, settings,
};
pub use tagwire_core::{DeviceStats, PeerStats, Stats, Tally, Traffic};
pub use tagwire_core::{Group, Parts, Plain, reduction};
#[cfg(feature = "serde")]
pub use value::{Decoded, encode};
pub use vector::AddressVector;
/// The version of zerocopy whose traits a buffer must have.
pub use zerocopy;

/// One party to a job, on this host's devices. See [`tagwire_core::Endpoint`] for its methods.
pub type Endpoint = tagwire_core::Endpoint<system::Primary>;

/// Starts operations on borrowed buffers. See [`tagwire_core::Scope`] for its methods.
pub type Scope<'scope, 'env> = tagwire_core::Scope<'scope, 'env, system::Primary>;

/// The blocking calls of a [`Group`]. See [`tagwire_core::Collectives`] for them.
pub type Collectives<'a> = tagwire_core::Collectives<'a, system::Primary>;

/// The async calls of a [`Group`]. See [`tagwire_core::AsyncCollectives`] for them.
pub type AsyncCollectives<'a> = tagwire_core::AsyncCollectives<'a, SharedEndpoint>;

/// The open devices of one endpoint, from [`Options::open_devices`].
pub type Devices = tagwire_core::Devices<system::Primary>;
