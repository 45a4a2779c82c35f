//! tagwire as a libfabric provider. It only translates: matching, protocols and devices are the
//! engine's, and locks, waits and the progress thread are `tagwire::raw::host`'s.
//!
//! | libfabric | Here | Under it |
//! |---|---|---|
//! | domain | `Domain` | a table of regions, and the progress thread if there is one |
//! | endpoint | `Endpoint` | a `Port`, which is one engine, one address and one lock |
//! | contexts of a scalable endpoint, aliases | more `Endpoint`s | the same `Port` |
//! | completion queue | `CompletionQueue` | a `Feed` in each port that is bound to it |
//! | address vector | `Vector` | an `AddressTable`, and in each port a `PeerCache` |
//!
//! Modules use only those before them in this order: `abi`, `libfabric`, `locks`, `object`,
//! `settings`, `name`, `info`, `addresses`, `deferred`, `port`, `domain`, `vector`,
//! `completion`, `endpoint`, `lent`, `region`, `transfer`, `calls`, `provider`.
//! That is why the tables of the fabric, the domain and the endpoint are in `calls`, apart from
//! their types.
//!
//! Locks are taken in this order: an endpoint's set-up; a queue or a set of ports; one port; an
//! address table or the deferred work.

#![cfg(target_os = "linux")]
#![deny(unsafe_code)]

mod abi;
mod addresses;
mod calls;
mod completion;
mod deferred;
mod domain;
mod endpoint;
mod info;
mod lent;
mod libfabric;
mod locks;
mod name;
mod object;
mod port;
mod provider;
mod region;
mod settings;
mod transfer;
mod vector;
