//! Handlers, queues, counters, triggers, multi-receive buffers and the descriptor.

use std::sync::mpsc;
use std::time::Duration;

use tagwire::{Counter, Datatype, ErrorKind, Filter, Op, Operation, RegionOptions, Remote};

use crate::rig::{A_WHILE, Rig, pattern};

pub fn active_messages_are_answered(rig: &Rig) {
    const LENS: [usize; 5] = [0, 300_000, 8, 5000, 0];
    rig.pair(
        |a| {
            let (peer, (note, answers)) = (a.peer, mpsc::channel());
            a.set_handler(2, move |message, _| {
                note.send((
                    message.source(),
                    message.args().to_vec(),
                    message.payload().to_vec(),
                ))
                .unwrap()
            })
            .unwrap();
            for (turn, len) in (0..).zip(LENS) {
                a.send_active(peer, 1, &[turn, 10], &pattern(len, turn))
                    .unwrap();
            }
            assert_eq!(
                a.send_active(peer, 1, &[0; 17], &[]).unwrap_err().kind(),
                ErrorKind::Invalid
            );
            let mut heard = Vec::new();
            a.wait_until(None, |_| {
                heard.extend(answers.try_iter());
                heard.len() == LENS.len()
            })
            .unwrap();
            assert!(heard.into_iter().eq((0..).zip(LENS).map(|(turn, len)| (
                peer,
                vec![turn + 10],
                pattern(len, turn)
            ))));
        },
        |b| {
            b.progress_for_a_while();
            b.set_handler(1, |message, reply| {
                reply
                    .send(2, &[message.args().iter().sum()], message.payload())
                    .unwrap()
            })
            .unwrap();
            assert!(b.probe(None, Filter::any_tag()).unwrap().is_none());
        },
    );
}

pub fn queues_lose_nothing(rig: &Rig) {
    rig.pair(
        |a| {
            let (peer, mut queue, sent) = (a.peer, a.queue().unwrap(), Counter::new().unwrap());
            for turn in 0..500u64 {
                let op = Op::send(peer, 1, vec![turn; 1 + usize::from(turn == 77)]).counted(&sent);
                a.submit(&mut queue, turn, if turn == 9 { op } else { op.quiet() })
                    .unwrap();
            }
            a.submit(
                &mut queue,
                600,
                Op::put(peer, Remote::new(404, 0), vec![0])
                    .quiet()
                    .counted(&sent),
            )
            .unwrap();
            a.wait_until(None, |_| sent.value() == 500 && sent.errors() == 1)
                .unwrap();
            let mut heard: Vec<_> = std::iter::from_fn(|| a.next_entry(&mut queue).unwrap())
                .map(|entry| (entry.context, entry.result.err().map(|error| error.kind())))
                .collect();
            heard.sort_by_key(|entry| entry.0);
            assert_eq!(heard, [(9, None), (600, Some(ErrorKind::BadKey))]);
            assert!(queue.is_empty());
        },
        |b| {
            let (peer, mut queue, ended) = (b.peer, b.queue().unwrap(), Counter::new().unwrap());
            for turn in 0..501 {
                b.submit(
                    &mut queue,
                    turn,
                    Op::recv(None, 1, vec![0u64]).counted(&ended),
                )
                .unwrap();
            }
            assert_eq!(b.cancel_submitted(&queue, 500), Ok(1));
            b.wait_until(None, |_| ended.value() + ended.errors() == 501)
                .unwrap();
            assert_eq!(ended.errors(), 2);
            for _ in 0..501 {
                let entry = b.next_entry(&mut queue).unwrap().unwrap();
                match entry.context {
                    77 => assert_eq!(entry.result.unwrap_err().sent_len(), Some(16)),
                    500 => assert_eq!(entry.result.unwrap_err().kind(), ErrorKind::Cancelled),
                    turn => assert_eq!(
                        (entry.result.unwrap().source, entry.buffer),
                        (peer, vec![turn])
                    ),
                }
            }
            assert!(queue.is_empty());
        },
    );
}

