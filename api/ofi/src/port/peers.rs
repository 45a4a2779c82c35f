//! Between libfabric's addresses and the engine's peers.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tagwire::raw::Engine;
use tagwire::{Address, Peer};

use crate::abi::*;
use crate::addresses::{AddressTable, Removed};
use crate::name::Name;

/// How often receives from a service that has gone look for its successor. Its last messages may
/// still wait here, and each look-up holds a receive back.
const RECEIVE_REFRESH: Duration = Duration::from_secs(1);

/// What a port has learnt from its address table so far.
#[derive(Default)]
pub struct PeerCache {
    /// By index in the table. Only entries whose meaning cannot change unnoticed are here.
    peers: Vec<Option<Peer>>,
    /// The address of each peer that was asked about, by the peer's number.
    sources: Vec<FiAddr>,
    /// The entries that name a service, which means another peer after a restart, and that one's id.
    services: HashMap<usize, (SocketAddr, u64)>,
    pub table: Option<Arc<AddressTable>>,
}

impl PeerCache {
    /// The peer at an address that was used before, and that names receive context 0.
    #[inline(always)]
    pub fn known(&self, address: FiAddr) -> Option<Peer> {
        *self.peers.get(address as usize)?
    }

    /// The peer and the receive context that a transfer goes to.
    #[inline(always)]
    pub fn destination(&mut self, engine: &mut Engine, address: FiAddr) -> Result<(Peer, u16)> {
        self.resolve(engine, address, Duration::ZERO)
    }

    /// The peer that a receive is directed at.
    #[inline(always)]
    pub fn sender(&mut self, engine: &mut Engine, address: FiAddr) -> Result<Peer> {
        Ok(self.resolve(engine, address, RECEIVE_REFRESH)?.0)
    }

    #[inline(always)]
    fn resolve(
        &mut self,
        engine: &mut Engine,
        address: FiAddr,
        refresh: Duration,
    ) -> Result<(Peer, u16)> {
        let table = self.table.as_ref().ok_or(Errno(FI_ENOAV))?;
        let (index, context) = table.split(address);
        match self.known(index as FiAddr) {
            Some(peer) => Ok((peer, context)),
            None => Ok((self.look_up(engine, index, refresh)?, context)),
        }
    }

    /// While the name service has yet to answer, this gives `FI_EAGAIN`.
    #[inline(never)]
    fn look_up(&mut self, engine: &mut Engine, index: usize, refresh: Duration) -> Result<Peer> {
        let table = self.table.as_ref().ok_or(Errno(FI_ENOAV))?;
        let service = match table.name(index as FiAddr)? {
            Name::Service(service) => service,
            Name::Endpoint(address) => {
                let peer = engine.add_peer(&address)?;
                engine.number_peer(peer, index as u32);
                if !table.is_shared {
                    *grow(&mut self.peers, index, None)? = Some(peer);
                }
                return Ok(peer);
            }
        };
        if let Some(&(asked, id)) = self.services.get(&index) {
            let peer = engine
                .find_peer(id)
                .filter(|it| engine.is_connected(*it).is_ok());
            if let Some(peer) = peer.filter(|_| asked == service) {
                return Ok(peer);
            }
            self.services.remove(&index);
            table.resolver().doubt(asked, id, refresh);
        }
        let address = table.resolver().get(service)?;
        let peer = engine.add_peer(&address.ok_or(Errno(FI_EAGAIN))?)?;
        engine.number_peer(peer, index as u32);
        self.services.try_reserve(1)?;
        self.services
            .insert(index, (service, engine.peer_address(peer)?.id()));
        Ok(peer)
    }

    /// The address of a peer that was asked about before.
    #[inline(always)]
    pub fn known_source(&self, peer: Peer) -> Option<FiAddr> {
        let source = self.sources.get(peer.index() as usize).copied();
        source.filter(|source| *source != FI_ADDR_NOTAVAIL)
    }

    /// What the application calls `peer`, if it is in the table.
    pub fn source(&mut self, engine: &mut Engine, peer: Peer) -> Option<FiAddr> {
        if let Some(source) = self.known_source(peer) {
            return Some(source);
        }
        let (table, address) = (self.table.as_ref()?, *engine.peer_address(peer).ok()?);
        let index = table.find(&address, is_local(engine, &address))?;
        // Unless we add it, the engine forgets a peer that only connected to us, and reuses its
        // number. A service's peers come and go, so they are not kept.
        if let Ok(Name::Endpoint(listed)) = table.name(index as FiAddr)
            && !table.is_shared
            && listed.id() == address.id()
            && engine.add_peer(&listed).is_ok_and(|added| added == peer)
            && let Ok(place) = grow(&mut self.sources, peer.index() as usize, FI_ADDR_NOTAVAIL)
        {
            *place = index as FiAddr;
            engine.number_peer(peer, index as u32);
        }
        Some(index as FiAddr)
    }

    /// Drops an entry that has left the table, and with the last entry of a peer, the peer.
    pub fn forget(&mut self, engine: &mut Engine, removed: &Removed) {
        if let Some(peer) = self.peers.get_mut(removed.index) {
            *peer = None;
        }
        self.services.remove(&removed.index);
        let Some(peer) = removed.id.and_then(|id| engine.find_peer(id)) else {
            return;
        };
        if let Some(source) = self.sources.get_mut(peer.index() as usize) {
            *source = FI_ADDR_NOTAVAIL;
        }
        if !removed.has_twin {
            engine.remove_peer(peer);
        }
    }
}

fn is_local(engine: &Engine, address: &Address) -> bool {
    address.host() == engine.address().host()
}

/// The item at `index`, after adding as many fillers as that takes.
fn grow<T: Clone>(items: &mut Vec<T>, index: usize, filler: T) -> Result<&mut T> {
    if index >= items.len() {
        items.try_reserve(index + 1 - items.len())?;
        items.resize(index + 1, filler);
    }
    Ok(&mut items[index])
}
