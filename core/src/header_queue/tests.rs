use alloc::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::replay::{REGISTERS, TAIL, on_heap};
use super::*;

const GEOMETRY: Geometry = Geometry {
    entries: 32,
    entry_size: 128,
    buffers: 8,
    buffer_size: 256,
};
const EMPTY_PACKET: u64 = 15 | 1 << 12;
const OVERFLOW: u64 = 17 | 1 << 12 | 1 << 59;

struct Bench {
    queue: HeaderQueue,
    card: Region<Dma>,
    written: usize,
}

impl Bench {
    fn new(with_tail: bool) -> Self {
        // SAFETY: no test writes from within `pop`.
        let (queue, card) = unsafe { on_heap(GEOMETRY, with_tail) }.unwrap();
        let written = 0;
        Self {
            queue,
            card,
            written,
        }
    }

    fn word(&self, offset: usize) -> volatile::VolatilePtr<'_, u64> {
        self.card.at(offset).unwrap()
    }

    /// Adds an entry whose header starts with the entry's number.
    fn push(&mut self, flags: u64) {
        let entry = REGISTERS + self.written % 32 * 128;
        let sequence = self.written as u64 % 13 + 1;
        self.word(entry + 16).write(self.written as u64);
        self.word(entry + 120)
            .write(flags | sequence << 28 | 4 << 44);
        self.written += 1;
        self.word(TAIL).write(self.written as u64 % 32 * 32);
    }

    fn pop(&mut self) -> Option<Result<(u8, Vec<u8>), Fault>> {
        let copy = |packet: Packet<'_>| (packet.header[0], packet.payload.to_vec());
        self.queue.pop(|entry| entry.map(copy))
    }
}

/// The flags of an eight-byte payload.
fn eager(index: u64, block: u64) -> u64 {
    17 | 1 << 12 | 1 << 15 | index << 16 | block << 32
}

#[test]
fn each_entry_is_read_once_in_both_modes_and_given_back_in_batches() {
    for with_tail in [false, true] {
        let mut bench = Bench::new(with_tail);
        for number in 0..500 {
            bench.push(EMPTY_PACKET);
            assert_eq!(bench.pop(), Some(Ok((number as u8, Vec::new()))));
            assert_eq!(bench.pop(), None);
            assert_eq!(
                bench.word(HEAD_REGISTER).read(),
                (number + 1) / 8 * 8 % 32 * 32
            );
        }
        bench.queue.request_interrupt();
        assert_eq!(bench.word(HEAD_REGISTER).read() as u32, 500 % 32 * 32);
    }
}

#[test]
fn a_payload_frees_the_buffers_before_its_own() {
    let mut bench = Bench::new(false);
    let place = REGISTERS + 32 * 128 + 3 * 256 + 2 * 64;
    assert!(bench.card.copy_in(place, b"payload!"));
    bench.push(eager(3, 2));
    assert_eq!(bench.pop(), Some(Ok((0, b"payload!".to_vec()))));
    assert_eq!(bench.word(EAGER_HEAD_REGISTER).read(), 3);
    bench.push(eager(4, 0) | 1 << 63);
    assert!(matches!(bench.pop(), Some(Err(Fault::Rejected(_)))));
    assert_eq!(bench.word(EAGER_HEAD_REGISTER).read(), 4);
}

#[test]
fn full_buffers_that_no_entry_refers_to_are_reclaimed() {
    let mut bench = Bench::new(false);
    bench.word(EAGER_TAIL_REGISTER).write(7);
    bench.push(OVERFLOW | 1 << 15 | 5 << 16);
    assert_eq!(bench.pop(), Some(Err(Fault::Overflow)));
    assert_eq!(bench.word(EAGER_HEAD_REGISTER).read(), 0);
    assert_eq!(bench.pop(), None);
    assert_eq!(bench.word(EAGER_HEAD_REGISTER).read(), 7);
}

#[test]
fn flags_that_point_astray_are_malformed() {
    let no_buffer = eager(0, 0) & !(1 << 15);
    for flags in [
        eager(8, 0),
        eager(0, 4),
        no_buffer,
        14 | 1 << 12,
        EMPTY_PACKET | 16 << 44,
    ] {
        let mut bench = Bench::new(false);
        bench.push(flags);
        assert!(
            matches!(bench.pop(), Some(Err(Fault::Malformed(_)))),
            "{flags:#x}"
        );
    }
}

#[test]
fn a_queue_whose_laps_look_alike_needs_a_tail() {
    let geometry = Geometry {
        entries: 13 * 32,
        ..GEOMETRY
    };
    // SAFETY: nothing is written.
    let opens = |with_tail| unsafe { on_heap(geometry, with_tail) }.is_ok();
    assert_eq!((opens(false), opens(true)), (false, true));
}

#[test]
fn arbitrary_memory_yields_only_payloads_within_one_buffer() {
    // Masks keep some flags plausible, or nearly all would fail the first check.
    let masks = [!0, 0x0000_f00f_000f_91ff, 0x0800_0003_0007_903f];
    let word = (any::<u64>(), prop::sample::select(masks.to_vec())).prop_map(|(w, mask)| w & mask);
    let memory = (any::<u8>(), prop::collection::vec(word, 0..300));
    let (packets, faults) = (core::cell::Cell::new(0), core::cell::Cell::new(0));
    let mut runner = TestRunner::new(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    });
    let outcome = runner.run(&memory, |(mode, words)| {
        let words = words.into_iter().flat_map(u64::to_le_bytes);
        let bytes: Vec<u8> = [mode].into_iter().chain(words).collect();
        replay(&bytes, |entry| match entry {
            Ok(packet) => {
                assert!(packet.payload.to_vec().len() <= 1024);
                packets.update(|count| count + 1);
            }
            Err(_) => faults.update(|count| count + 1),
        })
        .unwrap();
        Ok(())
    });
    outcome.unwrap();
    assert!(packets.get() > 100 && faults.get() > 100);
}
