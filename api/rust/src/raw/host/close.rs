//! The graceful close.

use std::ops::Deref;
use std::time::Duration;

use super::{Driven, Hosted, Wait, Waited, Wakeup};
use crate::raw::Engine;
use crate::raw::memory::try_push;

/// Devices do not wake us when a link has drained, so a close looks this often.
const DRAIN_CHECK: Duration = Duration::from_millis(1);

impl<T: Driven> Hosted<T> {
    /// Closes the engine, once all that was reported as complete is safe with its peers. Those
    /// may be among `others`, which therefore keep running.
    ///
    /// It waits for at most `limit`, or else `TAGWIRE_CLOSE_TIMEOUT` if that is set, and returns
    /// false if that gave something up.
    pub fn close(&self, others: &[impl Deref<Target = Self>], limit: Option<Duration>) -> bool {
        let limit = |engine: &Engine| limit.or(engine.delivery_timeout());
        let has_delivered = self.wind_down(others, limit, Engine::has_delivered);
        if !self.is_inherited()
            && let Some(engine) = self.lock().engine()
        {
            engine.abort();
        }
        has_delivered
    }

    /// What may come before a close: refuses new operations, and gives the pending ones the
    /// [time of a close](Engine::close_timeout) to end. Returns whether they have.
    pub fn settle(&self, others: &[impl Deref<Target = Self>], limit: Option<Duration>) -> bool {
        let limit = |engine: &Engine| Some(engine.close_timeout(limit));
        self.wind_down(others, limit, Engine::is_settled)
    }

    fn wind_down(
        &self,
        others: &[impl Deref<Target = Self>],
        limit: impl FnOnce(&Engine) -> Option<Duration>,
        is_done: fn(&mut Engine) -> bool,
    ) -> bool {
        if self.is_inherited() {
            return true;
        }
        let limit = {
            let mut state = self.lock();
            let Some(engine) = state.engine() else {
                return true;
            };
            engine.begin_close();
            limit(engine)
        };
        let mut all = Vec::new();
        let others = others.iter().map(Deref::deref);
        let mut listed = others
            .filter(|other| !std::ptr::eq(*other, self))
            .chain([self]);
        let alone = [self];
        let hosts = match listed.try_for_each(|host| try_push(&mut all, host)) {
            Ok(()) => &all[..],
            Err(_) => &alone,
        };
        let is_done = |state: &mut T| self.holds(state) && state.engine().is_none_or(is_done);
        let waited = Wait::new(&Wakeup::new(), limit)
            .looking_every(DRAIN_CHECK)
            .until_here(hosts, is_done);
        waited == Waited::Ready
    }
}
