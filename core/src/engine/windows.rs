//! Making regions, and reaching the windows of peers through our own mapping of them.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::{Ordering, fence};
use core::time::Duration;

use super::connection::Connection;
use super::op::{Detail, Op};
use super::target::rights_for;
use super::{Buffers, Engine, Flags, OpKind, State};
use crate::atomic::{Datatype, Operation};
use crate::device::{Device, DeviceList};
use crate::memory::{SharedMemory, Span, try_push, try_vec};
use crate::region::{Backing, Bounds, Exposed, Window};
use crate::{ErrorKind, Instant, Peer, Region, RegionOptions, Remote, Result, Rights, atomic};

/// How long we may keep the memory of a peer's window after its end, of which no one tells us.
const SWEEP: Duration = Duration::from_secs(1);

/// Our windows, oldest first, for the links that have yet to hear of them.
#[derive(Default)]
pub(super) struct Allocated {
    windows: Vec<Offered>,
    total: u64,
}

struct Offered {
    serial: u64,
    device: &'static str,
    region: Weak<Exposed>,
}

/// A peer's window.
pub(super) struct Mapped {
    key: u64,
    bounds: Bounds,
    window: Window,
}

impl<F: Device> Engine<F> {
    /// Registers these segments as one region, which owns them. On an error they stay where they
    /// are.
    pub fn register(
        &mut self,
        segments: &mut Vec<Vec<u8>>,
        options: &RegionOptions,
    ) -> Result<Region> {
        let mut spans = Vec::new();
        spans.try_reserve_exact(segments.len())?;
        spans.extend(segments.iter_mut().map(|segment| Span {
            start: segment.as_mut_ptr(),
            len: segment.len(),
        }));
        let region = self
            .state
            .insert_region(spans, Backing::Owned(Vec::new().into()), options)?;
        if let Backing::Owned(owner) = &region.exposed().backing {
            core::mem::swap(&mut *owner.lock(), segments);
        }
        Ok(region)
    }

    /// Allocates a window: a region of zeros that peers on this host map, so that their puts, gets
    /// and native atomics need no help from us. Without a device for that, it is a plain region.
    pub fn allocate(&mut self, len: usize, options: &RegionOptions) -> Result<Region> {
        let whole = len
            .checked_add(Window::OVERHEAD)
            .ok_or(ErrorKind::OutOfMemory)?;
        for place in (0..self.devices.count()).filter(|_| options.counter.is_none()) {
            if !self.devices.is_trusted(place) {
                continue;
            }
            let device = self.devices.at(place);
            match device.allocate(whole) {
                Ok(memory) => {
                    return self
                        .state
                        .publish_window(memory, len, device.name(), options);
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                Err(error) => return Err(error),
            }
        }
        // Words, so that atomics find it aligned.
        let mut words = try_vec(0u128, len.div_ceil(16))?;
        let span = Span {
            start: words.as_mut_ptr().cast(),
            len,
        };
        self.state.insert_region(
            try_vec(span, 1)?,
            Backing::Aligned { _words: words },
            options,
        )
    }
}

impl State {
    fn insert_region(
        &self,
        spans: Vec<Span>,
        backing: Backing,
        options: &RegionOptions,
    ) -> Result<Region> {
        let key = options.key.map_or_else(|| self.platform.random(), Ok)?;
        self.domain.insert(key, spans, backing, options)
    }

    fn publish_window(
        &mut self,
        memory: Box<dyn SharedMemory>,
        len: usize,
        device: &'static str,
        options: &RegionOptions,
    ) -> Result<Region> {
        let window = Window::new(memory)
            .filter(|window| window.data().len >= len)
            .ok_or(ErrorKind::OutOfMemory)?;
        let region = self.insert_region(
            try_vec(window.data().take(len), 1)?,
            Backing::Shared(window),
            options,
        )?;
        let exposed = region.exposed();
        if let Backing::Shared(window) = &exposed.backing {
            window.publish(exposed.key, exposed.bounds);
        }
        let Allocated { windows, total } = &mut self.windows;
        windows.retain(|offered| offered.region.strong_count() > 0);
        try_push(
            windows,
            Offered {
                serial: *total,
                device,
                region: Arc::downgrade(exposed),
            },
        )?;
        *total += 1;
        for peer in self.all_peers() {
            self.peers.schedule(peer);
        }
        Ok(region)
    }

    pub(super) fn offer_windows(&mut self, peer: Peer, device: &mut dyn Device) {
        let connection = &mut self.peers[peer];
        if connection.windows_offered == self.windows.total || !connection.flowing {
            return;
        }
        let name = device.name();
        let new = |offered: &&Offered| {
            offered.serial >= connection.windows_offered && offered.device == name
        };
        for region in self
            .windows
            .windows
            .iter()
            .filter(new)
            .filter_map(|offered| offered.region.upgrade())
        {
            if let Backing::Shared(window) = &region.backing {
                device.share(connection.path.link, window.memory());
            }
        }
        connection.windows_offered = self.windows.total;
    }

