//! What becomes of handles that are dropped while the engine still uses what they own.
//!
//! A handle has no reference to its endpoint, so it leaves its buffer in a shared place. The
//! endpoint collects it before it next matches anything, and frees it when the engine is done.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::sync::atomic::{AtomicBool, Ordering};

use spin::Mutex;

use super::lent::InUse;
use crate::device::Device;
use crate::engine::{ClaimId, Engine, OpId, Queue};
use crate::memory::{try_arc, try_box, try_push};
use crate::{Result, error};

/// How many orphans one progress looks at.
const CHECKS: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Resource {
    Op { id: OpId, cancel: bool },
    Queue(Queue),
    Claim(ClaimId),
}

struct Orphan {
    resource: Resource,
    _buffer: Box<dyn Send>,
}

#[derive(Default)]
struct DropList {
    has_any: AtomicBool,
    orphans: Mutex<Vec<Orphan>>,
}

/// A token that tells which endpoint made a handle.
pub(super) struct Owner(Arc<DropList>);

impl Owner {
    /// With no memory to note the buffer in, it is leaked, which is safe.
    pub fn abandon<B: Send + 'static>(&self, resource: Resource, buffer: InUse<B>) {
        let buffer = ManuallyDrop::new(buffer);
        let Ok(place) = try_box(MaybeUninit::<InUse<B>>::uninit()) else {
            return;
        };
        let mut orphans = self.0.orphans.lock();
        if orphans.try_reserve(1).is_ok() {
            let buffer: Box<InUse<B>> = Box::write(place, ManuallyDrop::into_inner(buffer));
            orphans.push(Orphan {
                resource,
                _buffer: buffer,
            });
            self.0.has_any.store(true, Ordering::Release);
        }
    }
}

pub(super) struct Orphans {
    dropped: Arc<DropList>,
    /// Tokens that were handed back, so that a request costs no atomic operation.
    spare: Vec<Owner>,
    adopted: VecDeque<Orphan>,
}

impl Orphans {
    pub fn new() -> Result<Self> {
        Ok(Self {
            dropped: try_arc(DropList::default())?,
            spare: Vec::new(),
            adopted: VecDeque::new(),
        })
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn token(&mut self) -> Owner {
        self.spare
            .pop()
            .unwrap_or_else(|| Owner(self.dropped.clone()))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn keep_token(&mut self, owner: Owner) {
        // Without room to keep it, it is simply dropped.
        let _ = try_push(&mut self.spare, owner);
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn check(&self, owner: &Owner) -> Result<()> {
        if Arc::ptr_eq(&owner.0, &self.dropped) {
            Ok(())
        } else {
            Err(error!(Invalid, "this handle belongs to another endpoint"))
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn reap<F: Device>(&mut self, engine: &mut Engine<F>) {
        if self.dropped.has_any.load(Ordering::Acquire) {
            self.adopt(engine);
        }
    }

    /// Stays set while there are orphans, so that `reap` has one thing to test.
    #[cold]
    fn adopt<F: Device>(&mut self, engine: &mut Engine<F>) {
        let mut arrivals = self.dropped.orphans.lock();
        for orphan in &*arrivals {
            match orphan.resource {
                Resource::Op { id, cancel: true } => drop(engine.cancel(id)),
                Resource::Queue(queue) => engine.cancel_receives(queue),
                _ => {}
            }
        }
        let checks = CHECKS + arrivals.len();
        if self.adopted.try_reserve(arrivals.len()).is_ok() {
            self.adopted.extend(arrivals.drain(..));
        }
        // Dropping a buffer runs the program's code, which may drop another handle.
        drop(arrivals);
        for _ in 0..checks.min(self.adopted.len()) {
            let still_used = self
                .adopted
                .pop_front()
                .filter(|orphan| !is_over(orphan.resource, engine));
            self.adopted.extend(still_used);
        }
        let arrivals = self.dropped.orphans.lock();
        let any_left = !self.adopted.is_empty() || !arrivals.is_empty();
        self.dropped.has_any.store(any_left, Ordering::Release);
    }
}

fn is_over<F: Device>(resource: Resource, engine: &mut Engine<F>) -> bool {
    match resource {
        Resource::Op { id, .. } => engine.take(id).is_some() || !engine.is_pending(id),
        Resource::Claim(claim) => !engine
            .discard(claim)
            .is_err_and(|error| error.kind() != crate::ErrorKind::Invalid),
        Resource::Queue(queue) => {
            let over = engine.pending(queue).next().is_none();
            if over {
                engine.close_queue(queue);
            }
            over
        }
    }
}
