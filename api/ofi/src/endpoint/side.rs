//! How the transfers of one direction are reported.

use std::cell::Cell;

use tagwire::raw::{CounterId, Flags, Post, Queue};

use crate::abi::*;

/// libfabric's flags of a transfer, and what they mean to the engine.
#[derive(Clone, Copy)]
pub struct Manner {
    pub flags: u64,
    engine: Flags,
}

impl Manner {
    /// The `fi_inject` calls, which never leave an entry unless they fail.
    pub const INJECT: Self = Self {
        flags: FI_INJECT,
        engine: Flags::COPY.union(Flags::QUIET),
    };

    #[inline(always)]
    fn new(flags: u64) -> Self {
        let mut engine = Flags::empty();
        engine.set(Flags::QUIET, flags & FI_COMPLETION == 0);
        engine.set(Flags::COPY, flags & FI_INJECT != 0);
        engine.set(Flags::MORE, flags & FI_MORE != 0);
        engine.set(Flags::FENCE, flags & FI_FENCE != 0);
        engine.set(Flags::HELD, flags & FI_TRIGGER != 0);
        engine.set(
            Flags::DELIVERED,
            flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0,
        );
        Self { flags, engine }
    }
}

/// What a side was bound to.
#[derive(Clone, Copy)]
pub struct Reports {
    pub queue: Queue,
    /// `FI_COMPLETION`, unless completion is selective.
    pub implied: u64,
    /// The counter of sends or of receives.
    pub messages: Option<CounterId>,
    pub reads: Option<CounterId>,
    pub writes: Option<CounterId>,
}

impl Reports {
    pub const NONE: Self = Self {
        queue: Queue::NONE,
        implied: 0,
        messages: None,
        reads: None,
        writes: None,
    };
}

#[derive(Clone)]
pub struct Side {
    reports: Cell<Reports>,
    defaults: Cell<u64>,
    /// Worked out ahead, as most transfers take no flags of their own.
    usual: Cell<Manner>,
}

impl Side {
    pub(super) fn new(defaults: u64) -> Self {
        Self {
            reports: Cell::new(Reports::NONE),
            defaults: Cell::new(defaults),
            usual: Cell::new(Manner::new(defaults)),
        }
    }

    pub(super) fn default_flags(&self) -> u64 {
        self.defaults.get()
    }

    pub(super) fn set_default_flags(&self, flags: u64) {
        self.defaults.set(flags);
        self.usual.set(self.manner(flags));
    }

    pub(super) fn set_reports(&self, reports: Reports) {
        self.reports.set(reports);
        self.set_default_flags(self.default_flags());
    }

    #[inline(always)]
    pub fn reports(&self) -> Reports {
        self.reports.get()
    }

    /// For a call that takes no flags.
    #[inline(always)]
    pub fn usual(&self) -> Manner {
        self.usual.get()
    }

    /// For a call whose flags replace the defaults.
    #[inline(always)]
    pub fn manner(&self, flags: u64) -> Manner {
        Manner::new(flags | self.reports().implied)
    }

    /// `label` has the flags of the completion.
    #[inline(always)]
    pub fn post(&self, label: u64, manner: Manner, context: Context) -> Post {
        let reports = self.reports();
        let counter = match label & (FI_READ | FI_WRITE) {
            0 => reports.messages,
            FI_READ => reports.reads,
            _ => reports.writes,
        };
        Post {
            context: context as u64,
            label: label as u16,
            queue: reports.queue,
            counter,
            flags: manner.engine,
        }
    }
}
