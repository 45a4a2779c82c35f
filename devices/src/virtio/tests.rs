use alloc::collections::VecDeque;
use alloc::vec::Vec;
use alloc::{string::ToString, vec};
use core::net::{Ipv4Addr, SocketAddr};
use core::time::Duration;
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use smoltcp::wire::{EthernetAddress, Icmpv4Packet, Ipv4Cidr};
use tagwire_core::Instant;
use tagwire_core::datagram::{Fault, Inbox, Packet};
use tagwire_core::settings::Settings;

use super::socket::{Card, CardSocket};
use super::station::Station;
use super::{ADDRESS, GATEWAY, gateway, subnet};
use crate::udp::Socket;

const PORT: u16 = 7000;
/// Where an ICMP message or a UDP header starts in a frame.
const AFTER_IP: usize = 34;

type Wire = Arc<Mutex<VecDeque<Vec<u8>>>>;

struct Plug {
    incoming: Wire,
    outgoing: Wire,
}

impl Card for Plug {
    const DEPTH: usize = 64;

    fn mac(&self) -> EthernetAddress {
        unreachable!("each station is given its own")
    }

    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut frame = vec![0xcc; len];
        fill(&mut frame);
        self.outgoing.lock().unwrap().push_back(frame);
        true
    }

    fn receive<R>(&mut self, take: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let frame = self.incoming.lock().unwrap().pop_front()?;
        Some(take(&frame))
    }

    fn has_frames(&self) -> bool {
        !self.incoming.lock().unwrap().is_empty()
    }
}

#[derive(Debug, Default, PartialEq)]
struct News {
    packets: Vec<(SocketAddr, Vec<u8>)>,
    faults: Vec<(SocketAddr, Fault)>,
}

impl Inbox<SocketAddr> for News {
    fn packet(&mut self, from: SocketAddr, packet: Packet<'_>) {
        self.packets.push((from, packet.head.to_vec()));
    }

    fn fault(&mut self, to: SocketAddr, fault: Fault, _: Option<&[u8]>) {
        self.faults.push((to, fault));
    }
}

struct Node {
    socket: CardSocket<Plug>,
    incoming: Wire,
}

impl Node {
    fn send(&mut self, to: SocketAddr) {
        assert_eq!(self.socket.send(to, &[Packet::whole(b"payload")]), 1);
    }

    fn news(&mut self) -> News {
        let mut news = News::default();
        self.socket.receive(&mut news);
        news
    }

    fn next_frame(&self) -> Vec<u8> {
        self.incoming.lock().unwrap().pop_front().unwrap()
    }

    fn hear(&mut self, frame: Vec<u8>) -> News {
        self.incoming.lock().unwrap().push_back(frame);
        self.news()
    }
}

fn at(number: u8, port: u16) -> SocketAddr {
    (Ipv4Addr::new(10, 0, 0, number), port).into()
}

fn strangers() -> [Node; 2] {
    let wires = [Wire::default(), Wire::default()];
    [1, 2].map(|number: u8| {
        let station = Station {
            mac: EthernetAddress([2, 0, 0, 0, 0, number]),
            subnet: Ipv4Cidr::new(Ipv4Addr::new(10, 0, 0, number), 24),
            gateway: None,
            port: PORT,
        };
        let [incoming, outgoing] = [number - 1, 2 - number].map(|it| &wires[usize::from(it)]);
        let (incoming, outgoing) = (incoming.clone(), outgoing.clone());
        let kept = incoming.clone();
        Node {
            socket: CardSocket::new(Plug { incoming, outgoing }, station, 1500, Instant(0)),
            incoming: kept,
        }
    })
}

fn neighbours() -> [Node; 2] {
    let [mut one, mut two] = strangers();
    one.send(at(2, PORT));
    assert_eq!((two.news(), one.news()), Default::default());
    [one, two]
}

/// The frame that answers a datagram for a closed port.
fn refusal(one: &mut Node, two: &mut Node) -> Vec<u8> {
    one.send(at(2, PORT + 1));
    assert_eq!(two.news(), News::default());
    one.next_frame()
}

