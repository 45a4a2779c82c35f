//! Collectives between the threads of one test, on real devices.

use std::sync::{Arc, Barrier};
use std::task::{Context, Waker};

use tagwire::reduction::{Max, Sum};
use tagwire::{Endpoint, Error, ErrorKind, Filter, Group, Options, SharedEndpoint};
use tagwire_tests::collectives::{Case, check_async, check_blocking};
use tagwire_tests::pattern;
use tagwire_tests::threads::{all_in_time, loopback};

/// Longer than any device sends before the receive is known.
const LONG: usize = 600_000;

/// Runs `member` in a thread for each rank, with the group of all.
fn group_of(
    size: usize,
    options: &Options,
    member: impl Fn(Endpoint, Group) + Clone + Send + 'static,
) {
    let endpoints: Vec<_> = (0..size).map(|_| options.open().unwrap()).collect();
    let addresses: Vec<_> = endpoints.iter().map(Endpoint::address).collect();
    let job = |mut endpoint: Endpoint| -> Box<dyn FnOnce() + Send> {
        let add = |address| endpoint.add_peer(address).unwrap();
        let peers: Vec<_> = addresses.iter().map(add).collect();
        let (group, member) = (Group::new(&mut endpoint, &peers).unwrap(), member.clone());
        Box::new(move || member(endpoint, group))
    };
    all_in_time(endpoints.into_iter().map(job).collect());
}

fn case(root: usize, len: usize, part: usize) -> Case {
    Case {
        root,
        len,
        part,
        is_dense: true,
    }
}

#[track_caller]
fn assert_says(error: Error, kind: ErrorKind, words: &str) {
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}

#[test]
fn blocking_calls_agree_with_a_serial_model() {
    for (device, size) in [("shm", 1), ("shm", 2), ("shm", 5), ("tcp", 3), ("udp", 4)] {
        group_of(size, &loopback(device), move |mut endpoint, mut group| {
            // The longest takes more than one segment.
            for (len, part) in [(0, 0), (3, 1), (1500, 700), (170_000, 20_000)] {
                let case = case(len % size, len, part);
                check_blocking(&mut endpoint.group(&mut group), case).unwrap();
            }
        });
    }
}

#[test]
fn they_do_beyond_one_window_and_with_no_budget_for_early_messages() {
    let starved = loopback("shm").set("TAGWIRE_UNEXPECTED_BUDGET", "0");
    for (size, options) in [(18, loopback("shm")), (3, starved)] {
        group_of(size, &options, |mut endpoint, mut group| {
            for part in [2, 600] {
                check_blocking(&mut endpoint.group(&mut group), case(1, 5, part)).unwrap();
            }
        });
    }
}

#[test]
fn tasks_and_blocking_members_share_a_group() {
    for device in ["shm", "tcp"] {
        group_of(3, &loopback(device), |mut endpoint, mut group| {
            let cases = [case(0, 3, 2), case(2, 20_000, 9000)];
            if group.rank() == 1 {
                let world = &mut endpoint.group(&mut group);
                return (cases.iter()).for_each(|case| check_blocking(world, *case).unwrap());
            }
            let endpoint = SharedEndpoint::new(endpoint).unwrap();
            let runtime = tokio::runtime::Builder::new_current_thread()
                .build()
                .unwrap();
            // Spawning shows that every call's future is `Send`.
            let task = runtime.spawn(async move {
                for case in cases {
                    check_async(&mut endpoint.group(&mut group), case)
                        .await
                        .unwrap();
                }
            });
            runtime.block_on(task).unwrap();
        });
    }
}

#[test]
fn neither_the_programs_receives_nor_a_group_of_the_same_peers_take_its_messages() {
    group_of(2, &loopback("shm"), |mut endpoint, mut first| {
        let (me, other) = (first.rank(), first.peers()[1 - first.rank()]);
        let mut second = Group::new(&mut endpoint, first.peers()).unwrap();
        let filters = [Filter::any_tag(), Filter::untagged()];
        let wildcards = filters.map(|filter| endpoint.irecv(None, filter, vec![0u8; 8]).unwrap());
        endpoint.connect(other).unwrap();
        endpoint.group(&mut first).barrier().unwrap();
        let mut turns = [(&mut first, 1), (&mut second, 2)];
        turns.rotate_left(me);
        for (group, sent) in turns {
            let mut value = [if me == 0 { sent } else { 0u8 }];
            endpoint.group(group).broadcast(0, &mut value).unwrap();
            assert_eq!(value, [sent]);
        }
        assert!(wildcards.iter().all(|wildcard| endpoint.cancel(wildcard)));
    });
}

