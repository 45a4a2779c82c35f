//! The settings that `verbs`, `mellanox` and its models share.

use core::time::Duration;

use tagwire_core::device::{MAX_HEADER, MAX_INJECT};
use tagwire_core::settings::{Kind, SILENCE_TIMEOUT, Setting, Settings};
use tagwire_core::{DIRECT_THRESHOLD, Result, error};

use super::Access;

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
    help: "The InfiniBand or RoCE port to use; `any` takes the best that opens.",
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
    help: "The InfiniBand partition key; 0 takes the first of which the port is a full member.",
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
    default: "",
    help: "The traffic class of RoCE packets: four times the DSCP, plus the ECN bits. Unset, it is \
           the port's global class, or else 106.",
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
    help: "How many messages may be on their way to each peer of an RDMA card.",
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
    default: "",
    help: "The most peers of an RDMA card. Unset, only the card and the limit on locked memory bound \
           them.",
};

static SHARED_SLOTS: Setting = Setting {
    name: "TAGWIRE_RDMA_SHARED_SLOTS",
    kind: Kind::Number(0, 4096),
    default: "",
    help: "The receive buffers that all peers of `verbs` share; 0 gives each its own. Unset, they \
           take a quarter of the limit on locked memory, and are from 32 to 1024.",
};

/// Whether equal ports take turns.
pub static SPREAD: Setting = Setting {
    name: "TAGWIRE_RDMA_SPREAD",
    kind: Kind::Switch,
    default: "on",
    help: "Whether endpoints spread over the best ports of one subnet, nearest first. Turn it off \
           if separate fabrics have the same subnet prefix.",
};

/// How many ports to use.
pub static RAILS: Setting = Setting {
    name: "TAGWIRE_RDMA_RAILS",
    kind: Kind::Number(1, 2),
    default: "1",
    help: "How many equally fast ports of `verbs` share each long transfer.",
};

static ONE_SIDED: Setting = Setting {
    name: "TAGWIRE_RDMA_ONE_SIDED",
    kind: Kind::Switch,
    default: "on",
    help: "Whether the cards of `verbs` carry out puts, gets and atomics without the target's help.",
};

static ON_DEMAND: Setting = Setting {
    name: "TAGWIRE_RDMA_ON_DEMAND",
    kind: Kind::Text("off, local or remote"),
    default: "local",
    help: "Where a card that pages on demand spares `verbs` a registration: `local` is for our end \
           of a transfer, and `remote` also lets peers' cards read any of our memory.",
};

static RELAXED: Setting = Setting {
    name: "TAGWIRE_RDMA_RELAXED_ORDERING",
    kind: Kind::Switch,
    default: "on",
    help: "Whether `verbs` lets the bus reorder the bytes of a message, which some CPUs need for \
           full bandwidth.",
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
    &SHARED_SLOTS,
    &SPREAD,
    &RAILS,
    &ONE_SIDED,
    &ON_DEMAND,
    &RELAXED,
];

/// The links that a completion queue is first made for, where each has its own receive buffers.
const FIRST_LINKS: u32 = 500;
/// Below this size, copying a buffer costs less than registering it on both sides.
const WORTH_REGISTERING: usize = 1 << 20;

/// The sizes and times of a device.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub(super) slots: u32,
    pub(super) slot_size: usize,
    pub(super) chosen_links: Option<u32>,
    shared_slots: Option<u32>,
    locked_limit: u64,
    pub(super) worth_registering: usize,
    pub(super) one_sided: bool,
    /// What the key for all our memory allows, if there is to be one.
    pub(crate) on_demand: Option<Access>,
    pub(crate) is_relaxed: bool,
    pub(super) probe: Duration,
    pub(super) silence: Duration,
}

impl Tuning {
    /// Reads them.
    pub fn new(settings: &Settings) -> Result<Self> {
        let if_chosen =
            |setting| (settings.chosen(setting).map(|_| settings.size(setting))).transpose();
        let on_demand = match settings.text(&ON_DEMAND) {
            text if text.eq_ignore_ascii_case("off") => None,
            text if text.eq_ignore_ascii_case("local") => Some(Access::LOCAL_WRITE),
            text if text.eq_ignore_ascii_case("remote") => {
                Some(Access::LOCAL_WRITE | Access::REMOTE_READ)
            }
            text => return Err(ON_DEMAND.reject(text)),
        };
        Ok(Self {
            slots: settings.number(&SLOTS)? as u32,
            slot_size: settings.size(&SLOT_SIZE)?.next_multiple_of(64),
            chosen_links: if_chosen(&LINKS)?.map(|links| links as u32),
            shared_slots: if_chosen(&SHARED_SLOTS)?.map(|slots| slots as u32),
            locked_limit: u64::MAX,
            worth_registering: if_chosen(&DIRECT_THRESHOLD)?.unwrap_or(WORTH_REGISTERING),
            one_sided: settings.switch(&ONE_SIDED)?,
            on_demand,
            is_relaxed: settings.switch(&RELAXED)?,
            probe: settings.time(&PROBE)?,
            silence: settings.time(&SILENCE_TIMEOUT)?,
        })
    }

    /// Fits what was not chosen to a limit of so many bytes of locked memory.
    pub fn within(self, locked_limit: u64) -> Self {
        Self {
            locked_limit,
            ..self
        }
    }

    /// The most links, if the user has limited them.
    pub fn link_limit(&self) -> Option<u32> {
        self.chosen_links
    }

    /// The links to make room for at the start. An adapter that cannot grow takes no more.
    pub fn links(&self) -> u32 {
        self.chosen_links.unwrap_or(FIRST_LINKS)
    }

    /// The buffers of a shared receive queue, or 0 for none.
    pub(crate) fn shared_slots(&self) -> u32 {
        let fitting = (self.locked_limit / 4 / self.slot_size as u64).clamp(32, 1024);
        self.shared_slots.unwrap_or(fitting as u32)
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
        (self.links() * 2 * self.slots).min(i32::MAX as u32 - 1)
    }
}
