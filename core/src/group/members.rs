//! A group as one member knows it.

use alloc::vec::Vec;
use core::fmt;

use super::call::Call;
use super::channel::{Channel, Port};
use super::scratch::Room;
use super::team::Hosts;
use crate::device::Device;
use crate::hash::fold;
use crate::memory::try_push;
use crate::wire::group::Kind;
use crate::{Endpoint, Peer, Result, error};

/// Some endpoints, ranked from 0, that make collective calls together. Its messages match no
/// receive of the program or of another group.
///
/// It holds no reference to its endpoint: [`Endpoint::group`] joins the two for a call. Dropping it
/// sends nothing.
pub struct Group {
    pub(super) channel: Channel,
    pub(super) hosts: Hosts,
    pub(super) has_sought_survivors: bool,
    room: Room,
    /// The id of the endpoint whose peers these are.
    owner: u64,
    /// The id of each member, since the number of one that is removed may go to another peer.
    ids: Vec<u64>,
    /// The endpoint's count of removals when the numbers were last checked.
    removals: u64,
}

impl Group {
    /// The group of these peers, ranked in this order. One of them is the endpoint itself. It sends
    /// nothing and does not wait.
    ///
    /// Every member lists the same endpoints in the same order. A list may be used again: the
    /// second group that a member makes of it is the second that the others make, and so on.
    pub fn new<F: Device>(endpoint: &mut Endpoint<F>, members: &[Peer]) -> Result<Self> {
        let owner = endpoint.address().id();
        let (mut peers, mut names, mut list, mut rank) = (Vec::new(), Vec::new(), 0, None);
        let mut ids = Vec::new();
        for peer in members {
            let address = endpoint.peer_address(*peer)?;
            if address.id() == owner {
                rank = Some(peers.len());
            }
            list = fold(list, address.id());
            try_push(&mut peers, *peer)?;
            try_push(&mut ids, address.id())?;
            try_push(&mut names, address.host())?;
        }
        let rank = rank
            .ok_or_else(|| error!(Invalid, "the members of a group must include this endpoint"))?;
        peers.sort_unstable();
        if let Some(twice) = peers.windows(2).find(|pair| pair[0] == pair[1]) {
            let twice = twice[0];
            return Err(error!(Invalid, "{twice:?} is listed twice for the group"));
        }
        peers.copy_from_slice(members);
        let hosts = Hosts::new(names.into_iter(), rank)?;
        let id = fold(list, endpoint.count_group(list)?);
        Ok(Self::of(Channel::new(id, peers, rank), hosts, ids))
    }

    fn of(channel: Channel, hosts: Hosts, ids: Vec<u64>) -> Self {
        Self {
            owner: ids[channel.rank],
            channel,
            hosts,
            has_sought_survivors: false,
            room: Room::default(),
            ids,
            removals: 0,
        }
    }

    /// The group of these ranks, which include ours. Its id follows from theirs and from `occasion`.
    pub(super) fn subgroup(&self, ranks: &[usize], occasion: u64) -> Result<Self> {
        let own = ranks.iter().position(|rank| *rank == self.rank());
        let own = own.ok_or_else(|| {
            error!(
                PeerLost,
                "the other members of the group took this one for lost"
            )
        })?;
        let mut peers = Vec::new();
        peers.try_reserve_exact(ranks.len())?;
        peers.extend(ranks.iter().map(|rank| self.channel.peers[*rank]));
        let mut ids = Vec::new();
        ids.try_reserve_exact(ranks.len())?;
        ids.extend(ranks.iter().map(|rank| self.ids[*rank]));
        let first = fold(self.channel.id, occasion);
        let id = ranks.iter().fold(first, |id, rank| fold(id, *rank as u64));
        let hosts = Hosts::new(ranks.iter().map(|rank| self.hosts.name(*rank)), own)?;
        Ok(Self::of(Channel::new(id, peers, own), hosts, ids))
    }

    /// This member's number, from 0.
    pub fn rank(&self) -> usize {
        self.channel.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.channel.peers.len()
    }

    /// Every member, in the order of rank, for ordinary sends and receives.
    pub fn peers(&self) -> &[Peer] {
        &self.channel.peers
    }

    /// The rank of a peer, if it is a member.
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.peers().iter().position(|member| *member == peer)
    }

    /// Comes before each call.
    #[inline]
    pub(super) fn check_against<F: Device>(&mut self, endpoint: &Endpoint<F>) -> Result<()> {
        if self.owner != endpoint.address().id() {
            return Err(error!(Invalid, "this group belongs to another endpoint"));
        }
        if self.removals != endpoint.removals {
            self.mark_removed(endpoint);
        }
        Ok(())
    }

    #[cold]
    fn mark_removed<F: Device>(&mut self, endpoint: &Endpoint<F>) {
        self.removals = endpoint.removals;
        for (peer, id) in self.channel.peers.iter_mut().zip(&self.ids) {
            if !endpoint.keeps_peer(*peer, *id) {
                *peer = Peer::REMOVED;
            }
        }
    }

    /// As [`Call::begin`].
    #[inline(always)]
    pub(super) fn begin<'a, P: Port>(
        &'a mut self,
        port: &'a mut P,
        kind: Kind,
        root: usize,
        len: usize,
    ) -> Result<(Call<'a, P>, &'a mut Room)> {
        let call = Call::begin((port, &mut self.channel, &self.hosts), kind, root, len)?;
        Ok((call, &mut self.room))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
