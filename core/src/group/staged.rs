//! The port of async calls. A future may be dropped or forgotten at any point, so the endpoint
//! never sees the caller's buffers: each message is copied to or from one that its operation owns.

use alloc::vec::Vec;

use super::channel::{Channel, Incoming, Outgoing, Port};
use crate::device::Device;
use crate::memory::try_push;
use crate::{Endpoint, Failed, Op, Result, Status};

/// An endpoint whose operations can be awaited, which is all that [`AsyncCollectives`] need.
///
/// [`AsyncCollectives`]: crate::AsyncCollectives
pub trait AsyncEndpoint {
    /// Its primary device.
    type Device: Device;
    /// An operation that has started. Dropping it is as dropping a [`Request`](crate::Request).
    type Pending: Future<Output = Result<(Status, Vec<u8>), Failed<Vec<u8>>>>;

    /// Runs `action`, which does not block, on the endpoint.
    fn with<R>(&self, action: impl FnOnce(&mut Endpoint<Self::Device>) -> R) -> R;

    /// Starts an operation now, whether or not the result is polled.
    fn start(&self, op: Op<Vec<u8>>) -> Self::Pending;
}

pub(super) struct Staged<E> {
    endpoint: E,
    spare: Vec<Vec<u8>>,
}

impl<E: AsyncEndpoint> Staged<E> {
    pub fn new(endpoint: E) -> Self {
        let spare = Vec::new();
        Self { endpoint, spare }
    }

    /// An empty buffer with room for `len` bytes.
    fn buffer(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut buffer = self.spare.pop().unwrap_or_default();
        buffer.clear();
        buffer.try_reserve(len)?;
        Ok(buffer)
    }
}

impl<E: AsyncEndpoint> Port for Staged<E> {
    type Device = E::Device;

    fn with<R>(&mut self, action: impl FnOnce(&mut Endpoint<E::Device>) -> R) -> R {
        self.endpoint.with(action)
    }

    fn post(&mut self, sends: impl Iterator<Item = Op<Vec<u8>>>) {
        sends.for_each(|send| drop(self.endpoint.start(send)));
    }

    async fn step(
        &mut self,
        channel: &mut Channel,
        sends: &[Outgoing<'_>],
        receives: &mut [Incoming<'_>],
    ) -> Result<()> {
        // In the future itself, room for a full window would be repeated at every level of a call.
        let mut started = Vec::new();
        started.try_reserve_exact(sends.len() + receives.len())?;
        for Incoming { from, bytes } in &*receives {
            let mut buffer = self.buffer(bytes.len())?;
            buffer.resize(bytes.len(), 0);
            let receive = Op::recv(channel.peers[*from], channel.filter(), buffer);
            started.push(self.endpoint.start(receive));
        }
        for Outgoing { to, bytes } in sends {
            let mut buffer = self.buffer(bytes.len())?;
            buffer.extend_from_slice(bytes);
            let send = Op::send(channel.peers[*to], channel.envelope, buffer);
            started.push(self.endpoint.start(send));
        }
        for (index, pending) in started.into_iter().enumerate() {
            let (outcome, buffer) = match pending.await {
                Ok((status, buffer)) => (Ok(status), buffer),
                Err(failed) => (Err(failed.error), Vec::new()),
            };
            if let Some(Incoming { from, bytes }) = receives.get_mut(index) {
                channel.check_receive(self, (*from, bytes.len()), outcome)?;
                bytes.copy_from_slice(&buffer);
            } else if let Err(error) = outcome {
                return Err(channel.lose(self, sends[index - receives.len()].to, error));
            }
            try_push(&mut self.spare, buffer)?;
        }
        Ok(())
    }
}
