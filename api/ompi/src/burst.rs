//! Nonblocking sends that follow each other so closely that they can share a system call.
//!
//! MPI has no word for "more follows", so it is guessed. A send that waits for the next is not
//! complete. It leaves with its batch, at the next poll, or by the courier if no poll comes.

use std::time::{Duration, Instant};

use tagwire::Peer;
use tagwire::raw::{Engine, Flags};

use crate::abi::SHORT_LEN;

/// The devices on which each send takes a system call.
const COSTLY: [&str; 3] = ["tcp", "udp", "xdp"];
/// So many sends to one peer, with no poll between them, leave at once in any case.
const PROMPT_SENDS: u32 = 4;
/// A program that takes longer between two sends has other work, which they should overlap.
const LONGEST_GAP: Duration = Duration::from_micros(10);
/// A batch leaves at either of these.
const BATCH_SENDS: u32 = 32;
const BATCH_BYTES: usize = 256 << 10;
/// A longer send waits for its receive, and adds only its envelope to a batch.
const LONGEST_EAGER: usize = 128 << 10;
/// The courier stays for this long after a batch, since calling it costs more than one saves.
const COURIER_STAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Burst {
    peer: Option<Peer>,
    /// How many sends it has had since the last poll.
    sends: u32,
    /// The sends that wait, and their bytes.
    held: u32,
    held_bytes: usize,
    /// When the call of the last send ended, if the next may wait.
    last_send: Option<Instant>,
    last_batch: Option<Instant>,
}

impl Burst {
    /// Whether a send of `len` bytes to `peer` should join a batch.
    #[inline]
    pub fn takes(&self, peer: Peer, len: usize, engine: &Engine) -> bool {
        let held_bytes = if self.held > 0 { self.held_bytes } else { 0 };
        self.sends >= PROMPT_SENDS
            && self.peer == Some(peer)
            && self.last_send.is_some_and(|it| it.elapsed() < LONGEST_GAP)
            // Outside a batch, a short send that cannot leave is copied, and waits for no one.
            && (len > SHORT_LEN || engine.has_credit_for(peer, self.held + 1, held_bytes + len))
    }

    /// Sends what waits, and ends the burst, ahead of a send that it does not take.
    #[inline]
    pub fn flush(&mut self, engine: &mut Engine) {
        if self.last_send.take().is_some() {
            self.sends = 0;
        }
        if std::mem::take(&mut self.held) > 0 {
            engine.end_batch();
        }
    }

    /// Adds a send that it [takes](Self::takes) to the batch, and returns its flags.
    pub fn hold(&mut self, len: usize) -> Flags {
        if self.held == 0 {
            (self.held_bytes, self.last_batch) = (0, self.last_send);
        }
        self.held += 1;
        self.held_bytes += if len <= LONGEST_EAGER { len } else { 0 };
        if self.held < BATCH_SENDS && self.held_bytes < BATCH_BYTES {
            return Flags::MORE;
        }
        self.held = 0;
        Flags::empty()
    }

    /// Counts a send that has been posted.
    #[inline]
    pub fn count(&mut self, peer: Peer, engine: &Engine) {
        if self.peer.replace(peer) != Some(peer) {
            self.sends = 0;
        }
        self.sends = self.sends.saturating_add(1);
        let may_gather = match self.sends {
            ..PROMPT_SENDS => false,
            PROMPT_SENDS => engine
                .device_of(peer)
                .is_some_and(|it| COSTLY.contains(&it)),
            _ => self.last_send.is_some(),
        };
        self.last_send = may_gather.then(Instant::now);
    }

    /// Notes a poll, which sends all that waits.
    #[inline(always)]
    pub fn end(&mut self) {
        (self.sends, self.held) = (0, 0);
    }

    pub fn needs_courier(&self) -> bool {
        let is_recent = |then: Instant| then.elapsed() < COURIER_STAY;
        self.held > 0 || self.last_batch.is_some_and(is_recent)
    }
}
