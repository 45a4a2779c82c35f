use std::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Operation::*;
use super::*;

#[repr(align(32))]
struct Memory([u8; 128]);

/// Applies `operation` to two equal elements at `offset`, and returns what it made of the first.
fn outcome(datatype: Datatype, operation: Operation, offset: usize, inputs: [&[u8]; 3]) -> Vec<u8> {
    let [old, operand, compare] = inputs.map(|bytes| bytes.repeat(2));
    let (mut memory, mut fetched) = (
        Memory([0xa5; 128]),
        old.iter().map(|b| !b).collect::<Vec<_>>(),
    );
    let (before, rest) = memory.0.split_at_mut(offset);
    let (target, after) = rest.split_at_mut(old.len());
    target.copy_from_slice(&old);
    let start = target.as_mut_ptr();
    // SAFETY: `target` holds two elements.
    unsafe {
        apply(
            datatype,
            operation,
            start,
            2,
            &operand,
            &compare,
            Some(&mut fetched),
        )
    };
    assert_eq!(fetched, old);
    assert!(before.iter().chain(&*after).all(|&byte| byte == 0xa5));
    let (first, second) = target.split_at(datatype.size());
    assert_eq!(first, second);
    first.to_vec()
}

/// The definitions in `fi_atomic(3)` that integers and reals share.
macro_rules! model {
    ($operation:expr, $old:expr, $operand:expr, $compare:expr, $zero:expr, $one:expr) => {{
        let (old, operand, compare) = ($old, $operand, $compare);
        let truth = |holds| if holds { $one } else { $zero };
        match $operation {
            LogicalOr => truth(!(old == $zero && operand == $zero)),
            LogicalAnd => truth(!(old == $zero || operand == $zero)),
            LogicalXor => truth((old == $zero) ^ (operand == $zero)),
            Min if operand < old => operand,
            Max if operand > old => operand,
            Write => operand,
            SwapIfEqual if compare == old => operand,
            SwapIfNotEqual if compare != old => operand,
            SwapIfLessOrEqual if compare <= old => operand,
            SwapIfLess if compare < old => operand,
            SwapIfGreaterOrEqual if compare >= old => operand,
            SwapIfGreater if compare > old => operand,
            _ => old,
        }
    }};
}

/// The x87 form of a normal number, a zero, an infinity or a NaN.
fn extended(value: f64) -> [u8; 16] {
    let bits = u128::from(value.to_bits());
    let magnitude = match bits >> 52 & 0x7ff {
        0 => 0,
        0x7ff => 0x7fff << 64 | 1 << 63,
        exponent => (exponent + 16383 - 1023) << 64 | 1 << 63,
    };
    (bits >> 63 << 79 | magnitude | (bits & ((1 << 52) - 1)) << 11).to_le_bytes()
}

fn integer() -> impl Strategy<Value = i128> {
    prop_oneof![-2..=2i128, any::<i128>()]
}

/// Numbers whose sums and products are exact in every type.
fn exact() -> impl Strategy<Value = f64> + Clone {
    prop_oneof![-1..=1, -99..=99].prop_map(|quarters| f64::from(quarters) / 4.0)
}

fn real() -> impl Strategy<Value = f64> {
    prop_oneof![9 => exact(), 1 => Just(f64::NAN), 1 => Just(-0.0)]
}

type Encode = fn(f64) -> Vec<u8>;

const REALS: [(Datatype, Datatype, Encode); 3] = [
    (Datatype::F32, Datatype::ComplexF32, |x| {
        (x as f32).to_ne_bytes().into()
    }),
    (Datatype::F64, Datatype::ComplexF64, |x| {
        x.to_ne_bytes().into()
    }),
    (Datatype::LongDouble, Datatype::ComplexLongDouble, |x| {
        extended(x).into()
    }),
];

