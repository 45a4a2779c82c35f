//! Single-copy transfers between the private memory of two processes.
//!
//! The side that calls `transfer` owns the job and can finish it alone. It posts the job on a
//! shared board, and the side that exposed its buffer helps whenever it happens to poll.

mod board;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

pub use board::{Board, Claims, JOBS, Standing};
use tagwire_core::device::{Direction, Exposure, Sink};
use tagwire_core::memory::{Span, try_box};
use tagwire_core::slab::Slab;
use tagwire_core::{Instant, Platform, Result};
use zerocopy::IntoBytes;

use super::fabric::{CopyError, Fabric};
use super::sync::Shared;

/// A system call is not worth less, and a poll should not take longer than the most.
const LEAST_PORTION: usize = 16 << 10;
const MOST_PORTION: usize = 512 << 10;
/// How long a look at the cookie counts. No process id is reused as quickly.
const IDENTITY_LASTS: Duration = Duration::from_millis(10);

/// How to reach the peer's memory.
pub struct Reach<'a, F: Fabric> {
    pub fabric: &'a mut F,
    pub socket: &'a F::Line,
    pub platform: &'a dyn Platform,
}

/// What a step of copying came to.
#[derive(Default)]
pub struct Step {
    pub worked: bool,
    pub notify_peer: bool,
}

#[derive(Clone, Copy)]
struct Transfer {
    direction: Direction,
    local: Span,
    address: u64,
    exposure: u64,
    ticket: u64,
    /// Its place in the order of starting.
    turn: u64,
    failed: bool,
}

/// A random word in private memory. A peer that finds it there has the right process.
pub struct Cookie(Box<u64>);

impl Cookie {
    /// Draws one, and tells the writer of the segment that holds `board`.
    pub fn publish(board: &Board, platform: &dyn Platform) -> Result<Self> {
        let cookie = try_box(platform.random()?)?;
        let address = (&raw const *cookie).expose_provenance();
        board.guard.cookie.store(*cookie, Relaxed);
        board.guard.cookie_address.store(address as u64, Relaxed);
        Ok(Self(cookie))
    }
}

impl Drop for Cookie {
    fn drop(&mut self) {
        // SAFETY: the box is ours. The store is volatile since only a peer would notice it.
        unsafe { (&raw mut *self.0).write_volatile(!*self.0) };
    }
}

/// The direct transfers of one link.
pub struct Direct {
    /// Our jobs, and the guard of the peer's memory.
    outbound: Shared<Board>,
    /// The peer's jobs, and the guard of our memory.
    inbound: Shared<Board>,
    _cookie: Cookie,
    exposed: Slab<(Span, Direction)>,
    waiting: VecDeque<Transfer>,
    posted: [Option<Transfer>; JOBS],
    turns: u64,
    known_until: Instant,
    denied: bool,
    /// Whether we have seen to it that the peer may reach our memory.
    admitted: bool,
}

impl Direct {
    /// `None` if the peer allows no copies.
    pub fn new(outbound: Shared<Board>, inbound: Shared<Board>, cookie: Cookie) -> Option<Self> {
        (outbound.guard.cookie_address.load(Relaxed) != 0).then(|| Self {
            outbound,
            inbound,
            _cookie: cookie,
            exposed: Slab::default(),
            waiting: VecDeque::new(),
            posted: [None; JOBS],
            turns: 0,
            known_until: Instant(0),
            denied: false,
            admitted: false,
        })
    }

    /// Tells the peer if we can reach its memory already, so that it changes no permission.
    pub fn probe<F: Fabric>(&mut self, reach: &mut Reach<'_, F>) {
        if reach.fabric.restricts_copies() && self.identify(reach).is_ok() {
            self.outbound.guard.reachable.store(1, Relaxed);
        }
    }

    /// Lets the peer reach our memory, before the first buffer of ours that it learns of.
    pub fn admit_peer<F: Fabric>(&mut self, fabric: &mut F, socket: &F::Line) {
        if !core::mem::replace(&mut self.admitted, true)
            && self.inbound.guard.reachable.load(Relaxed) == 0
            && fabric.restricts_copies()
        {
            fabric.permit_copies(socket);
        }
    }

    pub fn expose(&mut self, buffer: Span, direction: Direction) -> Option<Exposure> {
        let index = self.exposed.insert((buffer, direction)).ok()?;
        let address = buffer.start.expose_provenance() as u64;
        let words = [address, buffer.len as u64, self.exposed.ticket(index)];
        Some(zerocopy::transmute!(words))
    }

