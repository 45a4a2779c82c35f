//! Which members share a host, and the subsets of a group that an algorithm runs on.

use alloc::vec::Vec;

use hashbrown::HashMap;

use crate::Result;
use crate::memory::try_push;

/// Where the part of each index starts in a buffer. The index after the last gives the end.
pub(super) type Layout<'a> = &'a (dyn Fn(usize) -> usize + Sync);

/// Some members of a group, numbered from 0.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    /// `None` for the whole group.
    ranks: Option<&'a [usize]>,
    /// An index, and the rank that takes its place.
    stand_in: Option<(usize, usize)>,
    pub len: usize,
    pub me: usize,
}

impl Team<'_> {
    #[inline]
    pub fn whole(len: usize, me: usize) -> Self {
        Self {
            ranks: None,
            stand_in: None,
            len,
            me,
        }
    }

    /// The rank in the group of the member with this index.
    #[inline]
    pub fn rank(&self, index: usize) -> usize {
        match (self.ranks, self.stand_in) {
            (None, _) => index,
            (_, Some((replaced, rank))) if replaced == index => rank,
            (Some(ranks), _) => ranks[index],
        }
    }

    /// How often 1 must be doubled to reach its size.
    #[inline]
    pub fn levels(&self) -> u32 {
        self.len.next_power_of_two().ilog2()
    }

    /// The index that is `distance` after ours, round the ring.
    #[inline]
    pub fn ahead(&self, distance: usize) -> usize {
        let index = self.me + distance;
        index.checked_sub(self.len).unwrap_or(index)
    }

    #[inline]
    pub fn behind(&self, distance: usize) -> usize {
        self.ahead(self.len - distance)
    }
}

/// A group in two layers, so that only one member of each host uses the network.
pub(super) struct Layers<'a> {
    /// The members on our host, and the index of the one that speaks for them.
    pub local: Team<'a>,
    pub speaker: usize,
    /// The speakers, if we are one, and the index of the root among them.
    pub across: Option<Team<'a>>,
    pub root: usize,
}

pub(super) struct Hosts {
    /// For each rank, the number of its host. Hosts are in the order of their first ranks.
    host_of: Vec<usize>,
    first_ranks: Vec<usize>,
    local: Vec<usize>,
    own: usize,
    /// Whether each host has one run of ranks, so that working by host keeps their order.
    are_runs: bool,
}

impl Hosts {
    /// `names` has each rank's host. A rank whose host is 0, which is unknown, counts as alone.
    pub fn new(names: impl Iterator<Item = u32>, own: usize) -> Result<Self> {
        let (mut host_of, mut first_ranks) = (Vec::new(), Vec::new());
        let mut numbers = HashMap::with_hasher(Spread::default());
        for (rank, name) in names.enumerate() {
            numbers.try_reserve(1)?;
            let host = match name {
                0 => first_ranks.len(),
                name => *numbers.entry(name).or_insert(first_ranks.len()),
            };
            if host == first_ranks.len() {
                try_push(&mut first_ranks, rank)?;
            }
            try_push(&mut host_of, host)?;
        }
        let mut local = Vec::new();
        for rank in (0..host_of.len()).filter(|rank| host_of[*rank] == host_of[own]) {
            try_push(&mut local, rank)?;
        }
        Ok(Self {
            are_runs: host_of.is_sorted(),
            host_of,
            first_ranks,
            local,
            own,
        })
    }

    /// A name for the host of this rank, for a group that is made from this one.
    pub fn name(&self, rank: usize) -> u32 {
        self.host_of[rank] as u32 + 1
    }

    /// The ranks on our host.
    pub fn local(&self) -> &[usize] {
        &self.local
    }

    pub fn is_one(&self) -> bool {
        self.first_ranks.len() == 1
    }

    /// False if layers would gain nothing, or would change an order that `must_keep_order`.
    #[inline]
    pub fn has_layers(&self, must_keep_order: bool) -> bool {
        (2..self.host_of.len()).contains(&self.first_ranks.len())
            && (self.are_runs || !must_keep_order)
    }

    #[inline]
    pub fn layers(&self, root: usize, must_keep_order: bool) -> Option<Layers<'_>> {
        (self.has_layers(must_keep_order)).then(|| self.layers_under(root))
    }

    /// The root speaks for its host, and the first rank for any other.
    fn layers_under(&self, root: usize) -> Layers<'_> {
        let index_of = |rank| self.local.binary_search(&rank).unwrap_or(0);
        let local = Team {
            ranks: Some(&self.local),
            ..Team::whole(self.local.len(), index_of(self.own))
        };
        let across = Team {
            ranks: Some(&self.first_ranks),
            stand_in: Some((self.host_of[root], root)),
            len: self.first_ranks.len(),
            me: self.host_of[self.own],
        };
        let speaker = index_of(root);
        Layers {
            across: (local.me == speaker).then_some(across),
            local,
            speaker,
            root: self.host_of[root],
        }
    }
}

type Spread = core::hash::BuildHasherDefault<siphasher::sip::SipHasher13>;
