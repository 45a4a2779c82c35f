//! One context of a card: its send ring and receive queue, and their recovery.

#[allow(unsafe_code)]
mod board;
mod shared;
mod suspicion;

use alloc::boxed::Box;
use core::time::Duration;

use bitflags::bitflags;
use tagwire_core::datagram::{Capacity, Fault, MIN_MTU, Packet};
use tagwire_core::header_queue::HeaderQueue;
use tagwire_core::mmio::{ReadOnly, Register};
use tagwire_core::pio::{Ring, Stall};
use tagwire_core::{Instant, Result, error};

pub use self::board::MOST_SHARERS;
pub use self::shared::{Lock, Sharing, Turn};
use self::suspicion::Suspicion;
use super::packet::{self, Identity, Inline, Party, Path, Place, Template};

/// The most entries that one `receive` takes.
const BATCH: usize = 32;

bitflags! {
    /// What the kernel has to tell a context.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Events: u64 {
        /// The card stopped both sending and receiving.
        const FROZEN = 1 << 0;
        /// The link went down, which also freezes the card.
        const LINK_DOWN = 1 << 1;
        /// The port has another LID.
        const LID_CHANGE = 1 << 2;
        /// The port has another range of LIDs.
        const LMC_CHANGE = 1 << 3;
        /// Service levels lead to other lanes.
        const SL2VL_CHANGE = 1 << 4;
    }

    /// The bits of the status page, which has a word for the card and one for the port.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Status: u64 {
        /// The port's link is active.
        const LINK_ACTIVE = 0x40;
        /// The fabric's manager has configured the port.
        const LINK_CONFIGURED = 0x80;
        /// The card has failed for good.
        const FATAL = 0x200;
    }
}

/// What a context asks of the OS. None of it is needed to send or receive.
pub trait Kernel: Send {
    /// Restarts a send ring that was stopped and, after a freeze, the receive queue too. Returns
    /// false, having done nothing, if the ring is running or the card is still frozen.
    fn reset(&mut self) -> Result<bool>;

    /// Empties the receive queue and starts it again.
    fn restart_receiving(&mut self) -> Result<()>;

    /// Clears these events.
    fn acknowledge(&mut self, events: Events) -> Result<()>;

    /// Reads the port's tables.
    fn path(&mut self) -> Result<Path>;

    /// Returns whether the receive queue is empty. If so, the next packet ends a sleep.
    fn arm(&mut self) -> bool;
}

/// A context as the OS has opened and mapped it.
pub struct Parts {
    /// Who it is.
    pub identity: Identity,
    /// How its packets travel.
    pub path: Path,
    /// Its send ring.
    pub ring: Ring,
    /// Its receive queue.
    pub queue: HeaderQueue,
    /// Whether the card puts several payloads in one eager buffer.
    pub packs_eager: bool,
    /// Its [`Events`].
    pub events: Register<u64, ReadOnly>,
    /// The card's [`Status`].
    pub card_status: Register<u64, ReadOnly>,
    /// The port's [`Status`].
    pub port_status: Register<u64, ReadOnly>,
    /// The way to its kernel driver.
    pub kernel: Box<dyn Kernel>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    /// Waiting for the link, or for tables that we can use. Packets are dropped.
    Offline,
    /// The send ring has stopped.
    Halted,
    /// Both directions have stopped.
    Frozen,
    /// Either direction may or may not have stopped, or been restarted.
    Unsure,
    Dead,
    /// It is not our turn, and the true state is on the board.
    Shared,
}

/// One context of a card.
pub struct Context {
    parts: Parts,
    template: Template,
    state: State,
    /// The longest payload that we may send.
    mtu: usize,
    /// Whether the port's tables may have changed since we read them.
    stale_path: bool,
    suspicion: Suspicion,
    halts: u64,
    subcontext: u8,
    shared: Option<Box<shared::Shared>>,
}

impl Context {
    /// Takes over a context that has just been opened.
    pub fn new(parts: Parts) -> Result<Self> {
        Ok(Self {
            template: Template::new(&parts.identity, 0, &parts.path),
            state: State::Running,
            mtu: usable_mtu(&parts.ring, &parts.path)?,
            stale_path: false,
            suspicion: Suspicion::None,
            halts: 0,
            subcontext: 0,
            shared: None,
            parts,
        })
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.parts.identity
    }

    pub(super) fn party(&self) -> Party {
        Party {
            place: Place {
                lid: self.parts.path.lid,
                context: self.parts.identity.context,
            },
            subcontext: self.subcontext,
        }
    }

    pub(super) fn mtu(&self) -> usize {
        self.mtu
    }

