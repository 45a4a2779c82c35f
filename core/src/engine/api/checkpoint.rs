//! Pausing links so that a process can be saved, and resuming on the same links or on new ones.

use alloc::sync::Arc;
use core::sync::atomic::{AtomicU64, Ordering};

use super::engine::Engine;
use crate::device::{Device, Devices};
use crate::engine::link::Purpose;
use crate::engine::poller::Poller;
use crate::engine::state::prepare;
use crate::memory::try_arc;
use crate::{Address, Instant, Platform, Result, error};

/// Stands in between two platforms. Its time passes as it is read, so that every wait ends.
struct Absent(AtomicU64);

impl Platform for Absent {
    fn now(&self) -> Instant {
        Instant(self.0.fetch_add(1_000_000, Ordering::Relaxed))
    }

    fn fill_random(&self, _: &mut [u8]) -> Result<()> {
        Err(error!(Closed, "the endpoint's restart has not finished"))
    }
}

impl<F: Device> Engine<F> {
    /// Starts to drain the links, and holds all that is posted from now on. Peers take part
    /// through their ordinary progress, and hold what they post to us.
    pub fn pause(&mut self) {
        if self.state.local.pause.begin() {
            for connection in self
                .state
                .peers
                .iter_mut()
                .filter(|it| it.link.opened() > 0)
            {
                connection.join_checkpoint();
            }
            self.state.wake_all();
            self.state.serve(&mut self.devices);
        }
    }

    /// Whether it is paused and every link has drained.
    pub fn is_paused(&self) -> bool {
        let pause = self.state.local.pause;
        pause.is_on()
            && self
                .state
                .peers
                .iter()
                .all(|connection| match connection.link.open_path() {
                    Some(_) => connection
                        .checkpoint()
                        .is_some_and(|it| it.is_drained(pause)),
                    None => connection.link.is_detached(),
                })
    }

    /// Ends a pause. Links that are gone are made again, to the addresses last added.
    pub fn resume(&mut self) {
        let state = &mut self.state;
        if !state.local.pause.end() {
            return;
        }
        let has_restarted = core::mem::take(&mut state.local.has_restarted);
        for peer in state.peers.all() {
            let purpose = match state.peers.get(peer).map(|it| &it.link) {
                Some(link) => link.purpose().filter(|_| link.attempts().is_empty()),
                // A peer that has yet to talk to us may know only our old address.
                None if has_restarted
                    && state.peers.is_added(peer)
                    && state.peers.failure(peer).is_none() =>
                {
                    Some(Purpose::Announce)
                }
                None => None,
            };
            if let Some(purpose) = purpose {
                // Only an announcement needs memory, and it can be done without.
                let _ = state.start_dialing(peer, purpose, None);
            }
        }
        state.wake_all();
        state.serve(&mut self.devices);
    }

    /// Drops the links, devices and platform of a paused endpoint, with all their descriptors and
    /// mappings, and then takes those that `reopen` gives. That is the moment to save the process.
    /// The address keeps its id and secret and gets new routes. After an error, restart again.
    pub fn restart(
        &mut self,
        reopen: impl FnOnce() -> Result<(Arc<dyn Platform>, Devices<F>)>,
    ) -> Result<()> {
        if !self.is_paused() {
            return Err(error!(
                Busy,
                "an endpoint restarts only once it is paused and drained"
            ));
        }
        for peer in self.state.peers.all() {
            if self.device_of(peer).is_some() {
                self.state.detach(peer);
                self.state.serve_peer(peer, &mut self.devices);
            }
        }
        self.drop_devices()?;
        let (local, devices) = (&mut self.state.local, &mut self.devices);
        (local.platform, *devices) = reopen()?;
        let (old, host) = (local.address, local.platform.host());
        let (routes, cards) = prepare(devices, self.state.tables.target.domain());
        local.address = Address::new(old.id(), host, *old.secret(), routes);
        local.cards = cards;
        local.has_restarted = true;
        // The new clock need not agree with the old.
        local.next_trim = Default::default();
        let primary = devices.primary_place();
        match Poller::start(devices, primary, &local.address, &*local.platform) {
            Ok(poller) => self.state.poller = poller,
            Err(error) => return self.drop_devices().and(Err(error)),
        }
        Ok(())
    }

    fn drop_devices(&mut self) -> Result<()> {
        if let Some(observer) = self.state.observer() {
            observer.suspend();
        }
        // The new clock need not agree with the old.
        self.state.watch.update(|it| it.next_look = Instant(0));
        let platform = &mut self.state.local.platform;
        platform.watch(&[])?;
        self.devices = Devices::default();
        self.state.poller = Poller::default();
        *platform = try_arc(Absent(platform.now().0.into()))?;
        Ok(())
    }
}
