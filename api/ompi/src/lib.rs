//! tagwire as a point-to-point component (PML) of Open MPI.
//!
//! The C files in `component/` read Open MPI's communicators, datatypes and requests, whose layout
//! differs between its series. They reduce each call to a route, a tag and a transfer, and hand
//! those to this half, which drives the engine.
//!
//! Open MPI may call the PML again from a request's completion. So a transfer is ended, and an
//! error code is made, only after the engine's lock has been released.

mod abi;
mod burst;
mod courier;
mod envelope;
mod failure;
mod identity;
mod pml;
mod progress;
mod receive;
mod send;
mod stream;
mod transfer;
