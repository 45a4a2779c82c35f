//! Futures that are dropped at any moment.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use tagwire::{ErrorKind, Filter, Op, Peer, ProgressThread, SharedEndpoint, Status, Vectored};
use tagwire_tests::pattern;
use tagwire_tests::threads::{connected, in_time, loopback};

const LENGTHS: [usize; 6] = [0, 8, 3000, 40_000, 300_000, 3 << 20];
const LONGEST: usize = 3 << 20;

type Receive = Pin<Box<dyn Future<Output = tagwire::Result<(Status, Vec<u8>)>>>>;

#[derive(Clone, Copy, Debug)]
enum Buffer {
    Ample,
    /// Such a receive is always dropped, so that a later one shows whether the rest was kept.
    Short,
    InPieces,
    Whole,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Send {
        tag: u64,
        len: usize,
    },
    Start {
        tag: Option<u64>,
        is_directed: bool,
        buffer: Buffer,
    },
    Poll(usize),
    Drop(usize),
    SenderMoves,
    ReceiverMoves,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    use Buffer::*;
    let buffer = prop::sample::select(&[Ample, Short, InPieces, Whole][..]);
    let start = (prop::option::of(0..2u64), any::<bool>(), buffer);
    let step = prop_oneof![
        2 => (0..2u64, prop::sample::select(&LENGTHS[..])).prop_map(|(tag, len)| Step::Send { tag, len }),
        4 => start.prop_map(|(tag, is_directed, buffer)| Step::Start { tag, is_directed, buffer }),
        1 => any::<usize>().prop_map(Step::Poll),
        3 => any::<usize>().prop_map(Step::Drop),
        2 => Just(Step::SenderMoves),
        2 => Just(Step::ReceiverMoves),
    ];
    prop::collection::vec(step, 0..60)
}

fn start(at: &SharedEndpoint, source: Option<Peer>, filter: Filter, buffer: Buffer) -> Receive {
    let cut = |status: Status, mut bytes: Vec<u8>| {
        bytes.truncate(status.len as usize);
        Ok((status, bytes))
    };
    match buffer {
        Buffer::Whole => Box::pin(at.recv_whole(source, filter)),
        Buffer::InPieces => {
            let pieces = Vectored(vec![vec![0u8; 5], vec![0; LONGEST]]);
            let receive = at.recv(source, filter, pieces);
            Box::pin(async move { receive.await.map(|(it, all)| cut(it, all.0.concat()))? })
        }
        Buffer::Ample | Buffer::Short => {
            let len = if let Buffer::Ample = buffer {
                LONGEST
            } else {
                4
            };
            let receive = at.recv(source, filter, vec![0u8; len]);
            Box::pin(async move { receive.await.map(|(it, bytes)| cut(it, bytes))? })
        }
    }
}

/// Plays the steps with at most `most` receives at once, and returns the tags and the numbers of
/// the messages: first those that were received on the way, and then the rest.
fn play(pair: &Pair, steps: &[Step], most: usize) -> [Vec<(u64, u64)>; 2] {
    let (mut sent, mut received, mut open) = (Vec::new(), Vec::new(), Vec::new());
    let check = |sent: &[usize], (status, bytes): (Status, Vec<u8>)| {
        let number = status.data.unwrap();
        assert!(bytes == pattern(sent[number as usize], number));
        (status.tag.low(), number)
    };
    for step in steps {
        match *step {
            Step::Send { tag, len } => {
                let number = sent.len() as u64;
                let envelope = tagwire::Envelope::tagged(tag).with_data(number);
                drop(pair.sender.send(pair.to, envelope, pattern(len, number)));
                sent.push(len);
            }
            Step::Start {
                tag,
                is_directed,
                buffer,
            } if open.len() < most => {
                let filter = tag.map_or(Filter::any_tag(), Filter::tagged);
                let source = is_directed.then_some(pair.from);
                open.push((buffer, start(&pair.receiver, source, filter, buffer)));
            }
            Step::Poll(which) if !open.is_empty() => {
                let (at, mut task) = (which % open.len(), Context::from_waker(Waker::noop()));
                if !matches!(open[at].0, Buffer::Short)
                    && let Poll::Ready(outcome) = open[at].1.as_mut().poll(&mut task)
                {
                    received.push(check(&sent, outcome.unwrap()));
                    drop(open.remove(at));
                }
            }
            Step::Drop(which) if !open.is_empty() => drop(open.remove(which % open.len())),
            Step::SenderMoves => _ = pair.sender.with(|it| it.progress()),
            Step::ReceiverMoves => _ = pair.receiver.with(|it| it.progress()),
            _ => {}
        }
    }
    drop(open);
    pair.sender
        .progress_in_background(ProgressThread::default())
        .unwrap();
    let next = || pair.receiver.recv_whole(None, Filter::any_tag()).wait();
    let rest = (received.len()..sent.len()).map(|_| check(&sent, next().unwrap()));
    let rest = rest.collect();
    pair.sender.progress_in_background(seldom()).unwrap();
    let extra = pair.receiver.with(|it| it.probe(None, Filter::any_tag()));
    assert_eq!(extra, Ok(None));
    [received, rest]
}

