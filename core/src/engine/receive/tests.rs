use alloc::string::ToString;
use alloc::vec;

use zerocopy::IntoBytes;

use super::*;
use crate::Filter;
use crate::engine::buffers::LentSpan;
use crate::engine::receives::Receive;
use crate::engine::testing::{post, read_all, tables};
use crate::wire::{Body as _, Data, Finish, Pull, with_eager_header};

const PEER: Peer = Peer(0);
const RULES: Rules = Rules {
    is_closing: false,
    max_operations: None,
};

fn open(tables: &mut Tables) -> (Rx, Tx, u64) {
    let mut rx = Rx::new(PEER, 1, Posted::default());
    rx.open(true);
    let credit = tables.arrivals.budget().open(rx.window(), 1);
    (rx, Tx::new(), credit)
}

fn message(tag: u64, payload: &[u8]) -> Vec<u8> {
    let frame = |header: &[u8]| [header, payload].concat();
    with_eager_header(Envelope::tagged(tag), payload.len(), true, frame)
}

#[test]
fn a_stream_cut_anywhere_fills_the_receives_and_keeps_the_rest() {
    let stream = [
        message(1, &[1; 300]),
        message(9, &[9; 40]),
        message(2, b""),
        message(3, b"abc"),
    ]
    .concat();
    for cut in 1..=stream.len() {
        let (mut tables, queue) = tables();
        let ((mut rx, mut tx, _), mut buffers) = (open(&mut tables), [[0u8; 300]; 3]);
        for (tag, buffer) in (1..).zip(&mut buffers) {
            // SAFETY: every receive ends below, before the buffers are looked at.
            let (filter, buffer) = (Filter::tagged(tag), unsafe {
                LentSpan::new(Span::of_mut(buffer))
            });
            let receive = Receive::plain(PEER, filter.key, buffer, post(&mut tables, queue, tag));
            let index = tables
                .receives
                .records_mut()
                .insert(receive, &mut tables.completions);
            tables
                .receives
                .post(Some(rx.posted()), index.unwrap(), filter)
                .unwrap();
        }
        for mut piece in stream.chunks(cut) {
            assert!(
                rx.read(&mut piece, RULES, &mut tx, &mut tables)
                    .unwrap()
                    .is_none()
            );
        }
        let ended: Vec<_> = read_all(&mut tables, queue)
            .iter()
            .map(|it| (it.context, it.stored))
            .collect();
        assert_eq!(ended, [(1, 300), (2, 0), (3, 3)], "cut at {cut}");
        assert!(buffers[0] == [1; 300] && buffers[2].starts_with(b"abc") && rx.expects_frame());
        let kept: Vec<_> = tables.arrivals.iter().map(|it| it.payload()).collect();
        assert_eq!(kept, [Some(&[9; 40][..])]);
    }
}

#[test]
fn a_peer_cannot_make_us_keep_more_than_its_credit() {
    let (mut tables, _) = tables();
    let ((mut rx, mut tx, credit), frame) = (open(&mut tables), message(1, &[0; 1000]));
    let read = |_: &u64| {
        rx.read(&mut &frame[..], RULES, &mut tx, &mut tables)
            .is_ok()
    };
    let kept = (0..10_000).take_while(read).count() as u64;
    assert_eq!(kept, (credit + (16 << 10)) / cost(1000));
}

#[test]
fn a_frame_that_names_no_operation_is_a_violation() {
    let (ticket, len) = (5.into(), 0.into());
    for (frame, story) in [
        (
            Finish::new(5, None).header().as_bytes().to_vec(),
            "no operation",
        ),
        (
            Pull {
                ticket,
                reply: ticket,
                len: ticket,
            }
            .header()
            .as_bytes()
            .to_vec(),
            "not offered",
        ),
        (
            Data { ticket, len }.header().as_bytes().to_vec(),
            "not asked for",
        ),
        (vec![200], "unknown kind 200"),
    ] {
        let (mut tables, _) = tables();
        let (mut rx, mut tx, _) = open(&mut tables);
        let error = rx
            .read(&mut &frame[..], RULES, &mut tx, &mut tables)
            .err()
            .unwrap();
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains(story),
            "{error}"
        );
    }
}