fn with_icmp_header(mut frame: Vec<u8>, header: [u8; 8]) -> Vec<u8> {
    frame[AFTER_IP..][..8].copy_from_slice(&header);
    Icmpv4Packet::new_unchecked(&mut frame[AFTER_IP..]).fill_checksum();
    frame
}

#[test]
fn a_silent_neighbour_is_asked_for_at_intervals_and_holds_up_no_other() {
    let [mut one, mut two] = neighbours();
    (0..10).for_each(|_| one.send(at(3, PORT)));
    one.socket.tick(Instant(0) + Duration::from_millis(100));
    (0..10).for_each(|_| one.send(at(3, PORT)));
    assert_eq!(two.incoming.lock().unwrap().len(), 2);
    one.send(at(2, PORT));
    assert_eq!(two.news().packets, [(at(1, PORT), b"payload".to_vec())]);
}

#[test]
fn an_announcement_is_learnt_and_not_answered() {
    let [mut one, mut two] = strangers();
    two.socket.announce();
    one.news();
    assert!(two.incoming.lock().unwrap().is_empty());
    one.send(at(2, PORT));
    assert_eq!(two.news().packets.len(), 1);
}

#[test]
fn faults_name_their_destination() {
    let [mut one, mut two] = neighbours();
    let gone = refusal(&mut one, &mut two);
    assert_eq!(
        one.hear(gone.clone()).faults,
        [(at(2, PORT + 1), Fault::Gone)]
    );

    let too_big = with_icmp_header(gone, [3, 4, 0, 0, 0, 0, 0x05, 0x00]);
    assert_eq!(one.hear(too_big).faults, [(at(2, PORT + 1), Fault::TooBig)]);
    assert_eq!(one.socket.mtu(at(2, PORT)), 1280 - 28);

    let far = "192.0.2.1:9".parse().unwrap();
    one.send(far);
    assert_eq!(one.news().faults, [(far, Fault::Unreachable)]);
}

#[test]
fn a_ping_is_echoed() {
    let [mut one, mut two] = neighbours();
    let ping = with_icmp_header(refusal(&mut one, &mut two), [8, 0, 0, 0, 1, 2, 3, 4]);
    assert_eq!(one.hear(ping.clone()), News::default());
    let echo = with_icmp_header(ping, [0, 0, 0, 0, 1, 2, 3, 4]);
    assert_eq!(two.next_frame()[AFTER_IP..], echo[AFTER_IP..]);
}

#[test]
fn bad_addresses_name_their_setting() {
    let mut settings = Settings::default();
    for text in ["", "10.0.0.2", "10.0.0.2/33", "224.0.0.1/8", "127.0.0.1/8"] {
        let error = subnet(settings.set(ADDRESS.name, text)).unwrap_err();
        assert!(error.to_string().contains(ADDRESS.name), "{text}");
    }
    let ours = subnet(settings.set(ADDRESS.name, "10.0.0.2/24")).unwrap();
    let error = gateway(settings.set(GATEWAY.name, "10.0.1.1"), ours).unwrap_err();
    assert!(error.to_string().contains(GATEWAY.name));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(2000)
    })]

    #[test]
    fn a_damaged_frame_delivers_nothing_wrong(
        kind in 0..3,
        (place, change, cut) in (0..80usize, 1..=255u8, prop::option::of(0..80usize)),
    ) {
        let [mut one, mut two] = if kind == 0 { strangers() } else { neighbours() };
        let mut frame = match kind {
            2 => refusal(&mut one, &mut two),
            _ => {
                two.send(at(1, PORT));
                one.next_frame()
            }
        };
        let len = frame.len();
        frame[place % len] ^= change;
        // Damage inside what an ICMP message quotes must get past its checksum to be seen.
        if kind == 2 {
            Icmpv4Packet::new_unchecked(&mut frame[AFTER_IP..]).fill_checksum();
        }
        frame.truncate(cut.unwrap_or(len));
        for packet in one.hear(frame).packets {
            prop_assert_eq!(packet, (at(2, PORT), b"payload".to_vec()));
        }
    }
}
