//! Receives that wait for a message.

use alloc::vec::Vec;

use super::buckets::Buckets;
use super::{Pattern, SHORT, Shape};
use crate::envelope::Key;
use crate::slab::{List, Slab};
use crate::{Peer, Result};

struct Node {
    pattern: Pattern,
    /// Its rank in age among the hashed entries, from 1; 0 while it is on the list.
    order: u64,
    op: u32,
}

/// Every hashed entry is older than every entry on the list.
#[derive(Default)]
pub(crate) struct Posted {
    nodes: Slab<Node>,
    recent: List,
    hashed: Buckets,
    /// The shapes among the hashed entries, and how many have each.
    shapes: Vec<(Shape, u32)>,
    last_order: u64,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Adds a receive and returns its entry.
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, op: u32) -> Result<u32> {
        let entry = self.nodes.insert_with(|| Node {
            pattern,
            order: 0,
            op,
        })?;
        self.recent.push(&mut self.nodes, entry);
        Ok(entry)
    }

    /// The entry and the operation of the oldest receive that takes this message.
    #[inline(always)]
    pub fn find(&mut self, key: Key, source: Peer) -> Option<(u32, u32)> {
        if self.shapes.is_empty() {
            let head = self.recent.first()?;
            let node = &self.nodes[head];
            if node.pattern.matches(key, source) {
                return Some((head, node.op));
            }
        }
        self.search(key, source)
            .map(|entry| (entry, self.nodes[entry].op))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn remove(&mut self, entry: u32) {
        if self.nodes[entry].order == 0 {
            self.recent.unlink(&mut self.nodes, entry);
        } else {
            self.unhash(entry);
        }
        self.nodes.delete(entry);
    }

    fn search(&mut self, key: Key, source: Peer) -> Option<u32> {
        let nodes = &self.nodes;
        let mut oldest: Option<u32> = None;
        for (shape, _) in &self.shapes {
            let pattern = shape.pattern(key, source);
            if let Some(head) = self.hashed.first(&pattern, |entry| nodes[entry].pattern)
                && oldest.is_none_or(|oldest| nodes[head].order < nodes[oldest].order)
            {
                oldest = Some(head);
            }
        }
        oldest.or_else(|| self.walk(key, source))
    }

    /// Searches the list, and hashes what it had to pass if that was much.
    fn walk(&mut self, key: Key, source: Peer) -> Option<u32> {
        let nodes = &self.nodes;
        let mut walked = 0;
        let found = self.recent.iter(nodes).find(|entry| {
            walked += 1;
            nodes[*entry].pattern.matches(key, source)
        });
        if walked > SHORT {
            // Without memory for the table, the entries just stay on the list.
            while self.recent.first() != found && self.hash_oldest().is_ok() {}
        }
        found
    }

    #[inline(always)]
    fn hash_oldest(&mut self) -> Result<()> {
        let Some(entry) = self.recent.first() else {
            return Ok(());
        };
        self.shapes.try_reserve(1)?;
        self.hashed.push(entry, |entry| self.nodes[entry].pattern)?;
        self.recent.unlink(&mut self.nodes, entry);
        self.last_order += 1;
        let node = &mut self.nodes[entry];
        node.order = self.last_order;
        match self
            .shapes
            .iter_mut()
            .find(|(shape, _)| *shape == node.pattern.shape())
        {
            Some((_, count)) => *count += 1,
            None => self.shapes.push((node.pattern.shape(), 1)),
        }
        Ok(())
    }

    fn unhash(&mut self, entry: u32) {
        let pattern = &self.nodes[entry].pattern;
        self.hashed.remove(entry);
        if let Some(at) = self
            .shapes
            .iter()
            .position(|(shape, _)| *shape == pattern.shape())
        {
            self.shapes[at].1 -= 1;
            if self.shapes[at].1 == 0 {
                self.shapes.swap_remove(at);
            }
        }
    }
}
