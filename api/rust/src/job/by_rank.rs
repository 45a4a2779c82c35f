//! A job's messages, by the number of a rank.
//!
//! These shadow the endpoint's own methods. Through `DerefMut`, an argument could not borrow the
//! job, as `job.peer(0)` does.

use tagwire_core::error;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Job;
use crate::{Envelope, Failed, Filter, Peer, Request, Result, Source, Status, Target};

/// Whom a [`Job`] sends to: the number of a rank, or a [`Peer`]. The trait is sealed.
pub trait Recipient: sealed::InJob {}
impl<R: sealed::InJob> Recipient for R {}

mod sealed {
    pub trait InJob {
        fn peer_in(self, job: &super::Job) -> crate::Result<crate::Peer>;
    }
}

impl sealed::InJob for Peer {
    #[inline(always)]
    fn peer_in(self, _: &Job) -> Result<Peer> {
        Ok(self)
    }
}

impl sealed::InJob for usize {
    #[inline]
    fn peer_in(self, job: &Job) -> Result<Peer> {
        let (peer, size) = (job.peers().get(self).copied(), job.size());
        peer.ok_or_else(|| {
            error!(
                Invalid,
                "a job of {size} has no rank {self}; start more with `tagwire run -n N`"
            )
        })
    }
}

impl Job {
    /// As [`Endpoint::send`](tagwire_core::Endpoint::send), to a rank or a peer.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn send<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: impl Recipient,
        envelope: impl Into<Envelope>,
        value: &T,
    ) -> Result<()> {
        let peer = to.peer_in(self)?;
        self.endpoint.send(peer, envelope, value)
    }

    /// As [`Endpoint::send_slice`](tagwire_core::Endpoint::send_slice), to a rank or a peer.
    #[inline]
    pub fn send_slice<T: IntoBytes + Immutable>(
        &mut self,
        to: impl Recipient,
        envelope: impl Into<Envelope>,
        elements: &[T],
    ) -> Result<()> {
        self.send(to, envelope, elements)
    }

    /// As [`Endpoint::send_str`](tagwire_core::Endpoint::send_str), to a rank or a peer.
    #[inline]
    pub fn send_str(
        &mut self,
        to: impl Recipient,
        envelope: impl Into<Envelope>,
        text: &str,
    ) -> Result<()> {
        self.send(to, envelope, text)
    }

    /// As [`Endpoint::isend`](tagwire_core::Endpoint::isend), to a rank or a peer.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn isend<B: Source + Send + 'static>(
        &mut self,
        to: impl Recipient,
        envelope: impl Into<Envelope>,
        buffer: B,
    ) -> Result<Request<B>, Failed<B>> {
        match to.peer_in(self) {
            Ok(peer) => self.endpoint.isend(peer, envelope, buffer),
            Err(error) => Err(Failed {
                error,
                buffer: Some(buffer),
            }),
        }
    }

    /// As [`Endpoint::recv`](tagwire_core::Endpoint::recv).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn recv<T: IntoBytes + FromBytes + ?Sized>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        into: &mut T,
    ) -> Result<Status> {
        self.endpoint.recv(source, filter, into)
    }

    /// [`recv`](Self::recv), from the rank with this number.
    #[inline]
    pub fn recv_from<T: IntoBytes + FromBytes + ?Sized>(
        &mut self,
        rank: usize,
        filter: impl Into<Filter>,
        into: &mut T,
    ) -> Result<Status> {
        let source = sealed::InJob::peer_in(rank, self)?;
        self.recv(source, filter, into)
    }

    /// As [`Endpoint::irecv`](tagwire_core::Endpoint::irecv).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn irecv<B: Target + Send + 'static>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        buffer: B,
    ) -> Result<Request<B>, Failed<B>> {
        self.endpoint.irecv(source, filter, buffer)
    }
}
