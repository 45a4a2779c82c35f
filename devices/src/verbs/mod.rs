//! Any card with reliable connections, through libibverbs.
//!
//! The system loads the [`Library`]. As an [`Adapter`], [`Verbs`] becomes a device through
//! [`Rdma`](crate::rdma::Rdma).

#[doc(hidden)]
pub mod abi;
mod context;
mod events;
mod memory;
mod pairs;

use alloc::collections::VecDeque;
use core::mem::MaybeUninit;
use core::ptr;

use hashbrown::HashTable;
use tagwire_core::device::Direction;
use tagwire_core::memory::Span;
use tagwire_core::{Descriptor, Error, Result};
use zerocopy::FromZeros;

pub use abi::Functions;
use abi::*;
use context::{Context, Handle, Root};
use events::Events;
use memory::Region;
use pairs::Receives;

use crate::rdma::path::Port;
use crate::rdma::queues::{Queues, Seat};
use crate::rdma::{
    Abilities, Access, Adapter, Batch, Change, Completion, Completions, Outcome, PairFacts, Piece,
    Pin, Reported, Syndrome, Tuning, Work,
};

const BATCH: usize = 16;
/// With a shared receive queue, the entries of the completion queue. Cards add one, and round up.
const COMPLETIONS: u32 = (1 << 14) - 1;
/// Marks the id of a shared buffer, which is otherwise its index. Other ids are a pair's number.
const SHARED: u64 = 1 << 32;
/// The parts of the `mthca` driver: Tavor, Arbel and Sinai. Their names tell nothing, as udev changes those.
const MTHCA: [u32; 5] = [0x5a44, 0x6278, 0x6282, 0x5e8c, 0x6274];
/// The syndrome of a request that the library would not take.
const LOCAL_OPERATION: u8 = 0x02;

/// libibverbs, and the two things that its user needs from the system.
pub struct Library {
    /// What it exports.
    pub functions: Functions,
    /// The error for a failure to do something, with this code or else that in `errno`.
    pub explain: fn(what: &str, code: Option<i32>) -> Error,
    /// Makes reads from a descriptor fail instead of waiting.
    pub unblock: fn(Descriptor) -> Result<()>,
}

impl Library {
    /// Keeps a fork from taking registered pages away from the card, on a kernel before 5.12.
    /// It must come before the process's first registration.
    pub fn guard_against_forks(&self) -> Result<()> {
        let calls = &self.functions;
        // SAFETY: neither takes an argument.
        unsafe {
            match calls.ibv_is_fork_initialized.map(|status| status()) {
                None | Some(IBV_FORK_DISABLED) => {
                    self.check("guard against forks", (calls.ibv_fork_init)())
                }
                Some(_) => Ok(()),
            }
        }
    }

    fn check(&self, what: &str, code: i32) -> Result<()> {
        match code {
            0 => Ok(()),
            // Some providers return -1 and set `errno`.
            _ => Err((self.explain)(what, (code > 0).then_some(code))),
        }
    }
}

/// One endpoint's hold on a card.
pub struct Verbs {
    // The fields are dropped in their order, each before what it depends on.
    pairs: HashTable<(u32, Handle<ibv_qp>)>,
    shared: Option<Handle<ibv_srq>>,
    regions: HashTable<Region>,
    everything: Option<Region>,
    queues: Queues<Handle<ibv_cq>>,
    context: Context,
    library: &'static Library,
    port: Port,
    abilities: Abilities,
    largest_request: usize,
    is_relaxed: bool,
    /// The place of the first inline size that has not been turned down.
    inline_choice: usize,
    /// Completions that were taken early, and stand-ins for requests that the library refused.
    backlog: VecDeque<Reported>,
    events: Events,
}

/// A queue pair of [`Verbs`].
pub struct Pair {
    number: u32,
    object: *mut ibv_qp,
    seat: Seat,
    receives: Receives,
}

// SAFETY: libibverbs lets any thread use its objects.
unsafe impl Send for Pair {}

