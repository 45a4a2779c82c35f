//! Sending and receiving at once, and what groups need of an endpoint.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Endpoint, Op, Scope};
use crate::ErrorKind::{Closed, PeerLost};
use crate::device::Device;
use crate::engine::{Flags, OpId};
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{Envelope, Filter, Peer, Result, Status};

/// Shared memory streams this much in any case.
const LONGEST_EAGER: usize = 32 << 10;

impl<F: Device> Endpoint<F> {
    /// Sends one message and receives another, and waits for both. Unlike a [`send`](Self::send)
    /// and then a [`recv`](Self::recv), it cannot deadlock when all peers do it with long messages.
    ///
    /// Once a message has matched, it is received even if the peer of the send dies or closes. The
    /// next use of that peer then fails.
    #[inline]
    pub fn send_recv<S, R>(
        &mut self,
        (peer, envelope, value): (Peer, impl Into<Envelope>, &S),
        (source, filter, into): (impl Into<Option<Peer>>, impl Into<Filter>, &mut R),
    ) -> Result<Status>
    where
        S: IntoBytes + Immutable + ?Sized,
        R: IntoBytes + FromBytes + ?Sized,
    {
        let send = (peer, envelope.into(), value.as_bytes());
        self.exchange(send, (source.into(), filter.into(), into.as_mut_bytes()))
    }

    fn exchange(
        &mut self,
        (peer, envelope, bytes): (Peer, Envelope, &[u8]),
        (source, filter, into): (Option<Peer>, Filter, &mut [u8]),
    ) -> Result<Status> {
        if self.engine.send_express(peer, envelope, bytes) {
            return self.recv(source, filter, into);
        }
        self.exchange_scope(bytes.len(), |scope, flags| {
            let send = scope.start(Op::send(peer, envelope, bytes).with(flags))?;
            let receive = scope.recv(source, filter, into)?;
            let sent = scope.wait(send);
            if let Err(error) = &sent
                && scope.cancel(&receive)
            {
                return Err(error.clone());
            }
            let (status, _) = scope.wait(receive)?;
            match sent {
                // Any send may end well though its peer has gone, and an error would lose a message.
                Err(error) if !matches!(error.kind(), PeerLost | Closed) => Err(error),
                _ => Ok(status),
            }
        })
    }

    /// A [scope](Self::scope) that waits for sends and receives together. The longest send has `len`
    /// bytes, and all are to have the flags that `body` is given.
    #[inline]
    pub(crate) fn exchange_scope<'env, R>(
        &mut self,
        len: usize,
        body: impl for<'scope> FnOnce(&mut Scope<'scope, 'env, F>, Flags) -> Result<R>,
    ) -> Result<R> {
        let began =
            (HAS_ROOM_FOR_CODE && len > LONGEST_EAGER).then(|| self.engine.platform().now());
        // On a crowded CPU, it counts for more that the receiver can finish while we are not running.
        let streams = began.is_some() && self.trials.streams() && !self.engine.is_crowded();
        let flags = if streams {
            Flags::STREAMED
        } else {
            Flags::empty()
        };
        let outcome = self.scope(|scope| body(scope, flags));
        if let Some(began) = began {
            self.trials.note(len, self.engine.platform().now() - began);
        }
        outcome
    }

    pub(crate) fn keeps_peer(&self, peer: Peer, id: u64) -> bool {
        self.engine.keeps_peer(peer, id)
    }

    pub(crate) fn discard_all(&mut self, filter: Filter) -> Result<OpId> {
        self.reap_orphans();
        self.engine.discard_all(filter)
    }

    pub(crate) fn stop_discarding(&mut self, op: OpId) {
        self.engine.cancel(op);
    }

    /// Counts a group that is made of the list of peers with this hash.
    pub(crate) fn count_group(&mut self, list: u64) -> Result<u64> {
        let found = self.group_lists.binary_search_by_key(&list, |it| it.0);
        let (Ok(place) | Err(place)) = found;
        if found.is_err() {
            self.group_lists.try_reserve(1)?;
            self.group_lists.insert(place, (list, 0));
        }
        self.group_lists[place].1 += 1;
        Ok(self.group_lists[place].1)
    }
}
