//! Links over packets that may be lost.
//!
//! A [`Carrier`] moves packets. [`Reliable`] turns any carrier into a
//! [`Device`](crate::device::Device). It opens and watches its links with a connection
//! manager, which a device that is reliable by itself can also use alone.

mod carrier;
mod lossy;
mod manager;
mod reliable;

use core::time::Duration;

pub use carrier::{Capacity, Carrier, Fault, Inbox, MAX_BURST, MIN_MTU, Packet};
pub use lossy::Lossy;
#[doc(hidden)]
pub use manager::{Event, MAX_MESSAGE, MAX_PRIVATE, MAX_ROUTES, Manager, Private, Transmit};
pub use reliable::Reliable;

use crate::settings::{Kind, Setting};

/// The settings of this module.
pub static SETTINGS: &[&Setting] = &[&BUFFERS, &KEEPALIVE, &DROP_PERCENT];

/// The budget for bytes that wait for an acknowledgement, or for earlier bytes.
pub static BUFFERS: Setting = Setting {
    name: "TAGWIRE_DATAGRAM_BUFFERS",
    kind: Kind::Bytes(32 << 10, 64 << 30),
    default: if cfg!(target_os = "none") {
        "256K"
    } else {
        "32M"
    },
    help: "Memory that a lossy device may use for resending and reordering, over all its peers.",
};

/// How often a quiet peer is probed.
pub static KEEPALIVE: Setting = Setting {
    name: "TAGWIRE_KEEPALIVE",
    kind: Kind::Time(Duration::from_millis(1), Duration::from_secs(3600)),
    default: "500ms",
    help: "How often a datagram device probes a quiet peer, so that its host can report it dead.",
};

/// The share of packets that [`Lossy`] drops.
pub static DROP_PERCENT: Setting = Setting {
    name: "TAGWIRE_DROP_PERCENT",
    kind: Kind::Number(0, 100),
    default: "0",
    help: "For tests: the share of its outgoing packets that a lossy device drops on purpose.",
};