fn operations(datatype: Datatype) -> impl Iterator<Item = Operation> {
    Operation::ALL
        .into_iter()
        .filter(move |operation| operation.supports(datatype))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn integers_follow_the_model(values in [integer(), integer(), integer()], offset in 0..2usize) {
        macro_rules! check {
            ($($integer:ty: $datatype:ident),*) => {$(for operation in Operation::ALL {
                let [old, operand, compare] = values.map(|value| value as $integer);
                let expected = match operation {
                    Sum => old.wrapping_add(operand),
                    Product => old.wrapping_mul(operand),
                    BitOr => old | operand,
                    BitAnd => old & operand,
                    BitXor => old ^ operand,
                    MaskedSwap => old ^ ((old ^ operand) & compare),
                    _ => model!(operation, old, operand, compare, 0, 1),
                };
                let inputs = [old, operand, compare].map(<$integer>::to_ne_bytes);
                let inputs = inputs.each_ref().map(|bytes| &bytes[..]);
                let got = outcome(Datatype::$datatype, operation, offset, inputs);
                prop_assert_eq!(got, expected.to_ne_bytes(), "{:?}", operation);
            })*};
        }
        check!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64);
        check!(i128: I128, u128: U128);
    }

    #[test]
    fn reals_follow_the_model(values in [real(), real(), real()], offset in 0..2usize) {
        let [old, operand, compare] = values;
        for (datatype, _, encode) in REALS {
            for operation in operations(datatype) {
                let expected = match operation {
                    Sum => old + operand,
                    Product => old * operand,
                    _ => model!(operation, old, operand, compare, 0.0, 1.0),
                };
                let inputs = values.map(encode);
                let got = outcome(datatype, operation, offset, inputs.each_ref().map(Vec::as_slice));
                prop_assert_eq!(got, encode(expected), "{:?} on {:?}", operation, datatype);
            }
        }
    }

    #[test]
    fn complex_numbers_follow_the_model(
        values in prop::array::uniform3((exact(), exact())),
        offset in 0..2usize,
    ) {
        let [old @ (a, b), operand @ (c, d), compare] = values;
        for (_, datatype, encode) in REALS {
            let encode = |(re, im)| [encode(re), encode(im)].concat();
            for operation in operations(datatype) {
                let expected = match operation {
                    Sum => (a + c, b + d),
                    Product => (a * c - b * d, a * d + b * c),
                    _ => model!(operation, old, operand, compare, (0.0, 0.0), (1.0, 0.0)),
                };
                let inputs = values.map(encode);
                let got = outcome(datatype, operation, offset, inputs.each_ref().map(Vec::as_slice));
                prop_assert_eq!(got, encode(expected), "{:?} on {:?}", operation, datatype);
            }
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn long_double_keeps_all_64_bits() {
    let inputs = [extended(1.0), extended(0.5f64.powi(63)), [0; 16]];
    let sum = outcome(
        Datatype::LongDouble,
        Sum,
        0,
        inputs.each_ref().map(|bytes| &bytes[..]),
    );
    assert_eq!(sum, (u128::from_le_bytes(extended(1.0)) + 1).to_le_bytes());
}

#[test]
fn concurrent_sums_lose_nothing() {
    use core::sync::atomic::AtomicU64;

    let [integer, real] = [AtomicU64::new(0), AtomicU64::new(0)];
    let add = |datatype, cell: &AtomicU64, one: [u8; 8]| {
        // SAFETY: the cell is one aligned, native element.
        unsafe { apply(datatype, Sum, cell.as_ptr().cast(), 1, &one, &[], None) }
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..100_000 {
                    add(Datatype::U64, &integer, 1u64.to_ne_bytes());
                    add(Datatype::F64, &real, 1f64.to_ne_bytes());
                }
            });
        }
    });
    assert_eq!(integer.into_inner(), 400_000);
    assert_eq!(f64::from_bits(real.into_inner()), 400_000.0);
}

#[test]
fn bad_requests_change_nothing() {
    let mut target = [7u8; 8];
    let start = target.as_mut_ptr();
    // SAFETY: `target` holds one element of either type.
    unsafe {
        apply(Datatype::F64, BitXor, start, 1, &[1; 8], &[], None);
        apply(Datatype::U64, Write, start, 1, &[1; 7], &[], None);
        apply(Datatype::U64, SwapIfNotEqual, start, 1, &[1; 8], &[], None);
    }
    assert_eq!(target, [7; 8]);
}

#[test]
fn numbers_survive_the_wire() {
    for number in 0..=u8::MAX {
        let datatype = Datatype::from_wire(number).map(|datatype| datatype as u8);
        let operation = Operation::from_wire(number).map(|operation| operation as u8);
        assert_eq!(datatype, (number < 16).then_some(number));
        assert_eq!(operation, (number < 19).then_some(number));
    }
}
