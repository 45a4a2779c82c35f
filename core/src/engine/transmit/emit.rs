//! Turning queued operations into frames, and writing those to the device.

use super::by_card::Way;
use super::queues::Tx;
use crate::config::MAX_OPERATIONS;
use crate::device::{Device, Direction, Exposure};
use crate::engine::buffers::Lent;
use crate::engine::credit::{Verdict, cost};
use crate::engine::outgoing::{Outgoing, Stage, Update, Work};
use crate::engine::post::Flags;
use crate::engine::tables::Tables;
use crate::engine::target::{MAX_ATOMIC, PROMPT_GET};
use crate::engine::windows::PeerWindows;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::wire::{self, ANONYMOUS, Data, Echo, Get, Offer, Put, PutOffer, with_eager_header};
use crate::{Envelope, ErrorKind, Remote, Result, Traffic, error};

/// The outbox takes no new operation past this many bytes, so that the rest can be cancelled.
const BATCH: usize = 256 << 10;
/// The most payload in a Data frame, which bounds how long it delays the frames behind it.
const CHUNK: usize = 1 << 20;
/// How many operations a peer of revision 0, which keeps no bound on our replies, may have pending.
const MOST_PENDING: usize = 1 << 20;

impl Tx {
    /// How many bytes the outbox may hold as copies. A small endpoint keeps few.
    pub fn most_staged(unexpected_budget: u64) -> usize {
        (unexpected_budget / 16).clamp(4096, BATCH as u64) as usize
    }

    pub fn has_room(&self, most_staged: usize) -> bool {
        self.outbox.len() < BATCH && self.outbox.staged() < most_staged && !self.outbox.is_broken()
    }

    /// Fails if the outbox has lost a frame, or is overgrown with replies that the peer does not read.
    pub fn check(&self, max_operations: Option<usize>) -> Result<()> {
        let pending = max_operations.unwrap_or(MOST_PENDING);
        let most = pending
            .saturating_mul(MAX_ATOMIC + 64)
            .saturating_add(4 * BATCH);
        if self.outbox.is_broken() {
            return Err(ErrorKind::OutOfMemory.into());
        }
        if self.outbox.staged() > most {
            let setting = MAX_OPERATIONS.name;
            return Err(error!(
                Exhausted,
                "the peer leaves more replies unread than {setting} allows"
            ));
        }
        Ok(())
    }

    /// Ends the operations that only wait for their buffers to be concealed.
    pub fn conceal_finished(&mut self, device: &mut dyn Device, tables: &mut Tables) -> bool {
        let worked = !self.concealing.is_empty();
        while let Some(index) = self.concealing.pop(tables.backlog.records_mut().slab_mut()) {
            let op = &mut tables.backlog.records_mut()[index];
            self.conceal(op, device);
            let Stage::Concealing { error } = op.stage else {
                unreachable!("only concealing operations are on this list");
            };
            self.land(index, error, &mut tables.backlog, &mut tables.completions);
        }
        worked
    }

    /// Starts waiting operations while there is room, and returns whether there were any.
    pub fn start_waiting(
        &mut self,
        device: &mut dyn Device,
        windows: &PeerWindows,
        most_staged: usize,
        tables: &mut Tables,
    ) -> bool {
        // While the link is backed up, what waits can still be cancelled.
        let (is_backed_up, mut worked) = (self.outbox.has_operations(), false);
        while let Some(index) = self.waiting.first()
            && !is_backed_up
            && !self.is_released()
            && self.has_room(most_staged)
            && self.start(index, device, windows, tables)
        {
            worked = true;
        }
        worked
    }

    /// Adds chunks of the long operations, which take turns, while there is room.
    pub fn stream(&mut self, most_staged: usize, tables: &mut Tables) -> bool {
        let (records, mut worked) = (tables.backlog.records_mut(), false);
        while self.has_room(most_staged)
            && let Some(index) = self.streams.pop(records.slab_mut())
        {
            let (ticket, op) = (records.id(index).0, &mut records[index]);
            let Stage::Streaming {
                reply,
                sent,
                wanted,
            } = op.stage
            else {
                unreachable!("only streaming operations are on this list");
            };
            let len = (wanted - sent).min(CHUNK);
            self.outbox.pad_for(len);
            self.outbox.frame(Data {
                ticket: reply.into(),
                len: (len as u32).into(),
            });
            self.add_payload(op, sent, len);
            if sent + len < wanted {
                op.stage = Stage::Streaming {
                    reply,
                    sent: sent + len,
                    wanted,
                };
                self.streams.push(records.slab_mut(), index);
            } else {
                self.leave(op, index, ticket);
                self.sent.push(records.slab_mut(), index);
            }
            worked = true;
        }
        worked
    }

