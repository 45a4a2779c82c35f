//! Registering once, accesses by the card, the shared queue and rails. `make cards` runs these on
//! the stand-in and on Soft-RoCE, each with two cards.

use std::ptr;
use std::time::{Duration, Instant};

use tagwire::raw::Span;
use tagwire::{
    Counter, Datatype, ErrorKind, Op, Operation, Peer, Region, RegionOptions, Remote, Rights,
};
use tagwire_tests::pattern;

use crate::rig::*;

const LONG: usize = 300_000;

#[test]
#[ignore = "needs cards; run by make cards"]
fn a_stream_of_long_messages_from_one_buffer_registers_it_once() {
    let (mut a, mut b) = linked(&options("verbs"));
    let mut source = a.endpoint.register_buffer(vec![0u8; LONG]).unwrap();
    let mut target = b.endpoint.register_buffer(vec![0u8; LONG]).unwrap();
    for round in 0..10 {
        source.copy_from_slice(&pattern(LONG, round));
        (source, target) = a.pass(&mut b, source, target);
        assert!(*source == *target);
    }
    assert_eq!(registrations(), 2, "one on each side");

    for (len, expected) in [(LONG, 0), (1 << 20, 2)] {
        let (sent, received) = a.pass(&mut b, pattern(len, 1), vec![0u8; len]);
        assert_eq!(
            (registrations(), sent == received),
            (expected, true),
            "{len} plain bytes"
        );
    }
    end([a, b]);
}

