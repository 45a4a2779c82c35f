//! Atomics, on registered memory and on windows.

use tagwire::{Datatype, ErrorKind, Op, Operation, RegionOptions};

use crate::one_sided::{find_all_kinds, serve_all_kinds};
use crate::rig::Rig;

pub fn atomics_apply_once(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for at in find_all_kinds(a) {
                let adds: Vec<_> = (0..100)
                    .map(|_| {
                        a.start(Op::fetch(
                            peer,
                            at,
                            Datatype::U64,
                            Operation::Sum,
                            vec![1u64],
                        ))
                        .unwrap()
                    })
                    .collect();
                assert!(
                    adds.into_iter()
                        .map(|request| a.wait(request).unwrap().1[0])
                        .eq(0..100)
                );
                assert_eq!(a.compare_swap(peer, at, 7u64, 1), Ok(100));
                assert_eq!(a.compare_swap(peer, at, 100u64, 5), Ok(100));
                assert_eq!(a.fetch(peer, at, Operation::Read, 0u64), Ok(5));

                let (array, mut values) = (at.offset(32), [0i32; 1024]);
                a.atomic(peer, array, Operation::Write, &[-3i32; 1024])
                    .unwrap();
                a.atomic(peer, array, Operation::Product, &[2i32; 1024])
                    .unwrap();
                a.run(Op::fetch(
                    peer,
                    array,
                    Datatype::I32,
                    Operation::Max,
                    &mut values,
                ))
                .unwrap();
                assert_eq!(values, [-6; 1024]);

                let complex = at.offset(8192);
                a.atomic(peer, complex, Operation::Sum, &[[0f64, 1.0]])
                    .unwrap();
                assert_eq!(
                    a.fetch(peer, complex, Operation::Product, [0f64, 1.0]),
                    Ok([0.0, 1.0])
                );
                assert_eq!(
                    a.fetch(peer, complex, Operation::Read, [0f64; 2]),
                    Ok([-1.0, 0.0])
                );
            }
            a.meet();
        },
        |b| {
            let _regions = serve_all_kinds(b, &RegionOptions::default());
            b.meet();
        },
    );
}

const OLD: u8 = 6;
const OPERAND: u8 = 3;
/// One for each element of an array.
const COMPARANDS: [u8; 3] = [5, 6, 7];

/// A small whole number as an element, on a little-endian machine.
fn encode(datatype: Datatype, value: u8) -> Vec<u8> {
    let mut bytes = match datatype {
        Datatype::F32 | Datatype::ComplexF32 => f32::from(value).to_le_bytes().into(),
        Datatype::F64 | Datatype::ComplexF64 => f64::from(value).to_le_bytes().into(),
        Datatype::LongDouble | Datatype::ComplexLongDouble if value > 0 => {
            let (value, power) = (u128::from(value), value.ilog2());
            (u128::from(16383 + power) << 64 | value << (63 - power))
                .to_le_bytes()
                .into()
        }
        _ => vec![value],
    };
    bytes.resize(datatype.size(), 0);
    bytes
}

/// What `fi_atomic(3)` makes of the three elements.
fn expected(operation: Operation) -> [u8; 3] {
    use Operation::*;
    match operation {
        Min | Write => [3; 3],
        Max | Read => [6; 3],
        Sum => [9; 3],
        Product => [18; 3],
        LogicalOr | LogicalAnd => [1; 3],
        LogicalXor => [0; 3],
        BitOr => [7; 3],
        BitAnd => [2; 3],
        BitXor => [5; 3],
        SwapIfEqual => [6, 3, 6],
        SwapIfNotEqual => [3, 6, 3],
        SwapIfLessOrEqual => [3, 3, 6],
        SwapIfLess => [3, 6, 6],
        SwapIfGreaterOrEqual => [6, 3, 3],
        SwapIfGreater => [6, 6, 3],
        MaskedSwap => [3, 2, 3],
    }
}

pub fn every_valid_atomic_works(rig: &Rig) {
    const ROOM: usize = 3 * 32;
    rig.pair(
        |a| {
            let (peer, [plain, _, window]) = (a.peer, find_all_kinds(a));
            for (at, datatype) in [plain, window]
                .into_iter()
                .flat_map(|at| Datatype::ALL.map(|it| (at, it)))
            {
                let array = |values: [u8; 3]| values.map(|it| encode(datatype, it)).concat();
                let mut room = array([OLD; 3]);
                room.resize(ROOM, 0xaa);
                let mut memory = room.repeat(Operation::ALL.len());
                a.inject_put(peer, at, &memory[..]).unwrap();
                let started = Operation::ALL.map(|operation| {
                    let at = at.offset(operation as u64 * ROOM as u64);
                    let compare = Some(array(COMPARANDS)).filter(|_| operation.takes_compare());
                    let (operands, compare) = (array([OPERAND; 3]), compare.unwrap_or_default());
                    a.start(Op::compare(
                        peer, at, datatype, operation, operands, compare,
                    ))
                });
                a.get(peer, at, &mut memory[..]).unwrap();
                for ((operation, started), after) in Operation::ALL
                    .into_iter()
                    .zip(started)
                    .zip(memory.chunks(ROOM))
                {
                    let mut wanted = room.clone();
                    if operation.supports(datatype) {
                        assert_eq!(a.wait(started.unwrap()).unwrap().1.0, array([OLD; 3]));
                        wanted[..3 * datatype.size()].copy_from_slice(&array(expected(operation)));
                    } else {
                        assert_eq!(started.err().unwrap().error.kind(), ErrorKind::Unsupported);
                    }
                    assert_eq!(after, wanted, "{operation:?} of {datatype:?} at {at:?}");
                }
            }
            a.meet();
        },
        |b| {
            let _regions = serve_all_kinds(b, &RegionOptions::default());
            b.meet();
        },
    );
}

pub fn an_element_lies_in_one_segment(rig: &Rig) {
    rig.pair(
        |a| {
            let (peer, all @ [_, segments, _]) = (a.peer, find_all_kinds(a));
            let kind = |result: tagwire::Result<()>| result.unwrap_err().kind();
            let mut words = [9u64; 3];
            // The first segment ends at 64.
            let across = a.atomic(peer, segments.offset(52), Operation::Sum, &[1u64, 2]);
            assert_eq!(kind(across), ErrorKind::BadRange);
            a.atomic(peer, segments.offset(56), Operation::Sum, &[3u64, 4])
                .unwrap();
            a.get(peer, segments.offset(48), &mut words).unwrap();
            assert_eq!(words, [0, 3, 4]);
            for at in all {
                assert_eq!(
                    [(); 2].map(|()| a.fetch_add(peer, at.offset(3), 5u64)),
                    [Ok(0), Ok(5)]
                );
                assert_eq!(
                    kind(a.atomic(peer, at, Operation::Sum, &[1u8; 4097])),
                    ErrorKind::Invalid
                );
            }
            a.meet();
        },
        |b| {
            let _regions = serve_all_kinds(b, &RegionOptions::default());
            b.meet();
        },
    );
}
