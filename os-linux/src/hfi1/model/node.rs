//! A model behind a device node, with the thread that stands in for its silicon.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use memmap2::MmapRaw;
use tagwire_core::Instant;
use tagwire_core::memory::Span;
use tagwire_core::mmio::Region;
use tagwire_devices::hfi1::model::{Access, Card, Layout, MAX_PACKET, Mishap, Port, Statistics};
use tagwire_os_posix::errno::own;
use tagwire_os_posix::platform::System;

use super::wire::Wire;
use crate::Linux;
use crate::hfi1::Node;

/// Nothing tells the thread of a store to the send ring, so it looks: often while there is
/// traffic, and ever more seldom after that.
const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(4);
/// The most packets that one step takes off the wire.
const BATCH: usize = 64;

/// An open node of the model. Dropping it frees its context.
pub struct ModelNode {
    shared: Arc<Shared>,
    memory: File,
    /// The thread, and the process that has it: a forked child has not.
    thread: Option<(JoinHandle<()>, u32)>,
}

struct Shared {
    state: Mutex<State>,
    /// An event counter, readable once a packet has arrived for a sleeper.
    bell: File,
    started: std::time::Instant,
    is_closed: AtomicBool,
}

struct State {
    card: Card,
    wire: Wire,
    last_busy: Instant,
    has_sleeper: bool,
    has_rung: bool,
}

impl ModelNode {
    pub(super) fn open(port: Arc<Port>) -> io::Result<Self> {
        // SAFETY: neither call has any requirement.
        let (page, user) = unsafe { (libc::sysconf(libc::_SC_PAGESIZE), libc::getuid()) };
        let layout = Layout::new(&port.config, page as usize);
        // SAFETY: the name is a C string, and the descriptor is new.
        let memory = unsafe {
            own(libc::memfd_create(
                c"hfi1-model".as_ptr(),
                libc::MFD_CLOEXEC,
            ))
        };
        let memory = File::from(memory?);
        memory.set_len(layout.size() as u64)?;
        let mapping = MmapRaw::map_raw(&memory)?;
        let span = Span {
            start: mapping.as_mut_ptr(),
            len: mapping.len(),
        };
        // SAFETY: the owner is the mapping, of a file that no one shrinks.
        let region = unsafe { Region::new(span, Arc::new(mapping)) };

        let mut marker = [0; 8];
        Linux::fill_random(&mut marker)?;
        let (wire, context) = Wire::attach(&port)?;
        let socket = wire.as_fd().as_raw_fd();
        let card = Card::new(
            port,
            context,
            user,
            (layout, region),
            u64::from_ne_bytes(marker),
        );
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                card: card.map_err(io::Error::other)?,
                wire,
                last_busy: Instant(0),
                has_sleeper: false,
                has_rung: false,
            }),
            bell: Linux::waker()?.0.into(),
            started: std::time::Instant::now(),
            is_closed: AtomicBool::new(false),
        });
        let silicon = shared.clone();
        let thread = tagwire_os_posix::thread::spawn("hfi1-model", move || silicon.run(socket));
        let thread = thread.map_err(io::Error::other)?;
        Ok(Self {
            shared,
            memory,
            thread: Some((thread, std::process::id())),
        })
    }

    /// What its context has seen, once it has dealt with what is waiting.
    pub fn statistics(&self) -> Statistics {
        self.shared.step().card.statistics()
    }

    /// Makes something go wrong now.
    pub fn inject(&self, mishap: Mishap) {
        self.shared.lock().card.inject(self.shared.now(), mishap);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn now(&self) -> Instant {
        Instant(0) + self.started.elapsed()
    }

    fn run(&self, socket: RawFd) {
        while !self.is_closed.load(Ordering::Relaxed) {
            let last_busy = self.step().last_busy;
            let nap = ((self.now() - last_busy) / 4).clamp(SHORTEST_NAP, LONGEST_NAP);
            let timeout = libc::timespec {
                tv_sec: 0,
                tv_nsec: nap.subsec_nanos().into(),
            };
            let mut arrival = libc::pollfd {
                fd: socket,
                events: libc::POLLIN,
                revents: 0,
            };
            // SAFETY: there is one entry, and no signal mask.
            unsafe { libc::ppoll(&mut arrival, 1, &timeout, std::ptr::null()) };
        }
    }

    fn step(&self) -> MutexGuard<'_, State> {
        let mut guard = self.lock();
        let (state, now) = (&mut *guard, self.now());
        let State { card, wire, .. } = state;
        let mut busy = card.transmit(now, |lid, context, packet| {
            wire.send((lid, context), packet)
        });
        let mut buffer = [0; MAX_PACKET];
        for _ in 0..BATCH {
            let Some(packet) = wire.receive(&mut buffer) else {
                break;
            };
            card.arrive(packet);
            busy = true;
        }
        if busy {
            state.last_busy = now;
        }
        if state.has_sleeper && state.card.is_readable() {
            state.has_sleeper = false;
            state.has_rung = (&self.bell).write(&1u64.to_ne_bytes()).is_ok();
        }
        guard
    }
}

// SAFETY: the model answers as the driver does, and `locate` keeps mappings within `memory`.
unsafe impl Node for Arc<ModelNode> {
    unsafe fn ioctl(&self, request: u32, argument: &mut [u8]) -> io::Result<()> {
        let answer = self.shared.step().card.ioctl(request, argument);
        answer.map_err(io::Error::from_raw_os_error)
    }

    fn backing(&self, offset: u64, len: usize, protection: i32) -> io::Result<(RawFd, i64)> {
        let access = Access {
            read: protection & libc::PROT_READ != 0,
            write: protection & libc::PROT_WRITE != 0,
        };
        let place = self.shared.lock().card.locate(offset, len, access);
        let place = place.map_err(io::Error::from_raw_os_error)?;
        Ok((self.memory.as_raw_fd(), place as i64))
    }

    fn poll(&self) -> bool {
        let mut state = self.shared.step();
        if state.card.is_readable() {
            return true;
        }
        if std::mem::take(&mut state.has_rung) {
            // It was rung, so this cannot fail.
            let _ = (&self.shared.bell).read(&mut [0; 8]);
        }
        state.has_sleeper = true;
        false
    }

    fn descriptor(&self) -> RawFd {
        self.shared.bell.as_raw_fd()
    }
}

impl Drop for ModelNode {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((thread, process)) if process == std::process::id() => {
                // A card would have sent what is in the ring by now.
                drop(self.shared.step());
                self.shared.is_closed.store(true, Ordering::Relaxed);
                let _ = thread.join();
            }
            inherited => std::mem::forget(inherited),
        }
    }
}
