//! Mellanox Tavor, Arbel and Hermon cards, driven without a library.
//!
//! [`Mellanox`] writes the rings and rings the doorbells; a [`Kernel`] makes the queues. As an
//! [`Adapter`] it becomes a device through [`Rdma`](crate::rdma::Rdma).

mod encode;
pub mod ibhosts;
mod kernel;
pub mod layout;
#[cfg(any(feature = "model", test))]
#[doc(hidden)]
pub mod model;
mod pins;

use alloc::sync::Arc;

use spin::Mutex;
use tagwire_core::address::Routes;
use tagwire_core::memory::{Span, try_arc};
use tagwire_core::rings::{
    ChainedRing, CompletionMemory, CompletionRing, Generation, MAX_ENTRY, OwnedRing, Page,
    ReceiveRing,
};
use tagwire_core::settings::{Kind, Setting};
use tagwire_core::{Address, Descriptor, Error, ErrorKind, Result, error};

pub use encode::encode;
pub use kernel::{Kernel, PairMemory};

use crate::rdma::path::{Port, Steer, Transition};
use crate::rdma::queues::{Choice, Queues, Seat};
use crate::rdma::{
    Abilities, Access, Adapter, Completions, PRIVATE_LEN, PairFacts, Piece, Pin, Registrar,
    Registration, Signal, Switchboard, Tuning, Work,
};

/// Whether to map the BlueFlame page.
pub static BLUEFLAME: Setting = Setting {
    name: "TAGWIRE_MELLANOX_BLUEFLAME",
    kind: Kind::Switch,
    default: "on",
    help: "Whether small sends are copied to a Hermon card instead of being fetched by it.",
};

/// The settings of this module. Those of [`rdma`](crate::rdma) apply too.
pub static SETTINGS: &[&Setting] = &[&BLUEFLAME];

/// The driver of one endpoint's queues.
pub struct Mellanox<K: Kernel> {
    // First, so that the card gives the queues up before their memory goes. No message needs it.
    kernel: Arc<Mutex<K>>,
    generation: Generation,
    page: Arc<Page<K::Bus>>,
    queues: Queues<Queue>,
    keep: Option<pins::Keep<K>>,
    descriptor: Option<Descriptor>,
    largest_request: usize,
}

struct Queue {
    ring: CompletionRing,
    is_armed: bool,
}

impl Queue {
    /// Returns it with its size.
    fn new(generation: Generation, memory: CompletionMemory) -> Result<(Self, u32)> {
        let (ring, is_armed) = (CompletionRing::new(generation, memory)?, false);
        let size = ring.capacity();
        Ok((Self { ring, is_armed }, size))
    }
}

enum SendRing {
    Owned(OwnedRing),
    Chained(ChainedRing),
}

/// A queue pair of [`Mellanox`].
pub struct Pair {
    number: u32,
    seat: Seat,
    send: SendRing,
    receive: ReceiveRing,
}

impl<K: Kernel> Mellanox<K> {
    /// Makes the first completion queue.
    pub fn new(mut kernel: K, tuning: &Tuning) -> Result<Self> {
        let (generation, entries) = (kernel.generation(), tuning.completions());
        let (queue, size) = Queue::new(generation, kernel.create_completion_queue(entries)?)?;
        require("completion queue", size, entries)?;
        Ok(Self {
            queues: Queues::new(queue, size)?,
            generation,
            page: kernel.page(),
            keep: None,
            descriptor: kernel.descriptor(),
            // Bit 31 of a data segment's count would make it an inline one.
            largest_request: kernel.largest_request().min(1 << 30),
            kernel: try_arc(Mutex::new(kernel))?,
        })
    }

    /// Has regions and registered buffers stay registered, and not only for one transfer.
    #[must_use]
    pub fn keeping_registrations(self) -> Self
    where
        K: 'static,
    {
        let keep = Some(pins::keep as _);
        Self { keep, ..self }
    }

    fn prepare(&self, memory: PairMemory, seat: Seat, depth: u32) -> Result<(Pair, PairFacts)> {
        let (generation, number) = (self.generation, memory.number);
        if !(1..=layout::PAIR_MASK).contains(&number) {
            return Err(error!(Protocol, "a queue pair cannot have number {number}"));
        }
        let inline_stride = memory.send.stride();
        let send = if generation == Generation::Hermon {
            let ring = OwnedRing::new(memory.send, number, memory.headroom)?;
            require("send ring", ring.capacity(), depth)?;
            SendRing::Owned(ring)
        } else {
            let ring = ChainedRing::new(generation, memory.send, number, memory.send_record)?;
            require("send ring", ring.capacity(), depth)?;
            SendRing::Chained(ring)
        };
        let receive = ReceiveRing::new(generation, memory.receive, number, memory.receive_record)?;
        require("receive ring", receive.capacity(), depth)?;
        let inline = encode::inline_capacity(generation, inline_stride);
        Ok((
            Pair {
                number,
                seat,
                send,
                receive,
            },
            PairFacts { number, inline },
        ))
    }
}

fn require(what: &str, granted: u32, needed: u32) -> Result<()> {
    if granted < needed {
        return Err(error!(
            Protocol,
            "the kernel made a {what} for {granted} entries, not {needed}"
        ));
    }
    Ok(())
}

