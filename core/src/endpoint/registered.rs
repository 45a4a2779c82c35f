//! Message buffers that a card registers once.

use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};

use zerocopy::{Immutable, IntoBytes};

use super::{Endpoint, Failed};
use crate::Region;
use crate::device::Device;
use crate::memory::Span;

/// A buffer that an RDMA card registers when a long message first uses it, and not again for each
/// one. It is used as a `Vec` is, whole or by its slices, and costs nothing on other devices.
///
/// A peer that was sent a message from it could read all of it, until it is dropped.
#[derive(Debug)]
pub struct Registered<T> {
    // First, so that cards let go of the memory before it is freed.
    _region: Region,
    items: Vec<T>,
}

impl<T> Registered<T> {
    /// Ends the registration.
    pub fn into_vec(self) -> Vec<T> {
        self.items
    }
}

impl<T> Deref for Registered<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl<T> DerefMut for Registered<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items
    }
}

impl<F: Device> Endpoint<F> {
    /// Makes `items` a buffer that cards register only once, for all endpoints of the domain.
    pub fn register_buffer<T: IntoBytes + Immutable>(
        &self,
        items: Vec<T>,
    ) -> Result<Registered<T>, Failed<Vec<T>>> {
        let span = Span::of(items.as_bytes());
        // SAFETY: the items cannot move or be freed before the region is dropped.
        match unsafe { self.engine.domain().register_buffers(&[span]) } {
            Ok(_region) => Ok(Registered { _region, items }),
            Err(error) => Err(Failed {
                error,
                buffer: Some(items),
            }),
        }
    }
}
