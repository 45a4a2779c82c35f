//! An open link: a ring each way, and the peer's bell.

use tagwire_core::device::{Flow, Link, Peer, Sink};
use tagwire_core::handshake::Greeting;
use tagwire_core::{Result, error};

use super::bell::Bell;
use super::direct::{Cookie, Direct};
use super::fabric::Fabric;
use super::ring::{Chunk, Reader, Writer};
use super::segment::{Segment, Size};
use super::sync::Shared;

/// What each side says of itself, in the word of its greeting.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Its number for the link, which is its bit in its bell.
    pub link: Link,
    pub size: Size,
    pub barriers: bool,
}

impl Terms {
    pub fn pack(self) -> u64 {
        u64::from(self.link) | u64::from(self.size.code()) << 32 | u64::from(self.barriers) << 40
    }

    fn unpack(word: u64) -> Option<Self> {
        Some(Self {
            link: word as Link,
            size: Size::from_code((word >> 32) as u8)?,
            barriers: word >> 40 & 1 != 0,
        })
    }
}

/// Our half of a link, made before the peer's is known.
pub struct Inbox<F: Fabric> {
    pub segment: Segment<F::Memory>,
    pub cookie: Option<Cookie>,
}

/// The peer's half of a link, checked.
pub struct Outbox<F: Fabric> {
    terms: Terms,
    segment: Segment<F::Memory>,
    bell: Shared<Bell>,
    _bell_memory: F::Memory,
}

impl<F: Fabric> Outbox<F> {
    /// From the word and the memory that came with the peer's greeting.
    pub fn new(word: u64, enclosed: impl IntoIterator<Item = F::Memory>) -> Result<Self> {
        let mut enclosed = enclosed.into_iter();
        let (Some(terms), Some(bell_memory), Some(memory)) =
            (Terms::unpack(word), enclosed.next(), enclosed.next())
        else {
            return Err(error!(Protocol, "the peer offered no ring that we can use"));
        };
        Ok(Self {
            terms,
            segment: Segment::new(memory, terms.size)?,
            // SAFETY: the memory is kept beside it.
            bell: unsafe { Bell::at(&bell_memory) }?,
            _bell_memory: bell_memory,
        })
    }
}

/// Why reading a ring stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The ring is empty, or has had its turn.
    Done,
    /// The sink has had enough.
    Enough,
    Letter,
    Corrupt,
}

pub struct Channel<F: Fabric> {
    pub writer: Writer,
    pub reader: Reader,
    pub peer: Peer,
    pub line: F::Line,
    pub direct: Option<Direct>,
    /// The reader's count when we last looked for idle rings.
    pub last_count: u32,
    /// Our acceptance, while the line has no room for it.
    pub welcome: Option<Greeting>,
    pub lost: bool,
    pub inbox: Segment<F::Memory>,
    outbox: Outbox<F>,
}

impl<F: Fabric> Channel<F> {
    pub fn new(fabric: &F, peer: Peer, line: F::Line, inbox: Inbox<F>, outbox: Outbox<F>) -> Self {
        // SAFETY: the channel keeps both segments for as long as what points into them.
        let (inbound, outbound) = unsafe { (inbox.segment.parts(), outbox.segment.parts()) };
        Self {
            writer: Writer::new(outbound.0, outbox.terms.barriers && fabric.has_barrier()),
            reader: Reader::new(inbound.0),
            peer,
            line,
            direct: (inbox.cookie).and_then(|cookie| Direct::new(outbound.1, inbound.1, cookie)),
            last_count: 0,
            welcome: None,
            lost: false,
            inbox: inbox.segment,
            outbox,
        }
    }

    /// Gets the peer to look at this link, from its sleep if need be.
    pub fn ring(&self, fabric: &mut F) {
        if self.outbox.bell.ring(self.outbox.terms.link) {
            fabric.wake(&self.line);
        }
    }

    /// Makes sure that the peer comes to read what was just written.
    #[inline(always)]
    pub fn announce(&mut self, fabric: &mut F) {
        if !self.writer.is_watched() {
            self.announce_with_fence(fabric);
        }
    }

    #[inline(never)]
    fn announce_with_fence(&mut self, fabric: &mut F) {
        if self.writer.must_ring() {
            self.ring(fabric);
        }
    }

    /// Delivers up to `most` chunks.
    #[inline(always)]
    pub fn deliver<S: Sink + ?Sized>(&mut self, fabric: &mut F, sink: &mut S, most: u32) -> Stop {
        for _ in 0..most {
            let stop = match self.reader.next() {
                None => break,
                Some(Chunk::Bytes(bytes)) => match sink.receive(self.peer, bytes) {
                    Flow::More => Stop::Done,
                    Flow::Enough => Stop::Enough,
                },
                Some(Chunk::Letter) => Stop::Letter,
                Some(Chunk::Corrupt) => Stop::Corrupt,
            };
            if self.reader.owes_room() {
                self.return_room(fabric);
            }
            if stop != Stop::Done {
                return stop;
            }
        }
        Stop::Done
    }

    #[inline(always)]
    pub fn read_ahead(&mut self, fabric: &mut F, take: impl FnOnce(&[u8]) -> usize) {
        self.reader.take_some(take);
        if self.reader.owes_room() {
            self.return_room(fabric);
        }
    }

    #[inline(always)]
    pub fn is_silent(&mut self, looks: u32) -> bool {
        let is_silent = (0..looks).all(|_| {
            self.reader.anticipate();
            self.reader.is_empty()
        });
        if !is_silent {
            self.writer.prepare_reply();
        }
        is_silent
    }

    #[inline(never)]
    fn return_room(&mut self, fabric: &mut F) {
        if self.reader.return_room() {
            self.ring(fabric);
        }
    }
}
