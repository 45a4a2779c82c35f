//! A send or a receive under way, and the buffer that it needs if its datatype has gaps.

use std::ptr::NonNull;

use tagwire::raw::{OpId, Span};
use tagwire::{ErrorKind, Result};

use crate::abi::{self, Outcome, RawTransfer, Status};
use crate::failure;

/// The C half's description of a transfer, which is ours until it has ended.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Transfer(NonNull<RawTransfer>);

impl Transfer {
    /// # Safety
    /// `context` came from [`context`](Self::context), and that transfer has not ended.
    #[inline(always)]
    pub unsafe fn from_context(context: u64) -> Self {
        // SAFETY: it was the address of a transfer.
        Self(unsafe { NonNull::new_unchecked(context as *mut RawTransfer) })
    }

    #[inline(always)]
    pub fn context(self) -> u64 {
        self.0.as_ptr() as u64
    }

    #[inline(always)]
    fn raw(&self) -> &RawTransfer {
        // SAFETY: it stays in place, and the C half leaves it alone, until it ends.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.raw().len
    }

    /// The program's own bytes, if they have no gaps.
    #[inline(always)]
    pub fn contiguous(self) -> Option<Span> {
        let RawTransfer { start, len, .. } = *self.raw();
        self.raw()
            .convertor
            .is_null()
            .then_some(Span { start, len })
    }

    /// Packs the next bytes of a transfer with gaps, and returns how many.
    ///
    /// # Safety
    /// `into` is writable.
    pub unsafe fn pack(self, into: Span) -> usize {
        // SAFETY: the caller's promise.
        unsafe { abi::tagwire_ompi_pack(self.raw().convertor, into.start, into.len) }
    }

    /// Unpacks the next bytes of a transfer with gaps.
    ///
    /// # Safety
    /// `from` is readable.
    pub unsafe fn unpack(self, from: Span) {
        if from.len > 0 {
            // SAFETY: the caller's promise.
            unsafe { abi::tagwire_ompi_unpack(self.raw().convertor, from.start, from.len) }
        }
    }

    /// The operation of a receive. The caller holds the engine's lock.
    pub fn operation(self) -> OpId {
        OpId(self.raw().operation)
    }

    /// The caller has held the engine's lock since it posted `operation`, which so has not ended.
    #[inline(always)]
    pub fn set_operation(self, operation: OpId) {
        // SAFETY: only the holder of the lock uses this field.
        unsafe { (*self.0.as_ptr()).operation = operation.0 };
    }

    /// Hands it back. The caller does not hold the engine's lock.
    #[inline(always)]
    pub fn end(self, status: Status, outcome: Outcome) {
        // SAFETY: each transfer's last completion is read once.
        unsafe { (self.raw().on_end)(self.0.as_ptr(), status, outcome) }
    }

    /// Ends it if it has failed to start. The caller does not hold the engine's lock.
    #[inline(always)]
    pub fn end_unless_started(self, started: Result<()>) {
        if let Err(error) = started {
            self.end(Status::EMPTY, failure::code(&error));
        }
    }
}

/// A transfer whose end has yet to be reported.
pub struct Ended {
    pub transfer: Transfer,
    pub status: Status,
    pub result: Result<()>,
}

impl Ended {
    /// The caller does not hold the engine's lock.
    pub fn report(self) {
        let outcome = match self.result {
            Ok(()) => abi::DONE,
            Err(error) if error.kind() == ErrorKind::Truncated => abi::TRUNCATED,
            Err(error) if error.kind() == ErrorKind::Cancelled => abi::CANCELLED,
            Err(error) => failure::code(&error),
        };
        self.transfer.end(self.status, outcome);
    }
}

/// Room for packed bytes. It is never cleared, so pages that no message reaches cost nothing.
#[derive(Default)]
pub struct Staging(Vec<u8>);

impl Staging {
    pub fn new(len: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len)?;
        Ok(Self(bytes))
    }

    pub fn span(&mut self) -> Span {
        Span {
            start: self.0.as_mut_ptr(),
            len: self.0.capacity(),
        }
    }
}

/// A transfer with gaps whose bytes travel as one message, through `staging`.
pub struct Staged {
    pub transfer: Transfer,
    pub staging: Staging,
}
