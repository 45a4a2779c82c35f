//! What roles have in common: an endpoint, its peers, and messages that can be checked.

use std::ops::{BitOr, Deref, DerefMut};
use std::thread;
use std::time::Duration;

use tagwire::{Endpoint, ErrorKind, Options, Peer, Request, Result};
use tagwire_os_posix::wait::readable;

use super::process::listen;
use crate::pattern;

/// Lengths that go inline, eagerly and by rendezvous on every device.
pub const LENGTHS: [usize; 3] = [8, 12_000, 600_000];

/// The tag of [`Rank::exchange`].
const EXCHANGE: u64 = u64::MAX;

/// An endpoint that the director has introduced to the others.
pub struct Rank {
    /// What the rank derefs to.
    pub endpoint: Endpoint,
    /// In the director's order, this rank included.
    pub peers: Vec<Peer>,
    /// Its own place among them.
    pub index: usize,
}

impl Rank {
    /// Opens an endpoint, and waits to be [introduced](super::process::introduce).
    pub fn join() -> Self {
        Self::join_with(Options::new().open().unwrap())
    }

    /// Likewise, with an endpoint that is open already.
    pub fn join_with(mut endpoint: Endpoint) -> Self {
        println!("{}", endpoint.address());
        let add = |address: &str| endpoint.add_peer(&address.parse().unwrap()).unwrap();
        let peers: Vec<_> = listen().split(' ').map(add).collect();
        let own = endpoint.find_peer(&endpoint.address());
        let index = peers.iter().position(|peer| Some(*peer) == own).unwrap();
        Self {
            endpoint,
            peers,
            index,
        }
    }

    /// Joins, and connects rank 0 with rank 1. Gives the other of the two.
    pub fn pair() -> (Self, Peer) {
        let mut rank = Self::join();
        let other = rank.peers[1 - rank.index];
        rank.exchange(other, 8).unwrap();
        (rank, other)
    }

    /// Every peer but this rank.
    pub fn others(&self) -> Vec<Peer> {
        let own = self.peers[self.index];
        (self.peers.iter().copied().filter(|peer| *peer != own)).collect()
    }

    /// Swaps a message with a peer that does the same, and checks it.
    pub fn exchange(&mut self, peer: Peer, len: usize) -> Result<()> {
        let incoming = self.irecv(peer, EXCHANGE, vec![0u8; len])?;
        let outgoing = tagwire::Op::send(peer, EXCHANGE, pattern(len, self.address().id()));
        // On a lossy device, only this lets the caller stop making progress afterwards.
        self.run(outgoing.delivered())?;
        check(&self.wait(incoming)?.1, self.peer_address(peer)?.id());
        Ok(())
    }

    /// Exchanges a message by each protocol.
    pub fn converse(&mut self, peer: Peer) -> Result<()> {
        (LENGTHS.into_iter()).try_for_each(|len| self.exchange(peer, len))
    }

    /// See [`serve`].
    pub fn serve(&mut self) -> String {
        serve(self)
    }

    /// Serves the others until the director [dismisses](super::process::dismiss) all.
    pub fn leave(mut self) {
        println!("done");
        self.serve();
        self.endpoint.close().unwrap();
    }
}

impl Deref for Rank {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl DerefMut for Rank {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }
}

/// Makes progress until the director says a line.
pub fn serve(endpoint: &mut Endpoint) -> String {
    let news = endpoint.descriptor().unwrap();
    loop {
        let rest = match endpoint.progress() {
            true => Duration::ZERO,
            false => endpoint.arm(),
        };
        if readable([0, news], Some(rest)).unwrap()[0] {
            return listen();
        }
    }
}

/// Whether it runs on a card's model, which has a thread and sockets of its own.
pub fn is_modelled(endpoint: &Endpoint) -> bool {
    endpoint.devices().any(|name| name.ends_with("-model"))
}

/// See [`Launch::with_deaths_on`](super::process::Launch::with_deaths_on).
pub fn hears_of_deaths(endpoint: &Endpoint) -> bool {
    endpoint.devices().all(|name| name != "hfi1-model")
}

/// Makes progress on many endpoints of one thread until `done` says so.
pub fn progress_all(endpoints: &mut [Endpoint], mut done: impl FnMut(&mut [Endpoint]) -> bool) {
    while !done(endpoints) {
        let step = |endpoint: &mut Endpoint| endpoint.progress() || endpoint.arm().is_zero();
        if !endpoints.iter_mut().map(step).fold(false, BitOr::bitor) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Asserts that `bytes` are the [`pattern`] of `seed`.
#[track_caller]
pub fn check(bytes: &[u8], seed: u64) {
    let len = bytes.len();
    assert!(
        bytes == pattern(len, seed),
        "message {seed} of {len} bytes is corrupt"
    );
}

/// Starts a receive of this source, tag and length. Returns once its first or last byte has landed.
pub fn start_to_receive(
    rank: &mut Rank,
    (peer, tag, len): (Peer, u64, usize),
) -> Result<Request<Vec<u8>>> {
    let mut buffer = vec![0u8; len];
    let ends = [0, len - 1].map(|at| buffer.as_mut_ptr().wrapping_add(at));
    let request = rank.irecv(peer, tag, buffer)?;
    // SAFETY: the request keeps the buffer where it is.
    let has_begun = || ends.iter().any(|end| unsafe { end.read_volatile() } != 0);
    rank.wait_until(None, |endpoint| has_begun() || endpoint.is_done(&request))?;
    Ok(request)
}

/// [`start_to_receive`], then `midway`, then the rest.
pub fn receive_in_two_halves(
    rank: &mut Rank,
    message: (Peer, u64, usize),
    midway: impl FnOnce(),
) -> Result<Vec<u8>> {
    let request = start_to_receive(rank, message)?;
    midway();
    Ok(rank.wait(request)?.1)
}

/// Asserts that an operation failed because its peer died.
#[track_caller]
pub fn assert_lost<T>(result: Result<T>) {
    let error = result.err().expect("an operation on a dead peer fails");
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
}
