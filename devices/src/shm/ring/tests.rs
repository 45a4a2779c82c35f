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
const FENCE_POST: u64 = 0xa5a5_a5a5_a5a5_a5a5;

/// The smallest ring, with a margin after its data area.
struct Bench {
    ring: Ring,
    writer: Writer,
    reader: Reader,
    _memory: (Vec<Control>, Vec<Slot>, Vec<u64>),
}

impl Bench {
    fn new() -> Self {
        let control = vec![Control::default()];
        let slots: Vec<_> = (0..SLOTS).map(|_| Slot::default()).collect();
        let mut bytes = vec![FENCE_POST; DATA / 4];
        let data = slice_from_raw_parts_mut(bytes.as_mut_ptr().cast(), DATA);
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
        self.writer.send_short(header, payload) || self.writer.send(header, payload)
    }

    fn take(&mut self) -> Option<Vec<u8>> {
        let Chunk::Bytes(bytes) = self.reader.next()? else {
            panic!("a slot without bytes");
        };
        let (mut copied, mut rest) = (Vec::new(), bytes);
        while rest.len() > 0 {
            ((), rest) = rest.copy_out(|part| copied.extend(part));
        }
        // SAFETY: the writer is at rest.
        assert_eq!(copied, unsafe { bytes.in_place() });
        if self.reader.owes_room() {
            self.reader.return_room();
        }
        Some(copied)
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

fn padded() -> impl Strategy<Value = u32> {
    (1..LINE as u32, 0..2 * DATA as u32).prop_map(|(padding, len)| padding << PADDING_SHIFT | len)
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
        lens in prop::collection::vec(prop_oneof![0..100u32, 0..2 * DATA as u32, any::<u32>(), padded()], 1..200),
    ) {
        let mut bench = Bench::new();
        for (count, len) in (0..).zip(lens) {
            bench.ring.slot(count).stamp.store(u64::from(len) << 32 | u64::from(count + 1), Relaxed);
            match bench.reader.next().unwrap() {
                Chunk::Bytes(bytes) => {
                    // SAFETY: the writer is at rest.
                    let bytes = &raw const *unsafe { bytes.in_place() };
                    prop_assert!(bench.is_inside(bytes));
                }
                Chunk::Marker => prop_assert_eq!(len, MARKER),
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
        prop_assert!(bench._memory.2[DATA / 8..].iter().all(|word| *word == FENCE_POST));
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
fn a_marker_comes_before_later_bytes_even_on_a_full_ring() {
    let mut bench = Bench::new();
    let sent = (0..).take_while(|_| bench.send(b"before")).count();
    bench.writer.mark_control();
    assert!(!bench.send(b"after"));
    (0..sent).for_each(|_| assert_eq!(bench.take().unwrap(), b"before"));
    assert!(bench.send(b"after"));
    assert!(matches!(bench.reader.next(), Some(Chunk::Marker)));
    assert_eq!(bench.take().unwrap(), b"after");
}

#[test]
fn only_a_writer_that_stopped_fencing_needs_a_grace_period() {
    let Bench { writer, reader, .. } = &mut Bench::new();
    assert!(writer.must_notify());
    assert!(!reader.park());

    assert!(writer.must_notify());
    while !writer.is_watched() {
        assert!(!writer.must_notify());
    }
    assert!(reader.park() && !writer.is_watched());
}

#[test]
fn every_frame_that_fits_a_slot_takes_one() {
    let (mut bench, source): (_, Vec<u8>) = (Bench::new(), (1..=INLINE as u8).collect());
    for len in (1..=INLINE).cycle().take(8 * SLOTS) {
        assert!(bench.send(&source[..len]));
        assert_eq!(bench.take().unwrap(), source[..len]);
        assert!(bench.reader.is_empty());
    }
}

#[test]
fn a_long_payload_keeps_its_alignment_unless_the_reader_is_of_the_first_release() {
    let source = [7; 1000];
    for (offset, extended) in (0..LINE).flat_map(|offset| [(offset, false), (offset, true)]) {
        let mut bench = Bench::new();
        bench.writer = Writer::new(bench.ring, extended);
        // The first takes the general path, and the second the one for a single piece.
        for _ in 0..2 {
            let payload = &source[offset..];
            assert!(bench.writer.send(&[1; 30], payload));
            let Some(Chunk::Bytes(bytes)) = bench.reader.next() else {
                panic!("a slot without bytes");
            };
            // SAFETY: the writer is at rest.
            let bytes = unsafe { bytes.in_place() };
            assert_eq!(&bytes[30..], payload);
            let place = (bytes.as_ptr().addr() - bench.ring.data.addr()) % LINE;
            let aligned = (payload.as_ptr().addr() - 30) % LINE;
            assert_eq!(place, if extended { aligned } else { 0 });
        }
    }
}