    pub fn conceal(&mut self, fabric: &impl Fabric, exposure: &Exposure) {
        let [_, _, ticket]: [u64; 3] = zerocopy::transmute!(*exposure);
        let exposed = self.exposed.find(ticket);
        if let Some((buffer, Direction::Write)) = exposed.and_then(|at| self.exposed.remove(at)) {
            fabric.written_by_peer(buffer);
        }
    }

    /// Queues a transfer for `step`, unless it is bound to fail.
    pub fn start(
        &mut self,
        direction: Direction,
        local: Span,
        remote: &Exposure,
        ticket: u64,
    ) -> bool {
        let [address, len, exposure]: [u64; 3] = zerocopy::transmute!(*remote);
        let fits = local.len as u64 <= len.min(Claims::MOST) && address.checked_add(len).is_some();
        if self.denied || address == 0 || !fits || self.waiting.try_reserve(1).is_err() {
            return false;
        }
        self.turns += 1;
        self.waiting.push_back(Transfer {
            direction,
            local,
            address,
            exposure,
            ticket,
            turn: self.turns,
            failed: false,
        });
        true
    }

    /// Whether `step` has a use now, or will have without a notification.
    pub fn is_busy(&self) -> bool {
        self.posted.iter().any(Option::is_some) || !self.waiting.is_empty() || self.can_help()
    }

    /// Whether all that is left is to wait for the helper, who notifies us when it is done.
    pub fn can_sleep(&self) -> bool {
        let idle = |(job, claims): (&Option<Transfer>, &Claims)| match job {
            Some(_) => claims.standing() == Standing::Helped,
            None => self.waiting.is_empty(),
        };
        self.posted.iter().zip(&*self.outbound.claims).all(idle) && !self.can_help()
    }

    fn can_help(&self) -> bool {
        !self.denied
            && !self.exposed.is_empty()
            && self.inbound.claims.iter().any(Claims::wants_help)
    }

    /// Copies one portion, of our own transfers if they have any left, and reports what ended.
    pub fn step<F: Fabric>(&mut self, reach: &mut Reach<'_, F>, sink: &mut dyn Sink) -> Step {
        let mut step = Step::default();
        step.worked = self.copy_own(reach) || self.help(reach, &mut step.notify_peer);
        step.worked |= self.retire(reach.fabric, sink);
        step
    }

    /// Moves waiting transfers to the board, and returns whether the peer should hear of them.
    pub fn post(&mut self) -> bool {
        let mut bytes = 0;
        for at in 0..JOBS {
            if self.posted[at].is_none()
                && let Some(transfer) = self.waiting.pop_front()
            {
                let (job, local) = (&self.outbound.jobs[at], transfer.local);
                job.exposure.store(transfer.exposure, Relaxed);
                job.address
                    .store(local.start.expose_provenance() as u64, Relaxed);
                job.len.store(local.len as u64, Relaxed);
                self.outbound.claims[at].open(local.len);
                self.posted[at] = Some(transfer);
                bytes += local.len;
            }
        }
        bytes > LEAST_PORTION
    }

    fn copy_own<F: Fabric>(&mut self, reach: &mut Reach<'_, F>) -> bool {
        let board = self.outbound;
        let open = (self.posted.iter().enumerate())
            .filter_map(|(at, job)| Some((at, job.as_ref()?)))
            .filter(|(at, _)| board.claims[*at].standing() == Standing::Unclaimed);
        // A peer with a buffer of ours to fetch is as busy as we are, and its help would only
        // leave our bytes in its cache.
        let alone = open.clone().count() == 1 && self.exposed.is_empty();
        let Some((at, &transfer)) = open.min_by_key(|(_, transfer)| transfer.turn) else {
            return false;
        };
        let Transfer {
            direction,
            local,
            address,
            ..
        } = transfer;
        if let Some(range) = board.claims[at].take_front(|left| portion(left, alone))
            && !self.copy(reach, direction, local, address, range)
        {
            board.claims[at].close();
            self.posted[at] = Some(Transfer {
                failed: true,
                ..transfer
            });
        }
        true
    }

