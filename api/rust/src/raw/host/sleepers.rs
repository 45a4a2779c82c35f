//! Who sleeps on one engine, and which of them a change concerns.
//!
//! One sleeper at a time watches the engine's descriptor. The others follow: they are woken only
//! when what they wait for has happened. A visit by another thread disarms the devices, and arming
//! them again after each one would slow a busy thread down. So the watcher then stands by for a
//! while, and leaves progress to the visitor.
//!
//! | Role | Event | Next role |
//! |---|---|---|
//! | watcher | a visit | standby, woken |
//! | standby | its time is up, and there were more visits | standby, for longer |
//! | standby | its time is up, and there were none | watcher |
//! | standby | it finds another watcher or standby | follower |
//! | follower | the last watcher or standby leaves | standby, woken |
//! | alarm | a visit | woken and removed |

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::wakeup::Signal;
use crate::Result;
use crate::raw::Instant;
use crate::raw::memory::try_push;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Watcher,
    Standby,
    Follower,
    /// The program sleeps on an [`Alarm`](super::Alarm), or may. No one can rely on it.
    Alarm,
}

/// Whether what a sleeper waits for has happened.
pub(super) type Condition<'a, T> = dyn Fn(&mut T) -> bool + Sync + 'a;

struct Sleeper<T: 'static> {
    signal: Arc<Signal>,
    role: Role,
    /// Without one, every change wakes it.
    condition: Option<NonNull<Condition<'static, T>>>,
}

// SAFETY: the pointer stands for a shared reference to something `Sync`.
unsafe impl<T> Send for Sleeper<T> {}

impl<T> Sleeper<T> {
    fn is_concerned(&self, state: &mut T) -> Option<bool> {
        // SAFETY: whoever added the sleeper keeps the condition alive until it is removed.
        Some(unsafe { self.condition?.as_ref() }(state))
    }
}

pub(super) struct Sleepers<T: 'static> {
    list: Vec<Sleeper<T>>,
    /// While the devices are armed for these sleepers: when the engine next needs progress.
    armed_until: Option<Instant>,
    visited: bool,
}

impl<T> Sleepers<T> {
    pub const fn new() -> Self {
        Self {
            list: Vec::new(),
            armed_until: None,
            visited: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// Adds a sleeper, unless it is there.
    ///
    /// # Safety
    /// `condition` lives until the sleeper is removed.
    pub unsafe fn add(
        &mut self,
        signal: &Arc<Signal>,
        role: Role,
        condition: Option<&Condition<'_, T>>,
    ) -> Result<()> {
        if self.find(signal).is_some() {
            return Ok(());
        }
        // SAFETY: only the lifetime changes, and the caller answers for that.
        let erase = |condition| unsafe {
            std::mem::transmute::<NonNull<Condition<'_, T>>, NonNull<Condition<'static, T>>>(
                NonNull::from_ref(condition),
            )
        };
        let sleeper = Sleeper {
            signal: signal.clone(),
            role,
            condition: condition.map(erase),
        };
        try_push(&mut self.list, sleeper)
    }

    /// Removes a sleeper, and sees to it that one of the rest makes progress.
    pub fn remove(&mut self, signal: &Arc<Signal>) {
        self.list.retain(|held| !Arc::ptr_eq(&held.signal, signal));
        if !self.has_other(signal, Role::Watcher)
            && !self.has_other(signal, Role::Standby)
            && let Some(next) = self.list.iter_mut().find(|s| s.role == Role::Follower)
        {
            next.role = Role::Standby;
            next.signal.wake();
        }
    }

    fn find(&mut self, signal: &Arc<Signal>) -> Option<&mut Sleeper<T>> {
        let is_it = |held: &&mut Sleeper<T>| Arc::ptr_eq(&held.signal, signal);
        self.list.iter_mut().find(is_it)
    }

    pub fn set_role(&mut self, signal: &Arc<Signal>, role: Role) {
        if let Some(sleeper) = self.find(signal) {
            sleeper.role = role;
        }
    }

    pub fn has_other(&self, signal: &Arc<Signal>, role: Role) -> bool {
        let is_other = |held: &Sleeper<T>| held.role == role && !Arc::ptr_eq(&held.signal, signal);
        self.list.iter().any(is_other)
    }

    /// When the sleep must end, if this sleeper watches and no one has disturbed it.
    pub fn watches_until(&mut self, signal: &Arc<Signal>) -> Option<Instant> {
        let watches = self.find(signal)?.role == Role::Watcher;
        self.armed_until.filter(|_| watches)
    }

    /// Whether there was a visit since the last time that this was asked.
    pub fn take_visited(&mut self) -> bool {
        std::mem::take(&mut self.visited)
    }

    /// A thread has used the engine, and may have `changed` what sleepers wait for.
    pub fn note_visit(&mut self, state: &mut T, changed: bool) {
        self.visited = true;
        if self.armed_until.take().is_some() {
            self.wake_watchers();
        }
        if changed {
            self.wake_concerned(state, true);
        }
    }

    /// A thread has found no work, and has armed the devices until `until`.
    pub fn note_arming(&mut self, state: &mut T, until: Instant) {
        if self.armed_until.is_some_and(|before| until < before) {
            self.wake_watchers();
        }
        self.armed_until = Some(until);
        self.visited = false;
        // A timer may have failed an operation without counting as work.
        self.wake_concerned(state, false);
    }

    fn wake_watchers(&mut self) {
        self.list.retain_mut(|sleeper| {
            if matches!(sleeper.role, Role::Watcher | Role::Alarm) {
                sleeper.signal.wake();
            }
            if sleeper.role == Role::Watcher {
                sleeper.role = Role::Standby;
            }
            sleeper.role != Role::Alarm
        });
    }

    fn wake_concerned(&self, state: &mut T, if_unknown: bool) {
        for sleeper in &self.list {
            if !sleeper.signal.is_awake() && sleeper.is_concerned(state).unwrap_or(if_unknown) {
                sleeper.signal.wake();
            }
        }
    }
}
