//! The engine under every API: operations on raw buffers, and the loop that moves them along.
//!
//! A call posts an operation and starts it if it can. [`Engine::progress`] then does three things
//! in order. Devices deliver bytes to the engine's state, which matches, stores and completes, and
//! notes what must be sent in reply. Connections with something to send are served. Now and then,
//! devices and timers get a tick.
//!
//! The hot paths are inlined into their callers, except without an OS: a copy at each call would
//! take an image past its budget for code.

mod active;
mod buffers;
mod checkpoint;
mod close;
mod completions;
mod connection;
mod credit;
mod idle;
mod inbound;
mod links;
mod one_sided;
mod op;
mod ops;
mod outbox;
mod peers;
mod post;
mod receive;
mod rendezvous;
mod send;
mod target;
mod transmit;
mod triggers;
mod unexpected;
mod windows;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

pub use active::{ActiveMessage, MAX_ACTIVE_ARGS, MAX_ACTIVE_PAYLOAD};
pub use buffers::Buffers;
pub use idle::{Idle, Rest};
pub use one_sided::{Atomic, MAX_ATOMIC};
pub use post::{Completion, CounterId, Flags, OpId, OpKind, Policy, Post, Queue};
pub use send::Inject;
pub use target::Reporting;
pub use unexpected::{ClaimId, Status};

use crate::address::Routes;
use crate::config::Tuning;
use crate::device::{Device, DeviceList, Devices, Limits};
use crate::matching::{Posted, Unexpected};
use crate::memory::try_push;
use crate::slab::Slab;
use crate::{Address, Config, Domain, Instant, JobKey, Peer, Platform, Result};

const TICK: Duration = Duration::from_millis(1);
/// The most calls of `progress` between two looks at the clock.
const LONGEST_STRIDE: u32 = 32;

/// An endpoint whose operations take raw buffers. [`Endpoint`](crate::Endpoint) is its safe form.
///
/// A buffer that is posted stays the engine's until the operation has ended, or the engine is
/// dropped. A call that returns an error has started nothing. One that returns `Ok(None)` has
/// ended its operation already, and has reported it to any queue and counter.
pub struct Engine<F: Device> {
    state: State,
    devices: Devices<F>,
}

/// All but the devices, which deliver into it.
struct State {
    peers: peers::Peers,
    ops: ops::Ops,
    /// Tagged receives, then the others, so that neither walks past the other's.
    posted: [Posted; 2],
    unexpected: Unexpected<unexpected::Arrival>,
    claimed: Slab<unexpected::Arrival>,
    budget: credit::Budget,
    pool: buffers::Pool,
    /// What the engine's copies of outgoing bytes cost.
    copied: u64,

    kinds: Vec<DeviceKind>,
    /// The place of the device that is delivering.
    device: u8,
    primary: u8,
    /// A bit for each other device that wants polling.
    polled: u32,
    pace: Pace,
    next_timer: Instant,
    idling: idle::History,

    triggers: triggers::Triggers,
    reporting: Vec<Reporting>,
    windows: windows::Allocated,
    active: Vec<active::Arriving>,
    pause: checkpoint::Pause,
    closing: bool,
    policy: Policy,
    /// The operation that a close last found pending.
    last_pending: u32,

    address: Address,
    job_key: JobKey,
    domain: Domain,
    tuning: Tuning,
    platform: Arc<dyn Platform>,
}

/// What a sink needs to know of a device that it cannot call.
struct DeviceKind {
    name: &'static str,
    limits: Limits,
}

/// When to tick. Reading the clock costs as much as a poll, so a caller that spins reads it at
/// lengthening strides, and one that calls rarely reads it every time.
#[derive(Default)]
struct Pace {
    countdown: u32,
    stride: u32,
    next_tick: Instant,
    /// The devices were armed, so the next progress must begin with a tick.
    armed: bool,
}

impl<F: Device> Engine<F> {
    /// Opens an endpoint on these devices.
    pub fn new(
        config: &Config,
        platform: Arc<dyn Platform>,
        mut devices: Devices<F>,
    ) -> Result<Self> {
        let mut state = State::new(config, platform, &mut devices)?;
        state.start_devices(devices.primary_place(), &mut devices)?;
        Ok(Self { state, devices })
    }

