//! The part of each open link that messages touch, kept apart from the rest so that it is small.

use alloc::vec::Vec;

use tagwire_core::Result;
use tagwire_core::device::{Flow, Link, Peer, Run, RunSink, Sink};

use super::fabric::Fabric;
use super::ring::{Bytes, Chunk, Reader, Ring, Writer};
use tagwire_core::link::LinkSet;

/// Why reading a ring stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Empty,
    /// The sink has had enough.
    Enough,
    /// Room must go back before more is read.
    OwesRoom,
    Marker,
    Corrupt,
}

/// The two rings of a link. Its size is a power of two, so that finding it takes a shift.
#[repr(C, align(128))]
pub struct RingPair {
    pub reader: Reader,
    pub peer: Peer,
    is_open: bool,
    pub writer: Writer,
}

impl RingPair {
    pub fn new(peer: Peer, reader: Reader, writer: Writer) -> Self {
        Self {
            reader,
            peer,
            is_open: true,
            writer,
        }
    }

    /// One that takes and yields nothing, so that a send need not ask whether its link is open.
    fn closed() -> Self {
        let mut writer = Writer::new(Ring::nowhere(), false);
        writer.set_shut(true);
        Self {
            is_open: false,
            ..Self::new(Peer::from_index(0), Reader::new(Ring::nowhere()), writer)
        }
    }

    /// Delivers chunks until there is a reason to stop.
    #[inline(always)]
    pub fn deliver<F: Fabric, S: Sink + ?Sized>(&mut self, sink: &mut S) -> Stop {
        deliver::<F, S>(&mut self.reader, self.peer, sink)
    }

    /// The same, but the short chunks that come first go as a run.
    #[inline(always)]
    pub fn deliver_run<F: Fabric, S: RunSink>(&mut self, sink: &mut S) -> Stop {
        if F::TRUSTS_PEERS && self.reader.has_short() {
            if sink.receive_run(self.peer, &mut Trusted(&mut self.reader)) == Flow::Enough {
                return Stop::Enough;
            }
            if self.reader.owes_room() {
                return Stop::OwesRoom;
            }
            if self.reader.is_empty() {
                return Stop::Empty;
            }
        }
        self.deliver::<F, _>(sink.plain())
    }

    /// Shows `take` the next bytes, and takes as many as it returns.
    #[inline(always)]
    pub fn read_ahead<F: Fabric>(&mut self, take: impl FnOnce(&[u8]) -> usize) {
        self.reader.take_some(
            #[inline(always)]
            |bytes| {
                if F::TRUSTS_PEERS {
                    // SAFETY: the fabric's peers keep the protocol.
                    take(unsafe { bytes.in_place() })
                } else {
                    bytes.copy_out(|copy| take(copy).min(copy.len())).0
                }
            },
        );
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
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
}

/// The reader of a ring whose writer keeps the protocol.
struct Trusted<'a>(&'a mut Reader);

impl Run for Trusted<'_> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn chunks(&self, most: usize) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the writer keeps the protocol.
        (self.0.short_chunks(most)).map(|bytes| unsafe { bytes.in_place() })
    }

    #[inline(always)]
    fn consume(&mut self, count: usize) {
        self.0.pass_slots(count as u32);
    }
}

/// Delivers chunks from `peer` until there is a reason to stop.
#[cfg_attr(not(target_os = "none"), inline(always))]
fn deliver<F: Fabric, S: Sink + ?Sized>(reader: &mut Reader, peer: Peer, sink: &mut S) -> Stop {
    loop {
        let bytes = match reader.next() {
            None => return Stop::Empty,
            Some(Chunk::Bytes(bytes)) => bytes,
            Some(Chunk::Marker) => return Stop::Marker,
            Some(Chunk::Corrupt) => return Stop::Corrupt,
        };
        let flow = if F::TRUSTS_PEERS {
            // SAFETY: the fabric's peers keep the protocol.
            sink.receive(peer, unsafe { bytes.in_place() })
        } else {
            deliver_copies(bytes, peer, sink)
        };
        if flow == Flow::Enough {
            return Stop::Enough;
        }
        if reader.owes_room() {
            return Stop::OwesRoom;
        }
    }
}

/// Delivers what a ring holds, and returns no room. A writer that goes on cannot keep us here.
pub fn deliver_all<F: Fabric>(reader: &mut Reader, peer: Peer, sink: &mut dyn Sink) {
    for _ in 0..reader.capacity() {
        if let Stop::Empty | Stop::Corrupt = deliver::<F, _>(reader, peer, sink) {
            break;
        }
    }
}

#[cfg_attr(not(target_os = "none"), inline(always))]
fn deliver_copies<S: Sink + ?Sized>(mut bytes: Bytes<'_>, peer: Peer, sink: &mut S) -> Flow {
    let mut flow = Flow::More;
    while bytes.len() > 0 {
        (flow, bytes) = bytes.copy_out(|copy| sink.receive(peer, copy));
    }
    flow
}

/// The rings of all open links, and which of them are polled.
#[derive(Default)]
pub struct Rings {
    pairs: Vec<RingPair>,
    /// Each of these is open. The writers of the other rings use the doorbell.
    polled: LinkSet,
}

impl Rings {
    /// Makes room for `link`, so that `open` and `start_polling` never allocate.
    pub fn reserve(&mut self, link: Link) -> Result<()> {
        let bound = self.pairs.len().max(link as usize + 1);
        self.pairs.try_reserve(bound - self.pairs.len())?;
        self.pairs.resize_with(bound, RingPair::closed);
        self.polled.reserve(link)
    }

    pub fn open(&mut self, link: Link, pair: RingPair) {
        self.pairs[link as usize] = pair;
    }

    pub fn close(&mut self, link: Link) {
        self.polled.remove(link);
        if let Some(pair) = self.get(link) {
            *pair = RingPair::closed();
        }
    }

    #[inline(always)]
    pub fn get(&mut self, link: Link) -> Option<&mut RingPair> {
        self.get_or_closed(link).filter(|pair| pair.is_open)
    }

    /// Like [`get`](Self::get), but it may give a closed pair for a link that is not open.
    #[inline(always)]
    pub fn get_or_closed(&mut self, link: Link) -> Option<&mut RingPair> {
        self.pairs.get_mut(link as usize)
    }

    pub fn start_polling(&mut self, link: Link) {
        if self.get(link).is_some() {
            self.polled.insert(link);
        }
    }

    pub fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Goes on polling only the rings for which `keep` returns true.
    pub fn retain_polled(&mut self, mut keep: impl FnMut(Link, &mut RingPair) -> bool) {
        let pairs = &mut self.pairs;
        self.polled
            .retain(|link| keep(link, &mut pairs[link as usize]));
    }

    /// The first polled ring from place `from` on that holds a chunk, with its place and link.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn next_ready(&mut self, from: usize) -> Option<(usize, Link, &mut RingPair)> {
        let mut place = from;
        while let Some(&link) = self.polled.get(place) {
            // SAFETY: only a link with a pair is inserted, and `pairs` never shrinks.
            let pair = unsafe { &mut *self.pairs.as_mut_ptr().add(link as usize) };
            pair.reader.anticipate();
            if !pair.reader.is_empty() {
                return Some((place, link, pair));
            }
            place += 1;
        }
        None
    }

    /// Has the rings after `place` come first in the next poll.
    #[inline(always)]
    pub fn resume_after(&mut self, place: usize) {
        self.polled.rotate(place + 1);
    }
}
