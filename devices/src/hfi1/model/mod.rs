//! A strict software model of one hfi1 context, with the kernel's driver in front of it.
//!
//! It answers the same ioctls and is driven through the same mapped memory as a card, so it serves
//! any user-space driver. It shares no layout or constant with ours, on purpose: every number here
//! is written out a second time. Its host gives it memory, a clock and a wire.

mod config;
mod kernel;
#[allow(unsafe_code)]
mod memory;
mod port;
mod receive;
mod send;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;

use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

pub use config::{Config, MODEL, SETTINGS};
pub use kernel::{Access, Assignment, Errno};
pub use memory::Layout;
pub use port::Port;
pub use send::Violation;
use tagwire_core::mmio::{Dma, Region};
use tagwire_core::{Instant, Result};

use self::memory::{Area, Memory};
use self::receive::Receiver;
use self::send::{HALTED_BY_ERROR, Keys, Sender};

/// The longest packet on the wire.
pub const MAX_PACKET: usize = 56 + 10240;

const QUEUE_PAIR: u8 = 0x80;
/// Where in their page the event words lie, one for each subcontext.
const EVENTS_OFFSET: usize = 0x140;
const FREEZE_TIME: Duration = Duration::from_millis(2);
const LINK_DOWN_TIME: Duration = Duration::from_millis(20);

/// Something that can befall a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    /// The send context stops.
    Halt,
    /// Sending and receiving stop.
    Freeze,
    /// The link goes down, which freezes the card, and comes back.
    Flap,
    /// The card fails for good.
    Failure,
    /// The fabric takes nothing from now on, so no credits come back.
    Congestion,
}

/// What a context has seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    /// Packets taken from the send ring.
    pub sent: u64,
    /// The blocks that they took, each of eight 8-byte words.
    pub blocks: u64,
    /// Entries written to the header queue.
    pub received: u64,
    /// Times that the header queue wrapped.
    pub header_laps: u64,
    /// Times that the eager buffers wrapped.
    pub eager_laps: u64,
    /// Packets dropped for want of an entry.
    pub header_overflows: u64,
    /// Payloads dropped for want of a buffer.
    pub eager_overflows: u64,
    /// Packets lost on purpose.
    pub losses: u64,
    /// Halts injected.
    pub halts: u64,
    /// Freezes injected.
    pub freezes: u64,
    /// Link flaps injected.
    pub flaps: u64,
    /// Times that a further process or endpoint came to share it.
    pub joins: u64,
    /// Halts that the driver caused.
    pub violations: u64,
    /// The cause of the last of those.
    pub last_violation: Option<Violation>,
}

#[derive(Clone, Copy)]
enum Stop {
    Halted,
    /// It can be reset once `until` has passed and been cleared.
    Frozen {
        until: Option<Instant>,
    },
}

/// A context, and the open device nodes that have it.
pub struct Card {
    port: Arc<Port>,
    memory: Memory,
    context: Option<u8>,
    is_assigned: bool,
    /// How many subcontexts it has, or 0 if it is not shared, and a bit for each that is in use.
    subcontexts: u8,
    in_use: u8,
    keys: Keys,
    sender: Sender,
    receiver: Option<Receiver>,
    stop: Option<Stop>,
    link_returns: Option<Instant>,
    is_congested: bool,
    wakes_for_any: bool,
    dice: u64,
    statistics: Statistics,
}

impl Card {
    /// A node opened by `user`, which will be given `context` if one is free. `memory` is zeroed
    /// and holds `layout`. No packet may contain the word `marker`, so it should be random.
    pub fn new(
        port: Arc<Port>,
        context: Option<u8>,
        user: u32,
        (layout, memory): (Layout, Region<Dma>),
        marker: u64,
    ) -> Result<Self> {
        let job = match user as u16 {
            reserved @ 0..64 => reserved | 0x8000,
            key => key,
        };
        Ok(Self {
            memory: Memory::new(layout, memory)?,
            context,
            is_assigned: false,
            subcontexts: 0,
            in_use: 0,
            keys: Keys {
                job,
                partition: None,
            },
            sender: Sender::new(port.config.credits, marker)?,
            receiver: None,
            stop: None,
            link_returns: None,
            is_congested: false,
            wakes_for_any: true,
            dice: port.config.seed << 8 | u64::from(context.unwrap_or(0)),
            statistics: Statistics::default(),
            port,
        })
    }

    /// What it has seen so far.
    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    /// Runs its timers and offers `wire` each finished packet, with its destination LID and
    /// context, until one is turned down. Returns whether it had anything to do.
    pub fn transmit(&mut self, now: Instant, mut wire: impl FnMut(u16, u8, &[u8]) -> bool) -> bool {
        if let Some(Stop::Frozen { until }) = &mut self.stop {
            until.take_if(|until| *until <= now);
        }
        if self.link_returns.take_if(|time| *time <= now).is_some() {
            self.set_link(true);
        }
        let mut busy = false;
        for _ in 0..self.port.config.credits {
            match self.transmit_one(now, &mut wire) {
                Ok(true) => busy = true,
                Ok(false) => break,
                Err(violation) => self.punish(violation),
            }
        }
        busy || (self.stop.is_none() && self.sender.packet().is_some())
    }

