//! What a server needs: time limits, closes that do not block, and peers that come and go.

use std::thread;
use std::time::Duration;

use tagwire::{Endpoint, ErrorKind, Filter, Op, Peer, PeerEvent, SharedEndpoint};
use tagwire_tests::pattern;
use tagwire_tests::threads::{connected, in_time, loopback};

const LONG: usize = 8 << 20;
const SOON: Duration = Duration::from_millis(20);

fn on_each_device(case: fn([(Endpoint, Peer); 2])) {
    for device in ["shm", "tcp", "udp"] {
        println!("on {device}");
        in_time(move || case(connected(&loopback(device))));
    }
}

fn shared(endpoint: Endpoint) -> SharedEndpoint {
    SharedEndpoint::new(endpoint).unwrap()
}

fn block_on<R>(future: impl Future<Output = R>) -> R {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(future)
}

/// Has both make progress until `done` holds for the first.
fn until(one: &mut Endpoint, other: &mut Endpoint, mut done: impl FnMut(&mut Endpoint) -> bool) {
    while !done(one) {
        one.progress();
        other.progress();
    }
}

#[test]
fn a_send_times_out_while_its_peer_computes_and_is_then_withdrawn() {
    on_each_device(|[(mut a, to_b), (mut b, _)]| {
        let error = a
            .run_for(Op::send(to_b, 1, &pattern(LONG, 1)[..]), SOON)
            .unwrap_err();
        assert!(error.may_still_arrive(), "{error}");
        assert_eq!(
            (error.kind(), error.peer()),
            (ErrorKind::TimedOut, Some(to_b))
        );
        let later = a.isend(to_b, 2, 7u8).unwrap();
        until(&mut b, &mut a, |b| b.probe(None, 2).unwrap().is_some());
        assert_eq!(b.probe(None, 1), Ok(None));
        a.wait(later).unwrap();
        let b = shared(b);
        b.progress_in_background(Default::default()).unwrap();
        a.close().unwrap();
    });
}

#[test]
fn a_send_that_matches_after_its_time_is_up_arrives_as_it_was() {
    on_each_device(|[(mut a, to_b), (mut b, _)]| {
        let receive = b.irecv(None, 1, vec![0u8; LONG]).unwrap();
        let mut bytes = pattern(LONG, 1);
        a.run_for(Op::send(to_b, 1, &bytes[..]), SOON).unwrap_err();
        bytes.fill(0);
        until(&mut b, &mut a, |b| b.is_done(&receive));
        assert!(b.wait(receive).unwrap().1 == pattern(LONG, 1));
        a.abort();
    });
}

#[test]
fn a_withdrawn_send_ends_as_cancelled_with_its_buffer() {
    on_each_device(|[(mut a, to_b), (mut b, _)]| {
        let send = a.isend(to_b, 1, pattern(LONG, 1)).unwrap();
        until(&mut b, &mut a, |b| b.probe(None, 1).unwrap().is_some());
        assert!(!a.cancel(&send) && a.withdraw(&send));
        until(&mut a, &mut b, |a| a.is_done(&send));
        let failed = a.wait(send).unwrap_err();
        assert_eq!(failed.error.kind(), ErrorKind::Cancelled);
        assert_eq!(failed.buffer.map(|it| it.len()), Some(LONG));
        assert_eq!(b.probe(None, 1), Ok(None));

        let a = shared(a);
        let send = a.send(to_b, 1, pattern(LONG, 1)).withdraw_on_drop();
        b.wait_until(None, |b| b.probe(None, 1).unwrap().is_some())
            .unwrap();
        drop(send);
        while b.probe(None, 1).unwrap().is_some() {
            thread::yield_now();
        }
        a.abort();
    });
}

#[test]
fn a_receive_times_out_while_its_sender_computes_and_the_next_gets_the_message() {
    in_time(|| {
        let [(mut a, to_b), (mut b, _)] = connected(&loopback("tcp"));
        let sends = [LONG, 8].map(|len| a.isend(to_b, 1, pattern(len, 1)).unwrap());
        until(&mut b, &mut a, |b| b.probe(None, 1).unwrap().is_some());
        let mut bytes = vec![0u8; LONG];
        for _ in 0..3 {
            let late = b.run_for(Op::recv(None, 1, &mut bytes[..]), SOON);
            assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
            let late = b.recv_whole_for::<Vec<u8>>(None, 1, SOON);
            assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
        }
        let sender = thread::spawn(move || sends.map(|it| a.wait(it).is_ok()));
        assert_eq!(b.recv(None, 1, &mut bytes[..]).unwrap().len, LONG as u64);
        assert!(bytes == pattern(LONG, 1));
        b.run_for(Op::recv(None, 1, &mut bytes[..]), Duration::MAX)
            .unwrap();
        assert_eq!(bytes[..8], pattern(8, 1));
        assert_eq!(sender.join().unwrap(), [true; 2]);
    });
}

