//! What becomes of handles that are dropped while the engine still uses what they own.
//!
//! A handle has no reference to its endpoint, so it leaves its buffer in a shared place. The
//! endpoint collects it before it next matches anything, and frees it when the engine is done.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::ManuallyDrop;
use core::sync::atomic::{AtomicBool, Ordering};

use spin::Mutex;

use crate::device::Device;
use crate::engine::{ClaimId, Engine, OpId, Queue};
use crate::memory::{try_arc, try_push};
use crate::{Result, error};

/// How many orphans one progress looks at.
const CHECKS: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Remains {
    Op { id: OpId, cancel: bool },
    Queue(Queue),
    Claim(ClaimId),
}

struct Orphan {
    remains: Remains,
    _buffer: Box<dyn Send>,
}

#[derive(Default)]
struct Doorstep {
    occupied: AtomicBool,
    orphans: Mutex<Vec<Orphan>>,
}

/// A handle's tie to the endpoint that made it.
pub(super) struct Tie(Arc<Doorstep>);

impl Tie {
    /// With no memory to note the buffer in, it is leaked, which is safe.
    pub fn abandon<B: Send + 'static>(&self, remains: Remains, buffer: B) {
        let buffer = ManuallyDrop::new(buffer);
        let Ok(place) = crate::memory::try_box(core::mem::MaybeUninit::<B>::uninit()) else {
            return;
        };
        let mut orphans = self.0.orphans.lock();
        if orphans.try_reserve(1).is_ok() {
            let buffer: Box<B> = Box::write(place, ManuallyDrop::into_inner(buffer));
            orphans.push(Orphan {
                remains,
                _buffer: buffer,
            });
            self.0.occupied.store(true, Ordering::Release);
        }
    }
}

pub(super) struct Orphanage {
    doorstep: Arc<Doorstep>,
    /// Ties that were handed back, so that a request costs no atomic operation.
    spare: Vec<Tie>,
    adopted: VecDeque<Orphan>,
}

impl Orphanage {
    pub fn new() -> Result<Self> {
        Ok(Self {
            doorstep: try_arc(Doorstep::default())?,
            spare: Vec::new(),
            adopted: VecDeque::new(),
        })
    }

    #[inline(always)]
    pub fn tie(&mut self) -> Tie {
        self.spare
            .pop()
            .unwrap_or_else(|| Tie(self.doorstep.clone()))
    }

    #[inline(always)]
    pub fn untie(&mut self, tie: Tie) {
        // Without room to keep it, it is simply dropped.
        let _ = try_push(&mut self.spare, tie);
    }

    #[inline(always)]
    pub fn check(&self, tie: &Tie) -> Result<()> {
        if Arc::ptr_eq(&tie.0, &self.doorstep) {
            Ok(())
        } else {
            Err(error!(Invalid, "this handle belongs to another endpoint"))
        }
    }

    #[inline(always)]
    pub fn tend<F: Device>(&mut self, engine: &mut Engine<F>) {
        if self.doorstep.occupied.load(Ordering::Acquire) {
            self.adopt(engine);
        }
    }

    /// Stays set while there are orphans, so that `tend` has one thing to test.
    #[cold]
    fn adopt<F: Device>(&mut self, engine: &mut Engine<F>) {
        let mut arrivals = self.doorstep.orphans.lock();
        for orphan in &*arrivals {
            match orphan.remains {
                Remains::Op { id, cancel: true } => drop(engine.cancel(id)),
                Remains::Queue(queue) => engine.cancel_receives(queue),
                _ => {}
            }
        }
        let checks = CHECKS + arrivals.len();
        if self.adopted.try_reserve(arrivals.len()).is_ok() {
            self.adopted.extend(arrivals.drain(..));
        }
        for _ in 0..checks.min(self.adopted.len()) {
            let still_used = self
                .adopted
                .pop_front()
                .filter(|orphan| !is_over(orphan.remains, engine));
            self.adopted.extend(still_used);
        }
        self.doorstep.occupied.store(
            !self.adopted.is_empty() || !arrivals.is_empty(),
            Ordering::Release,
        );
    }
}

fn is_over<F: Device>(remains: Remains, engine: &mut Engine<F>) -> bool {
    match remains {
        Remains::Op { id, .. } => engine.take(id).is_some() || !engine.is_pending(id),
        Remains::Claim(claim) => !engine
            .discard(claim)
            .is_err_and(|error| error.kind() != crate::ErrorKind::Invalid),
        Remains::Queue(queue) => {
            let over = engine.pending(queue).next().is_none();
            if over {
                engine.close_queue(queue);
            }
            over
        }
    }
}