    /// Gives the device what one call can carry. Returns whether it took anything, and whether all.
    pub fn write(&mut self, device: &mut dyn Device, tables: &mut Tables) -> (bool, bool) {
        let (mut written, took_all) = self.outbox.write(device, self.route.path.link);
        let worked = written > 0;
        self.unowed = self.unowed.saturating_add(written);
        self.since_answer = match self.outbox.owed() {
            0 => self.since_answer.saturating_add(written),
            owed => written.saturating_sub(owed),
        };
        while let Some(index) = self.outbox.retire(&mut written) {
            let op = &mut tables.backlog.records_mut()[index];
            self.conceal(op, device);
            match op.work {
                Work::Send(_) if !op.has(Flags::DELIVERED) => {}
                Work::Put { .. } if op.has(Flags::LOCAL) => self.in_flight.add_anonymous(),
                _ => {
                    op.stage = Stage::Awaiting { received: 0 };
                    continue;
                }
            }
            self.unowed = self.unowed.min(written);
            self.sent
                .unlink(tables.backlog.records_mut().slab_mut(), index);
            self.land(index, None, &mut tables.backlog, &mut tables.completions);
        }
        (worked, took_all)
    }

    /// Starts the oldest waiting operation, unless something holds it back.
    fn start(
        &mut self,
        index: u32,
        device: &mut dyn Device,
        windows: &PeerWindows,
        tables: &mut Tables,
    ) -> bool {
        let records = tables.backlog.records_mut();
        let (ticket, op) = (records.id(index).0, &mut records[index]);
        if !self.in_flight.admits(op) {
            return false;
        }
        let is_over = self.in_flight.has_no_accesses() && windows.apply(op);
        let way = match HAS_ROOM_FOR_CODE && !is_over {
            true => self.start_by_card(op, index, device),
            false => Way::Stream,
        };
        match op.work {
            _ if is_over || way == Way::Card => {}
            _ if way == Way::Later => return false,
            Work::Send(envelope) => match self.verdict_on(op, envelope) {
                Verdict::Spend => self.emit_eager(op, envelope, index, ticket),
                Verdict::EnvelopeOnly => self.emit_offer(op, envelope, ticket, device),
                Verdict::Wait => return false,
            },
            Work::Put { at, data } => self.emit_put(op, (at, data), index, ticket, device),
            Work::Get(at) => self.emit_get(op, at, ticket, device),
            Work::Atomic(ref update) => {
                self.emit_atomic(update, &op.bytes, access(update.at, op.len, ticket));
                op.stage = Stage::Awaiting { received: 0 };
            }
            Work::Flush => unreachable!("a flush is admitted only when it is over"),
        }
        let is_flush = matches!(op.work, Work::Flush);
        if !is_over {
            self.in_flight.add(op);
            self.traffic.update(|it| count(op, it));
        }
        self.waiting.unlink(records.slab_mut(), index);
        if is_over {
            let error = is_flush
                .then(|| self.in_flight.late_error().take())
                .flatten();
            self.finish(index, error, &mut tables.backlog, &mut tables.completions);
        } else {
            self.sent.push(records.slab_mut(), index);
        }
        true
    }

    fn verdict_on(&mut self, send: &Outgoing, envelope: Envelope) -> Verdict {
        if send.len > self.route.limits.eager || send.has(Flags::SYNC) {
            return Verdict::EnvelopeOnly;
        }
        let verdict = self.judge(envelope, send.len);
        if !envelope.key.is_tagged() {
            self.is_starved = verdict == Verdict::EnvelopeOnly;
        }
        verdict
    }

    fn emit_eager(&mut self, op: &mut Outgoing, envelope: Envelope, index: u32, ticket: u64) {
        self.credit.spend(cost(op.len));
        self.outbox.pad_for(op.len);
        with_eager_header(envelope, op.len, self.is_revised, |it| self.outbox.copy(it));
        self.add_payload(op, 0, op.len);
        self.leave(op, index, ticket);
    }

