//! The `shm` device: rings in shared memory, and single copies between processes.
//!
//! It uses no OS. A [`Fabric`] supplies the memory, and a slow line to each peer that carries the
//! handshake, wake-ups and news of death. Whatever a peer can write is checked before it is used.

mod bell;
mod channel;
mod direct;
mod fabric;
mod lines;
#[cfg(all(test, loom))]
mod model;
mod progress;
mod ring;
mod segment;
mod set;
mod sync;

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::time::Duration;

use bell::Bell;
use channel::Channel;
use direct::Direct;
pub use fabric::{CopyError, Fabric, Letter, MAX_ENCLOSED, RemoteRange};
use segment::{Budget, Size};
use set::LinkSet;
use sync::Shared;
use tagwire_core::address::{Routes, Secret};
use tagwire_core::device::{Device, Direction, Exposure, Limits, Link, MAX_HEADER, Peer, Sink};
use tagwire_core::memory::{SharedMemory, Span, try_box};
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::slab::Slab;
use tagwire_core::{Address, Descriptor, ErrorKind, Instant, Platform, Result};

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

/// The settings of this device.
pub static SETTINGS: &[&Setting] = &[&MEMORY, &RING, &SINGLE_COPY];

/// A ring that stays empty for this long is no longer polled.
const IDLE: Duration = Duration::from_millis(2);
/// The longest sleep while there may be news that would not end it.
const NAP: Duration = Duration::from_millis(2);

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all are open, and a box would slow each send"
)]
enum State<F: Fabric> {
    Open(Channel<F>),
    Calling(lines::Call<F>),
    /// Someone has called, and has yet to say who it is.
    Answering(F::Line),
    /// Only the number is still taken.
    Ended,
}

#[inline(always)]
fn channel_of<F: Fabric>(links: &mut Slab<State<F>>, link: Link) -> Option<&mut Channel<F>> {
    match links.get_mut(link) {
        Some(State::Open(channel)) => Some(channel),
        _ => None,
    }
}

/// The shm device over the fabric `F`.
pub struct Shm<F: Fabric> {
    links: Slab<State<F>>,
    /// The links whose rings are polled. The writers of the others ring the bell.
    busy: LinkSet,
    /// The links with direct transfers to do or to help with.
    copying: LinkSet,
    /// The links that have turned bytes down.
    full: LinkSet,
    /// The links whose greeting found no room.
    unposted: LinkSet,
    bell: Shared<Bell>,
    bell_memory: F::Memory,
    next_parking: Instant,
    budget: Budget,
    single_copy: bool,
    local: Address,
    platform: Arc<dyn Platform>,
    fabric: F,
}

impl<F: Fabric> Shm<F> {
    /// A device with no links, which holds one page of shared memory.
    pub fn new(mut fabric: F, settings: &Settings, platform: Arc<dyn Platform>) -> Result<Self> {
        let bell_memory = fabric.allocate(size_of::<Bell>())?;
        Ok(Self {
            links: Slab::default(),
            busy: LinkSet::default(),
            copying: LinkSet::default(),
            full: LinkSet::default(),
            unposted: LinkSet::default(),
            // SAFETY: the memory is kept beside it.
            bell: unsafe { Bell::at(&bell_memory) }?,
            bell_memory,
            next_parking: Instant(0),
            budget: Budget::new(settings, fabric.capacity())?,
            single_copy: settings.switch(&SINGLE_COPY)?,
            local: Address::new(0, 0, Secret::NONE, Routes::default()),
            platform,
            fabric,
        })
    }

    /// Appends as much of `parts` as fits, unless that is under `least`.
    #[inline(never)]
    fn append(&mut self, link: Link, parts: &[&[u8]], least: usize) -> usize {
        let Some(channel) = channel_of(&mut self.links, link) else {
            return 0;
        };
        let written = channel.writer.write(parts, least);
        if written > 0 {
            channel.announce(&mut self.fabric);
        }
        if written < parts.iter().map(|part| part.len()).sum() {
            self.full.insert(link);
        }
        written
    }

    fn direct(&mut self, link: Link) -> Option<&mut Direct> {
        let channel = channel_of(&mut self.links, link).filter(|channel| !channel.lost)?;
        channel.direct.as_mut()
    }
}

impl<F: Fabric> Drop for Shm<F> {
    fn drop(&mut self) {
        (0..self.links.bound()).for_each(|link| self.end(link));
    }
}

/// The two forms of `poll` differ only in whether the sink's type is known.
macro_rules! poll {
    ($device:ident, $sink:ident) => {{
        let summoned = $device.bell.is_ringing() || !$device.copying.is_empty();
        let attended = summoned && $device.attend($sink);
        let (read, interruption) = $device.read_rings($sink);
        if let Some((link, stop)) = interruption {
            $device.interrupted(link, stop, $sink);
        }
        attended | read
    }};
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
        self.call(peer, remote)
    }

    fn disconnect(&mut self, link: Link) {
        self.end(link);
    }

    #[inline(always)]
    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        if let Some(channel) = channel_of(&mut self.links, link)
            && channel.writer.send_short(header, payload)
        {
            channel.announce(&mut self.fabric);
            return true;
        }
        // Only a copy's address is passed on, so that the short path has the header in registers.
        // Loading it from the stack would wait for the cache miss of the message before.
        let len = header.len() + payload.len();
        heapless::Vec::<u8, MAX_HEADER>::from_slice(header)
            .is_ok_and(|header| self.append(link, &[&header, payload], len) == len)
    }

    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        self.append(link, parts, 1)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        poll!(self, sink)
    }

    #[inline(always)]
    fn poll_inline<S: Sink>(&mut self, sink: &mut S) -> bool {
        poll!(self, sink)
    }

    #[inline(always)]
    fn read_ahead(&mut self, link: Link, take: impl FnOnce(&[u8]) -> usize) {
        if let Some(channel) = channel_of(&mut self.links, link).filter(|open| !open.lost) {
            channel.read_ahead(&mut self.fabric, take);
        }
    }

    #[inline(always)]
    fn is_silent(&mut self, link: Link, looks: u32) -> bool {
        channel_of(&mut self.links, link).is_some_and(|channel| channel.is_silent(looks))
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.bell.wake_up();
        self.serve_lines(sink);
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
        // A ring is still busy only if the system has refused a barrier.
        let reliable = self.fabric.wakes() && self.unposted.is_empty() && self.busy.is_empty();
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
        if let Some(direct) = self.direct(link) {
            direct.conceal(exposure);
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
        if let Some(channel) = channel_of(&mut self.links, link)
            && channel.welcome.is_none()
            && self.fabric.post(&channel.line, None, &[memory.handle()]) == Ok(true)
        {
            channel.writer.mention_letter();
        }
    }
}
