//! Closing an endpoint.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use tagwire::raw::Engine;
use tagwire::raw::host::{Driven, Wait, Waited};

use crate::Endpoint;
use crate::abi::*;
use crate::endpoint::{closed, timeout_of};
use crate::error::{Outcome, call, tell};
use crate::library::{library, unlist};

const SHORTEST_CLOSE: Duration = Duration::from_secs(1);

/// Devices do not wake us when a link has drained.
const DRAIN_CHECK: Duration = Duration::from_millis(1);

impl Endpoint {
    /// Closes, even if that cuts sends short, which the result then says. Sends that have completed
    /// are waited for until `timeout`, if there is one, and the others for at most `grace` too.
    pub(crate) fn close(&'static self, timeout: Option<Duration>, grace: Duration) -> Outcome {
        unlist(self).ok_or_else(closed)?;
        let timeout = (self.timeouts.close.or(timeout))
            .filter(|timeout| !timeout.is_zero())
            .map(|timeout| timeout.max(SHORTEST_CLOSE));
        let start = Instant::now();
        let cut_short = !self.finish_pending(timeout.unwrap_or(grace))?;
        let left = timeout.map_or(Duration::MAX, |all| all.saturating_sub(start.elapsed()));
        let others: Vec<_> = library().endpoints.iter().map(|it| &it.host).collect();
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

    /// Refuses new operations, and returns whether every send request completed in time.
    fn finish_pending(&self, limit: Duration) -> Outcome<bool> {
        let limit = self.with(|open| {
            // A forked child must leave its parent's links alone.
            Ok((!open.engine.platform().is_inherited()).then(|| {
                open.engine.begin_close();
                open.engine.close_timeout(Some(limit))
            }))
        })?;
        if limit.is_none() {
            return Ok(true);
        }
        let others: Vec<_> = library().endpoints.iter().map(|it| &it.host).collect();
        let hosts = [others, vec![&self.host]].concat();
        let mut wait = Wait::new(&self.wakeup, limit).looking_every(DRAIN_CHECK);
        let waited = wait.until_here(&hosts, |slot| {
            self.host.holds(slot) && slot.engine().is_none_or(Engine::is_settled)
        });
        self.with(|open| Ok(waited == Waited::Ready || open.requests.destinations().is_empty()))
    }

    /// From now on, every call finds the endpoint closed.
    pub(crate) fn free(&self) {
        let open = self.host.lock().0.take();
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
