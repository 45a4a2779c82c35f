//! The incoming half of a link: puts bytes in order, and drops those that came before.

use alloc::vec::Vec;
use core::ops::Range;

use super::ring::{Ring, RingPool};
use super::wire::{MAX_RUNS, MAX_WINDOW, START};

pub struct Receiver {
    /// Every byte before this one has been delivered.
    next: u64,
    /// What arrived early, in order and with gaps between. It is never given up, as the sender
    /// takes our word for it.
    runs: Vec<Range<u64>>,
    early: Ring,
}

impl Receiver {
    pub fn new() -> Self {
        Self {
            next: START,
            runs: Vec::new(),
            early: Ring::default(),
        }
    }

    #[inline]
    pub fn next(&self) -> u64 {
        self.next
    }

    #[inline]
    pub fn runs(&self) -> &[Range<u64>] {
        &self.runs
    }

    /// Takes bytes, and delivers what is now in order. Returns whether they were just the ones
    /// expected; if not, the sender should hear of it at once.
    #[inline]
    pub fn take(
        &mut self,
        pool: &mut RingPool,
        position: u64,
        bytes: &[u8],
        deliver: &mut impl FnMut(&[u8]),
    ) -> bool {
        let expected = position == self.next && self.runs.is_empty();
        if expected {
            self.next += bytes.len() as u64;
            deliver(bytes);
        } else if position > self.next {
            self.keep(pool, position, bytes);
        } else if let Some(fresh @ [_, ..]) = bytes.get((self.next - position) as usize..) {
            self.next += fresh.len() as u64;
            deliver(fresh);
            self.catch_up(pool, deliver);
        }
        expected
    }

    pub fn release(&mut self, pool: &mut RingPool) {
        self.runs.clear();
        self.early.release(pool);
    }

    /// Keeps early bytes, if there is room. If not, they will be sent again.
    #[cold]
    fn keep(&mut self, pool: &mut RingPool, position: u64, bytes: &[u8]) {
        let mut run = position..position + bytes.len() as u64;
        let reach = (run.end - self.next) as usize;
        let first = self.runs.partition_point(|kept| kept.end < run.start);
        let after = self.runs.partition_point(|kept| kept.start <= run.end);
        let held = self.next..self.runs.last().map_or(self.next, |last| last.end);
        let has_room = reach <= MAX_WINDOW
            && (first < after || self.runs.len() < MAX_RUNS && self.runs.try_reserve(1).is_ok())
            && self.early.reserve(pool, held, reach);
        if !has_room {
            return;
        }
        self.early.store(position, bytes);
        for touching in self.runs.drain(first..after) {
            run = run.start.min(touching.start)..run.end.max(touching.end);
        }
        self.runs.insert(first, run);
    }

    #[cold]
    fn catch_up(&mut self, pool: &mut RingPool, deliver: &mut impl FnMut(&[u8])) {
        while self.runs.first().is_some_and(|run| run.start <= self.next) {
            let end = self.runs.remove(0).end;
            while self.next < end {
                let piece = self.early.piece(self.next..end);
                self.next += piece.len() as u64;
                deliver(piece);
            }
        }
        if self.runs.is_empty() {
            self.early.release(pool);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn any_overlapping_pieces_give_the_stream_once(
            pieces in prop::collection::vec((0..3000usize, 1..400usize), 0..200),
        ) {
            let stream: Vec<u8> = (0..3400u32).map(|at| (at % 251) as u8).collect();
            let (mut pool, mut receiver) = (RingPool::new(1 << 20), Receiver::new());
            let (mut delivered, mut arrived) = (Vec::new(), [false; 3401]);
            for (start, len) in pieces {
                let (position, bytes) = (START + start as u64, &stream[start..start + len]);
                let mut deliver = |bytes: &[u8]| delivered.extend_from_slice(bytes);
                receiver.take(&mut pool, position, bytes, &mut deliver);
                arrived[start..start + len].fill(true);
                let in_order = arrived.iter().take_while(|arrived| **arrived).count();
                prop_assert_eq!(&delivered, &stream[..in_order]);
            }
        }
    }
}
