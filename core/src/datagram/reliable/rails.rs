//! The paths of one link: at most one working route on each rail.

use alloc::vec::Vec;

use super::estimates::Mtu;
use super::path::{Health, Path, Segment};
use super::sender::Outlet;
use crate::datagram::{Carrier, MAX_ROUTES};
use crate::memory::try_push;
use crate::slab::{List, Slab};
use crate::{Address, Instant, Result};

pub struct PathSet<R> {
    /// The first is the route of the handshake. None is ever removed, and one is always up.
    paths: Vec<Path<R>>,
    /// The longest packet that the peer can receive.
    longest_packet: usize,
}

impl<R: Copy + Eq> PathSet<R> {
    pub fn new(first: R, longest_packet: usize) -> Result<Self> {
        let mut paths = Vec::new();
        paths.try_reserve_exact(1)?;
        paths.push(Path::new(first, 0, Health::Up));
        Ok(Self {
            paths,
            longest_packet,
        })
    }

    #[inline]
    pub fn paths(&self) -> &[Path<R>] {
        &self.paths
    }

    #[inline]
    pub fn paths_mut(&mut self) -> &mut [Path<R>] {
        &mut self.paths
    }

    /// Adds the routes that may reach `remote` on other rails than the first.
    pub fn survey<C: Carrier<Route = R>>(&mut self, carrier: &mut C, remote: &Address) {
        let mut routes = heapless::Vec::<R, MAX_ROUTES>::new();
        // Without any, the route of the handshake serves alone.
        _ = carrier.routes(remote, &mut |route| _ = routes.push(route));
        // The carrier may know more of a route that it named than of one that a packet came from.
        let first = &mut self.paths[0];
        let named = routes.iter().find(|route| **route == first.route);
        first.rail = carrier.rail(*named.unwrap_or(&first.route));
        for route in routes {
            self.consider(route, carrier.rail(route));
        }
    }

    /// Adds a route to be tried, unless its rail has one that is known to reach the peer.
    pub fn consider(&mut self, route: R, rail: u8) {
        let is_new = self.paths.iter().all(|path| path.route != route);
        if is_new && !self.is_taken(rail) && self.paths.len() < 2 * MAX_ROUTES {
            _ = try_push(&mut self.paths, Path::new(route, rail, Health::Untried));
        }
    }

    /// Whether the path is in use, or would be if it answered.
    #[inline]
    pub fn is_wanted(&self, number: usize) -> bool {
        let path = self.paths.get(number);
        path.is_some_and(|path| path.health != Health::Untried || !self.is_taken(path.rail))
    }

    /// The routes that have reached the peer.
    pub fn proven(&self) -> impl Iterator<Item = R> {
        let proven = |path: &&Path<R>| path.health != Health::Untried;
        self.paths.iter().filter(proven).map(|path| path.route)
    }

    /// The load that the working paths bear together.
    #[inline]
    pub fn limit(&self) -> usize {
        self.working().map(Path::limit).sum()
    }

    /// The path for the next burst of `waiting` bytes. What fits one packet takes the first path
    /// with room, so that short messages arrive in order; more goes to the least loaded.
    #[inline]
    pub fn choose<C: Carrier<Route = R>>(
        &mut self,
        waiting: usize,
        window: usize,
        outlet: &mut Outlet<'_, C>,
    ) -> Option<&mut Path<R>> {
        let now = outlet.now;
        let is_short = waiting < self.paths[0].mtu.get();
        let mut open = self
            .paths
            .iter_mut()
            .filter(|path| path.room(window, now) > 0);
        let path = match is_short {
            true => open.next(),
            false => open.min_by_key(|path| path.load()),
        }?;
        if path.mtu.has_expired(now) {
            path.mtu = Mtu::new(outlet.carrier.mtu(path.route).min(self.longest_packet));
        }
        Some(path)
    }

    /// Hands a path's traffic to the others, if any works.
    pub fn fail(
        &mut self,
        number: usize,
        segments: &mut Slab<Segment>,
        lost: &mut List,
        now: Instant,
    ) {
        if self.paths[number].health == Health::Up && self.working().count() > 1 {
            log::debug!("rail {} of a link does not answer", self.paths[number].rail);
            self.paths[number].abandon(segments, lost, now);
        }
    }

    #[inline]
    fn working(&self) -> impl Iterator<Item = &Path<R>> {
        self.paths.iter().filter(|path| path.health == Health::Up)
    }

    fn is_taken(&self, rail: u8) -> bool {
        let takes = |path: &Path<R>| path.rail == rail && path.health != Health::Untried;
        self.paths.iter().any(takes)
    }
}
