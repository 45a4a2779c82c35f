//! Puts and gets, on registered memory and on windows.

use tagwire::raw::Reporting;
use tagwire::{Counter, ErrorKind, Op, Operation, Region, RegionOptions, Remote, Rights};

use crate::messages::cut;
use crate::rig::{A_WHILE, Rig, Side, pattern};

const LEN: usize = 400_000;
/// The keys of a region of one segment, a region of several, and a window.
const KEYS: [u64; 3] = [1, 2, 3];

pub fn serve_all_kinds(side: &mut Side, options: &RegionOptions) -> [Region; 3] {
    let keyed = |key| options.clone().key(key);
    let regions = [
        side.register(vec![vec![0; LEN]], &keyed(1)).unwrap(),
        side.register(cut(&vec![0; LEN], &[64, 64, 5120, 200_000]).0, &keyed(2))
            .unwrap(),
        side.allocate(LEN, &keyed(3)).unwrap(),
    ];
    let peer = side.peer;
    side.send(peer, 0, &regions.each_ref().map(Region::base))
        .unwrap();
    regions
}

pub fn find_all_kinds(side: &mut Side) -> [Remote; 3] {
    let mut bases = [0u64; 3];
    side.recv(None, 0, &mut bases).unwrap();
    std::array::from_fn(|at| Remote::new(KEYS[at], bases[at]))
}

pub fn puts_and_gets_cross_segments(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for at in find_all_kinds(a) {
                for (offset, len) in [
                    (0, 0),
                    (60, 8),
                    (1, 4096),
                    (3, 70_000),
                    (LEN as u64, 0),
                    (0, LEN),
                ] {
                    let (bytes, mut back) = (pattern(len, offset), vec![0u8; len]);
                    a.put(peer, at.offset(offset), &bytes[..]).unwrap();
                    a.get(peer, at.offset(offset), &mut back[..]).unwrap();
                    assert!(back == bytes, "{len} bytes at {at:?}");
                }
                a.run(Op::put(peer, at, cut(&pattern(LEN, 9), &[5, 100_000])))
                    .unwrap();
                let request = a
                    .start(Op::get(peer, at, cut(&vec![0; LEN], &[300_000, 300_001])))
                    .unwrap();
                assert!(a.wait(request).unwrap().1.0.concat() == pattern(LEN, 9));
            }
            a.meet();
        },
        |b| {
            let regions = serve_all_kinds(b, &RegionOptions::default().virtual_addresses());
            b.meet();
            for region in regions {
                assert!(b.revoke(region).unwrap().concat() == pattern(LEN, 9));
            }
        },
    );
}

pub fn bad_accesses_change_nothing(rig: &Rig) {
    rig.pair(
        |a| {
            let (peer, end) = (a.peer, LEN as u64);
            let kind = |result: tagwire::Result<()>| result.unwrap_err().kind();
            for at in find_all_kinds(a) {
                for bytes in [vec![1u8; 8], vec![1; 200_000]] {
                    assert_eq!(
                        kind(a.put(peer, Remote::new(404, 0), &bytes[..])),
                        ErrorKind::BadKey
                    );
                    assert_eq!(
                        kind(a.put(peer, at.offset(end - 7), &bytes[..])),
                        ErrorKind::BadRange
                    );
                    assert_eq!(
                        kind(a.put(peer, at.offset(u64::MAX), &bytes[..])),
                        ErrorKind::BadRange
                    );
                    assert_eq!(
                        kind(a.get(peer, at, &mut bytes.clone()[..])),
                        ErrorKind::Denied
                    );
                }
                assert_eq!(
                    kind(a.fetch_add(peer, at, 1u64).map(drop)),
                    ErrorKind::Denied
                );
                assert_eq!(
                    kind(a.atomic(peer, at.offset(end - 8), Operation::Sum, &[1u64, 1])),
                    ErrorKind::BadRange
                );
                assert_eq!(
                    kind(a.atomic(peer, at, Operation::BitOr, &[1f64])),
                    ErrorKind::Unsupported
                );
                a.inject_put(peer, at.offset(end), &1u8).unwrap();
                assert_eq!(kind(a.flush(peer)), ErrorKind::BadRange);
                a.put(peer, at.offset(end - 1), &7u8).unwrap();
                a.flush(peer).unwrap();
            }
            assert_eq!(
                kind(a.put(peer, Remote::new(4, 0), &1u8)),
                ErrorKind::Denied
            );
            a.meet();
        },
        |b| {
            let read_only = b
                .allocate(8, &RegionOptions::default().key(4).rights(Rights::READ))
                .unwrap();
            assert!(b.allocate(8, &RegionOptions::default().key(4)).is_err());
            let regions = serve_all_kinds(b, &RegionOptions::default().rights(Rights::WRITE));
            b.meet();
            assert_eq!(b.revoke(read_only).unwrap(), [[0; 8]]);
            for region in regions {
                assert!(b.revoke(region).unwrap().concat() == [vec![0; LEN - 1], vec![7]].concat());
            }
        },
    );
}

