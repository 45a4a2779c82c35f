//! One endpoint's memory and queues, as the `daplt` driver makes them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagwire_core::memory::{Span, try_arc, try_push};
use tagwire_core::mmio::{Dma, Region};
use tagwire_core::rings::{CompletionMemory, Generation, OwnedRing, Page, Slots, UNIT};
use tagwire_core::{Error, Result, error};
use tagwire_devices::mellanox::{Kernel, PairMemory};
use tagwire_devices::rdma::{Access, Registrar, Registration, Tuning};
use zerocopy::FromZeros;

use super::abi::{self, PairData, RingData, Sizes, access, stream};
use super::card::Card;
use super::dialler::{Dialler, Ticket};
use super::file::File;
use super::port::Port;
use super::switchboard::{Call, kernel_form};
use crate::Calls;

/// The kernel sizes a send slot as this much, and a data segment for each piece.
const SEND_HEADERS: usize = 64;
/// The kernel counts waiting calls in 16 bits, and rounds their limit up to a power of two.
const MAX_BACKLOG: u32 = 0x7fff;
/// How long to wait for the peer's kernel to confirm a disconnection.
const FREE_TIMEOUT: Duration = Duration::from_millis(100);
/// The same, for a pair that could still reach a user's buffer. The kernel gives up sooner.
const INSISTENT_TIMEOUT: Duration = Duration::from_secs(600);

/// The [`Kernel`] and [`Switchboard`](tagwire_devices::rdma::Switchboard) of one endpoint.
pub struct Daplt<C: Calls> {
    // First, so that the queues are gone before the card is closed.
    pub(super) file: Arc<File<C>>,
    card: Arc<Card<C>>,
    pub(super) port: Port,
    /// From the first call that we make.
    pub(super) dialler: Option<Dialler>,
    /// The dispatchers of the completion queues, oldest first.
    completions: Vec<u64>,
    // Each key is 0 until its object exists.
    domain: u64,
    /// The dispatcher of all that is not a completion.
    pub(super) news: u64,
    pub(super) listener: u64,
    pub(super) pairs: HashMap<u32, Pair>,
    pub(super) calls: HashMap<Call, u32>,
    /// The calls that the dialler has.
    pub(super) dialling: HashMap<Call, Dialling>,
    last_cookie: u64,
    /// The keys of destroyed pairs that the kernel would not free yet.
    lingering: Vec<u64>,
    pub(super) failure: Option<Error>,
}

pub(super) enum Dialling {
    Wanted {
        _ticket: Ticket,
    },
    /// The key of a pair that is to go. Until the call returns, the kernel would make any request
    /// about the pair wait for the subnet manager too.
    Abandoned(u64),
}

pub(super) struct Pair {
    pub key: u64,
    /// How events will name it: by its own cookie, unless it answers a request.
    pub call: Call,
    send_ring: Region<Dma>,
    /// How long its destruction may wait.
    patience: Duration,
}

fn require_revision(revision: u32) -> Result<()> {
    match revision {
        abi::REVISION => Ok(()),
        _ => Err(error!(
            Unsupported,
            "the card's driver describes queues in revision {revision}, not {}",
            abi::REVISION
        )),
    }
}

fn ring_memory(rings: &Region<Dma>, ring: RingData) -> Result<Region<Dma>> {
    let len = (ring.count as usize).saturating_mul(ring.stride as usize);
    rings.part(ring.at as usize, len)
}

impl<C: Calls> Daplt<C> {
    pub(super) fn open(calls: &C, card: Arc<Card<C>>, port: Port, tuning: &Tuning) -> Result<Self> {
        let file = File::open(calls, abi::PATH, false)?.out_of_the_way();
        file.control(abi::CreateAdapter {
            version: abi::VERSION,
            card: port.partition.card,
            port: port.partition.port,
            partition: port.partition.key.into(),
            resource: 0,
            address: kernel_form(port.address),
        })?;
        let mut daplt = Self {
            file: try_arc(file)?,
            card,
            port,
            dialler: None,
            completions: Vec::new(),
            domain: 0,
            news: 0,
            listener: 0,
            pairs: HashMap::new(),
            calls: HashMap::new(),
            dialling: HashMap::new(),
            last_cookie: 0,
            lingering: Vec::new(),
            failure: None,
        };
        daplt.domain = daplt.file.control(abi::CreateDomain { key: 0 })?.key;
        // This completion queue is never used. Its size is the only way to set the backlog.
        let news = stream::REQUESTS | stream::CONNECTIONS | stream::ASYNCHRONOUS;
        let most = MAX_BACKLOG.min(daplt.port.card.most_completions);
        let backlog = tuning.link_limit().map_or(most, |links| links.min(most));
        daplt.news = daplt.dispatcher(news | stream::COMPLETIONS, backlog)?.key;
        Ok(daplt)
    }

