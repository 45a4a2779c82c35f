//! Where the two halves of the component meet. `component/rust.h` declares the same.

use std::ffi::{c_char, c_int, c_void};

use tagwire::raw::MAX_INJECT;
use tagwire::{Address, Peer};

pub const ADDRESS_LEN: usize = 56;
/// The longest message that a send can end within its call.
pub const SHORT_LEN: usize = 4096;
const _: () = assert!(ADDRESS_LEN == Address::LEN && SHORT_LEN <= MAX_INJECT);

/// How a call or a transfer ends: one of the constants below, or else an MPI error code.
pub type Outcome = c_int;
pub const DONE: Outcome = 0;
pub const NOT_YET: Outcome = -1;
pub const TRUNCATED: Outcome = -2;
pub const CANCELLED: Outcome = -3;

/// `MPI_ANY_TAG` and `MPI_ANY_SOURCE`.
pub const ANY: c_int = -1;

/// A rank of a communicator.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Route {
    /// A peer's index, or all ones for any peer.
    peer: u32,
    /// The number that all its ranks know the communicator by.
    pub communicator: u32,
}

impl Route {
    #[inline(always)]
    pub fn destination(self) -> Peer {
        Peer::from_index(self.peer)
    }

    #[inline(always)]
    pub fn source(self) -> Option<Peer> {
        (self.peer != u32::MAX).then(|| self.destination())
    }
}

/// What goes into an `MPI_Status`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Status {
    pub len: usize,
    pub source: c_int,
    pub tag: c_int,
}

impl Status {
    /// That of a send, and of a receive that matched nothing.
    pub const EMPTY: Self = Self {
        len: 0,
        source: ANY,
        tag: ANY,
    };
}

/// One send or receive. It stays in place from its start until `on_end` is called, once. That may
/// be within the call that starts it, and is how a failure to start is reported too.
#[repr(C)]
pub struct RawTransfer {
    /// Where the bytes are, unless there is a convertor.
    pub start: *mut u8,
    /// How many there are, without the datatype's gaps.
    pub len: usize,
    /// Packs or unpacks a datatype that has gaps, from its start. Null for any other.
    pub convertor: *mut c_void,
    pub on_end: unsafe extern "C" fn(*mut RawTransfer, Status, Outcome),
    /// What a cancel must name. Only this half uses it, under the engine's lock.
    pub operation: u64,
}

unsafe extern "C" {
    /// Packs the next bytes, and returns how many. It splits no basic element, so that may be less
    /// than `len` before the end.
    pub fn tagwire_ompi_pack(convertor: *mut c_void, start: *mut u8, len: usize) -> usize;
    /// Unpacks the next bytes, which may end anywhere.
    pub fn tagwire_ompi_unpack(convertor: *mut c_void, start: *mut u8, len: usize);
    /// A new MPI error code that `cause` explains, or the plain `MPI_ERR_OTHER` if that is null.
    pub fn tagwire_ompi_error_code(cause: *const c_char) -> Outcome;
    /// Polls every component of Open MPI, this one included.
    pub safe fn opal_progress();
}
