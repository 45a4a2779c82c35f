//! The thread that stands in for the silicon of a context. It runs in the process that first had the
//! context, for as long as anyone has it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use memmap2::MmapRaw;
use tagwire_core::Instant;
use tagwire_core::memory::Span;
use tagwire_core::mmio::Region;
use tagwire_devices::hfi1::model::{Assignment, Card, Layout, MAX_PACKET, Port};
use tagwire_os_posix::errno::own;
use tagwire_os_posix::platform::System;

use super::guest::Door;
use super::wire::Wire;
use crate::Linux;

/// Nothing tells the thread of a store to the send ring, so it looks: often while there is
/// traffic, and ever more seldom after that.
const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(4);
/// The most packets that one step takes off the wire.
const BATCH: usize = 64;

/// The first node of a context, which is its subcontext 0.
pub(super) struct Host {
    pub silicon: Arc<Silicon>,
    /// The thread, and the process that has it: a forked child has not.
    thread: Option<(JoinHandle<()>, u32)>,
}

pub(super) struct Silicon {
    state: Mutex<State>,
    pub memory: File,
    bell: Arc<File>,
    started: std::time::Instant,
}

pub(super) struct State {
    pub card: Card,
    wire: Wire,
    last_busy: Instant,
    pub has_sleeper: bool,
    pub has_rung: bool,
}

impl Host {
    /// Takes a free context of `port`. Those who are to share it come in by `door`.
    pub fn start(
        port: &Arc<Port>,
        request: &Assignment,
        door: Option<Door>,
        bell: &Arc<File>,
    ) -> io::Result<Self> {
        // SAFETY: neither call has any requirement.
        let (page, user) = unsafe { (libc::sysconf(libc::_SC_PAGESIZE), libc::getuid()) };
        let layout = Layout::shared(&port.config, page as usize, request.subcontexts.into());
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
        let (wire, context) = Wire::attach(port)?;
        let (socket, marker) = (wire.as_fd().as_raw_fd(), u64::from_ne_bytes(marker));
        let card = Card::new(port.clone(), context, user, (layout, region), marker);
        let mut card = card.map_err(io::Error::other)?;
        card.assign(request).map_err(io::Error::from_raw_os_error)?;
        let silicon = Arc::new(Silicon {
            state: Mutex::new(State {
                card,
                wire,
                last_busy: Instant(0),
                has_sleeper: false,
                has_rung: false,
            }),
            memory,
            bell: bell.clone(),
            started: std::time::Instant::now(),
        });
        let runner = silicon.clone();
        let thread =
            tagwire_os_posix::thread::spawn("hfi1-model", move || runner.run(socket, door));
        Ok(Self {
            silicon,
            thread: Some((thread.map_err(io::Error::other)?, std::process::id())),
        })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((thread, process)) if process == std::process::id() => {
                // A card would have sent what is in the ring by now.
                let mut state = self.silicon.step();
                state.card.leave(0);
                let is_last = !state.card.is_in_use();
                drop(state);
                if is_last {
                    let _ = thread.join();
                }
            }
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Silicon {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn now(&self) -> Instant {
        Instant(0) + self.started.elapsed()
    }

    fn run(&self, socket: RawFd, mut door: Option<Door>) {
        loop {
            let mut state = self.step();
            if !state.card.is_in_use() {
                return;
            }
            (door.iter_mut()).for_each(|door| door.serve(&mut state.card, &self.memory));
            let nap = ((self.now() - state.last_busy) / 4).clamp(SHORTEST_NAP, LONGEST_NAP);
            drop(state);
            let timeout = libc::timespec {
                tv_sec: 0,
                tv_nsec: nap.subsec_nanos().into(),
            };
            let watch = |fd| libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            };
            let guests = door.iter().flat_map(Door::descriptors);
            let mut all: Vec<_> = guests.chain([socket]).map(watch).collect();
            // SAFETY: there are that many entries, and no signal mask.
            unsafe { libc::ppoll(all.as_mut_ptr(), all.len() as _, &timeout, std::ptr::null()) };
        }
    }

    pub fn step(&self) -> MutexGuard<'_, State> {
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
            state.has_rung = (&*self.bell).write(&1u64.to_ne_bytes()).is_ok();
        }
        guard
    }
}
