//! Callers that are faster than their peers, and peers that come late.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use tagwire::{Endpoint, ErrorKind, Inject, Op, Options, Peer, RegionOptions, Remote};
use tagwire_tests::pattern;
use tagwire_tests::threads::{all_in_time, connected, in_time, loopback};

fn frugal(device: &str) -> Options {
    loopback(device)
        .set("SEND_BUDGET", "64K")
        .set("UNEXPECTED_BUDGET", "256K")
}

#[test]
fn two_floods_of_active_messages_and_replies_are_held_back() {
    const REQUESTS: u64 = 1000;
    let flood = |(mut endpoint, peer): (Endpoint, Peer)| -> Box<dyn FnOnce() + Send> {
        Box::new(move || {
            let counts = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
            for number in [0, 1] {
                let counts = counts.clone();
                let handler = move |message: &tagwire::ActiveMessage,
                                    reply: &mut tagwire::Reply| {
                    assert_eq!(message.args(), [counts[number].fetch_add(1, SeqCst)]);
                    if number == 0 {
                        reply.send(1, message.args(), &[0; 60_000]).unwrap();
                    }
                };
                endpoint.set_handler(number as u32, handler).unwrap();
            }
            for turn in 0..REQUESTS {
                endpoint.send_active(peer, 0, &[turn], &[0; 2000]).unwrap();
            }
            let all_came = |_: &mut _| counts.iter().all(|count| count.load(SeqCst) == REQUESTS);
            endpoint.wait_until(None, all_came).unwrap();
        })
    };
    all_in_time(connected(&frugal("shm")).map(flood).into());
}

#[test]
fn copied_puts_to_a_late_target_are_held_back() {
    in_time(|| {
        const PUTS: usize = 2000;
        let [(mut a, to_b), (mut b, _)] = connected(&frugal("shm"));
        let region = b.register(vec![vec![0; PUTS * 1000]], &RegionOptions::default());
        let (region, bytes) = (region.unwrap(), pattern(PUTS * 1000, 1));
        thread::scope(|threads| {
            threads.spawn(|| {
                thread::sleep(Duration::from_millis(100));
                b.recv(None, 1, &mut ()).unwrap();
            });
            for (at, piece) in (0..).step_by(1000).zip(bytes.chunks(1000)) {
                a.inject_put(to_b, Remote::new(region.key(), at), piece)
                    .unwrap();
            }
            a.flush(to_b).and_then(|()| a.send(to_b, 1, &())).unwrap();
        });
        assert!(b.revoke(region).unwrap()[0] == bytes);
    });
}

#[test]
fn a_drop_waits_for_a_late_peer_to_take_what_has_ended() {
    for device in ["shm", "tcp", "udp"] {
        in_time(move || {
            let [(mut a, to_b), (mut b, _)] = connected(&loopback(device));
            let sender = thread::spawn(move || {
                (0..500).for_each(|turn| a.send_active(to_b, 0, &[turn], &[0; 8000]).unwrap());
            });
            thread::sleep(Duration::from_millis(200));
            let count = Arc::new(AtomicU64::new(0));
            let counted = count.clone();
            b.set_handler(0, move |message, _| {
                assert_eq!(message.args(), [counted.fetch_add(1, SeqCst)]);
            })
            .unwrap();
            b.wait_until(None, |_| count.load(SeqCst) == 500).unwrap();
            while !sender.is_finished() {
                b.progress();
                thread::yield_now();
            }
        });
    }
}

#[test]
fn try_inject_tells_a_lack_of_credit_from_a_busy_link() {
    in_time(|| {
        let [mut a, mut b] = [(); 2].map(|()| frugal("tcp").open().unwrap());
        let to_b = a.add_peer(&b.address()).unwrap();
        let mut answers = Vec::new();
        while !(answers.contains(&Inject::Sent) && answers.ends_with(&[Inject::NoCredit])) {
            answers.push(a.try_inject(to_b, 1, &[0u8; 4000]).unwrap());
            answers.dedup();
            a.progress();
            b.progress();
        }
        assert_eq!(answers[0], Inject::Busy);
        assert_eq!(a.inject(to_b, 1, &[0u8; 4000]), Ok(false));
    });
}

/// With a search of the queue for each cancel, this would outlast its deadline.
#[test]
fn cancelling_does_not_search_the_queue() {
    in_time(|| {
        const OPS: u64 = 300_000;
        let mut endpoint = loopback("self").open().unwrap();
        let mut queue = endpoint.queue().unwrap();
        let receive = |context| Op::recv(None, context, Box::new(()));
        for context in 0..OPS {
            endpoint
                .submit(&mut queue, context, receive(context))
                .unwrap();
        }
        for context in 0..OPS {
            endpoint
                .submit(&mut queue, context, receive(context))
                .unwrap();
            assert_eq!(endpoint.cancel_submitted(&queue, context), Ok(2));
            assert_eq!(endpoint.cancel_submitted(&queue, context), Ok(0));
            for _ in 0..2 {
                let entry = endpoint.next_entry(&mut queue).unwrap().unwrap();
                let kind = entry.result.unwrap_err().kind();
                assert_eq!((entry.context, kind), (context, ErrorKind::Cancelled));
            }
        }
        assert_eq!(format!("{queue:?}"), "Queue { len: 0, .. }");
    });
}

#[test]
fn removing_a_peer_cancels_its_receives_and_delivers_its_sends() {
    in_time(|| {
        let [(mut a, to_b), (mut b, _)] = connected(&loopback("shm"));
        let receive = a.irecv(to_b, 1, vec![0u8]).unwrap();
        a.send(to_b, 2, &9u8).unwrap();
        a.remove_peer(to_b);
        assert_eq!(
            a.wait(receive).unwrap_err().error.kind(),
            ErrorKind::Cancelled
        );
        let mut value = 0u8;
        b.recv(None, 2, &mut value).unwrap();
        assert_eq!(value, 9);
        while a.find_peer(&b.address()).is_some() {
            a.progress();
            b.progress();
        }
    });
}

/// The peer cannot become idle, and so end the link, before it has heard from us again.
#[test]
fn a_removed_peer_can_be_used_again_while_it_waits_for_us() {
    in_time(|| {
        let [(mut a, to_b), (mut b, to_a)] = connected(&loopback("shm"));
        let offered = b.start(Op::send(to_a, 1, vec![5u8]).synchronous()).unwrap();
        a.remove_peer(to_b);
        assert_eq!(a.add_peer(&b.address()), Ok(to_b));
        let (sent, heard) = (a.isend(to_b, 2, vec![6u8]), b.irecv(to_a, 2, vec![0u8]));
        let (sent, heard) = (sent.unwrap(), heard.unwrap());
        while !(a.test(&sent) & b.test(&heard)) {}
        assert_eq!(b.wait(heard).unwrap().1, [6]);
        let taken = a.irecv(to_b, 1, vec![0u8]).unwrap();
        while !(a.test(&taken) & b.test(&offered)) {}
        assert_eq!(a.wait(taken).unwrap().1, [5]);
    });
}
