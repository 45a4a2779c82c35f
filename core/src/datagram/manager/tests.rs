use alloc::string::ToString;
use alloc::vec::Vec;

use super::*;
use crate::address::Routes;
use crate::golden::assert_bytes;
use crate::handshake::Refusal;
use crate::{ErrorKind, JobKey};

const NOW: Instant = Instant(0);
const NONCE: u64 = 0x1234_5678_9abc_def0;

/// A route is the id of the endpoint that it leads to.
type Side = Manager<u64>;

fn address(id: u64) -> Address {
    Address::new(id, 0, JobKey([1; 16]).secret_of(id), Routes::default())
}

fn side(id: u64, terms: u64) -> Side {
    let mut manager = Manager::new(&Settings::default(), terms, 0).unwrap();
    manager.bind(&address(id)).unwrap();
    manager
}

fn calling(remote: &Address) -> (Side, Link) {
    let mut caller = side(1, 0);
    let link = caller.connect(NOW, 1, remote, &[2], NONCE, b"ping");
    (caller, link.unwrap())
}

fn sent(from: &mut Side) -> Vec<Bytes> {
    core::iter::from_fn(|| Some(from.next_transmit()?.bytes)).collect()
}

/// Carries packets both ways until none is left, and returns the caller's.
fn exchange(caller: &mut Side, callee: &mut Side) -> Vec<Bytes> {
    let mut calls = Vec::new();
    while !caller.outbox.is_empty() || !callee.outbox.is_empty() {
        for bytes in sent(caller) {
            callee.receive(NOW, 1, &bytes);
            calls.push(bytes);
        }
        for bytes in sent(callee) {
            caller.receive(NOW, 2, &bytes);
        }
    }
    calls
}

fn requested(callee: &mut Side) -> Link {
    match callee.next_event() {
        Some(Event::Requested { link, .. }) => link,
        other => panic!("{other:?}"),
    }
}

fn loss(side: &mut Side) -> Error {
    match side.next_event() {
        Some(Event::Lost { error, .. }) => error,
        other => panic!("{other:?}"),
    }
}

#[test]
fn both_sides_get_the_private_data_and_one_key() {
    let ((mut caller, _), mut callee) = (calling(&address(2)), side(2, 0));
    exchange(&mut caller, &mut callee);
    let Some(Event::Requested {
        link, private, key, ..
    }) = callee.next_event()
    else {
        panic!("no request");
    };
    assert_eq!(private, b"ping");
    callee.accept(NOW, link, &[9; MAX_PRIVATE]).unwrap();
    assert!(callee.next_event().is_none());
    exchange(&mut caller, &mut callee);
    assert!(matches!(
        caller.next_event(),
        Some(Event::Accepted { private, key: same, .. }) if private == [9; 64] && same == key
    ));
    assert!(matches!(
        callee.next_event(),
        Some(Event::Acknowledged { .. })
    ));
    assert!(!caller.needs_progress(NOW + Duration::from_millis(1)));
}

#[test]
fn a_lost_acceptance_is_repeated() {
    let ((mut caller, _), mut callee) = (calling(&address(2)), side(2, 0));
    exchange(&mut caller, &mut callee);
    let link = requested(&mut callee);
    callee.accept(NOW, link, &[]).unwrap();
    sent(&mut callee);
    caller.advance(caller.deadline());
    exchange(&mut caller, &mut callee);
    assert!(matches!(caller.next_event(), Some(Event::Accepted { .. })));
}

#[test]
fn repeats_back_off() {
    let (mut caller, _) = calling(&address(2));
    let times: [_; 12] = core::array::from_fn(|_| {
        assert_eq!(sent(&mut caller).len(), 1);
        let due = caller.deadline();
        assert!(caller.needs_progress(due) && !caller.needs_progress(Instant(due.0 - 1)));
        caller.advance(due);
        (due - NOW).as_millis()
    });
    assert_eq!(
        times,
        [4, 12, 28, 60, 124, 252, 508, 1020, 2044, 4092, 8092, 12092]
    );
}

#[test]
fn refusals_name_their_reason_and_leave_no_state() {
    let stranger = address(2).with_secret(JobKey([2; 16]).secret_of(2));
    for (remote, terms, reason) in [
        (stranger, 0, "job key"),
        (address(3), 0, "another endpoint"),
        (address(2), 1, "sizes"),
    ] {
        let ((mut caller, _), mut callee) = (calling(&remote), side(2, terms));
        exchange(&mut caller, &mut callee);
        assert!(loss(&mut caller).to_string().contains(reason), "{reason}");
        assert!(callee.connections.is_empty() && callee.next_event().is_none());
    }
}

