//! What the driver needs from a kernel: everything that is not on the path of a message.

use alloc::sync::Arc;

use tagwire_core::rings::{Bus, CompletionMemory, Generation, Page, Record, Slots};
use tagwire_core::{Descriptor, Error, Result, error};

use crate::rdma::Registrar;

/// A queue pair, as a kernel made it. The driver prepares its rings.
pub struct PairMemory {
    /// The card's number for it.
    pub number: u32,
    /// Its send ring.
    pub send: Slots,
    /// Its receive ring.
    pub receive: Slots,
    /// Arbel's record of sends.
    pub send_record: Option<Record>,
    /// The record of receives. Tavor has none.
    pub receive_record: Option<Record>,
    /// How many slots of Hermon's send ring the kernel wants unused, or 0 if it does not say.
    pub headroom: u32,
}

/// One endpoint's hold on a card: a protection domain, and the queues in it. The driver destroys
/// its pairs and registrations; dropping the kernel frees the rest.
///
/// The driver relies on no method for memory safety. It reaches rings, records and pages only as
/// regions, whose `unsafe` constructors answer for them: their memory must stay out of other use for
/// as long as the card may write it, even if `destroy_pair` is never called.
pub trait Kernel: Registrar {
    /// The way to the card: [`MappedBus`](tagwire_core::rings::MappedBus), unless it is a model.
    type Bus: Bus;

    /// What kind of card it is.
    fn generation(&self) -> Generation;

    /// Its doorbell and BlueFlame pages. Endpoints that share the pages share the `Page`.
    fn page(&self) -> Arc<Page<Self::Bus>>;

    /// Makes the first completion queue, with more than `entries` slots.
    fn create_completion_queue(&mut self, entries: u32) -> Result<CompletionMemory>;

    /// Makes a further one. A kernel that can, and has a descriptor, has `next_event` too.
    fn add_completion_queue(&mut self, _entries: u32) -> Result<CompletionMemory> {
        Err(error!(
            Exhausted,
            "the completion queue has no room for another queue pair; raise TAGWIRE_RDMA_LINKS"
        ))
    }

    /// Makes a reliable-connected pair on the newest queue, ready to take receives, that allows
    /// RDMA reads and writes and signals only the requests that ask for it. Each ring holds `depth`
    /// requests besides any headroom. Send slots of `send_stride` bytes serve best.
    fn create_pair(&mut self, depth: u32, send_stride: usize) -> Result<PairMemory>;

    /// Destroys a pair. Its rings are dropped afterwards.
    fn destroy_pair(&mut self, pair: u32);

    /// See [`Adapter::insist_on_end`](crate::rdma::Adapter::insist_on_end).
    fn insist_on_end(&mut self, _pair: u32) {}

    /// What the completion queues' events make readable. Without one they are never armed.
    fn descriptor(&self) -> Option<Descriptor> {
        None
    }

    /// Clears the descriptor, and returns whether the event had come.
    fn take_event(&mut self) -> bool {
        false
    }

    /// [`take_event`](Self::take_event), and how many queues were made before the one that had it.
    fn next_event(&mut self) -> Option<usize> {
        self.take_event().then_some(0)
    }

    /// Why the card has stopped working, if it has and the kernel can tell.
    fn failure(&mut self) -> Option<Error> {
        None
    }
}
