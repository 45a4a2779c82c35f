//! The kernel of the `mellanox` driver on Linux: `mlx4_ib`, which takes rings that we allocate.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};
use tagwire_core::memory::{Span, try_arc};
use tagwire_core::mmio::{Dma, Region, WriteOnly};
use tagwire_core::rings::{
    COMPLETION_LEN, CompletionMemory, Generation, MappedBus, OwnedRing, Page, Record, Slots, UNIT,
};
use tagwire_core::{Descriptor, Error, Result, error};
use tagwire_devices::mellanox::{Kernel, PairMemory};
use tagwire_devices::rdma::path::{Port, Steer, Transition};
use tagwire_devices::rdma::{Access, Registrar, Registration, Tuning};
use tagwire_os_posix::errno::OrExplain;
use zerocopy::IntoBytes;

use super::Choice;
use super::uverbs::abi::*;
use super::uverbs::{Context, Node};

/// The room for the doorbell records that follow each ring: a cache line.
const RECORDS: usize = 64;

pub(super) struct Hermon<N: Node> {
    context: Context<N>,
    page: Arc<Page<MappedBus>>,
    completion_stride: usize,
}

impl<N: Node> Hermon<N> {
    pub fn open(node: N, choice: &Choice, tuning: &Tuning, blueflame: bool) -> Result<Self> {
        let mut old = mlx4_ib_alloc_ucontext_resp_v3::default();
        let mut new = mlx4_ib_alloc_ucontext_resp::default();
        let description = match choice.driver_version {
            MLX4_IB_UVERBS_NO_DEV_CAPS_ABI_VERSION => old.as_mut_bytes(),
            MLX4_IB_UVERBS_ABI_VERSION => new.as_mut_bytes(),
            other => {
                return Err(error!(
                    Unsupported,
                    "mlx4_ib has interface version {other}, not 3 or 4; use the verbs device"
                ));
            }
        };
        let mut domain = mlx4_ib_alloc_pd_resp::default();
        let context = Context::open(
            node,
            choice.port,
            tuning,
            [description, domain.as_mut_bytes()],
        )?;

        // SAFETY: this only reads a constant of the system.
        let page_len = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let doorbells = context
            .node()
            .map(0, page_len)
            .or_explain("map a card's doorbells")?;
        let buffer_len = usize::from(old.bf_reg_size.max(new.bf_reg_size)) / 2;
        let buffers =
            (blueflame && buffer_len > 0).then(|| context.node().map(page_len as u64, page_len));
        let buffers = match buffers {
            Some(Ok(mapping)) => Some((region::<_, WriteOnly>(mapping)?, buffer_len)),
            Some(Err(cause)) => {
                log::info!("{} goes without BlueFlame: {cause}", choice.card);
                None
            }
            None => None,
        };
        let is_large = new.dev_caps & MLX4_USER_DEV_CAP_LARGE_CQE != 0;
        Ok(Self {
            context,
            page: try_arc(Page::mapped(region(doorbells)?, buffers)?)?,
            completion_stride: if is_large {
                new.cqe_size as usize
            } else {
                COMPLETION_LEN
            },
        })
    }
}

fn region<K, A: tagwire_core::mmio::Access>(mapping: MmapRaw) -> Result<Region<K, A>> {
    let (start, len) = (mapping.as_mut_ptr(), mapping.len());
    // SAFETY: the owner keeps it mapped, and the card confines what a context's writes can do.
    Ok(unsafe { Region::new(Span { start, len }, try_arc(mapping)?) })
}

/// Zeroed pages for `len` bytes of rings and then their records, and the addresses of both.
fn ring_memory(len: usize) -> Result<(Region<Dma>, [u64; 2])> {
    let mapping = MmapMut::map_anon(len + RECORDS).or_explain("allocate a card's rings")?;
    // Before Linux 5.12 a fork could leave the card with the child's copy.
    mapping
        .advise(Advice::DontFork)
        .or_explain("keep a card's rings from children")?;
    let start = mapping.as_ptr().expose_provenance() as u64;
    Ok((region(mapping.into())?, [start, start + len as u64]))
}

