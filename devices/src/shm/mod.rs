//! The `shm` device: rings in shared memory, and single copies between processes.
//!
//! It uses no OS. A [`Fabric`] supplies the memory, and a control connection to each peer that
//! carries the handshake, the first frames, wake-ups and news of death. On a host that is a Unix
//! socket, so the code calls it one. Whatever a peer can write is checked before it is used.

#[deny(unsafe_code)]
mod accept;
#[deny(unsafe_code)]
mod connect;
#[deny(unsafe_code)]
mod control;
mod direct;
mod doorbell;
mod fabric;
mod link;
#[cfg(all(test, loom))]
mod model;
#[deny(unsafe_code)]
mod progress;
mod ring;
mod rings;
mod segment;
mod sync;

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::time::Duration;

use direct::Direct;
use doorbell::Doorbell;
pub use fabric::{CopyError, Fabric, Letter, MAX_ENCLOSED, RemoteRange, SoundMemory};
use link::{Open, State};
use rings::{RingPair, Rings};
use segment::{RingMemory, Size};
use sync::Shared;
use tagwire_core::address::{Routes, Secret};
use tagwire_core::device::{
    Device, Direction, Exposure, Limits, Link, MAX_HEADER, Peer, RunSink, Sink,
};
use tagwire_core::link::{LinkSet, LinkTable};
use tagwire_core::memory::{SharedMemory, Span, try_box};
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Address, Descriptor, ErrorKind, Instant, Platform, Result, error};

/// The budget for rings.
pub static MEMORY: Setting = Setting {
    name: "TAGWIRE_SHM_MEMORY",
    kind: Kind::Bytes(Size::LEAST.footprint() as u64, 1 << 40),
    default: "32M",
    help: "The most shared memory that an endpoint's incoming rings take. Each is made on first \
           use, and they get smaller as they get more numerous.",
};

/// The size of the largest ring.
pub static RING: Setting = Setting {
    name: "TAGWIRE_SHM_RING",
    kind: Kind::Bytes(Size::LEAST.data() as u64, Size::MOST.data() as u64),
    default: "128K",
    help: "The most bytes that one peer's ring holds, rounded down to a power of two.",
};

/// Whether direct transfers are tried.
pub static SINGLE_COPY: Setting = Setting {
    name: "TAGWIRE_SHM_SINGLE_COPY",
    kind: Kind::Switch,
    default: "on",
    help: "Whether long messages are copied straight between processes, where the system allows.",
};

/// Whether peers are let in where the system restricts direct transfers.
pub static PTRACER: Setting = Setting {
    name: "TAGWIRE_SHM_PTRACER",
    kind: Kind::Switch,
    default: "on",
    help: "Whether a rank names its launcher as its tracer, where Yama would refuse its peers a \
           single copy. Turn it off if the program sets PR_SET_PTRACER itself.",
};

/// The settings of this device.
pub static SETTINGS: &[&Setting] = &[&MEMORY, &RING, &SINGLE_COPY, &PTRACER];

/// A ring that stays empty for this long is no longer polled.
const IDLE: Duration = Duration::from_millis(2);
/// The longest sleep while there may be news that would not end it.
const NAP: Duration = Duration::from_millis(2);

/// The link, if it is open and not lost.
fn open_link<F: Fabric>(links: &mut LinkTable<State<F>>, link: Link) -> Option<&mut Open<F>> {
    match links.live(link) {
        Some((_, State::Open(open))) => Some(open),
        _ => None,
    }
}

/// The shm device over the fabric `F`.
pub struct Shm<F: Fabric> {
    /// It points into `links`, so it is dropped first.
    rings: Rings,
    links: LinkTable<State<F>>,
    /// The links with direct transfers to do or to help with.
    copying: LinkSet,
    /// The links that have turned bytes down.
    full: LinkSet,
    /// The links whose greeting found no room.
    unsent: LinkSet,
    /// The links that wait for a request.
    accepting: LinkSet,
    /// The links whose peers have accepted them, and which the endpoint has yet to hear of.
    accepted: LinkSet,
    /// How many open links we have ended. It wraps round to 1.
    generation: u16,
    doorbell: Shared<Doorbell>,
    doorbell_memory: F::Memory,
    next_parking: Instant,
    budget: RingMemory,
    single_copy: bool,
    permits_copies: bool,
    local: Address,
    platform: Arc<dyn Platform>,
    fabric: F,
}

