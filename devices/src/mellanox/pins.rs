//! Registrations that a region holds, and that whichever thread revokes it must be able to end.

use alloc::sync::{Arc, Weak};

use spin::Mutex;
use tagwire_core::Result;
use tagwire_core::memory::try_box;

use crate::rdma::{Pin, Registrar, Registration};

struct Owner<K: Registrar> {
    kernel: Weak<Mutex<K>>,
    registration: Option<Registration>,
}

impl<K: Registrar> Drop for Owner<K> {
    fn drop(&mut self) {
        if let Some((kernel, registration)) = self.kernel.upgrade().zip(self.registration.take()) {
            kernel.lock().deregister(registration);
        }
    }
}

/// Makes a pin of a registration.
pub(super) type Keep<K> = fn(&Arc<Mutex<K>>, Registration) -> Result<Pin>;

pub(super) fn keep<K: Registrar + 'static>(
    kernel: &Arc<Mutex<K>>,
    registration: Registration,
) -> Result<Pin> {
    Ok(Pin {
        local_key: registration.local_key,
        remote_key: registration.remote_key,
        owner: try_box(Owner {
            kernel: Arc::downgrade(kernel),
            registration: Some(registration),
        })?,
    })
}