impl<N: Node> Kernel for Hermon<N> {
    type Bus = MappedBus;

    fn generation(&self) -> Generation {
        Generation::Hermon
    }

    fn page(&self) -> Arc<Page<MappedBus>> {
        self.page.clone()
    }

    fn create_completion_queue(&mut self, entries: u32) -> Result<CompletionMemory> {
        self.add_completion_queue(entries)
    }

    fn add_completion_queue(&mut self, entries: u32) -> Result<CompletionMemory> {
        let (count, stride) = ((entries + 1).next_power_of_two(), self.completion_stride);
        let len = count as usize * stride;
        let (memory, [buf_addr, db_addr]) = ring_memory(len)?;
        let (consumed, arm) = (Record::new(&memory, len)?, Record::new(&memory, len + 4)?);
        let slots = Slots::new(memory, count, stride, 0)?;
        let request = mlx4_ib_create_cq { buf_addr, db_addr };
        let mut response = mlx4_ib_create_cq_resp::default();
        // SAFETY: the kernel pins these pages, and nothing else is ever put in them.
        unsafe {
            self.context
                .create_queue(count - 1, (request.as_bytes(), response.as_mut_bytes()))?
        };
        Ok(CompletionMemory {
            number: response.cqn,
            slots,
            consumed: Some(consumed),
            arm: Some(arm),
        })
    }

    fn create_pair(&mut self, depth: u32, send_stride: usize) -> Result<PairMemory> {
        let sends = (depth + OwnedRing::spare(send_stride)).next_power_of_two();
        let receives = depth.next_power_of_two();
        // The card expects the ring with the longer slots first.
        let (send_len, receive_len) = (sends as usize * send_stride, receives as usize * UNIT);
        let (memory, [buf_addr, db_addr]) = ring_memory(send_len + receive_len)?;
        let send = Slots::new(memory.part(0, send_len)?, sends, send_stride, 0)?;
        let receive = Slots::new(memory.part(send_len, receive_len)?, receives, UNIT, 0)?;
        let record = Record::new(&memory, send_len + receive_len)?;
        let request = mlx4_ib_create_qp {
            buf_addr,
            db_addr,
            log_sq_bb_count: sends.ilog2() as u8,
            log_sq_stride: send_stride.ilog2() as u8,
            ..Default::default()
        };
        Ok(PairMemory {
            // SAFETY: the kernel pins these pages, and nothing else is ever put in them.
            number: unsafe {
                self.context
                    .create_pair(receives, (request.as_bytes(), &mut []))?
            },
            send,
            receive,
            send_record: None,
            receive_record: Some(record),
            headroom: 0,
        })
    }

    fn destroy_pair(&mut self, pair: u32) {
        self.context.destroy_pair(pair);
    }

    fn descriptor(&self) -> Option<Descriptor> {
        Some(self.context.descriptor())
    }

    fn take_event(&mut self) -> bool {
        self.context.take_event()
    }

    fn next_event(&mut self) -> Option<usize> {
        self.context.next_event()
    }

    fn failure(&mut self) -> Option<Error> {
        self.context.failure()
    }
}

impl<N: Node> Registrar for Hermon<N> {
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.context.register(span, access) }
    }

    fn deregister(&mut self, registration: Registration) {
        self.context.deregister(registration);
    }

    fn largest_request(&self) -> usize {
        self.context.largest_request()
    }
}

impl<N: Node> Steer for Hermon<N> {
    fn port(&self) -> Port {
        self.context.port()
    }

    fn modify_pair(&mut self, pair: u32, transition: &Transition) -> Result<()> {
        self.context.modify_pair(pair, transition)
    }
}
