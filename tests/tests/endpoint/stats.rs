//! The counts of an endpoint equal what its program did.

use tagwire::{Endpoint, Op, Peer, RegionOptions, Remote, Tally, Traffic};
use tagwire_tests::threads::{all_in_time, connected, in_time, loopback};

const LONG: usize = 1 << 20;
/// Lengths for the express, the inline and the queued way out, with how many there are of each.
const EAGER: [(usize, u64); 3] = [(8, 1000), (1000, 50), (6000, 10)];

fn tally(count: u64, bytes: usize) -> Tally {
    let bytes = bytes as u64;
    Tally { count, bytes }
}

fn total(endpoint: &mut Endpoint) -> Traffic {
    endpoint.stats().unwrap().total()
}

/// The only peer and the only device in use account for all of it.
fn all_with(endpoint: &mut Endpoint, peer: Peer, device: &str) -> Traffic {
    let stats = endpoint.stats().unwrap();
    let used = stats.devices.iter().find(|it| it.name == device).unwrap();
    let rows: Vec<_> = (stats.peers.iter())
        .map(|it| (it.peer, it.device, it.traffic))
        .collect();
    assert_eq!(rows, [(peer, device, used.traffic)]);
    assert_eq!(stats.total(), used.traffic);
    used.traffic
}

#[test]
fn messages_are_counted_by_protocol_and_outlast_their_link() {
    for device in ["shm", "tcp", "udp"] {
        let [(mut a, to_b), (mut b, to_a)] = connected(&loopback(device).set("EAGER_LIMIT", "8K"));
        let eager = total(&mut a).eager_sent + tally(1060, 8000 + 50_000 + 60_000);
        let sender = move || {
            for (len, count) in EAGER {
                (0..count).for_each(|_| a.send(to_b, 1, &vec![0u8; len][..]).unwrap());
            }
            a.send(to_b, 1, &vec![0u8; LONG][..]).unwrap();
            a.run(Op::send(to_b, 1, &0u32).synchronous()).unwrap();
            let sent = all_with(&mut a, to_b, device);
            assert_eq!(
                (sent.eager_sent, sent.rendezvous_sent),
                (eager, tally(2, LONG + 4))
            );
        };
        let receiver = move || {
            let mut buffer = vec![0u8; LONG];
            (0..1062).for_each(|_| _ = b.recv(to_a, 1, &mut buffer[..]).unwrap());
            b.recv(to_a, 2, &mut ()).unwrap_err();
            let got = all_with(&mut b, to_a, device);
            assert_eq!(
                (got.eager_received, got.rendezvous_received),
                (eager, tally(2, LONG + 4))
            );
            let offered_for_a_copy = got.single_copies + got.single_copies_refused;
            assert_eq!(offered_for_a_copy, u64::from(device == "shm"));
        };
        all_in_time(vec![Box::new(sender), Box::new(receiver)]);
    }
}

#[test]
fn only_a_message_that_precedes_its_receive_is_unexpected() {
    in_time(|| {
        let [(mut a, to_b), (mut b, to_a)] = connected(&loopback("shm"));
        let before = total(&mut b).unexpected;
        let awaited = b.irecv(to_a, 2, vec![0u8; 1]).unwrap();
        let sends = [1, 1, 1, 2].map(|tag| a.isend(to_b, tag, vec![0u8]).unwrap());
        while !b.test(&awaited) {
            _ = (a.progress(), b.progress());
        }
        sends.into_iter().for_each(|send| _ = a.wait(send).unwrap());
        assert_eq!(total(&mut b).unexpected - before, 3);
        assert_eq!(total(&mut a).credit_waits, 0);
    });
}

#[test]
fn waits_for_credit_and_resends_are_counted() {
    let options = loopback("udp")
        .set("UNEXPECTED_BUDGET", "1M")
        .set("DROP_PERCENT", 10);
    let [(mut a, to_b), (mut b, to_a)] = connected(&options);
    let sender = move || {
        let sends: Vec<_> = (0..300)
            .map(|_| a.isend(to_b, 1, vec![0u8; 1000]).unwrap())
            .collect();
        sends.into_iter().for_each(|send| _ = a.wait(send).unwrap());
        (0..200).for_each(|_| _ = a.run(Op::send(to_b, 1, &()).synchronous()).unwrap());
        let stats = a.stats().unwrap();
        assert_eq!(stats.total().sent().bytes, 300_002);
        assert!(stats.total().credit_waits > 0, "{stats:?}");
        let resends = |name| {
            stats
                .devices
                .iter()
                .find(|it| it.name == name)
                .unwrap()
                .resends
        };
        assert!(resends("udp") > 0 && resends("self") == 0, "{stats:?}");
        a.send(to_b, 2, &()).unwrap();
    };
    let receiver = move || {
        (0..500).for_each(|_| _ = b.recv(to_a, 1, &mut [0u8; 1000]).unwrap());
        b.recv(to_a, 2, &mut ()).unwrap();
    };
    all_in_time(vec![Box::new(sender), Box::new(receiver)]);
}

#[test]
fn puts_gets_and_atomics_are_counted() {
    let [(mut a, to_b), (mut b, to_a)] = connected(&loopback("tcp"));
    let region = b.allocate(4096, &RegionOptions::default()).unwrap();
    let at = Remote::new(region.key(), 0);
    let initiator = move || {
        (0..3).for_each(|_| a.put(to_b, at, &[0u8; 100]).unwrap());
        (0..2).for_each(|_| a.get(to_b, at, &mut [0u8; 50]).unwrap());
        a.fetch_add(to_b, at, 1u64).unwrap();
        let done = total(&mut a);
        let expected = (tally(3, 300), tally(2, 100), tally(1, 8));
        assert_eq!((done.puts, done.gets, done.atomics), expected);
        a.send(to_b, 1, &()).unwrap();
    };
    let target = move || drop((b.recv(to_a, 1, &mut ()).unwrap(), region));
    all_in_time(vec![Box::new(initiator), Box::new(target)]);
}
