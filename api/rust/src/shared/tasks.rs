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
    /// Those that wait for an event.
    pub listeners: Vec<Waker>,
    /// Those that wait for an unmatched message, with the engine's clock when they last looked.
    onlookers: Vec<(Waker, u64)>,
}

impl Driven for State {
    #[inline]
    fn engine(&mut self) -> Option<&mut Engine> {
        Some(self.raw())
    }

    #[inline]
    fn progress(&mut self) -> bool {
        self.endpoint.progress()
    }
}

impl State {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            wakers: HashMap::new(),
            listeners: Vec::new(),
            onlookers: Vec::new(),
        }
    }

    #[inline]
    pub fn raw(&mut self) -> &mut Engine {
        // SAFETY: this module and the hosting layer only look at it, arm it and close it.
        unsafe { self.endpoint.raw() }
    }

    pub fn has_event(&mut self) -> bool {
        self.raw().has_event()
    }

    pub fn is_closing(&mut self) -> bool {
        self.raw().is_closing()
    }

    pub fn has_tasks(&self) -> bool {
        !self.wakers.is_empty() || !self.listeners.is_empty()
    }

    fn has_news_for_listeners(&mut self) -> bool {
        !self.listeners.is_empty() && (self.has_event() || self.is_closing())
    }

    /// Has a task that waits for an operation also woken by the next message that matches nothing.
    pub fn look_on(&mut self, waker: &Waker) {
        let clock = self.raw().arrival_clock();
        if !self.onlookers.iter().any(|it| it.0.will_wake(waker)) {
            self.onlookers.push((waker.clone(), clock));
        }
    }

    fn outdated_onlooker(&mut self) -> Option<usize> {
        let clock = self.raw().arrival_clock();
        self.onlookers.iter().position(|it| it.1 != clock)
    }

    fn next_waker(&mut self) -> Option<Waker> {
        if let Some(place) = self.outdated_onlooker() {
            return Some(self.onlookers.swap_remove(place).0);
        }
        if self.has_news_for_listeners() {
            return self.listeners.pop();
        }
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
        let (waker, is_needed) = (state.next_waker(), state.has_tasks());
        // An executor may poll the task from inside `wake`.
        drop(state);
        match waker {
            Some(waker) => waker.wake(),
            None if is_needed => drop(wait.until(&[host], |state| {
                state.endpoint.has_ended()
                    || state.outdated_onlooker().is_some()
                    || state.has_news_for_listeners()
                    || !state.has_tasks()
            })),
            None => drop(wait.idle()),
        }
    }
}
