//! The receiving half of a connection: its stream, and where payloads go.

mod frames;

use alloc::vec::Vec;

use super::arrivals::{Body, Offered};
use super::buffers::fill_spare;
use super::credit::{RECORD, ReceiveWindow, cost};
use super::post::Status;
use super::tables::Tables;
use super::transfers::{Goal, Transfers};
use super::transmit::Tx;
use crate::device::Exposure;
use crate::matching::Posted;
use crate::memory::Span;
use crate::spare::IfCounting;
use crate::wire::{self, Credit, Framer, Step, first_message};
use crate::{Envelope, Error, ErrorKind, Peer, Result, Tally, error};

/// Where the payload of the current frame goes.
enum Destination {
    Nowhere,
    /// Nowhere; this verdict follows, as the initiator expects none before its last byte has left.
    Refused {
        ticket: u64,
        why: ErrorKind,
    },
    /// A message that matched no receive when it began. It is matched again when it is whole.
    Stash {
        envelope: Envelope,
        len: usize,
        bytes: Vec<u8>,
    },
    /// A transfer, of which this frame `is_whole` or else one part.
    Transfer {
        index: u32,
        is_whole: bool,
    },
    /// The results of our get or atomic.
    Results(u32),
}

/// A frame that concerns more than the receiving half.
pub(super) enum Control {
    Credit(Credit),
    Gate(wire::Gate),
    Release(wire::Release),
}

/// What the endpoint allows a peer.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub is_closing: bool,
    pub max_operations: Option<usize>,
}

/// The counts of eager messages, which are kept here to be near the window.
#[derive(Default)]
pub(super) struct Arrived {
    pub eager: Tally,
    pub unexpected: u64,
}

/// The fields of the fast path come first, to share a cache line.
#[repr(C)]
pub(super) struct Rx {
    /// The link is open, and its next bytes begin a frame.
    expects_frame: bool,
    is_open: bool,
    /// Whether the link's device may be handed the buffers of operations.
    is_trusted: bool,
    peer: Peer,
    /// The receives that name this peer.
    posted: Posted,
    window: ReceiveWindow,
    arrived: IfCounting<Arrived>,
    /// Tells this connection from earlier ones to the same peer.
    epoch: u32,
    /// Tells this link from the connection's earlier ones.
    link_number: u32,
    /// The peer's envelopes that wait here without a payload.
    offers: usize,
    framer: Framer,
    destination: Destination,
    transfers: Transfers,
}

#[cold]
fn violation(what: &str) -> Error {
    error!(Protocol, "the peer broke the protocol: {what}")
}

impl Rx {
    pub fn new(peer: Peer, epoch: u32, posted: Posted) -> Self {
        Self {
            expects_frame: false,
            is_open: false,
            is_trusted: false,
            peer,
            posted,
            window: ReceiveWindow::CLOSED,
            arrived: IfCounting::default(),
            epoch,
            link_number: 0,
            offers: 0,
            framer: Framer::default(),
            destination: Destination::Nowhere,
            transfers: Transfers::new(peer),
        }
    }

    #[inline(always)]
    pub fn expects_frame(&self) -> bool {
        self.expects_frame
    }

    #[inline(always)]
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    #[inline(always)]
    pub fn posted(&mut self) -> &mut Posted {
        &mut self.posted
    }

    #[inline(always)]
    pub fn window(&mut self) -> &mut ReceiveWindow {
        &mut self.window
    }

    pub fn peek_posted(&self) -> &Posted {
        &self.posted
    }

    pub fn arrived(&self) -> Option<&Arrived> {
        self.arrived.get()
    }

    /// Notes an eager message that went straight to its receive, and returns whether it is time to
    /// repay.
    #[inline(always)]
    pub fn note_matched(&mut self, len: usize) -> bool {
        self.arrived.update(|it| it.eager.note(len as u64));
        self.window.free(cost(len))
    }

