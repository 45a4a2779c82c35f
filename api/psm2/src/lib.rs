//! tagwire behind the interface of libpsm2. `make psm2` links it as `libpsm2.so.2`.
//!
//! The functions are those of `psm2.h`, `psm2_mq.h` and `psm2_am.h`, and `docs/psm2.md` lists where
//! they differ. A pointer that may be null is an `Option` here. Endpoints, addresses and requests
//! are never freed, so a handle that is used too late gives an error.

pub mod abi;
mod active;
mod close;
mod connect;
mod endpoint;
mod epaddr;
mod epid;
mod error;
mod info;
mod library;
mod mq;
mod open;
mod options;
mod settings;
mod units;

pub use active::*;
pub use close::psm2_ep_close;
pub use connect::*;
pub use endpoint::{Endpoint, psm2_poll};
pub use epaddr::*;
pub use epid::*;
pub use error::*;
pub use info::*;
pub use library::*;
pub use mq::*;
pub use open::*;
pub use options::*;
