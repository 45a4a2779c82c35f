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
const PATIENCE: Duration = Duration::from_secs(1);
/// A reset of the ring may throw a packet away, and leave the card's count where it was before.
const TRIES: u8 = 2;

#[derive(Clone, Copy)]
pub(super) enum Suspicion {
    None,
    Untested,
    Asked {
        at: Instant,
        /// What the card had returned by then.
        returned: usize,
        tries: u8,
    },
}

impl Context {
    /// Whether a running context has failed the test, which this takes a step further.
    pub(super) fn seems_frozen(&mut self, now: Instant) -> bool {
        let tries = match self.suspicion {
            Suspicion::None => return false,
            Suspicion::Untested => 0,
            Suspicion::Asked { returned, .. } if returned != self.parts.ring.returned() => {
                self.suspicion = Suspicion::None;
                return false;
            }
            Suspicion::Asked { at, .. } if now - at <= PATIENCE => return false,
            Suspicion::Asked { tries: TRIES, .. } => return true,
            Suspicion::Asked { tries, .. } => tries,
        };
        // With an outdated lane the packet would halt the ring.
        if !self.stale_path {
            let (us, ring) = (self.party(), &mut self.parts.ring);
            self.suspicion = Suspicion::Asked {
                at: now,
                returned: ring.returned(),
                tries: tries + 1,
            };
            // A ring that is full has asked already.
            _ = ring.send_block(|_| self.template.block(us, &Inline::VOID, 0, true));
        }
        false
    }
}