#[test]
fn a_receive_from_anyone_outlives_a_sender() {
    for is_posted_first in [false, true] {
        in_time(move || {
            let [(mut a, to_b), (mut b, to_a)] = connected(&loopback("tcp"));
            let filter = Filter::tagged(0x10).ignoring(0xf);
            let _lost = [1, 2].map(|_| a.isend(to_b, 0x11, pattern(LONG, 1)).unwrap());
            until(&mut b, &mut a, |b| b.probe(None, filter).unwrap().is_some());
            let start = |b: &mut Endpoint| b.irecv(None, filter, vec![0u8; LONG]).unwrap();
            let early = is_posted_first.then(|| start(&mut b));
            a.abort();
            b.wait_until(None, |b| b.is_connected(to_a).is_err())
                .unwrap();
            let receive = early.unwrap_or_else(|| start(&mut b));

            let mut c = loopback("tcp").open().unwrap();
            let to_b = c.add_peer(&b.address()).unwrap();
            let _sends = [0x20, 0x12].map(|tag| c.isend(to_b, tag, 5u8).unwrap());
            until(&mut b, &mut c, |b| b.is_done(&receive));
            let (status, bytes) = b.wait(receive).unwrap();
            assert_eq!((status.tag.low(), status.len, bytes[0]), (0x12, 1, 5));
        });
    }
}

#[test]
fn a_scope_that_fails_takes_back_a_receive_whose_sender_is_then_lost() {
    in_time(|| {
        let options = loopback("tcp").set("TAGWIRE_CLOSE_TIMEOUT", "20ms");
        let [(mut a, to_b), (mut b, _)] = connected(&options);
        let _stalled = a.isend(to_b, 1, pattern(LONG, 1)).unwrap();
        until(&mut b, &mut a, |b| b.probe(None, 1).unwrap().is_some());
        let mut bytes = vec![0u8; LONG];
        let failed = b.scope(|scope| {
            scope.recv(None, 1, &mut bytes[..])?;
            Err::<(), _>(ErrorKind::Invalid.into())
        });
        assert!(failed.is_err());
        // SAFETY: it only looks.
        assert!(!unsafe { b.raw() }.has_pending());
        a.abort();
    });
}

#[test]
fn an_operation_moves_without_being_awaited() {
    on_each_device(|[(a, to_b), (mut b, _)]| {
        let a = shared(a);
        let _send = a.send(to_b, 1, pattern(LONG, 1));
        assert!(b.recv_whole::<Vec<u8>>(None, 1).unwrap().1 == pattern(LONG, 1));
        let _receive = a.recv(None, 2, vec![0u8; LONG]);
        b.send_slice(
            b.find_peer(&a.with(|a| a.address())).unwrap(),
            2,
            &pattern(LONG, 2),
        )
        .unwrap();
    });
}

#[test]
fn a_drop_does_not_wait_for_the_peer_and_the_message_still_arrives() {
    in_time(|| {
        let options = loopback("tcp").set("TAGWIRE_CLOSE_TIMEOUT", "600s");
        let [(a, to_b), (mut b, _)] = connected(&options);
        drop(shared(a).send(to_b, 1, pattern(LONG, 1)));
        assert!(b.recv_whole::<Vec<u8>>(None, 1).unwrap().1 == pattern(LONG, 1));
    });
}

#[test]
fn a_close_ends_streams_and_says_what_was_cut_short() {
    in_time(|| {
        let options = loopback("shm").set("TAGWIRE_CLOSE_TIMEOUT", "20ms");
        let [(a, to_b), (_b, _)] = connected(&options);
        let a = shared(a);
        let (mut messages, mut events) = (a.incoming::<String>(None, 1), a.events());
        let send = a.send(to_b, 1, pattern(LONG, 1));
        block_on(async {
            assert_eq!(events.next().await, Some(PeerEvent::Connected(to_b)));
            let close = async { a.close().await };
            let (message, event, closed) = tokio::join!(messages.next(), events.next(), close);
            assert!(message.is_none() && event.is_none());
            assert_eq!(closed.unwrap_err().kind(), ErrorKind::TimedOut);
            assert_eq!(send.await.unwrap_err().error.kind(), ErrorKind::Closed);
        });
    });
}

#[test]
fn a_stream_goes_on_after_a_bad_message_and_ends_with_its_peer() {
    on_each_device(|[(a, to_b), (b, to_a)]| {
        let (a, b) = (shared(a), shared(b));
        let mut words = b.incoming::<String>(to_a, 1);
        block_on(async {
            a.send(to_b, 1, vec![0xffu8]).await.unwrap();
            a.send(to_b, 1, String::from("word")).await.unwrap();
            let error = words.next().await.unwrap().unwrap_err();
            assert!(error.to_string().starts_with("the message is not text"));
            assert_eq!(error.peer(), Some(to_a));
            assert_eq!(words.next().await.unwrap().unwrap().1, "word");
            let unmatched = a.recv(None, 1, vec![0u8]);
            a.abort();
            assert!(unmatched.await.is_err() && words.next().await.is_none());
        });
    });
}

