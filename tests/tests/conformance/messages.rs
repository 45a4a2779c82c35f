//! Tagged and untagged messages.

use tagwire::{Envelope, ErrorKind, Filter, Op, Tag, Vectored};

use crate::rig::{A_WHILE, Rig, SIZES, Side, pattern};

pub fn every_size_arrives_whole(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for (tag, len) in (0..).zip(SIZES) {
                a.recv(peer, 0, &mut ()).unwrap();
                a.send(peer, tag, &pattern(len, tag)[..]).unwrap();
            }
            let early: Vec<_> = (0..)
                .zip(SIZES)
                .map(|(tag, len)| a.isend(peer, tag, pattern(len, tag)).unwrap())
                .collect();
            a.send(peer, 99, &()).unwrap();
            early
                .into_iter()
                .for_each(|request| drop(a.wait(request).unwrap()));
        },
        |b| {
            let peer = b.peer;
            for (tag, len) in (0..).zip(SIZES) {
                let expected = b.irecv(peer, tag, vec![0xee_u8; len + 9]).unwrap();
                b.send(peer, 0, &()).unwrap();
                let (status, bytes) = b.wait(expected).unwrap();
                assert_eq!(
                    (status.source, status.tag, status.len, status.data),
                    (peer, tag.into(), len as u64, None)
                );
                assert!(
                    bytes[..len] == pattern(len, tag) && bytes[len..] == [0xee; 9],
                    "{len} bytes, expected"
                );
            }
            b.recv(peer, 99, &mut ()).unwrap();
            for (tag, len) in SIZES.into_iter().enumerate().rev() {
                let mut bytes = vec![0u8; len];
                b.recv(peer, tag as u64, &mut bytes[..]).unwrap();
                assert!(bytes == pattern(len, tag as u64), "{len} bytes, unexpected");
            }
        },
    );
}

pub fn order_holds_across_protocols(rig: &Rig) {
    let len = |turn: u64| [300_000, 8, 5000, 0, 70_000, 40][turn as usize % 6];
    rig.pair(
        move |a| {
            let peer = a.peer;
            let sends: Vec<_> = (0..30)
                .map(|turn| a.isend(peer, turn, pattern(len(turn), turn)).unwrap())
                .collect();
            sends
                .into_iter()
                .for_each(|request| drop(a.wait(request).unwrap()));
        },
        move |b| {
            let receives: Vec<_> = (0..30)
                .map(|_| {
                    b.irecv(None, Filter::any_tag(), vec![0u8; 300_000])
                        .unwrap()
                })
                .collect();
            for (turn, request) in (0..).zip(receives) {
                let (status, bytes) = b.wait(request).unwrap();
                assert_eq!(status.tag, turn.into());
                assert!(bytes[..status.len as usize] == pattern(len(turn), turn));
            }
        },
    );
}

pub fn masks_and_sources_choose(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            let sends =
                [0x1a, 0x2b, 0x1c].map(|tag: u64| a.isend(peer, tag, Box::new(tag)).unwrap());
            sends
                .into_iter()
                .for_each(|request| drop(a.wait(request).unwrap()));
        },
        |b| {
            let (peer, own) = (b.peer, b.address());
            let own = b.add_peer(&own).unwrap();
            let from_self = b.irecv(own, Filter::any_tag(), Box::new(0u64)).unwrap();
            let mut value = 0u64;
            for (wanted, ignored, expected) in
                [(0x20, 0x0f, 0x2b), (0x0c, 0xf0, 0x1c), (0x10, 0x0f, 0x1a)]
            {
                let status = b
                    .recv(None, Filter::tagged(wanted).ignoring(ignored), &mut value)
                    .unwrap();
                assert_eq!(
                    (status.source, status.tag, value),
                    (peer, expected.into(), expected)
                );
            }
            assert!(!b.test(&from_self));
        },
    );
}

