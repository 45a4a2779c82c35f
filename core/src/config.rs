//! What an endpoint is opened with.

use core::time::Duration;

use crate::address::Routes;
use crate::device::MAX_INJECT;
use crate::settings::{Kind, SILENCE_TIMEOUT, Setting, Settings};
use crate::{Domain, JobKey, Result};

/// The choices behind an endpoint. The default has no job key and the default settings.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Config {
    /// Lets the endpoints of a job reach each other without knowing each other's secrets. Without
    /// one, only holders of the address get in.
    pub job_key: Option<JobKey>,
    /// The values of [`SETTINGS`].
    pub settings: Settings,
    /// The regions to serve, if they are shared with other endpoints.
    pub domain: Option<Domain>,
    /// Makes the endpoint's id from its routes and a random word, which is otherwise the id.
    pub choose_id: Option<fn(&Routes, u64) -> u64>,
}

/// The settings of the core.
pub static SETTINGS: &[&Setting] = &[
    &INLINE_LIMIT,
    &EAGER_LIMIT,
    &DIRECT_THRESHOLD,
    &UNEXPECTED_BUDGET,
    &SEND_BUDGET,
    &MAX_OPERATIONS,
    &SPIN_TIME,
    &YIELD_TIME,
    &SILENCE_TIMEOUT,
    &CLOSE_TIMEOUT,
];

static INLINE_LIMIT: Setting = Setting {
    name: "TAGWIRE_INLINE_LIMIT",
    kind: Kind::Bytes(0, MAX_INJECT as u64),
    default: "4K",
    help: "The longest send that may end at once, with no record kept of it. At 4K, shared \
           memory does so for any message that it sends before its receive is known.",
};

static EAGER_LIMIT: Setting = Setting {
    name: "TAGWIRE_EAGER_LIMIT",
    kind: Kind::Bytes(0, 1 << 30),
    default: "",
    help: "The longest message sent before its receive is known. Unset, each device chooses.",
};

/// The length from which buffers are copied directly.
pub static DIRECT_THRESHOLD: Setting = Setting {
    name: "TAGWIRE_DIRECT_THRESHOLD",
    kind: Kind::Bytes(1, 1 << 60),
    default: "",
    help: "The shortest rendezvous, put or get that is copied directly between the two buffers. \
           Unset, each device chooses.",
};

/// The budget for messages that arrive early.
pub static UNEXPECTED_BUDGET: Setting = Setting {
    name: "TAGWIRE_UNEXPECTED_BUDGET",
    kind: Kind::Bytes(0, 1 << 40),
    default: "256M",
    help: "The memory for payloads that arrive before their receive. Past it, senders keep them.",
};

/// The budget for sends that were taken and have yet to leave.
pub static SEND_BUDGET: Setting = Setting {
    name: "TAGWIRE_SEND_BUDGET",
    kind: Kind::Bytes(0, 1 << 40),
    default: "64M",
    help: "The memory for small sends that were taken at once and have yet to leave, and for \
           one-sided operations that wait their turn. Past it, the caller is held back.",
};

pub(crate) static MAX_OPERATIONS: Setting = Setting {
    name: "TAGWIRE_MAX_OPERATIONS",
    kind: Kind::Number(1, 1 << 30),
    default: "1073741824",
    help: "A guard against leaks: the most operations pending or unread on an endpoint, and the \
           most envelopes that it keeps for one peer. By default only memory limits them.",
};

static SPIN_TIME: Setting = Setting {
    name: "TAGWIRE_SPIN_TIME",
    kind: Kind::Time(Duration::ZERO, Duration::from_secs(3600)),
    default: "30us",
    help: "How long an idle wait polls before it starts to yield the CPU.",
};

static YIELD_TIME: Setting = Setting {
    name: "TAGWIRE_YIELD_TIME",
    kind: Kind::Time(Duration::ZERO, Duration::from_secs(3600)),
    default: "500us",
    help: "How long an idle wait yields between polls before it sleeps.",
};

/// No close takes longer, however many peers there are.
pub(crate) const LONGEST_CLOSE: Duration = Duration::from_secs(600);

pub(crate) static CLOSE_TIMEOUT: Setting = Setting {
    name: "TAGWIRE_CLOSE_TIMEOUT",
    kind: Kind::Time(Duration::ZERO, LONGEST_CLOSE),
    default: "10s",
    help: "How long a graceful close waits for sends that are still pending. It is raised to 1 s \
           per 100 peers. Only if it is set does it also limit the wait for living peers to take \
           the sends that were reported complete.",
};

/// The settings of the core, read.
#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    pub inline_limit: usize,
    pub eager_limit: Option<usize>,
    pub direct_threshold: Option<usize>,
    pub unexpected_budget: u64,
    pub send_budget: u64,
    /// `None` unless the user chose a limit.
    pub max_operations: Option<usize>,
    pub spin_time: Duration,
    pub yield_time: Duration,
    pub silence_timeout: Duration,
    pub close_timeout: Duration,
    /// The user chose `close_timeout`, so it may give up what was reported complete.
    pub close_has_deadline: bool,
}

impl Tuning {
    pub fn read(settings: &Settings) -> Result<Self> {
        let if_chosen = |setting| {
            settings
                .chosen(setting)
                .map(|_| settings.size(setting))
                .transpose()
        };
        Ok(Self {
            inline_limit: settings.size(&INLINE_LIMIT)?,
            eager_limit: if_chosen(&EAGER_LIMIT)?,
            direct_threshold: if_chosen(&DIRECT_THRESHOLD)?,
            unexpected_budget: settings.number(&UNEXPECTED_BUDGET)?,
            send_budget: settings.number(&SEND_BUDGET)?,
            max_operations: if_chosen(&MAX_OPERATIONS)?,
            spin_time: settings.time(&SPIN_TIME)?,
            yield_time: settings.time(&YIELD_TIME)?,
            silence_timeout: settings.time(&SILENCE_TIMEOUT)?,
            close_timeout: settings.time(&CLOSE_TIMEOUT)?,
            close_has_deadline: settings.chosen(&CLOSE_TIMEOUT).is_some(),
        })
    }
}
