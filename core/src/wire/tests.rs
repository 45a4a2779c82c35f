use std::format;

use super::*;
use crate::Tag;
use crate::atomic::{Datatype, Operation};
use crate::envelope::Class;
use crate::golden::assert_bytes;

/// Checks a frame's bytes, and that the framer finds just that frame in them.
#[track_caller]
fn assert_frame(body: impl Body, sample: &str) {
    let header = body.header();
    let mut bytes = header.as_bytes();
    assert_bytes(bytes, sample);
    let step = Framer::default().next(&mut bytes);
    assert!(matches!(step, Some(Step::Frame(_))) && bytes.is_empty());
}

const EXPOSURE: Exposure = *b"twenty-four opaque bytes";
const EXPOSURE_BYTES: &str = "7477656e74792d666f7572206f7061717565206279746573";

#[test]
fn golden_messages() {
    let (len, tag, word) = (8, 7.into(), 9.into());
    assert_frame(Tiny { len, tag }, "01 08 0700000000000000");
    let with_data = TinyData {
        len,
        tag,
        data: word,
    };
    assert_frame(with_data, "11 08 0700000000000000 09000000");
    let wide = TinyWide {
        len,
        tag,
        high: word,
    };
    assert_frame(wide, "12 08 0700000000000000 09000000");

    let envelope = Envelope::tagged(Tag::wide(1, 2)).to_context(3).with_data(4);
    let (label, len) = (envelope.into(), 5.into());
    let label_bytes = "0100000000000000 02000000 0000 0300 01 0400000000000000";
    assert_frame(Eager { label, len }, &format!("02 {label_bytes} 05000000"));
    let offer = Offer {
        label,
        len: 5.into(),
        ticket: 6.into(),
        exposure: EXPOSURE,
    };
    let rest = format!("0500000000000000 0600000000000000 {EXPOSURE_BYTES}");
    assert_frame(offer, &format!("03 {label_bytes} {rest}"));

    let untagged = Label::from(Envelope::untagged());
    assert_bytes(&untagged.as_bytes()[12..], "0100 0000 00 0000000000000000");
    assert_eq!(Key::new(Class::Active, Tag::default()).0, 2 << 96);
}

#[test]
fn golden_control_frames() {
    let (ticket, reply, len) = (1.into(), 2.into(), 3.into());
    let pull = "04 0100000000000000 0200000000000000 0300000000000000";
    assert_frame(Pull { ticket, reply, len }, pull);
    let len = 3.into();
    assert_frame(Data { ticket, len }, "05 0100000000000000 03000000");
    assert_frame(Finish::new(ANONYMOUS, None), "06 ffffffffffffffff 00");
    assert_frame(Echo { ticket }, "07 0100000000000000");
    let (amount, answer) = (4.into(), Credit::NO_MORE);
    assert_frame(Credit { amount, answer }, "08 0400000000000000 02");
    assert_frame(Ask { need: amount }, "09 0400000000000000");
    assert_frame(Refund { amount }, "13 0400000000000000");
    assert_frame(Release { step: 1 }, "14 01");
    assert_frame(Withdraw { ticket: 5.into() }, "15 0500000000000000");
    let gate = Gate {
        paused: 1,
        round: 2.into(),
        seen: 3.into(),
        flows: 4.into(),
    };
    assert_frame(gate, "0e 01 02000000 03000000 04000000");
    assert_frame(Goodbye::new(ErrorKind::Closed), "0f 07");
    assert_frame(Pad { zeros: [0; _] }, &alloc::format!("10 {:0100}", 0));
}

#[test]
fn golden_one_sided_frames() {
    let access = Access {
        ticket: 1.into(),
        key: 2.into(),
        address: 3.into(),
        len: 4.into(),
        context: 5.into(),
    };
    let at = "0100000000000000 0200000000000000 0300000000000000 0400000000000000 0500";
    let put = Put {
        access,
        has_data: 1,
        data: 6.into(),
    };
    assert_frame(put, &format!("0a {at} 01 0600000000000000"));
    let exposure = EXPOSURE;
    let offer = format!("0b {at} 01 0600000000000000 {EXPOSURE_BYTES}");
    assert_frame(PutOffer { put, exposure }, &offer);
    let get = format!("0c {at} {EXPOSURE_BYTES}");
    assert_frame(Get { access, exposure }, &get);
    let atomic = Atomic {
        access,
        datatype: Datatype::U32 as u8,
        operation: Operation::SwapIfEqual as u8,
        fetches: 1,
        payload: 8.into(),
    };
    assert_frame(atomic, &format!("0d {at} 05 0c 01 0800"));
}

#[test]
fn golden_numbers() {
    assert_eq!(
        [
            Credit::UNASKED,
            Credit::ENOUGH,
            Credit::NO_MORE,
            Credit::REVISED
        ],
        [0, 1, 2, 3]
    );
    assert_eq!(
        format!("{STATUSES:?}"),
        "[BadKey, BadRange, Denied, Unsupported, Exhausted, OutOfMemory, Closed, Cancelled]"
    );
    assert_eq!(
        format!("{:?}", Datatype::ALL),
        "[I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, ComplexF32, ComplexF64, LongDouble, \
         ComplexLongDouble, I128, U128]"
    );
    assert_eq!(
        format!("{:?}", Operation::ALL),
        "[Min, Max, Sum, Product, LogicalOr, LogicalAnd, BitOr, BitAnd, LogicalXor, BitXor, Read, \
         Write, SwapIfEqual, SwapIfNotEqual, SwapIfLessOrEqual, SwapIfLess, SwapIfGreaterOrEqual, \
         SwapIfGreater, MaskedSwap]"
    );
    assert!(
        Datatype::ALL
            .iter()
            .zip(0..)
            .all(|(it, at)| *it as u8 == at)
    );
    assert!(
        Operation::ALL
            .iter()
            .zip(0..)
            .all(|(it, at)| *it as u8 == at)
    );
}

#[test]
fn a_message_takes_the_shortest_header_that_its_peer_knows() {
    let (plain, wide) = (Envelope::tagged(7), Envelope::tagged(Tag::wide(7, 9)));
    for (envelope, len, released, revised) in [
        (plain, 255, 10, 10),
        (plain, 256, 30, 30),
        (plain.with_data(u32::MAX.into()), 8, 30, 14),
        (plain.with_data(1 << 32), 8, 30, 30),
        (wide, 0, 30, 14),
        (wide.with_data(1), 8, 30, 30),
        (plain.to_context(1), 8, 30, 30),
        (Envelope::untagged(), 8, 30, 30),
    ] {
        for (is_revised, expected) in [(false, released), (true, revised)] {
            let mut bytes = with_eager_header(envelope, len, is_revised, <[u8]>::to_vec);
            assert_eq!(bytes.len(), expected, "{envelope:?}");
            bytes.resize(expected + len + 1, 5);
            let (read, payload, rest) = first_message(&bytes).unwrap();
            assert_eq!((read, payload.len(), rest), (envelope, len, &[5][..]));
        }
    }
}