pub fn classes_and_contexts_stay_apart(rig: &Rig) {
    let envelopes = [
        Envelope::tagged(0),
        Envelope::untagged(),
        Envelope::tagged(0).to_context(7),
        Envelope::untagged().to_context(u16::MAX),
    ];
    let filters = [
        Filter::any_tag(),
        Filter::untagged(),
        Filter::any_tag().in_context(7),
        Filter::untagged().in_context(u16::MAX),
    ];
    rig.pair(
        move |a| {
            let peer = a.peer;
            let sends: Vec<_> = (0u8..)
                .zip(envelopes)
                .map(|(n, envelope)| a.isend(peer, envelope, vec![n]).unwrap())
                .collect();
            sends
                .into_iter()
                .for_each(|request| drop(a.wait(request).unwrap()));
        },
        move |b| {
            for (n, filter) in filters.into_iter().enumerate().rev() {
                let mut value = 9u8;
                b.recv(None, filter, &mut value).unwrap();
                assert_eq!(usize::from(value), n);
            }
        },
    );
}

pub fn data_and_wide_tags_travel(rig: &Rig) {
    let wide = Tag::wide(u64::MAX, 0x8000_0001);
    rig.pair(
        move |a| {
            let peer = a.peer;
            for len in [0, 8, 100_000] {
                a.send(
                    peer,
                    Envelope::tagged(wide).with_data(len as u64),
                    &pattern(len, 1)[..],
                )
                .unwrap();
            }
        },
        move |b| {
            let narrow = b.irecv(None, u64::MAX, vec![0u8; 8]).unwrap();
            for len in [0, 8, 100_000] {
                let status = b.recv(None, wide, &mut vec![0u8; len][..]).unwrap();
                assert_eq!((status.tag, status.data), (wide, Some(len as u64)));
            }
            assert!(!b.test(&narrow));
        },
    );
}

pub fn inject_is_all_or_nothing(rig: &Rig) {
    let len = |turn: u64| [4096, 8, 1000][turn as usize % 3];
    rig.pair(
        move |a| {
            let peer = a.peer;
            for turn in 0..300 {
                let bytes = pattern(len(turn), turn);
                a.wait_until(None, |a| a.inject(peer, turn, &bytes[..]).unwrap())
                    .unwrap();
            }
            assert_eq!(
                a.inject(peer, 0, &[0u8; 4097]).unwrap_err().kind(),
                ErrorKind::Invalid
            );
        },
        move |b| {
            let mut bytes = [0u8; 4096];
            for turn in 0..300 {
                let status = b.recv(None, Filter::any_tag(), &mut bytes).unwrap();
                assert!(
                    status.tag == turn.into()
                        && bytes[..status.len as usize] == pattern(len(turn), turn)
                );
            }
        },
    );
}

pub fn synchronous_send_waits_for_its_match(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for len in [0, 8] {
                let request = a
                    .start(Op::send(peer, 1, pattern(len, 1)).synchronous())
                    .unwrap();
                a.meet();
                assert!(!a.test_for(&request, A_WHILE));
                a.meet();
                a.wait(request).unwrap();
            }
            a.run(Op::send(peer, 2, &5u8).delivered()).unwrap();
        },
        |b| {
            for len in [0, 8] {
                b.wait_until(None, |b| b.probe(None, 1).unwrap().is_some())
                    .unwrap();
                b.meet();
                b.meet();
                assert_eq!(b.recv(None, 1, &mut 0u64).unwrap().len, len);
            }
            b.recv(None, 2, &mut 0u8).unwrap();
        },
    );
}

pub fn cut(bytes: &[u8], places: &[usize]) -> Vectored<Vec<u8>> {
    let edges: Vec<_> = [0]
        .iter()
        .chain(places)
        .chain([&bytes.len()])
        .map(|at| bytes.len().min(*at))
        .collect();
    Vectored(
        edges
            .windows(2)
            .map(|edge| bytes[edge[0]..edge[1]].to_vec())
            .collect(),
    )
}

pub fn vectored_buffers_regroup(rig: &Rig) {
    const LENS: [usize; 3] = [20, 3000, 400_000];
    rig.pair(
        |a| {
            for len in LENS {
                let many: Vec<_> = (0..100).map(|at| at * 300).collect();
                for places in [&[][..], &[3, 3, 1000, 250_000], &many] {
                    let op = Op::send(a.peer, 1, cut(&pattern(len, 2), places));
                    a.run(op).unwrap();
                }
            }
        },
        |b| {
            for len in LENS {
                for places in [&[1, 2500, 2500, 90_000][..], &[], &[19]] {
                    let request = b.irecv(None, 1, cut(&vec![0; len], places)).unwrap();
                    assert!(
                        b.wait(request).unwrap().1.0.concat() == pattern(len, 2),
                        "{len} bytes"
                    );
                }
            }
        },
    );
}

