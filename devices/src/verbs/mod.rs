//! Any card with reliable connections, through libibverbs.
//!
//! The system loads the [`Library`]. As an [`Adapter`], [`Verbs`] becomes a device through
//! [`Rdma`](crate::rdma::Rdma).

#[doc(hidden)]
pub mod abi;
mod context;

use alloc::vec::Vec;
use core::mem::MaybeUninit;
use core::ptr;

use hashbrown::HashTable;
use tagwire_core::device::Direction;
use tagwire_core::hash::fold;
use tagwire_core::memory::{Span, try_push};
use tagwire_core::{Descriptor, Error, Result, error};
use zerocopy::FromZeros;

pub use abi::Functions;
use abi::*;
use context::{Context, Handle};

use crate::rdma::alarm::Alarm;
use crate::rdma::path::{Port, Steer, Transition};
use crate::rdma::{
    Access, Adapter, Completion, Completions, Outcome, PairFacts, Piece, Registrar, Registration,
    Syndrome, Tuning, Work,
};

/// No call tells how many inline bytes a card takes, so these are tried in turn. The first keeps a
/// request within 256 bytes on ConnectX.
const INLINE_SIZES: [u32; 3] = [220, 48, 0];
const BATCH: usize = 16;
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
    pairs: Vec<(u32, Handle<ibv_qp>)>,
    /// The handles of the live registrations. Anyone can build a `Registration` with another.
    regions: HashTable<u64>,
    context: Context,
    library: &'static Library,
    port: Port,
    largest_request: usize,
    /// The first of [`INLINE_SIZES`] that has not been turned down.
    inline_choice: usize,
    /// Stand-ins for the completions of requests that the library would not take.
    rejected: Vec<Completion>,
    alarm: Alarm,
}

