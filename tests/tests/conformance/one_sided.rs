//! Puts, gets and atomics, on registered memory and on windows.

use tagwire::{Counter, Datatype, ErrorKind, Op, Operation, Region, RegionOptions, Remote, Rights};

use crate::messages::cut;
use crate::rig::{Rig, Side, pattern};

const LEN: usize = 400_000;
/// The keys of a region of one segment, a region of several, and a window.
const KEYS: [u64; 3] = [1, 2, 3];

fn serve_all_kinds(side: &mut Side, options: &RegionOptions) -> [Region; 3] {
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

fn find_all_kinds(side: &mut Side) -> [Remote; 3] {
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
