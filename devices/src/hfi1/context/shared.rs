//! A context that several endpoints share, in one process or in many.
//!
//! The card knows nothing of that. So they take turns: whoever holds the lock owns the send ring and
//! the receive queue, goes on from the positions on the board, and sorts what has arrived into
//! everyone's inboxes. No one waits for the lock for long, or holds it while a message is matched.
//!
//! A freeze raises an event for every subcontext, and each can clear only its own. After a recovery
//! the others' are stale. So everyone goes by the events of the *witnesses*: the one who recovered,
//! and those who have cleared their event since.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use tagwire_core::datagram::{Fault, Packet};
use tagwire_core::memory::try_box;
use tagwire_core::mmio::{Dma, ReadOnly, Region};
use tagwire_core::{Instant, Result, error};

use super::board::Board;
use super::suspicion::Suspicion;
use super::{BATCH, Context, Events, State, pop};
use crate::hfi1::packet::{Party, Template};

/// How often a send tries for the lock. A turn is short, and giving up costs the caller a timer.
const SEND_TRIES: usize = 256;
/// Another's turn may move our packet out of the queue before the kernel has woken us for it.
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// The states that hold for all who share a context, by their numbers on the board.
const STATES: [State; 5] = [
    State::Running,
    State::Halted,
    State::Frozen,
    State::Unsure,
    State::Dead,
];

/// How a lock came to be ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// It was free.
    Free,
    /// Its holder died.
    Abandoned,
}

/// A lock among processes that survives the death of its holder.
pub trait Lock: Send {
    /// Takes it, unless someone else has it.
    fn try_lock(&self) -> Option<Turn>;

    /// Gives it back, on the thread that took it.
    fn unlock(&self);
}

/// What the OS has mapped for sharing a context. All who share it get the same memory.
pub struct Sharing {
    /// Our number among them.
    pub subcontext: u8,
    /// The most that there can be.
    pub sharers: u8,
    /// Their lock.
    pub lock: Box<dyn Lock>,
    /// A page that starts as zeros.
    pub board: Region<Dma>,
    /// At least a page for each.
    pub inboxes: Region<Dma>,
    /// The event word of each, in order.
    pub events: Region<Dma, ReadOnly>,
}

pub(super) struct Shared {
    lock: Box<dyn Lock>,
    board: Board,
    events: Region<Dma, ReadOnly>,
    us: usize,
}

impl Shared {
    /// Our part of a receive queue of so many bytes.
    pub fn part_of(&self, queue: usize) -> usize {
        (queue / self.board.sharers).min(self.board.inbox_len / 2)
    }

    /// [`Events::FROZEN`], if there has been a freeze since the last recovery.
    pub fn freeze(&self) -> Events {
        let witnesses = self.board.words().witnesses.load(Relaxed);
        let all = (0..self.board.sharers).filter(|it| witnesses >> it & 1 != 0);
        let words = all.filter_map(|it| Some(self.events.at::<u64>(8 * it)?.read()));
        words.map(Events::from_bits_truncate).collect::<Events>() & Events::FROZEN
    }

    /// We have recovered from a freeze, and cleared our event.
    pub fn note_thaw(&self) {
        self.board.words().witnesses.store(1 << self.us, Relaxed);
    }
}

impl Context {
    /// Makes it one of several that drive the same context.
    pub fn share(mut self, sharing: Sharing) -> Result<Self> {
        let Sharing {
            subcontext,
            sharers,
            lock,
            events,
            ..
        } = sharing;
        if subcontext >= sharers {
            return Err(error!(
                Protocol,
                "the card offers subcontext {subcontext} of {sharers}"
            ));
        }
        self.shared = Some(try_box(Shared {
            lock,
            board: Board::new(sharing.board, sharing.inboxes, sharers.into())?,
            events,
            us: subcontext.into(),
        })?);
        (self.subcontext, self.state) = (subcontext, State::Shared);
        self.suspicion = Suspicion::Untested;
        self.template = Template::new(&self.parts.identity, subcontext, &self.parts.path);
        Ok(self)
    }