pub fn accesses_keep_their_order(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for at in find_all_kinds(a) {
                let mut reads = Vec::new();
                for (turn, len) in (1u8..).zip([LEN, 8, LEN, 5000, 8, 100_000]) {
                    let put = Op::put(peer, at, vec![turn; len]);
                    drop(
                        a.start(if turn % 3 == 0 { put.local() } else { put })
                            .unwrap(),
                    );
                    reads.push((turn, a.start(Op::get(peer, at, vec![0u8; len])).unwrap()));
                }
                a.inject_put(peer, at, &[99u8; 8]).unwrap();
                a.run(Op::send(peer, 1, &()).fenced()).unwrap();
                for (turn, request) in reads {
                    assert!(
                        a.wait(request).unwrap().1.iter().all(|byte| *byte == turn),
                        "read {turn} of {at:?}"
                    );
                }
            }
        },
        |b| {
            let regions = serve_all_kinds(b, &RegionOptions::default());
            for region in &regions {
                let mut start = [0u8; 9];
                b.recv(None, 1, &mut ()).unwrap();
                region.read(0, &mut start).unwrap();
                assert_eq!(start, [99, 99, 99, 99, 99, 99, 99, 99, 6]);
            }
        },
    );
}

pub fn put_with_data_is_reported(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for (key, at) in KEYS.into_iter().zip(find_all_kinds(a)) {
                a.put(peer, at, &1u8).unwrap();
                a.run(Op::put_with_data(peer, at, pattern(LEN, key), key))
                    .unwrap();
            }
        },
        |b| {
            let (peer, writes) = (b.peer, Counter::new().unwrap());
            let regions = serve_all_kinds(b, &RegionOptions::default().counter(&writes));
            for region in &regions {
                let (mut status, mut bytes) = (None, vec![0u8; LEN]);
                b.wait_until(None, |b| {
                    status = b.next_put();
                    status.is_some()
                })
                .unwrap();
                let status = status.unwrap();
                assert_eq!(
                    (status.source, status.len, status.data),
                    (peer, LEN as u64, Some(region.key()))
                );
                region.read(0, &mut bytes[..]).unwrap();
                assert!(bytes == pattern(LEN, region.key()));
            }
            assert_eq!((writes.value(), b.next_put()), (6, None));
        },
    );
}

pub fn a_revoked_region_is_left_alone(rig: &Rig) {
    rig.pair(
        |a| {
            let (peer, bytes) = (a.peer, pattern(LEN, 1));
            for at in find_all_kinds(a) {
                a.put(peer, at, &bytes[..]).unwrap();
                a.meet();
                let error = std::iter::repeat_with(|| a.put(peer, at, &bytes[..]))
                    .find_map(Result::err)
                    .unwrap();
                assert_eq!(error.kind(), ErrorKind::BadKey);
                a.meet();
            }
        },
        |b| {
            for region in serve_all_kinds(b, &RegionOptions::default()) {
                b.meet();
                let mut segments = b.revoke(region).unwrap();
                segments.iter_mut().for_each(|segment| segment.fill(0));
                b.meet();
                assert!(segments.iter().flatten().all(|byte| *byte == 0));
            }
        },
    );
}

pub fn a_revoked_region_tells_nothing(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for at in find_all_kinds(a) {
                let gets =
                    [LEN, 8, LEN].map(|len| a.start(Op::get(peer, at, vec![0u8; len])).unwrap());
                a.meet_without_progress();
                for get in gets {
                    let bytes = match a.wait(get) {
                        Ok((_, bytes)) => bytes,
                        Err(failed) => {
                            assert_eq!(failed.error.kind(), ErrorKind::BadKey);
                            failed.buffer.unwrap()
                        }
                    };
                    assert!(!bytes.contains(&0xee));
                }
                a.meet();
                // The key now names another region.
                a.meet();
                let mut byte = 0u8;
                a.get(peer, at, &mut byte).unwrap();
                assert_eq!(byte, 5);
                a.meet();
            }
        },
        |b| {
            for region in serve_all_kinds(b, &RegionOptions::default()) {
                let same_key = RegionOptions::default().key(region.key());
                b.meet();
                b.progress();
                let mut segments = b.revoke(region).unwrap();
                segments.iter_mut().for_each(|segment| segment.fill(0xee));
                b.meet();
                let _successor = b.register(vec![vec![5]], &same_key).unwrap();
                b.meet();
                b.meet();
                std::hint::black_box(segments);
            }
        },
    );
}

