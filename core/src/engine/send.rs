//! Posting sends, and the queue that all outgoing operations share.

use zerocopy::IntoBytes;

use super::credit::{Verdict, cost};
use super::op::{Op, Stage};
use super::ops::is_listed;
use super::{Buffers, Engine, Flags, OpId, OpKind, Post, State};
use crate::config::SEND_BUDGET;
use crate::device::{Device, DeviceList, MAX_INJECT};
use crate::wire::{Ask, Body, Eager, Tiny};
use crate::{Envelope, ErrorKind, Peer, Result, error};

/// What came of an [`inject`](Engine::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Inject {
    /// The message has left.
    Sent,
    /// The link is not open yet, is full, or has a queue. Progress will change that.
    Busy,
    /// The peer has no memory for it, and may have none until it posts receives. A send with
    /// [`Flags::COPY`] still works.
    NoCredit,
}

/// Sends that cannot end within their call.
const SLOW: Flags = Flags::SYNC
    .union(Flags::DELIVERED)
    .union(Flags::FENCE)
    .union(Flags::HELD);

impl<F: Device> Engine<F> {
    /// Sends up to [`MAX_INJECT`] bytes now or not at all, with no completion.
    #[inline(always)]
    pub fn inject(&mut self, peer: Peer, envelope: Envelope, payload: &[u8]) -> Result<Inject> {
        if payload.len() <= MAX_INJECT && self.send_inline(peer, envelope, payload, None) {
            return Ok(Inject::Sent);
        }
        self.state
            .prepare_inject(peer, payload.len(), &mut self.devices)
    }

    /// Sends a message.
    ///
    /// # Safety
    /// The buffers stay readable and unchanged until the operation ends; with [`Flags::COPY`],
    /// until this returns.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn send(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        buffers: Buffers,
        post: Post,
    ) -> Result<Option<OpId>> {
        if !post.flags.intersects(SLOW)
            && let Some(span) = buffers.contiguous()
        {
            if is_listed(post) {
                self.state.ops.reserve()?;
            }
            // SAFETY: the caller's promise.
            if self.send_inline(peer, envelope, unsafe { span.bytes() }, Some(post.flags)) {
                let sent = || Op::new(OpKind::Send, peer, envelope, span.into(), post);
                self.state.ops.complete_at_once(post, sent);
                return Ok(None);
            }
        }
        let op = Op::new(OpKind::Send, peer, envelope, buffers, post);
        // SAFETY: the caller's promise.
        unsafe { self.state.post_outgoing(op, &mut self.devices) }.map(Some)
    }

    /// Sends what [`Flags::MORE`] has held back.
    pub fn end_batch(&mut self) {
        self.state.serve(&mut self.devices);
    }

    /// `flags` are those of a send; an inject has none, and no limit but the device's.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn send_inline(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        payload: &[u8],
        flags: Option<Flags>,
    ) -> bool {
        let Some(connection) = self.state.peers.get_mut(peer) else {
            return false;
        };
        let cost = cost(payload.len());
        let must_queue = |flags: Flags| {
            payload.len() > connection.inline_limit
                || (flags.contains(Flags::MORE) && !connection.limits.shares_memory)
        };
        if !connection.is_clear()
            || connection.allowance.left < cost
            || flags.is_some_and(must_queue)
        {
            return false;
        }
        let path = connection.path;
        let sent = match &mut self.devices.primary {
            Some(primary) if connection.on_primary => {
                send_eager(primary, path.link, envelope, payload)
            }
            _ => {
                self.state.polled |= 1 << path.device;
                send_eager_apart(self.devices.at(path.device), path.link, envelope, payload)
            }
        };
        if sent {
            connection.allowance.left -= cost;
        }
        sent
    }
}

#[inline(always)]
fn send_eager<D: Device + ?Sized>(
    device: &mut D,
    link: u32,
    envelope: Envelope,
    payload: &[u8],
) -> bool {
    match Tiny::of(&envelope, payload.len()) {
        Some(tiny) => device.send(link, tiny.header().as_bytes(), payload),
        None => {
            let eager = Eager {
                label: envelope.into(),
                len: (payload.len() as u32).into(),
            };
            device.send(link, eager.header().as_bytes(), payload)
        }
    }
}

