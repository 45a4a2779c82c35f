//! An engine, with the peers that its address vector names.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagwire::raw::Engine;
use tagwire::{Address, Peer};
use tagwire_core::memory::try_push;

use crate::abi::*;
use crate::completion::Alarm;
use crate::error::{Errno, Result};
use crate::gate::Visit;
use crate::vector::Vector;

/// A peer, and one of its receive contexts.
pub type Destination = (Peer, u16);

pub type SharedPort = Arc<RefCell<Port>>;

pub struct Port {
    /// The peers that were used so far, by their index in the vector.
    peers: Vec<Option<Peer>>,
    pub vector: Option<Arc<Vector>>,
    pub engine: Engine,
}

impl Port {
    pub fn new(engine: Engine) -> Self {
        Self {
            peers: Vec::new(),
            vector: None,
            engine,
        }
    }

    /// The engine's progress, for callers that are not worth their own copy of it.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.engine.progress()
    }

    #[inline(always)]
    pub fn destination(&mut self, address: FiAddr) -> Result<Destination> {
        match self.peers.get(address as usize) {
            Some(Some(peer)) => Ok((*peer, 0)),
            _ => self.look_up(address),
        }
    }

    #[cold]
    fn look_up(&mut self, address: FiAddr) -> Result<Destination> {
        let vector = self.vector.as_ref().ok_or(Errno(FI_ENOAV))?;
        let (index, context) = vector.split(address);
        if let Some(Some(peer)) = self.peers.get(index) {
            return Ok((*peer, context));
        }
        let peer = self.engine.add_peer(&vector.resolve(index)?)?;
        // Another process may change a shared vector without our knowing.
        if !vector.is_shared() {
            let len = self.peers.len().max(index + 1);
            self.peers.try_reserve(len - self.peers.len())?;
            self.peers.resize(len, None);
            self.peers[index] = Some(peer);
        }
        Ok((peer, context))
    }

    /// Notes that an entry has left `vector`.
    pub fn forget(&mut self, vector: &Vector, index: usize) {
        if self
            .vector
            .as_deref()
            .is_some_and(|ours| std::ptr::eq(ours, vector))
            && let Some(peer) = self.peers.get_mut(index)
        {
            *peer = None;
        }
    }

    /// What the application calls `peer`, or else the peer's address.
    pub fn source(&mut self, peer: Peer) -> std::result::Result<FiAddr, Option<Address>> {
        let address = *self.engine.peer_address(peer).map_err(|_| None)?;
        let index = self
            .vector
            .as_ref()
            .and_then(|vector| vector.find(&address));
        index.map(|index| index as FiAddr).ok_or(Some(address))
    }

    /// Returns false if there is work now.
    fn arm(&mut self, alarm: &Alarm) -> Result<bool> {
        let engine = &mut self.engine;
        let descriptor = engine.platform().descriptor()?;
        let Some(until) = engine.arm() else {
            return Ok(false);
        };
        let patience =
            (until != tagwire_core::Instant::NEVER).then(|| until - engine.platform().now());
        alarm.watch(descriptor, patience).map(|()| true)
    }
}

/// All the ports of a domain.
#[derive(Default)]
pub struct Ports(RefCell<Vec<SharedPort>>);

impl Ports {
    pub fn add(&self, port: &SharedPort) -> Result {
        Ok(try_push(&mut self.0.borrow_mut(), port.clone())?)
    }

    pub fn each(&self, mut visit: impl FnMut(&mut Port)) {
        self.0
            .borrow()
            .iter()
            .for_each(|port| visit(&mut port.borrow_mut()));
    }

    /// Returns whether there was anything to do.
    pub fn progress(&self) -> bool {
        let mut worked = false;
        self.each(|port| worked |= port.progress());
        worked
    }

    /// Makes progress until `done` holds, in the middle of a call that cannot be put off.
    pub fn progress_until(&self, mut done: impl FnMut() -> bool) {
        while !done() {
            if !self.progress() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// Prepares for a sleep that `alarm` ends, unless there is work or `ready` holds.
    pub fn arm(
        &self,
        visit: Visit<'_>,
        alarm: &Arc<Alarm>,
        ready: impl FnOnce() -> bool,
    ) -> Result<bool> {
        if self.progress() || ready() {
            return Ok(false);
        }
        for port in self.0.borrow().iter() {
            if !port.borrow_mut().arm(alarm)? {
                return Ok(false);
            }
        }
        visit.leave_to_sleep(alarm).map(|()| true)
    }

    /// Closes a port gracefully. Its peers may be the others, so they all keep running.
    pub fn close(&self, port: &SharedPort) {
        let deadline = Instant::now() + port.borrow_mut().engine.close_timeout(None);
        port.borrow_mut().engine.begin_close();
        self.progress_until(|| port.borrow_mut().engine.is_settled() || Instant::now() > deadline);
        self.0
            .borrow_mut()
            .retain(|other| !Arc::ptr_eq(other, port));

        let mut port = port.borrow_mut();
        if !port.engine.is_settled() {
            log::warn!("peers had not taken all that was sent by TAGWIRE_CLOSE_TIMEOUT");
        }
        port.engine.abort();
        port.vector = None;
    }
}
