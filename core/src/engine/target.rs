//! Puts, gets and atomics, on the side that owns the region. The whole range and the rights are
//! checked before a byte changes, and every operation gets a `Finish` with the verdict.

use alloc::sync::Arc;

use super::connection::Destination;
use super::one_sided::{MAX_ATOMIC, PROMPT_GET};
use super::op::{Detail, Op};
use super::rendezvous::exposed;
use super::{CounterId, Engine, OpKind, Post, Queue, State};
use crate::atomic::{self, Datatype, Operation};
use crate::device::Device;
use crate::memory::Span;
use crate::region::Exposed;
use crate::wire::{self, Access, Data, Finish, Get, Put, PutOffer};
use crate::{Envelope, ErrorKind, Peer, Result, Rights};

/// How a receive context hears of what peers do to the regions.
#[derive(Clone, Copy, Debug)]
pub struct Reporting {
    /// Gets a completion for each put with immediate data.
    pub queue: Queue,
    /// The label of those completions.
    pub label: u16,
    /// Counts puts and the atomics that write.
    pub writes: Option<CounterId>,
    /// Counts gets and the atomics that only read.
    pub reads: Option<CounterId>,
}

impl Default for Reporting {
    fn default() -> Self {
        Self {
            queue: Queue::REMOTE,
            label: 0,
            writes: None,
            reads: None,
        }
    }
}

impl<F: Device> Engine<F> {
    /// Chooses how one receive context hears of one-sided operations. What a peer does through
    /// its own mapping of a window is not seen.
    pub fn set_reporting(&mut self, context: u16, reporting: Reporting) -> Result<()> {
        let (table, at) = (&mut self.state.reporting, usize::from(context));
        table.try_reserve((at + 1).saturating_sub(table.len()))?;
        table.resize(table.len().max(at + 1), Reporting::default());
        table[at] = reporting;
        Ok(())
    }
}

impl State {
    fn check_access(
        &self,
        access: &Access,
        needs: Rights,
    ) -> Result<(Arc<Exposed>, usize), ErrorKind> {
        let region = self
            .domain
            .find(access.key.get())
            .ok_or(ErrorKind::BadKey)?;
        let offset = region
            .bounds
            .check(access.address.get(), access.len.get(), needs)?;
        Ok((region, offset))
    }

    /// Records a peer's operation. The error is the answer that turns it down.
    fn begin_serving(
        &mut self,
        peer: Peer,
        kind: OpKind,
        access: &Access,
        data: Option<u64>,
        detail: Result<Detail, ErrorKind>,
    ) -> Result<u32, Finish> {
        let refuse = |kind| Finish::new(access.ticket.get(), Some(kind));
        let detail = detail.map_err(refuse)?;
        let reporting = self
            .reporting
            .get(usize::from(access.context.get()))
            .copied()
            .unwrap_or_default();
        let post = Post {
            label: reporting.label,
            queue: if data.is_some() {
                reporting.queue
            } else {
                Queue::NONE
            },
            counter: if detail.writes(kind) {
                reporting.writes
            } else {
                reporting.reads
            },
            ..Post::default()
        };
        let envelope = Envelope {
            data,
            ..Envelope::untagged()
        };
        let (len, wanted, reply) = (
            access.len.get(),
            access.len.get() as usize,
            access.ticket.get(),
        );
        let op = || Op {
            detail,
            len,
            wanted,
            reply,
            ..Op::new(kind, peer, envelope, Span::EMPTY.into(), post)
        };
        self.ops.insert(op).map_err(|error| refuse(error.kind()))
    }

    pub(super) fn end_serving(&mut self, index: u32) {
        let op = &mut self.ops[index];
        let (peer, ticket, error) = (op.peer, op.reply, op.error);
        if error.is_none()
            && op.detail.writes(op.kind)
            && let Some(region) = op.region()
        {
            region.count_write();
        }
        if let Detail::Applying { operands, .. } = core::mem::replace(&mut op.detail, Detail::None)
        {
            self.pool.give(operands);
        }
        self.reply(peer, Finish::new(ticket, error));
        match error {
            None => self.ops.complete(index, None),
            Some(_) => self.ops.slab.delete(index),
        }
    }

    fn serving(&self, access: &Access, needs: Rights) -> Result<Detail, ErrorKind> {
        self.check_access(access, needs)
            .map(|(region, offset)| Detail::Serving { region, offset })
    }

    pub(super) fn on_put(&mut self, peer: Peer, put: Put) -> Result<()> {
        let detail = self.serving(&put.access, Rights::WRITE);
        let served = self.begin_serving(peer, OpKind::RemotePut, &put.access, put.data(), detail);
        self.expect_payload(
            peer,
            served.map_or_else(Destination::Refused, Destination::Op),
            put.access.len.get(),
        )
    }

    pub(super) fn on_put_offer(&mut self, peer: Peer, PutOffer { put, exposure }: PutOffer) {
        let detail = self.serving(&put.access, Rights::WRITE);
        match self.begin_serving(peer, OpKind::RemotePut, &put.access, put.data(), detail) {
            Ok(index) => {
                self.ops[index].exposure = exposed(exposure);
                self.fetch(index);
            }
            Err(refusal) => self.reply(peer, refusal),
        }
    }

