//! tagwire as a libfabric provider. It only translates: matching, protocols and devices are the
//! engine's.
//!
//! | libfabric | Here | Under it |
//! |---|---|---|
//! | domain | `Domain` | a table of regions, and the one lock if threads need one |
//! | endpoint | `Endpoint` | a `Port`, which is one engine and so one address |
//! | contexts of a scalable endpoint, aliases | more `Endpoint`s | the same `Port` |
//! | completion queue | `CompletionQueue` | a queue in each engine that is bound to it |
//! | address vector | `Vector` | an `AddressVector`, and in each port a table of peers |
//!
//! The objects of a domain keep their state in cells, which only a thread that has passed the
//! domain's `Gate` touches.

#![cfg(target_os = "linux")]

mod abi;
mod completion;
mod domain;
mod endpoint;
mod error;
mod fabric;
mod gate;
mod host;
mod info;
mod name;
mod object;
mod port;
mod provider;
mod region;
mod services;
mod transfer;
mod vector;