    fn dispatcher(&self, streams: u32, entries: u32) -> Result<abi::CreateDispatcher> {
        self.file.control(abi::CreateDispatcher {
            streams,
            entries,
            ..FromZeros::new_zeroed()
        })
    }

    fn map_completions(&self, data: abi::CompletionData) -> Result<CompletionMemory> {
        require_revision(data.revision)?;
        let ring = self.card.queue("a completion queue", data.ring)?;
        Ok(CompletionMemory {
            number: data.number,
            slots: Slots::new(ring, data.count, data.stride as usize, 0)?,
            consumed: self.card.record(data.consumed_page, data.consumed_at)?,
            arm: self.card.record(data.arm_page, data.arm_at)?,
        })
    }

    fn map_pair(&self, data: PairData) -> Result<(PairMemory, Region<Dma>)> {
        require_revision(data.revision)?;
        let rings = self.card.queue("a queue pair", data.rings)?;
        let slots = |ring: RingData| {
            let memory = ring_memory(&rings, ring)?;
            Slots::new(memory, ring.count, ring.stride as usize, ring.address)
        };
        let memory = PairMemory {
            number: data.number,
            send: slots(data.send)?,
            receive: slots(data.receive)?,
            send_record: self.card.record(data.send_page, data.send_at)?,
            receive_record: self.card.record(data.receive_page, data.receive_at)?,
            headroom: data.headroom,
        };
        Ok((memory, ring_memory(&rings, data.send)?))
    }

    /// The kernel frees a pair only once its connection is over, which takes an answer from the
    /// peer's kernel or a long wait for one. Returns whether that came within `timeout`.
    fn free_pair(&self, key: u64, timeout: Duration) -> bool {
        let (deadline, mut pause) = (Instant::now() + timeout, Duration::from_micros(20));
        while self.file.try_control(&mut abi::FreePair(key)).is_err() {
            // This changes nothing if it was asked for before.
            _ = self.file.try_control(&mut abi::Disconnect(key));
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(FREE_TIMEOUT / 8);
        }
        true
    }

    /// Returns whether the pair is gone. If not, it goes later.
    pub(super) fn retire_pair(&mut self, key: u64, timeout: Duration) -> bool {
        let is_gone = self.free_pair(key, timeout);
        if !is_gone {
            // Without memory, it goes when the descriptor is closed.
            _ = try_push(&mut self.lingering, key);
        }
        is_gone
    }

    pub(super) fn free_lingering_pairs(&mut self) {
        let mut lingering = std::mem::take(&mut self.lingering);
        lingering.retain(|key| !self.free_pair(*key, Duration::ZERO));
        self.lingering = lingering;
    }
}

impl<C: Calls> Registrar for Daplt<C> {
    unsafe fn register(&mut self, span: Span, wanted: Access) -> Result<Registration> {
        let flag = |ours, theirs| if wanted.contains(ours) { theirs } else { 0 };
        let granted = self.file.control(abi::Register {
            domain: self.domain,
            address: span.start.expose_provenance() as u64,
            len: span.len as u64,
            access: flag(Access::LOCAL_WRITE, access::LOCAL_WRITE)
                | flag(Access::REMOTE_READ, access::REMOTE_READ)
                | flag(Access::REMOTE_WRITE, access::REMOTE_WRITE),
            ..FromZeros::new_zeroed()
        })?;
        Ok(Registration {
            handle: granted.key,
            local_key: granted.local_key,
            remote_key: granted.remote_key,
        })
    }

    fn deregister(&mut self, registration: Registration) {
        if !self.card.is_inherited() {
            self.file
                .control_or_warn(abi::Deregister(registration.handle));
        }
    }

    fn largest_request(&self) -> usize {
        self.port.facts.largest_message as usize
    }
}

impl<C: Calls> Kernel for Daplt<C> {
    type Bus = C::Bus;

