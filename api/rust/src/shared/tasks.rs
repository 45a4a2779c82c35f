//! The tasks that await a shared endpoint's operations, and the thread that wakes them.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::task::Waker;

use crate::Endpoint;
use crate::raw::host::{Control, Driven, Hosted};
use crate::raw::{Engine, OpId};

/// What lies behind a shared endpoint's lock.
pub(super) struct State {
    pub endpoint: Endpoint,
    /// The tasks that wait, by their operations.
    pub wakers: HashMap<OpId, Waker>,
}

impl Driven for State {
    #[inline]
    fn engine(&mut self) -> Option<&mut Engine> {
        // SAFETY: the hosting layer only arms it and asks it when to rest.
        Some(unsafe { self.endpoint.raw() })
    }

    #[inline]
    fn progress(&mut self) -> bool {
        self.endpoint.progress()
    }
}

impl State {
    fn next_waker(&mut self) -> Option<Waker> {
        loop {
            if let Some(waker) = self.wakers.remove(&self.endpoint.next_ended()?) {
                return Some(waker);
            }
        }
    }
}

/// Makes progress while any task waits. It must be woken when one does where none did.
pub(super) fn serve(host: &Hosted<State>, control: &Control) {
    while let Some(mut wait) = control.next_wait() {
        let mut state = host.lock();
        let (waker, is_needed) = (state.next_waker(), !state.wakers.is_empty());
        // An executor may poll the task from inside `wake`.
        drop(state);
        match waker {
            Some(waker) => waker.wake(),
            None if is_needed => drop(wait.until(&[host], |state| {
                state.endpoint.has_ended() || state.wakers.is_empty()
            })),
            None => drop(wait.idle()),
        }
    }
}