/// Leaves it to the steps when an endpoint moves.
fn seldom() -> ProgressThread {
    ProgressThread::default().interval(Duration::from_secs(3600))
}

struct Pair {
    sender: SharedEndpoint,
    to: Peer,
    receiver: SharedEndpoint,
    from: Peer,
}

impl Pair {
    fn new(device: &str, thread: fn() -> ProgressThread) -> Self {
        let [(sender, to), (receiver, from)] = connected(&loopback(device)).map(|(it, peer)| {
            let shared = SharedEndpoint::new(it).unwrap();
            shared.progress_in_background(thread()).unwrap();
            (shared, peer)
        });
        Self {
            sender,
            to,
            receiver,
            from,
        }
    }
}

#[test]
fn every_message_is_received_once_whatever_is_dropped() {
    for device in ["shm", "tcp", "udp"] {
        in_time(move || {
            let (pair, config) = (Pair::new(device, seldom), Config::with_cases(40));
            let config = Config {
                failure_persistence: None,
                max_shrink_iters: 0,
                ..config
            };
            let random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
            let outcome = TestRunner::new_with_rng(config, random).run(
                &(steps(), 1..4usize),
                |(steps, most)| {
                    let [received, rest] = play(&pair, &steps, most);
                    prop_assert!(rest.is_sorted_by_key(|(_, number)| *number), "{rest:?}");
                    let mut all = [received, rest].concat();
                    // With several at once, the order in which they are polled is the program's own.
                    for tag in (0..2).filter(|_| most == 1) {
                        prop_assert!(all.iter().filter(|it| it.0 == tag).is_sorted(), "{all:?}");
                    }
                    all.sort_by_key(|(_, number)| *number);
                    prop_assert!(all.iter().map(|it| it.1).eq(0..all.len() as u64), "{all:?}");
                    Ok(())
                },
            );
            outcome.unwrap();
        });
    }
}

#[test]
fn a_receive_that_was_never_polled_gives_its_message_to_one_that_waits() {
    in_time(|| {
        let Pair {
            sender,
            to,
            receiver,
            ..
        } = Pair::new("shm", ProgressThread::default);
        let [first, second] = [(); 2].map(|()| receiver.recv(None, 1, vec![0u8]));
        sender
            .start(Op::send(to, 1, 42u8).synchronous())
            .wait()
            .unwrap();
        drop(first);
        assert_eq!(second.wait().unwrap().1, [42]);
    });
}

#[test]
fn a_short_buffer_is_still_filled_and_truncated() {
    in_time(|| {
        let Pair {
            sender,
            to,
            receiver,
            from,
        } = Pair::new("tcp", ProgressThread::default);
        drop(sender.send(to, 1, pattern(1 << 20, 1)));
        let failed = receiver.recv(None, 1, vec![0u8; 9]).wait().unwrap_err();
        let error = failed.error;
        assert_eq!(
            (error.kind(), error.sent_len()),
            (ErrorKind::Truncated, Some(1 << 20))
        );
        assert_eq!((error.peer(), error.tag()), (Some(from), Some(1.into())));
        assert_eq!(failed.buffer.unwrap(), pattern(1 << 20, 1)[..9]);
    });
}

#[test]
fn timeouts_under_tokio_lose_nothing() {
    in_time(|| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().build().unwrap();
        for device in ["shm", "tcp"] {
            let Pair {
                sender,
                to,
                receiver,
                ..
            } = Pair::new(device, ProgressThread::default);
            for number in 0..12 {
                drop(sender.send(to, 1, pattern(LONGEST, number)));
            }
            runtime.block_on(async {
                let mut number = 0;
                while number < 12 {
                    let receive = receiver.recv(None, 1, vec![0u8; LONGEST]);
                    if let Ok(outcome) = tokio::time::timeout(Duration::ZERO, receive).await {
                        assert!(outcome.unwrap().1 == pattern(LONGEST, number));
                        number += 1;
                    }
                }
            });
        }
    });
}