    /// The same for `count` short ones.
    #[inline(always)]
    pub fn note_run(&mut self, count: u64, bytes: u64) -> bool {
        self.arrived.update(|it| it.eager += Tally { count, bytes });
        self.window.free(count * RECORD)
    }

    pub fn transfers(&mut self) -> &mut Transfers {
        &mut self.transfers
    }

    /// Whether the peer has no operation here that waits for us.
    pub fn is_idle(&self) -> bool {
        self.offers == 0 && !self.has_transfers()
    }

    pub fn has_transfers(&self) -> bool {
        self.transfers.len() > 0
    }

    /// Starts to read a new link.
    pub fn open(&mut self, is_trusted: bool) {
        self.framer = Framer::default();
        self.link_number += 1;
        self.is_trusted = is_trusted;
        self.is_open = true;
        self.expects_frame = true;
    }

    /// Ignores whatever else arrives on the link.
    pub fn shut(&mut self) {
        self.is_open = false;
        self.expects_frame = false;
    }

    /// Gives a whole message to its receive, or keeps it. Returns whether it is time to repay.
    pub fn on_message(
        &mut self,
        envelope: Envelope,
        payload: &[u8],
        tables: &mut Tables,
    ) -> Result<bool> {
        let (posted, from) = (&mut self.posted, (self.peer, envelope));
        if tables.deliver(posted, from, payload) {
            return Ok(self.note_matched(payload.len()));
        }
        self.keep(envelope, payload, tables).map(|()| false)
    }

    /// Keeps a whole message that matched nothing.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn keep(&mut self, envelope: Envelope, payload: &[u8], tables: &mut Tables) -> Result<()> {
        self.hold(payload.len())?;
        let kept = tables
            .arrivals
            .keep_copy(self.peer, self.epoch, envelope, payload);
        kept.inspect_err(|_| _ = self.window.release(cost(payload.len())))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn hold(&mut self, len: usize) -> Result<()> {
        if self.window.hold(cost(len)) {
            self.arrived.update(|it| {
                it.eager.note(len as u64);
                it.unexpected += 1;
            });
            Ok(())
        } else {
            Err(violation("a message without credit"))
        }
    }

    /// Sends the peer the credit that its messages have freed.
    #[cold]
    pub fn repay(&mut self, tx: &mut Tx, tables: &mut Tables) {
        let amount = tables.arrivals.budget().repay(&mut self.window).into();
        tx.frame(Credit {
            amount,
            answer: Credit::UNASKED,
        });
    }

    /// Starts to fetch an offered message that waited here, for the matched receive `index`.
    pub fn accept_offer(
        &mut self,
        index: u32,
        status: Status,
        offered: Offered,
        tx: &mut Tx,
        tables: &mut Tables,
    ) -> Result<()> {
        self.offers -= 1;
        self.transfers.reserve()?;
        let is_same_link = self.is_open && offered.link_number == self.link_number;
        let exposure = self.exposed(offered.exposure).filter(|_| is_same_link);
        self.transfers.fetch(
            Goal::Receive { index, status },
            offered.ticket,
            exposure,
            tx,
            tables,
        );
        Ok(())
    }

    /// Tells the sender of an offer that waited here that no receive will come.
    pub fn reject_offer(&mut self, offered: Offered, tx: &mut Tx) {
        self.offers -= 1;
        tx.answer(offered.ticket, Some(ErrorKind::Closed));
    }

    fn exposed(&self, exposure: Exposure) -> Option<Exposure> {
        (self.is_trusted && exposure != Exposure::default()).then_some(exposure)
    }