#[inline(never)]
fn send_eager_apart(
    device: &mut dyn Device,
    link: u32,
    envelope: Envelope,
    payload: &[u8],
) -> bool {
    send_eager(device, link, envelope, payload)
}

impl State {
    /// Removes what stands in the way of an inject, and says what that is.
    #[cold]
    fn prepare_inject(
        &mut self,
        peer: Peer,
        len: usize,
        devices: &mut dyn DeviceList,
    ) -> Result<Inject> {
        if len > MAX_INJECT {
            return Err(error!(
                Invalid,
                "an inject has at most {MAX_INJECT} bytes, not {len}"
            ));
        }
        self.need_connection(peer)?;
        let connection = &mut self.peers[peer];
        let mut answer = Inject::Busy;
        if connection.is_clear() {
            let (verdict, must_ask) = connection.allowance.judge(cost(len));
            if matches!(verdict, Verdict::EnvelopeOnly) {
                answer = Inject::NoCredit;
            }
            if !must_ask {
                return Ok(answer);
            }
            let need = cost(len).into();
            self.reply(peer, Ask { need });
        }
        self.serve(devices);
        Ok(answer)
    }

    /// Records an outgoing operation and, unless it is held, starts it.
    ///
    /// # Safety
    /// Its buffers are valid as its kind and flags require.
    pub(super) unsafe fn post_outgoing(
        &mut self,
        mut op: Op,
        devices: &mut dyn DeviceList,
    ) -> Result<OpId> {
        let (peer, flags) = (op.peer, op.post.flags);
        self.ops.reserve()?;
        self.need_connection(peer)?;
        if flags.contains(Flags::COPY) && op.kind != OpKind::Get {
            // SAFETY: the caller's promise.
            unsafe { self.copy_payload(&mut op)? };
        }
        let index = self.ops.insert(|| op)?;
        let id = self.ops.id(index);
        if flags.contains(Flags::HELD) {
            return Ok(id);
        }
        self.enqueue(index);
        let connection = &self.peers[peer];
        let gathering = flags.contains(Flags::MORE) && !connection.limits.shares_memory;
        if gathering || !connection.outbox.is_empty() && connection.scheduled {
            self.peers.schedule(peer);
        } else {
            self.attend(peer, devices);
        }
        Ok(id)
    }

    pub(super) fn enqueue(&mut self, index: u32) {
        let op = &mut self.ops[index];
        op.stage = Stage::Waiting;
        self.peers[op.peer].waiting.push(&mut self.ops.slab, index);
    }

    /// Replaces the bytes to send by a copy, which has a budget as unexpected messages do.
    unsafe fn copy_payload(&mut self, op: &mut Op) -> Result<()> {
        let compare = op.take_compare();
        let len = op.buffers.len() + compare.len();
        if self.copied > 0 && self.copied + cost(len) > self.tuning.send_budget {
            let setting = SEND_BUDGET.name;
            return Err(error!(
                Busy,
                "copies of unsent messages fill {setting}: make progress, or raise it"
            ));
        }
        let mut copy = self.pool.take(len)?;
        // SAFETY: the caller's promise.
        unsafe {
            op.buffers.append_to(&mut copy);
            compare.append_to(&mut copy);
        }
        self.copied += cost(len);
        op.buffers = Buffers::copied(copy);
        Ok(())
    }

    pub(super) fn drop_copy(&mut self, index: u32) {
        if let Some(copy) = self.ops[index].buffers.take_copy() {
            self.copied -= cost(copy.len());
            self.pool.give(copy);
        }
    }

    /// Ends an outgoing operation that had begun to leave, and lets those behind it go.
    pub(super) fn end_in_flight(&mut self, index: u32, error: Option<ErrorKind>) {
        let op = &self.ops[index];
        let (peer, connection) = (op.peer, &mut self.peers[op.peer]);
        let counts = &mut connection.in_flight;
        match op.kind {
            OpKind::Send => counts.sends -= 1,
            _ => counts.one_sided -= 1,
        }
        match op.kind {
            OpKind::Put if op.slow => counts.slow_puts -= 1,
            OpKind::Get if op.slow => counts.slow_gets -= 1,
            _ => {}
        }
        if !connection.waiting.is_empty() {
            self.peers.schedule(peer);
        }
        self.drop_copy(index);
        self.ops.complete(index, error);
    }
}
