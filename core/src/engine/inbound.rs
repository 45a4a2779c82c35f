//! What devices deliver: frames, and their payloads.

use alloc::boxed::Box;
use core::mem::MaybeUninit;

use super::connection::{Connection, Destination, Path, Phase};
use super::credit::{SHORT_PAYLOAD, cost};
use super::op::{Detail, Stage};
use super::unexpected::Body as Kept;
use super::{OpKind, State};
use crate::device::{Flow, Link, Sink};
use crate::handshake::Refusal;
use crate::memory::{SharedMemory, Span};
use crate::wire::{Body, Credit, Data, Eager, Finish, Frame, Pad, Step, Tiny};
use crate::{Address, Envelope, Error, Peer, Result, error};

impl Sink for State {
    fn accept(&mut self, link: Link, remote: &Address) -> Result<Peer, Refusal> {
        self.on_call(
            Path {
                device: self.device,
                link,
            },
            remote,
        )
    }

    fn connected(&mut self, peer: Peer, link: Link) {
        self.on_connected(
            peer,
            Path {
                device: self.device,
                link,
            },
        );
    }

    fn lost(&mut self, peer: Peer, link: Link, error: Error) {
        self.on_lost(
            peer,
            Path {
                device: self.device,
                link,
            },
            error,
        );
    }

    /// One whole eager frame, which is what nearly every small message arrives as, goes straight
    /// to its receive.
    #[inline(always)]
    fn receive(&mut self, peer: Peer, bytes: &[u8]) -> Flow {
        let was_waiting = !self.posted[0].is_empty();
        let expects_frame = self.peers.get(peer).is_some_and(Connection::expects_frame);
        match first_message(bytes) {
            Some((envelope, payload, [])) if expects_frame => {
                self.on_message(peer, envelope, payload)
            }
            _ => self.on_bytes(peer, bytes),
        }
        if was_waiting && self.posted[0].is_empty() {
            Flow::Enough
        } else {
            Flow::More
        }
    }

    fn receive_in_place(&mut self, peer: Peer, fill: &mut dyn FnMut(Span) -> usize) -> bool {
        let Some(connection) = self
            .peers
            .get_mut(peer)
            .filter(|from| from.phase == Phase::Open)
        else {
            return false;
        };
        let left = usize::try_from(connection.framer.payload_left()).unwrap_or(usize::MAX);
        let mut fill = |span: Span| fill(span).min(span.len);
        let stored = match &mut connection.destination {
            Destination::Nowhere | Destination::Refused(_) => None,
            Destination::Stash(_, bytes) => {
                let spare = bytes.spare_capacity_mut();
                let stored = fill(Span {
                    start: spare.as_mut_ptr().cast(),
                    len: spare.len().min(left),
                });
                // SAFETY: the device has written that many bytes of the spare capacity.
                unsafe { bytes.set_len(bytes.len() + stored) };
                Some(stored)
            }
            Destination::Op(index) => {
                let op = &mut self.ops[*index];
                let stored = match &op.detail {
                    Detail::Serving { region, offset } => {
                        let piece = region.pieces(offset + op.moved, left).next();
                        piece.and_then(|piece| region.with(|| fill(piece)))
                    }
                    _ => op.buffers.pieces(op.moved, left).next().map(fill),
                };
                op.moved += stored.unwrap_or(0);
                stored
            }
        };
        let Some(stored) = stored else { return false };
        connection
            .framer
            .expect(connection.framer.payload_left() - stored as u64);
        if let Err(error) = self.end_payload_if_whole(peer) {
            self.doom(peer, error);
        }
        true
    }

    fn fill(&mut self, peer: Peer, fill: &mut dyn FnMut(&mut [MaybeUninit<u8>]) -> usize) -> bool {
        self.receive_in_place(peer, &mut |span| {
            // SAFETY: the place is ours to write, and not empty.
            fill(unsafe { core::slice::from_raw_parts_mut(span.start.cast(), span.len) })
        })
    }

    fn transferred(&mut self, ticket: u64, succeeded: bool) {
        self.on_transferred(ticket, succeeded);
    }