#[test]
fn the_secret_is_never_sent_and_a_request_leaves_no_state() {
    let ((mut caller, _), mut callee) = (calling(&address(2)), side(2, 0));
    let request = sent(&mut caller).remove(0);
    callee.receive(NOW, 1, &request);
    assert!(callee.connections.is_empty());
    let mut calls = exchange(&mut caller, &mut callee);
    calls.push(request);
    for secret in [1, 2].map(|id| address(id).secret().0) {
        assert!(calls.concat().windows(10).all(|bytes| bytes != secret));
    }
}

#[test]
fn altered_private_data_is_dropped() {
    let ((mut caller, _), mut callee) = (calling(&address(2)), side(2, 0));
    let mut proof = exchange(&mut caller, &mut side(2, 0)).pop().unwrap();
    proof[Greeting::LEN] ^= 1;
    callee.receive(NOW, 1, &proof);
    assert!(callee.next_event().is_none());
    proof[Greeting::LEN] ^= 1;
    callee.receive(NOW, 1, &proof);
    requested(&mut callee);
}

#[test]
fn a_copy_of_a_proof_never_opens_a_connection_again() {
    let ((mut caller, _), mut callee) = (calling(&address(2)), side(2, 0));
    let proof = exchange(&mut caller, &mut callee).pop().unwrap();
    let link = requested(&mut callee);
    callee.refuse(NOW, link, Refusal::Crossed);
    exchange(&mut caller, &mut callee);
    assert_eq!(loss(&mut caller).kind(), ErrorKind::Crossed);
    for seconds in 0..300 {
        let now = NOW + Duration::from_secs(seconds);
        callee.advance(now);
        callee.receive(now, 1, &proof);
        sent(&mut callee);
        assert!(callee.next_event().is_none(), "after {seconds} s");
    }
    assert_eq!(callee.deadline(), Instant::NEVER, "the note is still kept");
}

#[test]
fn departed_clients_do_not_slow_the_probes_of_the_others() {
    let mut server = side(2, 0);
    let interval = server.probe_interval();
    for number in 1..=10_000 {
        let mut client = side(1, 0);
        let link = client.connect(NOW, 1, &address(2), &[2], number << 8, b"");
        exchange(&mut client, &mut server);
        let accepted = requested(&mut server);
        server.accept(NOW, accepted, &[]).unwrap();
        client.disconnect(NOW, link.unwrap());
        exchange(&mut client, &mut server);
        assert_eq!(loss(&mut server).kind(), ErrorKind::Closed);
        server.disconnect(NOW, accepted);
    }
    assert_eq!(
        (server.probe_interval(), server.connections.bound()),
        (interval, 1)
    );
    server.advance(NOW + Duration::from_secs(140));
    assert_eq!(server.deadline(), Instant::NEVER, "notes are still kept");
}

#[test]
fn an_endpoint_that_seldom_runs_probes_a_few_peers_at_a_time_and_each_in_turn() {
    const PEERS: usize = 10 * PROBES_AT_ONCE;
    let (mut caller, mut callee) = (side(1, 0), side(2, 0));
    for number in 1..=PEERS as u64 {
        let link = caller.connect(NOW, 1, &address(2), &[2], number << 8, b"");
        exchange(&mut caller, &mut callee);
        let accepted = requested(&mut callee);
        callee.accept(NOW, accepted, &[]).unwrap();
        exchange(&mut caller, &mut callee);
        assert!(link.is_ok() && callee.next_event().is_some());
    }
    let mut probes = alloc::collections::BTreeSet::new();
    for seconds in 1..=10 {
        caller.advance(NOW + Duration::from_secs(seconds));
        probes.extend(sent(&mut caller));
        assert_eq!(probes.len(), seconds as usize * PROBES_AT_ONCE);
    }
}

#[test]
fn a_call_outlasts_a_short_outage_but_not_a_long_one() {
    for (outage, survives) in [(999, true), (5000, false)] {
        let ((mut caller, _), mut callee) = (calling(&address(2)), side(2, 0));
        let mut now = NOW;
        while now < NOW + Duration::from_millis(outage) && !sent(&mut caller).is_empty() {
            caller.fault(now, 2, Fault::Unreachable, None);
            now = caller.deadline();
            caller.advance(now);
        }
        exchange(&mut caller, &mut callee);
        assert_eq!(callee.next_event().is_some(), survives);
        if !survives {
            assert_eq!(loss(&mut caller).to_string(), "tried 2 (unreachable)");
        }
    }
}

