//! The tcp device by itself, over real sockets on loopback.

#![cfg(target_os = "linux")]

mod host;

use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use host::{Host, until};
use tagwire_core::address::{RouteKind, Routes, Secret};
use tagwire_core::device::Link;
use tagwire_core::{Address, ErrorKind};
use tagwire_os_linux::Linux;
use tagwire_os_posix::readiness::PollSet;
use tagwire_os_posix::tcp::Kernel;

/// A kernel that offers nothing beyond POSIX.
struct Posix;

impl Kernel for Posix {
    type Readiness = PollSet;
}

/// Sends numbered messages until one is turned down, and returns those that were not.
fn fill(host: &mut Host, link: Link) -> Vec<u8> {
    let mut sent = Vec::new();
    for number in 0u32.. {
        let payload = vec![number as u8; number as usize * 37 % 4097];
        if !host.device.send(link, &number.to_le_bytes(), &payload) {
            break;
        }
        sent.extend(number.to_le_bytes().iter().chain(&payload));
    }
    assert!(!sent.is_empty());
    sent
}

/// The address of `host`, with other IP routes.
fn rerouted(host: &Host, last_octets: &[u8]) -> Address {
    let mut routes = Routes::default();
    routes.push(RouteKind::TCP, &host.port().to_be_bytes());
    for &octet in last_octets {
        routes.push(RouteKind::IP, &[127, 0, 0, octet]);
    }
    Address::new(host.address.id(), 1, *host.address.secret(), routes)
}

fn is_closed(mut outsider: &TcpStream) -> bool {
    outsider.set_nonblocking(true).unwrap();
    match outsider.read(&mut [0; 1]) {
        Ok(count) => count == 0,
        Err(cause) => cause.kind() != IoKind::WouldBlock,
    }
}

fn is_woken(host: &mut Host) -> bool {
    host.device.arm().unwrap();
    let mut entry = libc::pollfd {
        fd: host.device.descriptor().unwrap(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut entry, 1, 0) == 1 }
}

#[test]
fn a_link_that_was_long_busy_is_still_heard_after_a_sleep_or_a_lull() {
    let (mut sender, mut receiver) = (Host::new(), Host::new());
    let (link, _) = sender.link_to(&mut receiver);
    for sleeps in [true, false] {
        for count in 1..200 {
            assert!(sender.device.send(link, b"x", &[]));
            until(|| {
                receiver.device.poll(&mut receiver.log);
                receiver.log.bytes.len() == count
            });
        }
        match sleeps {
            true => assert!(!is_woken(&mut receiver)),
            false => (0..3).for_each(|_| receiver.step()),
        }
        assert!(sender.device.send(link, b"y", &[]));
        until(|| !sleeps || is_woken(&mut receiver));
        until(|| {
            receiver.step();
            receiver.log.bytes.ends_with(b"y")
        });
        receiver.log.bytes.clear();
    }
}

#[test]
fn what_send_accepts_arrives_without_another_call() {
    for mut sender in [Host::new(), Host::with::<Posix>(&[])] {
        let mut receiver = Host::new();
        let (link, _) = sender.link_to(&mut receiver);
        let sent = fill(&mut sender, link);
        until(|| {
            receiver.step();
            receiver.log.bytes.len() >= sent.len()
        });
        assert!(receiver.log.bytes == sent);
    }
}

#[test]
fn disconnecting_over_unread_bytes_loses_nothing() {
    for mut sender in [Host::new(), Host::with::<Posix>(&[])] {
        let mut receiver = Host::new();
        let (link, back) = sender.link_to(&mut receiver);
        let sent = fill(&mut sender, link);
        assert!(receiver.device.send(back, b"unread", &[]));
        sender.device.disconnect(link);
        assert!(receiver.device.send(back, b"too late", &[]));
        assert_eq!(receiver.failure(&mut sender).kind(), ErrorKind::PeerLost);
        assert!(receiver.log.bytes == sent);
    }
}

#[test]
fn a_full_link_is_not_drained_and_wakes_its_sender_when_it_has_room() {
    let (mut sender, mut receiver) = (Host::new(), Host::new());
    let (link, _) = sender.link_to(&mut receiver);
    let sent = fill(&mut sender, link);
    assert!(!sender.device.drained(link) && !is_woken(&mut sender));
    assert!((1..=sent.len()).contains(&sender.device.undelivered(link)));
    until(|| {
        receiver.step();
        receiver.log.bytes.len() == sent.len()
    });
    until(|| sender.device.drained(link) && is_woken(&mut sender));
    sender.step();
    assert!(!is_woken(&mut sender));
}

