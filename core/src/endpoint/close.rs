//! The ways in which an endpoint ends.

use core::time::Duration;

use super::Endpoint;
use crate::Result;
use crate::device::Device;

impl<F: Device> Endpoint<F> {
    /// Closes gracefully. Pending sends get `TAGWIRE_CLOSE_TIMEOUT` or 1 s per 100 peers, whichever
    /// is more, and it is an error if that runs out on them. Sends that have ended are waited for
    /// until their peers have them or are lost, unless that setting is given.
    pub fn close(mut self) -> Result<()> {
        self.engine.close(None)
    }

    /// Like [`close`](Self::close), and `timeout` limits both waits.
    pub fn close_within(mut self, timeout: Duration) -> Result<()> {
        self.engine.close(Some(timeout))
    }

    /// Closes at once. Peers' operations that depend on us fail.
    pub fn abort(mut self) {
        self.engine.abort();
    }
}

impl<F: Device> Drop for Endpoint<F> {
    fn drop(&mut self) {
        if let Err(error) = self.engine.close(None) {
            self.engine.platform().report(format_args!("{error}"));
        }
    }
}
