//! Queues and counters, several at a time and over a long life.

use std::time::Duration;

use tagwire::{Counter, Endpoint, ErrorKind, Op, RegionOptions, Remote};
use tagwire_tests::threads::{connected, in_time, loopback};

#[test]
fn one_wait_serves_several_queues_and_counters() {
    in_time(|| {
        let [(mut a, to_b), (mut b, _)] = connected(&loopback("tcp"));
        let (counter, mut queues) = (
            Counter::new().unwrap(),
            [(); 2].map(|()| b.queue().unwrap()),
        );
        let region = b
            .allocate(8, &RegionOptions::default().counter(&counter))
            .unwrap();
        for (tag, queue) in (0..).zip(&mut queues) {
            b.submit(queue, tag, Op::recv(None, tag, vec![0u8]))
                .unwrap();
        }
        let mut next = |timeout| {
            let mut news = None;
            let has_news = |b: &mut Endpoint| {
                let entry = queues.iter_mut().find_map(|it| b.next_entry(it).unwrap());
                news = entry.map(|it| it.context);
                news.is_some() || counter.value() > 0
            };
            let waited = b.wait_until(timeout, has_news);
            waited.map(|()| news).map_err(|error| error.kind())
        };
        assert_eq!(
            next(Some(Duration::from_millis(5))),
            Err(ErrorKind::TimedOut)
        );
        for tag in [1, 0] {
            a.send(to_b, tag, &0u8).unwrap();
            assert_eq!(next(None), Ok(Some(tag)));
        }
        a.inject_put(to_b, Remote::new(region.key(), 0), &1u8)
            .unwrap();
        assert_eq!(next(None), Ok(None));
        a.abort();
    });
}

#[test]
fn quiet_operations_need_no_one_to_read_their_queue() {
    in_time(|| {
        let mut endpoint = loopback("self").set("MAX_OPERATIONS", 16).open().unwrap();
        let me = endpoint.add_peer(&endpoint.address()).unwrap();
        let region = endpoint.allocate(8, &RegionOptions::default()).unwrap();
        let (mut queue, ended) = (endpoint.queue().unwrap(), Counter::new().unwrap());
        for turn in 1..100 {
            let put = Op::put(me, Remote::new(region.key(), 0), vec![turn]);
            endpoint
                .submit(&mut queue, turn, put.quiet().counted(&ended))
                .unwrap();
            endpoint
                .wait_until(None, |_| ended.value() + ended.errors() == turn)
                .unwrap();
            assert_eq!(ended.errors(), 0);
        }
    });
}

#[test]
fn a_trigger_that_outlives_its_peer_fails_when_it_fires() {
    in_time(|| {
        let [(mut a, to_b), (b, _)] = connected(&loopback("shm"));
        let counter = Counter::new().unwrap();
        let held = a
            .start(
                Op::send(to_b, 1, vec![0u8])
                    .after(&counter, 1)
                    .counted(&counter),
            )
            .unwrap();
        b.abort();
        a.wait_until(None, |a| a.is_connected(to_b).is_err())
            .unwrap();
        counter.add(1);
        assert_eq!(a.wait(held).unwrap_err().error.kind(), ErrorKind::Closed);
        assert_eq!((counter.value(), counter.errors()), (1, 1));
    });
}

#[test]
fn a_receiver_that_never_waits_still_serves_its_other_work() {
    const BACKLOG: u64 = 300;
    in_time(|| {
        let [(mut a, to_b), (mut b, to_a)] = connected(&loopback("shm"));
        for number in 0..BACKLOG {
            while !a.inject(to_b, 1, &number).unwrap() {
                a.progress();
            }
        }
        let counter = Counter::new().unwrap();
        let held = Op::send(to_a, 2, vec![0u8]).after(&counter, 1);
        let held = b.start(held).unwrap();
        counter.add(1);
        for expected in 0..BACKLOG {
            let mut number = 0u64;
            b.recv(to_a, 1, &mut number).unwrap();
            assert_eq!(number, expected);
        }
        assert!(b.is_done(&held));
        a.abort();
    });
}
