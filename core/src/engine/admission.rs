//! When the next operation of a connection may leave, given those that have left and not ended.
//!
//! One-sided operations take effect at the target in the order posted. Most do so by being applied
//! as they arrive. A long get or a direct put is deferred, so what could conflict with it waits
//! here; only long gets overlap each other.

use super::outgoing::{Outgoing, Work};
use super::post::Flags;
use super::target::PROMPT_GET;
use crate::ErrorKind;
use crate::memory::HAS_ROOM_FOR_CODE;

/// The most that a target may have to hold in replies to us. It cannot stop reading, so the bound
/// is ours to keep.
const MOST_REPLIES: usize = 512 << 10;
/// A reply's frames, or the target's record of a long operation.
const REPLY: usize = 128;

#[derive(Default)]
pub(super) struct InFlight {
    sends: u32,
    one_sided: u32,
    /// Those of `one_sided` whose records are gone, as they ended locally.
    anonymous: u32,
    /// Those of `one_sided` that a card is carrying out.
    by_card: u32,
    deferred_puts: u32,
    deferred_gets: u32,
    replies: usize,
    /// The first failure of a put that had already ended locally.
    late_error: Option<ErrorKind>,
}

fn reply_size(op: &Outgoing) -> usize {
    let at_once = op.results().filter(|_| op.len <= PROMPT_GET);
    REPLY + at_once.map_or(0, |_| op.len)
}

impl InFlight {
    /// Whether every earlier access has taken effect, so that the next may be applied in place.
    #[inline(always)]
    pub fn has_no_accesses(&self) -> bool {
        self.one_sided == 0
    }

    pub fn is_empty(&self) -> bool {
        self.sends + self.one_sided == 0
    }

    pub fn admits(&self, op: &Outgoing) -> bool {
        if op.has(Flags::FENCE) && !self.is_empty() {
            return false;
        }
        let conflicts = match op.work {
            Work::Send(_) => return true,
            Work::Flush => self.one_sided,
            Work::Get(_) if op.len > PROMPT_GET => self.deferred_puts,
            _ => self.deferred_puts + self.deferred_gets,
        };
        conflicts == 0 && self.replies < MOST_REPLIES
    }

    pub fn add(&mut self, op: &Outgoing) {
        if let Work::Send(_) = op.work {
            self.sends += 1;
            return;
        }
        self.one_sided += 1;
        self.replies += reply_size(op);
        *self.deferred(op) += u32::from(op.is_deferred);
    }

    pub fn remove(&mut self, op: &Outgoing) {
        if let Work::Send(_) = op.work {
            self.sends -= 1;
            return;
        }
        self.one_sided -= 1;
        self.replies -= reply_size(op);
        *self.deferred(op) -= u32::from(op.is_deferred);
    }

    fn deferred(&mut self, op: &Outgoing) -> &mut u32 {
        match op.work {
            Work::Get(_) => &mut self.deferred_gets,
            _ => &mut self.deferred_puts,
        }
    }

    /// Stands in for a put that ends before its answer, which a flush still waits for.
    pub fn add_anonymous(&mut self) {
        self.anonymous += 1;
        self.one_sided += 1;
        self.replies += REPLY;
    }

    /// `None` if no such put was in flight.
    pub fn remove_anonymous(&mut self, error: Option<ErrorKind>) -> Option<()> {
        self.anonymous = self.anonymous.checked_sub(1)?;
        self.one_sided -= 1;
        self.replies -= REPLY;
        self.late_error = self.late_error.or(error);
        Some(())
    }

    pub fn add_by_card(&mut self) {
        self.by_card += 1;
    }

    pub fn remove_by_card(&mut self) {
        self.by_card -= 1;
    }

    #[inline(always)]
    pub fn is_any_by_card(&self) -> bool {
        HAS_ROOM_FOR_CODE && self.by_card > 0
    }

    pub fn is_all_by_card(&self) -> bool {
        self.by_card == self.one_sided
    }

    pub fn has_late_error(&self) -> bool {
        self.late_error.is_some()
    }

    pub fn late_error(&mut self) -> &mut Option<ErrorKind> {
        &mut self.late_error
    }
}
