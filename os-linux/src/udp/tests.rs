//! The lane, between sockets on loopback.

use std::time::{Duration, Instant};

use tagwire_core::datagram::Fault;

use super::*;

#[derive(Default)]
struct Log {
    packets: Vec<(u16, Vec<u8>)>,
    faults: Vec<Fault>,
}

impl Inbox<SocketAddr> for Log {
    fn packet(&mut self, from: SocketAddr, packet: Packet<'_>) {
        self.packets.push((from.port(), packet.head.to_vec()));
    }

    fn fault(&mut self, _: SocketAddr, fault: Fault, _: Option<&[u8]>) {
        self.faults.push(fault);
    }
}

fn socket() -> LinuxSocket {
    let bound = Bound::new(([127, 0, 0, 1], 0).into(), &Settings::default());
    LinuxSocket::new(bound.unwrap().unwrap(), true).unwrap()
}

fn send(from: &mut LinuxSocket, to: SocketAddr, bytes: &[u8]) {
    assert_eq!(from.send(to, &[Packet::whole(bytes)]), 1);
}

#[track_caller]
fn receive(socket: &mut LinuxSocket, count: usize) -> Log {
    let (mut log, deadline) = (Log::default(), Instant::now() + Duration::from_secs(30));
    while socket.receive(&mut log) || log.packets.len() + log.faults.len() < count {
        assert!(Instant::now() < deadline, "timed out");
    }
    log
}

/// Two sockets, of which the first has a lane to the second.
fn with_lane() -> (LinuxSocket, LinuxSocket) {
    let (mut a, mut b) = (socket(), socket());
    for _ in 0..lane::LEAD {
        assert!(a.lane.is_none());
        send(&mut a, b.bound.local, b"ping");
        receive(&mut b, 1);
        receive(&mut a, 0);
    }
    assert!(a.lane.is_some());
    (a, b)
}

#[test]
fn a_lane_changes_nothing_for_its_peer_or_for_others() {
    let ((mut a, mut b), mut c) = (with_lane(), socket());
    for other in [&mut b, &mut c] {
        send(&mut a, other.bound.local, b"out");
        assert_eq!(receive(other, 1).packets, [(a.port(), b"out".into())]);
        send(other, a.bound.local, b"in");
        assert_eq!(receive(&mut a, 1).packets, [(other.port(), b"in".into())]);
    }
    assert!(a.lane.is_some());
    let rival = unbound(a.bound.local).unwrap();
    rival.set_reuse_port(true).unwrap();
    assert!(rival.bind(&a.bound.local.into()).is_err());
}

#[test]
fn a_lane_ends_before_a_sleep_and_loses_nothing() {
    let (mut a, mut b) = with_lane();
    send(&mut b, a.bound.local, b"before");
    assert_eq!(a.arm(), None);
    send(&mut b, a.bound.local, b"after");
    let expected = ["before", "after"].map(|text| (b.port(), text.into()));
    assert_eq!(receive(&mut a, 2).packets, expected);
    assert!(a.lane.is_none() && a.arm().is_some());
}

#[test]
fn a_run_of_long_packets_arrives_cut_and_ends_the_lane() {
    let (mut a, mut b) = with_lane();
    let run = [Packet::whole(&[7; 1200]); 8];
    assert_eq!(b.send(a.bound.local, &run), 8);
    assert_eq!(
        receive(&mut a, 8).packets,
        vec![(b.port(), vec![7; 1200]); 8]
    );
    assert!(a.lane.is_none());
}

#[test]
fn the_death_of_a_lanes_peer_is_reported() {
    let (mut a, b) = with_lane();
    let place = b.bound.local;
    drop(b);
    send(&mut a, place, b"lost with the lane");
    send(&mut a, place, b"sent again");
    assert_eq!(receive(&mut a, 1).faults, [Fault::Gone]);
}