    pub(super) fn on_mapped(&mut self, peer: Peer, memory: Box<dyn SharedMemory>) {
        let (Some(connection), Some(window)) = (self.peers.get_mut(peer), Window::new(memory))
        else {
            return;
        };
        if let Some((key, bounds)) = window.published() {
            // Without the mapping, the window is still reached through the stream.
            let _ = try_push(
                &mut connection.windows,
                Mapped {
                    key,
                    bounds,
                    window,
                },
            );
        }
        let next = connection.sweep_windows(self.platform.now());
        self.next_timer = self.next_timer.min(next);
    }
}

impl Connection {
    /// Unmaps the windows that have ended, and returns when to look again.
    pub(super) fn sweep_windows(&mut self, now: Instant) -> Instant {
        self.windows.retain(|mapped| mapped.window.is_live());
        match self.windows.is_empty() {
            true => Instant::NEVER,
            false => now + SWEEP,
        }
    }

    /// Waits for our stores to the peer's windows to leave the CPU, as a later load would not.
    #[inline(always)]
    fn drain_stores(&self) {
        if self.has_buffered_stores.get() {
            self.has_buffered_stores.set(false);
            fence(Ordering::SeqCst);
        }
    }

    /// Carries out a one-sided operation here and now, if that needs nothing of the peer. One that
    /// is to fail goes to the peer too, so that there is one judge.
    ///
    /// # Safety
    /// The buffers of `op` are valid as its kind requires.
    pub(super) unsafe fn apply_in_place(&self, op: &Op) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            match (op.kind, &op.detail) {
                _ if !self.is_settled() => false,
                (OpKind::Flush, _) => {
                    self.drain_stores();
                    self.late_error.is_none()
                }
                (OpKind::Put, Detail::Remote(at)) if op.envelope.data.is_none() => {
                    self.put_in_place(*at, &op.buffers, op.post.flags)
                }
                (OpKind::Get, Detail::Remote(at)) => self.get_in_place(*at, &op.buffers),
                (
                    _,
                    Detail::Atomic {
                        at,
                        datatype,
                        operation,
                        compare,
                        results,
                    },
                ) => {
                    let buffers = (&op.buffers, compare, results.as_ref());
                    self.update_in_place(*at, op.len, (*datatype, *operation), buffers)
                        .is_some()
                }
                _ => false,
            }
        }
    }

    /// Whether every earlier access has taken effect, so that the next may be applied in place.
    #[inline(always)]
    pub(super) fn is_settled(&self) -> bool {
        // Earlier puts come first, as they would in the stream.
        fence(Ordering::AcqRel);
        self.in_flight.one_sided == 0
    }

    /// # Safety
    /// `buffers` are readable.
    #[inline(always)]
    pub(super) unsafe fn put_in_place(&self, at: Remote, buffers: &Buffers, flags: Flags) -> bool {
        let Some(target) = self.mapped(at, buffers.len() as u64, Rights::WRITE) else {
            return false;
        };
        // SAFETY: the caller's promise, and `mapped` has checked the range of the window.
        unsafe { buffers.copy_to(target) };
        self.has_buffered_stores.set(true);
        if !flags.contains(Flags::LOCAL) {
            self.drain_stores();
        }
        true
    }

    /// # Safety
    /// `buffers` are writable.
    #[inline(always)]
    pub(super) unsafe fn get_in_place(&self, at: Remote, buffers: &Buffers) -> bool {
        let Some(source) = self.mapped(at, buffers.len() as u64, Rights::READ) else {
            return false;
        };
        self.drain_stores();
        // SAFETY: the caller's promise, and `mapped` has checked the range of the window.
        unsafe { buffers.store(0, source.bytes()) };
        true
    }

    /// # Safety
    /// The operands and comparands are readable, and the results writable.
    #[inline(always)]
    pub(super) unsafe fn update_in_place(
        &self,
        at: Remote,
        len: u64,
        (datatype, operation): (Datatype, Operation),
        (operands, compare, results): (&Buffers, &Buffers, Option<&Buffers>),
    ) -> Option<()> {
        let size = datatype.size();
        let target = self.mapped(at, len, rights_for(operation, results.is_some()))?;
        let operands = operands.contiguous()?;
        // A copying operation holds its comparands behind its operands.
        let compare = if compare.is_empty() {
            operands.skip(target.len)
        } else {
            compare.contiguous()?
        };
        if !datatype.is_native() || !target.start.addr().is_multiple_of(size) {
            return None;
        }
        self.drain_stores();
        for at in (0..target.len).step_by(size) {
            let mut old = [0; 8];
            // SAFETY: the caller's promise. The results may overlap the operands, so each is
            // stored only once its operand is out of use.
            unsafe {
                let [operand, compare] =
                    [operands, compare].map(|all| all.skip(at).take(size).bytes());
                atomic::apply(
                    datatype,
                    operation,
                    target.start.add(at),
                    1,
                    operand,
                    compare,
                    Some(&mut old[..size]),
                );
                results.map(|results| results.store(at, &old[..size]));
            }
        }
        Some(())
    }

    #[inline(always)]
    fn mapped(&self, at: Remote, len: u64, needs: Rights) -> Option<Span> {
        let mapped = self
            .windows
            .iter()
            .find(|mapped| mapped.key == at.key && mapped.window.is_live())?;
        let offset = mapped.bounds.check(at.address, len, needs).ok()?;
        Some(mapped.window.data().skip(offset).take(len as usize))
    }
}
