//! The tcp device: a link is one connection, made on first use.

mod connecting;
mod device;
mod greeter;
mod links;
mod listener;
mod liveness;
mod rails;
#[allow(unsafe_code)]
mod socket;
mod stream;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

#[doc(hidden)]
pub use rails::Deframer;
#[doc(hidden)]
pub use socket::Activity;
pub use socket::{Await, Ready, Socket, Sockets};
use tagwire_core::datagram::Reliable;
use tagwire_core::device::{Device, Link};
use tagwire_core::memory::{try_arc, try_box, try_push};
use tagwire_core::settings::{Kind, SILENCE_TIMEOUT, Setting, Settings};
use tagwire_core::{Platform, Result};

use crate::ip::{Network, Ports};
use device::Tcp;
use rails::RailCarrier;

static RETRIES: Setting = Setting {
    name: "TAGWIRE_TCP_RETRIES",
    kind: Kind::Number(0, 1_000_000),
    default: "9",
    help: "How often a route is tried again when connecting fails. The pause starts at 1 ms and \
           doubles up to 1 s. Unless this is 0, an unreachable network is tried for 2 s.",
};

static HOST_TIMEOUT: Setting = Setting {
    name: "TAGWIRE_TCP_HOST_TIMEOUT",
    kind: Kind::Time(Duration::from_secs(1), Duration::from_secs(12 * 3600)),
    default: "2min",
    help: "How long a peer's kernel may leave us unanswered before its host counts as down. A \
           peer that only computes is not affected.",
};

/// The settings of this device, beside those of [`ip`](crate::ip).
pub static SETTINGS: &[&Setting] = &[&RETRIES, &HOST_TIMEOUT];

/// Listens on `network`, and returns the devices to give the endpoint, in order.
pub fn open<S: Sockets>(
    settings: &Settings,
    network: Network,
    platform: Arc<dyn Platform>,
    new_sockets: impl Fn() -> Result<S>,
) -> Result<Vec<Box<dyn Device>>> {
    let timeouts = Timeouts::from_settings(settings)?;
    let new_tcp = || Tcp::new(new_sockets()?, network.clone(), timeouts, platform.clone());
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    let mut handover = None;
    if network.rail_count() > 1 {
        let shared = handover.insert(try_arc(spin::Mutex::default())?);
        let rails = RailCarrier::new(new_tcp()?, shared.clone());
        try_push(
            &mut devices,
            try_box(Reliable::new(rails, settings, platform.clone())?)?,
        )?;
    }
    let mut plain = new_tcp()?;
    plain.listen(&Ports::from_settings(settings)?, handover)?;
    try_push(&mut devices, try_box(plain)?)?;
    Ok(devices)
}

/// When to give up.
#[derive(Clone, Copy)]
struct Timeouts {
    retries: u64,
    /// For the peer's kernel.
    host: Duration,
    /// For the peer itself.
    peer: Duration,
}

impl Timeouts {
    fn from_settings(settings: &Settings) -> Result<Self> {
        Ok(Self {
            retries: settings.number(&RETRIES)?,
            host: settings.time(&HOST_TIMEOUT)?,
            peer: settings.time(&SILENCE_TIMEOUT)?,
        })
    }
}

/// What a watched socket belongs to. News may be stale, so it only ever prompts a look.
#[derive(Clone, Copy)]
enum Token {
    Link(Link),
    Pending(u32),
    Listening(u32),
}

impl Token {
    fn pack(self) -> u64 {
        match self {
            Self::Link(index) => u64::from(index),
            Self::Pending(index) => 1 << 32 | u64::from(index),
            Self::Listening(index) => 2 << 32 | u64::from(index),
        }
    }

    fn unpack(token: u64) -> Self {
        match token >> 32 {
            0 => Self::Link(token as u32),
            1 => Self::Pending(token as u32),
            _ => Self::Listening(token as u32),
        }
    }
}