/// A queue pair of [`Verbs`].
pub struct Pair {
    number: u32,
    object: *mut ibv_qp,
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
        tuning.check_completions(limits.max_cqe)?;
        let reads = [limits.max_qp_rd_atom, limits.max_qp_init_rd_atom];
        Ok(Self {
            pairs: Vec::new(),
            regions: HashTable::new(),
            context: Context::new(library, card, tuning.completions())?,
            library,
            port: port.with_attributes(state.lid, state.active_mtu as u8, state.flags, reads),
            largest_request: state.max_msg_sz as usize,
            inline_choice: 0,
            rejected: Vec::new(),
            alarm: Alarm::default(),
        })
    }

    #[inline]
    fn card(&self) -> &ibv_context {
        // SAFETY: the card is open, and its table of calls does not change.
        unsafe { &*self.context.card.get() }
    }

    fn try_pair(&self, depth: u32, inline: u32) -> Result<Handle<ibv_qp>> {
        let (calls, queue) = (&self.library.functions, self.context.queue.get());
        let mut wanted = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: queue,
            recv_cq: queue,
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 2,
                max_recv_sge: 1,
                max_inline_data: inline,
            },
            qp_type: IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queue outlive the handle.
        unsafe {
            let pair = (calls.ibv_create_qp)(self.context.domain.get(), &mut wanted);
            Handle::new(
                self.library,
                "create a queue pair",
                pair,
                calls.ibv_destroy_qp,
            )
        }
    }

    fn change(&self, pair: &Handle<ibv_qp>, change: &Transition) -> Result<()> {
        let route = ibv_global_route {
            dgid: zerocopy::transmute!(change.dgid),
            flow_label: 0,
            sgid_index: change.sgid_index,
            hop_limit: Transition::HOP_LIMIT,
            traffic_class: change.traffic_class,
        };
        let mut attributes = ibv_qp_attr {
            qp_state: change.state.into(),
            path_mtu: change.path_mtu.into(),
            rq_psn: change.rq_psn,
            sq_psn: change.sq_psn,
            dest_qp_num: change.dest_qpn,
            qp_access_flags: change.access,
            ah_attr: ibv_ah_attr {
                grh: route,
                dlid: change.dlid,
                sl: change.service_level,
                is_global: change.is_global.into(),
                port_num: change.port,
                ..FromZeros::new_zeroed()
            },
            pkey_index: change.pkey_index,
            max_rd_atomic: change.reads,
            max_dest_rd_atomic: change.reads,
            min_rnr_timer: Transition::NOT_READY_PAUSE,
            port_num: change.port,
            timeout: change.timeout,
            retry_cnt: Transition::RETRIES,
            rnr_retry: Transition::NOT_READY_RETRIES,
            ..FromZeros::new_zeroed()
        };
        let (modify, mask) = (
            self.library.functions.ibv_modify_qp,
            change.mask.bits() as i32,
        );
        // SAFETY: the pair is live.
        let code = unsafe { modify(pair.get(), &mut attributes, mask) };
        self.library.check("connect a queue pair", code)
    }

    #[inline]
    fn note_refusal(&mut self, pair: &Pair, code: i32) {
        if code != 0 {
            let outcome = Outcome::Failed(Syndrome {
                code: LOCAL_OPERATION,
                vendor: code as u32,
            });
            let pair = pair.number;
            _ = try_push(&mut self.rejected, Completion { pair, outcome });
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

/// Reads a completion, whatever its bytes are. Each request's id is the number of its pair.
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
        self.pairs.try_reserve(1)?;
        let mut choice = self.inline_choice;
        let handle = loop {
            match self.try_pair(depth, INLINE_SIZES[choice]) {
                Err(_) if choice + 1 < INLINE_SIZES.len() => choice += 1,
                result => break result?,
            }
        };
        self.inline_choice = choice;
        self.change(&handle, &Transition::init(&self.port))?;
        // SAFETY: the pair is live.
        let (object, number) = (handle.get(), unsafe { (*handle.get()).qp_num });
        self.pairs.push((number, handle));
        let inline = INLINE_SIZES[choice] as usize;
        Ok((Pair { number, object }, PairFacts { number, inline }))
    }

    fn destroy_pair(&mut self, pair: Pair) {
        self.pairs.retain(|(number, _)| *number != pair.number);
        self.rejected.retain(|it| it.pair != pair.number);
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
        let code =
            unsafe { (self.card().post_recv)(pair.object, &mut request, &mut ptr::null_mut()) };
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
        // SAFETY: the caller's promise, and the pair is live.
        let code =
            unsafe { (self.card().post_send)(pair.object, &mut request, &mut ptr::null_mut()) };
        self.note_refusal(pair, code);
    }

    #[inline]
    fn poll(&mut self, completions: &mut Completions) {
        let mut entries = [MaybeUninit::<ibv_wc>::uninit(); BATCH];
        let (poll, queue) = (self.card().poll_cq, self.context.queue.get());
        // SAFETY: the queue is live, and there is room for that many entries.
        let count = unsafe { poll(queue, BATCH as i32, entries.as_mut_ptr().cast()) };
        for entry in entries.iter().take(count.max(0) as usize) {
            // SAFETY: the library wrote it.
            _ = completions.push_back(parse_completion(unsafe { entry.assume_init_ref() }));
        }
        if completions.is_empty() {
            completions.extend(self.rejected.pop());
        }
    }

    fn arm(&mut self) {
        let (calls, channel) = (&self.library.functions, self.context.channel.get());
        let (mut queue, mut unused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel and its one queue are live.
        unsafe {
            while (calls.ibv_get_cq_event)(channel, &mut queue, &mut unused) == 0 {
                (calls.ibv_ack_cq_events)(queue, 1);
            }
            (self.card().req_notify_cq)(self.context.queue.get(), 0);
        }
    }

    fn descriptor(&self) -> Option<Descriptor> {
        // SAFETY: the channel is live.
        Some(unsafe { (*self.context.channel.get()).fd })
    }

    fn failure(&mut self) -> Option<Error> {
        let (calls, card) = (&self.library.functions, self.context.card.get());
        self.alarm.check(core::iter::from_fn(|| {
            let mut event = ibv_async_event::new_zeroed();
            // SAFETY: the card is open, and only an event that it gave is acknowledged.
            unsafe {
                ((calls.ibv_get_async_event)(card, &mut event) == 0).then(|| {
                    (calls.ibv_ack_async_event)(&mut event);
                    event.event_type
                })
            }
        }))
    }
}

fn hash(handle: &u64) -> u64 {
    fold(*handle, 0)
}

impl Registrar for Verbs {
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        self.regions.try_reserve(1, hash)?;
        let (register, domain) = (self.library.functions.ibv_reg_mr, self.context.domain.get());
        // SAFETY: the caller's promise, and what the call returns is null or a live region.
        let region =
            unsafe { register(domain, span.start.cast(), span.len, access.bits() as i32).as_mut() };
        let region = region.ok_or_else(|| (self.library.explain)("register memory", None))?;
        let handle = ptr::from_mut(region).expose_provenance() as u64;
        self.regions.insert_unique(hash(&handle), handle, hash);
        Ok(Registration {
            local_key: region.lkey,
            remote_key: region.rkey,
            handle,
        })
    }

    fn deregister(&mut self, registration: Registration) {
        let handle = registration.handle;
        let Ok(live) = self.regions.find_entry(hash(&handle), |it| *it == handle) else {
            return;
        };
        live.remove();
        let region = ptr::with_exposed_provenance_mut(handle as usize);
        // SAFETY: the handle came from `register`, and this is the one time that it is freed.
        unsafe { (self.library.functions.ibv_dereg_mr)(region) };
    }

    fn largest_request(&self) -> usize {
        self.largest_request.clamp(1, 1 << 30)
    }
}

impl Steer for Verbs {
    fn port(&self) -> Port {
        self.port
    }

    fn modify_pair(&mut self, pair: u32, transition: &Transition) -> Result<()> {
        match self.pairs.iter().find(|(number, _)| *number == pair) {
            Some((_, handle)) => self.change(handle, transition),
            None => Err(error!(Invalid, "there is no queue pair {pair:#x}")),
        }
    }
}

#[cfg(test)]
mod tests;
