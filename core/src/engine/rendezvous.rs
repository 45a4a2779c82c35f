//! Payloads that stay with their owner until the other side wants them.
//!
//! The owner offers, exposing its buffer if the device can. The other side then either moves the
//! bytes directly and says `Finish`, or says `Pull` and gets them as `Data`. A direct transfer
//! that fails, for whatever reason, falls back to that.

use super::op::{Detail, Stage};
use super::{OpKind, State};
use crate::Peer;
use crate::device::{Device, Direction, Exposure};
use crate::wire::{ANONYMOUS, Finish, Offer, Pull};

/// The exposure in a frame, if there is one.
pub(super) fn exposed(exposure: Exposure) -> Option<Exposure> {
    (exposure != Exposure::default()).then_some(exposure)
}

impl State {
    pub(super) fn offer(&mut self, peer: Peer, index: u32, device: &mut dyn Device) {
        let exposure = self
            .expose(peer, index, Direction::Read, device)
            .unwrap_or_default();
        let ticket = self.ops.id(index).0.into();
        let op = &mut self.ops[index];
        op.stage = Stage::Awaiting;
        self.peers[peer].outbox.frame(Offer {
            label: op.envelope.into(),
            len: op.len.into(),
            ticket,
            exposure,
        });
    }

    pub(super) fn expose(
        &mut self,
        peer: Peer,
        index: u32,
        direction: Direction,
        device: &mut dyn Device,
    ) -> Option<Exposure> {
        let (op, connection) = (&mut self.ops[index], &self.peers[peer]);
        let buffer = op
            .buffers
            .contiguous()
            .filter(|span| span.len >= connection.limits.direct)?;
        // SAFETY: the operation ends only after `conceal`, or after its link is disconnected.
        op.exposure = unsafe { device.expose(connection.path.link, buffer, direction) };
        op.exposure
    }

    pub(super) fn conceal(&mut self, peer: Peer, index: u32, device: &mut dyn Device) {
        if let Some(exposure) = self.ops[index].exposure.take() {
            device.conceal(self.peers[peer].path.link, &exposure);
        }
    }

    /// Moves the `wanted` bytes of a receive that matched an offer, or of a peer's put or get.
    pub(super) fn fetch(&mut self, index: u32) {
        let op = &mut self.ops[index];
        let peer = op.peer;
        if op.wanted == 0 {
            self.on_moved_directly(index);
        } else if op.exposure.is_some() {
            op.stage = Stage::ToTransfer;
            self.peers[peer].chores.push(&mut self.ops.slab, index);
            self.peers.schedule(peer);
        } else {
            self.use_stream(index);
        }
    }

    fn use_stream(&mut self, index: u32) {
        let reply = self.ops.id(index).0.into();
        let op = &mut self.ops[index];
        let peer = op.peer;
        op.exposure = None;
        if op.kind == OpKind::RemoteGet {
            return self.start_stream(peer, index);
        }
        op.stage = Stage::Awaiting;
        let pull = Pull {
            ticket: op.reply.into(),
            reply,
            len: (op.wanted as u64).into(),
        };
        self.reply(peer, pull);
    }

    fn start_stream(&mut self, peer: Peer, index: u32) {
        self.ops[index].stage = Stage::Streaming;
        self.peers[peer].streams.push(&mut self.ops.slab, index);
        self.peers.schedule(peer);
    }

    pub(super) fn do_chores(&mut self, peer: Peer, device: &mut dyn Device) -> bool {
        let mut worked = false;
        while let Some(index) = self.peers[peer].chores.pop(&mut self.ops.slab) {
            worked = true;
            if self.ops[index].stage == Stage::ToConceal {
                self.conceal(peer, index, device);
                self.end_in_flight(index, self.ops[index].error);
            } else if !self.start_transfer(peer, index, device) {
                self.use_stream(index);
            }
        }
        worked
    }

