//! Finding a freeze that left no event. A second one may come between our reset and our
//! acknowledgement of the first, and a shared context may have frozen before we joined it.
//!
//! Asking the kernel takes a second if there was none. So an empty packet first asks the card
//! for credits, and any that come back show that it runs.

use core::time::Duration;

use tagwire_core::Instant;

use super::Context;
use crate::hfi1::packet::Inline;

/// How long the card may take to return any.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) enum Suspicion {
    None,
    Untested,
    /// When we asked, and what the card had returned by then.
    Asked(Instant, usize),
}

impl Context {
    /// Whether a running context has failed the test, which this takes a step further.
    pub(super) fn seems_frozen(&mut self, now: Instant) -> bool {
        if let Suspicion::None = self.suspicion {
            return false;
        }
        let (us, ring) = (self.party(), &mut self.parts.ring);
        let (returned, outstanding) = ring.credits();
        match self.suspicion {
            Suspicion::Asked(_, before) if returned != before => self.suspicion = Suspicion::None,
            Suspicion::Asked(since, _) if outstanding > 0 => return now - since > PATIENCE,
            // With an outdated lane the packet would halt the ring.
            _ if self.stale_path => {}
            // A reset may have thrown an earlier one away. A ring that is full has asked already.
            _ => {
                _ = ring.send_block(|_| self.template.block(us, &Inline::VOID, 0, true));
                self.suspicion = Suspicion::Asked(now, returned);
            }
        }
        false
    }
}
