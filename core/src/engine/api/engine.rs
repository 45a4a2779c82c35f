//! The engine, and its progress.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::active_message::Arriving;
use crate::device::{Device, DeviceList, Devices};
use crate::engine::post::{Completion, Policy, Queue};
use crate::engine::receives::Taker;
use crate::engine::runs::Direct;
use crate::engine::state::State;
use crate::{Address, Config, Domain, Platform, Result};

/// An endpoint whose operations take raw buffers. [`Endpoint`](crate::Endpoint) is its safe form.
///
/// A buffer that is posted stays the engine's until the operation has ended, or the engine is
/// dropped. A call that returns an error has started nothing. One that returns `Ok(None)` has
/// ended its operation already, and has reported it to any queue and counter.
pub struct Engine<F: Device> {
    pub(super) state: State,
    pub(super) devices: Devices<F>,
    pub(super) active: Vec<Arriving>,
}

impl<F: Device> Engine<F> {
    /// Opens an endpoint on these devices.
    pub fn new(
        config: &Config,
        platform: Arc<dyn Platform>,
        mut devices: Devices<F>,
    ) -> Result<Self> {
        let primary = devices.primary_place();
        Ok(Self {
            state: State::new(config, platform, &mut devices, primary)?,
            devices,
            active: Vec::new(),
        })
    }

    /// Moves every operation along without waiting, and returns whether there was anything to do.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.progress_by(
            #[inline(always)]
            |primary, state| primary.poll_inline(state),
        )
    }

    /// [`progress`](Self::progress), which shows `take` up to `most` receives of `queue` as they
    /// succeed. Those that it returns true for leave no entry, and are older than any entry. It is
    /// told how many it has taken so far, and their buffers are filled when this returns.
    ///
    /// Returns how many it took, and whether there was anything to do.
    #[doc(hidden)]
    #[inline(always)]
    pub fn progress_into(
        &mut self,
        queue: Queue,
        most: usize,
        take: impl Fn(usize, &Completion) -> bool + Copy,
    ) -> (usize, bool) {
        let mut taken = 0;
        let worked = self.progress_by(
            #[inline(always)]
            |primary, state| {
                let taker = Taker {
                    queue,
                    taken,
                    most,
                    take,
                };
                let mut sink = Direct { state, taker };
                let worked = primary.poll_runs(&mut sink);
                taken = sink.taker.taken;
                worked
            },
        );
        (taken, worked)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn progress_by(&mut self, poll: impl FnOnce(&mut F, &mut State) -> bool) -> bool {
        let Self { state, devices, .. } = self;
        let mut worked = state.poller.count_down() && state.look_at_clock(devices);
        if let Some(primary) = &mut devices.primary {
            worked |= poll(primary, state);
        }
        if state.poller.polled() != 0 {
            worked |= state.poll_others(devices);
        }
        if state.peers.scheduled() > 0 || !state.triggers.is_empty() {
            worked |= state.serve(devices);
        }
        worked
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn serve_fresh_work(&mut self) {
        if self.state.peers.has_fresh_work() {
            self.state.serve(&mut self.devices);
        }
    }

    /// Chooses how peers that have gone are treated from now on.
    pub fn set_policy(&mut self, policy: Policy) {
        self.state.local.policy = policy;
    }

    /// This endpoint's address, secret included.
    pub fn address(&self) -> &Address {
        &self.state.local.address
    }

    /// The regions that it serves.
    pub fn domain(&self) -> &Domain {
        self.state.tables.target.domain()
    }

    /// Its clock, randomness and sleep.
    pub fn platform(&self) -> &Arc<dyn Platform> {
        &self.state.local.platform
    }

    /// Whether a send that has completed may still need our progress, on some device.
    #[doc(hidden)]
    pub fn has_lossy_device(&mut self) -> bool {
        (0..self.devices.count()).any(|place| self.devices.at(place).is_lossy())
    }

    /// How many steps a search of all its operations takes.
    #[doc(hidden)]
    pub fn table_size(&self) -> usize {
        self.state.tables.size()
    }

    /// The names of its devices, in order.
    pub fn devices(&self) -> impl Iterator<Item = &'static str> {
        self.devices.names()
    }
}
