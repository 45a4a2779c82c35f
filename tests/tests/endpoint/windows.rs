//! Windows that peers map, and regions that several devices or endpoints serve.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use tagwire::{Datatype, Endpoint, Op, Operation, Peer, Region, RegionOptions, Remote};
use tagwire_tests::pattern;
use tagwire_tests::threads::{connected, in_time, loopback};

#[test]
fn a_mapped_window_needs_no_help_from_its_owner() {
    in_time(|| {
        let [(mut a, to_b), (mut b, to_a)] = connected(&loopback("shm"));
        let window = b.allocate(1 << 20, &RegionOptions::default()).unwrap();
        let (mut key, mut back) = (0u64, vec![0u8; 500_000]);
        b.progress();
        b.send(to_a, 0, &window.key()).unwrap();
        a.recv(to_b, 0, &mut key).unwrap();
        let at = Remote::new(key, 0);
        a.put(to_b, at.offset(8), &pattern(500_000, 1)[..]).unwrap();
        a.get(to_b, at.offset(8), &mut back[..]).unwrap();
        assert_eq!(
            (
                a.fetch_add(to_b, at, 5u64),
                a.compare_swap(to_b, at, 5u64, 6)
            ),
            (Ok(0), Ok(5))
        );
        a.flush(to_b).unwrap();
        assert!(back == pattern(500_000, 1));
        assert_eq!(window.word(0).unwrap().load(Ordering::SeqCst), 6);
    });
}

#[test]
fn endpoints_of_one_domain_serve_each_other_s_regions() {
    in_time(|| {
        let mut owner = loopback("shm").open().unwrap();
        let region = owner
            .register(vec![vec![3; 4]], &RegionOptions::default())
            .unwrap();
        let [(mut a, to_b), (mut b, _)] =
            connected(&loopback("shm").domain(owner.domain().clone()));
        let request = a
            .start(Op::get(to_b, Remote::new(region.key(), 0), vec![0u8; 4]))
            .unwrap();
        while !a.test(&request) {
            b.progress();
        }
        assert_eq!(a.wait(request).unwrap().1, [3; 4]);
    });
}

#[test]
fn every_value_fetched_over_shm_tcp_and_lossy_udp_is_unique() {
    const EACH: u64 = 100_000;
    const IN_FLIGHT: u64 = 250;
    in_time(|| {
        let mut target = loopback("shm,tcp,udp")
            .set("DROP_PERCENT", 5)
            .open()
            .unwrap();
        let window = target.allocate(8, &RegionOptions::default()).unwrap();
        let (address, at) = (target.address(), Remote::new(window.key(), 0));
        let adders = ["shm", "tcp", "udp"].map(|device| {
            thread::spawn(move || {
                let mut endpoint = loopback(device).set("DROP_PERCENT", 5).open().unwrap();
                let (peer, mut fetched) = (
                    endpoint.add_peer(&address).unwrap(),
                    vec![1u64; EACH as usize],
                );
                for batch in fetched.chunks_mut(IN_FLIGHT as usize) {
                    let add = |value| Op::fetch(peer, at, Datatype::U64, Operation::Sum, value);
                    endpoint
                        .scope(|scope| {
                            batch
                                .iter_mut()
                                .try_for_each(|value| scope.start(add(value)).map(drop))
                        })
                        .unwrap();
                }
                assert_eq!(endpoint.device_of(peer), Some(device));
                endpoint.abort();
                fetched
            })
        });
        while !adders.iter().all(thread::JoinHandle::is_finished) {
            target
                .wait_until(Some(Duration::from_millis(5)), |_| false)
                .unwrap_err();
        }
        let mut all = adders.map(|adder| adder.join().unwrap()).concat();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..3 * EACH));
        target.abort();
    });
}

/// Allocates a window, and waits until the peer has mapped it.
fn offer(owner: &mut Endpoint, to_peer: Peer, peer: &mut Endpoint, len: usize) -> Region {
    let window = owner.allocate(len, &RegionOptions::default()).unwrap();
    owner.progress();
    owner.send(to_peer, 0, &()).unwrap();
    peer.recv(None, 0, &mut ()).unwrap();
    window
}