impl<F: Fabric> Shm<F> {
    /// A device with no links, which holds one page of shared memory.
    ///
    /// # Safety
    /// The fabric's memory is as [`SoundMemory::new`] asks. Its `copy` moves exactly the bytes that
    /// it is given, and its `halted` tells the truth.
    pub unsafe fn new_trusted(
        mut fabric: F,
        settings: &Settings,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        let doorbell_memory = fabric.allocate(size_of::<Doorbell>())?;
        Ok(Self {
            rings: Rings::default(),
            links: LinkTable::default(),
            copying: LinkSet::default(),
            full: LinkSet::default(),
            unsent: LinkSet::default(),
            accepting: LinkSet::default(),
            accepted: LinkSet::default(),
            generation: 0,
            // SAFETY: the memory is kept beside it.
            doorbell: unsafe { Doorbell::at(&doorbell_memory) }?,
            doorbell_memory,
            next_parking: Instant(0),
            budget: RingMemory::new(settings, fabric.capacity())?,
            single_copy: settings.switch(&SINGLE_COPY)?,
            permits_copies: settings.switch(&PTRACER)?,
            local: Address::new(0, 0, Secret::NONE, Routes::default()),
            platform,
            fabric,
        })
    }

    /// Like [`new_trusted`](Self::new_trusted), without single copies, for a fabric that has
    /// [`sound_memory`](Fabric::sound_memory). The fabrics of this project do.
    #[deprecated = "use `new_trusted`, which takes any fabric and allows single copies"]
    pub fn new(fabric: F, settings: &Settings, platform: Arc<dyn Platform>) -> Result<Self> {
        if F::sound_memory().is_none() {
            let why = "nothing vouches for this fabric's memory: use the unsafe `Shm::new_trusted`";
            return Err(error!(Unsupported, "{why}"));
        }
        // SAFETY: the fabric vouches for its memory, and without single copies the rest is not used.
        let mut device = unsafe { Self::new_trusted(fabric, settings, platform) }?;
        device.single_copy = false;
        Ok(device)
    }

    #[inline(never)]
    fn send_long(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let Some(rings) = self.rings.get(link) else {
            return false;
        };
        let sent = rings.writer.send(header, payload);
        if !sent {
            self.full.insert(link);
        } else if !rings.writer.is_watched() {
            self.announce(link);
        }
        sent
    }

    /// The direct transfers of a link, made ready for the peer to take part in.
    fn direct(&mut self, link: Link) -> Option<&mut Direct> {
        let (direct, socket) = open_link(&mut self.links, link)?.direct()?;
        if self.permits_copies {
            direct.admit_peer(&mut self.fabric, socket);
        }
        Some(direct)
    }
}

impl<F: Fabric> Drop for Shm<F> {
    fn drop(&mut self) {
        // A forked child only unmaps and closes its copies, which its parent's peers cannot notice.
        if !self.platform.is_inherited() {
            self.links.numbers().for_each(|link| self.end(link));
        }
    }
}

