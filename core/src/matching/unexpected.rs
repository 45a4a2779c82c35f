//! Messages that wait for a receive.

use alloc::vec::Vec;

use super::buckets::Buckets;
use super::{Pattern, SHORT, Shape};
use crate::envelope::Key;
use crate::slab::{List, Slab};
use crate::{Peer, Result};

/// MPI uses at most six shapes. Past this many, the one that was used longest ago makes room.
const MAX_VIEWS: usize = 8;

struct Node<T> {
    key: Key,
    source: Peer,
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
    views: Vec<View>,
    /// Counts arrivals and searches, to put each in order.
    clock: u64,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::default(),
            arrivals: List::default(),
            views: Vec::new(),
            clock: 0,
        }
    }
}

impl<T> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn first(&self) -> Option<u32> {
        self.arrivals.first()
    }

    pub fn get(&self, entry: u32) -> &T {
        &self.nodes[entry].message
    }

    pub fn push(&mut self, key: Key, source: Peer, message: T) -> Result<()> {
        self.clock += 1;
        let entry = self.nodes.insert(Node {
            key,
            source,
            order: self.clock,
            message,
        })?;
        self.arrivals.push(&mut self.nodes, entry);
        for view in &mut self.views {
            view.frontier.get_or_insert(entry);
        }
        Ok(())
    }

    /// The entry of the oldest message that `pattern` takes.
    pub fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        let nodes = &self.nodes;
        let matches = |entry: &u32| pattern.matches(nodes[*entry].key, nodes[*entry].source);
        let shape = pattern.shape();
        let at = match self.views.iter().position(|view| view.shape == shape) {
            Some(at) => at,
            None => {
                let near = self.arrivals.iter(nodes).take(SHORT).find(matches);
                if near.is_some() || nodes.len() <= SHORT {
                    return near;
                }
                if self.views.try_reserve(1).is_err() {
                    return self.arrivals.iter(nodes).find(matches);
                }
                add_view(&mut self.views, shape, self.arrivals.first())
            }
        };
        self.clock += 1;
        let view = &mut self.views[at];
        view.last_search = self.clock;
        let of = |entry: u32| shape.pattern(nodes[entry].key, nodes[entry].source);
        if let Some(entry) = view.hashed.first(pattern, of) {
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
        let node = self.nodes.get(entry)?;
        for view in &mut self.views {
            if view.frontier == Some(entry) {
                view.frontier = self.nodes.next(entry);
            } else if view
                .frontier
                .is_none_or(|first| node.order < self.nodes[first].order)
            {
                view.hashed.remove(entry);
            }
        }
        self.arrivals.unlink(&mut self.nodes, entry);
        Some(self.nodes.remove(entry)?.message)
    }
}

fn add_view(views: &mut Vec<View>, shape: Shape, frontier: Option<u32>) -> usize {
    if views.len() == MAX_VIEWS {
        let stalest = (0..MAX_VIEWS).min_by_key(|at| views[*at].last_search);
        views.swap_remove(stalest.unwrap_or(0));
    }
    views.push(View {
        shape,
        hashed: Buckets::default(),
        frontier,
        last_search: 0,
    });
    views.len() - 1
}