    /// Runs `work` as if the context were ours alone, unless someone else has it.
    fn in_turn<R>(&mut self, tries: usize, work: impl FnOnce(&mut Self) -> R) -> Option<R> {
        let shared = self.shared.as_ref()?;
        let turn = (0..tries).find_map(|_| {
            shared.lock.try_lock().or_else(|| {
                core::hint::spin_loop();
                None
            })
        })?;
        let words = shared.board.words();
        self.parts.ring.resume(words.ring.0.load(Relaxed));
        self.parts.queue.resume(words.queue.0.load(Relaxed));
        self.state = STATES[usize::from(words.state.load(Relaxed)).min(STATES.len() - 1)];
        if turn == Turn::Abandoned && self.state == State::Running {
            // The ring may hold half a packet, which must be neither finished nor written again.
            self.parts.ring.spoil();
            self.state = State::Halted;
        }

        let result = work(self);

        let state = core::mem::replace(&mut self.state, State::Shared);
        let shared = self.shared.as_ref()?;
        let (words, number) = (
            shared.board.words(),
            STATES.iter().position(|it| *it == state),
        );
        // Others keep reading these, so a store that changes nothing is not free.
        for (line, position) in [
            (&words.ring.0, self.parts.ring.position()),
            (&words.queue.0, self.parts.queue.position()),
        ] {
            if line.load(Relaxed) != position {
                line.store(position, Relaxed);
            }
        }
        words.state.store(number.unwrap_or(0) as u8, Relaxed);
        shared.lock.unlock();
        Some(result)
    }

    #[inline(never)]
    pub(super) fn send_in_turn(&mut self, to: Party, packet: &Packet<'_>) -> Result<bool, Fault> {
        let send = |this: &mut Self| {
            // Another may have recovered from news that we have yet to read.
            if this.state == State::Running && (this.stale_path || !this.events().is_empty()) {
                this.state = State::Offline;
            }
            this.send(to, packet)
        };
        self.in_turn(SEND_TRIES, send).unwrap_or(Ok(false))
    }

    /// Moves a batch from the card's queue to the inboxes, during our turn.
    fn sort(&mut self) {
        let Some(Shared { board, .. }) = self.shared.as_deref() else {
            return;
        };
        let queue = &mut self.parts.queue;
        for _ in 0..BATCH {
            if !pop(queue, |from, to, packet| {
                board.post(to.into(), from, packet)
            }) {
                break;
            }
            // If we die, the next may read this entry again, but none that the card has reused.
            board.words().queue.0.store(queue.position(), Relaxed);
        }
    }

    #[inline(never)]
    pub(super) fn receive_sorted(&mut self, deliver: &mut dyn FnMut(Party, Packet<'_>)) -> bool {
        let position = |shared: &Shared| shared.board.words().queue.0.load(Relaxed);
        // Looking takes no lock, so those who only poll do not hold up those who send.
        (self.parts.queue).resume(self.shared.as_deref().map_or(0, position));
        let has_sorted = !self.parts.queue.is_empty() && self.in_turn(1, Self::sort).is_some();
        let Some(Shared { board, us, .. }) = self.shared.as_deref() else {
            return false;
        };
        let taken = (0..BATCH).take_while(|_| board.take(*us, &mut *deliver));
        taken.count() > 0 || has_sorted
    }

    pub(super) fn arm_in_turn(&mut self) -> Option<Duration> {
        self.in_turn(1, Self::arm).unwrap_or(Some(LONGEST_NAP))?;
        let Shared { board, us, .. } = self.shared.as_deref()?;
        (!board.has_mail(*us)).then_some(LONGEST_NAP)
    }

    pub(super) fn tick_in_turn(&mut self, now: Instant) {
        self.in_turn(SEND_TRIES, |this| {
            this.sort();
            this.tick(now);
            this.become_witness();
        });
    }

    fn become_witness(&mut self) {
        let is_running = matches!(self.state, State::Running | State::Offline);
        let Some(Shared { board, us, .. }) = self.shared.as_deref().filter(|_| is_running) else {
            return;
        };
        let witnesses = &board.words().witnesses;
        if witnesses.load(Relaxed) >> us & 1 != 0 {
            return;
        }
        // The event may also be new, if every witness has closed and so cleared its own.
        if self.parts.events.read() & Events::FROZEN.bits() != 0 {
            self.suspicion = Suspicion::Untested;
        }
        if self.parts.kernel.acknowledge(Events::FROZEN).is_ok() {
            witnesses.fetch_or(1 << us, Relaxed);
        }
    }
}
