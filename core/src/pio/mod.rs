//! Programmed I/O: sending by storing whole blocks into a ring that lies on the card.
//!
//! There is no doorbell. A packet's first block goes through one view of the ring and the rest
//! through another, and the card sends it once every word has arrived. Each block costs a credit,
//! which the card gives back by writing a counter to host memory, late unless it is asked.

mod stores;

use crate::mmio::{ReadOnly, Region, Register, WriteCombining, WriteOnly, fence};
use crate::{Result, error};

/// The bytes in a block.
pub const BLOCK: usize = 64;
/// The card counts credits modulo this.
const COUNTER_RANGE: usize = 1 << 11;
const HALTED: u64 = 1 << 11;
/// How often a send looks for credits. They are usually a bus round trip away, and giving up
/// costs the caller a timer.
const CREDIT_LOOKS: usize = 64;

/// One of the two views of a ring.
pub type View = Region<WriteCombining, WriteOnly>;

/// Why a packet cannot be sent now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// Too few credits. The card has been asked for them, so they come with no further step.
    Full,
    /// The card has stopped the ring, which must be reset on both sides.
    Halted,
    /// The body is longer than [`Ring::max_body`].
    TooLong,
}

/// The sender's side of a ring.
pub struct Ring {
    first: View,
    body: View,
    credit: Register<u64, ReadOnly>,
    store: stores::Store,
    blocks: usize,
    /// The blocks of the longest packet.
    longest: usize,
    next: usize,
    /// Blocks written, of which only the low bits count.
    filled: usize,
    /// Credits that we know to be free; the card may have returned more.
    free: usize,
}

impl Ring {
    /// A fresh ring of `blocks` blocks, for bodies of up to `max_body` bytes or half the ring.
    pub fn new(
        first: View,
        body: View,
        credit: Register<u64, ReadOnly>,
        blocks: usize,
        max_body: usize,
    ) -> Result<Self> {
        let holds_ring = |view: &View| view.at::<u64>(blocks * BLOCK - 8).is_some();
        if !(4..=COUNTER_RANGE / 2).contains(&blocks) || !holds_ring(&first) || !holds_ring(&body) {
            return Err(error!(
                Protocol,
                "the card offers an unusable send ring of {blocks} blocks"
            ));
        }
        Ok(Self {
            first,
            body,
            credit,
            store: stores::widest(),
            blocks,
            longest: (1 + max_body / BLOCK).min(blocks / 2),
            next: 0,
            filled: 0,
            free: blocks,
        })
    }

    /// The most bytes that may follow a packet's first block.
    pub fn max_body(&self) -> usize {
        (self.longest - 1) * BLOCK
    }

    /// Whether the card has stopped the ring.
    pub fn is_halted(&self) -> bool {
        u64::from_le(self.credit.read()) & HALTED != 0
    }

    /// Whether a packet of any length would be accepted.
    pub fn has_room(&mut self) -> bool {
        self.collect_credits().is_ok() && self.free >= self.longest
    }

    /// How many credits the card has returned, modulo its counter's range.
    pub fn returned(&self) -> usize {
        u64::from_le(self.credit.read()) as usize % COUNTER_RANGE
    }

    /// Starts afresh, as the card does when it is reset.
    pub fn reset(&mut self) {
        (self.next, self.filled, self.free) = (0, 0, self.blocks);
    }

    /// How far it has got, for another process that shares it. A fresh ring is at 0.
    pub fn position(&self) -> u64 {
        let fields = [self.next, self.filled, self.blocks - self.free, 0];
        zerocopy::transmute!(fields.map(|it| it as u16))
    }

    /// Goes on from a [`position`](Self::position).
    pub fn resume(&mut self, position: u64) {
        let fields: [u16; 4] = zerocopy::transmute!(position);
        let [next, filled, used, _] = fields.map(usize::from);
        self.next = next.min(self.blocks - 1);
        (self.filled, self.free) = (filled, self.blocks.saturating_sub(used));
    }

