//! What a transfer needs to know of its endpoint, worked out ahead.

use std::cell::UnsafeCell;

use tagwire::raw::{CounterId, Flags, Post, Queue};

use crate::abi::*;
use crate::port::state::{Port, SharedPort};

/// Where the transfers of one direction are reported.
#[derive(Clone, Copy)]
pub struct Reports {
    pub queue: Queue,
    /// The place of that queue's feed in the port.
    pub feed: Option<usize>,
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
        feed: None,
        implied: 0,
        messages: None,
        reads: None,
        writes: None,
    };

    /// `label` has the flags of the completion.
    #[inline(always)]
    pub fn post(&self, label: u16, flags: Flags, context: Context) -> Post {
        let counter = match u64::from(label) & (FI_READ | FI_WRITE) {
            0 => self.messages,
            FI_READ => self.reads,
            _ => self.writes,
        };
        Post {
            counter,
            ..self.message_post(label, flags, context)
        }
    }

    #[inline(always)]
    pub fn message_post(&self, label: u16, flags: Flags, context: Context) -> Post {
        Post {
            context: context.bits(),
            label,
            queue: self.queue,
            counter: self.messages,
            flags,
        }
    }
}

/// What libfabric's flags of a transfer mean to the engine.
#[inline(always)]
pub fn engine_flags(flags: u64) -> Flags {
    let has = |any: u64| flags & any != 0;
    let mut engine = Flags::empty();
    engine.set(Flags::QUIET, !has(FI_COMPLETION));
    engine.set(Flags::COPY, has(FI_INJECT));
    engine.set(Flags::MORE, has(FI_MORE));
    engine.set(Flags::FENCE, has(FI_FENCE));
    engine.set(Flags::HELD, has(FI_TRIGGER));
    engine.set(Flags::SYNC, has(FI_MATCH_COMPLETE));
    engine.set(
        Flags::DELIVERED,
        has(FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE),
    );
    engine
}

#[derive(Clone, Copy)]
pub struct Side {
    pub reports: Reports,
    /// The flags of a call that takes none.
    pub defaults: u64,
    /// The same, for the engine.
    pub engine_defaults: Flags,
    /// Whether such a call is a single call of the engine.
    pub is_plain: bool,
    /// Whether, besides, no counter counts its messages.
    pub is_uncounted: bool,
    /// Whether, besides, each leaves an entry in the engine's first queue and has no other flag. A
    /// receive must also be in context 0, and not report its source.
    pub is_express: bool,
}

impl Side {
    /// `orders_sends` is as in [`Posting`], for the side that transmits.
    pub fn new(reports: Reports, defaults: u64, orders_sends: bool) -> Self {
        let defaults = defaults | reports.implied;
        let is_plain = defaults & (FI_TRIGGER | FI_MULTI_RECV) == 0 && !orders_sends;
        let (engine_defaults, is_uncounted) = (
            engine_flags(defaults),
            is_plain && reports.messages.is_none(),
        );
        Self {
            reports,
            defaults,
            engine_defaults,
            is_plain,
            is_uncounted,
            is_express: is_uncounted && engine_defaults.is_empty() && reports.queue == Queue::FIRST,
        }
    }

    /// What a call that takes no flags is posted with, if that is a single call of the engine. With
    /// `EXPRESS` it must be the usual case too, and most of the result is then constant.
    #[inline(always)]
    pub fn plain_post<const EXPRESS: bool>(&self, label: u16, context: Context) -> Option<Post> {
        let post = self
            .reports
            .message_post(label, self.engine_defaults, context);
        match EXPRESS {
            false => self.is_plain.then_some(post),
            true => self.is_express.then_some(Post {
                queue: Queue::FIRST,
                counter: None,
                flags: Flags::empty(),
                ..post
            }),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Posting {
    pub transmit: Side,
    pub receive: Side,
    /// Whether a send waits for the reads and writes before it.
    pub orders_sends: bool,
    /// All ones, which makes any source `FI_ADDR_UNSPEC`, unless it has `FI_DIRECTED_RECV`.
    pub undirected: u64,
    /// What its receives add to their labels.
    pub source_marks: u16,
    pub receive_context: u16,
    pub min_multi_recv: usize,
}

/// The port of an enabled endpoint. Its lock guards the [`Posting`] too.
pub struct Enabled {
    port: SharedPort,
    posting: UnsafeCell<Posting>,
}

#[allow(unsafe_code)]
// SAFETY: the cell is reached only under the port's lock.
unsafe impl Sync for Enabled {}

#[allow(unsafe_code)]
impl Enabled {
    pub fn new(port: SharedPort, posting: Posting) -> Self {
        let posting = UnsafeCell::new(posting);
        Self { port, posting }
    }

    pub fn port(&self) -> &SharedPort {
        &self.port
    }

    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut Port, &Posting) -> R) -> R {
        let mut port = self.port.lock();
        // SAFETY: `set` needs the lock, which we hold, and which is not re-entrant.
        work(&mut port, unsafe { &*self.posting.get() })
    }

    /// Like [`with`](Self::with), for the first step of an entry point. It gives `None` where the
    /// lock would take a call.
    #[inline(always)]
    pub fn if_uncontended<R>(
        &self,
        work: impl FnOnce(&mut Port, &Posting) -> Option<R>,
    ) -> Option<R> {
        // SAFETY: an entry point starts with no lock held, since we never call the application
        // under one. The cell is read under the lock, as in `with`.
        unsafe {
            self.port.if_uncontended(
                #[inline(always)]
                |port| work(port, &*self.posting.get()),
            )
        }
    }

    pub fn set(&self, posting: Posting) {
        let _port = self.port.lock();
        // SAFETY: no reference to it outlasts a hold of the lock.
        unsafe { *self.posting.get() = posting };
    }
}