pub fn triggers_wait_for_their_counter(rig: &Rig) {
    rig.pair(
        |a| {
            let (peer, at, steps) = (a.peer, Remote::new(1, 0), Counter::new().unwrap());
            let step = |op: Op<Vec<u64>>, after| op.after(&steps, after).counted(&steps);
            a.meet();
            let receive = a.start(step(Op::recv(peer, 2, vec![0]), 5)).unwrap();
            let send = a.start(step(Op::send(peer, 1, vec![3]), 4)).unwrap();
            let get = a.start(step(Op::get(peer, at, vec![0]), 3)).unwrap();
            let add = a
                .start(step(
                    Op::fetch(peer, at, Datatype::U64, Operation::Sum, vec![2]),
                    2,
                ))
                .unwrap();
            let put = a.start(step(Op::put(peer, at, vec![40]), 1)).unwrap();
            let never = a.start(step(Op::send(peer, 1, vec![9]), 99)).unwrap();
            assert!(!a.test_for(&put, A_WHILE) && steps.value() == 0);
            steps.add(1);
            assert_eq!(
                [receive, send, get, add, put].map(|request| a.wait(request).unwrap().1[0]),
                [4, 3, 42, 40, 40]
            );
            assert!(a.cancel(&never));
            assert_eq!((steps.value(), steps.errors()), (6, 1));
        },
        |b| {
            let (peer, written) = (b.peer, Counter::new().unwrap());
            let _region = b
                .allocate(8, &RegionOptions::default().key(1).counter(&written))
                .unwrap();
            let answer = b
                .start(Op::send(peer, 2, vec![4u64]).after(&written, 2))
                .unwrap();
            b.meet();
            b.recv(peer, 1, &mut 0u64).unwrap();
            b.wait(answer).unwrap();
        },
    );
}

pub fn multi_receive_is_released_once(rig: &Rig) {
    const LENS: [usize; 6] = [10, 90_000, 0, 30, 9900, 8];
    rig.pair(
        |a| {
            let peer = a.peer;
            let sends: Vec<_> = (0..)
                .zip(LENS)
                .map(|(tag, len)| a.isend(peer, tag, pattern(len, tag)).unwrap())
                .collect();
            sends
                .into_iter()
                .for_each(|request| drop(a.wait(request).unwrap()));
        },
        |b| {
            b.wait_until(None, |b| b.probe(None, 0).unwrap().is_some())
                .unwrap();
            let mut buffers = [(); 2].map(|()| {
                b.recv_many(None, Filter::any_tag(), vec![0; 100_000], 64)
                    .unwrap()
            });
            for (buffer, tags) in buffers.iter_mut().zip([0..5, 5..6]) {
                let mut heard = Vec::new();
                b.wait_until(None, |b| {
                    while let Some((status, bytes)) = b.next_message(buffer).unwrap() {
                        assert!(
                            bytes == pattern(LENS[status.tag.low() as usize], status.tag.low())
                        );
                        heard.push(status.tag.low());
                        assert_eq!(buffer.is_released(), heard.len() == 5);
                    }
                    heard.len() == tags.clone().count()
                })
                .unwrap();
                heard.sort();
                assert!(heard.into_iter().eq(tags));
            }
            let [mut full, mut open] = buffers;
            assert!(full.take_buffer().is_some() && open.take_buffer().is_none());
            assert!(!b.cancel_many(&full) && b.cancel_many(&open));
            assert_eq!(
                b.next_message(&mut open).unwrap_err().kind(),
                ErrorKind::Cancelled
            );
            assert!(open.is_released() && b.next_message(&mut open).unwrap().is_none());
        },
    );
}

pub fn the_descriptor_wakes_a_sleeper(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            a.meet();
            std::thread::sleep(A_WHILE);
            a.send(peer, 1, &pattern(100_000, 1)[..]).unwrap();
        },
        |b| {
            let (request, descriptor) = (
                b.irecv(None, 1, vec![0u8; 100_000]).unwrap(),
                b.descriptor().unwrap(),
            );
            b.meet();
            while !b.test(&request) {
                let limit = b.arm().min(Duration::from_secs(1000));
                tagwire_os_posix::wait::readable([descriptor], Some(limit)).unwrap();
            }
            assert!(b.wait(request).unwrap().1 == pattern(100_000, 1));
        },
    );
}

