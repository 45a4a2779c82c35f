//! One member's part in one collective.

use core::ops::Range;

use super::channel::{Channel, Incoming, Outgoing, Port};
use super::team::{Hosts, Team};
use crate::wire::group::Kind;
use crate::{Result, error};

/// A call that is dropped before its [`end`](Self::end), by an error, a panic or with its future,
/// leaves the group, so that the other members do not wait for it.
pub(super) struct Call<'a, P: Port> {
    port: &'a mut P,
    channel: &'a mut Channel,
    pub hosts: &'a Hosts,
}

impl<'a, P: Port> Call<'a, P> {
    /// Members that differ in `kind`, `root` or `len` find out from each other's messages.
    #[inline]
    pub fn begin(
        (port, channel, hosts): (&'a mut P, &'a mut Channel, &'a Hosts),
        kind: Kind,
        root: usize,
        len: usize,
    ) -> Result<Self> {
        channel.begin(port, kind, (root as u64).rotate_right(24) ^ len as u64)?;
        let call = Self {
            port,
            channel,
            hosts,
        };
        match call.size() {
            size if root < size => Ok(call),
            size => Err(error!(Invalid, "a group of {size} has no rank {root}")),
        }
    }

    #[inline]
    pub fn end<R>(self, value: R) -> Result<R> {
        self.channel.end();
        Ok(value)
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.channel.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.channel.peers.len()
    }

    #[inline]
    pub fn everyone(&self) -> Team<'static> {
        Team::whole(self.size(), self.rank())
    }

    #[inline(always)]
    pub fn step(
        &mut self,
        sends: &[Outgoing<'_>],
        receives: &mut [Incoming<'_>],
    ) -> impl Future<Output = Result<()>> {
        self.port.step(self.channel, sends, receives)
    }

    pub async fn send(&mut self, to: usize, bytes: &[u8]) -> Result<()> {
        self.step(&[Outgoing { to, bytes }], &mut []).await
    }

    pub async fn receive(&mut self, from: usize, bytes: &mut [u8]) -> Result<()> {
        self.step(&[], &mut [Incoming { from, bytes }]).await
    }

    /// Sends every other member an empty message, and does not wait.
    pub fn greet_all(&mut self) {
        self.channel.tell_all(self.port, self.channel.envelope);
    }
}

impl<P: Port> Drop for Call<'_, P> {
    #[inline]
    fn drop(&mut self) {
        if self.channel.is_in_call() {
            self.channel.leave(self.port);
        }
    }
}

/// Fails unless the buffer that the caller knows as `name` has `needed` elements.
#[inline]
pub(super) fn check_len<T>(name: &str, buffer: &[T], needed: usize) -> Result<()> {
    match buffer.len() {
        len if len == needed => Ok(()),
        len => Err(error!(
            Invalid,
            "`{name}` has {len} elements, where the call needs {needed}"
        )),
    }
}

/// Borrows ranges that do not overlap, of which any may be empty.
pub(super) fn apart<const N: usize>(bytes: &mut [u8], ranges: [Range<usize>; N]) -> [&mut [u8]; N] {
    let ranges = ranges.map(|range| if range.is_empty() { 0..0 } else { range });
    (bytes.get_disjoint_mut(ranges)).expect("the parts of a layout lie apart")
}
