//! Control connections between the seats of a region.
//!
//! Each pair of seats has two control channels, one for each to connect over. An end is written by
//! its own seat alone, and serves a new connection only once the other side has closed the last.
//!
//! | Our end                        | Event                                    | We write             |
//! |--------------------------------|------------------------------------------|----------------------|
//! | closed on both sides           | we connect                               | a new `number`       |
//! | closed                         | their end shows a `number` that is new   | the same `number`    |
//! | open                           | we send our greeting                     | the text, and `sent` |
//! | open                           | we close                                 | `closed`             |

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use tagwire_core::device::Link;
use tagwire_core::handshake::Greeting;
use tagwire_core::memory::{try_arc, try_vec};
use tagwire_core::settings::{SILENCE_TIMEOUT, Settings};
use tagwire_core::{Address, Error, ErrorKind, Instant, Platform, Result, error};
use zerocopy::IntoBytes;

use super::Region;
use super::layout::Role;
use super::seat::{Block, Seat};
use crate::shm::{Fabric, Letter};

/// How often to ask the system whether the other processes are alive.
const LIVENESS_CHECK: Duration = Duration::from_millis(50);
/// A peer is looked at so many times at least before it counts as silent, so that a pause which
/// stopped us too does not count against it.
const LOOKS_BEFORE_LOSS: u32 = 16;

/// One of the two control channels to another seat.
pub struct Channel {
    other: usize,
    role: Role,
}

impl Channel {
    fn index(&self) -> usize {
        2 * self.other + self.role as usize
    }

    fn at(index: usize) -> Self {
        let (other, role) = (index / 2, [Role::Caller, Role::Callee][index % 2]);
        Self { other, role }
    }
}

/// Our own record of a connection that is open.
#[derive(Clone, Copy, Default)]
struct Connection {
    link: Link,
    number: u64,
    peer: u64,
    received: bool,
    pulse: u64,
    silence: Duration,
}

/// The [`Fabric`] of one endpoint in an ivshmem region.
pub struct Seats {
    seat: Arc<Seat>,
    /// By [`Channel::index`].
    connections: Vec<Option<Connection>>,
    silence_limit: Duration,
    last_look: Instant,
    next_liveness_check: Instant,
    platform: Arc<dyn Platform>,
}

impl Seats {
    pub(super) fn new(
        region: Box<dyn Region>,
        settings: &Settings,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        let seat = try_arc(Seat::take(region, settings, platform.clone())?)?;
        Ok(Self {
            connections: try_vec(None, 2 * seat.layout.seats)?,
            seat,
            silence_limit: settings.time(&SILENCE_TIMEOUT)?,
            last_look: platform.now(),
            next_liveness_check: Instant(0),
            platform,
        })
    }

    fn open(&mut self, channel: Channel, link: Link, number: u64, peer: u64) -> Channel {
        let (ours, _) = self.seat.ends(channel.other, channel.role);
        ours.number.set(0);
        ours.enclosed.iter().for_each(|handle| handle.set(0));
        ours.from.set(self.seat.token);
        ours.to.set(peer);
        ours.number.set(number);
        self.connections[channel.index()] = Some(Connection {
            link,
            number,
            peer,
            ..Connection::default()
        });
        channel
    }

    /// The channel, the number and the owner of a connection from `other` that we have not accepted.
    fn waiting(&self, other: usize) -> Option<(Channel, u64, u64)> {
        let role = Role::Callee;
        let (channel, (ours, theirs)) = (Channel { other, role }, self.seat.ends(other, role));
        let number = theirs.number.get();
        if number == 0 || number == ours.number.get() || self.connections[channel.index()].is_some()
        {
            return None;
        }
        let (from, to) = (theirs.from.get(), theirs.to.get());
        let is_whole = theirs.number.get() == number;
        (is_whole && from != 0 && to == self.seat.token && self.seat.is_ours())
            .then_some((channel, number, from))
    }

    fn has_greeting(&self, channel: &Channel, connection: &Connection) -> bool {
        !connection.received
            && self.seat.ends(channel.other, channel.role).1.sent.get() == connection.number
    }

    /// Why a connection is over, if it is.
    fn end_of(&self, channel: &Channel, connection: &Connection) -> Option<Error> {
        let (_, theirs) = self.seat.ends(channel.other, channel.role);
        let lost = |why| Some(Error::new(ErrorKind::PeerLost, why));
        if !self.seat.is_ours() {
            Some(evicted())
        } else if theirs.closed.get() == connection.number {
            lost("the peer dropped its link to us")
        } else if self.seat.owner_of(channel.other) != connection.peer {
            lost("the peer has left the ivshmem region: it ended, died or was booted again")
        } else if connection.silence >= self.silence_limit {
            let (limit, name) = (self.silence_limit, SILENCE_TIMEOUT.name);
            Some(error!(
                PeerLost,
                "the peer was silent for {limit:?} ({name})"
            ))
        } else {
            None
        }
    }

