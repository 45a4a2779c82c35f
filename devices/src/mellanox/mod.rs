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

use alloc::sync::Arc;

use tagwire_core::address::Routes;
use tagwire_core::memory::Span;
use tagwire_core::rings::{
    ChainedRing, CompletionRing, Generation, MAX_ENTRY, OwnedRing, Page, ReceiveRing,
};
use tagwire_core::settings::{Kind, Setting};
use tagwire_core::{Address, Descriptor, Error, Result, error};

pub use encode::encode;
pub use kernel::{Kernel, PairMemory};

use crate::rdma::path::{Port, Steer, Transition};
use crate::rdma::{
    Abilities, Access, Adapter, Completions, PRIVATE_LEN, PairFacts, Piece, Registrar,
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
    // First, so that the card gives the queue up before its memory goes.
    kernel: K,
    generation: Generation,
    page: Arc<Page<K::Bus>>,
    completions: CompletionRing,
    armed: bool,
}

enum SendRing {
    Owned(OwnedRing),
    Chained(ChainedRing),
}

/// A queue pair of [`Mellanox`].
pub struct Pair {
    number: u32,
    send: SendRing,
    receive: ReceiveRing,
}

impl<K: Kernel> Mellanox<K> {
    /// Makes the completion queue.
    pub fn new(mut kernel: K, tuning: &Tuning) -> Result<Self> {
        let (generation, entries) = (kernel.generation(), tuning.completions());
        let memory = kernel.create_completion_queue(entries)?;
        let completions = CompletionRing::new(generation, memory)?;
        require("completion queue", completions.capacity(), entries)?;
        Ok(Self {
            page: kernel.page(),
            kernel,
            generation,
            completions,
            armed: false,
        })
    }

    fn prepare(&self, memory: PairMemory, depth: u32) -> Result<(Pair, PairFacts)> {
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
        let memory = self.kernel.create_pair(depth, MAX_ENTRY)?;
        let number = memory.number;
        (self.prepare(memory, depth)).inspect_err(|_| self.kernel.destroy_pair(number))
    }

    fn destroy_pair(&mut self, pair: Pair) {
        self.kernel.destroy_pair(pair.number);
        self.completions.disown(pair.number);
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
        while !completions.is_full()
            && let Some(bytes) = self.completions.take()
        {
            let _ = completions.push_back(layout::parse_completion(self.generation, bytes));
        }
        self.completions.release(self.page.bus());
    }

    fn arm(&mut self) {
        if self.kernel.take_event() {
            self.completions.notified();
            self.armed = false;
        }
        if !core::mem::replace(&mut self.armed, true) {
            self.completions.arm(self.page.bus());
        }
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.kernel.descriptor()
    }

    fn failure(&mut self) -> Option<Error> {
        self.kernel.failure()
    }

    fn abilities(&self) -> Abilities {
        Abilities {
            needs_spot: self.generation != Generation::Hermon,
            ..Abilities::default()
        }
    }
}

impl<K: Kernel> Registrar for Mellanox<K> {
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.kernel.register(span, access) }
    }

    fn deregister(&mut self, registration: Registration) {
        self.kernel.deregister(registration);
    }

    fn largest_request(&self) -> usize {
        // Bit 31 of a data segment's count would make it an inline one.
        self.kernel.largest_request().min(1 << 30)
    }
}

impl<K: Kernel + Steer> Steer for Mellanox<K> {
    fn port(&self) -> Port {
        self.kernel.port()
    }

    fn modify_pair(&mut self, pair: u32, transition: &Transition) -> Result<()> {
        self.kernel.modify_pair(pair, transition)
    }
}

impl<K: Kernel + Switchboard> Switchboard for Mellanox<K> {
    fn advertise(&mut self, routes: &mut Routes) {
        self.kernel.advertise(routes);
    }

    fn listen(&mut self, local: &Address) -> Result<()> {
        self.kernel.listen(local)
    }

    fn dial(&mut self, pair: u32, remote: &Address, private: &[u8; PRIVATE_LEN]) -> Result<()> {
        self.kernel.dial(pair, remote, private)
    }

    fn accept(&mut self, request: u64, pair: u32) -> Result<()> {
        self.kernel.accept(request, pair)
    }

    fn reject(&mut self, request: u64) {
        self.kernel.reject(request);
    }

    fn hang_up(&mut self, pair: u32) {
        self.kernel.hang_up(pair);
    }

    fn next_signal(&mut self) -> Option<Signal> {
        self.kernel.next_signal()
    }
}
