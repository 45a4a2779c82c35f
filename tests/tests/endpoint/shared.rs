//! One endpoint for several threads and tasks.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use tagwire::{ErrorKind, Peer, ProgressThread, RegionOptions, Remote, SharedEndpoint};
use tagwire_tests::pattern;
use tagwire_tests::threads::{connected, in_time, loopback};

fn shared_pair(device: &str) -> [(SharedEndpoint, Peer); 2] {
    connected(&loopback(device))
        .map(|(endpoint, peer)| (SharedEndpoint::new(endpoint).unwrap(), peer))
}

#[test]
fn tokio_tasks_talk_over_one_endpoint_each() {
    in_time(|| {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .enable_time()
            .build()
            .unwrap();
        for device in ["shm", "tcp"] {
            let [(client, server_peer), (server, _)] = shared_pair(device);
            let talks = (0..16u64).flat_map(|tag| {
                let (client, server, len) = (client.clone(), server.clone(), 1usize << (tag + 2));
                let ask = runtime.spawn(async move {
                    for turn in 0..10 {
                        let answer = client.recv(server_peer, tag, vec![0u8; len]);
                        client
                            .send(server_peer, tag, pattern(len, turn))
                            .await
                            .unwrap();
                        assert!(answer.await.unwrap().1 == pattern(len, turn));
                    }
                });
                let echo = runtime.spawn(async move {
                    for _ in 0..10 {
                        let (status, bytes) = server.recv(None, tag, vec![0u8; len]).await.unwrap();
                        server.send(status.source, tag, bytes).await.unwrap();
                    }
                });
                [ask, echo]
            });
            talks
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|talk| runtime.block_on(talk).unwrap());
            runtime.block_on(async {
                let abandoned = tokio::time::timeout(
                    Duration::from_millis(5),
                    server.recv(None, 99, vec![0u8]),
                );
                assert!(abandoned.await.is_err());
                client.send(server_peer, 99, vec![7u8]).await.unwrap();
                assert_eq!(server.recv(None, 99, vec![0u8]).await.unwrap().1, [7]);
            });
        }
    });
}

#[test]
fn any_executor_will_do() {
    struct Unpark(thread::Thread, AtomicBool);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.1.store(true, Ordering::SeqCst);
            self.0.unpark();
        }
    }
    in_time(|| {
        let [(a, to_b), (b, _)] = shared_pair("shm");
        let signal = Arc::new(Unpark(thread::current(), AtomicBool::new(false)));
        let waker = Waker::from(signal.clone());
        let mut receive = pin!(b.recv(None, 1, vec![0u8]));
        assert!(
            receive
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        thread::sleep(Duration::from_millis(10));
        assert!(
            !signal.1.load(Ordering::SeqCst),
            "a task is woken only for its own operation"
        );
        a.send(to_b, 1, vec![5u8]).wait().unwrap();
        while !signal.1.load(Ordering::SeqCst) {
            thread::park();
        }
        assert!(
            matches!(receive.poll(&mut Context::from_waker(&waker)), Poll::Ready(Ok((_, bytes))) if bytes == [5])
        );
    });
}

#[test]
fn no_thread_is_starved_by_one_that_waits_or_spins() {
    in_time(|| {
        let ([(a, to_b), (b, to_a)], done) = (shared_pair("shm"), AtomicBool::new(false));
        thread::scope(|threads| {
            let waiter = threads.spawn(|| a.recv(None, 99, vec![0u8]).wait());
            threads.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    a.with(|a| a.progress());
                }
            });
            let talk = |endpoint: &SharedEndpoint, peer, tag: u64| {
                for turn in 0..50u64 {
                    let answer = endpoint.recv(peer, tag, vec![0u64]);
                    endpoint.send(peer, tag, vec![turn]).wait().unwrap();
                    assert_eq!(answer.wait().unwrap().1, [turn]);
                }
            };
            let sides = (0..3).flat_map(|tag| [(&a, to_b, tag), (&b, to_a, tag)]);
            let talks: Vec<_> = sides
                .map(|(endpoint, peer, tag)| threads.spawn(move || talk(endpoint, peer, tag)))
                .collect();
            talks.into_iter().for_each(|talk| talk.join().unwrap());
            done.store(true, Ordering::Relaxed);
            b.send(to_a, 99, vec![1u8]).wait().unwrap();
            assert_eq!(waiter.join().unwrap().unwrap().1, [1]);
        });
        assert_eq!(
            a.wait_until(Some(Duration::from_millis(2)), |_| false)
                .unwrap_err()
                .kind(),
            ErrorKind::TimedOut
        );
        a.into_endpoint().ok().unwrap().close().unwrap();
    });
}

#[test]
fn a_progress_thread_serves_while_the_target_computes() {
    in_time(|| {
        let [(mut a, to_b), (mut b, _)] = connected(&loopback("tcp"));
        let region = b
            .register(vec![vec![0; 8]], &RegionOptions::default())
            .unwrap();
        let (target, at) = (
            SharedEndpoint::new(b).unwrap(),
            Remote::new(region.key(), 0),
        );
        let cpus = tagwire::raw::affinity::allowed_cpus().unwrap();
        let threads = [
            ProgressThread::default().cpus([cpus[0]]),
            ProgressThread::default().interval(Duration::from_millis(1)),
        ];
        for (before, thread) in (0u64..).zip(threads) {
            target.progress_in_background(thread).unwrap();
            assert_eq!(a.fetch_add(to_b, at, 1), Ok(before));
        }
        let nowhere = ProgressThread::default().cpus([8000]);
        assert_eq!(
            target.progress_in_background(nowhere).unwrap_err().kind(),
            ErrorKind::Invalid
        );
        assert_eq!(a.fetch_add(to_b, at, 1u64), Ok(2));
        assert_eq!(tagwire::raw::affinity::allowed_cpus().unwrap(), cpus);
    });
}

#[test]
fn the_first_poll_leaves_a_parking_executor_its_token() {
    in_time(|| {
        let shared = SharedEndpoint::new(loopback("self").open().unwrap()).unwrap();
        let mut receive = pin!(shared.recv(None, 1, vec![0u8]));
        thread::current().unpark();
        let mut task = Context::from_waker(Waker::noop());
        assert!(receive.as_mut().poll(&mut task).is_pending());
        shared
            .progress_in_background(ProgressThread::default())
            .unwrap();
        thread::park();
    });
}

#[test]
fn sleeping_threads_follow_a_restart() {
    in_time(|| {
        let options = loopback("tcp");
        let [(a, to_b), (b, _)] = shared_pair("tcp");
        a.progress_in_background(ProgressThread::default()).unwrap();
        for round in 0..5u8 {
            thread::scope(|threads| {
                let b = &b;
                let receive = |tag| threads.spawn(move || b.recv(None, tag, vec![0u8]).wait());
                let sleepers = [1, 2, 3].map(receive);
                thread::sleep(Duration::from_millis(20));
                let address = b.with(|b| {
                    b.pause(Duration::from_secs(60)).unwrap();
                    b.restart(|| options.open_devices()).unwrap();
                    b.resume();
                    b.address()
                });
                assert_eq!(a.with(|a| a.add_peer(&address)), Ok(to_b));
                thread::sleep(Duration::from_millis(20));
                for (tag, sleeper) in (1..).zip(sleepers) {
                    a.send(to_b, tag, vec![round]).wait().unwrap();
                    assert_eq!(sleeper.join().unwrap().unwrap().1, [round]);
                }
            });
        }
    });
}
