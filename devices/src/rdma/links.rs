//! The table of links, by their own numbers and by those of their queue pairs.

use hashbrown::HashTable;
use tagwire_core::device::Link;
use tagwire_core::handshake::Greeting;
use tagwire_core::slab::{List, Slab};
use tagwire_core::{Address, Instant, Peer, Result};

use super::Adapter;
use super::channel::Channel;

pub(super) enum State {
    /// We called, and the greetings are not over.
    Calling {
        peer: Peer,
        remote: Address,
        request: Greeting,
    },
    /// We were called. The endpoint does not know of the link yet.
    Answering {
        until: Instant,
    },
    Open(Peer),
    /// Reported as lost, and waiting for `disconnect`.
    Lost,
    /// The endpoint has done with it, and the card is sending the rest.
    Leaving {
        said: bool,
    },
}

pub(super) struct Entry<A: Adapter> {
    pub state: State,
    pub channel: Channel<A>,
    /// Whether the pair may send.
    pub connected: bool,
    /// A greeting that must go before anything else.
    pub unsent: Option<Greeting>,
    /// The transfers that have pieces left to post.
    pub waiting: List,
}

pub(super) struct Links<A: Adapter> {
    pub all: Slab<Entry<A>>,
    by_pair: HashTable<(u32, Link)>,
}

impl<A: Adapter> Default for Links<A> {
    fn default() -> Self {
        Self {
            all: Slab::default(),
            by_pair: HashTable::new(),
        }
    }
}

/// Our own card chooses the numbers, so they need no defence against collisions.
#[inline]
fn hash(pair: u32) -> u64 {
    u64::from(pair).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl<A: Adapter> Links<A> {
    /// Adds a link, and calls `make` only once nothing else can fail.
    pub fn add(&mut self, state: State, make: impl FnOnce() -> Result<Channel<A>>) -> Result<Link> {
        self.all.reserve()?;
        self.by_pair.try_reserve(1, |it| hash(it.0))?;
        let channel = make()?;
        let pair = channel.number();
        let link = self.all.insert(Entry {
            state,
            channel,
            connected: false,
            unsent: None,
            waiting: List::default(),
        })?;
        (self.by_pair).insert_unique(hash(pair), (pair, link), |it| hash(it.0));
        Ok(link)
    }

    pub fn remove(&mut self, link: Link) -> Option<Entry<A>> {
        let entry = self.all.remove(link)?;
        let pair = entry.channel.number();
        if let Ok(found) = self.by_pair.find_entry(hash(pair), |it| it.0 == pair) {
            found.remove();
        }
        Some(entry)
    }

    #[inline]
    pub fn of_pair(&self, pair: u32) -> Option<Link> {
        Some(self.by_pair.find(hash(pair), |it| it.0 == pair)?.1)
    }

    /// The link, if it may carry the stream.
    #[inline]
    pub fn open(&mut self, link: Link) -> Option<&mut Entry<A>> {
        let entry = self.all.get_mut(link)?;
        (matches!(entry.state, State::Open(_)) && entry.unsent.is_none()).then_some(entry)
    }
}