    fn start_transfer(&mut self, peer: Peer, index: u32, device: &mut dyn Device) -> bool {
        let ticket = self.ops.id(index).0;
        let (op, connection) = (&mut self.ops[index], &mut self.peers[peer]);
        let local = match &op.detail {
            Detail::Serving { region, offset } => region.pieces(*offset, op.wanted).next(),
            _ => op.buffers.contiguous().map(|span| span.take(op.wanted)),
        };
        let (Some(local), Some(remote)) = (local, &op.exposure) else {
            return false;
        };
        if local.len < op.wanted
            || !connection.flowing
            || op.region().is_some_and(|region| !region.enter())
        {
            return false;
        }
        let direction = if op.kind == OpKind::RemoteGet {
            Direction::Write
        } else {
            Direction::Read
        };
        // SAFETY: the operation ends, and leaves its region, only after `transferred` or `disconnect`.
        if unsafe { device.transfer(connection.path.link, direction, local, remote, ticket) } {
            op.stage = Stage::Transferring;
            connection.transferring += 1;
            return true;
        }
        op.region().inspect(|region| region.leave());
        false
    }

    pub(super) fn on_transferred(&mut self, ticket: u64, succeeded: bool) {
        let transferring = |index: &u32| self.ops[*index].stage == Stage::Transferring;
        let Some(index) = self.ops.slab.find(ticket).filter(transferring) else {
            return;
        };
        let op = &self.ops[index];
        op.region().inspect(|region| region.leave());
        self.peers[op.peer].transferring -= 1;
        if succeeded {
            self.on_moved_directly(index)
        } else {
            self.use_stream(index)
        }
    }

    fn on_moved_directly(&mut self, index: u32) {
        let op = &mut self.ops[index];
        op.moved = op.wanted;
        if op.kind != OpKind::Receive {
            return self.end_serving(index);
        }
        let (peer, finish) = (op.peer, Finish::new(op.reply, None));
        self.reply(peer, finish);
        self.ops.complete_receive(index);
    }

    /// Our operation that `ticket` names, if it is this peer's turn to speak about it.
    pub(super) fn awaiting(&self, peer: Peer, ticket: u64, kinds: &[OpKind]) -> Option<u32> {
        let index = self.ops.slab.find(ticket)?;
        let op = &self.ops[index];
        (op.peer == peer && op.stage == Stage::Awaiting && kinds.contains(&op.kind))
            .then_some(index)
    }

    pub(super) fn on_pull(&mut self, peer: Peer, pull: Pull) -> Option<()> {
        let index = self.awaiting(peer, pull.ticket.get(), &[OpKind::Send, OpKind::Put])?;
        let op = &mut self.ops[index];
        op.wanted = usize::try_from(pull.len.get())
            .ok()
            .filter(|len| *len <= op.buffers.len() && op.moved == 0)?;
        op.reply = pull.reply.get();
        self.start_stream(peer, index);
        Some(())
    }

    pub(super) fn on_finish(&mut self, peer: Peer, finish: Finish) -> Option<()> {
        use OpKind::{Atomic, Get, Put, Send};
        let error = finish.error();
        if finish.ticket == ANONYMOUS {
            let connection = &mut self.peers[peer];
            connection.in_flight.anonymous = connection.in_flight.anonymous.checked_sub(1)?;
            connection.in_flight.one_sided -= 1;
            connection.late_error = connection.late_error.or(error);
            self.peers.schedule(peer);
            return Some(());
        }
        let index = self.awaiting(peer, finish.ticket.get(), &[Send, Put, Get, Atomic])?;
        let op = &mut self.ops[index];
        if op.exposure.is_none() {
            self.end_in_flight(index, error);
            return Some(());
        }
        (op.stage, op.error) = (Stage::ToConceal, error);
        self.peers[peer].chores.push(&mut self.ops.slab, index);
        self.peers.schedule(peer);
        Some(())
    }
}