/// A server; a client that has offered it a long message, and sent a short one after if it
/// `has_more`; and a third endpoint.
fn with_a_stalled_client(has_more: bool) -> (Endpoint, Endpoint, Endpoint) {
    let [(mut stalled, to_server), (mut server, _)] = connected(&loopback("tcp"));
    let lens = [LONG, 8].into_iter().take(1 + usize::from(has_more));
    lens.for_each(|len| drop(stalled.isend(to_server, 1, pattern(len, 1))));
    drop(stalled.isend(to_server, 2, 0u8));
    until(&mut server, &mut stalled, |it| {
        it.probe(None, 2).unwrap().is_some()
    });
    server.recv(None, 2, &mut 0u8).unwrap();
    (server, stalled, loopback("tcp").open().unwrap())
}

#[test]
fn a_stalled_client_holds_up_only_its_own_messages_in_a_stream() {
    in_time(|| {
        let (server, stalled, mut lively) = with_a_stalled_client(true);
        let to_server = lively.add_peer(&server.address()).unwrap();
        let (server, lively) = (shared(server), shared(lively));
        let mut messages = server.incoming::<Vec<u8>>(None, 1);
        block_on(async {
            for len in [5, LONG + 1, 7] {
                let send = async { lively.send(to_server, 1, pattern(len, 2)).await };
                let (message, _) = tokio::join!(biased; messages.next(), send);
                assert!(message.unwrap().unwrap().1 == pattern(len, 2));
            }
            let stalled = shared(stalled);
            stalled.progress_in_background(Default::default()).unwrap();
            for len in [LONG, 8] {
                assert!(messages.next().await.unwrap().unwrap().1 == pattern(len, 1));
            }
        });
    });
}

#[test]
fn a_time_limit_gets_past_a_stalled_client() {
    in_time(|| {
        let (mut server, mut stalled, mut lively) = with_a_stalled_client(false);
        let to_server = lively.add_peer(&server.address()).unwrap();
        let _sends = [1, 3].map(|tag| lively.isend(to_server, tag, 5u8).unwrap());
        until(&mut server, &mut lively, |it| {
            it.probe(None, 3).unwrap().is_some()
        });
        let late = server.recv_whole_for::<Vec<u8>>(None, 1, SOON).unwrap_err();
        assert_eq!(
            (late.kind(), late.tag()),
            (ErrorKind::TimedOut, Some(1.into()))
        );
        assert_eq!(server.recv_whole::<Vec<u8>>(None, 1).unwrap().1, [5]);
        let receive = server.irecv(None, 1, vec![0u8; LONG]).unwrap();
        until(&mut server, &mut stalled, |it| it.is_done(&receive));
        assert!(server.wait(receive).unwrap().1 == pattern(LONG, 1));
    });
}

#[test]
fn a_timed_receive_takes_only_the_start_of_a_vast_message() {
    const VAST: usize = 65 << 20;
    let mut endpoint = loopback("self").open().unwrap();
    let me = endpoint.add_peer(&endpoint.address()).unwrap();
    let _send = endpoint.isend(me, 1, vec![7u8; VAST]).unwrap();
    let mut start = [0u8; 8];
    let receive = Op::recv(None, 1, &mut start);
    let error = endpoint
        .run_for(receive, Duration::from_secs(60))
        .unwrap_err();
    assert_eq!((error.sent_len(), start), (Some(VAST as u64), [7; 8]));
    assert!(error.to_string().ends_with("the buffer only 8"), "{error}");
}

#[test]
fn an_exchange_keeps_its_message_though_the_peer_of_its_send_is_lost() {
    in_time(|| {
        let [(mut a, to_b), (b, _)] = connected(&loopback("shm"));
        let me = a.add_peer(&a.address()).unwrap();
        a.send(me, 1, &5u8).unwrap();
        a.wait_until(None, |a| a.probe(me, 1).unwrap().is_some())
            .unwrap();
        b.abort();
        let (long, mut got) = (pattern(LONG, 1), 0u8);
        let outcome = a.send_recv((to_b, 1, &long[..]), (me, 1, &mut got));
        // If the loss was known before the send began, the message still waits.
        outcome
            .or_else(|_| a.run_for(Op::recv(me, 1, &mut got), SOON))
            .unwrap();
        assert_eq!(got, 5);
        assert!(
            a.send_recv((to_b, 1, &long[..]), (me, 1, &mut got))
                .is_err()
        );
    });
}