    /// Shows that we are alive, and notes who else has.
    fn take_pulses(&mut self) {
        let (seat, now) = (&self.seat, self.platform.now());
        let elapsed = (now - self.last_look).min(self.silence_limit / LOOKS_BEFORE_LOSS);
        self.last_look = now;
        if seat.is_ours() {
            let pulse = &seat.layout.header(seat.number).pulse;
            pulse.set(pulse.get().wrapping_add(1));
        }
        if now >= self.next_liveness_check {
            self.next_liveness_check = now + LIVENESS_CHECK;
            seat.vacate_abandoned();
        }
        for (index, connection) in self.connections.iter_mut().enumerate() {
            if let Some(connection) = connection {
                let pulse = seat.layout.header(Channel::at(index).other).pulse.get();
                connection.silence = match core::mem::replace(&mut connection.pulse, pulse) == pulse
                {
                    true => connection.silence + elapsed,
                    false => Duration::ZERO,
                };
            }
        }
    }
}

fn evicted() -> Error {
    let why = "another party has taken or overwritten our seat in the ivshmem region";
    Error::new(ErrorKind::Protocol, why)
}

impl Fabric for Seats {
    type Memory = Block;
    type Line = Channel;

    const NAME: &'static str = "ivshmem";
    // In the region, a window would be open to every party, whatever its key and rights.
    const HAS_WINDOWS: bool = false;
    const TRUSTS_PEERS: bool = false;

    fn capacity(&self) -> usize {
        self.seat.capacity()
    }

    fn listen(&mut self, local: &Address) -> Result<()> {
        self.seat.layout.header(self.seat.number).id.set(local.id());
        Ok(())
    }

    fn allocate(&mut self, len: usize) -> Result<Block> {
        self.seat.allocate(len)
    }

    fn dial(&mut self, remote: &Address, link: Link) -> Result<Option<Channel>> {
        if !self.seat.is_ours() {
            return Err(evicted());
        }
        let found = self.seat.others().find_map(|other| {
            let header = self.seat.layout.header(other);
            let owner = header.owner.get();
            (owner != 0 && header.id.get() == remote.id()).then_some((other, owner))
        });
        let absent = Error::new(
            ErrorKind::Unreachable,
            "the peer has no seat in our ivshmem region",
        );
        let ((other, peer), role) = (found.ok_or(absent)?, Role::Caller);
        let channel = Channel { other, role };
        if self.connections[channel.index()].is_some() || self.seat.is_in_use(other, role) {
            return Ok(None);
        }
        let number = self.platform.random()? | 1;
        Ok(Some(self.open(channel, link, number, peer)))
    }

    fn pick_up(&mut self, link: Link) -> Option<Channel> {
        let (channel, number, peer) = self.seat.others().find_map(|other| self.waiting(other))?;
        Some(self.open(channel, link, number, peer))
    }

    fn hang_up(&mut self, channel: Channel) {
        if let Some(connection) = self.connections[channel.index()].take()
            && self.seat.is_ours()
        {
            let (ours, _) = self.seat.ends(channel.other, channel.role);
            ours.closed.set(connection.number);
        }
    }

    fn post(
        &mut self,
        channel: &Channel,
        greeting: Option<&Greeting>,
        handles: &[u64],
    ) -> Result<bool> {
        // Without windows and wake-ups, each side's greeting is its only message.
        let (Some(connection), Some(greeting)) = (&self.connections[channel.index()], greeting)
        else {
            return Err(ErrorKind::Unsupported.into());
        };
        let (ours, _) = self.seat.ends(channel.other, channel.role);
        let text: [u64; Greeting::LEN / 8] = zerocopy::transmute!(*greeting);
        let words = (ours.greeting.iter().zip(&text)).chain(ours.enclosed.iter().zip(handles));
        words.for_each(|(word, value)| word.set(*value));
        ours.sent.set(connection.number);
        Ok(true)
    }

    fn collect(&mut self, channel: &Channel) -> Result<Option<Letter<Block>>> {
        let connection = self.connections[channel.index()].ok_or(ErrorKind::Closed)?;
        // Looked for first, so that a greeting which came before the end is not missed.
        let end = self.end_of(channel, &connection);
        if !self.has_greeting(channel, &connection) {
            return end.map_or(Ok(None), Err);
        }
        self.connections[channel.index()] = Some(Connection {
            received: true,
            ..connection
        });
        let (_, theirs) = self.seat.ends(channel.other, channel.role);
        let text = theirs.greeting.each_ref().map(|word| word.get());
        let handles = theirs.enclosed.iter().map(|handle| handle.get());
        Ok(Some(Letter {
            greeting: Greeting::parse(text.as_bytes()),
            enclosed: (handles.take_while(|handle| *handle != 0))
                .map(|handle| self.seat.adopt(channel.other, handle))
                .collect(),
        }))
    }

    fn news(&mut self, ready: &mut heapless::Vec<Link, 64>) -> bool {
        self.take_pulses();
        let with_news = self
            .connections
            .iter()
            .enumerate()
            .filter_map(|(index, connection)| {
                let (channel, connection) = (Channel::at(index), connection.as_ref()?);
                let has_news = self.has_greeting(&channel, connection)
                    || self.end_of(&channel, connection).is_some();
                has_news.then_some(connection.link)
            });
        ready.extend(with_news.take(ready.capacity() - ready.len()));
        (self.seat.others()).any(|other| self.waiting(other).is_some())
    }
}
