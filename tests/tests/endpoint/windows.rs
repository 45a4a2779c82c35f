//! Windows that peers map, and regions that several devices or endpoints serve.

use std::sync::atomic::Ordering;
use std::thread;

use tagwire::{Datatype, Op, Operation, RegionOptions, Remote};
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
                .wait_until(Some(std::time::Duration::from_millis(5)), |_| false)
                .unwrap_err();
        }
        let mut all = adders.map(|adder| adder.join().unwrap()).concat();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..3 * EACH));
        target.abort();
    });
}