#[test]
fn long_messages_cross_in_send_recv() {
    group_of(3, &loopback("shm"), |mut endpoint, group| {
        let [next, previous] = [1, 2].map(|step| (group.rank() + step) % 3);
        let (to, from) = (group.peers()[next], group.peers()[previous]);
        let message = |rank: usize, len| pattern(len, rank as _);
        for len in [8, LONG] {
            let (own, mut into) = (message(group.rank(), len), vec![0u8; len]);
            let status = endpoint.send_recv((to, 1, &own[..]), (None, 1, &mut into[..]));
            assert!(status.unwrap().source == from && into == message(previous, len));
        }
        let endpoint = SharedEndpoint::new(endpoint).unwrap();
        let (own, into) = (message(group.rank(), LONG), vec![0u8; LONG]);
        let exchange = endpoint.send_recv((to, 2, own), (from, 2, into));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        assert!(runtime.block_on(exchange).unwrap().2 == message(previous, LONG));
    });
}

#[test]
fn a_lost_member_fails_the_others_and_they_go_on_without_it() {
    for (device, len) in [("shm", 1), ("shm", LONG), ("tcp", LONG), ("udp", 1)] {
        group_of(5, &loopback(device), move |mut endpoint, mut group| {
            let (me, mut values) = (group.rank(), vec![1u8; len]);
            let mut world = endpoint.group(&mut group);
            let mut outcome = world.barrier();
            if me == 3 {
                return endpoint.abort();
            }
            outcome = outcome.and_then(|()| world.all_reduce(&mut values, Sum));
            let error = outcome.unwrap_err();
            assert!(error.to_string().contains("rank 3 of the group"), "{error}");
            assert_eq!(error.peer(), Some(world.peers()[3]));
            assert_says(
                world.barrier().unwrap_err(),
                error.kind(),
                "the group has ended",
            );

            let mut living = world.survivors().unwrap();
            assert_says(world.survivors().unwrap_err(), ErrorKind::Invalid, "before");
            let ranks = endpoint.group(&mut living).all_gather_vec(&[me]).unwrap();
            assert_eq!(ranks.as_slice(), [0, 1, 2, 4]);
        });
    }
}

#[test]
fn a_long_send_to_a_member_that_has_left_does_not_hang() {
    group_of(2, &loopback("shm"), |mut endpoint, mut group| {
        let (me, other) = (group.rank(), group.peers()[1 - group.rank()]);
        let mut world = endpoint.group(&mut group);
        if me == 0 {
            (0..3).for_each(|_| world.broadcast(0, &mut vec![0u8; LONG]).unwrap());
            assert_says(world.barrier().unwrap_err(), ErrorKind::Cancelled, "rank 1");
            endpoint.send(other, 1, &()).unwrap();
        } else {
            let error = world.broadcast(2, &mut [0u8]).unwrap_err();
            assert_says(error, ErrorKind::Invalid, "a group of 2 has no rank 2");
            endpoint.recv(other, 1, &mut ()).unwrap();
        }
    });
}