impl<K: Kernel> Adapter for Mellanox<K> {
    type Pair = Pair;

    fn create_pair(&mut self, depth: u32) -> Result<(Pair, PairFacts)> {
        let mut kernel = self.kernel.lock();
        let make = |size| Queue::new(self.generation, kernel.add_completion_queue(size)?);
        let entries = depth.saturating_mul(2);
        let seat = self.queues.find_seat(entries, Choice::Newest, make)?;
        require(
            "completion queue",
            self.queues.of(seat).ring.capacity(),
            entries,
        )?;
        let memory = kernel.create_pair(depth, MAX_ENTRY)?;
        let number = memory.number;
        (self.prepare(memory, seat, depth))
            .inspect(|_| self.queues.occupy(seat))
            .inspect_err(|_| kernel.destroy_pair(number))
    }

    fn destroy_pair(&mut self, pair: Pair) {
        self.kernel.lock().destroy_pair(pair.number);
        self.queues.of(pair.seat).ring.disown(pair.number);
        self.queues.vacate(pair.seat);
    }

    fn insist_on_end(&mut self, pair: &Pair) {
        self.kernel.lock().insist_on_end(pair.number);
    }

    #[inline]
    unsafe fn post_receive(&mut self, pair: &mut Pair, buffer: Piece) {
        pair.receive.post(self.page.bus(), &encode::data(buffer));
    }

    #[inline]
    unsafe fn post(&mut self, pair: &mut Pair, work: Work<'_>, signalled: bool) {
        let entry = encode(self.generation, work, signalled);
        match &mut pair.send {
            SendRing::Owned(ring) => ring.post(self.page.bus(), &entry),
            SendRing::Chained(ring) => ring.post(self.page.bus(), &entry),
        }
    }

    #[inline]
    fn announce(&mut self, pair: &mut Pair) {
        match &mut pair.send {
            SendRing::Owned(ring) => ring.announce(&self.page),
            SendRing::Chained(ring) => ring.announce(self.page.bus()),
        }
    }

    #[inline]
    fn poll(&mut self, completions: &mut Completions) {
        self.queues.poll(|Queue { ring, .. }| {
            while !completions.is_full()
                && let Some(bytes) = ring.take()
            {
                let _ = completions.push_back(layout::parse_completion(self.generation, bytes));
            }
            ring.release(self.page.bus());
            !completions.is_empty()
        });
    }

    fn arm(&mut self) {
        let mut kernel = self.kernel.lock();
        // A queue has one event for each time that it was armed.
        let most = self.queues.each().len();
        for place in core::iter::from_fn(|| kernel.next_event()).take(most) {
            if let Some(queue) = self.queues.at(place) {
                queue.ring.notified();
                queue.is_armed = false;
            }
        }
        for queue in self.queues.each() {
            if !core::mem::replace(&mut queue.is_armed, true) {
                queue.ring.arm(self.page.bus());
            }
        }
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.descriptor
    }

    fn failure(&mut self) -> Option<Error> {
        self.kernel.lock().failure()
    }

    fn abilities(&self) -> Abilities {
        Abilities {
            grows: true,
            pins: self.keep.is_some(),
            needs_spot: self.generation != Generation::Hermon,
            ..Abilities::default()
        }
    }

    unsafe fn pin(&mut self, span: Span, access: Access, _in_order: bool) -> Result<Pin> {
        let keep = self.keep.ok_or(ErrorKind::Unsupported)?;
        // SAFETY: the caller's promise.
        let registration = unsafe { self.register(span, access)? };
        keep(&self.kernel, registration)
    }
}

impl<K: Kernel> Registrar for Mellanox<K> {
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.kernel.lock().register(span, access) }
    }

    fn deregister(&mut self, registration: Registration) {
        self.kernel.lock().deregister(registration);
    }

    fn largest_request(&self) -> usize {
        self.largest_request
    }
}

impl<K: Kernel + Steer> Steer for Mellanox<K> {
    fn port(&self) -> Port {
        self.kernel.lock().port()
    }

    fn modify_pair(&mut self, pair: u32, transition: &Transition) -> Result<()> {
        self.kernel.lock().modify_pair(pair, transition)
    }
}

impl<K: Kernel + Switchboard> Switchboard for Mellanox<K> {
    fn advertise(&mut self, routes: &mut Routes) {
        self.kernel.lock().advertise(routes);
    }

    fn listen(&mut self, local: &Address) -> Result<()> {
        self.kernel.lock().listen(local)
    }

    fn dial(&mut self, pair: u32, remote: &Address, private: &[u8; PRIVATE_LEN]) -> Result<()> {
        self.kernel.lock().dial(pair, remote, private)
    }

    fn accept(&mut self, request: u64, pair: u32) -> Result<()> {
        self.kernel.lock().accept(request, pair)
    }

    fn reject(&mut self, request: u64) {
        self.kernel.lock().reject(request);
    }

    fn hang_up(&mut self, pair: u32) {
        self.kernel.lock().hang_up(pair);
    }

    fn next_signal(&mut self) -> Option<Signal> {
        self.kernel.lock().next_signal()
    }
}
