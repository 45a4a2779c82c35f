//! Budgets, deadlines and sizes.

use std::time::Duration;

use tagwire::{ErrorKind, Op, Vectored};
use tagwire_tests::pattern;
use tagwire_tests::threads::{all_in_time, connected, in_time, loopback};

#[test]
fn too_many_operations_name_the_setting_and_lose_nothing() {
    let mut endpoint = loopback("shm").set("MAX_OPERATIONS", 3).open().unwrap();
    let [first, _second, _third] = [(); 3].map(|()| endpoint.irecv(None, 1, vec![0u8]).unwrap());
    let failed = endpoint.irecv(None, 1, vec![9u8]).err().unwrap();
    assert!(
        failed.error.kind() == ErrorKind::Exhausted
            && failed.to_string().contains("TAGWIRE_MAX_OPERATIONS")
    );
    assert_eq!(failed.buffer, Some(vec![9]));
    assert!(endpoint.cancel(&first) && endpoint.wait(first).is_err());
    assert!(endpoint.irecv(None, 1, vec![0u8]).is_ok());
}

#[test]
fn a_peer_that_never_answers_is_given_up_after_the_silence_limit() {
    in_time(|| {
        let options = loopback("shm").set("SILENCE_TIMEOUT", "30ms");
        let (mut caller, computing) = (options.open().unwrap(), options.open().unwrap());
        let peer = caller.add_peer(&computing.address()).unwrap();
        assert_eq!(caller.shares_memory(peer), Ok(true));
        let error = caller.run(Op::send(peer, 1, &()).delivered()).unwrap_err();
        assert!(
            error.kind() == ErrorKind::TimedOut
                && error.to_string().contains("TAGWIRE_SILENCE_TIMEOUT")
        );
    });
}

#[test]
fn an_unreachable_peer_gets_the_story_of_each_device() {
    in_time(|| {
        let options = loopback("shm,tcp").set("TCP_RETRIES", 0);
        let (mut caller, gone) = (options.open().unwrap(), options.open().unwrap().address());
        let peer = caller.add_peer(&gone).unwrap();
        let error = caller.recv(peer, 1, &mut ()).unwrap_err();
        let story = error.to_string();
        assert!(
            error.kind() == ErrorKind::Unreachable
                && story.contains("shm: ")
                && story.contains("tcp: "),
            "{error:?}"
        );
    });
}

#[test]
fn the_order_of_the_devices_picks_the_route() {
    in_time(|| {
        for (devices, first, shared) in [("shm,tcp", "shm", true), ("tcp,shm", "tcp", false)] {
            let [(a, to_b), (b, to_a)] = connected(&loopback(devices));
            assert_eq!(
                (a.device_of(to_b), b.device_of(to_a)),
                (Some(first), Some(first))
            );
            assert_eq!(
                (a.shares_memory(to_b), a.find_peer(&b.address())),
                (Ok(shared), Some(to_b))
            );
        }
    });
}

#[test]
fn a_close_that_runs_out_of_time_says_so_and_is_capped() {
    in_time(|| {
        let [(mut a, to_b), (_computing, _)] = connected(&loopback("shm"));
        // SAFETY: the engine is only asked a question.
        let engine = unsafe { a.raw() };
        assert_eq!(
            engine.close_timeout(Some(Duration::MAX)),
            Duration::from_secs(600)
        );
        assert_eq!(
            engine.close_timeout(Some(Duration::ZERO)),
            Duration::from_millis(10)
        );
        drop(a.start(Op::send(to_b, 1, vec![0u8]).synchronous()).unwrap());
        assert_eq!(
            a.close_within(Duration::ZERO).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    });
}

#[test]
#[ignore = "needs 9 GiB of memory; run by make huge"]
fn a_message_may_be_longer_than_4_gib() {
    const PIECE: usize = (64 << 20) + 8;
    const LEN: usize = 65 * PIECE;
    for (device, vectored) in [("shm", false), ("shm", true), ("tcp", false)] {
        let [(mut a, to_b), (mut b, _)] = connected(&loopback(device));
        all_in_time(vec![
            Box::new(move || {
                let piece = pattern(PIECE, 1);
                match vectored {
                    true => a
                        .run(Op::send(to_b, 1, Vectored(vec![&piece[..]; 65])))
                        .unwrap(),
                    false => a.run(Op::send(to_b, 1, piece.repeat(65))).unwrap(),
                };
            }),
            Box::new(move || {
                let (piece, mut into) = (pattern(PIECE, 1), vec![0u8; LEN]);
                assert_eq!(b.recv(None, 1, &mut into[..]).unwrap().len, LEN as u64);
                assert!(
                    into.chunks(PIECE).all(|chunk| chunk == piece),
                    "over {device}"
                );
            }),
        ]);
    }
}
