//! A queue pair: its two rings, its state, and the requests that wait for the peer's answer.

use alloc::collections::VecDeque;

use tagwire_core::Result;
use tagwire_core::mmio::{Dma, Region};
use tagwire_core::rings::Generation;

use super::completion::{CompletionQueue, Ending};
use super::receive::ReceiveQueue;
use super::request::Request;
use super::ring::{RecordMemory, Ring};
use super::violation::Checked;
use super::{hermon, infinihost};
use crate::mellanox::PairMemory;

pub(super) const FLUSHED: u8 = 0x05;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Init,
    ReadyToReceive,
    ReadyToSend,
    Error,
}

pub(super) enum SendQueue {
    Hermon(hermon::SendQueue),
    InfiniHost(infinihost::SendQueue),
}

pub(super) struct Pair {
    pub number: u32,
    /// The place of its completion queue.
    pub queue: usize,
    pub state: State,
    /// The card at the other end, or 0.
    pub peer_card: u64,
    pub peer_pair: u32,
    pub next_sequence: u32,
    pub expected_sequence: u32,
    /// Holds both rings.
    pub memory: Region<Dma>,
    pub send: SendQueue,
    pub receive: ReceiveQueue,
    pub running: VecDeque<Request>,
}

impl Pair {
    pub fn new(
        generation: Generation,
        number: u32,
        queue: usize,
        depth: u32,
        stride: usize,
    ) -> Result<(Self, PairMemory)> {
        let mut receive = ReceiveQueue::new(generation, depth)?;
        let is_hermon = generation == Generation::Hermon;
        let headroom = if is_hermon {
            hermon::headroom(stride)
        } else {
            0
        };
        let base = receive.ring.memory.size().next_multiple_of(stride) as u32;
        let mut ring = Ring::new((depth + headroom).next_power_of_two(), stride, base)?;
        let block = Ring::join(&mut receive.ring, &mut ring)?;
        let has_record = generation == Generation::Arbel;
        let record = has_record.then(RecordMemory::new).transpose()?;
        let memory = PairMemory {
            number,
            send: ring.for_driver()?,
            receive: receive.ring.for_driver()?,
            send_record: record.as_ref().map(RecordMemory::for_driver).transpose()?,
            receive_record: receive
                .record
                .as_ref()
                .map(RecordMemory::for_driver)
                .transpose()?,
            headroom,
        };
        let pair = Self {
            number,
            queue,
            state: State::Init,
            peer_card: 0,
            peer_pair: 0,
            next_sequence: 0,
            expected_sequence: 0,
            memory: block,
            send: match is_hermon {
                true => SendQueue::Hermon(hermon::SendQueue::new(ring)),
                false => SendQueue::InfiniHost(infinihost::SendQueue::new(ring, record)),
            },
            receive,
            running: VecDeque::new(),
        };
        Ok((pair, memory))
    }

    /// The driver has had its time to prepare the rings.
    pub fn begin(&mut self) -> Checked {
        match &self.send {
            SendQueue::Hermon(queue) => queue.check_unused(0, queue.ring.count),
            SendQueue::InfiniHost(_) => Ok(()),
        }
    }

    pub fn may_send(&self) -> bool {
        matches!(self.state, State::ReadyToSend | State::Error)
    }

    /// The driver has run a fence.
    pub fn fence(&mut self) -> Checked {
        let may_send = self.may_send();
        let ring = match &mut self.send {
            SendQueue::Hermon(queue) => {
                if may_send {
                    queue.observe(self.running.len())?;
                }
                &mut queue.ring
            }
            SendQueue::InfiniHost(queue) => {
                queue.observe()?;
                &mut queue.ring
            }
        };
        ring.fence();
        self.receive.ring.fence();
        Ok(())
    }

    /// Ends the oldest running request with `syndrome`, and flushes everything else.
    pub fn fail(&mut self, queue: &mut CompletionQueue, mut syndrome: u8) -> Checked {
        self.state = State::Error;
        // Tavor reports a whole chain in one completion.
        if matches!(&self.send, SendQueue::InfiniHost(it) if it.record.is_none()) {
            self.running.truncate(1);
        }
        for request in self.running.drain(..) {
            let (is_send, syndrome) = (true, core::mem::replace(&mut syndrome, FLUSHED));
            queue.push(
                self.number,
                request.name,
                Ending::Failed { is_send, syndrome },
            )?;
        }
        while let Some(buffer) = self.receive.take()? {
            let (is_send, syndrome) = (false, FLUSHED);
            queue.push(
                self.number,
                buffer.name,
                Ending::Failed { is_send, syndrome },
            )?;
        }
        Ok(())
    }
}
