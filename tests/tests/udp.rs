//! The bare `udp` device on real sockets, in its Linux and its portable form.

#![cfg(target_os = "linux")]

use std::net::UdpSocket;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagwire_core::address::RouteKind;
use tagwire_core::device::Device;
use tagwire_core::settings::Settings;
use tagwire_core::{ErrorKind, Platform, Result};
use tagwire_os_linux::LinuxPlatform;
use tagwire_tests::station::Station;

type Open<D> = fn(&Settings, Arc<dyn Platform>) -> Result<D>;

fn settings(chosen: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    settings.set("TAGWIRE_INTERFACES", "lo");
    settings.set("TAGWIRE_KEEPALIVE", "10ms");
    for (name, value) in chosen {
        settings.set(name, value);
    }
    settings
}

fn station<D: Device>(open: Open<D>, id: u64, chosen: &[(&str, &str)]) -> Station<D> {
    let platform = Arc::new(LinuxPlatform::new().unwrap());
    let device = open(&settings(chosen), platform.clone()).unwrap();
    Station::new(device, id, platform)
}

fn port<D>(station: &Station<D>) -> u16 {
    let entry = station.address.routes().of(RouteKind::UDP).next();
    u16::from_be_bytes(entry.unwrap().try_into().unwrap())
}

#[track_caller]
fn until(mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !step() {
        assert!(Instant::now() < deadline, "timed out");
    }
}

/// Connects `a` to `b`, and sends megabytes both ways.
fn exchange(a: &mut Station<impl Device>, b: &mut Station<impl Device>) {
    const COUNT: usize = 3 << 20;
    a.connect(&b.address);
    a.send(0, COUNT);
    until(|| {
        a.run();
        b.run();
        assert_eq!(a.lines()[0].error, None);
        !b.lines().is_empty()
    });
    b.send(0, COUNT);
    until(|| {
        a.run();
        b.run();
        a.drained(0) && b.drained(0)
    });
    for line in [&a.lines()[0], &b.lines()[0]] {
        assert_eq!((line.received, &line.error), (COUNT, &None));
    }
}

const LINUX: Open<tagwire_devices::udp::Udp<tagwire_os_linux::udp::Sockets>> =
    tagwire_os_linux::udp::open;

#[test]
fn every_way_of_sending_is_the_same_on_the_wire() {
    let ethernet = ("TAGWIRE_UDP_MAX_PACKET", "1472");
    for chosen in [
        &[][..],
        &[ethernet],
        &[ethernet, ("TAGWIRE_UDP_OFFLOAD", "off")],
        &[ethernet, ("TAGWIRE_DROP_PERCENT", "10")],
        &[("TAGWIRE_UDP_SOCKET_BUFFER", "16K")],
        &[("TAGWIRE_RAILS", "127.0.0.1,127.0.0.2")],
    ] {
        println!("with {chosen:?}");
        exchange(
            &mut station(LINUX, 1, chosen),
            &mut station(LINUX, 2, chosen),
        );
        let mut portable = station(tagwire_os_posix::udp::open, 2, chosen);
        exchange(&mut station(LINUX, 1, chosen), &mut portable);
    }
}

#[test]
#[ignore = "needs ::1, which containers often lack; run by make simulate"]
fn ipv6_carries_bytes_and_news_of_death() {
    let chosen = [("TAGWIRE_INTERFACES", "::1")];
    notices_a_closed_port(LINUX, &chosen);
    notices_a_closed_port(tagwire_os_posix::udp::open, &chosen);
}

#[test]
fn a_closed_port_ends_a_quiet_link_and_a_call() {
    notices_a_closed_port(LINUX, &[]);
    notices_a_closed_port(tagwire_os_posix::udp::open, &[]);
}

fn notices_a_closed_port<D: Device>(open: Open<D>, chosen: &[(&str, &str)]) {
    let (mut a, mut b) = (station(open, 1, chosen), station(open, 2, chosen));
    exchange(&mut a, &mut b);
    let (address, port) = (b.address, port(&b));
    drop(b);
    a.connect(&address);
    until(|| {
        a.run();
        a.lines().iter().all(|line| line.error.is_some())
    });
    for (line, kind) in a
        .lines()
        .iter()
        .zip([ErrorKind::PeerLost, ErrorKind::Unreachable])
    {
        let error = line.error.as_ref().unwrap();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains(&format!(":{port}")), "{error}");
    }
}

#[test]
fn junk_gets_no_answer_and_does_no_harm() {
    let (mut a, mut b) = (station(LINUX, 1, &[]), station(LINUX, 2, &[]));
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    stranger.connect(("127.0.0.1", port(&b))).unwrap();
    for len in [0, 1, 13, 14, 15, 112, 200, 60_000] {
        for byte in [0, 0x10, 0x13, b't', 0xff] {
            stranger.send(&vec![byte; len]).unwrap();
            b.run();
        }
    }
    exchange(&mut a, &mut b);
    stranger.set_nonblocking(true).unwrap();
    assert!(stranger.recv(&mut [0]).is_err());
}

#[test]
fn a_port_in_use_names_the_setting() {
    let first = station(LINUX, 1, &[]);
    let same = settings(&[("TAGWIRE_PORTS", &port(&first).to_string())]);
    let outcome = LINUX(&same, Arc::new(LinuxPlatform::new().unwrap()));
    assert!(outcome.is_err_and(|error| error.to_string().contains("TAGWIRE_PORTS")));
}
