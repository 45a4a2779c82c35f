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
//! | connecting, open | `disconnect`, if the pair works and its end alone is not what stops a transfer | closing |
//! | connecting, open | any other `disconnect` | removed |
//! | accepting, closing | any failure, or silence | removed |
//! | closing | the peer's card has our last message | removed |

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use hashbrown::HashTable;
use tagwire_core::device::Link;
use tagwire_core::handshake::{Callee, Caller, Greeting};
use tagwire_core::hash::fold;
use tagwire_core::link::{LinkTable, Silence};
use tagwire_core::memory::try_box;
use tagwire_core::slab::List;
use tagwire_core::{Peer, Result};

use super::Adapter;
use super::channel::Channel;
use super::direct::Exposures;
use super::note::Note;
use super::regions::PeerRegions;
use super::side::Side;

/// The most cards of a device.
pub(super) const RAILS: usize = 2;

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
    pub exposures: Exposures,
    pub extras: Option<Box<Extras<A>>>,
}

/// What only a link that uses notes needs.
pub(super) struct Extras<A: Adapter> {
    /// Those that have yet to leave. No more of the stream does before them.
    pub notes: VecDeque<Note>,
    /// The side pairs that we asked for, on each rail.
    pub ours: [Option<Side<A>>; RAILS],
    pub is_refused: [bool; RAILS],
    /// Those that the peer asked for.
    pub theirs: [Option<Side<A>>; RAILS],
    pub regions: PeerRegions,
    /// The ticket of an atomic that waits for the peer's answers.
    pub parked: Option<u64>,
}

impl<A: Adapter> Entry<A> {
    /// Its extras, unless the peer takes no notes or there is no memory for them.
    pub fn extras(&mut self) -> Option<&mut Extras<A>> {
        if self.extras.is_none() && self.channel.peer_takes_notes() {
            let extras = Extras {
                notes: VecDeque::new(),
                ours: [None, None],
                is_refused: [false; RAILS],
                theirs: [None, None],
                regions: PeerRegions::default(),
                parked: None,
            };
            self.extras = try_box(extras).ok();
        }
        self.extras.as_deref_mut()
    }

    /// Queues a note, if that is possible.
    pub fn tell(&mut self, note: Note) -> Option<()> {
        let notes = &mut self.extras()?.notes;
        notes.try_reserve(1).ok().map(|()| notes.push_back(note))
    }

    #[inline]
    pub fn has_notes(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| !it.notes.is_empty())
    }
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

/// What a pair is listed under. Its number has 24 bits.
#[inline]
fn name(rail: usize, pair: u32) -> u32 {
    pair ^ (rail as u32) << 31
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
        self.reserve_pair()?;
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
                exposures: Exposures::default(),
                extras: None,
            },
        )?;
        self.add_pair(0, pair, link);
        Ok(link)
    }

    pub fn remove(&mut self, link: Link) -> Option<Entry<A>> {
        let entry = self.table.remove(link)?;
        self.remove_pair(0, entry.channel.number());
        Some(entry)
    }

    /// Makes sure that the next `add_pair` has room.
    pub fn reserve_pair(&mut self) -> Result<()> {
        Ok(self.by_pair.try_reserve(1, |it| hash(it.0))?)
    }

    pub fn add_pair(&mut self, rail: usize, pair: u32, link: Link) {
        let name = name(rail, pair);
        (self.by_pair).insert_unique(hash(name), (name, link), |it| hash(it.0));
    }

    pub fn remove_pair(&mut self, rail: usize, pair: u32) {
        let name = name(rail, pair);
        if let Ok(found) = self.by_pair.find_entry(hash(name), |it| it.0 == name) {
            found.remove();
        }
    }

    #[inline]
    pub fn of_pair(&self, rail: usize, pair: u32) -> Option<Link> {
        let name = name(rail, pair);
        Some(self.by_pair.find(hash(name), |it| it.0 == name)?.1)
    }

    /// The link, if it may carry the stream.
    #[inline]
    pub fn open(&mut self, link: Link) -> Option<&mut Entry<A>> {
        let (_, entry) = self.table.live(link)?;
        (matches!(entry.state, State::Open) && entry.unsent.is_none()).then_some(entry)
    }
}
