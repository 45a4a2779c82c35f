//! Closing an endpoint.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use crate::Endpoint;
use crate::abi::*;
use crate::endpoint::{closed, timeout_of};
use crate::error::{Outcome, call, tell};
use crate::library::{library, unlist};

const SHORTEST_CLOSE: Duration = Duration::from_secs(1);

impl Endpoint {
    /// Closes, even if that cuts sends short, which the result then says. Sends that have completed
    /// are waited for until `timeout`, if there is one, and the others for at most `grace` too.
    pub(crate) fn close(&'static self, timeout: Option<Duration>, grace: Duration) -> Outcome {
        unlist(self).ok_or_else(closed)?;
        let timeout = (self.timeouts.close.or(timeout))
            .filter(|timeout| !timeout.is_zero())
            .map(|timeout| timeout.max(SHORTEST_CLOSE));
        let start = Instant::now();
        let others: Vec<_> = library().endpoints.iter().map(|it| &it.host).collect();
        let cut_short = !self.host.settle(&others, Some(timeout.unwrap_or(grace)))
            && self.with(|open| Ok(!open.requests.destinations().is_empty()))?;
        let left = timeout.map_or(Duration::MAX, |all| all.saturating_sub(start.elapsed()));
        let delivered = self.host.close(&others, Some(left));
        self.free();
        if cut_short {
            tell("the endpoint was closed with sends still pending, which are lost");
        }
        Ok(match delivered && !cut_short {
            true => PSM2_OK,
            false => PSM2_EP_CLOSE_TIMEOUT,
        })
    }

    /// From now on, every call finds the endpoint closed. A forked child may never get the lock.
    pub(crate) fn free(&self) {
        let slot = match self.host.is_inherited() {
            true => self.host.try_lock(),
            false => Some(self.host.lock()),
        };
        let open = slot.and_then(|mut slot| slot.0.take());
        drop(open);
    }
}

/// Closes an endpoint, even if that cuts sends short, which the result then says.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_ep_close(ep: Ep, mode: c_int, timeout: i64) -> Code {
    call(None, || {
        let endpoint = ep.ok_or_else(closed)?;
        if mode != PSM2_EP_CLOSE_FORCE {
            return endpoint.close(timeout_of(timeout), Duration::MAX);
        }
        unlist(endpoint).ok_or_else(closed)?;
        endpoint.free();
        Ok(PSM2_OK)
    })
}
