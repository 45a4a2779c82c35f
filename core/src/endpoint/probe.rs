//! Looking at messages before receiving them.

use core::fmt;

use super::Endpoint;
use super::lent::InUse;
use super::orphans::{Owner, Resource};
use crate::device::Device;
use crate::engine::{Buffers, ClaimId, Engine, OpId, Post};
use crate::{Filter, Peer, Result, Status};

/// A message that no other receive can take. Pass it to [`Op::recv_claimed`](super::Op), or drop
/// it to discard the message.
pub struct Claim {
    id: ClaimId,
    status: Status,
    /// `None` once the message is received.
    pub(super) owner: Option<Owner>,
}

impl Claim {
    /// What the message is.
    pub fn status(&self) -> Status {
        self.status
    }

    /// # Safety
    /// As for [`Engine::recv_claimed`].
    pub(super) unsafe fn receive<F: Device>(
        mut self,
        engine: &mut Engine<F>,
        buffers: Buffers,
        post: Post,
    ) -> Result<OpId> {
        // SAFETY: the caller's promise.
        unsafe { engine.recv_claimed(self.id, buffers, post) }.inspect(|_| self.owner = None)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(owner) = &self.owner {
            owner.abandon(Resource::Claim(self.id), InUse::new(()));
        }
    }
}

impl<F: Device> Endpoint<F> {
    /// Makes progress once, then describes the message that such a receive would take. If there is
    /// none and `source` is lost, that is an error.
    pub fn probe(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
    ) -> Result<Option<Status>> {
        self.progress();
        self.engine.probe(source.into(), filter.into())
    }

    /// Like [`probe`](Self::probe), and takes the message out of matching.
    pub fn try_claim(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
    ) -> Result<Option<Claim>> {
        self.progress();
        let claimed = self.engine.claim(source.into(), filter.into())?;
        Ok(claimed.map(|(id, status)| Claim {
            id,
            status,
            owner: Some(self.orphans.token()),
        }))
    }

    /// Waits for a message and takes it out of matching, so that a buffer can be made to fit.
    pub fn claim(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
    ) -> Result<Claim> {
        let (source, filter) = (source.into(), filter.into());
        loop {
            self.wait_until(None, |endpoint| {
                endpoint.engine.probe(source, filter) != Ok(None)
            })?;
            if let Some((id, status)) = self.engine.claim(source, filter)? {
                return Ok(Claim {
                    id,
                    status,
                    owner: Some(self.orphans.token()),
                });
            }
        }
    }

    /// Drops a claimed message now. Its sender sees it as received.
    pub fn discard(&mut self, claim: Claim) {
        drop(claim);
        self.orphans.reap(&mut self.engine);
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim")
            .field("status", &self.status)
            .finish_non_exhaustive()
    }
}
