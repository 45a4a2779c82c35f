//! Where the entries of an address vector live.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, AtomicUsize};

use tagwire_core::memory::{SharedMemory, try_push};
use tagwire_core::{Result, error};
use tagwire_os_posix::shm::named;

use super::slot::Slot;
use crate::system::System;

/// What precedes the slots. All zeros is an empty vector.
#[derive(Default)]
#[repr(C)]
pub(super) struct Header {
    /// Counts insertions and removals.
    pub changes: AtomicU64,
    /// No slot below this one is vacant.
    pub search_from: AtomicUsize,
    /// No slot from this one on was ever used.
    pub end: AtomicUsize,
}

pub(super) enum Storage {
    Private(Header, Vec<Slot>),
    Shared {
        memory: Box<dyn SharedMemory>,
        writable: bool,
    },
}

impl Default for Storage {
    fn default() -> Self {
        Self::Private(Header::default(), Vec::new())
    }
}

impl Storage {
    /// Without a capacity to create it with, the vector is opened for reading only.
    pub fn shared(name: &str, capacity: Option<usize>) -> Result<Self> {
        let bytes = |slots: usize| {
            slots
                .saturating_mul(size_of::<Slot>())
                .saturating_add(size_of::<Header>())
        };
        let memory = named::open::<System>(&format!("vector-1/{name}"), capacity.map(bytes))?;
        if memory.span().len < size_of::<Header>() {
            return Err(error!(Invalid, "{name:?} is not an address vector"));
        }
        let writable = capacity.is_some();
        Ok(Self::Shared { memory, writable })
    }

    pub fn check_writable(&self) -> Result<()> {
        match self {
            Self::Shared {
                writable: false, ..
            } => Err(error!(
                Denied,
                "the address vector was opened for reading only"
            )),
            _ => Ok(()),
        }
    }

    pub fn limit(&self) -> Option<usize> {
        matches!(self, Self::Shared { .. }).then(|| self.slots().len())
    }

    pub fn header(&self) -> &Header {
        match self {
            Self::Private(header, _) => header,
            // SAFETY: the mapping is aligned and long enough, and any bits are valid atomics.
            Self::Shared { memory, .. } => unsafe { &*memory.span().start.cast() },
        }
    }

    pub fn slots(&self) -> &[Slot] {
        match self {
            Self::Private(_, slots) => slots,
            Self::Shared { memory, .. } => {
                let span = memory.span().skip(size_of::<Header>());
                // SAFETY: as for the header, whose size keeps the slots aligned.
                unsafe {
                    std::slice::from_raw_parts(span.start.cast(), span.len / size_of::<Slot>())
                }
            }
        }
    }

    /// The slot at `index`, which may be one past the last of a private vector.
    pub fn slot_or_grow(&mut self, index: usize) -> Result<&Slot> {
        if let Self::Private(_, slots) = self
            && index == slots.len()
        {
            try_push(slots, Slot::default())?;
        }
        let slots = self.slots();
        slots.get(index).ok_or_else(|| {
            error!(
                Exhausted,
                "the shared address vector is full at {} entries; create it with a larger capacity",
                slots.len()
            )
        })
    }
}
