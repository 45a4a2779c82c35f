//! The process's one endpoint, and its peers.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{ptr, slice};

use tagwire::raw::host::{Driven, Hosted};
use tagwire::raw::memory::{try_arc, try_box};
use tagwire::raw::{Engine, OpId, Policy, Post, Queue};
use tagwire::{Address, Options, Peer, Result};

use crate::abi::{ADDRESS_LEN, Outcome};
use crate::burst::Burst;
use crate::transfer::{Staged, Staging, Transfer};
use crate::{courier, failure, identity};

/// Where all completions go.
pub const QUEUE: Queue = Queue::FIRST;

pub struct Pml {
    pub engine: Engine,
    /// By Open MPI's name for the process.
    peers: HashMap<u64, Peer>,
    pub last_stream: u32,
    /// How many buffered sends are under way.
    pub buffered: isize,
    /// Some device may need our progress for a send that has completed.
    pub is_lossy: bool,
    pub burst: Burst,
}

/// What the context of a completion points to, kept in its label.
pub mod label {
    /// A [`Transfer`](crate::transfer::Transfer).
    pub const PLAIN: u16 = 0;
    /// A boxed [`Staged`](crate::transfer::Staged).
    pub const STAGED: u16 = 1;
    /// Nothing: the copy of a short send, which is heard of only if it fails.
    pub const COPY: u16 = 2;
    /// A boxed [`Stream`](crate::stream::Stream), whose announcement this is.
    pub const ANNOUNCEMENT: u16 = 3;
    /// The same, and this plus the slot is one of its chunks.
    pub const CHUNK: u16 = 4;
}

impl Pml {
    #[inline]
    pub fn end_batch(&mut self) {
        self.burst.flush(&mut self.engine);
    }

    #[inline]
    pub fn count_send(&mut self, peer: Peer) {
        self.burst.count(peer, &self.engine);
    }

    #[inline(always)]
    pub fn post(&self, label: u16, context: u64) -> Post {
        Post {
            context,
            label,
            queue: QUEUE,
            ..Post::default()
        }
    }

    /// Has `operation` post the one message of a transfer. Its completion then owns `staging`.
    #[inline(always)]
    pub fn start(
        &mut self,
        transfer: Transfer,
        staging: Option<Staging>,
        operation: impl FnOnce(&mut Engine, Post) -> Result<Option<OpId>>,
    ) -> Result<()> {
        let staged = staging.map(|staging| try_box(Staged { transfer, staging }));
        let staged = staged.transpose()?.map(Box::into_raw);
        let post = match staged {
            Some(staged) => self.post(label::STAGED, staged as u64),
            None => self.post(label::PLAIN, transfer.context()),
        };
        let posted = operation(&mut self.engine, post);
        if let (Err(_), Some(staged)) = (&posted, staged) {
            // SAFETY: no completion will come for it.
            drop(unsafe { Box::from_raw(staged) });
        }
        if let Some(operation) = posted? {
            transfer.set_operation(operation);
        }
        Ok(())
    }
}

impl Driven for Pml {
    #[inline(always)]
    fn engine(&mut self) -> Option<&mut Engine> {
        Some(&mut self.engine)
    }
}

/// An `Arc`, from the open to the close. MPI lets no other thread run a call during either.
static HOST: AtomicPtr<Hosted<Pml>> = AtomicPtr::new(ptr::null_mut());

/// The endpoint. Open MPI may still poll after it has closed the PML.
#[inline(always)]
pub fn host_if_open() -> Option<&'static Hosted<Pml>> {
    // SAFETY: it is freed only by the close, which first ends the courier.
    unsafe { HOST.load(Relaxed).as_ref() }
}

/// The endpoint, for a call that Open MPI makes only while the PML is open.
#[inline(always)]
pub fn host() -> &'static Hosted<Pml> {
    // SAFETY: as above, and every such call needs a communicator, which ends before the PML.
    unsafe { &*HOST.load(Relaxed) }
}

/// Runs the usual case of a call, if the lock can be had without a call. `None` means that nothing
/// has changed, so the call starts again in its general form.
#[inline(always)]
pub fn quickly<R>(action: impl FnOnce(&mut Pml) -> Option<R>) -> Option<R> {
    // SAFETY: only the calls from C use this, before they lock, and none comes under the lock.
    unsafe { host().if_uncontended(action) }
}

fn open() -> Result<Address> {
    let mut engine = Options::new().open_engine()?;
    engine.set_policy(Policy::REDIAL | Policy::QUIET_CLOSE);
    courier::configure()?;
    let address = *engine.address();
    // This is `QUEUE`.
    engine.open_queue()?;
    let pml = Pml {
        is_lossy: engine.has_lossy_device(),
        buffered: 0,
        burst: Burst::default(),
        engine,
        peers: HashMap::new(),
        last_stream: 0,
    };
    HOST.store(
        Arc::into_raw(try_arc(Hosted::new(pml))?).cast_mut(),
        Relaxed,
    );
    courier::review();
    log::info!("Open MPI's messages take the PML");
    Ok(address)
}

#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_open(address: &mut [u8; ADDRESS_LEN]) -> bool {
    let opened = open().map(|opened| *address = opened.to_bytes());
    failure::outcome(opened) == 0
}

/// Returns once every send that was reported complete is safe with its peer.
#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_close() {
    courier::stop();
    let host = HOST.swap(ptr::null_mut(), Relaxed);
    if !host.is_null() {
        // SAFETY: `open` made it so.
        let host = unsafe { Arc::from_raw(host) };
        // A send whose request the program has freed may still be under way.
        host.settle(&[&*host], None);
        host.close(&[&*host], None);
    }
}

#[unsafe(no_mangle)]
extern "C" fn tagwire_pml_find_peer(process: u64, index: &mut u32) -> bool {
    let peer = host().lock().peers.get(&process).copied();
    peer.map(|peer| *index = peer.index()).is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tagwire_pml_add_peer(
    process: u64,
    address: *const u8,
    len: usize,
    index: &mut u32,
) -> Outcome {
    // SAFETY: the C half passes what the process has published.
    let address = Address::from_bytes(unsafe { slice::from_raw_parts(address, len) });
    failure::outcome(address.and_then(|address| {
        let mut pml = host().lock();
        let peer = pml.engine.add_peer(&address)?;
        pml.peers.insert(process, peer);
        if let Some(rank) = identity::rank_of(process) {
            pml.engine.number_peer(peer, rank);
        }
        *index = peer.index();
        Ok(())
    }))
}
