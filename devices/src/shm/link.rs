//! The states of a link, and what it holds besides its rings.
//!
//! | State        | Event                             | Next         | The sink hears                |
//! |--------------|-----------------------------------|--------------|-------------------------------|
//! |              | `connect`                         | `Connecting` |                               |
//! | `Connecting` | the peer accepts                  | `Open`       | `connected`                   |
//! | `Connecting` | the peer refuses, or goes         | `Ended`      | `lost`                        |
//! |              | the listener has a connection     | `Accepting`  |                               |
//! | `Accepting`  | a proved request that we can take | `Open`       | `early`, then `accept`        |
//! | `Accepting`  | any other request, or its end     | none         | `early`, if it was proved     |
//! | `Open`       | the peer goes, or writes nonsense | `Open`, lost | what it had sent, then `lost` |
//! | any          | `disconnect`                      | none         |                               |
//!
//! A lost link keeps its memory until `disconnect`, since the peer may still be copying.

use tagwire_core::device::{Link, Peer};
use tagwire_core::handshake::{Caller, Greeting};
use tagwire_core::{Address, Error, Instant, Platform, Result, error};

use super::direct::{Cookie, Direct};
use super::doorbell::Doorbell;
use super::fabric::Fabric;
use super::ring::{Reader, Writer};
use super::rings::RingPair;
use super::segment::{Segment, Size};
use super::sync::Shared;

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all are open, and opening must not fail for lack of a box"
)]
pub enum State<F: Fabric> {
    Connecting(Connecting<F>),
    /// A connection whose request has yet to come.
    Accepting(F::Line),
    Open(Open<F>),
    /// Only the number is still taken.
    Ended,
}

impl<F: Fabric> State<F> {
    pub fn inbound(&self) -> Option<&Inbound<F>> {
        match self {
            Self::Connecting(to) => to.inbound.as_ref(),
            Self::Open(open) => Some(&open.inbound),
            Self::Accepting(_) | Self::Ended => None,
        }
    }
}

/// What each side says of itself, in the word of its greeting.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Its number for the link, which is its bit in its doorbell.
    pub link: Link,
    pub size: Size,
    /// It takes early frames, padded pieces and unfenced writers. The first release did not.
    pub extended: bool,
    /// How many open links it has ended. This orders one side's request and accept.
    pub generation: u16,
}

impl Terms {
    /// Bit 40 asked a peer of the first release for process-wide barriers, and stays clear.
    pub fn pack(self) -> u64 {
        u64::from(self.link)
            | u64::from(self.size.code()) << 32
            | u64::from(self.extended) << 41
            | u64::from(self.generation) << 48
    }

    pub fn unpack(word: u64) -> Option<Self> {
        Some(Self {
            link: word as Link,
            size: Size::from_code((word >> 32) as u8)?,
            extended: word >> 41 & 1 != 0,
            generation: Self::generation_in(word),
        })
    }

    pub fn generation_in(word: u64) -> u16 {
        (word >> 48) as u16
    }
}

/// Our half of a link, made before the peer's is known.
pub struct Inbound<F: Fabric> {
    pub segment: Segment<F::Memory>,
    cookie: Option<Cookie>,
    /// The fabric needs the segment's handle until the peer has mapped it.
    pub is_lent: bool,
}

impl<F: Fabric> Inbound<F> {
    /// With a platform to draw a cookie from, it offers the peer single copies.
    pub fn new(segment: Segment<F::Memory>, copies: Option<&dyn Platform>) -> Result<Self> {
        // SAFETY: the board is used only here.
        let (_, board) = unsafe { segment.parts() };
        let cookie = copies.map(|platform| Cookie::publish(&board, platform));
        Ok(Self {
            segment,
            cookie: cookie.transpose()?,
            is_lent: false,
        })
    }

    /// Reads the ring of a link that never opened.
    pub fn with_reader(&self, read: impl FnOnce(&mut Reader)) {
        // SAFETY: the reader ends with this call.
        read(&mut Reader::new(unsafe { self.segment.parts() }.0));
    }