pub fn handlers_come_and_go(rig: &Rig) {
    const LONGEST: usize = 1 << 20;
    rig.pair(
        |a| {
            let peer = a.peer;
            let too_long = a.send_active(peer, 1, &[], &vec![0; LONGEST + 1]);
            assert_eq!(too_long.unwrap_err().kind(), ErrorKind::Invalid);
            a.send_active(peer, 404, &[], &pattern(100_000, 0)).unwrap();
            a.send_active(peer, u32::MAX, &[7; 16], &pattern(LONGEST, 1))
                .unwrap();
            a.meet();
            a.send_active(peer, u32::MAX, &[], &[]).unwrap();
        },
        |b| {
            let (note, heard) = mpsc::channel();
            let install = |b: &mut tagwire::Endpoint, name: &'static str| {
                let note = note.clone();
                b.set_handler(u32::MAX, move |message, _| {
                    note.send((name, message.args().to_vec(), message.payload().to_vec()))
                        .unwrap();
                })
                .unwrap();
            };
            let next = |b: &mut tagwire::Endpoint| {
                let mut message = None;
                b.wait_until(None, |_| {
                    message = heard.try_recv().ok();
                    message.is_some()
                })
                .unwrap();
                message.unwrap()
            };
            install(b, "first");
            assert!(next(b) == ("first", vec![7; 16], pattern(LONGEST, 1)));
            install(b, "second");
            b.meet();
            assert_eq!(next(b), ("second", vec![], vec![]));
        },
    );
}

pub fn triggers_fire_in_order(rig: &Rig) {
    rig.pair(
        |a| {
            let (peer, counter) = (a.peer, Counter::new().unwrap());
            counter.add_errors(100);
            let sends = [(3u8, 20), (1, 10), (5, 31), (4, 20), (2, 10)].map(|(turn, threshold)| {
                a.start(Op::send(peer, 1, vec![turn]).after(&counter, threshold))
                    .unwrap()
            });
            a.run(Op::send(peer, 1, &0u8).after(&counter, 0)).unwrap();
            counter.set(30);
            assert!(!a.test_for(&sends[2], A_WHILE));
            // No one wakes an endpoint for a counter that another thread moves.
            let mover = std::thread::spawn(move || {
                std::thread::sleep(A_WHILE);
                counter.add(1);
            });
            sends
                .into_iter()
                .for_each(|send| drop(a.wait(send).unwrap()));
            mover.join().unwrap();
        },
        |b| {
            for turn in 0..6 {
                let mut heard = 9u8;
                b.recv(None, 1, &mut heard).unwrap();
                assert_eq!(heard, turn);
            }
        },
    );
}

pub fn multi_receive_cuts_what_does_not_fit(rig: &Rig) {
    rig.pair(
        |a| {
            let peer = a.peer;
            a.meet();
            for len in [60, 70_000, 8] {
                a.send(peer, 1, &pattern(len, 1)[..]).unwrap();
            }
        },
        |b| {
            let peer = b.peer;
            drop(b.recv_many(peer, 1, vec![0; 100], 1).unwrap());
            let mut buffer = b.recv_many(peer, 1, vec![0; 100], 1).unwrap();
            b.meet();
            assert_eq!(b.recv(peer, 1, &mut 0u64).unwrap().len, 8);
            let mut lens = Vec::new();
            b.wait_until(None, |b| {
                while let Some(message) = b.next_message(&mut buffer).transpose() {
                    lens.push(message.map(|it| it.1.len()).map_err(|it| it.sent_len()));
                }
                buffer.is_released()
            })
            .unwrap();
            assert_eq!(lens, [Ok(60), Err(Some(70_000))]);
            assert_eq!(
                buffer.take_buffer().unwrap(),
                [pattern(60, 1), pattern(40, 1)].concat()
            );
        },
    );
}
