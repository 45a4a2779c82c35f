//! The shm device against its contract, on the real kernel and with no endpoint above it.

#![cfg(target_os = "linux")]

mod direct;
mod early;
mod permission;
mod rig;
mod variant;

use std::thread;

use rig::{Side, pair, pattern};
use tagwire_core::address::{Routes, Secret};
use tagwire_core::device::Device;
use tagwire_core::settings::Settings;
use tagwire_core::{Address, ErrorKind};
use tagwire_devices::shm::Shm;
use tagwire_os_linux::Linux;
use tagwire_os_posix::shm::Sockets;

#[test]
fn what_a_peer_wrote_arrives_before_its_end() {
    let (mut left, mut right) = (Side::new(&[]), Side::new(&[]));
    left.connect(&right.address).unwrap();
    right.run_until(|record| !record.links.is_empty());
    let bytes = pattern(20_000);
    assert_eq!(right.device.write(0, &[&bytes]), bytes.len());
    drop(right);
    left.run_until(|record| !record.lost.is_empty());
    assert_eq!(left.record.bytes, bytes);
    assert_eq!(left.record.lost[0].kind(), ErrorKind::PeerLost);
    assert!(!left.device.send(0, b"late", &[]));
    left.step();
    assert_eq!(left.record.lost.len(), 1);
}

#[test]
fn a_disconnect_is_told_from_a_death_even_on_a_full_ring_or_an_unseen_accept() {
    let (mut left, mut right) = pair();
    let sent = (0..).take_while(|_| left.device.send(0, b"x", &[])).count();
    left.device.disconnect(0);
    let link = left.connect(&right.address).unwrap();
    right.run_until(|record| record.links.len() == 2);
    left.device.disconnect(link);
    right.run_until(|record| record.lost.len() == 2);
    assert_eq!(right.record.bytes.len(), sent);
    assert!((right.record.lost.iter()).all(|error| error.kind() == ErrorKind::Closed));
}

#[test]
fn a_connection_that_cannot_succeed_says_why() {
    let (mut left, mut right) = (Side::new(&[]), Side::new(&[]));
    let (id, host, secret) = (
        right.address.id(),
        right.address.host(),
        *right.address.secret(),
    );
    let at = |id, host| Address::new(id, host, secret, Routes::default());
    for (remote, why) in [
        (at(!id, host), "does not listen"),
        (at(id, !host), "another host"),
    ] {
        let error = left.connect(&remote).unwrap_err();
        assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains(why));
    }
    left.connect(&right.address.with_secret(Secret::NONE))
        .unwrap();
    right.step();
    left.run_until(|record| !record.lost.is_empty());
    assert!(left.record.lost[0].to_string().contains("secret"));
    assert!(right.record.links.is_empty());

    left.connect(&at(id, 0)).unwrap();
    right.run_until(|record| !record.links.is_empty());
}

#[test]
fn rings_shrink_to_fit_the_budget_and_then_name_it() {
    let mut hub = Side::new(&[("TAGWIRE_SHM_MEMORY", "36K")]);
    let mut spoke = Side::new(&[]);
    let links = [(); 3].map(|()| hub.link_to(&mut spoke));
    let error = hub.connect(&spoke.address).unwrap_err();
    assert!(error.to_string().contains("TAGWIRE_SHM_MEMORY"));
    hub.device.disconnect(links[0].0);
    hub.connect(&spoke.address).unwrap();
}

#[test]
fn a_request_that_crosses_the_one_with_the_last_ring_is_not_refused_for_good() {
    let (mut tight, mut other) = (Side::new(&[("TAGWIRE_SHM_MEMORY", "12K")]), Side::new(&[]));
    let ours = tight.connect(&other.address).unwrap();
    other.connect(&tight.address).unwrap();
    tight.step();
    other.run_until(|record| !record.lost.is_empty() && !record.links.is_empty());
    assert_eq!(other.record.lost[0].kind(), ErrorKind::Crossed);
    tight.run_until(|record| record.links == [ours]);
}

#[test]
fn shared_memory_arrives_before_the_bytes_that_follow_it() {
    let (mut left, mut right) = pair();
    let memory = left.device.allocate(5000).unwrap();
    left.device.share(0, &*memory);
    assert!(left.device.send(0, b"after", &[]));
    while right.poll() {}
    let [(before, mapped)] = &right.record.mapped[..] else {
        panic!("one mapping");
    };
    assert_eq!((*before, &right.record.bytes[..]), (0, &b"after"[..]));
    // SAFETY: both map the same 5000 bytes, which nothing else uses.
    unsafe {
        memory.span().skip(4999).store(&[9]);
        assert_eq!(mapped.span().bytes()[4999], 9);
    }
    let error = left.device.allocate(usize::MAX / 2).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_sated_sink_gets_one_chunk_a_poll_from_each_peer_in_turn() {
    let mut hub = Side::new(&[]);
    let mut spokes = [b"a", b"b"].map(|name| (name, Side::new(&[])));
    for (_, spoke) in &mut spokes {
        spoke.link_to(&mut hub);
    }
    for (name, spoke) in &mut spokes {
        assert!(spoke.device.send(0, *name, &[]) && spoke.device.send(0, *name, &[]));
    }
    hub.record.sated = true;
    for count in 1..=4 {
        assert!(hub.poll());
        assert_eq!(hub.record.bytes.len(), count);
    }
    assert_eq!(hub.record.bytes, b"abab");
}

/// The bursts are long enough for the writer to fill the ring, and to stop fencing.
#[test]
fn no_wake_up_is_lost_when_both_sides_sleep_at_every_chance() {
    let bursts = (0..600).map(|round| if round % 4 == 0 { 1500 } else { round % 3 + 1 });
    let (mut left, mut right) = pair();
    let echoed = bursts.clone();
    let echo = thread::spawn(move || {
        for burst in echoed {
            while right.record.bytes.len() < burst {
                if !right.poll() {
                    right.doze();
                }
            }
            right.record.bytes.clear();
            assert!(right.device.send(0, b"!", &[]));
        }
        right
    });
    for (round, burst) in bursts.enumerate() {
        for _ in 0..burst {
            while !left.device.send(0, b"x", &[]) {
                left.doze();
            }
        }
        while left.record.bytes.len() <= round {
            left.doze();
        }
    }
    assert!(echo.join().unwrap().record.bytes.is_empty());
}

#[test]
#[allow(deprecated)]
fn the_safe_constructor_takes_only_a_fabric_that_vouches_for_its_memory() {
    let (settings, platform) = (Settings::default(), Side::new(&[]).platform);
    let stock = Shm::new(
        Sockets::<Linux>::new().unwrap(),
        &settings,
        platform.clone(),
    );
    assert_eq!(stock.unwrap().limits().direct, usize::MAX);
    let error = Shm::new(variant::Liar, &settings, platform).err().unwrap();
    assert!(error.to_string().contains("new_trusted"));
}
