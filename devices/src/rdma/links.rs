//! The links, by their own numbers and by those of their queue pairs.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | | `connect` | connecting |
//! | | the connector reports a caller | accepting |
//! | connecting | the peer's acceptance | open |
//! | accepting | a proof that the endpoint accepts | open |
//! | accepting | a proof that the endpoint refuses | closing |
//! | connecting, open | any failure | the same, but reported as lost and no longer used |
//! | connecting, open | `disconnect`, if the pair works and no transfer is under way | closing |
//! | connecting, open | any other `disconnect` | removed |
//! | accepting, closing | any failure, or silence | removed |
//! | closing | the peer's card has our last message | removed |

use hashbrown::HashTable;
use tagwire_core::device::Link;
use tagwire_core::handshake::{Callee, Caller, Greeting};
use tagwire_core::hash::fold;
use tagwire_core::link::{LinkTable, Silence};
use tagwire_core::slab::List;
use tagwire_core::{Peer, Result};

use super::Adapter;
use super::channel::Channel;

pub(super) enum State {
    Connecting(Caller),
    Accepting(Callee, Silence),
    Open,
    Closing { said_goodbye: bool },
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
    pub table: LinkTable<Entry<A>>,
    by_pair: HashTable<(u32, Link)>,
}

impl<A: Adapter> Default for Links<A> {
    fn default() -> Self {
        Self {
            table: LinkTable::default(),
            by_pair: HashTable::new(),
        }
    }
}

/// Our own card chooses the numbers, so they need no defence against collisions.
#[inline]
fn hash(pair: u32) -> u64 {
    fold(pair.into(), 0)
}

impl<A: Adapter> Links<A> {
    /// Adds a link, and calls `make` only once nothing else can fail.
    pub fn add(
        &mut self,
        peer: Option<Peer>,
        state: State,
        make: impl FnOnce() -> Result<Channel<A>>,
    ) -> Result<Link> {
        self.table.reserve()?;
        self.by_pair.try_reserve(1, |it| hash(it.0))?;
        let channel = make()?;
        let pair = channel.number();
        let link = self.table.insert(
            peer,
            Entry {
                state,
                channel,
                connected: false,
                unsent: None,
                waiting: List::default(),
            },
        )?;
        (self.by_pair).insert_unique(hash(pair), (pair, link), |it| hash(it.0));
        Ok(link)
    }

    pub fn remove(&mut self, link: Link) -> Option<Entry<A>> {
        let entry = self.table.remove(link)?;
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
        let (_, entry) = self.table.live(link)?;
        (matches!(entry.state, State::Open) && entry.unsent.is_none()).then_some(entry)
    }
}