    fn mapped(&mut self, peer: Peer, memory: Box<dyn SharedMemory>) {
        self.on_mapped(peer, memory);
    }
}

/// If `bytes` start with a whole eager message: its envelope, its payload and what follows.
#[inline(always)]
pub(super) fn first_message(bytes: &[u8]) -> Option<(Envelope, &[u8], &[u8])> {
    let (envelope, len, payload) = match *bytes.first()? {
        Tiny::KIND => {
            let (tiny, payload) = Tiny::split(bytes)?;
            (Envelope::tagged(tiny.tag.get()), tiny.len.into(), payload)
        }
        Eager::KIND => {
            let (eager, payload) = Eager::split(bytes)?;
            (eager.label.into(), eager.len.get() as usize, payload)
        }
        _ => return None,
    };
    let (payload, rest) = payload.split_at_checked(len)?;
    Some((envelope, payload, rest))
}

#[cold]
fn violation(what: &str) -> Error {
    error!(Protocol, "the peer broke the protocol: {what}")
}

impl State {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn on_message(&mut self, source: Peer, envelope: Envelope, payload: &[u8]) {
        if !self.peers[source].loan.spend(cost(payload.len())) {
            return self.on_overdraft(source);
        }
        if !self.deliver(source, envelope, payload) {
            self.on_unmatched(source, envelope, payload);
        }
    }

    #[cold]
    fn on_overdraft(&mut self, source: Peer) {
        self.doom(source, violation("a message without credit"));
    }

    #[inline(never)]
    fn on_unmatched(&mut self, source: Peer, envelope: Envelope, payload: &[u8]) {
        if let Err(error) = self.keep_payload(source, envelope, payload) {
            self.doom(source, error);
        }
    }

