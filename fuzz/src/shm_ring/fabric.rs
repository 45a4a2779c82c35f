//! Shared memory and one line between two devices, on the heap.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use tagwire_core::device::Link;
use tagwire_core::handshake::Greeting;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{Address, ErrorKind, Result};
use tagwire_devices::shm::{Fabric, Letter};

#[derive(Clone)]
#[repr(align(4096))]
struct Page {
    _bytes: [u8; 4096],
}

/// Memory that lasts as long as its [`Host`].
#[derive(Clone, Copy)]
pub struct Memory(Span, u64);

impl SharedMemory for Memory {
    fn span(&self) -> Span {
        self.0
    }

    fn handle(&self) -> u64 {
        self.1
    }
}

#[derive(Default)]
struct State {
    pages: Vec<Vec<Page>>,
    memories: Vec<Memory>,
    /// For each side: its link, and the letters to it.
    links: [Option<Link>; 2],
    letters: [VecDeque<Letter<Memory>>; 2],
    is_hung_up: bool,
}

/// What the two sides share.
#[derive(Clone, Default)]
pub struct Host(Arc<Mutex<State>>);

impl Host {
    /// Side 0 calls side 1.
    pub fn side(&self, number: usize) -> Side {
        Side(self.clone(), number)
    }

    pub fn spans(&self) -> Vec<Span> {
        self.state().memories.iter().map(Memory::span).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(|failed| failed.into_inner())
    }
}

pub struct Side(Host, usize);

impl Fabric for Side {
    type Memory = Memory;
    type Line = ();

    fn listen(&mut self, _: &Address) -> Result<()> {
        Ok(())
    }

    fn allocate(&mut self, len: usize) -> Result<Memory> {
        let mut pages = vec![Page { _bytes: [0; _] }; len.div_ceil(size_of::<Page>())];
        let (start, state) = (pages.as_mut_ptr().cast(), &mut *self.0.state());
        let memory = Memory(Span { start, len }, state.memories.len() as u64);
        state.pages.push(pages);
        state.memories.push(memory);
        Ok(memory)
    }

    fn dial(&mut self, _: &Address, link: Link) -> Result<Option<()>> {
        self.0.state().links[self.1] = Some(link);
        Ok(Some(()))
    }

    fn pick_up(&mut self, link: Link) -> Option<()> {
        let links = &mut self.0.state().links;
        (links[0].is_some() && links[self.1].is_none()).then(|| links[self.1] = Some(link))
    }

    fn hang_up(&mut self, (): ()) {
        self.0.state().is_hung_up = true;
    }

    fn post(&mut self, (): &(), greeting: Option<&Greeting>, handles: &[u64]) -> Result<bool> {
        let state = &mut *self.0.state();
        let enclosed = handles.iter().map(|at| state.memories[*at as usize]);
        state.letters[1 - self.1].push_back(Letter {
            greeting: greeting.copied(),
            enclosed: Ok(enclosed.collect()),
        });
        Ok(true)
    }

    fn collect(&mut self, (): &()) -> Result<Option<Letter<Memory>>> {
        let mut state = self.0.state();
        match state.letters[self.1].pop_front() {
            None if state.is_hung_up => Err(ErrorKind::PeerLost.into()),
            letter => Ok(letter),
        }
    }

    fn news(&mut self, lines: &mut heapless::Vec<Link, 64>) -> bool {
        let link = self.0.state().links[self.1];
        lines.extend(link);
        link.is_none()
    }
}
