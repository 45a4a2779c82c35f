//! An engine's observer, and when that is due another look.

use alloc::boxed::Box;

use crate::diagnosis::Observer;
use crate::{Filter, Instant, Peer};

/// Differs whenever an operation has begun or ended, or a connection has come or gone.
pub(super) type Fingerprint = [u64; 6];

#[derive(Default)]
pub(super) struct Watch {
    pub observer: Option<Box<dyn Observer>>,
    /// No look comes sooner.
    pub next_look: Instant,
    /// When the observer wants one even if nothing changes.
    pub wanted_by: Instant,
    /// As it was at the last look.
    pub fingerprint: Fingerprint,
    /// A device has delivered something since then.
    pub has_news: bool,
    /// The last probe since then that found nothing.
    pub probed: Option<(Peer, Filter)>,
}