    pub(super) fn on_get(&mut self, peer: Peer, Get { access, exposure }: Get) {
        let detail = self.serving(&access, Rights::READ);
        let index = match self.begin_serving(peer, OpKind::RemoteGet, &access, None, detail) {
            Ok(index) => index,
            Err(refusal) => return self.reply(peer, refusal),
        };
        let op = &mut self.ops[index];
        op.exposure = exposed(exposure);
        if op.exposure.is_none() && op.wanted <= PROMPT_GET {
            self.serve_chunk(index, PROMPT_GET);
        } else {
            self.fetch(index);
        }
    }

    /// Copies the next bytes of a get into the outbox. Lending them instead would make revocation
    /// wait for the peer to read.
    pub(super) fn serve_chunk(&mut self, index: u32, most: usize) {
        let op = &mut self.ops[index];
        let Detail::Serving { region, offset } = &op.detail else {
            return;
        };
        let (len, connection) = ((op.wanted - op.moved).min(most), &mut self.peers[op.peer]);
        let copied = region.with(|| {
            connection.outbox.frame(Data {
                ticket: op.reply.into(),
                len: (len as u32).into(),
            });
            for piece in region.pieces(offset + op.moved, len) {
                // SAFETY: the range was checked, and the region stays while we are in it.
                connection.outbox.copy(unsafe { piece.bytes() });
            }
        });
        op.moved += len;
        op.error = copied.is_none().then_some(ErrorKind::BadKey);
        if op.moved < op.wanted && op.error.is_none() {
            connection.streams.push(&mut self.ops.slab, index);
        } else {
            self.end_serving(index);
        }
    }

    pub(super) fn on_atomic(&mut self, peer: Peer, frame: wire::Atomic) -> Result<()> {
        let detail = self.applying(&frame);
        let served = self.begin_serving(peer, OpKind::RemoteAtomic, &frame.access, None, detail);
        self.expect_payload(
            peer,
            served.map_or_else(Destination::Refused, Destination::Op),
            frame.payload.get().into(),
        )
    }

    fn applying(&mut self, frame: &wire::Atomic) -> Result<Detail, ErrorKind> {
        let known = Datatype::from_wire(frame.datatype).zip(Operation::from_wire(frame.operation));
        let (datatype, operation) = known
            .filter(|(datatype, operation)| operation.supports(*datatype))
            .ok_or(ErrorKind::Unsupported)?;
        let (len, payload, fetches) = (
            frame.access.len.get(),
            frame.payload.get(),
            frame.fetches != 0,
        );
        let arrays = u64::from(operation.takes_operand()) + u64::from(operation.takes_compare());
        if len > MAX_ATOMIC as u64 || u64::from(payload) != len * arrays {
            return Err(ErrorKind::Unsupported);
        }
        let (region, offset) = self.check_access(&frame.access, rights_for(operation, fetches))?;
        if region
            .pieces(offset, len as usize)
            .any(|piece| !piece.len.is_multiple_of(datatype.size()))
        {
            return Err(ErrorKind::BadRange);
        }
        // The old values go behind the operands.
        let operands = self
            .pool
            .take(usize::from(payload) + len as usize)
            .map_err(|error| error.kind())?;
        Ok(Detail::Applying {
            region,
            offset,
            datatype,
            operation,
            fetches,
            operands,
        })
    }

    pub(super) fn apply_atomic(&mut self, index: u32) {
        let op = &mut self.ops[index];
        let Detail::Applying {
            region,
            offset,
            datatype,
            operation,
            fetches,
            operands,
        } = &mut op.detail
        else {
            return;
        };
        let (len, given) = (op.wanted, operands.len());
        operands.resize(given + len, 0);
        let (given, old) = operands.split_at_mut(given);
        let (values, compare) = given.split_at(len.min(given.len()));
        let applied = region.with(|| {
            let mut done = 0;
            for piece in region.pieces(*offset, len) {
                let native =
                    datatype.is_native() && piece.start.addr().is_multiple_of(datatype.size());
                let _in_turn = (!native).then(|| self.domain.lock_wide_atomics());
                let range = done..done + piece.len;
                let part = |all| <[u8]>::get(all, range.clone()).unwrap_or_default();
                let (values, compare, count) =
                    (part(values), part(compare), piece.len / datatype.size());
                // SAFETY: the range was checked, and the region stays while we are in it.
                unsafe {
                    atomic::apply(
                        *datatype,
                        *operation,
                        piece.start,
                        count,
                        values,
                        compare,
                        fetches.then(|| &mut old[range]),
                    )
                };
                done += piece.len;
            }
        });
        if applied.is_none() {
            op.error = Some(ErrorKind::BadKey);
        } else if *fetches {
            let outbox = &mut self.peers[op.peer].outbox;
            outbox.frame(Data {
                ticket: op.reply.into(),
                len: (len as u32).into(),
            });
            outbox.copy(old);
        }
        self.end_serving(index);
    }
}

#[inline(always)]
pub(super) fn rights_for(operation: Operation, fetches: bool) -> Rights {
    let mut needs = Rights::empty();
    needs.set(Rights::WRITE, operation.writes());
    needs.set(Rights::READ, fetches);
    needs
}
