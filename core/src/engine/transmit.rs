//! Serving a connection: from its queues into its outbox, and from there to its device.

use super::connection::Phase;
use super::credit::{Verdict, cost};
use super::op::Stage;
use super::{Flags, OpKind, State};
use crate::config::MAX_OPERATIONS;
use crate::device::{Device, DeviceList};
use crate::wire::{Ask, Body, Data, Eager, Echo, Tiny};
use crate::{ErrorKind, Peer, error};

/// The outbox takes no new operation past this many bytes, so that the rest can be cancelled.
const BATCH: usize = 256 << 10;
/// The most payload in a `Data` frame, which bounds how long it delays the frames behind it.
const CHUNK: usize = 1 << 20;
/// How many batches one connection sends before the others, and the caller, get a turn.
const ROUNDS: usize = 8;
/// A peer with the most operations pending is owed at most this much for each.
const MOST_OWED: usize = super::MAX_ATOMIC + 64;

impl State {
    /// Sends a frame of our own, which needs no credit, on the next service.
    pub(super) fn reply(&mut self, peer: Peer, frame: impl Body) {
        self.peers[peer].outbox.frame(frame);
        self.peers.schedule(peer);
    }

    /// Fires triggers, serves the scheduled connections and ends the doomed ones.
    pub(super) fn serve(&mut self, devices: &mut dyn DeviceList) -> bool {
        let mut worked = self.fire_triggers();
        let mut doomed = false;
        self.peers.fresh_work = false;
        for _ in 0..self.peers.scheduled() {
            let Some(peer) = self.peers.next_scheduled() else {
                break;
            };
            worked |= self.attend(peer, devices);
            doomed |= matches!(self.peers[peer].phase, Phase::Doomed(_));
        }
        if doomed {
            self.reap(devices);
        }
        worked || doomed
    }

    /// Does what the connection needs of its device, and returns whether anything moved.
    pub(super) fn attend(&mut self, peer: Peer, devices: &mut dyn DeviceList) -> bool {
        let connection = &mut self.peers[peer];
        while let Some(path) = connection.abandoned.pop() {
            devices.at(path.device).disconnect(path.link);
        }
        match connection.phase {
            Phase::ToDial(first) => self.dial(peer, first, devices),
            Phase::Open => {
                let place = connection.path.device;
                self.set_polled(place, true);
                return self.transmit(peer, devices.at(place));
            }
            Phase::Doomed(_) => self.peers.schedule(peer),
            Phase::Dialing | Phase::Resting(_) => return false,
        }
        true
    }

    fn transmit(&mut self, peer: Peer, device: &mut dyn Device) -> bool {
        self.announce_gate(peer, device);
        self.offer_windows(peer, device);
        let mut worked = self.do_chores(peer, device);
        for round in 1..=ROUNDS {
            if self.peers[peer].outbox.is_empty() || round == 1 {
                worked |= self.fill_outbox(peer, device);
            }
            if !self.check_outbox(peer) || self.peers[peer].gate.stopped {
                return worked;
            }
            let connection = &mut self.peers[peer];
            if connection.outbox.is_empty() {
                self.announce_gate(peer, device);
                return worked;
            }
            let (mut written, all) = connection.outbox.write(device, connection.path.link);
            worked |= written > 0;
            while let Some(index) = self.peers[peer].outbox.retire(&mut written) {
                self.on_written(peer, index, device);
            }
            if !all {
                self.peers.keep_scheduled(peer);
                return worked;
            }
        }
        self.peers.schedule(peer);
        worked
    }

    /// Fails the connection, and returns false, if its outbox has lost a frame or is overgrown.
    fn check_outbox(&mut self, peer: Peer) -> bool {
        let outbox = &self.peers[peer].outbox;
        let error = if outbox.out_of_memory {
            ErrorKind::OutOfMemory.into()
        } else if outbox.staged()
            > self
                .tuning
                .max_operations
                .saturating_mul(MOST_OWED)
                .saturating_add(4 * BATCH)
        {
            error!(
                Exhausted,
                "the peer leaves more replies unread than {} allows", MAX_OPERATIONS.name
            )
        } else {
            return true;
        };
        self.doom(peer, error);
        false
    }