    /// Has the card halt the ring, even in the middle of a packet, which is then never sent.
    pub fn spoil(&mut self) {
        // No packet may start with zeros, and none may start inside another.
        for _ in 0..self.blocks {
            let place = self.advance(1);
            // SAFETY: `new` checked that the view is aligned and holds the ring.
            unsafe { (self.store.one)(self.first.span().start.add(place), &[0; BLOCK]) };
            fence::flush_combined();
        }
    }

    /// Sends a packet that is a single block, unless credits are so short that it would have to
    /// look or ask for more.
    #[inline(always)]
    pub fn send_if_roomy(&mut self, first: impl FnOnce() -> [u64; 8]) -> bool {
        let is_roomy = self.free > self.longest;
        if is_roomy {
            self.start_packet(1, first());
            fence::flush_combined();
        }
        is_roomy
    }

    /// Sends a packet that is a single block. `first` makes it, and is told whether the packet
    /// must ask for its credits to be returned at once.
    #[inline(always)]
    pub fn send_block(&mut self, first: impl FnOnce(bool) -> [u64; 8]) -> Result<(), Stall> {
        self.begin(1, first)?;
        fence::flush_combined();
        Ok(())
    }

    /// Sends a first block, as above, and then the bytes of `body`, padded with zeros.
    pub fn send(
        &mut self,
        first: impl FnOnce(bool) -> [u64; 8],
        body: &[&[u8]],
    ) -> Result<(), Stall> {
        let len: usize = body.iter().map(|part| part.len()).sum();
        if len > self.max_body() {
            return Err(Stall::TooLong);
        }
        self.begin(1 + len.div_ceil(BLOCK), first)?;

        // Every word must be stored once and whole, so ragged edges are gathered here first.
        let (mut edge, mut gathered) = ([0; BLOCK], 0);
        for mut part in body.iter().copied() {
            if gathered > 0 {
                let (taken, rest) = part.split_at(part.len().min(BLOCK - gathered));
                edge[gathered..][..taken.len()].copy_from_slice(taken);
                (gathered, part) = (gathered + taken.len(), rest);
                if gathered < BLOCK {
                    continue;
                }
                self.append(&[edge]);
            }
            let (whole, rest) = part.as_chunks();
            self.append(whole);
            edge[..rest.len()].copy_from_slice(rest);
            gathered = rest.len();
        }
        if gathered > 0 {
            edge[gathered..].fill(0);
            self.append(&[edge]);
        }
        fence::flush_combined();
        Ok(())
    }

    #[inline(always)]
    fn begin(&mut self, blocks: usize, first: impl FnOnce(bool) -> [u64; 8]) -> Result<(), Stall> {
        // A packet that leaves no room for the longest one asks for its credits back. Without
        // that, a sender could wait for ever on a ring that is idle but looks too full.
        let mut ask = false;
        if self.free < blocks + self.longest {
            self.await_credits(blocks)?;
            ask = self.free < blocks + self.longest;
        }
        self.start_packet(blocks, first(ask));
        Ok(())
    }

    #[inline(always)]
    fn start_packet(&mut self, blocks: usize, first: [u64; 8]) {
        self.free -= blocks;
        self.filled = self.filled.wrapping_add(blocks);
        let (block, place) = (zerocopy::transmute!(first), self.advance(1));
        // SAFETY: `new` checked that the view is aligned and holds the ring.
        unsafe { (self.store.one)(self.first.span().start.add(place), &block) };
    }

    #[inline(always)]
    fn append(&mut self, mut blocks: &[[u8; BLOCK]]) {
        while !blocks.is_empty() {
            let run;
            (run, blocks) = blocks.split_at(blocks.len().min(self.blocks - self.next));
            let place = self.advance(run.len());
            // SAFETY: `new` checked the view, and the run ends no later than the ring.
            unsafe { (self.store.many)(self.body.span().start.add(place), run) };
        }
    }

