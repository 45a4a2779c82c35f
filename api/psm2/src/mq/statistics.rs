//! What a matched queue has sent and received.

use crate::abi::*;
use crate::epaddr::Way;
use crate::error::{call, given};

/// Messages for each [`Way`], and their bytes in all.
#[derive(Clone, Copy, Default)]
struct Amount {
    by_way: [u64; 3],
    bytes: u64,
}

impl Amount {
    #[inline(always)]
    fn add(&mut self, way: Way, bytes: usize) {
        self.by_way[way as usize] += 1;
        self.bytes += bytes as u64;
    }

    fn messages(&self) -> u64 {
        self.by_way.iter().sum()
    }
}

#[derive(Default)]
pub(super) struct Tally {
    /// By rendezvous, then eagerly.
    sent: [Amount; 2],
    /// Straight into the buffer, then after waiting for it.
    received: [Amount; 2],
}

impl Tally {
    #[inline(always)]
    pub fn sent(&mut self, way: Way, bytes: usize, eagerly: bool) {
        self.sent[usize::from(eagerly)].add(way, bytes);
    }

    #[inline(always)]
    pub fn received(&mut self, source: Addr, bytes: usize, was_waiting: bool) {
        let way = source.map_or(Way::Network, |source| source.way);
        self.received[usize::from(was_waiting)].add(way, bytes);
    }

    fn statistics(&self) -> Statistics {
        let ([rendezvous, eager], [expected, unexpected]) = (self.sent, self.received);
        let by_shm = |both: [Amount; 2]| both.iter().map(|it| it.by_way[Way::Shm as usize]).sum();
        Statistics {
            rx_user_bytes: expected.bytes,
            rx_user_num: expected.messages(),
            rx_sys_bytes: unexpected.bytes,
            rx_sys_num: unexpected.messages(),
            tx_num: eager.messages() + rendezvous.messages(),
            tx_eager_num: eager.messages(),
            tx_eager_bytes: eager.bytes,
            tx_rndv_num: rendezvous.messages(),
            tx_rndv_bytes: rendezvous.bytes,
            tx_shm_num: by_shm(self.sent),
            rx_shm_num: by_shm(self.received),
            rx_sysbuf_num: unexpected.messages(),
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