    /// Completes the posted receive that takes a whole eager message, if there is one.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn deliver(&mut self, source: Peer, envelope: Envelope, payload: &[u8]) -> bool {
        let Some(index) = self.match_posted(source, envelope, payload.len() as u64) else {
            return false;
        };
        let op = &mut self.ops[index];
        // SAFETY: the promise made when the receive was posted.
        op.moved = unsafe { op.buffers.store(0, payload) };
        self.ops.complete_receive(index);
        self.free_credit(source, cost(payload.len()));
        true
    }

    #[inline(never)]
    fn on_bytes(&mut self, peer: Peer, mut bytes: &[u8]) {
        while let Some(connection) = self
            .peers
            .get_mut(peer)
            .filter(|from| from.phase == Phase::Open)
        {
            let handled = match connection.framer.next(&mut bytes) {
                Some(Step::Frame(frame)) => self.on_frame(peer, frame, &mut bytes),
                Some(Step::Payload(piece)) => self.on_payload(peer, piece),
                Some(Step::Unknown(kind)) => Err(error!(
                    Protocol,
                    "the peer sent a frame of unknown kind {kind}"
                )),
                None => return,
            };
            if let Err(error) = handled {
                self.doom(peer, error);
            }
        }
    }

    fn on_frame(&mut self, peer: Peer, frame: Frame, rest: &mut &[u8]) -> Result<()> {
        let unasked = |what| move || violation(what);
        match frame {
            Frame::Tiny(tiny) => self.on_eager(
                peer,
                Envelope::tagged(tiny.tag.get()),
                tiny.len.into(),
                rest,
            )?,
            Frame::Eager(eager) => {
                self.on_eager(peer, eager.label.into(), eager.len.get() as usize, rest)?
            }
            Frame::Offer(offer) => self.on_offer(peer, offer)?,
            Frame::Pull(pull) => self
                .on_pull(peer, pull)
                .ok_or_else(unasked("a pull of what was not offered"))?,
            Frame::Data(data) => self
                .on_data(peer, data)
                .ok_or_else(unasked("data that was not asked for"))??,
            Frame::Finish(finish) => self
                .on_finish(peer, finish)
                .ok_or_else(unasked("an answer to no operation"))?,
            Frame::Echo(echo) => self.reply(peer, Finish::new(echo.ticket.get(), None)),
            Frame::Credit(Credit { amount, answer }) => {
                self.note_credit(peer)?;
                let allowance = &mut self.peers[peer].allowance;
                allowance.add(
                    amount.get(),
                    answer != Credit::UNASKED,
                    answer == Credit::NO_MORE,
                );
                if !self.peers[peer].waiting.is_empty() {
                    self.peers.schedule(peer);
                }
            }
            Frame::Ask(ask) => self.on_ask(peer, ask.need.get()),
            Frame::Put(put) => self.on_put(peer, put)?,
            Frame::PutOffer(offer) => self.on_put_offer(peer, offer),
            Frame::Get(get) => self.on_get(peer, get),
            Frame::Atomic(atomic) => self.on_atomic(peer, atomic)?,
            Frame::Gate(gate) => self.on_gate(peer, gate)?,
            Frame::Goodbye(goodbye) => return Err(goodbye.error()),
            Frame::Pad(Pad { zeros: _zeros }) => {}
        }
        Ok(())
    }

    fn on_eager(
        &mut self,
        source: Peer,
        envelope: Envelope,
        len: usize,
        rest: &mut &[u8],
    ) -> Result<()> {
        if let Some(payload) = rest.split_off(..len) {
            self.on_message(source, envelope, payload);
            return Ok(());
        }
        if !self.peers[source].loan.spend(cost(len)) {
            return Err(violation("a message without credit"));
        }
        let destination = match self.match_posted(source, envelope, len as u64) {
            Some(index) => {
                self.free_credit(source, cost(len));
                Destination::Op(index)
            }
            None => Destination::Stash(envelope, self.pool.take(len)?),
        };
        self.expect_payload(source, destination, len as u64)
    }

    fn on_data(&mut self, peer: Peer, data: Data) -> Option<Result<()>> {
        use OpKind::{Atomic, Get, Receive, RemotePut};
        let index = self.awaiting(peer, data.ticket.get(), &[Receive, Get, Atomic, RemotePut])?;
        let (op, len) = (&self.ops[index], u64::from(data.len.get()));
        (len <= (op.wanted - op.moved) as u64)
            .then(|| self.expect_payload(peer, Destination::Op(index), len))
    }

    pub(super) fn expect_payload(
        &mut self,
        peer: Peer,
        destination: Destination,
        len: u64,
    ) -> Result<()> {
        if let Destination::Op(index) = destination {
            self.ops[index].stage = Stage::Filling;
        }
        let connection = &mut self.peers[peer];
        connection.destination = destination;
        connection.framer.expect(len);
        self.end_payload_if_whole(peer)
    }

    fn on_payload(&mut self, peer: Peer, piece: &[u8]) -> Result<()> {
        match &mut self.peers[peer].destination {
            Destination::Nowhere | Destination::Refused(_) => {}
            Destination::Stash(_, bytes) => bytes.extend_from_slice(piece),
            Destination::Op(index) => self.ops[*index].store(piece),
        }
        self.end_payload_if_whole(peer)
    }

    fn end_payload_if_whole(&mut self, peer: Peer) -> Result<()> {
        let connection = &mut self.peers[peer];
        if connection.framer.payload_left() > 0 {
            return Ok(());
        }
        match core::mem::replace(&mut connection.destination, Destination::Nowhere) {
            Destination::Nowhere => {}
            Destination::Refused(finish) => self.reply(peer, finish),
            Destination::Op(index) => self.on_filled(index),
            Destination::Stash(envelope, bytes) if self.deliver(peer, envelope, &bytes) => {
                self.pool.give(bytes)
            }
            Destination::Stash(envelope, bytes) if bytes.len() <= SHORT_PAYLOAD => {
                self.keep_payload(peer, envelope, &bytes)?
            }
            Destination::Stash(envelope, bytes) => {
                self.keep(peer, envelope, bytes.len() as u64, Kept::Long(bytes))?
            }
        }
        Ok(())
    }

    fn on_filled(&mut self, index: u32) {
        let op = &mut self.ops[index];
        match op.kind {
            OpKind::Receive if op.moved == op.wanted => self.ops.complete_receive(index),
            OpKind::RemotePut if op.moved == op.wanted => self.end_serving(index),
            OpKind::RemoteAtomic => self.apply_atomic(index),
            _ => op.stage = Stage::Awaiting,
        }
    }
}