    /// New operations go before the chunks of long ones, which take turns.
    fn fill_outbox(&mut self, peer: Peer, device: &mut dyn Device) -> bool {
        let connection = &self.peers[peer];
        // Staged bytes are copies, so a small endpoint keeps few.
        let most_staged = (self.tuning.unexpected_budget / 16).clamp(4096, BATCH as u64) as usize;
        if !connection.flowing || (connection.waiting.is_empty() && connection.streams.is_empty()) {
            return false;
        }
        let has_room = |state: &Self| {
            let outbox = &state.peers[peer].outbox;
            outbox.len() < BATCH && outbox.staged() < most_staged && !outbox.out_of_memory
        };
        // While the link is backed up, what waits can still be cancelled.
        let backed_up = connection.outbox.has_operations();
        let mut worked = false;
        while !backed_up && has_room(self) && self.admit_next(peer, device) {
            worked = true;
        }
        while has_room(self)
            && let Some(index) = self.peers[peer].streams.pop(&mut self.ops.slab)
        {
            match self.ops[index].kind {
                OpKind::RemoteGet => self.serve_chunk(index, most_staged),
                _ => self.stream_chunk(peer, index),
            }
            worked = true;
        }
        worked
    }

    /// Starts the oldest waiting operation, if nothing holds it back.
    fn admit_next(&mut self, peer: Peer, device: &mut dyn Device) -> bool {
        let connection = &mut self.peers[peer];
        let Some(index) = connection.waiting.first() else {
            return false;
        };
        let op = &self.ops[index];
        let counts = &connection.in_flight;
        if op.post.flags.contains(Flags::FENCE) && counts.sends + counts.one_sided > 0 {
            return false;
        }
        if op.kind != OpKind::Send {
            return self.admit_one_sided(peer, index, device);
        }
        let cost = cost(op.buffers.len());
        let eager =
            op.buffers.len() <= connection.limits.eager && !op.post.flags.contains(Flags::SYNC);
        let (verdict, must_ask) = match eager {
            true => connection.allowance.judge(cost),
            false => (Verdict::EnvelopeOnly, false),
        };
        if must_ask {
            connection.outbox.frame(Ask { need: cost.into() });
        }
        let eager = match verdict {
            Verdict::Spend => true,
            Verdict::EnvelopeOnly => false,
            Verdict::Wait => return false,
        };
        connection.waiting.unlink(&mut self.ops.slab, index);
        connection.in_flight.sends += 1;
        if !eager {
            self.offer(peer, index, device);
            return true;
        }
        let op = &self.ops[index];
        let len = op.buffers.len();
        connection.allowance.left -= cost;
        connection.outbox.pad_for(len);
        match Tiny::of(&op.envelope, len) {
            Some(tiny) => connection.outbox.frame(tiny),
            None => connection.outbox.frame(Eager {
                label: op.envelope.into(),
                len: (len as u32).into(),
            }),
        }
        self.queue_payload(peer, index, len);
        self.leave(peer, index);
        true
    }

    fn stream_chunk(&mut self, peer: Peer, index: u32) {
        let op = &self.ops[index];
        let len = (op.wanted - op.moved).min(CHUNK);
        let outbox = &mut self.peers[peer].outbox;
        outbox.pad_for(len);
        outbox.frame(Data {
            ticket: op.reply.into(),
            len: (len as u32).into(),
        });
        self.queue_payload(peer, index, len);
        if self.ops[index].moved < self.ops[index].wanted {
            self.peers[peer].streams.push(&mut self.ops.slab, index);
        } else {
            self.leave(peer, index);
        }
    }

    /// Adds the operation's next `len` bytes to the outbox.
    pub(super) fn queue_payload(&mut self, peer: Peer, index: u32, len: usize) {
        let op = &mut self.ops[index];
        // SAFETY: the operation ends only after `on_written`, or after the outbox is out of use.
        unsafe {
            self.peers[peer]
                .outbox
                .borrow(op.buffers.pieces(op.moved, len))
        };
        op.moved += len;
    }

    /// Notes that the operation's last bytes are in the outbox.
    pub(super) fn leave(&mut self, peer: Peer, index: u32) {
        let ticket = self.ops.id(index).0.into();
        let (op, outbox) = (&mut self.ops[index], &mut self.peers[peer].outbox);
        op.stage = Stage::Leaving;
        if op.kind == OpKind::Send && op.post.flags.contains(Flags::DELIVERED) {
            outbox.frame(Echo { ticket });
        }
        outbox.mark(index);
    }

    fn on_written(&mut self, peer: Peer, index: u32, device: &mut dyn Device) {
        self.conceal(peer, index, device);
        let op = &mut self.ops[index];
        match op.kind {
            OpKind::Send if !op.post.flags.contains(Flags::DELIVERED) => {
                self.end_in_flight(index, None)
            }
            OpKind::Put if op.post.flags.contains(Flags::LOCAL) => {
                // Its answer is still to come, and a flush waits for that.
                let counts = &mut self.peers[peer].in_flight;
                (counts.anonymous, counts.one_sided) = (counts.anonymous + 1, counts.one_sided + 1);
                self.end_in_flight(index, None);
            }
            _ => op.stage = Stage::Awaiting,
        }
    }
}