impl Verbs {
    /// Opens `port` of the card called `name`, and asks the card for the port's attributes.
    pub fn open(
        library: &'static Library,
        name: &str,
        port: Port,
        tuning: &Tuning,
    ) -> Result<Self> {
        let (card, calls) = (context::open_card(library, name)?, &library.functions);
        let (mut limits, mut state) = (ibv_device_attr::new_zeroed(), ibv_port_attr::new_zeroed());
        // SAFETY: the card is open, and both structures are at least as long as the library's.
        unsafe {
            let code = (calls.ibv_query_device)(card.get(), &mut limits);
            library.check("query an RDMA card", code)?;
            let code = (calls.ibv_query_port)(card.get(), port.number, &mut state);
            library.check("query an RDMA port", code)?;
        }
        let root = Root::new(library, card)?;
        let completions = COMPLETIONS.min(limits.max_cqe);
        let slots = (tuning.shared_slots().min(limits.max_srq_wr)).min(completions / 2);
        let shared = (limits.max_srq > 0 && slots > 0).then(|| root.shared_queue(library, slots));
        let shared = shared.transpose()?;
        let completions = match shared {
            Some(_) => completions,
            None => tuning
                .check_completions(limits.max_cqe)
                .map(|()| tuning.completions())?,
        };
        let abilities = Abilities {
            grows: true,
            shared_slots: shared.as_ref().map_or(0, |_| slots),
            completions,
            pins: true,
            atomics: limits.atomic_cap != IBV_ATOMIC_NONE,
            global_atomics: limits.atomic_cap == IBV_ATOMIC_GLOB,
            on_demand: None,
            needs_spot: MTHCA.contains(&limits.vendor_part_id),
        };
        let reads = [limits.max_qp_rd_atom, limits.max_qp_init_rd_atom];
        let context = Context::new(library, root.clone())?;
        let first = context.completion_queue(library, completions)?;
        // With a shared receive queue, the device answers for all the room in that one.
        let to_promise = shared.as_ref().map_or(completions, |_| 0);
        let mut verbs = Self {
            queues: Queues::new(first, to_promise)?,
            context,
            pairs: HashTable::new(),
            shared,
            regions: HashTable::new(),
            everything: None,
            library,
            port: port.with_attributes(state.lid, state.active_mtu as u8, state.flags, reads),
            abilities,
            largest_request: state.max_msg_sz as usize,
            is_relaxed: tuning.is_relaxed,
            inline_choice: 0,
            backlog: VecDeque::new(),
            events: Events::default(),
        };
        verbs.everything = tuning
            .on_demand
            .and_then(|it| verbs.register_everything(it));
        verbs.abilities.on_demand = verbs
            .everything
            .as_ref()
            .map(Region::keys)
            .zip(tuning.on_demand);
        Ok(verbs)
    }

    /// # Safety
    /// As for [`Adapter::post`], and `request` is an `ibv_send_wr`.
    #[inline]
    unsafe fn submit(&mut self, pair: &Pair, request: *mut ibv_send_wr) {
        // SAFETY: the caller's promise, and the pair is live.
        let code =
            unsafe { (self.context.card().post_send)(pair.object, request, &mut ptr::null_mut()) };
        self.note_refusal(pair, code);
    }

    #[inline]
    fn note_refusal(&mut self, pair: &Pair, code: i32) {
        if code != 0 {
            self.stand_in_for(pair, code);
        }
    }

    /// Reports a refused request as failed, after all that has completed so far.
    #[cold]
    fn stand_in_for(&mut self, pair: &Pair, code: i32) {
        self.empty_queue();
        if self.backlog.try_reserve(1).is_ok() {
            let outcome = Outcome::Failed(Syndrome {
                code: LOCAL_OPERATION,
                vendor: code as u32,
            });
            let (completion, buffer) = (
                Completion {
                    pair: pair.number,
                    outcome,
                },
                None,
            );
            self.backlog.push_back(Reported { completion, buffer });
        }
    }

    /// Moves all completions to the backlog. Nothing is posted meanwhile, so they do run dry.
    fn empty_queue(&mut self) {
        let mut batch = Batch::new();
        while self.backlog.try_reserve(BATCH).is_ok() {
            self.take_completions(&mut batch);
            if batch.is_empty() {
                break;
            }
            self.backlog
                .extend(core::iter::from_fn(|| batch.pop_front()));
        }
    }

