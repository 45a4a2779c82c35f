use std::boxed::Box;
use std::collections::VecDeque;
use std::vec;
use std::vec::Vec;

use core::ptr::slice_from_raw_parts_mut;
use core::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tagwire_core::device::{MAX_HEADER, MAX_INJECT};

use super::*;

const SLOTS: usize = 32;
const DATA: usize = 8192;
const FENCE_POST: u8 = 0xa5;

/// The smallest ring, with a margin after its data area.
struct Bench {
    ring: Ring,
    writer: Writer,
    reader: Reader,
    _memory: (Vec<Control>, Vec<Slot>, Vec<u8>),
}

impl Bench {
    fn new() -> Self {
        let control = vec![Control::default()];
        let slots: Vec<_> = (0..SLOTS).map(|_| Slot::default()).collect();
        let mut bytes = vec![FENCE_POST; 2 * DATA];
        let data = slice_from_raw_parts_mut(bytes.as_mut_ptr(), DATA);
        // SAFETY: the bench keeps all three.
        let ring = unsafe { Ring::new(Shared::new(control.as_ptr()), &raw const slots[..], data) };
        Self {
            ring,
            writer: Writer::new(ring, true),
            reader: Reader::new(ring),
            _memory: (control, slots, bytes),
        }
    }

    fn send(&mut self, bytes: &[u8]) -> bool {
        let (header, payload) = bytes.split_at(bytes.len().min(10));
        self.writer.send_short(header, payload)
            || self.writer.write(&[header, payload], bytes.len()) == bytes.len()
    }

    fn take(&mut self) -> Option<Vec<u8>> {
        let Chunk::Bytes(bytes) = self.reader.next()? else {
            panic!("a slot without bytes");
        };
        let bytes = bytes.to_vec();
        if self.reader.owes_room() {
            self.reader.return_room();
        }
        Some(bytes)
    }

    fn is_inside(&self, bytes: *const [u8]) -> bool {
        let within =
            |start: usize, len| bytes.addr() >= start && bytes.addr() + bytes.len() <= start + len;
        within(self.ring.slots.addr(), SLOTS * LINE) || within(self.ring.data.addr(), DATA)
    }
}

#[derive(Clone, Debug)]
enum Move {
    Send(usize),
    Write(usize),
    Read(usize),
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let one = prop_oneof![
        (1..=2 * INLINE).prop_map(Move::Send),
        (1..=MAX_HEADER + MAX_INJECT).prop_map(Move::Send),
        (1..3 * DATA).prop_map(Move::Write),
        (1..12usize).prop_map(Move::Read),
    ];
    prop::collection::vec(one, 0..200)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn it_is_a_stream_that_regains_its_room(moves in moves()) {
        let mut bench = Bench::new();
        let mut expected = VecDeque::new();
        let mut source = (0u32..).map(|count| (count % 251) as u8);
        for step in moves.into_iter().chain([Move::Read(SLOTS)]) {
            let mut draw = |len| source.by_ref().take(len).collect::<Vec<_>>();
            match step {
                Move::Send(len) => {
                    let bytes = draw(len);
                    if bench.send(&bytes) {
                        expected.extend(bytes);
                    }
                }
                Move::Write(len) => {
                    let bytes = draw(len);
                    let (first, second) = bytes.split_at(len / 3);
                    expected.extend(&bytes[..bench.writer.write(&[first, &[], second], 1)]);
                }
                Move::Read(most) => {
                    for bytes in core::iter::from_fn(|| bench.take()).take(most) {
                        prop_assert!(expected.drain(..bytes.len()).eq(bytes));
                    }
                }
            }
        }
        prop_assert!(expected.is_empty());
        prop_assert!(bench.send(&[0; MAX_HEADER + MAX_INJECT]));
    }

    #[test]
    fn a_hostile_writer_cannot_lead_the_reader_out(
        lens in prop::collection::vec(prop_oneof![0..100u32, 0..2 * DATA as u32, any::<u32>()], 1..200),
    ) {
        let mut bench = Bench::new();
        for (count, len) in (0..).zip(lens) {
            bench.ring.slot(count).stamp.store(u64::from(len) << 32 | u64::from(count + 1), Relaxed);
            match bench.reader.next().unwrap() {
                Chunk::Bytes(bytes) => {
                    let bytes = &raw const *bytes;
                    prop_assert!(bench.is_inside(bytes));
                }
                Chunk::Letter => prop_assert_eq!(len, LETTER),
                Chunk::Corrupt => prop_assert!(len as usize > LINE),
            }
        }
    }

    #[test]
    fn a_hostile_reader_cannot_lead_the_writer_out(
        steps in prop::collection::vec((-40..40i32, -9000..9000i32, 1..3 * DATA), 1..100),
    ) {
        let mut bench = Bench::new();
        let mut claimed = Position::default();
        for (slots, data, len) in steps {
            claimed.slots = claimed.slots.wrapping_add_signed(slots);
            claimed.data = claimed.data.wrapping_add_signed(data);
            bench.ring.control.room.returned.store(claimed.pack(), Relaxed);
            prop_assert!(bench.writer.write(&[&vec![0; len]], 1) <= DATA);
        }
        prop_assert!(bench._memory.2[DATA..].iter().all(|byte| *byte == FENCE_POST));
    }
}

#[test]
fn a_payload_that_looks_like_stamps_is_never_taken_for_one() {
    let mut bench = Bench::new();
    for count in 0..4 * SLOTS as u64 {
        let forged: Box<[u8]> = (count..count + 7)
            .flat_map(|count| (8 << 32 | count).to_le_bytes())
            .collect();
        assert!(bench.send(&forged));
        assert_eq!(bench.take().as_deref(), Some(&*forged));
        assert!(bench.reader.is_empty());
    }
}

#[test]
fn a_letter_is_mentioned_before_later_bytes_even_on_a_full_ring() {
    let mut bench = Bench::new();
    let sent = (0..).take_while(|_| bench.send(b"before")).count();
    bench.writer.mention_letter();
    assert!(!bench.send(b"after"));
    (0..sent).for_each(|_| assert_eq!(bench.take().unwrap(), b"before"));
    assert!(bench.send(b"after"));
    assert!(matches!(bench.reader.next(), Some(Chunk::Letter)));
    assert_eq!(bench.take().unwrap(), b"after");
}

#[test]
fn only_a_writer_that_stopped_fencing_costs_a_barrier() {
    let Bench { writer, reader, .. } = &mut Bench::new();
    assert!(writer.must_ring());
    assert!(!reader.park() && reader.is_parked(false));

    assert!(writer.must_ring());
    while !writer.is_watched() {
        assert!(!writer.must_ring());
    }
    assert!(reader.park() && !reader.is_parked(false));
    assert!(reader.park(), "the barrier is still owed");
    assert!(reader.is_parked(true) && !writer.is_watched());
}
