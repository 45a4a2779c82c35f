//! Peers whose devices, job keys or wire versions differ.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use tagwire::raw::address::{RouteKind, Routes, Secret};
use tagwire::{Address, ErrorKind, Options};
use tagwire_core::handshake::{Greeting, Progress, Refusal, WIRE_VERSION};
use tagwire_os_linux::Linux;
use tagwire_os_posix::shm::Sharing;
use zerocopy::IntoBytes;

use crate::process::{Launch, Process, dismiss, introduce, listen};
use crate::rank::Rank;

on_every_device!(
    another_job_key_is_refused,
    a_caller_of_another_version_is_refused,
    a_callee_of_another_version_is_named,
);

on_the_models!(another_job_key_is_refused);

#[test]
fn lists_that_differ_meet_on_a_common_device() {
    let role = || {
        let (mut rank, peer) = Rank::pair();
        rank.converse(peer).unwrap();
        rank.leave();
    };
    for lists in [
        ["shm,tcp", "udp,tcp"],
        ["shm,tcp,udp", "udp"],
        ["shm,tcp,udp", "udp,tcp,shm"],
        ["tcp,udp", "udp,tcp"],
    ] {
        // Both call at once, and which call is kept depends on their random ids.
        for _ in 0..4 {
            let mut ranks = lists.map(|list| Launch::on(list).start(role));
            introduce(&mut ranks);
            dismiss(ranks);
        }
    }
}

/// Calls the address that it is told, and reports why that failed.
fn call_in_vain() {
    let mut endpoint = Options::new().open().unwrap();
    let peer = endpoint.add_peer(&listen().parse().unwrap()).unwrap();
    // A plain short send would be complete once it has followed the request on shm.
    let send = tagwire::Op::send(peer, 1, &0u64).delivered();
    println!("{:?}", endpoint.run(send).unwrap_err());
}

fn start_server(launch: &Launch) -> (Process, Address) {
    let mut server = launch.start(|| drop(Rank::join().serve()));
    let address = server.hear();
    server.tell(address);
    (server, address)
}

#[track_caller]
fn assert_says(mut caller: Process, words: &[&str]) {
    let error: String = caller.hear();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
    caller.finish();
}

#[test]
fn lists_with_nothing_in_common_say_what_was_tried() {
    let (_server, address) = start_server(&Launch::on("udp"));
    let mut caller = Launch::on("shm,tcp").start(call_in_vain);
    caller.tell(address);
    assert_says(caller, &["shm off", "no tcp route", "(Unreachable)"]);
}

fn another_job_key_is_refused(device: &str) {
    let keyed = |digit: &str| Launch::on(device).set("JOB_KEY", digit.repeat(32));
    let (server, address) = start_server(&keyed("1"));
    let mut caller = keyed("2").start(call_in_vain);
    caller.tell(address.with_secret(Secret::NONE));
    assert_says(caller, &["another job key", "(Refused)"]);
    server.kill();
}

const PATIENCE: Option<Duration> = Some(Duration::from_secs(120));

/// As the next version would send it.
fn from_the_future(greeting: Greeting) -> Vec<u8> {
    let mut bytes = greeting.as_bytes().to_vec();
    bytes[4..6].copy_from_slice(&(WIRE_VERSION + 1).to_le_bytes());
    bytes
}

fn read_greeting(mut socket: &Socket) -> Greeting {
    let mut bytes = [0; Greeting::LEN];
    socket.set_read_timeout(PATIENCE).unwrap();
    socket.read_exact(&mut bytes).unwrap();
    Greeting::parse(&bytes).unwrap()
}

fn unix_socket(id: u64) -> (Socket, SockAddr) {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    (socket, Linux::socket_address(id).unwrap())
}

fn a_caller_of_another_version_is_refused(device: &str) {
    let (server, address) = start_server(&Launch::on(device));
    let port = |kind| {
        let bytes = address.routes().of(kind).next().unwrap();
        (
            Ipv4Addr::LOCALHOST,
            u16::from_be_bytes([bytes[0], bytes[1]]),
        )
    };
    let mut socket: Socket = match device {
        "tcp" => TcpStream::connect(port(RouteKind::TCP)).unwrap().into(),
        "udp" => {
            let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            socket.connect(port(RouteKind::UDP)).unwrap();
            socket.into()
        }
        _ => {
            let (socket, name) = unix_socket(address.id());
            socket.connect(&name).unwrap();
            socket
        }
    };
    let caller = Address::new(1, 0, Secret::NONE, Routes::default());
    let request = Greeting::request(&caller, &address, 1 << 32, 0);
    socket.write_all(&from_the_future(request)).unwrap();
    let Progress::Refused(error) = request.advance(&address, &read_greeting(&socket)) else {
        panic!("it was not refused");
    };
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("wire version"));
    server.kill();
}

fn a_callee_of_another_version_is_named(device: &str) {
    let mut caller = Launch::on(device).start(call_in_vain);
    let id = u64::from(caller.id()) << 32;
    let (listener, kind): (Socket, _) = match device {
        "tcp" => (
            TcpListener::bind("127.0.0.1:0").unwrap().into(),
            RouteKind::TCP,
        ),
        "udp" => (
            UdpSocket::bind("127.0.0.1:0").unwrap().into(),
            RouteKind::UDP,
        ),
        _ => {
            let (socket, name) = unix_socket(id);
            socket.bind(&name).and_then(|()| socket.listen(1)).unwrap();
            (socket, RouteKind::TCP)
        }
    };
    listener.set_read_timeout(PATIENCE).unwrap();
    let mut routes = Routes::default();
    if let Some(local) = listener.local_addr().unwrap().as_socket() {
        routes.push(kind, &local.port().to_be_bytes());
        routes.push(RouteKind::IP, &Ipv4Addr::LOCALHOST.octets());
    }
    caller.tell(Address::new(id, 0, Secret([7; 10]), routes));
    let mut socket = match device {
        "udp" => (listener.peek_sender())
            .and_then(|sender| listener.connect(&sender))
            .map(|()| listener),
        _ => listener.accept().map(|accepted| accepted.0),
    }
    .unwrap();
    let refusal = read_greeting(&socket).refuse(Refusal::Version);
    socket.write_all(&from_the_future(refusal)).unwrap();
    let versions = format!("version {} and we {WIRE_VERSION}", WIRE_VERSION + 1);
    assert_says(caller, &[&versions, "(Refused)"]);
}
