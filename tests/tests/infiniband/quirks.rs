//! The quirks of real cards and sites, on the stand-in. Each ends on the right card, or on tcp with
//! one warning.

use std::time::{Duration, Instant};

use tagwire::{Op, Options, RegionOptions, Remote};

use crate::features::{add_one, known_window};
use crate::rig::*;

/// The default list, which on one host would otherwise end at shared memory.
fn usual() -> Options {
    options("verbs,tcp")
}

fn assert_one_warning(part: &str) {
    let all = warnings();
    assert!(matches!(&all[..], [only] if only.contains(part)), "{all:?}");
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn the_best_card_that_opens_carries_the_traffic() {
    let machines = [
        ("good:no-inline", "good"),
        ("good:no-srq", "good"),
        ("good:keys=0x7fff/0x0000/0x8001", "good"),
        ("good:roce,lookups=1", "good"),
        ("shut:broken good", "good"),
        ("absent:unlisted good", "good"),
        ("management:roce,rate=25 good:rate=10", "good"),
        ("slow:rate=2.5 good:rate=100", "good"),
        ("bare:roce,unaddressed good:roce,rate=25", "good"),
        ("limited:keys=0x7fff good:rate=100", "good"),
        ("other:subnet=2 good:subnet=1", "good"),
    ];
    on_stand_in(&machines, |card| {
        let (mut a, mut b) = strangers(&usual(), &usual());
        assert_eq!((a.exercise(&mut b), warnings()), ("verbs", vec![]));
        assert!(count(card, "pairs") == 2 && count(card, "bytes") > 3 << 20);
        end([a, b]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn equal_cards_take_turns_unless_told_not_to() {
    on_stand_in(
        &[("a b", ("on", [1, 1])), ("a b", ("off", [2, 0]))],
        |(spread, pairs)| {
            let (a, b) = linked(&usual().set("RDMA_SPREAD", spread));
            assert_eq!(&["a", "b"].map(|card| count(card, "pairs")), pairs);
            end([a, b]);
        },
    );
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_card_that_cannot_serve_says_why_once() {
    let machines = [
        (
            "a:broken",
            ("tcp", "a:1: cannot open an RDMA card: Permission denied"),
        ),
        (
            "a:unlisted",
            ("tcp", "its file in /dev/infiniband is missing"),
        ),
        ("a:memlock=64", ("tcp", "ulimit -l")),
        (
            "a:broken b:roce,rate=25",
            ("verbs", "using the lesser RDMA port b:1"),
        ),
    ];
    on_stand_in(&machines, |(device, reason)| {
        let mut a = Side::open(&usual());
        assert_one_warning(reason);
        let mut b = Side::open(&usual());
        assert_one_warning(reason);
        a.meet(&mut b);
        assert_eq!((a.exercise(&mut b), warnings()), (*device, vec![]));
        end([a, b]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_fabric_that_passes_nothing_is_given_up_once() {
    let machines = [
        (
            "a:silent",
            " on this host: the link goes over tcp, though both sides have verbs: it got no answer",
        ),
        (
            "a:keys=0x7fff",
            "partition key 0x7fff and the peer's 0x7fff cannot talk",
        ),
    ];
    on_stand_in(&machines, |reason| {
        let mut hub = Side::open(&usual());
        for _ in 0..6 {
            let mut peer = Side::open(&usual());
            hub.meet(&mut peer);
            hub.pass(&mut peer, vec![1u8], vec![0u8]);
            assert_eq!(hub.endpoint.device_of(hub.peer), Some("tcp"));
            end([peer]);
        }
        assert_one_warning(reason);
        let pairs = count("a", "pairs");
        let mut late = Side::open(&usual());
        hub.meet(&mut late);
        assert_eq!(
            (hub.exercise(&mut late), count("a", "pairs")),
            ("tcp", pairs)
        );
        end([hub, late]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn callers_do_not_each_wait_for_an_address_that_cannot_be_found() {
    on_stand_in(&[("a:roce,lookups=1000", ())], |()| {
        let mut hub = Side::open(&usual());
        for _ in 0..5 {
            let mut caller = Side::open(&usual());
            caller.meet(&mut hub);
            assert_eq!(caller.exercise(&mut hub), "tcp");
            end([caller]);
        }
        assert_eq!(count("a", "lookups"), 4);
        end([hub]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_callee_that_computed_is_still_reached_by_its_card() {
    on_stand_in(&[("a", ())], |()| {
        let (mut a, mut b) = strangers(&usual(), &usual());
        let (start, _send) = (
            Instant::now(),
            a.endpoint.isend(a.peer, 9, vec![0u8]).unwrap(),
        );
        until(|| !a.endpoint.progress() && start.elapsed() > Duration::from_millis(1500));
        assert_eq!((a.exercise(&mut b), warnings()), ("verbs", vec![]));
        end([a, b]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn roce_takes_the_traffic_class_of_its_site() {
    let machines = [
        ("a:roce", ("", 106)),
        ("a:roce,tclass=160", ("", 160)),
        ("a:roce,tclass=160", ("0", 0)),
        ("a", ("", 0)),
    ];
    on_stand_in(&machines, |(chosen, class)| {
        let (a, b) = linked(&usual().set("RDMA_TRAFFIC_CLASS", chosen));
        assert_eq!(count("a", "traffic_class"), *class);
        end([a, b]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_card_that_pages_on_demand_spares_registrations() {
    let machines = [
        ("a:odp", ("off", 2)),
        ("a:odp", ("", 1)),
        ("a:odp", ("Remote", 0)),
        ("a", ("remote", 2)),
    ];
    on_stand_in(&machines, |(mode, expected)| {
        let (mut a, mut b) = linked(&usual().set("RDMA_ON_DEMAND", mode));
        let before = count("a", "registrations");
        a.exercise(&mut b);
        assert_eq!(count("a", "registrations") - before, *expected);
        end([a, b]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn only_what_peers_write_unseen_stays_in_order() {
    on_stand_in(
        &[("a", ("on", 4)), ("a", ("off", 0))],
        |(switch, relaxed)| {
            let (mut a, mut b) = linked(&usual().set("RDMA_RELAXED_ORDERING", switch));
            let region = b.endpoint.allocate(64, &RegionOptions::default()).unwrap();
            a.run(Some(&mut b), |peer| {
                Op::put(peer, Remote::new(region.key(), 0), vec![1u8])
            })
            .unwrap();
            assert_eq!(
                (count("a", "registrations"), count("a", "relaxed")),
                (5, *relaxed)
            );
            end([a, b]);
        },
    );
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_card_that_cannot_write_no_bytes_probes_with_one() {
    on_stand_in(&[("a:tavor", ())], |()| {
        let (mut a, b) = linked(&usual().set("RDMA_PROBE", "10ms"));
        let before = count("a", "bytes");
        // More probes than there are credits, to a peer that computes.
        until(|| !a.endpoint.progress() && count("a", "bytes") > before + 50);
        assert_eq!(a.endpoint.is_connected(a.peer), Ok(true));
        end([a, b]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_second_rail_that_fails_costs_only_speed() {
    on_stand_in(
        &[
            ("a b:subnet=1,silent", 0),
            ("a b:subnet=1,broken", 2),
            ("a b:rate=25", 2),
        ],
        |expected| {
            let (mut a, mut b) = linked(&usual().set("RDMA_RAILS", 2));
            (0..3).for_each(|_| assert_eq!(a.exercise(&mut b), "verbs"));
            let has_no_effect =
                |line: &&String| line.starts_with("TAGWIRE_RDMA_RAILS has no effect");
            assert_eq!(
                (
                    warnings().iter().filter(has_no_effect).count(),
                    count("b", "bytes")
                ),
                (*expected, 0)
            );
            end([a, b]);
        },
    );
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_card_does_atomics_beside_the_cpu_only_if_it_is_coherent() {
    let machines = [("a:coherent", 4), ("a", 2), ("a:no-atomics", 0)];
    on_stand_in(&machines, |by_card| {
        let (mut a, mut b) = linked(&usual());
        let (region, at) = known_window(&mut a, &mut b, &RegionOptions::default());
        let mut add_two = || [(); 2].map(|()| a.run(Some(&mut b), add_one(at)).unwrap()[0]);
        assert_eq!(add_two(), [0, 1]);
        region
            .word(0)
            .unwrap()
            .fetch_add(10, std::sync::atomic::Ordering::Relaxed);
        assert_eq!((add_two(), count("a", "atomics")), ([12, 13], *by_card));
        end([a, b]);
    });
}
