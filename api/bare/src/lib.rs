//! tagwire for images without an operating system.
//!
//! An image describes its [`Machine`] once, and then opens an [`Endpoint`] with [`Options`]. The
//! operations are the same as on a host: the methods of [the core's endpoint](tagwire_core::Endpoint).
//!
//! ```no_run
//! # fn main() {}
//! # fn run(machine: tagwire_bare::Machine) -> tagwire_bare::Result<()> {
//! use tagwire_bare::{Options, Pci};
//!
//! // SAFETY: the machine is as described, and has its PCI configuration space at this address.
//! let mut pci = unsafe {
//!     machine.start()?;
//!     Pci::ecam(0xb000_0000)?
//! };
//! let mut endpoint = Options::new()
//!     .set("TAGWIRE_VIRTIO_ADDRESS", "10.0.0.2/24")
//!     .pci(&mut pci)
//!     .open()?;
//! let mut number = 0u64;
//! let status = endpoint.recv(None, 1, &mut number)?;
//! endpoint.send(status.source, 2, &(number + 1))
//! # }
//! ```

#![no_std]

extern crate alloc;

mod heap;
mod machine;
mod options;
mod pci;

pub use heap::{Dma, Heap, HeapUse};
pub use machine::Machine;
pub use options::Options;
pub use pci::Pci;
pub use tagwire_core::atomic::{Datatype, Operation};
pub use tagwire_core::{
    ActiveMessage, Address, Borrowed, Claim, Counter, Domain, Element, Entry, Envelope, Error,
    ErrorKind, Failed, Filter, JobKey, MultiReceive, Op, Peer, Queue, Region, RegionOptions,
    Remote, Reply, Request, Result, Rights, Scoped, Source, Status, Tag, Target, Vectored,
};
pub use tagwire_core::{Group, Parts, Plain, reduction};
use tagwire_devices::ivshmem::Ivshmem;
pub use virtio_drivers;

/// One party to a job. See [`tagwire_core::Endpoint`] for its methods.
pub type Endpoint = tagwire_core::Endpoint<Ivshmem>;

/// Starts operations on borrowed buffers. See [`tagwire_core::Scope`] for its methods.
pub type Scope<'scope, 'env> = tagwire_core::Scope<'scope, 'env, Ivshmem>;

/// The blocking calls of a [`Group`]. See [`tagwire_core::Collectives`] for them.
pub type Collectives<'a> = tagwire_core::Collectives<'a, Ivshmem>;

/// An endpoint whose operations take raw buffers, for bindings to other languages.
pub type Engine = tagwire_core::raw::Engine<Ivshmem>;