pub fn truncation_gives_the_true_length(rig: &Rig) {
    const CASES: [(usize, usize); 5] = [
        (8, 0),
        (40, 7),
        (9000, 5000),
        (500_000, 300_001),
        (500_000, 0),
    ];
    rig.pair(
        |a| {
            let peer = a.peer;
            for (len, _) in CASES.repeat(2) {
                a.send(peer, 1, &pattern(len, 3)[..]).unwrap();
            }
        },
        |b| {
            for (turn, (len, room)) in CASES.repeat(2).into_iter().enumerate() {
                if turn >= CASES.len() {
                    b.wait_until(None, |b| b.probe(None, 1).unwrap().is_some())
                        .unwrap();
                }
                let mut bytes = vec![0xee_u8; room + 8];
                let error = b.recv(None, 1, &mut bytes[..room]).unwrap_err();
                assert_eq!(
                    (error.kind(), error.sent_len()),
                    (ErrorKind::Truncated, Some(len as u64))
                );
                assert!(bytes[..room] == pattern(len, 3)[..room] && bytes[room..] == [0xee; 8]);
            }
        },
    );
}

pub fn probe_claim_and_discard(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            let sends =
                [100, 200_000, 300_000, 4].map(|len| a.isend(peer, 1, pattern(len, 4)).unwrap());
            sends
                .into_iter()
                .for_each(|request| drop(a.wait(request).unwrap()));
        },
        |b| {
            let first = b.claim(None, 1).unwrap();
            let second = b.claim(None, 1).unwrap();
            assert_eq!((first.status().len, second.status().len), (100, 200_000));
            b.discard(second);
            drop(b.claim(None, 1).unwrap());
            b.wait_until(None, |b| b.probe(None, 1).unwrap().is_some())
                .unwrap();
            assert_eq!(b.probe(None, 1).unwrap().unwrap().len, 4);
            assert_eq!(b.recv(None, 1, &mut 0u32).unwrap().len, 4);
            assert!(b.try_claim(None, 1).unwrap().is_none());
            let request = b.start(Op::recv_claimed(first, vec![0u8; 100])).unwrap();
            assert_eq!(b.wait(request).unwrap().1, pattern(100, 4));
        },
    );
}

pub fn cancelled_operations_leave_no_trace(rig: &Rig) {
    rig.strangers(
        |mut a| {
            let peer = a.peer;
            // Within a host, a plain first send would leave at once.
            let send = |value| a.start(Op::send(peer, 1, vec![value]).fenced()).unwrap();
            let [cancelled, kept] = [1u8, 2].map(send);
            assert!(
                a.cancel(&cancelled),
                "nothing leaves before the peer has answered"
            );
            let failed = a.wait(cancelled).unwrap_err();
            assert_eq!(
                (failed.error.kind(), failed.buffer),
                (ErrorKind::Cancelled, Some(vec![1]))
            );
            a.meet_without_progress();
            a.wait_until(None, |a| a.is_done(&kept)).unwrap();
            assert!(!a.cancel(&kept));
            a.meet();
        },
        |mut b| {
            let [cancelled, dropped, kept] = [(); 3].map(|()| b.irecv(None, 1, vec![0u8]).unwrap());
            assert!(b.cancel(&cancelled));
            assert_eq!(
                b.wait(cancelled).unwrap_err().error.kind(),
                ErrorKind::Cancelled
            );
            drop(dropped);
            b.meet_without_progress();
            assert_eq!(b.wait(kept).unwrap().1, [2]);
            assert_eq!(
                b.run_for(Op::recv(None, 1, &mut 0u8), A_WHILE)
                    .unwrap_err()
                    .kind(),
                ErrorKind::TimedOut
            );
            b.meet();
        },
    );
}