#[test]
fn members_that_disagree_are_told_how() {
    type Call = fn(tagwire::Collectives<'_>) -> tagwire::Result<()>;
    let mistakes: [(Call, &str); 3] = [
        (
            |mut it| it.all_reduce(&mut vec![0u32; 1 + it.rank()], Max),
            "bytes, where our AllReduce expects",
        ),
        (
            |mut it| match it.rank() {
                0 => it.barrier(),
                _ => it.all_reduce(&mut [0u8; 0], Max),
            },
            "is in another call",
        ),
        (
            |mut it| it.all_reduce(&mut vec![0u8; (1 + it.rank()) << 20], Max),
            "another root or length",
        ),
    ];
    for (call, words) in mistakes {
        group_of(2, &loopback("shm"), move |mut endpoint, mut group| {
            let error = call(endpoint.group(&mut group)).unwrap_err();
            assert_says(error, ErrorKind::Invalid, words);
            assert_eq!(endpoint.group(&mut group).survivors().unwrap().size(), 2);
        });
    }
}

#[test]
fn bad_arguments_are_named() {
    let [mut endpoint, mut other] = [(); 2].map(|()| loopback("self").open().unwrap());
    let me = endpoint.add_peer(&endpoint.address()).unwrap();
    let invalid = |error, words| assert_says(error, ErrorKind::Invalid, words);
    invalid(
        Group::new(&mut endpoint, &[]).unwrap_err(),
        "must include this endpoint",
    );
    invalid(
        Group::new(&mut endpoint, &[me, me]).unwrap_err(),
        "listed twice",
    );
    let mut groups = std::iter::repeat_with(|| Group::new(&mut endpoint, &[me]).unwrap());
    let [a, b, c, d] = &mut std::array::from_fn(|_| groups.next().unwrap());
    invalid(other.group(a).barrier().unwrap_err(), "another endpoint");
    let outcome = endpoint.group(a).all_reduce_into(&[1, 2], &mut [0], Sum);
    invalid(
        outcome.unwrap_err(),
        "`into` has 1 elements, where the call needs 2",
    );
    let outcome = endpoint
        .group(b)
        .all_gather_in_place(&mut [0u8; 2], &[1, 1]);
    invalid(outcome.unwrap_err(), "needs 1 counts, not 2");
    let outcome = endpoint.group(c).all_gather_in_place(&mut [0u8; 2], &[3]);
    invalid(
        outcome.unwrap_err(),
        "add up to 3 elements, and their buffer has 2",
    );
    let outcome = endpoint.group(d).all_to_all_v(&[0u8], &[1], &mut [], &[0]);
    invalid(
        outcome.unwrap_err(),
        "sends itself 1 elements, and expects 0",
    );
}

#[test]
fn a_call_that_is_dropped_or_panics_fails_the_others() {
    let dropped = Arc::new(Barrier::new(2));
    group_of(2, &loopback("shm"), move |mut endpoint, mut group| {
        endpoint.group(&mut group).barrier().unwrap();
        if group.rank() == 0 {
            dropped.wait();
            let mut world = endpoint.group(&mut group);
            let outcome = world.barrier().and_then(|()| world.barrier());
            assert_says(outcome.unwrap_err(), ErrorKind::Cancelled, "rank 1");
            dropped.wait();
            return;
        }
        let endpoint = SharedEndpoint::new(endpoint).unwrap();
        let mut world = endpoint.group(&mut group);
        drop(world.barrier());
        let mut barrier = Box::pin(world.barrier());
        let context = &mut Context::from_waker(Waker::noop());
        assert!(barrier.as_mut().poll(context).is_pending());
        drop(barrier);
        dropped.wait();
        dropped.wait();
    });
    group_of(2, &loopback("shm"), |mut endpoint, mut group| {
        let mut world = endpoint.group(&mut group);
        let refuse = |_: u8, _: u8| -> u8 { std::panic::resume_unwind(Box::new(())) };
        let reduce = std::panic::AssertUnwindSafe(|| world.reduce(0, &mut [1], refuse));
        assert_eq!(std::panic::catch_unwind(reduce).is_err(), world.rank() == 0);
        assert_says(world.barrier().unwrap_err(), ErrorKind::Cancelled, "rank 0");
        assert_eq!(world.survivors().unwrap().size(), 2);
    });
}

#[test]
fn a_removed_member_is_lost_even_if_a_stranger_gets_its_number() {
    group_of(2, &loopback("shm"), |mut endpoint, mut group| {
        if group.rank() == 1 {
            return;
        }
        let (member, stranger) = (group.peers()[1], loopback("shm").open().unwrap());
        endpoint.remove_peer(member);
        assert_eq!(endpoint.add_peer(&stranger.address()), Ok(member));
        let error = endpoint.group(&mut group).barrier().unwrap_err();
        assert_says(
            error,
            ErrorKind::PeerLost,
            "rank 1 of the group was removed",
        );
        assert_eq!(endpoint.group(&mut group).survivors().unwrap().size(), 1);
    });
}
