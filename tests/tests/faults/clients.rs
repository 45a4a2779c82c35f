//! A server whose clients come and go, and leave messages unread.

use tagwire::{Endpoint, Options, Peer, PeerEvent, SharedEndpoint};
use tagwire_tests::pattern;

use crate::heap;
use crate::process::{Launch, parameter};
use crate::rank::Rank;

on_every_device!(
    a_client_that_drops_its_endpoint_and_exits_is_heard,
    a_servers_memory_is_flat,
    #[ignore = "long"]
    a_servers_memory_is_flat_over_a_hundred_thousand_clients,
);

/// How many clients it takes for the tables and pools to reach their sizes.
const WARM_UP: usize = 100;
/// The server reports after this many, so that only a hang runs into its deadline.
const BATCH: usize = 500;
/// Pools of buffers, and what the devices remember of old links for a while.
const MOST_GROWTH: usize = 32 << 10;

fn a_client_that_drops_its_endpoint_and_exits_is_heard(device: &str) {
    const LEN: usize = 4 << 20;
    let client = || {
        let (rank, server) = Rank::pair();
        let endpoint = SharedEndpoint::new(rank.endpoint).unwrap();
        drop((endpoint.send(server, 1, pattern(LEN, 1)), endpoint));
        println!("dropped");
    };
    let server = || {
        let (mut rank, client) = Rank::pair();
        rank.serve();
        assert!(rank.recv_whole::<Vec<u8>>(client, 1).unwrap().1 == pattern(LEN, 1));
    };
    let launch = Launch::on(device).set("CLOSE_TIMEOUT", "100s");
    let [mut client, mut server] = launch.job([client, server]);
    client.expect("dropped");
    server.tell("go");
    server.finish();
    client.finish();
}

fn a_servers_memory_is_flat(device: &str) {
    serve(device, 1);
}

fn a_servers_memory_is_flat_over_a_hundred_thousand_clients(device: &str) {
    serve(device, 100_000 / BATCH);
}

/// The clients abort, and may say that they did.
fn serve(device: &str, batches: usize) {
    let server = Launch::on(device).with("BATCHES", batches).start(server);
    let (status, words) = server.end();
    assert!(status.success(), "{status}: {words}");
    assert_eq!(words.matches("served\n").count(), batches);
}

fn server() {
    let mut server = Options::new().open().unwrap();
    assert_eq!(server.next_event(), None);
    (0..WARM_UP).for_each(|_| serve_one(&mut server));
    let before = heap::live();
    for _ in 0..parameter::<usize>("BATCHES") {
        (0..BATCH).for_each(|_| serve_one(&mut server));
        println!("served");
    }
    let growth = heap::live().saturating_sub(before);
    assert!(growth <= MOST_GROWTH, "the heap grew by {growth} bytes");
}

fn serve_one(server: &mut Endpoint) {
    let (peer, mut events) = (visit(server), Vec::new());
    let has_gone = server.wait_until(None, |server| {
        events.extend(server.next_event());
        events.len() == 2
    });
    has_gone.unwrap();
    assert_eq!(events[0], PeerEvent::Connected(peer));
    assert!(events[1] != events[0] && events[1].peer() == peer);
    assert!(server.probe(peer, 7).unwrap().is_some());
    server.remove_peer(peer);
}

/// A client leaves a short and a long message behind, and does not read the server's answer.
fn visit(server: &mut Endpoint) -> Peer {
    static LONG: [u8; 1 << 20] = [0; _];
    let mut client = Options::new().open().unwrap();
    let to_server = client.add_peer(&server.address()).unwrap();
    for (tag, len) in [(7, 4000), (7, LONG.len()), (1, 0)] {
        drop(client.isend(to_server, tag, &LONG[..len]).unwrap());
    }
    while server.probe(None, 1).unwrap().is_none() {
        client.progress();
    }
    let peer = server.recv(None, 1, &mut ()).unwrap().source;
    drop(server.isend(peer, 2, &LONG[..]).unwrap());
    client.abort();
    peer
}