/// Each side writes a word and then reads the other's, so one of them must see the other's write.
/// Only optimised code is quick enough to get this wrong, so run it with `--release` too.
#[test]
fn a_read_does_not_overtake_a_put_to_a_mapped_window() {
    const ROUNDS: u64 = 30_000;
    in_time(|| {
        let [(mut a, to_b), (mut b, to_a)] = connected(&loopback("shm"));
        let windows = [
            offer(&mut a, to_b, &mut b, 512),
            offer(&mut b, to_a, &mut a, 512),
        ];
        let mut third = loopback("shm").open().unwrap();
        let shared = third.allocate(512, &RegionOptions::default()).unwrap();
        let to_third = [&mut a, &mut b].map(|side| {
            let peer = side.add_peer(&third.address()).unwrap();
            let heard = side.irecv(peer, 0, vec![0u8]).unwrap();
            let back = third.add_peer(&side.address()).unwrap();
            drop(third.isend(back, 0, vec![0u8]).unwrap());
            while !side.test(&heard) {
                third.progress();
            }
            peer
        });
        let (arrivals, last) = (AtomicU64::new(0), AtomicU64::new(ROUNDS));
        let deadline = Instant::now() + Duration::from_secs(1);
        let race = |side: &mut Endpoint, peer: Peer, me: usize| {
            let theirs = Remote::new(windows[1 - me].key(), 0);
            let word = |of: usize| Remote::new(shared.key(), 256 * of as u64);
            let saw_the_other = |round: u64| {
                let mut seen = 0u64;
                // A loaded machine gets through fewer rounds.
                if Instant::now() > deadline {
                    last.fetch_min(round.max(3) + 1, Ordering::SeqCst);
                }
                arrivals.fetch_add(1, Ordering::SeqCst);
                // Sleeping would part the two, so they spin unless they share a CPU.
                for spins in (0..).take_while(|_| arrivals.load(Ordering::SeqCst) < 2 * round) {
                    if spins > 500 {
                        thread::yield_now();
                    }
                }
                match round % 3 {
                    0 => side.put(peer, theirs, &round),
                    1 => side
                        .inject_put(peer, theirs, &round)
                        .and_then(|()| side.flush(peer)),
                    _ => side.inject_put(to_third[me], word(me), &round),
                }
                .unwrap();
                match round % 3 {
                    2 => side.get(to_third[me], word(1 - me), &mut seen),
                    _ => windows[me].read(0, &mut seen),
                }
                .unwrap();
                (round < last.load(Ordering::SeqCst)).then_some(seen >= round)
            };
            (1..).map_while(saw_the_other).collect::<Vec<_>>()
        };
        let (first, second) = thread::scope(|threads| {
            let other = threads.spawn(|| race(&mut b, to_a, 1));
            (race(&mut a, to_b, 0), other.join().unwrap())
        });
        let mut blind = [0; 3];
        for (round, saw) in (1..).zip(first.into_iter().zip(second)) {
            blind[round % 3] += u32::from(saw == (false, false));
        }
        assert_eq!(blind, [0; 3], "after a put, a flush and a get");
    });
}

#[test]
#[cfg(target_os = "linux")]
fn peers_let_go_of_a_window_that_is_dropped() {
    const LEN: u64 = 37 << 16;
    let mappings = || {
        let all = std::fs::read_to_string("/proc/self/maps").unwrap();
        let len = |line: &str| {
            let mut edges = line
                .split(['-', ' '])
                .map(|it| u64::from_str_radix(it, 16).unwrap());
            edges
                .next()
                .zip(edges.next())
                .map(|(start, end)| end - start)
        };
        let shared = all
            .lines()
            .filter(|line| line.contains("tagwire"))
            .filter_map(len);
        shared
            .filter(|len| (LEN..=LEN + (1 << 16)).contains(len))
            .count()
    };
    in_time(move || {
        let [(mut a, _), (mut b, to_a)] = connected(&loopback("shm"));
        let window = offer(&mut b, to_a, &mut a, LEN as usize);
        assert_eq!(mappings(), 2);
        drop(window);
        let patience = Some(Duration::from_secs(20));
        a.wait_until(patience, |_| mappings() == 0).unwrap();
    });
}

#[test]
fn wide_atomics_are_atomic_between_the_endpoints_of_a_domain() {
    const EACH: u128 = 20_000;
    const STEP: u128 = 1 << 64 | 1;
    in_time(|| {
        let mut owner = loopback("self").open().unwrap();
        let region = owner.allocate(16, &RegionOptions::default()).unwrap();
        let (options, at) = (
            loopback("self").domain(owner.domain().clone()),
            Remote::new(region.key(), 0),
        );
        let add = || {
            let mut endpoint = options.open().unwrap();
            let me = endpoint.add_peer(&endpoint.address()).unwrap();
            (0..EACH).for_each(|_| _ = endpoint.fetch_add(me, at, STEP).unwrap());
        };
        thread::scope(|threads| {
            threads.spawn(add);
            add();
        });
        let mut sum = 0u128;
        region.read(0, &mut sum).unwrap();
        assert_eq!(sum, 2 * EACH * STEP);
    });
}
