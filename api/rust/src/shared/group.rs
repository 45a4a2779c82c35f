//! Collectives and exchanges on a shared endpoint.

use tagwire_core::AsyncEndpoint;

use super::{Pending, SharedEndpoint};
use crate::system::Primary;
use crate::{
    AsyncCollectives, Endpoint, Envelope, Filter, Group, Op, Peer, Result, Source, Status, Target,
};

impl SharedEndpoint {
    /// The async calls of a group that was made with this endpoint. Tasks may be in calls of
    /// different groups at once. The value keeps buffers between its calls, so keep it in a loop.
    ///
    /// ```
    /// use tagwire::{Job, SharedEndpoint, reduction::Sum};
    ///
    /// let (endpoint, mut ranks) = Job::from_env()?.into_parts();
    /// let (endpoint, mut world) = (SharedEndpoint::new(endpoint)?, ranks.take_world()?);
    /// let count = async { endpoint.group(&mut world).all_reduce_one(1, Sum).await };
    /// assert_eq!(tokio::runtime::Runtime::new().unwrap().block_on(count)?, ranks.size());
    /// # Ok::<(), tagwire::Error>(())
    /// ```
    pub fn group<'a>(&self, group: &'a mut Group) -> AsyncCollectives<'a> {
        AsyncCollectives::new(self.clone(), group)
    }

    /// Starts a send and a receive now, as [`Endpoint::send_recv`]. The future gives the status of
    /// the receive, and both buffers. Dropping it is as dropping their two [`Pending`]s.
    pub fn send_recv<S: Source + Send + 'static, R: Target + Send + 'static>(
        &self,
        (peer, envelope, value): (Peer, impl Into<Envelope>, S),
        (source, filter, into): (impl Into<Option<Peer>>, impl Into<Filter>, R),
    ) -> impl Future<Output = Result<(Status, S, R)>> + Send {
        let receive = self.recv(source, filter, into);
        let send = self.send(peer, envelope, value);
        async move {
            let (_, sent) = send.await?;
            let (status, received) = receive.await?;
            Ok((status, sent, received))
        }
    }
}

impl AsyncEndpoint for SharedEndpoint {
    type Device = Primary;
    type Pending = Pending<Vec<u8>>;

    fn with<R>(&self, action: impl FnOnce(&mut Endpoint) -> R) -> R {
        Self::with(self, action)
    }

    fn start(&self, op: Op<Vec<u8>>) -> Self::Pending {
        Self::start(self, op)
    }
}