    /// Fills an empty batch from the card.
    #[inline]
    fn take_completions(&mut self, batch: &mut Batch) {
        let mut entries = [MaybeUninit::<ibv_wc>::uninit(); BATCH];
        let (poll, mut count) = (self.context.card().poll_cq, 0);
        self.queues.poll(|queue| {
            // SAFETY: the queue is live, and there is room for that many entries.
            count = unsafe { poll(queue.get(), BATCH as i32, entries.as_mut_ptr().cast()) };
            count > 0
        });
        for entry in entries.iter().take(count.max(0) as usize) {
            // SAFETY: the library wrote it.
            let entry = unsafe { entry.assume_init_ref() };
            let buffer = (entry.wr_id & SHARED != 0).then_some(entry.wr_id as u32);
            let mut completion = parse_completion(entry);
            if buffer.is_some() {
                completion.pair = entry.qp_num;
            }
            _ = batch.push_back(Reported { completion, buffer });
        }
    }
}

fn element(piece: Piece) -> ibv_sge {
    ibv_sge {
        addr: piece.address,
        length: piece.len,
        lkey: piece.key,
    }
}

/// Reads a completion, whatever its bytes are. The id of a request is the number of its pair.
#[inline]
pub fn parse_completion(entry: &ibv_wc) -> Completion {
    let failed = |code, vendor| Outcome::Failed(Syndrome { code, vendor });
    let outcome = match (entry.status, entry.opcode) {
        (0, IBV_WC_RECV) if entry.wc_flags & IBV_WC_WITH_IMM != 0 => Outcome::Received {
            len: entry.byte_len,
            immediate: u32::from_be(entry.imm_data),
        },
        (0, ..IBV_WC_RECV) => Outcome::Sent,
        (0, opcode) => failed(Syndrome::UNEXPECTED, opcode),
        (status, _) => match SYNDROMES.get(status as usize) {
            Some(&code) => failed(code, entry.vendor_err),
            None => failed(Syndrome::UNEXPECTED, status),
        },
    };
    let pair = entry.wr_id as u32;
    Completion { pair, outcome }
}

impl Adapter for Verbs {
    type Pair = Pair;

    fn create_pair(&mut self, depth: u32) -> Result<(Pair, PairFacts)> {
        self.make_pair(depth, Receives::Own)
    }

    fn create_sharing_pair(&mut self, depth: u32) -> Result<(Pair, PairFacts)> {
        self.make_pair(depth, Receives::Shared)
    }

    fn create_side_pair(&mut self, depth: u32) -> Result<(Pair, PairFacts)> {
        self.make_pair(depth, Receives::Nothing)
    }

    fn destroy_pair(&mut self, pair: Pair) {
        self.end_pair(pair);
    }

    fn abilities(&self) -> Abilities {
        self.abilities
    }

    unsafe fn pin(&mut self, span: Span, access: Access, in_order: bool) -> Result<Pin> {
        // SAFETY: the caller's promise.
        unsafe { self.make_pin(span, access, in_order) }
    }

    #[inline]
    unsafe fn post_shared(&mut self, index: u32, buffer: Piece) {
        let mut element = element(buffer);
        let mut request = ibv_recv_wr {
            wr_id: SHARED | u64::from(index),
            next: ptr::null_mut(),
            sg_list: &mut element,
            num_sge: 1,
        };
        if let Some((post, queue)) = self.context.card().post_srq_recv.zip(self.shared.as_ref()) {
            // SAFETY: the caller's promise, and the queue is live. It has room, so it refuses only
            // if the card has failed, which `failure` tells.
            unsafe { post(queue.get(), &mut request, &mut ptr::null_mut()) };
        }
    }

    #[inline]
    unsafe fn post_receive(&mut self, pair: &mut Pair, buffer: Piece) {
        let mut element = element(buffer);
        let mut request = ibv_recv_wr {
            wr_id: pair.number.into(),
            next: ptr::null_mut(),
            sg_list: &mut element,
            num_sge: 1,
        };
        // SAFETY: the caller's promise, and the pair is live.
        let code = unsafe {
            (self.context.card().post_recv)(pair.object, &mut request, &mut ptr::null_mut())
        };
        self.note_refusal(pair, code);
    }