pub fn a_flood_stays_within_the_budget(rig: &Rig) {
    const BUDGET: usize = 256 << 10;
    rig.set("TAGWIRE_UNEXPECTED_BUDGET", &BUDGET.to_string())
        .pair(
            |a| {
                let peer = a.peer;
                let sends: Vec<_> = (0..400)
                    .map(|turn| a.isend(peer, 1, pattern(2000, turn)).unwrap())
                    .collect();
                a.send(peer, 2, &()).unwrap();
                let kept_by_receiver = sends.iter().filter(|request| a.is_done(request)).count();
                assert!(
                    kept_by_receiver * 2000 <= BUDGET,
                    "{kept_by_receiver} payloads were taken"
                );
                a.meet();
                sends
                    .into_iter()
                    .for_each(|request| drop(a.wait(request).unwrap()));
            },
            |b| {
                b.recv(None, 2, &mut ()).unwrap();
                b.meet();
                let receives: Vec<_> = (0..400)
                    .map(|_| b.irecv(None, 1, vec![0u8; 2000]).unwrap())
                    .collect();
                for (turn, request) in (0..).zip(receives) {
                    assert!(b.wait(request).unwrap().1 == pattern(2000, turn));
                }
            },
        );
}

pub fn both_directions_at_once(rig: &Rig) {
    let exchange = |side: &mut Side| {
        let (peer, out) = (side.peer, pattern(1 << 20, 5));
        let mut into = vec![0u8; 1 << 20];
        side.scope(|scope| {
            for (tag, (out, into)) in (0..).zip(out.chunks(99_999).zip(into.chunks_mut(99_999))) {
                scope.send(peer, tag, out)?;
                scope.recv(peer, tag, into)?;
            }
            Ok(())
        })
        .unwrap();
        assert!(into == out);
    };
    rig.pair(exchange, exchange);
}

pub fn batches_keep_order(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for round in 0..3u64 {
                let sends: Vec<_> = a.batch(|a| {
                    (0..200)
                        .map(|turn| a.isend(peer, 1, vec![200 * round + turn]).unwrap())
                        .collect()
                });
                sends
                    .into_iter()
                    .for_each(|request| drop(a.wait(request).unwrap()));
            }
        },
        |b| {
            let receives: Vec<_> = (0..600)
                .map(|_| b.irecv(None, 1, vec![0u64]).unwrap())
                .collect();
            let values = receives
                .into_iter()
                .map(|request| b.wait(request).unwrap().1[0]);
            assert!(values.eq(0..600));
        },
    );
}

pub fn own_address_loops_back(rig: &Rig) {
    let mut endpoint = rig.open();
    let own = endpoint.add_peer(&endpoint.address()).unwrap();
    for len in SIZES {
        let send = endpoint.isend(own, 1, pattern(len, 6)).unwrap();
        let mut bytes = vec![0u8; len];
        assert_eq!(endpoint.recv(own, 1, &mut bytes[..]).unwrap().source, own);
        assert!(endpoint.wait(send).unwrap().1 == bytes);
    }
    assert_eq!(
        (endpoint.device_of(own), endpoint.shares_memory(own)),
        (Some("self"), Ok(true))
    );
    endpoint.close().unwrap();
}

/// Its receives find their messages still in the device, alone or several to a chunk.
pub fn a_late_receiver_catches_up(rig: &Rig) {
    let len_of = |tag: u64| [8, 0, 40, 300, 9][tag as usize % 5];
    rig.pair(
        move |a| {
            let peer = a.peer;
            a.meet();
            a.meet_without_progress();
            let sends: Vec<_> = (0..2000)
                .map(|tag| {
                    let envelope = Envelope::tagged(tag).with_data(!tag);
                    a.isend(peer, envelope, pattern(len_of(tag), tag)).unwrap()
                })
                .collect();
            a.meet();
            for request in sends {
                a.wait(request).unwrap();
            }
        },
        move |b| {
            let (peer, mut bytes) = (b.peer, [0u8; 300]);
            b.meet();
            b.meet_without_progress();
            b.meet_without_progress();
            // Every so often, two are asked for in the wrong order, or one does not fit.
            for tag in (0..2000).map(|turn| if turn % 700 >= 698 { turn ^ 1 } else { turn }) {
                if tag % 500 == 3 {
                    let error = b.recv(peer, tag, &mut bytes[..7]).unwrap_err();
                    assert_eq!(error.sent_len(), Some(300));
                    continue;
                }
                let status = b.recv(peer, tag, &mut bytes).unwrap();
                assert_eq!((status.tag, status.data), (tag.into(), Some(!tag)));
                assert!(bytes[..status.len as usize] == pattern(len_of(tag), tag));
            }
        },
    );
}
