//! The completion queues. Pairs that share the receive queue all fit the first. One with buffers of
//! its own needs room for them, and gets a further queue if there is none, as not every card can
//! enlarge one.

use alloc::vec::Vec;
use core::mem::MaybeUninit;
use core::ptr;

use tagwire_core::{Result, error};

use super::abi::*;
use super::context::{Context, Handle};
use super::{BATCH, Library, SHARED, parse_completion};
use crate::rdma::{Batch, Reported};

struct Queue {
    handle: Handle<ibv_cq>,
    size: u32,
    /// The entries that its pairs would fill if all failed while full.
    promised: u32,
}

/// The room that one pair has in a queue.
#[derive(Clone, Copy, Default)]
pub(super) struct Seat {
    queue: usize,
    entries: u32,
}

pub(super) struct Queues {
    /// Oldest first, and never empty.
    all: Vec<Queue>,
    /// The longest queue that the card makes.
    longest: u32,
    /// Which was polled last, so that a busy one starves no other.
    turn: usize,
}

impl Queues {
    /// The device answers for the room in the first queue if that `is_shared`.
    pub fn new(
        (library, context): (&Library, &Context),
        size: u32,
        longest: u32,
        is_shared: bool,
    ) -> Result<Self> {
        let (all, turn) = (Vec::new(), 0);
        let mut queues = Self { all, longest, turn };
        queues.add((library, context), size)?;
        queues.all[0].promised = if is_shared { size } else { 0 };
        Ok(queues)
    }

    fn add(&mut self, (library, context): (&Library, &Context), size: u32) -> Result<()> {
        self.all.try_reserve(1)?;
        let (calls, card) = (&library.functions, context.root.card.get());
        // SAFETY: the card and the channel are live, and outlive the queues.
        let handle = unsafe {
            let channel = context.channel.get();
            let queue = (calls.ibv_create_cq)(card, size as i32, ptr::null_mut(), channel, 0);
            Handle::new(
                library,
                "create a completion queue",
                queue,
                calls.ibv_destroy_cq,
            )?
        };
        let promised = 0;
        self.all.push(Queue {
            handle,
            size,
            promised,
        });
        Ok(())
    }

    /// Finds room for `entries`, in a new queue of twice the last one's size if need be.
    pub fn find_seat(&mut self, card: (&Library, &Context), entries: u32) -> Result<Seat> {
        let found = (self.all.iter()).position(|it| it.size - it.promised >= entries);
        let (queue, longest) = (found.unwrap_or(self.all.len()), self.longest);
        if entries > longest {
            return Err(error!(
                Exhausted,
                "the card queues {longest} completions, not {entries}; lower TAGWIRE_RDMA_SLOTS"
            ));
        }
        if found.is_none() {
            let size = self.all[queue - 1].size.saturating_mul(2) | 1;
            self.add(card, size.clamp(entries, longest))?;
        }
        Ok(Seat { queue, entries })
    }

    pub fn of(&self, seat: Seat) -> *mut ibv_cq {
        self.all[seat.queue].handle.get()
    }

    pub fn occupy(&mut self, seat: Seat) {
        self.all[seat.queue].promised += seat.entries;
    }

    pub fn vacate(&mut self, seat: Seat) {
        self.all[seat.queue].promised -= seat.entries;
    }

    /// Fills an empty batch, which stays empty only if all queues are.
    #[inline]
    pub fn poll(&mut self, card: &ibv_context, batch: &mut Batch) {
        let mut entries = [MaybeUninit::<ibv_wc>::uninit(); BATCH];
        let mut count = 0;
        for _ in 0..self.all.len() {
            self.turn = if self.turn + 1 < self.all.len() {
                self.turn + 1
            } else {
                0
            };
            let queue = self.all[self.turn].handle.get();
            // SAFETY: the queue is live, and there is room for that many entries.
            count = unsafe { (card.poll_cq)(queue, BATCH as i32, entries.as_mut_ptr().cast()) };
            if count > 0 {
                break;
            }
        }
        for entry in entries.iter().take(count.max(0) as usize) {
            // SAFETY: the library wrote it.
            let entry = unsafe { entry.assume_init_ref() };
            let buffer = (entry.wr_id & SHARED != 0).then_some(entry.wr_id as u32);
            let mut completion = parse_completion(entry);
            if buffer.is_some() {
                completion.pair = entry.qp_num;
            }
            _ = batch.push_back(Reported { completion, buffer });
        }
    }

    /// Has the next completion of any of them raise an event.
    pub fn arm(&self, card: &ibv_context) {
        for queue in &self.all {
            // SAFETY: the queue is live.
            unsafe { (card.req_notify_cq)(queue.handle.get(), 0) };
        }
    }
}