    pub(super) fn capacity(&self) -> Capacity {
        let geometry = self.parts.queue.geometry();
        // We hold up to a quarter of the entries, and a buffer at each end of the eager ring. A
        // buffer may be left half empty.
        let entries = geometry.entries * 3 / 4 * MIN_MTU;
        let per_buffer = match self.parts.packs_eager {
            true => geometry.buffer_size / 2,
            false => MIN_MTU,
        };
        let queue = entries.min((geometry.buffers - 2) * per_buffer);
        Capacity {
            packet: self.parts.path.mtu.min(geometry.buffer_size),
            queue: (self.shared.as_ref()).map_or(queue, |shared| shared.part_of(queue)),
        }
    }

    /// Sends a packet that fits one block, or returns false if anything unusual stands in the way.
    #[inline(always)]
    pub(super) fn send_block(&mut self, to: Party, packet: &Packet<'_>) -> bool {
        let (ring, template) = (&mut self.parts.ring, &self.template);
        let mut inline = Inline::default();
        self.state == State::Running
            && inline.push(packet.head)
            && inline.push(packet.body)
            && ring.send_if_roomy(
                #[inline(always)]
                || template.block(to, &inline, 0, false),
            )
    }

    /// Returns whether the packet was taken, which one that is dropped also is.
    #[inline(always)]
    pub(super) fn send(&mut self, to: Party, packet: &Packet<'_>) -> Result<bool, Fault> {
        match self.state {
            State::Running => {}
            State::Offline => return Ok(true),
            State::Halted | State::Frozen | State::Unsure => return Ok(false),
            State::Dead => return Err(Fault::Unreachable),
            State::Shared => return self.send_in_turn(to, packet),
        }
        let (ring, template) = (&mut self.parts.ring, &self.template);
        let mut inline = Inline::default();
        let head_fits = inline.push(packet.head);
        let sent = if head_fits && inline.push(packet.body) {
            ring.send_block(|ask| template.block(to, &inline, 0, ask))
        } else {
            let body = [if head_fits { &[] } else { packet.head }, packet.body];
            let len = body[0].len() + body[1].len();
            if len > self.mtu {
                return Err(Fault::TooBig);
            }
            ring.send(|ask| template.block(to, &inline, len, ask), &body)
        };
        match sent {
            Ok(()) => Ok(true),
            Err(Stall::TooLong) => Err(Fault::TooBig),
            Err(Stall::Full | Stall::Halted) => Ok(false),
        }
    }

