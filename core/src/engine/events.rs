//! News of peers that come and go.

use alloc::collections::VecDeque;

use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{Error, ErrorKind, Peer};

/// A change in the connection to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A link has opened, whichever side asked for it.
    Connected(Peer),
    /// One side has closed its endpoint, or ended the link on purpose.
    Closed(Peer),
    /// The peer has died or cannot be reached. On one host, that includes a peer which has sent a
    /// short message and closed before its link was open.
    Lost(Peer, Error),
}

impl PeerEvent {
    /// The peer that it is about.
    pub fn peer(&self) -> Peer {
        match self {
            Self::Connected(peer) | Self::Closed(peer) | Self::Lost(peer, _) => *peer,
        }
    }

    pub(super) fn of_end(peer: Peer, cause: Error) -> Self {
        match cause.kind() {
            ErrorKind::Closed => Self::Closed(peer),
            _ => Self::Lost(peer, cause),
        }
    }
}

/// The events that are unread. There are none until the caller asks, since it may never read them.
#[derive(Default)]
pub(super) struct Events {
    is_on: bool,
    unread: VecDeque<PeerEvent>,
}

impl Events {
    /// Returns false if they were on already.
    pub fn turn_on(&mut self) -> bool {
        !core::mem::replace(&mut self.is_on, true)
    }

    pub fn push(&mut self, event: impl FnOnce() -> PeerEvent) {
        if HAS_ROOM_FOR_CODE && self.is_on {
            match self.unread.try_reserve(1) {
                Ok(()) => self.unread.push_back(event()),
                Err(_) => crate::warn!("there is no memory to report {:?}", event()),
            }
        }
    }

    pub fn pop(&mut self) -> Option<PeerEvent> {
        self.unread.pop_front()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &PeerEvent> {
        let count = if HAS_ROOM_FOR_CODE { usize::MAX } else { 0 };
        self.unread.iter().take(count)
    }
}
