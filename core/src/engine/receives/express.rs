//! The short paths of a plain receive: one buffer, no counter, and one mask in use for its source.

use super::record::{Receive, Stage, is_plain};
use super::stages::{Receives, class_of};
use crate::device::Run;
use crate::engine::buffers::LentSpan;
use crate::engine::completions::Completions;
use crate::engine::credit::SHORT_PAYLOAD;
use crate::engine::entry::Entry;
use crate::engine::post::{Completion, OpId, OpKind, Post, Queue, Status};
use crate::engine::records::{Operation, Record};
use crate::matching::{Posted, Table};
use crate::slab::Slab;
use crate::wire::{Announces, Body, Tiny, TinyData, TinyWide};
use crate::{Envelope, Filter, Peer};

/// What came of [`Receives::deliver`].
pub(in crate::engine) enum Delivery {
    /// If it `was_last`, no other receive could take a message from this source.
    Done { was_last: bool },
    /// No receive takes it.
    Unexpected,
    /// Nothing was done; it takes the general path.
    Unusual,
}

/// A caller that takes the completions of a queue as they come about, so that they need no entry.
pub(in crate::engine) struct Taker<T> {
    pub queue: Queue,
    pub taken: usize,
    pub most: usize,
    /// Is told how many came before, and returns false to leave this one to the queue.
    pub take: T,
}

impl Receive {
    /// How it ends with a whole message of `len` bytes, if it is plain and that fits.
    #[inline(always)]
    fn plain_entry(&self, source: Peer, envelope: Envelope, len: usize) -> Option<Entry> {
        let (buffer, post) = (self.buffer.span(), self.post);
        let is_plain = matches!(self.stage, Stage::Posted { is_plain: true, .. });
        let status = Status::new(source, envelope, len as u64);
        (is_plain && len <= buffer.len)
            .then(|| Entry::new(OpKind::Receive, post, status, buffer.take(len)))
    }
}

/// Only a closure that is an argument can be told to inline.
#[inline(always)]
fn inlined<F>(closure: F) -> F {
    closure
}

/// The one table that has receives for a source, or an empty one if none has.
#[inline(always)]
fn only_table<'a>(directed: &'a mut Posted, wildcards: &'a mut Posted) -> Option<&'a mut Table> {
    if wildcards.is_empty() {
        directed.only_table()
    } else if directed.is_empty() {
        wildcards.only_table()
    } else {
        None
    }
}

impl Receives {
    /// Posts a plain receive for which no message waits, unless some table has to grow first.
    #[inline(always)]
    pub fn try_post(
        &mut self,
        directed: Option<&mut Posted>,
        (source, filter): (Peer, Filter),
        buffer: LentSpan,
        post: Post,
        completions: &mut Completions,
    ) -> Option<OpId> {
        let posted = directed.unwrap_or(&mut self.wildcards[class_of(filter.key)]);
        let chain = posted.chain_for(filter)?;
        let vacancy = self.records.slab_mut().vacancy()?;
        completions.try_promise(post.queue).then_some(())?;
        let last_order = &mut self.last_order;
        let ticket = chain.insert(
            vacancy,
            #[inline(always)]
            || {
                *last_order += 1;
                Record::Pending(Receive {
                    key: filter.key,
                    buffer,
                    post,
                    stage: Stage::Posted {
                        table: 0,
                        is_plain: is_plain(post),
                        order: *last_order,
                    },
                    form: None,
                    source,
                })
            },
        );
        Some(OpId(Receive::OWNER.mark(ticket)))
    }