    #[inline(always)]
    pub(super) fn receive(&mut self, mut deliver: impl FnMut(Party, Packet<'_>)) -> bool {
        if self.shared.is_some() {
            return self.receive_sorted(&mut deliver);
        }
        for count in 0..BATCH {
            if !pop(&mut self.parts.queue, |from, _, packet| {
                deliver(from, packet)
            }) {
                return count > 0;
            }
        }
        true
    }

    /// Prepares for sleep and says for how long, or `None` if there is a packet. The kernel wakes
    /// no one for an event, so we have to look.
    pub(super) fn arm(&mut self) -> Option<Duration> {
        if self.state == State::Shared {
            return self.arm_in_turn();
        }
        self.parts.queue.request_interrupt();
        let is_stopped = matches!(self.state, State::Halted | State::Frozen | State::Unsure);
        if !self.parts.queue.is_empty() {
            return None;
        }
        let nap = match self.state {
            State::Dead => 1000,
            State::Offline => 10,
            _ if is_stopped || self.parts.ring.is_halted() || !self.events().is_empty() => 1,
            _ if self.parts.kernel.arm() => 50,
            _ => return None,
        };
        Some(Duration::from_millis(nap))
    }

    /// Notices trouble and recovers from it. What is lost on the way is sent again from above.
    pub(super) fn tick(&mut self, now: Instant) {
        if self.state == State::Shared {
            self.tick_in_turn(now);
        } else if self.state != State::Dead
            && let Err(error) = self.notice(now).and_then(|()| self.recover())
        {
            tagwire_core::alert!(
                "hfi1 unit {} is out of use: {error}",
                self.parts.identity.unit
            );
            self.state = State::Dead;
        }
    }

    fn events(&self) -> Events {
        let ours = Events::from_bits_truncate(self.parts.events.read());
        (self.shared.as_ref()).map_or(ours, |shared| (ours - Events::FROZEN) | shared.freeze())
    }

    fn notice(&mut self, now: Instant) -> Result<()> {
        if Status::from_bits_truncate(self.parts.card_status.read()).contains(Status::FATAL) {
            return Err(error!(
                System,
                "the card reports a fatal error; see the kernel's log"
            ));
        }
        let events = self.events();
        let port_events = events - Events::FROZEN;
        if !port_events.is_empty() {
            // Cleared before the tables are read, so that a later change is not missed.
            self.parts.kernel.acknowledge(port_events)?;
            self.stale_path = true;
        }
        let state = self.state;
        self.state = match state {
            State::Unsure | State::Frozen => state,
            _ if events.contains(Events::FROZEN) => State::Frozen,
            _ if self.parts.ring.is_halted() => State::Halted,
            State::Running if self.seems_frozen(now) => State::Unsure,
            _ => state,
        };
        Ok(())
    }

    fn recover(&mut self) -> Result<()> {
        let resumed = match self.state {
            State::Running | State::Offline | State::Dead | State::Shared => true,
            State::Halted => self.recover_from_halt()?,
            // Take what has arrived first, because a restart empties the queue.
            State::Frozen | State::Unsure if !self.parts.queue.is_empty() => false,
            State::Frozen | State::Unsure => self.recover_from_freeze()?,
        };
        if resumed {
            self.state = match self.follow_link() {
                true => State::Running,
                false => State::Offline,
            };
        }
        Ok(())
    }

    fn recover_from_halt(&mut self) -> Result<bool> {
        if !self.reset_ring()? {
            return Ok(false);
        }
        self.halts += 1;
        if self.halts.is_power_of_two() {
            let (unit, halts) = (self.parts.identity.unit, self.halts);
            tagwire_core::warn!(
                "hfi1 unit {unit} halted our send context ({halts} so far); it was reset"
            );
        }
        if self.events().contains(Events::FROZEN) {
            // That reset may or may not have dealt with the freeze too.
            self.state = State::Unsure;
            return Ok(false);
        }
        Ok(true)
    }

    fn recover_from_freeze(&mut self) -> Result<bool> {
        let was_reset = self.reset_ring()?;
        match self.state {
            State::Unsure if self.subcontext == 0 => self.parts.kernel.restart_receiving()?,
            _ if was_reset => {}
            // The kernel lets only subcontext 0 do that. The event shows that an earlier reset did.
            State::Unsure if self.events().contains(Events::FROZEN) => {}
            State::Unsure => {
                self.suspicion = Suspicion::Untested;
                return Ok(true);
            }
            _ => return Ok(false),
        }
        self.parts.queue.reset();
        self.parts.kernel.acknowledge(Events::FROZEN)?;
        self.shared.iter().for_each(|shared| shared.note_thaw());
        self.suspicion = Suspicion::Untested;
        log::info!(
            "hfi1 unit {} resumed after a freeze",
            self.parts.identity.unit
        );
        Ok(true)
    }

    fn reset_ring(&mut self) -> Result<bool> {
        let was_reset = self.parts.kernel.reset()?;
        if was_reset {
            self.parts.ring.reset();
            if let Suspicion::Asked { .. } = self.suspicion {
                self.suspicion = Suspicion::Untested;
            }
        }
        Ok(was_reset)
    }

    /// Returns whether the port is fit to send.
    fn follow_link(&mut self) -> bool {
        let status = Status::from_bits_truncate(self.parts.port_status.read());
        if !status.contains(Status::LINK_ACTIVE | Status::LINK_CONFIGURED) {
            self.stale_path = true;
            return false;
        }
        if self.stale_path {
            match self.read_path() {
                Ok(()) => self.stale_path = false,
                Err(error) => log::debug!("hfi1 waits for its port: {error}"),
            }
        }
        !self.stale_path
    }

    fn read_path(&mut self) -> Result<()> {
        let path = self.parts.kernel.path()?;
        self.mtu = usable_mtu(&self.parts.ring, &path)?;
        if path.lid != self.parts.path.lid {
            let (unit, old, new) = (self.parts.identity.unit, self.parts.path.lid, path.lid);
            tagwire_core::warn!(
                "hfi1 unit {unit} moved from LID {old} to {new}: peers cannot reach it"
            );
        }
        self.template = Template::new(&self.parts.identity, self.subcontext, &path);
        self.parts.path = path;
        Ok(())
    }
}

/// Takes an entry, if there is one. `deliver` gets its sender, its subcontext and its datagram.
#[inline(always)]
fn pop(queue: &mut HeaderQueue, deliver: impl FnOnce(Party, u8, Packet<'_>)) -> bool {
    let popped = queue.pop(|entry| match entry {
        Ok(packet) => {
            if let Some((place, inline, body)) = packet::parse(packet.header, packet.payload) {
                let ((subcontext, to), head) = (packet::subcontexts(packet.header), inline.bytes());
                deliver(Party { place, subcontext }, to, Packet { head, body });
            }
        }
        Err(fault) => log::debug!("hfi1 dropped a packet: {fault:x?}"),
    });
    popped.is_some()
}

fn usable_mtu(ring: &Ring, path: &Path) -> Result<usize> {
    let (lane, room) = (path.mtu & !3, ring.max_body());
    if lane.min(room) < MIN_MTU {
        return Err(error!(
            Unsupported,
            "packets need {MIN_MTU} bytes, but the lane carries {lane} and the send ring {room}"
        ));
    }
    Ok(lane.min(room))
}
