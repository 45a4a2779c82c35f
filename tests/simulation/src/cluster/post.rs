//! Starting operations.

use std::collections::btree_map::Entry;

use tagwire_core::atomic::{Datatype, Operation};
use tagwire_core::raw::{Atomic, Buffers, Flags, Inject, OpId, Post, Span};
use tagwire_core::{Counter, ErrorKind, RegionOptions, Remote, Result};

use super::ledger::{LANE, Lane, Record, SPENT, payload};
use super::{Action, Cluster, NO_REGION, Pid, Plan, READ_ONLY, SHARED_WORD};

/// The bits that [`Action::Swap`] replaces.
pub const SWAPPED: u8 = 0x55;
static SWAP_MASK: [u8; 4096] = [SWAPPED; 4096];

fn buffers(span: Span, is_vectored: bool) -> Buffers {
    if !is_vectored {
        return span.into();
    }
    let (first, second) = (span.len / 7, span.len / 2);
    let middle = span.skip(first).take(second);
    Buffers::vectored([span.take(first), middle, span.skip(first + second)]).unwrap()
}

impl Cluster {
    /// Posts an operation, and returns its place in the ledger.
    pub fn post(&mut self, plan: Plan) -> usize {
        let (reads, writes) = match plan.action {
            Action::Receive(_) | Action::Claim(_) | Action::ReceiveMany(..) | Action::Get => (0, 1),
            Action::Add { fetches: true } | Action::Swap | Action::Count => (1, 1),
            _ => (1, 0),
        };
        let number = self.ledger.len();
        self.ledger.push(Record {
            plan,
            op: None,
            started: None,
            outcome: None,
            arrival: None,
            source: vec![SPENT; reads * plan.len],
            sink: vec![SPENT; writes * plan.len],
            fetched: Vec::new(),
        });
        let (is_held, is_copied) = (
            plan.flags.contains(Flags::HELD),
            plan.flags.contains(Flags::COPY) || matches!(plan.action, Action::Active),
        );
        if is_copied || !is_held {
            self.fill_source(number);
        }
        if !is_held {
            self.ledger[number].started = Some(self.next_moment());
        }
        let posted = self.call_engine(number);
        if is_copied {
            self.ledger[number].source.fill(SPENT);
        }
        match posted {
            Ok(op) => self.note_posted(number, op),
            Err(error) => {
                if error.kind() != ErrorKind::Busy {
                    self.note_failure(plan.owner, plan.other.unwrap(), &error);
                }
                // Nothing was started, which is as good as cancelled.
                self.finish(number, Err(ErrorKind::Cancelled));
            }
        }
        number
    }

    fn note_posted(&mut self, number: usize, op: Option<OpId>) {
        let plan = self.ledger[number].plan;
        let process = &mut self.processes[plan.owner];
        self.ledger[number].op = op;
        match op {
            None if matches!(plan.action, Action::Inject(_)) => self.finish(number, Ok(())),
            None if plan.flags.contains(Flags::QUIET) => self.end_quietly(number),
            Some(op) if plan.flags.contains(Flags::QUIET) => process.quiet.push((number, op)),
            _ => {}
        }
        if plan.flags.contains(Flags::HELD) {
            let process = &mut self.processes[plan.owner];
            let threshold = process.trigger.0.value() + 1 + plan.steps_to_start;
            process.held.insert((threshold, number));
            let trigger = process.trigger.1;
            let engine = self.engine(plan.owner);
            engine.start_when(op.unwrap(), trigger, threshold).unwrap();
        }
    }

    fn fill_source(&mut self, number: usize) {
        let Record { plan, source, .. } = &mut self.ledger[number];
        match plan.action {
            Action::Count => source.copy_from_slice(&1u64.to_ne_bytes()),
            _ => {
                let bytes = payload(number, source.len());
                source.copy_from_slice(&bytes);
            }
        }
    }

