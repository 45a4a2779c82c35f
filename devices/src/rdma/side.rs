//! A queue pair beside a link's own, which carries only RDMA and only for the side that asked.
//!
//! On the first rail it serves puts, gets and atomics. One that meets a revoked region breaks its
//! pair, and the link must survive that. On the second rail it carries half of each long transfer.

use alloc::collections::VecDeque;

use tagwire_core::device::{Action, Direction};
use tagwire_core::memory::Span;
use tagwire_core::{Result, error};

use super::buffers::SendBuffers;
use super::card::Card;
use super::keys::Key;
use super::path::End;
use super::{Adapter, Change, PairFacts, Piece, Work};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The peer has yet to name its end.
    Asked,
    /// A probe is finding out whether the rail leads to the peer.
    Testing,
    Ready,
}

/// An access, or a part of a transfer.
pub(super) struct Job {
    /// The endpoint's ticket, or the index of the transfer.
    pub name: u64,
    action: Action,
    /// Without one, the bytes go inline or through send buffers.
    key: Option<Key>,
    address: u64,
    remote_key: u32,
}

impl Job {
    pub fn new(name: u64, action: Action, key: Option<Key>, remote: (u64, u32)) -> Self {
        let (address, remote_key) = remote;
        Self {
            name,
            action,
            key,
            address,
            remote_key,
        }
    }

    pub fn is_atomic(&self) -> bool {
        self.action.is_atomic()
    }
}

/// The buffer of an action, and how many of the peer's bytes it touches.
pub(super) fn extent(action: Action) -> (Span, usize) {
    match action {
        Action::Put(span) | Action::Get(span) => (span, span.len),
        Action::Add { old, .. } | Action::Swap { old, .. } => (old, size_of::<u64>()),
        _ => (Span::EMPTY, 0),
    }
}

/// A request that the card has. Each is signalled.
struct Running {
    /// The send buffer that it uses, and where its bytes go from there.
    buffer: Option<(u32, Span)>,
    ends_job: bool,
}

pub(super) struct Side<A: Adapter> {
    pair: A::Pair,
    facts: PairFacts,
    depth: usize,
    pub end: End,
    pub stage: Stage,
    /// Oldest first. The first `started` are wholly posted, and `offset` bytes of the next.
    jobs: VecDeque<Job>,
    started: usize,
    offset: usize,
    running: VecDeque<Running>,
}

impl<A: Adapter> Side<A> {
    /// `describe` makes the end of the pair with a given number.
    pub fn new(
        card: &mut Card<A>,
        depth: u32,
        describe: impl FnOnce(&mut A, u32) -> Result<End>,
    ) -> Result<Self> {
        let mut running = VecDeque::new();
        running.try_reserve_exact(depth as usize)?;
        let (pair, facts) = card.adapter.create_side_pair(depth)?;
        match describe(&mut card.adapter, facts.number) {
            Ok(end) => Ok(Self {
                pair,
                facts,
                depth: depth as usize,
                end,
                stage: Stage::Asked,
                jobs: VecDeque::new(),
                started: 0,
                offset: 0,
                running,
            }),
            Err(error) => {
                card.destroy_pair(pair, facts.number, 0);
                Err(error)
            }
        }
    }

    /// Destroys the pair, and calls `unfinished` with the name of each job, newest first.
    pub fn destroy(
        self,
        card: &mut Card<A>,
        pool: &mut SendBuffers,
        mut unfinished: impl FnMut(u64),
    ) {
        card.destroy_pair(self.pair, self.facts.number, self.running.len() as u32);
        let buffers = self.running.into_iter().filter_map(|it| it.buffer);
        buffers.for_each(|(index, _)| pool.give(index));
        for job in self.jobs.into_iter().rev() {
            job.key
                .into_iter()
                .for_each(|key| key.release(&mut card.adapter));
            unfinished(job.name);
        }
    }

    pub fn number(&self) -> u32 {
        self.facts.number
    }

    /// The jobs that have not ended, oldest first.
    pub fn jobs(&self) -> &VecDeque<Job> {
        &self.jobs
    }

    /// Makes sure that the next `push` has room.
    pub fn reserve(&mut self) -> Result<()> {
        Ok(self.jobs.try_reserve(1)?)
    }

