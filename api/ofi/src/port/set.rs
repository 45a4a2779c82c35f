//! The ports of a domain, a counter or an address vector.

use std::sync::Arc;

use tagwire::raw::memory::try_push;

use super::state::{Port, SharedPort};
use crate::abi::Result;
use crate::locks::Lock;

/// Each port is here once, with the number of times that it was added.
pub struct PortSet(Lock<Vec<(SharedPort, usize)>>);

impl Default for PortSet {
    fn default() -> Self {
        Self(Lock::new(Vec::new()))
    }
}

impl PortSet {
    pub fn add(&self, port: &SharedPort) -> Result {
        let mut ports = self.0.lock();
        match ports.iter_mut().find(|(other, _)| Arc::ptr_eq(other, port)) {
            Some((_, count)) => *count += 1,
            None => try_push(&mut ports, (port.clone(), 1))?,
        }
        Ok(())
    }

    /// Undoes one [`add`](Self::add).
    pub fn remove(&self, port: &SharedPort) {
        self.0.lock().retain_mut(|(other, count)| {
            *count -= usize::from(Arc::ptr_eq(other, port));
            *count > 0
        });
    }

    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    /// The ports as they are now, for a wait that must not hold the set's lock.
    pub fn snapshot(&self) -> Vec<SharedPort> {
        self.0.lock().iter().map(|(port, _)| port.clone()).collect()
    }

    pub fn each(&self, mut visit: impl FnMut(&mut Port)) {
        for (port, _) in self.0.lock().iter() {
            visit(&mut port.lock());
        }
    }

    /// Makes progress on all. Returns whether there was anything to do, or `None` if it is empty.
    pub fn progress(&self) -> Option<bool> {
        let ports = self.0.lock();
        let worked = ports.iter().map(|(port, _)| port.lock().progress());
        worked.reduce(|one, other| one | other)
    }
}