    /// Called once the peer has shown that it has mapped the segment.
    pub fn end_lending(&mut self, fabric: &mut F) {
        if core::mem::take(&mut self.is_lent) {
            fabric.posted(&mut self.segment.memory);
        }
    }
}

/// The peer's half of a link, checked.
pub struct Outbound<F: Fabric> {
    pub terms: Terms,
    pub segment: Segment<F::Memory>,
    doorbell: Shared<Doorbell>,
    _doorbell_memory: F::Memory,
}

impl<F: Fabric> Outbound<F> {
    /// From the word and the memory that came with the peer's greeting.
    pub fn new(word: u64, enclosed: impl IntoIterator<Item = F::Memory>) -> Result<Self> {
        let mut enclosed = enclosed.into_iter();
        let (Some(terms), Some(doorbell_memory), Some(memory)) =
            (Terms::unpack(word), enclosed.next(), enclosed.next())
        else {
            return Err(error!(Protocol, "the peer offered no ring that we can use"));
        };
        Ok(Self {
            terms,
            segment: Segment::new(memory, terms.size)?,
            // SAFETY: the memory is kept beside it.
            doorbell: unsafe { Doorbell::at(&doorbell_memory) }?,
            _doorbell_memory: doorbell_memory,
        })
    }
}

/// A link that we asked for.
pub struct Connecting<F: Fabric> {
    pub peer: Peer,
    pub handshake: Caller,
    /// `None` until the peer's listener has room.
    pub socket: Option<F::Line>,
    pub inbound: Option<Inbound<F>>,
    pub sent_request: bool,
    pub sent_frames: bool,
    /// The peer's generation and its half, from its accept until the link opens.
    pub accepted: Option<(u16, Result<Outbound<F>, Error>)>,
}

pub struct Open<F: Fabric> {
    pub peer: Peer,
    pub remote: Address,
    pub socket: F::Line,
    direct: Option<Direct>,
    /// Our accept, while the socket has no room for it.
    pub unsent_accept: Option<Greeting>,
    /// The reader's count when we last looked for idle rings.
    pub last_count: u32,
    /// The ring is polled until then, even if it is parked.
    pub grace_ends: Instant,
    pub inbound: Inbound<F>,
    pub outbound: Outbound<F>,
}

impl<F: Fabric> Open<F> {
    /// # Safety
    /// The rings are dropped before the link is.
    pub unsafe fn new(
        (peer, remote): (Peer, Address),
        socket: F::Line,
        mut inbound: Inbound<F>,
        outbound: Outbound<F>,
    ) -> (Self, RingPair) {
        // SAFETY: the link keeps both segments. It outlives `direct` and, by promise, the rings.
        let (ours, theirs) = unsafe { (inbound.segment.parts(), outbound.segment.parts()) };
        let writer = Writer::new(theirs.0, outbound.terms.extended);
        let rings = RingPair::new(peer, Reader::new(ours.0), writer);
        let cookie = inbound.cookie.take();
        let open = Self {
            peer,
            remote,
            socket,
            direct: cookie.and_then(|cookie| Direct::new(theirs.1, ours.1, cookie)),
            unsent_accept: None,
            last_count: 0,
            grace_ends: Instant(0),
            inbound,
            outbound,
        };
        (open, rings)
    }

    /// Its direct transfers, if it has any. Asking the fabric's type leaves their code out of an
    /// image that cannot use them.
    pub fn direct(&mut self) -> Option<(&mut Direct, &F::Line)> {
        let direct = self.direct.as_mut().filter(|_| F::TRUSTS_PEERS)?;
        Some((direct, &self.socket))
    }

    /// Gets the peer to look at this link, from its sleep if need be.
    pub fn notify(&self, fabric: &mut F) {
        if self.outbound.doorbell.notify(self.outbound.terms.link) {
            fabric.wake(&self.socket);
        }
    }
}