    /// Consumes `bytes` up to their end or the next control frame.
    pub fn read(
        &mut self,
        bytes: &mut &[u8],
        rules: Rules,
        tx: &mut Tx,
        tables: &mut Tables,
    ) -> Result<Option<Control>> {
        let mut control = None;
        while self.is_open && control.is_none() {
            if self.framer.is_between_frames()
                && let Some((envelope, payload, rest)) = first_message(bytes)
            {
                *bytes = rest;
                if self.on_message(envelope, payload, tables)? {
                    self.repay(tx, tables);
                }
                continue;
            }
            match self.framer.next(bytes) {
                Some(Step::Frame(frame)) => control = self.on_frame(frame, rules, tx, tables)?,
                Some(Step::Payload(piece)) => self.on_payload(piece, tables),
                Some(Step::Unknown(kind)) => {
                    return Err(error!(
                        Protocol,
                        "the peer sent a frame of unknown kind {kind}"
                    ));
                }
                None => break,
            }
            self.end_payload_if_whole(tx, tables)?;
        }
        self.expects_frame = self.is_open && self.framer.is_between_frames();
        Ok(control)
    }

    /// Lets the device store the next bytes where they belong, and returns false if they have no place.
    pub fn read_in_place(
        &mut self,
        fill: &mut dyn FnMut(Span) -> usize,
        tx: &mut Tx,
        tables: &mut Tables,
    ) -> Result<bool> {
        let left = usize::try_from(self.framer.payload_left()).unwrap_or(usize::MAX);
        let stored = match &mut self.destination {
            _ if !self.is_open || !self.is_trusted => None,
            Destination::Nowhere | Destination::Refused { .. } => None,
            Destination::Stash { bytes, .. } => Some(fill_spare(bytes, left, fill)),
            Destination::Transfer { index, .. } => {
                self.transfers.store_in_place(*index, left, fill, tables)
            }
            Destination::Results(index) => {
                tables.backlog.records_mut()[*index].store_results(|results, offset| {
                    let place = results.spans(offset, left).next();
                    place.map_or(0, |place| fill(place).min(place.len))
                })
            }
        };
        let Some(stored) = stored else {
            return Ok(false);
        };
        self.framer
            .expect(self.framer.payload_left() - stored as u64);
        self.end_payload_if_whole(tx, tables)?;
        self.expects_frame = self.framer.is_between_frames();
        Ok(true)
    }

    fn on_payload(&mut self, piece: &[u8], tables: &mut Tables) {
        match &mut self.destination {
            Destination::Nowhere | Destination::Refused { .. } => {}
            Destination::Stash { bytes, .. } => bytes.extend_from_slice(piece),
            Destination::Transfer { index, .. } => self.transfers.store(*index, piece, tables),
            Destination::Results(index) => {
                let op = &mut tables.backlog.records_mut()[*index];
                op.store_results(|results, offset| results.store(offset, piece));
            }
        }
    }

    fn end_payload_if_whole(&mut self, tx: &mut Tx, tables: &mut Tables) -> Result<()> {
        if self.framer.payload_left() > 0 {
            return Ok(());
        }
        match core::mem::replace(&mut self.destination, Destination::Nowhere) {
            Destination::Nowhere | Destination::Results(_) => {}
            Destination::Refused { ticket, why } => tx.answer(ticket, Some(why)),
            Destination::Transfer { index, is_whole } => {
                self.transfers.on_frame_end(index, is_whole, tx, tables)
            }
            Destination::Stash {
                envelope,
                len,
                bytes,
            } => {
                let (posted, from) = (&mut self.posted, (self.peer, envelope));
                if !tables.deliver(posted, from, &bytes) {
                    let kept =
                        tables
                            .arrivals
                            .keep(self.arrival(envelope, len as u64, Body::Long(bytes)));
                    return kept.inspect_err(|_| _ = self.window.release(cost(len)));
                }
                tables.arrivals.pool().give(bytes);
                if self.window.release(cost(len)) {
                    self.repay(tx, tables);
                }
            }
        }
        Ok(())
    }

    /// Fails what was under way, once the link is disconnected, and ends the peer's window.
    pub fn fail_transfers(&mut self, why: ErrorKind, tables: &mut Tables) {
        if let Destination::Stash { len, .. } =
            core::mem::replace(&mut self.destination, Destination::Nowhere)
        {
            self.window.release(cost(len));
        }
        tables.arrivals.budget().close(&mut self.window);
        self.transfers.fail_all(why, tables);
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