    fn call_engine(&mut self, number: usize) -> Result<Option<OpId>> {
        let Record {
            plan, source, sink, ..
        } = &mut self.ledger[number];
        let (plan, source, sink) = (*plan, Span::of(source), Span::of_mut(sink));
        let from = plan.other.map(|other| self.peer(plan.owner, other));
        let (to, at) = (|| from.unwrap(), self.aim(&plan));
        let process = &self.processes[plan.owner];
        let post = Post {
            context: number as u64,
            queue: process.queue,
            counter: plan.is_counted.then_some(process.tally.1),
            flags: plan.flags,
            ..Post::default()
        };
        let split = |span| buffers(span, plan.is_vectored);
        let atomic = |operation: Operation| Atomic {
            datatype: Datatype::U64,
            operation,
            operands: split(source),
            compare: match operation.takes_compare() {
                true => Span::of(&SWAP_MASK[..plan.len]).into(),
                false => Span::EMPTY.into(),
            },
            results: (sink.len > 0).then(|| split(sink)),
        };
        let engine = self.engine(plan.owner);
        // SAFETY: the ledger keeps the buffers, and leaves them alone while they are the engine's.
        unsafe {
            match plan.action {
                Action::Send(it) => engine.send(to(), it.envelope(number), split(source), post),
                Action::Inject(it) => {
                    match engine.inject(to(), it.envelope(number), source.bytes())? {
                        Inject::Sent => Ok(None),
                        Inject::Busy | Inject::NoCredit => Err(ErrorKind::Busy.into()),
                    }
                }
                Action::Active => {
                    engine.send_active(to(), 5, &[number as u64], source.bytes(), post)
                }
                Action::Receive(it) => engine.recv(from, it.filter(), split(sink), post).map(Some),
                Action::Claim(it) => {
                    let (claim, _) = engine.claim(from, it.filter())?.ok_or(ErrorKind::Busy)?;
                    engine.recv_claimed(claim, split(sink), post).map(Some)
                }
                Action::ReceiveMany(it, least) => {
                    (engine.recv_many(from, it.filter(), sink, least, post)).map(Some)
                }
                Action::Put { has_data } => {
                    let data = has_data.then_some(number as u64);
                    engine.put(to(), at, split(source), data, post)
                }
                Action::Get => engine.get(to(), at, split(sink), post),
                Action::Add { .. } | Action::Count => {
                    engine.atomic(to(), at, atomic(Operation::Sum), post)
                }
                Action::Swap => engine.atomic(to(), at, atomic(Operation::MaskedSwap), post),
                Action::Flush => engine.flush(to(), post),
            }
        }
    }

    fn aim(&mut self, plan: &Plan) -> Remote {
        let Some(target) = plan.other.filter(|_| plan.uses_lane()) else {
            return Remote::new(SHARED_WORD, 0);
        };
        let key = NO_REGION + 1 + plan.owner as u64;
        if let (Entry::Vacant(place), Some(engine)) = (
            self.lanes.entry((plan.owner, target)),
            &mut self.processes[target].engine,
        ) {
            let writes = Counter::new().unwrap();
            let options = RegionOptions::default().key(key).counter(&writes);
            let mut segments = [64, 0, LANE - 8064, 8000].map(|len| vec![0; len]).into();
            place.insert(Lane {
                region: engine.register(&mut segments, &options).unwrap(),
                writes,
                is_revoked: false,
                frozen: None,
            });
        }
        match plan.mistake {
            None => Remote::new(key, plan.offset as u64),
            Some(ErrorKind::Denied) => Remote::new(READ_ONLY, 0),
            Some(ErrorKind::BadKey) => Remote::new(NO_REGION, 0),
            Some(_) => Remote::new(key, (LANE - plan.len + 8) as u64),
        }
    }

    /// Moves the counter that a process's held operations wait for.
    pub fn trigger(&mut self, pid: Pid, steps: u64) {
        let process = &mut self.processes[pid];
        process.trigger.0.add(steps);
        let later = process.held.split_off(&(process.trigger.0.value() + 1, 0));
        for (_, number) in std::mem::replace(&mut process.held, later) {
            if self.ledger[number].outcome.is_none() {
                self.ledger[number].started = Some(self.next_moment());
                if !self.ledger[number].plan.flags.contains(Flags::COPY) {
                    self.fill_source(number);
                }
            }
        }
        self.engine(pid).progress();
    }

    /// How an operation ended, if it has.
    pub fn outcome(&self, number: usize) -> Option<Result<(), ErrorKind>> {
        self.ledger[number].outcome
    }

    /// Cancels an operation, if it can be.
    pub fn cancel(&mut self, number: usize) {
        let Record { plan, op, .. } = self.ledger[number];
        if let Some(op) = op.filter(|_| self.is_alive(plan.owner))
            && self.engine(plan.owner).cancel(op)
        {
            self.ledger[number].op = None;
        }
    }
}