impl<F: Fabric> Device for Shm<F> {
    fn name(&self) -> &'static str {
        F::NAME
    }

    fn limits(&self) -> Limits {
        Limits {
            eager: 32 << 10,
            direct: if self.single_copy {
                32 << 10
            } else {
                usize::MAX
            },
            shares_memory: true,
        }
    }

    fn advertise(&mut self, routes: &mut Routes) {
        self.fabric.advertise(routes);
    }

    fn start(&mut self, local: &Address) -> Result<()> {
        self.local = *local;
        self.reserve_link()?;
        self.fabric.listen(local)
    }

    fn connect(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        self.start_connecting(peer, remote)
    }

    fn disconnect(&mut self, link: Link) {
        if let Some(inbound) = self.links.get(link).and_then(State::inbound) {
            inbound.segment.mark_closed();
        }
        self.end(link);
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        if self.send_short(link, header, payload) {
            return true;
        }
        core::hint::cold_path();
        // Only a copy's address is passed on, so that the short path has the header in registers.
        // Loading it from the stack would wait for the cache miss of the message before.
        heapless::Vec::<u8, MAX_HEADER>::from_slice(header)
            .is_ok_and(|header| self.send_long(link, &header, payload))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn send_short(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let Some(rings) = self.rings.get_or_closed(link) else {
            return false;
        };
        let is_sent = rings.writer.send_short(header, payload);
        if is_sent && !rings.writer.is_watched() {
            core::hint::cold_path();
            self.announce(link);
        }
        is_sent
    }

    fn send_early(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        match open_link(&mut self.links, link) {
            Some(open) => open.outbound.terms.extended && self.send_long(link, header, payload),
            None => self.send_with_request(link, header, payload),
        }
    }

    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        let Some(rings) = self.rings.get(link) else {
            return 0;
        };
        let written = rings.writer.write(parts, 1);
        if written > 0 && !rings.writer.is_watched() {
            self.announce(link);
        }
        if written < parts.iter().map(|part| part.len()).sum() {
            self.full.insert(link);
        }
        written
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_rings(sink, |sink| sink, RingPair::deliver::<F, _>)
    }

    #[inline(always)]
    fn poll_inline<S: Sink>(&mut self, sink: &mut S) -> bool {
        self.poll_rings(sink, |sink| sink, RingPair::deliver::<F, _>)
    }

    #[inline(always)]
    fn poll_runs(&mut self, sink: &mut impl RunSink) -> bool {
        self.poll_rings(sink, |sink| sink.plain(), RingPair::deliver_run::<F, _>)
    }

    #[inline(always)]
    fn read_ahead(&mut self, link: Link, take: impl FnOnce(&[u8]) -> usize) {
        if let Some(rings) = self.rings.get_or_closed(link) {
            rings.read_ahead::<F>(take);
            if rings.reader.owes_room() {
                self.return_room(link);
            }
        }
    }

    #[inline(always)]
    fn is_silent(&mut self, link: Link, looks: u32) -> bool {
        (self.rings.get(link)).is_some_and(|rings| rings.is_silent(looks))
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.doorbell.wake_up();
        self.serve_sockets(sink);
        if now >= self.next_parking {
            self.next_parking = now + IDLE;
            self.park(false);
        }
        !self.links.is_empty()
    }

    fn arm(&mut self) -> Option<Instant> {
        if !self.fall_asleep() {
            return None;
        }
        // A ring is still polled only during its grace period.
        let reliable = self.fabric.wakes() && self.unsent.is_empty() && !self.rings.is_polling();
        Some(if reliable {
            Instant::NEVER
        } else {
            self.platform.now() + NAP
        })
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.fabric.descriptor()
    }

    unsafe fn expose(
        &mut self,
        link: Link,
        buffer: Span,
        direction: Direction,
    ) -> Option<Exposure> {
        self.direct(link)?.expose(buffer, direction)
    }

    fn conceal(&mut self, link: Link, exposure: &Exposure) {
        if let Some((direct, _)) = open_link(&mut self.links, link).and_then(Open::direct) {
            direct.conceal(&self.fabric, exposure);
        }
    }

    unsafe fn transfer(
        &mut self,
        link: Link,
        direction: Direction,
        local: Span,
        remote: &Exposure,
        ticket: u64,
    ) -> bool {
        let direct = self.direct(link);
        let started = direct.is_some_and(|direct| direct.start(direction, local, remote, ticket));
        if started {
            self.copying.insert(link);
        }
        started
    }

    fn allocate(&mut self, len: usize) -> Result<Box<dyn SharedMemory>> {
        if !F::HAS_WINDOWS {
            return Err(ErrorKind::Unsupported.into());
        }
        Ok(try_box(self.fabric.allocate(len)?)?)
    }

    fn share(&mut self, link: Link, memory: &dyn SharedMemory) {
        if let (Some(open), Some(rings)) = (open_link(&mut self.links, link), self.rings.get(link))
            && F::HAS_WINDOWS
            && open.unsent_accept.is_none()
            && self.fabric.post(&open.socket, None, &[memory.handle()]) == Ok(true)
        {
            rings.writer.mark_control();
        }
    }
}