    fn help<F: Fabric>(&mut self, reach: &mut Reach<'_, F>, notify_peer: &mut bool) -> bool {
        if !self.can_help() {
            return false;
        }
        let board = self.inbound;
        let mut open = (0..JOBS).filter(|at| board.claims[*at].wants_help());
        let Some(at) = open.next_back() else {
            return false;
        };
        let alone = open.next().is_none();
        let Some(range) = board.claims[at].take_back(|left| portion(left, alone)) else {
            return false;
        };
        let job = &board.jobs[at];
        let (address, len) = (job.address.load(Relaxed), job.len.load(Relaxed));
        let exposed = self.exposed.find(job.exposure.load(Relaxed));
        let copied = match exposed.map(|index| self.exposed[index]) {
            Some((buffer, theirs)) if len <= buffer.len as u64 => {
                let ours = match theirs {
                    Direction::Read => Direction::Write,
                    Direction::Write => Direction::Read,
                };
                self.copy(reach, ours, buffer.take(len as usize), address, range)
            }
            _ => false,
        };
        *notify_peer = board.claims[at].finish_helping(copied);
        true
    }

    fn retire(&mut self, fabric: &impl Fabric, sink: &mut dyn Sink) -> bool {
        let mut any = false;
        for (job, claims) in self.posted.iter_mut().zip(&*self.outbound.claims) {
            let Some(transfer) = job else { continue };
            match claims.standing() {
                Standing::Unclaimed | Standing::Helped => continue,
                Standing::Spoilt if !transfer.failed => claims.start_again(transfer.local.len),
                Standing::Spoilt | Standing::Done => {
                    if transfer.direction == Direction::Read && !transfer.failed {
                        fabric.written_by_peer(transfer.local);
                    }
                    sink.transferred(transfer.ticket, !transfer.failed);
                    *job = None;
                }
            }
            any = true;
        }
        any
    }

    /// Copies `range` of two buffers, as far as it lies within `local`.
    fn copy<F: Fabric>(
        &mut self,
        reach: &mut Reach<'_, F>,
        direction: Direction,
        local: Span,
        address: u64,
        range: Range<usize>,
    ) -> bool {
        let local = local.take(range.end).skip(range.start);
        let address = address.wrapping_add(range.start as u64);
        let result = self
            .identify(reach)
            .and_then(|()| self.pass(reach, direction, local, address));
        if result == Err(CopyError::Denied) && !core::mem::replace(&mut self.denied, true) {
            log::info!("shm: a peer's memory is out of reach, so its bytes go through the ring");
        }
        result.is_ok()
    }

    fn identify<F: Fabric>(&mut self, reach: &mut Reach<'_, F>) -> Result<(), CopyError> {
        let now = reach.platform.coarse_now();
        if now < self.known_until && !self.denied {
            return Ok(());
        }
        let guard = &self.outbound.guard;
        let (address, cookie) = (
            guard.cookie_address.load(Relaxed),
            guard.cookie.load(Relaxed),
        );
        let mut found = !cookie;
        let read = self.pass(
            reach,
            Direction::Read,
            Span::of_mut(found.as_mut_bytes()),
            address,
        );
        if read.is_err() || found != cookie {
            return Err(CopyError::Denied);
        }
        self.known_until = now + IDENTITY_LASTS;
        Ok(())
    }

    fn pass<F: Fabric>(
        &self,
        reach: &mut Reach<'_, F>,
        direction: Direction,
        local: Span,
        address: u64,
    ) -> Result<(), CopyError> {
        // SAFETY: `local` is on our stack, or lies in a buffer that the caller of `expose` or
        // `transfer` vouched for in this direction.
        let copy =
            |remote: &_| unsafe { reach.fabric.copy(reach.socket, direction, local, remote) };
        let passed = self.outbound.guard.pass(address, local.len, copy);
        passed.unwrap_or(Err(CopyError::Denied))
    }

    /// Returns once the peer can no longer touch our memory. That takes at most one portion.
    pub fn end<F: Fabric>(&self, reach: &mut Reach<'_, F>) {
        self.inbound.guard.close();
        while self.inbound.guard.is_occupied() && !reach.fabric.halted(reach.socket) {
            reach.platform.yield_now();
        }
    }
}

/// How much to claim of the `left` bytes of a job. If it is `alone`, half stays for the other side.
fn portion(left: usize, alone: bool) -> usize {
    let share = if alone { left / 2 } else { left };
    share.clamp(LEAST_PORTION, MOST_PORTION)
}
