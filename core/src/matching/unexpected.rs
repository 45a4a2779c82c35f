//! Messages that wait for a receive.
//!
//! They lie in one list, in the order of arrival. A search that has to walk past more than a few
//! makes a view for its shape, which hashes each message that it passes, once.

use alloc::vec::Vec;

use super::buckets::Buckets;
use super::pattern::{Pattern, Shape};
use crate::envelope::Key;
use crate::slab::{List, Slab};
use crate::{Peer, Result};

/// How many messages a search walks before hashing is cheaper.
const SHORT: usize = 8;
/// Each view takes memory for every message. MPI uses at most six shapes; past this many, the one
/// that was used longest ago makes room.
const MOST_VIEWS: usize = 256;

/// The record of a message, as matching sees it.
pub(crate) trait UnexpectedNode {
    fn key_and_source(&self) -> (Key, Peer);
}

struct Node<T> {
    order: u64,
    message: T,
}

/// The older messages, as receives of one shape see them.
struct View {
    shape: Shape,
    hashed: Buckets,
    /// The oldest message that is not hashed; all later ones are not either.
    frontier: Option<u32>,
    last_search: u64,
}

pub(crate) struct Unexpected<T> {
    nodes: Slab<Node<T>>,
    arrivals: List,
    /// The first `views_in_use` are kept up to date. The others are empty, and wait for reuse.
    views: Vec<View>,
    views_in_use: usize,
    /// Counts arrivals and searches, to put each in order.
    clock: u64,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::default(),
            arrivals: List::default(),
            views: Vec::new(),
            views_in_use: 0,
            clock: 0,
        }
    }
}

impl<T: UnexpectedNode> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    #[inline(always)]
    pub fn first(&self) -> Option<u32> {
        self.arrivals.first()
    }

    #[inline(always)]
    pub fn get(&self, entry: u32) -> &T {
        &self.nodes[entry].message
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.arrivals.iter(&self.nodes).map(|entry| self.get(entry))
    }

    /// Builds a message in its place, and returns it there.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn push(&mut self, make: impl FnOnce() -> T) -> Result<&mut T> {
        self.clock += 1;
        let order = self.clock;
        let entry = self.nodes.insert_with(|| Node {
            order,
            message: make(),
        })?;
        self.arrivals.push(&mut self.nodes, entry);
        if self.views_in_use > 0 {
            for view in self.views.iter_mut().take(self.views_in_use) {
                view.frontier.get_or_insert(entry);
            }
        }
        Ok(&mut self.nodes[entry].message)
    }

    /// The place in the order of arrival of a message that waits.
    pub fn order_of(&self, entry: u32) -> u64 {
        self.nodes[entry].order
    }

    /// The same for one that arrives now, and does not wait.
    pub fn next_order(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// It changes whenever a message is kept.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// Puts a message back in its place in the order of arrival.
    pub fn restore(&mut self, order: u64, message: T) -> Result<()> {
        let entry = self.nodes.insert(Node { order, message })?;
        let is_later = |other: &u32| self.nodes[*other].order > order;
        let next = self.arrivals.iter(&self.nodes).find(is_later);
        match next {
            Some(next) => self.arrivals.insert_before(&mut self.nodes, entry, next),
            None => self.arrivals.push(&mut self.nodes, entry),
        }
        self.drop_views();
        Ok(())
    }

    /// The entry of the oldest message that `is_it` picks, by a walk through them all.
    pub fn position(&self, is_it: impl Fn(&T) -> bool) -> Option<u32> {
        self.arrivals
            .find(&self.nodes, |it| Some(is_it(&it.message)))
    }

    /// The entry of the oldest message of all, if `pattern` takes it.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn first_if(&self, pattern: &Pattern) -> Option<u32> {
        let first = self.arrivals.first()?;
        let (key, source) = self.get(first).key_and_source();
        pattern.matches(key, source).then_some(first)
    }

    /// The entry of the oldest message that `pattern` takes.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.is_empty() {
            return None;
        }
        match self.first_if(pattern) {
            None => self.search(*pattern),
            first => first,
        }
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Option<u32> {
        let (nodes, shape) = (&self.nodes, pattern.shape());
        let of = |entry: u32| {
            let (key, source) = nodes[entry].message.key_and_source();
            shape.pattern(key, source)
        };
        let matches = |entry: &u32| {
            let (key, source) = nodes[*entry].message.key_and_source();
            pattern.matches(key, source)
        };
        let in_use = &self.views[..self.views_in_use];
        let place = match in_use.iter().position(|view| view.shape == shape) {
            Some(place) => place,
            None => {
                let near = self.arrivals.iter(nodes).take(SHORT).find(matches);
                if near.is_some() || nodes.len() <= SHORT {
                    return near;
                }
                let frontier = self.arrivals.first();
                match open_view(&mut self.views, &mut self.views_in_use, shape, frontier) {
                    Some(place) => place,
                    None => return self.arrivals.iter(nodes).find(matches),
                }
            }
        };
        self.clock += 1;
        let view = &mut self.views[place];
        view.last_search = self.clock;
        if let Some(entry) = view.hashed.first(&pattern, of) {
            return Some(entry);
        }
        while let Some(entry) = view.frontier.filter(|entry| !matches(entry)) {
            if view.hashed.push(entry, of).is_err() {
                return nodes.onward(Some(entry)).find(matches);
            }
            view.frontier = nodes.next(entry);
        }
        view.frontier
    }

    pub fn remove(&mut self, entry: u32) -> Option<T> {
        self.unlink(entry);
        Some(self.nodes.remove(entry)?.message)
    }

    /// Like [`remove`](Self::remove), but drops the message where it lies.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn delete(&mut self, entry: u32) {
        self.unlink(entry);
        self.nodes.delete(entry);
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn unlink(&mut self, entry: u32) {
        if self.views_in_use > 0 {
            self.unhash(entry);
        }
        self.arrivals.unlink(&mut self.nodes, entry);
    }

    #[inline(never)]
    fn unhash(&mut self, entry: u32) {
        let nodes = &self.nodes;
        for view in &mut self.views[..self.views_in_use] {
            match view.frontier {
                Some(first) if first == entry => view.frontier = nodes.next(entry),
                Some(first) if nodes[first].order < nodes[entry].order => {}
                _ => view.hashed.remove(entry),
            }
        }
        if nodes.len() == 1 {
            self.views_in_use = 0;
        }
    }

    pub fn is_oversized(&self) -> bool {
        self.nodes.is_oversized()
    }

    /// Gives back the memory of a burst.
    pub fn trim(&mut self) {
        if self.is_oversized() {
            self.nodes.trim();
            self.drop_views();
        }
    }

    /// A view is made again by the next search that needs it.
    fn drop_views(&mut self) {
        self.views = Vec::new();
        self.views_in_use = 0;
    }
}

/// Returns the place of a new view, or `None` if there is no memory for it.
fn open_view(
    views: &mut Vec<View>,
    in_use: &mut usize,
    shape: Shape,
    frontier: Option<u32>,
) -> Option<usize> {
    let view = |hashed| View {
        shape,
        hashed,
        frontier,
        last_search: 0,
    };
    if *in_use == MOST_VIEWS {
        let stalest = (0..MOST_VIEWS).min_by_key(|place| views[*place].last_search)?;
        views[stalest] = view(Buckets::default());
        return Some(stalest);
    }
    match views.get_mut(*in_use) {
        Some(spare) => *spare = view(core::mem::take(&mut spare.hashed)),
        None => crate::memory::try_push(views, view(Buckets::default())).ok()?,
    }
    *in_use += 1;
    Some(*in_use - 1)
}
