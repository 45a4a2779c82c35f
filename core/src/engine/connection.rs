//! What the engine keeps for a peer that is in use.

use alloc::vec::Vec;
use core::cell::Cell;

use super::checkpoint::Gate;
use super::credit::{Allowance, Loan};
use super::outbox::Outbox;
use super::windows::Mapped;
use crate::device::{Limits, Link};
use crate::slab::List;
use crate::wire::{Finish, Framer};
use crate::{Envelope, Error, ErrorKind, Instant};

/// A link, and the place of its device in the list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Path {
    pub device: u8,
    pub link: Link,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// There is no link; the devices are to be tried from this place on.
    ToDial(u8),
    /// The link is being made.
    Dialing,
    /// There is no link. Unless the peer makes one, we try again at this time.
    Resting(Instant),
    Open,
    /// Its operations are about to fail.
    Doomed(ErrorKind),
}

/// Where the payload of the current frame goes.
pub(super) enum Destination {
    Nowhere,
    Op(u32),
    /// Nowhere; this answer follows, as the initiator expects none before its last byte has left.
    Refused(Finish),
    /// It matched no receive when it began. It is matched again when it is whole.
    Stash(Envelope, Vec<u8>),
}

/// Our operations that have begun to leave and have not ended.
#[derive(Default)]
pub(super) struct InFlight {
    pub sends: u32,
    pub one_sided: u32,
    /// Those of `one_sided` whose records are gone, as they ended locally.
    pub anonymous: u32,
    pub slow_puts: u32,
    pub slow_gets: u32,
}

/// The fields of the send and receive fast paths come first, to share cache lines.
#[repr(C)]
pub(super) struct Connection {
    pub allowance: Allowance,
    /// Operations that have not begun to leave, in the order posted.
    pub waiting: List,
    /// Sends up to this length may skip the queues.
    pub inline_limit: usize,
    /// Meaningful while dialing or open.
    pub path: Path,
    /// Open, and not held by a checkpoint.
    pub flowing: bool,
    /// On the engine's list of connections with work to do.
    pub scheduled: bool,
    pub on_primary: bool,
    pub loan: Loan,
    pub phase: Phase,
    pub framer: Framer,

    pub destination: Destination,
    pub outbox: Outbox,
    pub streams: List,
    /// Operations whose next step needs the device, which a sink cannot call.
    pub chores: List,
    pub in_flight: InFlight,
    pub transferring: u32,
    /// The peer's envelopes that wait here without a payload.
    pub offers: usize,
    /// The first failure of a put that had already ended locally.
    pub late_error: Option<ErrorKind>,
    pub limits: Limits,
    pub windows: Vec<Mapped>,
    /// Whether a put to one of them may not be visible to others yet.
    pub has_buffered_stores: Cell<bool>,
    /// How many of the windows that we ever allocated were offered on this link.
    pub windows_offered: u64,
    pub gate: Gate,

    /// Tells this connection from earlier ones to the same peer.
    pub epoch: u32,
    /// How many links it has had; a checkpoint restart brings a new one.
    pub links: u32,
    /// Whether `path` still has to be disconnected.
    pub has_link: bool,
    /// Links that we gave up inside a sink, and have yet to disconnect.
    pub abandoned: heapless::Vec<Path, 2>,
    /// When to stop waiting for a link.
    pub deadline: Instant,
    /// What each device said, while we look for a route.
    pub tried: Option<Error>,
}

impl Connection {
    pub fn new(epoch: u32, deadline: Instant) -> Self {
        Self {
            allowance: Allowance::NEW,
            waiting: List::default(),
            inline_limit: 0,
            path: Path { device: 0, link: 0 },
            flowing: false,
            scheduled: false,
            on_primary: false,
            loan: Loan::default(),
            phase: Phase::ToDial(0),
            framer: Framer::default(),
            destination: Destination::Nowhere,
            outbox: Outbox::default(),
            streams: List::default(),
            chores: List::default(),
            in_flight: InFlight::default(),
            transferring: 0,
            offers: 0,
            late_error: None,
            limits: Limits {
                eager: 0,
                direct: usize::MAX,
                shares_memory: false,
            },
            windows: Vec::new(),
            has_buffered_stores: Cell::new(false),
            windows_offered: 0,
            gate: Gate::default(),
            epoch,
            links: 0,
            has_link: false,
            abandoned: heapless::Vec::new(),
            deadline,
            tried: None,
        }
    }

    /// Whether a new operation would overtake nothing by going straight to the device.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.flowing && !self.scheduled && self.waiting.is_empty()
    }

    /// Whether the next bytes from the peer begin a frame.
    #[inline(always)]
    pub fn expects_frame(&self) -> bool {
        self.phase == Phase::Open && self.framer.is_between_frames()
    }

    /// Whether its next frame can be taken straight from the device, without a poll.
    #[inline(always)]
    pub fn can_read_ahead(&self) -> bool {
        self.on_primary && self.expects_frame()
    }

    pub fn uses(&self, path: Path) -> bool {
        self.has_link && self.path == path
    }

    /// Whether one more link could be taken, and given up, before the next service.
    pub fn has_room_for_link(&self) -> bool {
        self.abandoned.len() + usize::from(self.has_link) < self.abandoned.capacity()
    }

    /// Gives up the link, which is disconnected on the next service.
    pub fn abandon_link(&mut self) {
        if core::mem::take(&mut self.has_link) {
            // No link is taken without room for this.
            _ = self.abandoned.push(self.path);
            self.flowing = false;
        }
    }
}
