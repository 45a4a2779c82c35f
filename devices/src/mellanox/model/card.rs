//! A card as its driver and its chassis see it.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;

use super::Design;
use super::calls::Calls;
use super::completion::CompletionQueue;
use super::hermon::BlueFlame;
use super::pair::{Pair, SendQueue};
use super::ring::word;
use super::transport::Memory;
use super::violation::Violation::{self, *};
use super::violation::{Checked, require};

/// How a card was told of requests to send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// By a doorbell.
    pub doorbells: u64,
    /// By BlueFlame.
    pub copies: u64,
}

/// A model of one card, with one port and one protection domain.
pub struct Card {
    pub(super) design: Design,
    pub(super) guid: u64,
    pub(super) memory: Memory,
    pub(super) queues: Vec<CompletionQueue>,
    pub(super) pairs: BTreeMap<u32, Pair>,
    pub(super) calls: Calls,
    pub(super) outbox: VecDeque<(u64, Vec<u8>)>,
    blueflame: BlueFlame,
    /// Whether the driver's last access was a flush.
    flushed: bool,
    counts: Counts,
    violation: Option<Violation>,
}

impl Card {
    /// A card that others reach as `guid`, which is not 0.
    pub fn new(design: Design, guid: u64) -> Self {
        Self {
            design,
            guid,
            memory: Memory::default(),
            queues: Vec::new(),
            pairs: BTreeMap::new(),
            calls: Calls::default(),
            outbox: VecDeque::new(),
            blueflame: BlueFlame::new(design.blueflame_len),
            flushed: false,
            counts: Counts::default(),
            violation: None,
        }
    }

    /// The first rule that the driver broke. The card has done nothing since.
    pub fn violation(&self) -> Option<Violation> {
        self.violation
    }

    /// How it was told of requests so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// How many queue pairs and registrations it holds.
    pub fn resources(&self) -> usize {
        self.pairs.len() + self.memory.len()
    }

    /// Whether its driver should wake.
    pub fn is_interrupting(&self) -> bool {
        self.queues.iter().any(|queue| queue.event_waits) || self.calls.has_signal()
    }

    /// The next packet to send, and the card that it is for.
    pub fn next_packet(&mut self) -> Option<(u64, Vec<u8>)> {
        self.outbox.pop_front()
    }

    pub(super) fn check(&mut self, step: impl FnOnce(&mut Self) -> Checked) {
        if self.violation.is_none()
            && let Err(violation) = step(self)
        {
            tagwire_core::alert!("the {:?} model stops: {violation}", self.design.generation);
            self.violation = Some(violation);
        }
    }

    /// An access by the driver other than a flush. `step` learns whether one came just before.
    fn access(&mut self, step: impl FnOnce(&mut Self, bool) -> Checked) {
        self.check(|card| {
            require(card.blueflame.pending.is_none(), MissingFence)?;
            let flushed = core::mem::take(&mut card.flushed);
            step(card, flushed)
        });
    }

    fn fence(&mut self) -> Checked {
        self.pairs.values_mut().try_for_each(Pair::fence)
    }

    pub(super) fn barrier(&mut self) {
        self.access(|card, _| card.fence());
    }

    pub(super) fn flush(&mut self) {
        self.check(|card| {
            card.flushed = true;
            let Some(copy) = card.blueflame.pending.take() else {
                return card.fence();
            };
            let number = word(&copy, 4) >> 8;
            let SendQueue::Hermon(queue) = &mut card.sender(number)?.send else {
                return Err(BadBlueFlame("is Hermon's alone"));
            };
            let requests = queue.blueflame(&copy)?;
            (card.flushed, card.counts.copies) = (false, card.counts.copies + 1);
            card.run(number, requests)
        });
    }

    pub(super) fn combine(&mut self, offset: usize, copy: Vec<u8>) {
        self.access(|card, flushed| {
            require(flushed, MissingFence)?;
            card.blueflame.write(offset, copy)
        });
    }

    fn sender(&mut self, number: u32) -> Checked<&mut Pair> {
        let pair = self.pairs.get_mut(&number).filter(|pair| pair.may_send());
        pair.ok_or(BadDoorbell("names no queue pair that may send"))
    }

    /// A store of one word, which only Hermon's send doorbell takes.
    pub(super) fn ring_word(&mut self, register: usize, word: u32) {
        if register == 0x14 && self.design.generation == super::Generation::Hermon {
            return self.ring(0x10, [0, word]);
        }
        self.check(|_| Err(BadDoorbell("was rung by half")));
    }

    pub(super) fn ring(&mut self, register: usize, words: [u32; 2]) {
        let number = words[1] >> 8;
        self.access(|card, flushed| match register {
            0x10 => {
                let pair = card.sender(number)?;
                let requests = match &mut pair.send {
                    SendQueue::Hermon(queue) => {
                        let is_bare = words == [0, number << 8];
                        require(is_bare, BadDoorbell("has more than a queue pair's number"))?;
                        queue.doorbell()?
                    }
                    SendQueue::InfiniHost(queue) => {
                        queue.doorbell(words, flushed, pair.running.len())?
                    }
                };
                card.counts.doorbells += 1;
                card.run(number, requests)
            }
            0x18 => {
                let pair = card.pairs.get_mut(&number);
                pair.ok_or(BadDoorbell("names no queue pair"))?
                    .receive
                    .doorbell(words)
            }
            0x20 => {
                let queue = (card.queues.iter_mut()).find(|it| it.number == words[0] & 0xff_ffff);
                queue
                    .ok_or(BadDoorbell("names no completion queue"))?
                    .doorbell(words)
            }
            _ => Err(BadDoorbell("is at no register")),
        });
    }
}
