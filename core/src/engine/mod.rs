//! The engine under every API: operations on raw buffers, and the loop that moves them along.
//!
//! A call posts an operation and starts it if it can. [`Engine::progress`] then does three things
//! in order. Devices deliver bytes, which are matched, stored and completed. Connections that have
//! something to send are served. Now and then, devices and timers get a tick.
//!
//! Each part owns its state and is given its collaborators as arguments. A file uses only those in
//! the rows above it:
//!
//! | Layer | Files |
//! |---|---|
//! | Vocabulary | `post`, `buffers`, `pool`, `credit`, `entry`, `row` |
//! | Parts of the endpoint | `completions`, `records`, `receives`, `arrivals`, `outgoing`, `target`, `windows`, `triggers`, `poller`, `events`, `ledger`, `watch`, gathered in `tables` and `state` |
//! | Parts of a connection | `link`, `checkpoint`, `outbox`, `admission`, `transmit`, `transfers`, `receive`, gathered in `connection` and listed in `peers` |
//! | What ties them together | `cards`, `state`, `counting`, `survey`, `lifecycle`, `sink`, `runs`, `pairing`, `teardown`, `service`, `progress` |
//! | The public calls | `api` |
//!
//! The hot paths are inlined into their callers, except without an OS: a copy at each call would
//! take an image past its budget for code.

mod admission;
mod api;
mod arrivals;
#[allow(unsafe_code)]
mod buffers;
mod cards;
mod checkpoint;
mod completions;
mod connection;
mod counting;
mod credit;
mod entry;
mod events;
mod ledger;
mod lifecycle;
mod link;
#[allow(unsafe_code)]
mod outbox;
mod outgoing;
mod pairing;
mod peers;
mod poller;
mod pool;
mod post;
mod progress;
mod receive;
mod receives;
mod records;
mod row;
mod runs;
mod service;
mod sink;
mod state;
mod survey;
mod tables;
mod target;
mod teardown;
#[cfg(test)]
mod testing;
mod transfers;
mod transmit;
mod triggers;
mod watch;
#[allow(unsafe_code)]
mod windows;

pub use api::{ActiveMessage, Atomic, Engine, MAX_ACTIVE_ARGS, MAX_ACTIVE_PAYLOAD};
pub use buffers::Buffers;
pub use events::PeerEvent;
pub use poller::{Idle, Rest};
pub(crate) use post::elements_in;
pub use post::{
    ClaimId, Completion, CounterId, Flags, Inject, OpId, OpKind, Policy, Post, Queue, Reporting,
    Status,
};
pub(crate) use receives::LONGEST_RESCUE;
pub use target::MAX_ATOMIC;