    /// # Safety
    /// The job's buffer stays valid for its action until `complete` or `destroy` names it. It is
    /// not empty, and on the second rail it has a key.
    pub unsafe fn push(&mut self, job: Job) {
        self.jobs.push_back(job);
    }

    /// Posts what there is room for.
    pub fn pump(&mut self, card: &mut Card<A>, pool: &mut SendBuffers) {
        if self.stage == Stage::Testing && self.running.is_empty() && card.room.admits(true) {
            // SAFETY: a probe names no memory, and the queue is empty.
            unsafe { card.adapter.post(&mut self.pair, Work::Probe, true) };
            self.note_posted(card, None, false);
        }
        while self.started < self.jobs.len()
            && self.running.len() < self.depth
            && card.room.admits(self.running.is_empty())
            && self.post_next(card, pool).is_some()
        {}
        card.adapter.announce(&mut self.pair);
    }

    fn post_next(&mut self, card: &mut Card<A>, pool: &mut SendBuffers) -> Option<()> {
        let job = &self.jobs[self.started];
        let (whole, total) = extent(job.action);
        let is_put = matches!(job.action, Action::Put(_));
        let is_inline = is_put && total <= self.facts.inline;
        let (mut len, mut buffer) = (total - self.offset, None);
        let local = match &job.key {
            Some(key) => {
                len = len.min(card.adapter.largest_request());
                let address = (whole.start.addr() + self.offset) as u64;
                Piece {
                    address,
                    len: len as u32,
                    key: key.local,
                }
            }
            None if is_inline => Piece {
                address: 0,
                len: 0,
                key: 0,
            },
            None => {
                let index = pool.take(self.running.len() as u32, &mut card.room)?;
                len = len.min(pool.buffers.size());
                let part = whole.skip(self.offset).take(len);
                if is_put {
                    // SAFETY: the promise made to `push`.
                    pool.buffers.fill(index, 0, unsafe { part.bytes() });
                }
                buffer = Some((index, if is_put { Span::EMPTY } else { part }));
                pool.buffers.piece(index, len)
            }
        };
        let address = job.address + self.offset as u64;
        let remote = Piece {
            address,
            len: len as u32,
            key: job.remote_key,
        };
        let (adapter, pair) = (&mut card.adapter, &mut self.pair);
        // SAFETY: the promise made to `push`. A send buffer stays out of the pool until the end.
        unsafe {
            let change = match job.action {
                Action::Put(bytes) if is_inline => Some(Change::Inline(bytes.bytes())),
                Action::Put(_) => Some(Change::Write(local)),
                Action::Add { operand, .. } => Some(Change::Add {
                    operand,
                    old: local,
                }),
                Action::Swap { expected, new, .. } => Some(Change::Swap {
                    expected,
                    new,
                    old: local,
                }),
                _ => None,
            };
            let direction = Direction::Read;
            match change {
                Some(change) => adapter.post_change(pair, change, remote),
                None => adapter.post(
                    pair,
                    Work::Transfer {
                        direction,
                        local,
                        remote,
                    },
                    true,
                ),
            }
        }
        let ends_job = self.offset + len == total;
        self.offset = if ends_job { 0 } else { self.offset + len };
        self.started += usize::from(ends_job);
        self.note_posted(card, buffer, ends_job);
        Some(())
    }

    fn note_posted(&mut self, card: &mut Card<A>, buffer: Option<(u32, Span)>, ends_job: bool) {
        card.room.take(1);
        self.running.push_back(Running { buffer, ends_job });
    }

    /// Accounts for a completion, and returns the name of the job that it ends, if any.
    pub fn complete(&mut self, card: &mut Card<A>, pool: &mut SendBuffers) -> Result<Option<u64>> {
        let done = self.running.pop_front();
        let done = done.ok_or_else(|| error!(Protocol, "the card completed an access twice"))?;
        card.room.give(1);
        self.stage = Stage::Ready;
        if let Some((index, place)) = done.buffer {
            // SAFETY: the card has finished with the buffer, and `place` is valid until the job ends.
            unsafe { place.store(pool.buffers.bytes(index, place.len).unwrap_or_default()) };
            pool.give(index);
        }
        Ok(self.jobs.pop_front_if(|_| done.ends_job).map(|job| {
            self.started -= 1;
            job.key
                .into_iter()
                .for_each(|key| key.release(&mut card.adapter));
            job.name
        }))
    }
}