    fn generation(&self) -> Generation {
        self.card.generation
    }

    fn page(&self) -> Arc<Page<C::Bus>> {
        self.card.page.clone()
    }

    fn create_completion_queue(&mut self, entries: u32) -> Result<CompletionMemory> {
        self.add_completion_queue(entries)
    }

    fn add_completion_queue(&mut self, entries: u32) -> Result<CompletionMemory> {
        self.completions.try_reserve(1)?;
        let abi::CreateDispatcher { key, data, .. } =
            self.dispatcher(stream::COMPLETIONS, entries)?;
        (self.map_completions(data))
            .inspect(|_| self.completions.push(key))
            .inspect_err(|_| self.file.control_or_warn(abi::FreeDispatcher(key)))
    }

    fn create_pair(&mut self, depth: u32, send_stride: usize) -> Result<PairMemory> {
        let no_memory = |_| error!(OutOfMemory, "no memory for another queue pair");
        self.pairs.try_reserve(1).map_err(no_memory)?;
        self.calls.try_reserve(1).map_err(no_memory)?;
        self.dialling.try_reserve(1).map_err(no_memory)?;
        self.last_cookie += 1;
        let completions = self.completions.last().copied().unwrap_or(0);
        let abi::CreatePair { key, data, .. } = self.file.control(abi::CreatePair {
            domain: self.domain,
            receive_dispatcher: completions,
            send_dispatcher: completions,
            connection_dispatcher: self.news,
            cookie: self.last_cookie,
            wanted: Sizes {
                // The driver keeps its own spare slots, whatever the kernel's idea of them.
                sends: depth + OwnedRing::spare(send_stride),
                receives: depth,
                send_pieces: (send_stride.saturating_sub(SEND_HEADERS) / UNIT).max(1) as u32,
                receive_pieces: 1,
            },
            ..FromZeros::new_zeroed()
        })?;
        let (memory, send_ring) = self
            .map_pair(data)
            .inspect_err(|_| _ = self.retire_pair(key, FREE_TIMEOUT))?;
        let call = Call::Ours(self.last_cookie);
        self.pairs.insert(
            memory.number,
            Pair {
                key,
                call,
                send_ring,
                patience: FREE_TIMEOUT,
            },
        );
        Ok(memory)
    }

    fn destroy_pair(&mut self, number: u32) {
        let Some(pair) = self.pairs.remove(&number) else {
            return;
        };
        self.calls.remove(&pair.call);
        if let Some(dialling) = self.dialling.get_mut(&pair.call) {
            *dialling = Dialling::Abandoned(pair.key);
        } else if !self.card.is_inherited() && !self.retire_pair(pair.key, pair.patience) {
            // The pair may still retry its sends, whose buffers are about to be reused. The card
            // reads each request anew for that, and fails on one that makes no sense.
            for at in (0..pair.send_ring.size()).step_by(UNIT) {
                _ = pair.send_ring.copy_in(at, &[0xff; UNIT]);
            }
        }
    }

    fn insist_on_end(&mut self, number: u32) {
        if let Some(pair) = self.pairs.get_mut(&number) {
            pair.patience = INSISTENT_TIMEOUT;
        }
    }

    fn failure(&mut self) -> Option<Error> {
        self.failure.clone()
    }
}

impl<C: Calls> Drop for Daplt<C> {
    /// Closing the descriptor would free all this, but not while a forked child holds a copy.
    fn drop(&mut self) {
        let dialler = self.dialler.take();
        if self.card.is_inherited() {
            // The thread is the parent's.
            return std::mem::forget(dialler);
        }
        (self.dialling).retain(|_, it| matches!(it, Dialling::Abandoned(_)));
        dialler.into_iter().for_each(Dialler::stop);
        for dialling in std::mem::take(&mut self.dialling).into_values() {
            if let Dialling::Abandoned(key) = dialling {
                self.retire_pair(key, FREE_TIMEOUT);
            }
        }
        if self.listener != 0 {
            self.file.control_or_warn(abi::StopListening(self.listener));
        }
        self.free_lingering_pairs();
        for &dispatcher in self.completions.iter().chain([&self.news]) {
            if dispatcher != 0 {
                self.file.control_or_warn(abi::FreeDispatcher(dispatcher));
            }
        }
        if self.domain != 0 {
            self.file.control_or_warn(abi::FreeDomain(self.domain));
        }
    }
}
