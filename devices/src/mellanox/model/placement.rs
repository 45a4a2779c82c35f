//! Where a card's queues lie, for a stand-in kernel that has its driver map them.

use tagwire_core::mmio::{Dma, Region};
use tagwire_core::rings::Generation;

use super::Card;
use super::pair::SendQueue;
use super::ring::{RecordMemory, Ring};

/// One ring within the memory of a queue.
pub struct Placement {
    /// Its offset there.
    pub at: usize,
    /// The address by which Tavor and Arbel know its first slot.
    pub address: u32,
    /// The number of its slots.
    pub count: u32,
    /// The length of each.
    pub stride: usize,
    /// Its doorbell record, if it has one.
    pub record: Option<Region<Dma>>,
}

fn view(memory: &Region<Dma>) -> Option<Region<Dma>> {
    memory.part(0, memory.size()).ok()
}

fn place(ring: &Ring, record: Option<&RecordMemory>) -> Placement {
    Placement {
        at: ring.address(0) as usize,
        address: ring.address(0),
        count: ring.count,
        stride: ring.stride,
        record: record.and_then(|record| view(&record.0)),
    }
}

impl Card {
    /// The memory of the newest completion queue, the ring in it, and the record that arms it.
    pub fn completion_memory(&self) -> Option<(Region<Dma>, Placement, Option<Region<Dma>>)> {
        let queue = self.queues.last()?;
        let has_records = self.design.generation != Generation::Tavor;
        let ring = place(&queue.ring, has_records.then_some(&queue.consumed_record));
        let arm = view(&queue.arm_record.0).filter(|_| has_records);
        Some((view(&queue.ring.memory)?, ring, arm))
    }

    /// The memory of a queue pair, and the receive and send rings in it.
    pub fn pair_memory(&self, number: u32) -> Option<(Region<Dma>, Placement, Placement)> {
        let pair = self.pairs.get(&number)?;
        let receive = place(&pair.receive.ring, pair.receive.record.as_ref());
        let send = match &pair.send {
            SendQueue::Hermon(queue) => place(&queue.ring, None),
            SendQueue::InfiniHost(queue) => place(&queue.ring, queue.record.as_ref()),
        };
        Some((view(&pair.memory)?, receive, send))
    }
}