    /// Moves every operation along without waiting, and returns whether there was anything to do.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let Self { state, devices } = self;
        let mut worked = false;
        match state.pace.countdown.checked_sub(1) {
            Some(left) => state.pace.countdown = left,
            None => state.look_at_clock(devices),
        }
        if let Some(primary) = &mut devices.primary {
            state.device = state.primary;
            worked = primary.poll_inline(state);
        }
        if state.polled != 0 {
            worked |= state.poll_others(devices);
        }
        if state.peers.scheduled() > 0 || !state.triggers.is_empty() {
            worked |= state.serve(devices);
        }
        worked
    }

    /// Chooses how peers that have gone are treated from now on.
    pub fn set_policy(&mut self, policy: Policy) {
        self.state.policy = policy;
    }

    /// This endpoint's address, secret included.
    pub fn address(&self) -> &Address {
        &self.state.address
    }

    /// The regions that it serves.
    pub fn domain(&self) -> &Domain {
        &self.state.domain
    }

    /// Its clock, randomness and sleep.
    pub fn platform(&self) -> &Arc<dyn Platform> {
        &self.state.platform
    }

    /// The names of its devices, in order.
    pub fn devices(&self) -> impl Iterator<Item = &'static str> {
        self.devices.names()
    }

    /// Learns of a peer, or of a known one's new routes. The connection is made on first use.
    pub fn add_peer(&mut self, address: &Address) -> Result<Peer> {
        self.state.learn(address)
    }

    /// The peer with this [id](Address::id), if it was added or has connected.
    pub fn find_peer(&self, id: u64) -> Option<Peer> {
        self.state.peers.find(id)
    }

    /// How many peers it knows of.
    pub fn peer_count(&self) -> u32 {
        self.state.peers.count()
    }

    /// A peer's address. If the peer made itself known by connecting, it lacks the secret.
    pub fn peer_address(&self, peer: Peer) -> Result<&Address> {
        self.state.peers.address(peer)
    }
}

impl<F: Device> Drop for Engine<F> {
    fn drop(&mut self) {
        if self.state.platform.is_inherited() {
            return;
        }
        self.abort();
        // Naming no descriptors cannot fail, and these are about to be closed.
        let _ = self.state.platform.watch(&[]);
    }
}

impl State {
    fn new(
        config: &Config,
        platform: Arc<dyn Platform>,
        devices: &mut dyn DeviceList,
    ) -> Result<Self> {
        let tuning = Tuning::read(&config.settings)?;
        let mut private_key = JobKey([0; 16]);
        platform.fill_random(&mut private_key.0)?;
        let job_key = config.job_key.unwrap_or(private_key);
        let (routes, random) = (routes_of(devices), platform.random()?);
        let id = config
            .choose_id
            .map_or(random, |choose| choose(&routes, random));
        Ok(Self {
            peers: peers::Peers::default(),
            ops: ops::Ops::new(tuning.max_operations)?,
            posted: Default::default(),
            unexpected: Unexpected::default(),
            claimed: Slab::default(),
            budget: credit::Budget::new(tuning.unexpected_budget),
            pool: buffers::Pool::new((tuning.unexpected_budget / 32).min(1 << 30) as usize),
            copied: 0,
            kinds: Vec::new(),
            device: 0,
            primary: 0,
            polled: 0,
            pace: Pace::default(),
            next_timer: Instant::NEVER,
            idling: idle::History::default(),
            triggers: triggers::Triggers::default(),
            reporting: Vec::new(),
            windows: windows::Allocated::default(),
            active: Vec::new(),
            pause: checkpoint::Pause::default(),
            closing: false,
            policy: Policy::empty(),
            last_pending: 0,
            address: Address::new(id, platform.host(), job_key.secret_of(id), routes),
            job_key,
            domain: config.domain.clone().map_or_else(Domain::new, Ok)?,
            tuning,
            platform,
        })
    }

    fn start_devices(&mut self, primary: Option<u8>, devices: &mut dyn DeviceList) -> Result<()> {
        let mut descriptors = Vec::new();
        self.kinds.clear();
        (self.primary, self.polled, self.pace) = (primary.unwrap_or(u8::MAX), 0, Pace::default());
        for place in 0..devices.count() {
            let device = devices.at(place);
            device.start(&self.address)?;
            try_push(
                &mut self.kinds,
                DeviceKind {
                    name: device.name(),
                    limits: device.limits(),
                },
            )?;
            if let Some(descriptor) = device.descriptor() {
                try_push(&mut descriptors, descriptor)?;
            }
        }
        self.platform.watch(&descriptors)
    }

    fn look_at_clock(&mut self, devices: &mut dyn DeviceList) {
        if !self.pace.armed && self.platform.coarse_now() < self.pace.next_tick {
            self.pace.stride = (2 * self.pace.stride + 1).min(LONGEST_STRIDE);
            self.pace.countdown = self.pace.stride;
            return;
        }
        let now = self.platform.now();
        self.pace = Pace {
            next_tick: now + TICK,
            ..Pace::default()
        };
        for place in 0..devices.count() {
            self.device = place;
            let wants_polling = devices.at(place).tick(now, self);
            self.set_polled(place, wants_polling);
        }
        if now >= self.next_timer {
            self.run_timers(now);
        }
    }

    fn set_polled(&mut self, place: u8, wanted: bool) {
        self.polled &= !(1 << place);
        self.polled |= u32::from(wanted && place != self.primary) << place;
    }

    fn poll_others(&mut self, devices: &mut dyn DeviceList) -> bool {
        let (mut left, mut worked) = (self.polled, false);
        while left != 0 {
            self.device = left.trailing_zeros() as u8;
            left &= left - 1;
            worked |= devices.at(self.device).poll(self);
        }
        worked
    }

    fn all_peers(&self) -> impl Iterator<Item = Peer> + use<> {
        (0..self.peers.count()).map(Peer)
    }
}

fn routes_of(devices: &mut dyn DeviceList) -> Routes {
    let mut routes = Routes::default();
    for place in 0..devices.count() {
        devices.at(place).advertise(&mut routes);
    }
    routes
}