pub fn a_short_get_follows_a_long_one(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for at in find_all_kinds(a) {
                a.meet();
                let long = a.start(Op::get(peer, at, vec![0u8; LEN])).unwrap();
                let mut later = 0u8;
                a.get(peer, at.offset(LEN as u64 - 1), &mut later).unwrap();
                let earlier = a.wait(long).unwrap().1[LEN - 1];
                assert!(earlier <= later, "{earlier}, then {later} at {at:?}");
                a.send(peer, 1, &()).unwrap();
            }
        },
        |b| {
            for region in serve_all_kinds(b, &RegionOptions::default()) {
                let (done, mut clock) = (b.irecv(None, 1, vec![0u8]).unwrap(), 0u8);
                b.meet();
                while !b.is_done(&done) {
                    match b.progress() {
                        true => clock = clock.saturating_add(1),
                        false => std::thread::yield_now(),
                    }
                    region.write(LEN - 1, &clock).unwrap();
                }
            }
        },
    );
}

pub fn a_fence_holds_what_follows(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            for at in find_all_kinds(a) {
                let unmatched = a.start(Op::send(peer, 1, vec![0u8]).synchronous()).unwrap();
                let fenced = a.start(Op::put(peer, at, vec![1u8]).fenced()).unwrap();
                a.inject_put(peer, at.offset(1), &2u8).unwrap();
                assert!(!a.test_for(&fenced, A_WHILE));
                a.meet();
                a.flush(peer).unwrap();
                assert!(a.is_done(&unmatched) && a.is_done(&fenced));
                a.meet();
            }
        },
        |b| {
            for region in serve_all_kinds(b, &RegionOptions::default()) {
                let mut start = [9u8; 2];
                b.meet();
                region.read(0, &mut start).unwrap();
                assert_eq!(start, [0, 0]);
                b.recv(None, 1, &mut 0u8).unwrap();
                b.meet();
                region.read(0, &mut start).unwrap();
                assert_eq!(start, [1, 2]);
            }
        },
    );
}

pub fn contexts_hear_of_their_own_accesses(rig: &Rig) {
    rig.pair(
        |a| {
            let (peer, plain) = (a.peer, Remote::new(1, 0));
            let at = plain.to_context(3);
            a.meet();
            a.run(Op::put_with_data(peer, plain, &1u64, 10)).unwrap();
            a.run(Op::put_with_data(peer, at, &1u64, 13)).unwrap();
            a.fetch_add(peer, at, 1u64).unwrap();
            a.fetch(peer, at, Operation::Read, 0u64).unwrap();
            a.get(peer, at, &mut vec![0u8; LEN][..]).unwrap();
            a.get(peer, at, &mut 0u8).unwrap();
            a.run(Op::put_with_data(peer, at.offset(LEN as u64), &1u8, 99))
                .unwrap_err();
            a.meet();
        },
        |b| {
            let [writes, reads, of_region] = [(); 3].map(|()| Counter::new().unwrap());
            let region = b
                .register(vec![vec![0; LEN]], &RegionOptions::default().key(1))
                .unwrap();
            region.bind(&of_region);
            // SAFETY: the queue is a new one.
            let engine = unsafe { b.raw() };
            let reporting = Reporting {
                queue: engine.open_queue().unwrap(),
                label: 7,
                writes: engine.attach(&writes).ok(),
                reads: engine.attach(&reads).ok(),
            };
            engine.set_reporting(3, reporting).unwrap();
            b.meet();
            b.meet();
            assert_eq!([writes, reads, of_region].map(|it| it.value()), [2, 3, 3]);
            assert_eq!((b.next_put().unwrap().data, b.next_put()), (Some(10), None));
            // SAFETY: as above.
            let heard = std::iter::from_fn(|| unsafe { b.raw() }.pop(reporting.queue));
            assert!(heard.map(|it| (it.label, it.data)).eq([(7, Some(13))]));
        },
    );
}
