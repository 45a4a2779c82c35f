//! What a matched queue has sent and received.

use crate::abi::*;
use crate::epaddr::Way;
use crate::error::{call, given};

#[derive(Clone, Copy, Default)]
struct Amount {
    messages: u64,
    bytes: u64,
}

impl Amount {
    #[inline(always)]
    fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }
}

#[derive(Default)]
pub(super) struct Tally {
    /// By rendezvous, then eagerly.
    sent: [Amount; 2],
    /// Straight into the buffer, then after waiting for it.
    received: [Amount; 2],
    sent_by_shm: u64,
    received_by_shm: u64,
}

impl Tally {
    #[inline(always)]
    pub fn sent(&mut self, way: Way, bytes: usize, eagerly: bool) {
        self.sent[usize::from(eagerly)].add(bytes);
        self.sent_by_shm += u64::from(way == Way::Shm);
    }

    #[inline(always)]
    pub fn received(&mut self, source: Addr, bytes: usize, was_waiting: bool) {
        self.received[usize::from(was_waiting)].add(bytes);
        self.received_by_shm += u64::from(source.is_some_and(|source| source.way == Way::Shm));
    }

    fn statistics(&self) -> Statistics {
        let ([rendezvous, eager], [expected, unexpected]) = (self.sent, self.received);
        Statistics {
            rx_user_bytes: expected.bytes,
            rx_user_num: expected.messages,
            rx_sys_bytes: unexpected.bytes,
            rx_sys_num: unexpected.messages,
            tx_num: eager.messages + rendezvous.messages,
            tx_eager_num: eager.messages,
            tx_eager_bytes: eager.bytes,
            tx_rndv_num: rendezvous.messages,
            tx_rndv_bytes: rendezvous.bytes,
            tx_shm_num: self.sent_by_shm,
            rx_shm_num: self.received_by_shm,
            rx_sysbuf_num: unexpected.messages,
            rx_sysbuf_bytes: unexpected.bytes,
            ..Statistics::default()
        }
    }
}

/// Reads the statistics. A message counts as received once a receive has taken it.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_get_stats(mq: Ep, out: Out<Statistics>) {
    call(mq, || {
        let out = given(out, "stats")?.write(Statistics::default());
        *out = given(mq, "the queue")?.with(|open| Ok(open.requests.tally.statistics()))?;
        Ok(PSM2_OK)
    });
}
