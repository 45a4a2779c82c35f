//! Calls that cross, and servers that come back.

use tagwire::raw::address::RouteKind;
use tagwire::{Address, Endpoint, ErrorKind, Filter, Op, Options, Peer};

use crate::process::{Launch, Process, amount, dismiss, has_line, introduce, listen, parameter};
use crate::rank::{Rank, assert_lost, is_modelled, progress_all};
use crate::system::descriptors;

on_every_device!(
    pairs_connect_at_the_same_instant,
    #[ignore = "long"]
    ten_thousand_pairs_connect_at_the_same_instant,
);

on_the_models!(pairs_connect_at_the_same_instant);

/// Each process has this many endpoints at a time, and each of them calls all of the other's.
const SIDE: usize = 10;

fn pairs_connect_at_the_same_instant(device: &str) {
    cross_calls(device, 200);
}

fn ten_thousand_pairs_connect_at_the_same_instant(device: &str) {
    cross_calls(device, amount(10_000, 2_000));
}

fn call_all_at_once() {
    let open = |_| Options::new().open().unwrap();
    let mut endpoints: Vec<Endpoint> = (0..SIDE).map(open).collect();
    let ours: Vec<_> = (endpoints.iter().map(|it| it.address().to_string())).collect();
    let before = descriptors().len();
    println!("{}", ours.join(" "));
    let mut pending = Vec::new();
    for address in listen().split(' ') {
        for (at, endpoint) in endpoints.iter_mut().enumerate() {
            let peer = endpoint.add_peer(&address.parse().unwrap()).unwrap();
            let (own, other) = (
                endpoint.address().id(),
                endpoint.peer_address(peer).unwrap(),
            );
            for tag in [1, 2] {
                let send = endpoint.start(Op::send(peer, tag, vec![own]).delivered());
                let receive = endpoint.irecv(peer, Filter::any_tag(), vec![0u64]);
                pending.push((at, send.unwrap(), None));
                pending.push((at, receive.unwrap(), Some((tag, other.id()))));
            }
        }
    }
    println!("called");
    listen();
    for (at, request, expected) in pending {
        progress_all(&mut endpoints, |all| all[at].is_done(&request));
        let (status, words) = endpoints[at].wait(request).unwrap();
        assert!(expected.is_none_or(|expected| expected == (status.tag.low(), words[0])));
    }
    // Of each pair's two calls, one is left.
    progress_all(&mut endpoints, |all| {
        is_modelled(&all[0]) || descriptors().len() <= before + SIDE * SIDE
    });
    println!("done");
    progress_all(&mut endpoints, |_| has_line());
    listen();
    endpoints.into_iter().for_each(Endpoint::abort);
}

/// In every other round no call is answered until all are made. In the rest, they race.
fn cross_calls(device: &str, pairs: usize) {
    let role = || (0..parameter("ROUNDS")).for_each(|_: usize| call_all_at_once());
    let rounds = pairs / (SIDE * SIDE);
    let launch = Launch::on(device).with("ROUNDS", rounds);
    let mut sides = [(); 2].map(|()| launch.start(role));
    for round in 0..rounds {
        let addresses: [String; 2] = sides.each_mut().map(|side| side.hear());
        for (side, others) in sides.iter_mut().zip(addresses.iter().rev()) {
            side.tell(others);
            if round % 2 == 1 {
                side.tell("go");
            }
        }
        sides.iter_mut().for_each(|side| side.expect("called"));
        if round % 2 == 0 {
            sides.iter_mut().for_each(|side| side.tell("go"));
        }
        sides.iter_mut().for_each(|side| side.expect("done"));
        sides.iter_mut().for_each(|side| side.tell("go"));
    }
    sides.into_iter().for_each(Process::finish);
}

#[test]
fn calls_that_cross_need_only_one_ring_on_each_side() {
    let role = || Rank::pair().0.leave();
    let tight = Launch::on("shm").set("SHM_MEMORY", "12K");
    for round in 0..30 {
        let other = [&tight, &Launch::on("shm")][round % 2].start(role);
        let mut ranks = [tight.start(role), other];
        introduce(&mut ranks);
        dismiss(ranks);
    }
}

#[test]
fn a_tcp_server_restarts_on_its_port() {
    restart_a_server("tcp", RouteKind::TCP);
}

#[test]
fn a_udp_server_restarts_on_its_port() {
    restart_a_server("udp", RouteKind::UDP);
}

/// The client makes no progress from before the kill until the successor is up.
fn restart_a_server(device: &str, kind: RouteKind) {
    const RESTARTS: usize = 3;
    let server = || {
        let mut rank = Rank::join();
        let client = rank.others()[0];
        rank.wait_until(None, |it| it.is_connected(client) == Ok(true))
            .unwrap();
        rank.converse(client).unwrap();
        assert_eq!(rank.probe(None, Filter::any_tag()), Ok(None));
        rank.leave();
    };
    let client = || {
        let mut rank = Rank::join();
        let mut earlier: Option<Peer> = None;
        for _ in 0..=RESTARTS {
            let server = rank.add_peer(&listen().parse().unwrap()).unwrap();
            if let Some(earlier) = earlier.replace(server) {
                assert_lost(rank.run(Op::send(earlier, 1, &0u64).delivered()));
                let error = rank.connect(earlier).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unreachable);
                assert!(error.to_string().contains("another endpoint"), "{error}");
            }
            rank.converse(server).unwrap();
            println!("served");
            rank.serve();
            println!("resting");
        }
        rank.leave();
    };
    let mut client = Launch::on(device).start(client);
    let caller: Address = client.hear();
    client.tell(caller);
    // Below the ports that the system hands out, so that none is taken during a restart.
    let mut ports = format!("{}-22999", 21_000 + std::process::id() % 1000);
    for _ in 0..=RESTARTS {
        let mut server = Launch::on(device).set("PORTS", &ports).start(server);
        let address: Address = server.hear();
        let port = address.routes().of(kind).next().unwrap();
        ports = u16::from_be_bytes([port[0], port[1]]).to_string();
        server.tell(format_args!("{address} {caller}"));
        client.tell(address);
        client.expect("served");
        server.expect("done");
        client.tell("rest");
        client.expect("resting");
        server.kill();
    }
    dismiss([client]);
}