    #[inline]
    unsafe fn post(&mut self, pair: &mut Pair, work: Work<'_>, signalled: bool) {
        let (mut request, mut elements) = (ibv_send_wr::new_zeroed(), [ibv_sge::new_zeroed(); 2]);
        let mut count = 0;
        let mut add = |piece| {
            elements[count] = element(piece);
            count += 1;
        };
        match work {
            Work::Inline { immediate, parts } => {
                // To some cards an empty element means 2 GiB.
                for part in parts.into_iter().filter(|part| !part.is_empty()) {
                    let (address, len) = (part.as_ptr() as usize as u64, part.len() as u32);
                    add(Piece {
                        address,
                        len,
                        key: 0,
                    });
                    request.send_flags = IBV_SEND_INLINE;
                }
                (request.opcode, request.imm_data) = (IBV_WR_SEND_WITH_IMM, immediate.to_be());
            }
            Work::Send { immediate, local } => {
                add(local);
                (request.opcode, request.imm_data) = (IBV_WR_SEND_WITH_IMM, immediate.to_be());
            }
            Work::Transfer {
                direction,
                local,
                remote,
            } => {
                add(local);
                (request.remote_addr, request.rkey) = (remote.address, remote.key);
                request.opcode = match direction {
                    Direction::Read => IBV_WR_RDMA_READ,
                    Direction::Write => IBV_WR_RDMA_WRITE,
                };
            }
            Work::Probe => request.opcode = IBV_WR_RDMA_WRITE,
        }
        request.wr_id = pair.number.into();
        (request.sg_list, request.num_sge) = (elements.as_mut_ptr(), count as i32);
        if signalled {
            request.send_flags |= IBV_SEND_SIGNALED;
        }
        // SAFETY: the caller's promise.
        unsafe { self.submit(pair, &mut request) };
    }

    unsafe fn post_change(&mut self, pair: &mut Pair, change: Change<'_>, remote: Piece) {
        let flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE;
        let (mut local, opcode, operands) = match change {
            Change::Inline(bytes) => {
                let (address, len) = (bytes.as_ptr() as usize as u64, bytes.len() as u32);
                (
                    element(Piece {
                        address,
                        len,
                        key: 0,
                    }),
                    IBV_WR_RDMA_WRITE,
                    None,
                )
            }
            Change::Write(local) => (element(local), IBV_WR_RDMA_WRITE, None),
            Change::Add { operand, old } => (
                element(old),
                IBV_WR_ATOMIC_FETCH_AND_ADD,
                Some((operand, 0)),
            ),
            Change::Swap { expected, new, old } => (
                element(old),
                IBV_WR_ATOMIC_CMP_AND_SWP,
                Some((expected, new)),
            ),
        };
        // The two forms of a request differ only in what follows the remote address.
        macro_rules! request {
            ($form:ident) => {{
                let mut request = $form::new_zeroed();
                (request.wr_id, request.opcode, request.send_flags) =
                    (pair.number.into(), opcode, flags);
                (request.sg_list, request.num_sge) = (&mut local, 1);
                (request.remote_addr, request.rkey) = (remote.address, remote.key);
                request
            }};
        }
        if let Some(operands) = operands {
            let mut request = request!(ibv_atomic_wr);
            (request.compare_add, request.swap) = operands;
            // SAFETY: the caller's promise.
            return unsafe { self.submit(pair, (&raw mut request).cast()) };
        }
        let mut request = request!(ibv_send_wr);
        if let Change::Inline(_) = change {
            request.send_flags |= IBV_SEND_INLINE;
        }
        // SAFETY: the caller's promise.
        unsafe { self.submit(pair, &mut request) };
    }

    fn poll(&mut self, completions: &mut Completions) {
        let mut batch = Batch::new();
        self.poll_shared(&mut batch);
        completions.extend(batch.iter().map(|it| it.completion));
    }

    #[inline]
    fn poll_shared(&mut self, batch: &mut Batch) {
        match self.backlog.len().min(BATCH) {
            0 => self.take_completions(batch),
            count => batch.extend(self.backlog.drain(..count)),
        }
    }

    fn arm(&mut self) {
        let (calls, channel) = (&self.library.functions, self.context.channel.get());
        let (mut queue, mut unused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel and its queues are live.
        unsafe {
            while (calls.ibv_get_cq_event)(channel, &mut queue, &mut unused) == 0 {
                (calls.ibv_ack_cq_events)(queue, 1);
            }
            for queue in self.queues.each() {
                (self.context.card().req_notify_cq)(queue.get(), 0);
            }
        }
    }

    fn descriptor(&self) -> Option<Descriptor> {
        // SAFETY: the channel is live.
        Some(unsafe { (*self.context.channel.get()).fd })
    }

    fn failure(&mut self) -> Option<Error> {
        self.take_events()
    }
}

#[cfg(test)]
mod tests;