#[test]
fn a_lost_link_still_tells_how_much_it_had_not_delivered() {
    let (mut sender, mut victim) = (Host::new(), Host::new());
    let (link, _) = sender.link_to(&mut victim);
    let mut sent = 0;
    until(|| {
        let written = sender.device.write(link, &[&[7; 1 << 16]]);
        sent += written;
        written == 0
    });
    let waiting = sender.device.undelivered(link);
    assert!((1..=sent).contains(&waiting));
    victim.die();
    until(|| {
        sender.step();
        !sender.log.lost.is_empty()
    });
    assert!((1..=waiting).contains(&sender.device.undelivered(link)));
    assert!(sender.device.drained(link));
}

#[test]
fn a_payload_with_a_destination_is_read_straight_into_it() {
    let (mut sender, mut receiver) = (Host::new(), Host::new());
    let (link, _) = sender.link_to(&mut receiver);
    let payload: Vec<u8> = (0..50_000u32).map(|at| (at % 251) as u8).collect();
    receiver.log.expected = 40_000;
    let mut written = 0;
    until(|| {
        let (front, back) = payload[written..].split_at((payload.len() - written) / 2);
        written += sender.device.write(link, &[front, back]);
        receiver.step();
        receiver.log.bytes == payload
    });
    assert_eq!(receiver.log.placed, 40_000);
}

#[test]
fn the_route_that_reaches_the_right_peer_wins() {
    let (mut caller, mut callee) = (Host::new(), Host::new());
    let _silent = TcpListener::bind(("127.0.0.2", callee.port())).unwrap();
    let port = callee.port().to_string();
    let mut other = Host::with::<Linux>(&[
        ("TAGWIRE_INTERFACES", "127.0.0.3"),
        ("TAGWIRE_PORTS", &port),
    ]);
    caller.call(&rerouted(&callee, &[2, 3, 4, 1]));
    until(|| {
        for host in [&mut caller, &mut callee, &mut other] {
            host.step();
        }
        !caller.log.open.is_empty()
    });
    assert_eq!((callee.log.open.len(), other.log.open.len()), (1, 0));

    caller.call(&rerouted(&callee, &[3, 4]));
    let message = caller.failure(&mut other).to_string();
    let tried = format!(
        "tried 127.0.0.3:{port} (another endpoint answers there), 127.0.0.4:{port} (connection refused)"
    );
    assert!(message.ends_with(&tried), "{message}");
}

#[test]
fn another_secret_is_refused_by_name() {
    let (mut caller, mut callee) = (Host::new(), Host::new());
    caller.call(&callee.address.with_secret(Secret([1; 10])));
    assert!(
        caller
            .failure(&mut callee)
            .to_string()
            .contains("another job key")
    );
    assert!(callee.log.open.is_empty());
}

#[test]
fn unsigned_connections_are_bounded_and_never_evict_a_slow_peer() {
    let (mut slow, mut callee) = (Host::new(), Host::new());
    slow.call(&callee.address);
    slow.step();
    callee.step();
    let outsiders: Vec<_> = (0..100)
        .map(|number| {
            let mut outsider = TcpStream::connect(callee.socket_address()).unwrap();
            outsider
                .write_all(&[0x55; 200][..number % 3 * 100])
                .unwrap();
            callee.step();
            outsider
        })
        .collect();
    until(|| {
        callee.step();
        outsiders
            .iter()
            .filter(|outsider| !is_closed(outsider))
            .count()
            <= 16
    });
    // With its connection gone, the caller would need more than one step to send a proof.
    slow.step();
    until(|| {
        callee.step();
        callee.log.open.len() == 1
    });
}

#[test]
fn a_caller_that_is_hung_up_on_tries_again_and_then_gives_up() {
    let mut caller = Host::with::<Linux>(&[("TAGWIRE_TCP_RETRIES", "2")]);
    let callee = Host::new();
    let listener = TcpListener::bind(("127.0.0.2", callee.port())).unwrap();
    listener.set_nonblocking(true).unwrap();
    caller.call(&rerouted(&callee, &[2]));
    let mut calls = 0;
    until(|| {
        calls += listener.accept().into_iter().count();
        caller.step();
        !caller.log.lost.is_empty()
    });
    // On a busy machine an attempt may be late, which does not count against it.
    assert!((3..8).contains(&calls), "{calls}");
}

#[test]
fn writing_to_a_dead_peer_raises_no_signal_and_is_reported_once() {
    // Rust programs ignore SIGPIPE, but the C programs that load us do not.
    // SAFETY: no handler is involved.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let (mut survivor, mut victim) = (Host::new(), Host::new());
    let (link, back) = survivor.link_to(&mut victim);
    assert!(victim.device.send(back, b"last", b" words"));
    drop(victim);
    until(|| survivor.device.write(link, &[b"any", b"one?"]) == 0);
    for _ in 0..3 {
        survivor.step();
    }
    assert_eq!(
        (&survivor.log.bytes[..], survivor.log.lost.len()),
        (&b"last words"[..], 1)
    );
    assert!(!survivor.device.send(link, b"no", b"more"));
}
