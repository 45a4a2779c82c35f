//! The settings that `verbs`, `mellanox` and its models share.

use core::time::Duration;

use tagwire_core::device::{MAX_HEADER, MAX_INJECT};
use tagwire_core::settings::{Kind, SILENCE_TIMEOUT, Setting, Settings};
use tagwire_core::{Result, error};

/// Every link starts with this many credits, since no peer has fewer slots.
pub(super) const MIN_SLOTS: u32 = 8;
pub(super) const MIN_SLOT_SIZE: usize = MAX_HEADER + MAX_INJECT;

/// Which port to open.
pub static PORT: Setting = Setting {
    name: "TAGWIRE_RDMA_PORT",
    kind: Kind::Text(if cfg!(target_os = "illumos") {
        "any, a partition link such as pFFFF.ibp0, or a name in /etc/dapl/ibhosts"
    } else {
        "any, a card such as mlx5_0, or a card and port such as mlx5_0:1"
    }),
    default: "any",
    help: "The InfiniBand or RoCE port to use; `any` takes the first that is active.",
};

/// Which of a port's addresses to use.
pub static GID: Setting = Setting {
    name: "TAGWIRE_RDMA_GID",
    kind: Kind::Text("auto, or an index from 0 to 255"),
    default: "auto",
    help: "The entry of the port's GID table to use; `auto` prefers RoCE v2 over IPv4.",
};

/// Which partition to join.
pub static PKEY: Setting = Setting {
    name: "TAGWIRE_RDMA_PKEY",
    kind: Kind::Number(0, 0xffff),
    default: "0",
    help: "The InfiniBand partition key; 0 takes the first in the port's table.",
};

pub(super) static SERVICE_LEVEL: Setting = Setting {
    name: "TAGWIRE_RDMA_SL",
    kind: Kind::Number(0, 15),
    default: "0",
    help: "The service level of queue pairs.",
};

pub(super) static TRAFFIC_CLASS: Setting = Setting {
    name: "TAGWIRE_RDMA_TRAFFIC_CLASS",
    kind: Kind::Number(0, 255),
    default: "0",
    help: "The traffic class of RoCE packets: four times the DSCP, plus the ECN bits.",
};

pub(super) static ACK_TIMEOUT: Setting = Setting {
    name: "TAGWIRE_RDMA_ACK_TIMEOUT",
    kind: Kind::Time(Duration::from_micros(8), Duration::from_secs(3600)),
    default: "1s",
    help: "How long a card waits for the peer's card before it tries again, which it does 7 times.",
};

static PROBE: Setting = Setting {
    name: "TAGWIRE_RDMA_PROBE",
    kind: Kind::Time(Duration::from_millis(10), Duration::from_secs(3600)),
    default: "1s",
    help: "How often the card checks that each peer's queue pair still exists.",
};

static SLOTS: Setting = Setting {
    name: "TAGWIRE_RDMA_SLOTS",
    kind: Kind::Number(MIN_SLOTS as u64, 1024),
    default: "32",
    help: "The number of receive buffers for each peer of an RDMA card.",
};

static SLOT_SIZE: Setting = Setting {
    name: "TAGWIRE_RDMA_SLOT_SIZE",
    kind: Kind::Bytes(MIN_SLOT_SIZE as u64, 256 << 10),
    default: "8K",
    help: "The size of each send and receive buffer of an RDMA card.",
};

pub(super) static LINKS: Setting = Setting {
    name: "TAGWIRE_RDMA_LINKS",
    kind: Kind::Number(1, 1 << 20),
    default: "500",
    help: "The most queue pairs of an endpoint, which sizes its completion queue.",
};

/// The settings of this module.
pub static SETTINGS: &[&Setting] = &[
    &PORT,
    &GID,
    &PKEY,
    &SERVICE_LEVEL,
    &TRAFFIC_CLASS,
    &ACK_TIMEOUT,
    &PROBE,
    &SLOTS,
    &SLOT_SIZE,
    &LINKS,
];

/// The sizes and times of a device.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub(super) slots: u32,
    pub(super) slot_size: usize,
    pub(super) links: u32,
    pub(super) probe: Duration,
    pub(super) silence: Duration,
}

impl Tuning {
    /// Reads them.
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            slots: settings.number(&SLOTS)? as u32,
            slot_size: settings.size(&SLOT_SIZE)?.next_multiple_of(64),
            links: settings.number(&LINKS)? as u32,
            probe: settings.time(&PROBE)?,
            silence: settings.time(&SILENCE_TIMEOUT)?,
        })
    }

    /// The most queue pairs of an endpoint.
    pub fn links(&self) -> u32 {
        self.links
    }

    /// Fails if a card whose completion queues hold `most` entries is too small.
    pub fn check_completions(&self, most: u32) -> Result<()> {
        let (needed, links, slots) = (self.completions(), LINKS.name, SLOTS.name);
        if needed > most {
            return Err(error!(
                Exhausted,
                "the card queues {most} completions, not {needed}; lower {links} or {slots}"
            ));
        }
        Ok(())
    }

    /// The size of a completion queue that cannot overflow, even if every pair fails while full.
    /// It is less than 2^31.
    pub fn completions(&self) -> u32 {
        (self.links * 2 * self.slots).min(i32::MAX as u32 - 1)
    }
}