    fn emit_offer(
        &mut self,
        op: &mut Outgoing,
        envelope: Envelope,
        ticket: u64,
        device: &mut dyn Device,
    ) {
        let exposure = self.expose(op, Direction::Read, device);
        op.stage = Stage::Offered;
        self.outbox.frame(Offer {
            label: envelope.into(),
            len: (op.len as u64).into(),
            ticket: ticket.into(),
            exposure: exposure.unwrap_or_default(),
        });
    }

    fn emit_put(
        &mut self,
        op: &mut Outgoing,
        (at, data): (Remote, Option<u64>),
        index: u32,
        ticket: u64,
        device: &mut dyn Device,
    ) {
        let is_local = op.has(Flags::LOCAL);
        let put = Put {
            access: access(at, op.len, if is_local { ANONYMOUS } else { ticket }),
            has_data: data.is_some().into(),
            data: data.unwrap_or(0).into(),
        };
        if !is_local && let Some(exposure) = self.expose(op, Direction::Read, device) {
            op.stage = Stage::Offered;
            op.is_deferred = true;
            return self.outbox.frame(PutOffer { put, exposure });
        }
        self.outbox.frame(put);
        self.add_payload(op, 0, op.len);
        self.leave(op, index, ticket);
    }

    fn emit_get(&mut self, op: &mut Outgoing, at: Remote, ticket: u64, device: &mut dyn Device) {
        let exposure = self.expose(op, Direction::Write, device);
        op.stage = Stage::Awaiting { received: 0 };
        op.is_deferred = exposure.is_some() || op.len > PROMPT_GET;
        self.outbox.frame(Get {
            access: access(at, op.len, ticket),
            exposure: exposure.unwrap_or_default(),
        });
    }

    fn emit_atomic(&mut self, update: &Update, operands: &Lent, access: wire::Access) {
        self.outbox.frame(wire::Atomic {
            access,
            datatype: update.datatype as u8,
            operation: update.operation as u8,
            fetches: update.results.is_some().into(),
            payload: ((operands.len() + update.compare.len()) as u16).into(),
        });
        // They are copied, since the results may overwrite them.
        for lent in [operands, &update.compare] {
            lent.slices(0, usize::MAX)
                .for_each(|it| self.outbox.copy(it));
        }
    }

    #[allow(unsafe_code)]
    fn add_payload(&mut self, op: &Outgoing, offset: usize, len: usize) {
        // SAFETY: an operation that is streaming or leaving ends only in `write`, once its last byte
        // is gone, or in `fail_all`, which drops the outbox first.
        unsafe { self.outbox.borrow(&op.bytes, offset, len) };
    }

    /// Notes that the operation's last bytes are in the outbox.
    fn leave(&mut self, op: &mut Outgoing, index: u32, ticket: u64) {
        op.stage = Stage::Leaving;
        if matches!(op.work, Work::Send(_)) && op.has(Flags::DELIVERED) {
            let ticket = ticket.into();
            self.outbox.frame(Echo { ticket });
        }
        self.outbox.mark(index);
    }

    #[allow(unsafe_code)]
    fn expose(
        &self,
        op: &mut Outgoing,
        direction: Direction,
        device: &mut dyn Device,
    ) -> Option<Exposure> {
        let limits = &self.route.limits;
        if op.len >= limits.direct && !(op.has(Flags::STREAMED) && limits.shares_memory) {
            // SAFETY: an exposed operation ends only after `conceal`, or after its link is disconnected.
            op.exposure = unsafe { op.bytes.expose(device, self.route.path.link, direction) };
        }
        op.exposure
    }

    fn conceal(&self, op: &mut Outgoing, device: &mut dyn Device) {
        if let Some(exposure) = op.exposure.take() {
            device.conceal(self.route.path.link, &exposure);
        }
    }
}

/// Counts an operation that has begun to leave.
fn count(op: &Outgoing, traffic: &mut Traffic) {
    let tally = match op.work {
        Work::Send(_) if op.stage == Stage::Offered => &mut traffic.rendezvous_sent,
        Work::Send(_) => &mut traffic.eager_sent,
        Work::Put { .. } => &mut traffic.puts,
        Work::Get(_) => &mut traffic.gets,
        Work::Atomic(_) => &mut traffic.atomics,
        Work::Flush => return,
    };
    tally.note(op.len as u64);
}

fn access(at: Remote, len: usize, ticket: u64) -> wire::Access {
    wire::Access {
        ticket: ticket.into(),
        key: at.key.into(),
        address: at.address.into(),
        len: (len as u64).into(),
        context: at.context.into(),
    }
}