    /// Completes the receive that takes a whole message, if that is a plain one and easy to find.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        directed: &mut Posted,
        (source, envelope): (Peer, Envelope),
        payload: &[u8],
        completions: &mut Completions,
    ) -> Delivery {
        let Some(table) = only_table(directed, &mut self.wildcards[class_of(envelope.key)]) else {
            return Delivery::Unusual;
        };
        let was_last = match table.len() {
            0 => return Delivery::Unexpected,
            len => len == 1,
        };
        let Some((index, mut chain)) = table.oldest(self.records.slab(), envelope.key) else {
            return Delivery::Unexpected;
        };
        let receive = &self.records[index];
        let (buffer, queue) = (receive.buffer, receive.post.queue);
        let Some(entry) = receive.plain_entry(source, envelope, payload.len()) else {
            return Delivery::Unusual;
        };
        let nodes = self.records.slab_mut();
        if queue == Queue::KEEP {
            chain.leave().unlink(nodes, index);
            core::mem::forget(self.records.keep(index, entry));
        } else if let Some(row) = completions.row(queue).filter(|it| it.takes_entry()) {
            let ticket = chain.leave().unlink_and_forget(nodes, index);
            row.push(OpId(Receive::OWNER.mark(ticket)), entry);
        } else {
            return Delivery::Unusual;
        }
        // With no counter, nothing can see the entry before this call returns.
        buffer.store(payload);
        Delivery::Done { was_last }
    }

    /// Completes plain receives with the short, tagged messages that a run starts with, and hands
    /// their completions to `taker`. Returns whether that leaves no receive for this source, and
    /// how many bytes the messages had.
    #[inline(always)]
    pub fn deliver_run(
        &mut self,
        directed: &mut Posted,
        source: Peer,
        run: &mut impl Run,
        taker: &mut Taker<impl Fn(usize, &Completion) -> bool + Copy>,
    ) -> (bool, u64) {
        let tagged = class_of(Envelope::tagged(0).key);
        let table = only_table(directed, &mut self.wildcards[tagged]);
        let (Some(table), records) = (table.filter(|it| it.len() > 0), &mut self.records) else {
            return (false, 0);
        };
        let (queue, first, take) = (taker.queue, taker.taken, taker.take);
        let (most, nodes) = (taker.most - first, records.slab_mut());
        let end = inlined(
            #[inline(always)]
            move |count, receive: &Receive, envelope, len| {
                let entry = receive.plain_entry(source, envelope, len);
                let entry = entry.filter(|_| receive.post.queue == queue);
                entry.is_some_and(|entry| take(first + count, &entry.completion()))
            },
        );
        // Each header has its own loop, which so knows much of the key.
        let kind = run
            .chunks(1)
            .next()
            .and_then(|bytes| bytes.first().copied());
        let (count, bytes) = match (kind, run.chunks(most)) {
            (Some(TinyData::KIND), all) => deliver_all::<TinyData>(table, nodes, all, end),
            (Some(Tiny::KIND), all) => deliver_all::<Tiny>(table, nodes, all, end),
            (Some(TinyWide::KIND), all) => deliver_all::<TinyWide>(table, nodes, all, end),
            _ => (0, 0),
        };
        run.consume(count);
        taker.taken += count;
        (table.len() == 0, bytes)
    }
}

/// Fills receives while `end` takes their completions, and returns how many and their bytes. It
/// calls nothing, and is a function of its own so that all registers are its loop's.
#[inline(never)]
fn deliver_all<'a, H: Announces>(
    table: &mut Table,
    nodes: &mut Slab<Record<Receive>>,
    chunks: impl Iterator<Item = &'a [u8]>,
    mut end: impl FnMut(usize, &Receive, Envelope, usize) -> bool,
) -> (usize, u64) {
    let (mut count, mut total) = (0, 0);
    for bytes in chunks {
        let Some((envelope, payload)) = H::only_message(bytes, SHORT_PAYLOAD) else {
            break;
        };
        let buffer = table.take_oldest(
            nodes,
            envelope.key,
            #[inline(always)]
            |record| match record {
                Record::Pending(receive) => {
                    let buffer = receive.buffer;
                    end(count, receive, envelope, payload.len()).then_some(buffer)
                }
                Record::Ended(_) => None,
            },
        );
        let Some(buffer) = buffer else { break };
        buffer.store_short(payload);
        count += 1;
        total += payload.len() as u64;
    }
    (count, total)
}
