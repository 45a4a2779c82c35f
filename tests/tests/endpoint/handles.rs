//! Handles that are dropped, forgotten, misdirected or unwound past.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tagwire::{Endpoint, ErrorKind, Op, Peer};
use tagwire_tests::pattern;
use tagwire_tests::threads::{connected, in_time, loopback};

const LONG: usize = 1 << 20;

fn with_pair(test: impl FnOnce(&mut Endpoint, Peer, &mut Endpoint, Peer) + Send + 'static) {
    in_time(|| {
        let [(mut a, to_b), (mut b, to_a)] =
            connected(&loopback("shm").set("CLOSE_TIMEOUT", "50ms"));
        test(&mut a, to_b, &mut b, to_a);
    });
}

fn deliver(from: &mut Endpoint, to: &mut Endpoint, tag: u64) -> Vec<u8> {
    let request = to.irecv(None, tag, vec![0u8; LONG]).unwrap();
    while !to.test(&request) {
        from.progress();
    }
    to.wait(request).unwrap().1
}

#[test]
fn a_dropped_send_keeps_its_buffer_until_it_has_arrived() {
    with_pair(|a, to_b, b, _| {
        let bytes: Arc<[u8]> = pattern(LONG, 1).into();
        drop(a.isend(to_b, 1, bytes.clone()).unwrap());
        a.progress();
        assert_eq!(Arc::strong_count(&bytes), 2);
        assert!(deliver(a, b, 1) == *bytes);
        a.wait_until(None, |_| Arc::strong_count(&bytes) == 1)
            .unwrap();
    });
}

#[test]
fn a_dropped_queue_cancels_its_receives_and_finishes_its_sends() {
    with_pair(|a, to_b, b, to_a| {
        let mut queue = a.queue().unwrap();
        a.submit(&mut queue, 0, Op::send(to_b, 1, pattern(LONG, 1)))
            .unwrap();
        a.submit(&mut queue, 0, Op::recv(to_b, 2, vec![0u8; LONG]))
            .unwrap();
        drop(queue);
        drop(b.isend(to_a, 2, pattern(LONG, 2)).unwrap());
        assert!(deliver(a, b, 1) == pattern(LONG, 1));
        assert!(deliver(b, a, 2) == pattern(LONG, 2));
    });
}

#[test]
fn forgotten_requests_go_on_in_memory_that_stays() {
    with_pair(|a, to_b, b, _| {
        std::mem::forget(b.irecv(None, 1, vec![0u8; LONG]).unwrap());
        let scribbled = [(); 4].map(|()| vec![0u8; LONG]);
        for seed in [1, 2] {
            std::mem::forget(a.isend(to_b, 1, pattern(LONG, seed)).unwrap());
        }
        assert!(deliver(a, b, 1) == pattern(LONG, 2));
        assert!(scribbled.iter().flatten().all(|byte| *byte == 0));
    });
}

#[test]
fn a_request_means_nothing_to_another_endpoint() {
    with_pair(|a, _, b, _| {
        let (ours, theirs) = (
            a.irecv(None, 1, vec![0u8]).unwrap(),
            b.irecv(None, 1, vec![0u8]).unwrap(),
        );
        assert!(!b.cancel(&ours));
        assert_eq!(b.wait(ours).unwrap_err().error.kind(), ErrorKind::Invalid);
        assert!(!b.test(&theirs));
        let unknown = Peer::from_index(77);
        assert_eq!(
            a.send(unknown, 1, &()).unwrap_err().kind(),
            ErrorKind::Invalid
        );
        assert_eq!(
            a.recv(unknown, 1, &mut ()).unwrap_err().kind(),
            ErrorKind::Invalid
        );
    });
}

#[test]
fn a_panic_in_a_scope_frees_its_buffers() {
    with_pair(|a, to_b, b, to_a| {
        let (out, mut into) = (pattern(LONG, 1), [0u8; 8]);
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            a.scope(|scope| -> tagwire::Result<()> {
                std::mem::forget(scope.recv(to_b, 1, &mut into)?);
                scope.send(to_b, 1, &out[..])?;
                panic!("on purpose")
            })
        }));
        assert!(unwound.is_err());
        drop(out);
        // The send could not be cancelled, so its link is gone and the peer cannot read on.
        assert!(b.recv(to_a, 1, &mut vec![0u8; LONG][..]).is_err());
        assert_eq!(into, [0; 8]);
    });
}

#[test]
fn a_panic_in_a_handler_ends_the_blocking_call_that_ran_it() {
    with_pair(|a, to_b, b, to_a| {
        let mut into = 0u64;
        a.set_handler(1, |_, _| panic!("on purpose")).unwrap();
        b.progress();
        b.send_active(to_a, 1, &[], &[]).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| a.recv(to_b, 1, &mut into))).is_err());
        b.send(to_a, 1, &7u64).unwrap();
        let mut later = 0u64;
        a.run_for(Op::recv(to_b, 1, &mut later), Duration::from_secs(60))
            .unwrap();
        assert_eq!((into, later), (0, 7));
    });
}