    /// Takes the next blocks and returns their offset. The ring need not be a power of two.
    #[inline(always)]
    fn advance(&mut self, count: usize) -> usize {
        let taken = self.next;
        self.next = if taken + count == self.blocks {
            0
        } else {
            taken + count
        };
        taken * BLOCK
    }

    #[cold]
    fn await_credits(&mut self, blocks: usize) -> Result<(), Stall> {
        for _ in 0..CREDIT_LOOKS {
            self.collect_credits()?;
            if self.free >= blocks {
                return Ok(());
            }
            core::hint::spin_loop();
        }
        Err(Stall::Full)
    }

    fn collect_credits(&mut self) -> Result<(), Stall> {
        let word = u64::from_le(self.credit.read());
        fence::from_device();
        if word & HALTED != 0 {
            return Err(Stall::Halted);
        }
        let unreturned = self.filled.wrapping_sub(word as usize) % COUNTER_RANGE;
        self.free = self.blocks.saturating_sub(unreturned);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::mmio::{Dma, Scratch};

    /// The card's side: both views, then the credit word.
    fn ring(blocks: usize) -> (Ring, Region<Dma>) {
        let len = blocks * BLOCK;
        let memory = Scratch::new(2 * len + 8).unwrap();
        // SAFETY: one thread uses all three.
        let (views, words, card): (View, Region<Dma, _>, _) =
            unsafe { (memory.region(), memory.region(), memory.region()) };
        let (first, body) = (views.part(0, len).unwrap(), views.part(len, len).unwrap());
        let credit = words.register(2 * len).unwrap();
        (Ring::new(first, body, credit, blocks, 1024).unwrap(), card)
    }

    fn write_credit(card: &Region<Dma>, word: u64) {
        assert!(card.copy_in(card.size() - 8, &word.to_le_bytes()));
    }

    #[test]
    fn a_full_ring_waits_for_credits_and_a_halted_one_for_a_reset() {
        let (mut ring, card) = ring(6);
        assert_eq!(ring.send(|_| [0; 8], &[&[0; 129]]), Err(Stall::TooLong));
        (0..6).for_each(|_| ring.send_block(|_| [0; 8]).unwrap());
        assert_eq!(ring.send_block(|_| [0; 8]), Err(Stall::Full));
        write_credit(&card, 3);
        assert!(ring.has_room());
        write_credit(&card, 3 | HALTED);
        assert_eq!(ring.send_block(|_| [0; 8]), Err(Stall::Halted));
        write_credit(&card, 0);
        ring.reset();
        ring.send_block(|_| [7; 8]).unwrap();
        assert_eq!(card.at::<u64>(0).unwrap().read(), 7);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn packets_flow_intact_when_credits_return_only_on_request(
            blocks in 4..70usize,
            cuts in prop::collection::vec((0..1025usize, 0..100usize, 0..100usize), 1200),
        ) {
            let (mut ring, card) = ring(blocks);
            let mut written = 0;
            for (number, (len, a, b)) in cuts.into_iter().enumerate() {
                let len = len % (ring.max_body() + 1);
                let mut body: Vec<u8> = (0..len).map(|at| (at + number) as u8 | 1).collect();
                let (a, b) = (a.min(len), (a + b).min(len));
                let parts = [&body[..a], &body[a..b], &body[b..]];
                prop_assert_eq!(ring.send(|ask| [ask.into(); 8], &parts), Ok(()));

                let asked = card.at::<u64>(written % blocks * BLOCK).unwrap().read() == 1;
                written += 1;
                body.resize(len.next_multiple_of(BLOCK), 0);
                for expected in body.chunks(BLOCK) {
                    let mut block = [0; BLOCK];
                    prop_assert!(card.copy_out((blocks + written % blocks) * BLOCK, &mut block));
                    prop_assert_eq!(&block[..], expected);
                    written += 1;
                }
                if asked {
                    write_credit(&card, (written % COUNTER_RANGE) as u64);
                }
            }
        }
    }
}