    /// Takes a packet off the wire.
    pub fn arrive(&mut self, packet: &[u8]) {
        let is_corrupt = self.roll(self.port.config.corrupt);
        let (Some((header, payload)), Some(receiver)) =
            (packet.split_first_chunk::<56>(), &mut self.receiver)
        else {
            return;
        };
        let partition = u16::from_be_bytes([header[10], header[11]]);
        let is_ours = self
            .keys
            .partition
            .is_some_and(|key| (key ^ partition) & 0x7fff == 0)
            && header[24..26] == self.keys.job.to_le_bytes();
        if is_ours && self.link_returns.is_none() && packet.len() <= MAX_PACKET {
            let (config, statistics) = (&self.port.config, &mut self.statistics);
            receiver.deliver(
                &self.memory,
                config,
                (header, payload),
                is_corrupt,
                statistics,
            );
        }
    }

    /// Makes something go wrong now.
    pub fn inject(&mut self, now: Instant, mishap: Mishap) {
        match mishap {
            Mishap::Halt => {
                self.statistics.halts += 1;
                self.halt();
            }
            Mishap::Freeze => {
                self.statistics.freezes += 1;
                self.freeze(now + FREEZE_TIME);
            }
            Mishap::Flap => {
                self.statistics.flaps += 1;
                self.link_returns = Some(now + LINK_DOWN_TIME);
                self.set_link(false);
                self.port
                    .remaps
                    .fetch_add(self.port.config.remap.into(), Relaxed);
                self.freeze(now + FREEZE_TIME);
                self.raise(2);
            }
            Mishap::Congestion => self.is_congested = true,
            Mishap::Failure => {
                self.freeze(Instant::NEVER);
                self.memory.set(Area::Status, 0, 0x221);
            }
        }
    }

    fn transmit_one(
        &mut self,
        now: Instant,
        wire: &mut impl FnMut(u16, u8, &[u8]) -> bool,
    ) -> Result<bool, Violation> {
        if !self.is_assigned || self.stop.is_some() || self.is_congested {
            return Ok(false);
        }
        let mut is_lost = self.link_returns.is_some();
        if self.sender.packet().is_none() {
            if !self.sender.stage(&self.memory, &self.port, self.keys)? {
                return Ok(false);
            }
            let Config {
                loss,
                halt,
                freeze,
                flap,
                ..
            } = self.port.config;
            let mishaps = [
                (halt, Mishap::Halt),
                (freeze, Mishap::Freeze),
                (flap, Mishap::Flap),
            ];
            if let Some((_, mishap)) = mishaps.into_iter().find(|(rate, _)| self.roll(*rate)) {
                self.inject(now, mishap);
                return Ok(true);
            }
            is_lost |= self.roll(loss);
        }
        if is_lost {
            self.statistics.losses += 1;
        } else if let Some(packet) = self.sender.packet()
            && !wire(
                u16::from_be_bytes([packet[2], packet[3]]),
                packet[15],
                packet,
            )
        {
            return Ok(false);
        }
        self.statistics.sent += 1;
        self.statistics.blocks += self.sender.finish(&self.memory)? as u64;
        Ok(true)
    }

    fn punish(&mut self, violation: Violation) {
        tagwire_core::alert!("the hfi1 model halted a send context for {violation}");
        self.statistics.violations += 1;
        self.statistics.last_violation = Some(violation);
        self.halt();
    }

    fn halt(&mut self) {
        self.stop.get_or_insert(Stop::Halted);
        self.sender.publish(&self.memory, HALTED_BY_ERROR);
    }

    fn freeze(&mut self, until: Instant) {
        self.stop = Some(Stop::Frozen { until: Some(until) });
        self.receiver = None;
        self.raise(1);
    }

    /// Every subcontext gets an event, in use or not.
    fn raise(&mut self, event: u64) {
        for subcontext in 0..self.subcontexts.max(1) {
            self.change_events(subcontext, |events| events | event);
        }
    }

    fn change_events(&mut self, subcontext: u8, change: impl FnOnce(u64) -> u64) {
        let at = EVENTS_OFFSET + 8 * usize::from(subcontext);
        let events = change(self.memory.get(Area::Events, at));
        self.memory.set(Area::Events, at, events);
    }

    fn set_link(&mut self, is_up: bool) {
        self.port.is_up.store(is_up, Relaxed);
        self.memory
            .set(Area::Status, 8, if is_up { 0xc0 } else { 0 });
    }

    /// True about once in `rate` calls.
    fn roll(&mut self, rate: u64) -> bool {
        self.dice = self
            .dice
            .wrapping_mul(0x5851_f42d_4c95_7f2d)
            .wrapping_add(1);
        (self.dice >> 32).checked_rem(rate) == Some(0)
    }
}
