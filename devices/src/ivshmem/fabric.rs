//! Lines between the seats of a region.
//!
//! Each pair of seats has two lines, one for the calls of each. An end is written by its own seat
//! alone, and is used for a new call only once the other side has finished with the last.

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
const ROLL_CALL: Duration = Duration::from_millis(50);
/// A peer is looked at so many times at least before it counts as silent, so that a pause which
/// stopped us too does not count against it.
const LOOKS_BEFORE_LOSS: u32 = 16;

/// One of the two lines to another seat.
pub struct Line {
    other: usize,
    role: Role,
}

impl Line {
    fn index(&self) -> usize {
        2 * self.other + self.role as usize
    }

    fn at(index: usize) -> Self {
        let (other, role) = (index / 2, [Role::Caller, Role::Callee][index % 2]);
        Self { other, role }
    }
}

/// Our own record of a line that is open.
#[derive(Clone, Copy, Default)]
struct Call {
    link: Link,
    number: u64,
    peer: u64,
    collected: bool,
    pulse: u64,
    silence: Duration,
}

/// The [`Fabric`] of one endpoint in an ivshmem region.
pub struct Seats {
    seat: Arc<Seat>,
    /// By [`Line::index`].
    calls: Vec<Option<Call>>,
    silence_limit: Duration,
    last_look: Instant,
    next_roll_call: Instant,
    platform: Arc<dyn Platform>,
}

impl Seats {
    pub(super) fn new(
        region: Box<dyn Region>,
        settings: &Settings,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        let seat = try_arc(Seat::take(region, settings, platform.random()?)?)?;
        Ok(Self {
            calls: try_vec(None, 2 * seat.layout.seats)?,
            seat,
            silence_limit: settings.time(&SILENCE_TIMEOUT)?,
            last_look: platform.now(),
            next_roll_call: Instant(0),
            platform,
        })
    }

    fn open(&mut self, line: Line, link: Link, number: u64, peer: u64) -> Line {
        let (ours, _) = self.seat.ends(line.other, line.role);
        ours.call.set(0);
        ours.enclosed.iter().for_each(|handle| handle.set(0));
        ours.from.set(self.seat.token);
        ours.to.set(peer);
        ours.call.set(number);
        self.calls[line.index()] = Some(Call {
            link,
            number,
            peer,
            ..Call::default()
        });
        line
    }

    /// The line, the number and the caller of a call from `other` that we have not picked up.
    fn ringing(&self, other: usize) -> Option<(Line, u64, u64)> {
        let role = Role::Callee;
        let (line, (ours, theirs)) = (Line { other, role }, self.seat.ends(other, role));
        let number = theirs.call.get();
        if number == 0 || number == ours.call.get() || self.calls[line.index()].is_some() {
            return None;
        }
        let (from, to) = (theirs.from.get(), theirs.to.get());
        let is_whole = theirs.call.get() == number;
        (is_whole && from != 0 && to == self.seat.token && self.seat.is_ours())
            .then_some((line, number, from))
    }

    fn has_letter(&self, line: &Line, call: &Call) -> bool {
        !call.collected && self.seat.ends(line.other, line.role).1.posted.get() == call.number
    }

    /// Why a line is over, if it is.
    fn end_of(&self, line: &Line, call: &Call) -> Option<Error> {
        let (_, theirs) = self.seat.ends(line.other, line.role);
        let lost = |why| Some(Error::new(ErrorKind::PeerLost, why));
        if !self.seat.is_ours() {
            Some(evicted())
        } else if theirs.closed.get() == call.number {
            lost("the peer dropped its link to us")
        } else if self.seat.owner_of(line.other) != call.peer {
            lost("the peer has left the ivshmem region: it ended, died or was booted again")
        } else if call.silence >= self.silence_limit {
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
        if now >= self.next_roll_call {
            self.next_roll_call = now + ROLL_CALL;
            seat.vacate_abandoned();
        }
        for (index, call) in self.calls.iter_mut().enumerate() {
            if let Some(call) = call {
                let pulse = seat.layout.header(Line::at(index).other).pulse.get();
                call.silence = match core::mem::replace(&mut call.pulse, pulse) == pulse {
                    true => call.silence + elapsed,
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
    type Line = Line;

    const NAME: &'static str = "ivshmem";
    // In the region, a window would be open to every party, whatever its key and rights.
    const HAS_WINDOWS: bool = false;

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

    fn dial(&mut self, remote: &Address, link: Link) -> Result<Option<Line>> {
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
        let line = Line { other, role };
        if self.calls[line.index()].is_some() || self.seat.is_in_use(other, role) {
            return Ok(None);
        }
        let number = self.platform.random()? | 1;
        Ok(Some(self.open(line, link, number, peer)))
    }

    fn pick_up(&mut self, link: Link) -> Option<Line> {
        let (line, number, peer) = self.seat.others().find_map(|other| self.ringing(other))?;
        Some(self.open(line, link, number, peer))
    }

    fn hang_up(&mut self, line: Line) {
        if let Some(call) = self.calls[line.index()].take()
            && self.seat.is_ours()
        {
            let (ours, _) = self.seat.ends(line.other, line.role);
            ours.closed.set(call.number);
        }
    }

    fn post(&mut self, line: &Line, greeting: Option<&Greeting>, handles: &[u64]) -> Result<bool> {
        // Without windows and wake-ups, each side's greeting is its only letter.
        let (Some(call), Some(greeting)) = (&self.calls[line.index()], greeting) else {
            return Err(ErrorKind::Unsupported.into());
        };
        let (ours, _) = self.seat.ends(line.other, line.role);
        let text: [u64; Greeting::LEN / 8] = zerocopy::transmute!(*greeting);
        let words = (ours.greeting.iter().zip(&text)).chain(ours.enclosed.iter().zip(handles));
        words.for_each(|(word, value)| word.set(*value));
        ours.posted.set(call.number);
        Ok(true)
    }

    fn collect(&mut self, line: &Line) -> Result<Option<Letter<Block>>> {
        let call = self.calls[line.index()].ok_or(ErrorKind::Closed)?;
        // Looked for first, so that a letter which came before the end is not missed.
        let end = self.end_of(line, &call);
        if !self.has_letter(line, &call) {
            return end.map_or(Ok(None), Err);
        }
        self.calls[line.index()] = Some(Call {
            collected: true,
            ..call
        });
        let (_, theirs) = self.seat.ends(line.other, line.role);
        let text = theirs.greeting.each_ref().map(|word| word.get());
        let handles = theirs.enclosed.iter().map(|handle| handle.get());
        Ok(Some(Letter {
            greeting: Greeting::parse(text.as_bytes()),
            enclosed: (handles.take_while(|handle| *handle != 0))
                .map(|handle| self.seat.adopt(line.other, handle))
                .collect(),
        }))
    }

    fn news(&mut self, lines: &mut heapless::Vec<Link, 64>) -> bool {
        self.take_pulses();
        let with_news = self.calls.iter().enumerate().filter_map(|(index, call)| {
            let (line, call) = (Line::at(index), call.as_ref()?);
            let has_news = self.has_letter(&line, call) || self.end_of(&line, call).is_some();
            has_news.then_some(call.link)
        });
        lines.extend(with_news.take(lines.capacity() - lines.len()));
        (self.seat.others()).any(|other| self.ringing(other).is_some())
    }
}