#[test]
fn a_caller_that_gives_up_tells_the_callee() {
    let ((mut caller, link), mut callee) = (calling(&address(2)), side(2, 0));
    exchange(&mut caller, &mut callee);
    let waiting = requested(&mut callee);
    caller.disconnect(NOW, link);
    exchange(&mut caller, &mut callee);
    assert_eq!(loss(&mut callee).kind(), ErrorKind::Closed);
    assert!(callee.accept(NOW, waiting, &[]).is_err());
    assert!(caller.connections.is_empty());
}

#[test]
#[allow(deprecated)]
fn one_manager_serves_a_set_of_endpoints_with_consecutive_ids() {
    let mut callee = side(2, 0);
    let ids = callee.reserve_ids(4);
    assert_eq!((ids.clone(), callee.reserve_ids(2)), (3..7, 7..9));
    ids.for_each(|id| callee.bind(&address(id)).unwrap());
    assert!(callee.bind(&address(5)).is_err());
    exchange(&mut calling(&address(5)).0, &mut callee);
    assert!(matches!(
        callee.next_event(),
        Some(Event::Requested { callee: 5, .. })
    ));

    callee.unbind(6);
    let (mut caller, _) = calling(&address(6));
    exchange(&mut caller, &mut callee);
    assert_eq!(loss(&mut caller).kind(), ErrorKind::Unreachable);
}

#[test]
fn too_much_private_data_is_an_error() {
    let outcome = side(1, 0).connect(NOW, 1, &address(2), &[2], NONCE, &[0; MAX_PRIVATE + 1]);
    assert!(outcome.unwrap_err().to_string().contains("65 bytes"));
}

/// A greeting from endpoint 1 to endpoint 2, on terms 1.
fn greeting(step: &str, challenge: &str, signature: &str) -> alloc::string::String {
    let caller = alloc::format!("01 0100000000000000 {}", "00".repeat(47));
    alloc::format!(
        "74616777 0100 {step} f0debc9a78563412 {challenge} 0200000000000000 0100000000000000
         {caller} {signature}"
    )
}

#[test]
fn golden_connection() {
    assert_bytes(&address(2).secret().0, "165e620662d3d7931cae");
    let (mut caller, mut callee) = (side(1, 1), side(2, 1));
    let link = caller.connect(NOW, 1, &address(2), &[2], NONCE, b"ping");
    let carry = |from: &mut Side, to: &mut Side, route, sample: &str| {
        let bytes = sent(from).concat();
        assert_bytes(&bytes, sample);
        to.receive(NOW, route, &bytes);
    };
    let (none, asked) = ("0000000000000000", "4f76294c020bc57a");
    let request = greeting("01 00", none, "a44f4d21e16bc2ef879ab2e66496644d");
    carry(&mut caller, &mut callee, 1, &request);
    let challenge = greeting("02 00", asked, "a4d9c0866f1935eb0bae0c3b9b7f96d4");
    carry(&mut callee, &mut caller, 2, &challenge);
    let proof = greeting("03 00", asked, "fcc9fa3bbd355cee61c0a045a31062b7")
        + "70696e67 31de227ce13311de1887ced4b64451d1";
    carry(&mut caller, &mut callee, 1, &proof);
    let answered = requested(&mut callee);
    callee.accept(NOW, answered, b"pong").unwrap();
    let acceptance = greeting("04 00", asked, "aafe3c72ff7dbc879da38c27f2a26090")
        + "706f6e67 bb071690e6dc4afbd3c7d9d399973fe1";
    carry(&mut callee, &mut caller, 2, &acceptance);
    let Some(Event::Accepted { key, .. }) = caller.next_event() else {
        panic!("not accepted");
    };
    assert_bytes(&key, "0d245925a1fc6fec13bc66b8423a8112");

    let notice = |start| alloc::format!("{start} 000000000000 f0debc9a78563412");
    carry(&mut caller, &mut callee, 1, &notice("02 01"));
    callee.advance(NOW + Duration::from_secs(1));
    carry(&mut callee, &mut caller, 2, &notice("01 00"));
    carry(&mut caller, &mut callee, 1, &notice("02 01"));
    caller.disconnect(NOW, link.unwrap());
    carry(&mut caller, &mut callee, 1, &notice("04 01"));
    carry(&mut callee, &mut caller, 2, &notice("03 00"));
}

#[test]
fn golden_refusals() {
    use Refusal::*;
    let request = Greeting::request(&address(1), &address(2), NONCE, 1);
    let all = [
        Version,
        WrongEndpoint,
        WrongSecret,
        Crossed,
        Closing,
        Exhausted,
        Sizes,
        OutOfMemory,
        NoRing,
    ];
    for (refusal, code) in all.into_iter().zip(1..) {
        let step = alloc::format!("05 {code:02x}");
        let sample = greeting(&step, &"00".repeat(8), &"00".repeat(16));
        assert_bytes(&message::plain(&request.refuse(refusal)), &sample);
    }
}