#[test]
#[ignore = "needs cards; run by make cards"]
fn new_pages_at_an_old_address_are_registered_anew() {
    let (mut a, mut b) = linked(&options("verbs"));
    let mut target = b.endpoint.register_buffer(vec![0u8; LONG]).unwrap();
    let (mut start, mut flags) = (ptr::null_mut(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    for (value, expected) in [(1, 2), (2, 1)] {
        // SAFETY: the mapping is ours, and is replaced only after its send and its region have ended.
        let (region, source) = unsafe {
            start = libc::mmap(
                start,
                LONG,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            );
            start.write_bytes(value, LONG);
            let source = std::slice::from_raw_parts(start.cast::<u8>(), LONG);
            (
                a.endpoint.domain().register_buffers(&[Span::of(source)]),
                source,
            )
        };
        flags |= libc::MAP_FIXED;
        target = a.pass(&mut b, source, target).1;
        assert!(target.iter().all(|byte| *byte == value) && region.unwrap().try_revoke());
        assert_eq!(registrations(), expected);
    }
    end([a, b]);
}

/// A window of `b`'s, which `a` has used once.
pub fn known_window(a: &mut Side, b: &mut Side, options: &RegionOptions) -> (Region, Remote) {
    let region = b.endpoint.allocate(2 << 20, options).unwrap();
    let at = Remote::new(region.key(), region.base());
    a.run(Some(b), |peer| Op::get(peer, at, vec![0u8])).unwrap();
    (region, at)
}

#[test]
#[ignore = "needs cards; run by make cards"]
fn puts_and_gets_finish_while_the_target_computes() {
    let (mut a, mut b) = linked(&options("verbs"));
    let queues = || is_stand_in().then(|| count("mlx5_0", "queues"));
    let at_first = queues();
    for options in [
        RegionOptions::default(),
        RegionOptions::default().virtual_addresses(),
    ] {
        let (region, at) = known_window(&mut a, &mut b, &options);
        for len in [1, 8, 221, 8193, LONG, (1 << 20) + 5] {
            let (at, mut stored) = (at.offset(3), vec![0u8; len]);
            let put = a
                .run(None, |peer| Op::put(peer, at, pattern(len, 5)))
                .unwrap();
            let got = a
                .run(None, |peer| Op::get(peer, at, vec![0u8; len]))
                .unwrap();
            region.read(3, &mut stored[..]).unwrap();
            assert!(put == got && put == stored, "{len} bytes");
        }
        (0..100u64).for_each(|n| a.endpoint.inject_put(a.peer, at, &n).unwrap());
        a.run(None, Op::flush).unwrap();
        assert_eq!(
            a.run(None, |peer| Op::get(peer, at, vec![0u64])).unwrap(),
            [99]
        );
    }
    // The pairs that do this take no room of their own, or 4,096 peers would need 16 MiB of it.
    assert_eq!(queues(), at_first);
    end([a, b]);
}

pub fn add_one(at: Remote) -> impl Fn(Peer) -> Op<Vec<u64>> + Copy {
    move |peer| Op::fetch(peer, at, Datatype::U64, Operation::Sum, vec![1u64])
}

#[test]
#[ignore = "needs cards; run by make cards"]
fn atomics_finish_while_the_target_computes() {
    let (mut a, mut b) = linked(&options("verbs"));
    let region = b.endpoint.allocate(64, &RegionOptions::default()).unwrap();
    let at = Remote::new(region.key(), 8);
    // The first follows a put that is still in the stream, and must not follow it there.
    a.endpoint.inject_put(a.peer, at, &5u64).unwrap();
    assert_eq!(a.run(Some(&mut b), add_one(at)).unwrap(), [5]);
    let mut late = Side::open(&options("verbs"));
    late.meet(&mut b);
    assert_eq!(late.run(Some(&mut b), add_one(at)).unwrap(), [6]);

    assert_eq!(a.run(None, add_one(at)).unwrap(), [7]);
    for (expected, old) in [(5u64, 8), (8, 8), (8, 1)] {
        let (datatype, operation) = (Datatype::U64, Operation::SwapIfEqual);
        let swap = |peer| Op::compare(peer, at, datatype, operation, vec![1u64], vec![expected]);
        assert_eq!(late.run(None, swap).unwrap().0, [old]);
    }
    end([a, b, late]);
}

#[test]
#[ignore = "needs cards; run by make cards"]
fn atomics_by_card_and_by_tcp_lose_no_update() {
    const EACH: u64 = 200;
    let ((mut a, mut b), mut c) = (linked(&options("verbs,tcp")), Side::open(&options("tcp")));
    c.meet(&mut b);
    c.pass(&mut b, vec![0u8], vec![0u8]);
    let (_region, at) = known_window(&mut a, &mut b, &RegionOptions::default());
    assert_eq!(a.run(None, add_one(at)).unwrap(), [0]);
    let count = |side: &mut Side| -> Vec<u64> {
        (0..EACH)
            .map(|_| side.run(None, add_one(at)).unwrap()[0])
            .collect()
    };
    let mut seen = std::thread::scope(|scope| {
        let both = [scope.spawn(|| count(&mut c)), scope.spawn(|| count(&mut a))];
        until(|| !b.endpoint.progress() && both.iter().all(|it| it.is_finished()));
        both.map(|it| it.join().unwrap()).concat()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(1..=2 * EACH));
    // Puts and gets stay with the cards.
    let get = move |peer| Op::get(peer, at, vec![0u64]);
    a.run(Some(&mut b), get).unwrap();
    assert_eq!(a.run(None, get).unwrap(), [2 * EACH + 1]);
    end([a, b, c]);
}

#[test]
#[ignore = "needs cards; run by make cards"]
fn a_revoked_region_is_left_alone_and_the_link_lives_on() {
    let (mut a, mut b) = linked(&options("verbs"));
    let mut memory = [0u64; 2];
    let span = Span::of_mut(zerocopy::IntoBytes::as_mut_bytes(&mut memory));
    let put = |key, value: u64| move |peer| Op::put(peer, Remote::new(key, 0), vec![value]);
    // SAFETY: the memory outlives its regions.
    let register = |b: &Side, key| unsafe {
        b.endpoint
            .domain()
            .register(&[span], &RegionOptions::default().key(key).lasting())
    };
    let old = register(&b, 1).unwrap();
    a.run(Some(&mut b), put(1, 1)).unwrap();
    a.run(None, put(1, 2)).unwrap();
    assert!(old.try_revoke(), "it needs no progress");

    // Another peer has the same memory registered again, while `a` still holds the card's old key.
    let (new, mut c) = (register(&b, 2).unwrap(), Side::open(&options("verbs")));
    c.meet(&mut b);
    c.run(Some(&mut b), put(2, 3)).unwrap();
    let stale = [4, 5, 6].map(|value| a.endpoint.start(put(1, value)(a.peer)).unwrap());
    until(|| !b.endpoint.progress() & a.endpoint.test(&stale[2]));
    for request in stale {
        assert_eq!(
            a.endpoint.wait(request).unwrap_err().error.kind(),
            ErrorKind::BadKey
        );
    }
    assert_eq!(
        a.run(Some(&mut b), |peer| Op::get(
            peer,
            Remote::new(2, 0),
            vec![0u64]
        ))
        .unwrap(),
        [3]
    );
    a.run(None, put(2, 7)).unwrap();
    assert!(new.try_revoke());
    assert_eq!((memory[0], warnings()), (7, vec![]));
    end([a, b, c]);
}

#[test]
#[ignore = "needs cards; run by make cards"]
fn the_target_still_judges_and_counts() {
    let (mut a, mut b) = linked(&options("verbs"));
    let (_readable, at) = known_window(
        &mut a,
        &mut b,
        &RegionOptions::default().rights(Rights::READ),
    );
    let denied = a.run(Some(&mut b), |peer| Op::put(peer, at, vec![1u8]));
    let beyond = a.run(Some(&mut b), |peer| {
        Op::get(peer, at.offset((2 << 20) - 1), vec![0u16])
    });
    assert_eq!(
        (denied.unwrap_err().kind(), beyond.unwrap_err().kind()),
        (ErrorKind::Denied, ErrorKind::BadRange)
    );
    let (region, at) = known_window(&mut a, &mut b, &RegionOptions::default());
    let counter = Counter::new().unwrap();
    region.bind(&counter);
    let puts = [1u8, 2, 3].map(|value| a.endpoint.start(Op::put(a.peer, at, vec![value])).unwrap());
    until(|| !b.endpoint.progress() & a.endpoint.test(&puts[2]));
    puts.into_iter()
        .for_each(|put| _ = a.endpoint.wait(put).unwrap());
    let last = a
        .run(Some(&mut b), |peer| Op::get(peer, at, vec![0u8]))
        .unwrap();
    assert_eq!((counter.value(), last[0]), (3, 3));
    end([a, b]);
}

#[test]
#[ignore = "needs cards; run by make cards"]
fn senders_wait_for_a_shared_queue_that_has_run_dry() {
    let mut hub = Side::open(&options("verbs").set("RDMA_SHARED_SLOTS", 4));
    let mut senders = [(); 3].map(|()| Side::open(&options("verbs").set("RDMA_SHARED_SLOTS", 4)));
    registrations();
    for sender in &mut senders {
        sender.meet(&mut hub);
        sender.pass(&mut hub, vec![0u8], vec![0u8]);
    }
    assert_eq!(registrations(), 0, "a peer pins no buffers");
    for (sender, n) in (0..3).flat_map(|sender| (0..20).map(move |n| (sender, n))) {
        let Side { endpoint, peer } = &mut senders[sender];
        endpoint
            .inject(*peer, sender as u64, &pattern(1000, n)[..])
            .unwrap();
    }
    // Far longer than any finite number of retries would last.
    let start = Instant::now();
    until(|| {
        senders.iter_mut().for_each(|it| _ = it.endpoint.progress());
        start.elapsed() > Duration::from_millis(200)
    });
    for (sender, n) in (0..3).flat_map(|sender| (0..20).map(move |n| (sender, n))) {
        let receive = |_| Op::recv(None, sender as u64, vec![0u8; 1000]);
        assert!(hub.run(Some(&mut senders[sender]), receive).unwrap() == pattern(1000, n));
    }
    end(senders.into_iter().chain([hub]));
}

#[test]
#[ignore = "needs cards; run by make cards"]
fn two_rails_share_each_long_transfer() {
    const LEN: usize = 2 << 20;
    let (mut a, mut b) = linked(&options("verbs").set("RDMA_RAILS", 2));
    let before = second_card_bytes();
    // The first transfers are what asks for the second rail.
    for round in 0..8 {
        let (sent, received) = a.pass(&mut b, pattern(LEN + 77, round), vec![0u8; LEN + 77]);
        assert!(sent == received);
    }
    // Soft-RoCE's counters may be some milliseconds old.
    until(|| second_card_bytes() - before >= LEN as i64);
    assert_eq!(warnings(), [""; 0]);
    end([a, b]);
}
