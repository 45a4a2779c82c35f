//! Making, connecting and destroying queue pairs.

use core::ptr;

use tagwire_core::hash::fold;
use tagwire_core::{Result, error};
use zerocopy::FromZeros;

use super::abi::*;
use super::context::Handle;
use super::{Pair, Verbs};
use crate::rdma::path::{Mask, Port, Steer, Transition};
use crate::rdma::queues::{Choice, Seat};
use crate::rdma::{Access, PairFacts};

/// No call tells how many inline bytes a card takes, so these are tried in turn. The first keeps a
/// request within 256 bytes on ConnectX.
const INLINE_SIZES: [u32; 3] = [220, 48, 0];

fn hash(number: u32) -> u64 {
    fold(number.into(), 0)
}

/// Where a pair's receive buffers come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Receives {
    Own,
    Shared,
    Nothing,
}

impl Verbs {
    pub(super) fn make_pair(
        &mut self,
        depth: u32,
        receives: Receives,
    ) -> Result<(Pair, PairFacts)> {
        self.pairs.try_reserve(1, |it| hash(it.0))?;
        let mut seat = Seat::default();
        if receives == Receives::Own {
            let make = |size| Ok((self.context.completion_queue(self.library, size)?, size));
            seat = (self.queues).find_seat(depth.saturating_mul(2), Choice::Any, make)?;
        }
        let queue = self.queues.of(seat).get();
        let shares = receives == Receives::Shared;
        let mut choice = self.inline_choice;
        let (handle, inline) = loop {
            match self.try_pair(depth, INLINE_SIZES[choice], shares, queue) {
                Err(_) if choice + 1 < INLINE_SIZES.len() => choice += 1,
                result => break result?,
            }
        };
        self.inline_choice = choice;
        let mut init = Transition::init(&self.port);
        if self.abilities.atomics {
            init.access |= Access::REMOTE_ATOMIC.bits();
        }
        self.change(&handle, &init)?;
        // SAFETY: the pair is live.
        let (object, number) = (handle.get(), unsafe { (*handle.get()).qp_num });
        (self.pairs).insert_unique(hash(number), (number, handle), |it| hash(it.0));
        self.queues.occupy(seat);
        Ok((
            Pair {
                number,
                object,
                seat,
                receives,
            },
            PairFacts { number, inline },
        ))
    }

    /// Returns the pair, and how many inline bytes it takes.
    fn try_pair(
        &self,
        depth: u32,
        inline: u32,
        shares: bool,
        queue: *mut ibv_cq,
    ) -> Result<(Handle<ibv_qp>, usize)> {
        let calls = &self.library.functions;
        let shared = self.shared.as_ref().filter(|_| shares);
        let mut wanted = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: queue,
            recv_cq: queue,
            srq: shared.map_or(ptr::null_mut(), |it| it.get().cast()),
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: if shares { 0 } else { depth },
                max_send_sge: 2,
                max_recv_sge: (!shares).into(),
                max_inline_data: inline,
            },
            qp_type: IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queues outlive the handle.
        let handle = unsafe {
            let pair = (calls.ibv_create_qp)(self.context.root.domain.get(), &mut wanted);
            Handle::new(
                self.library,
                "create a queue pair",
                pair,
                calls.ibv_destroy_qp,
            )?
        };
        // Some cards succeed and grant less, or nothing.
        Ok((handle, inline.min(wanted.cap.max_inline_data) as usize))
    }

    pub(super) fn end_pair(&mut self, pair: Pair) {
        let Ok(entry) = (self.pairs).find_entry(hash(pair.number), |it| it.0 == pair.number) else {
            return;
        };
        let ((_, handle), _) = entry.remove();
        self.queues.vacate(pair.seat);
        if pair.receives == Receives::Shared {
            self.rescue_buffers(&handle);
        }
        drop(handle);
        // Some providers leave the entries of a destroyed pair in its queue.
        self.empty_queue();
        self.backlog.retain_mut(|it| {
            let is_its = it.completion.pair == pair.number;
            if is_its {
                it.completion.pair = 0;
            }
            !is_its || it.buffer.is_some()
        });
    }

    /// Destroying a pair drops its completions, and with them the shared buffers that they name. So
    /// it is stopped first, and the queue is emptied into the backlog.
    fn rescue_buffers(&mut self, pair: &Handle<ibv_qp>) {
        let stop = Transition {
            mask: Mask::STATE,
            state: IBV_QPS_ERR as u8,
            ..Transition::default()
        };
        if self.change(pair, &stop).is_ok() {
            self.await_last_buffer(pair.get());
        }
        self.events.forget(pair.get());
        self.empty_queue();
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
}

impl Steer for Verbs {
    fn port(&self) -> Port {
        self.port
    }

    fn modify_pair(&mut self, pair: u32, transition: &Transition) -> Result<()> {
        match self.pairs.find(hash(pair), |it| it.0 == pair) {
            Some((_, handle)) => self.change(handle, transition),
            None => Err(error!(Invalid, "there is no queue pair {pair:#x}")),
        }
    }
}
