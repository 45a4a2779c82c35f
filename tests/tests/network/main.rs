//! Real processes on two hosts, which are network namespaces joined by veth.

#![cfg(target_os = "linux")]

mod checkpoints;
mod cluster;
mod delivery;
mod outages;
mod rank;
mod xdp;

use std::thread::sleep;
use std::time::{Duration, Instant};

use checkpoints::*;
use cluster::{Host, wire};
use delivery::*;
use outages::*;
use rank::{Rank, together};

/// Far below every timeout that is left at its default, and far above the time that it takes.
const PROMPT: Duration = Duration::from_secs(15);

macro_rules! cases {
    ($($device:ident),+: $cases:tt) => { $(cases!(@on $device $cases);)+ };
    (@on $device:ident [$($case:ident),+ $(,)?]) => {
        mod $device {$(
            #[test]
            #[ignore = "needs user namespaces, ip and nft; run by make network"]
            fn $case() {
                super::$case(stringify!($device).split('_').next().unwrap());
            }
        )+}
    };
}

cases!(tcp, udp: [
    five_percent_loss,
    only_loopback,
    only_ipv6,
    a_dead_end_with_the_same_address_on_both_hosts,
    a_first_route_that_swallows_packets,
    no_route_lists_what_was_tried,
    client_before_server,
    strangers_during_traffic,
    closing_at_once_after_a_send,
    a_killed_peer,
    a_dead_host,
    a_peer_that_only_computes,
    a_server_restarted_on_the_same_port,
    a_checkpoint_pause_and_continue,
    a_checkpoint_restart_at_new_addresses,
    a_checkpoint_restart_of_one_side_on_rails,
    a_checkpoint_restart_whose_old_address_is_silent,
    a_cut_rail,
    a_killed_peer_on_rails,
    rail_settings_that_differ,
    a_reader_that_comes_long_after_the_close,
    a_reader_that_comes_long_after_the_close_on_rails,
    a_caller_that_computes_for_longer_than_the_timeout,
    an_interface_that_is_down_at_the_first_send,
    a_new_call_while_the_peer_believes_in_the_old_link,
    a_lone_restart_before_first_contact,
    many_links_that_end_on_the_host,
]);
cases!(shm_local, tcp_local, udp_local: [checkpoints_on_one_host]);
cases!(tcp_only: [
    a_server_out_of_descriptors,
    a_reader_whose_write_draws_a_reset,
    a_host_that_vanishes_during_a_call,
    a_host_that_vanishes_behind_a_shut_window,
    more_callers_than_the_backlog_holds,
    rails_share_their_local_ports,
    a_path_that_drops_long_segments,
]);
cases!(udp_only: [
    unequal_mtus,
    a_path_that_drops_long_packets,
    a_path_that_drops_all_but_pings,
]);

#[track_caller]
fn promptly<T>(work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    assert!(start.elapsed() < PROMPT, "it took {:?}", start.elapsed());
    result
}

/// Two wires, whose names the hosts do not agree on.
fn two_rails() -> [Host; 2] {
    let hosts = Host::pair();
    wire(&hosts, ["eth0", "eth1"], "10.1.0.?/24");
    wire(&hosts, ["eth1", "eth0"], "10.2.0.?/24");
    hosts
}

fn five_percent_loss(device: &str) {
    let hosts = Host::wired();
    for host in &hosts {
        // Otherwise the filter sees, and drops, 64 KiB at a time.
        host.run("ip link set eth0 gso_max_segs 1");
        host.drop_input("numgen random mod 100 lt 5");
    }
    together(&mut Rank::pair(&hosts, device, &[]), "both 24; wait");
    assert!(hosts.iter().all(|host| host.heal() > 20));
}

fn only_loopback(device: &str) {
    let [host, _] = Host::pair();
    let mut ranks = Rank::pair_on([&host; 2], device, &[]);
    together(&mut ranks, "both 16; wait");
    let listening = host.run("ss -Hlntu");
    assert!(
        listening.lines().count() >= 2
            && listening.lines().all(|line| line.contains(" 127.0.0.1:")),
        "{listening}"
    );
}

fn only_ipv6(device: &str) {
    let hosts = Host::pair();
    wire(&hosts, ["eth0"; 2], "fd00:1::?/64");
    let [mut a, mut b] = hosts.each_ref().map(|host| Rank::open(host, device, &[]));
    b.run("publish 7");
    a.run("resolve fd00:1::2 7; send 16");
    b.run("recv 16; wait; send 16");
    a.run("recv 16; wait");
}

fn a_dead_end_with_the_same_address_on_both_hosts(device: &str) {
    let hosts = Host::pair();
    wire(&hosts, ["eth0"; 2], "192.168.0.?/24");
    for host in &hosts {
        host.run(
            "ip link add docker0 type veth peer name container; ip address add 172.17.0.1/16 dev docker0; \
             ip link set docker0 up; ip link set container up",
        );
    }
    // With one port on both hosts, the dead end even leads to an endpoint of the same job.
    for interfaces in ["INTERFACES=auto", "INTERFACES=docker0,eth0"] {
        let mut ranks = Rank::pair(&hosts, device, &[interfaces, "PORTS=5000"]);
        assert!(ranks[0].run("card").contains("ip:172.17.0.1"));
        promptly(|| together(&mut ranks, "both 16; wait"));
    }
}

fn a_first_route_that_swallows_packets(device: &str) {
    let hosts = two_rails();
    hosts
        .iter()
        .for_each(|host| host.drop_input("ip saddr 10.1.0.0/24"));
    promptly(|| together(&mut Rank::pair(&hosts, device, &[]), "both 16; wait"));
    assert!(hosts[0].heal() + hosts[1].heal() > 0);
}

fn no_route_lists_what_was_tried(device: &str) {
    let hosts = two_rails();
    let [mut a, b] = Rank::pair(&hosts, device, &[]);
    drop(b);
    let error = promptly(|| a.fail("connect"));
    assert!(
        error.contains("10.1.0.2:") && error.contains("10.2.0.2:"),
        "{error}"
    );
}

fn client_before_server(device: &str) {
    let hosts = Host::wired();
    let mut client = Rank::open(&hosts[0], device, &[]);
    client.start("resolve 10.1.0.2 42; send 16; wait");
    sleep(Duration::from_millis(500));
    let mut other = Rank::open(&hosts[1], device, &[]);
    other.run("publish 43");
    // It also leaves the first call unanswered for a while.
    let mut server = Rank::open(&hosts[1], device, &[]);
    server.run("publish 42; compute");
    sleep(Duration::from_millis(1000));
    server.run("recv 16; wait");
    client.finish();
}

fn strangers_during_traffic(device: &str) {
    let hosts = Host::wired();
    let mut ranks = Rank::pair(&hosts, device, &[]);
    let (card, sockets) = (ranks[1].run("card"), ranks[1].sockets());
    let mut stranger = Rank::open(
        &hosts[0],
        device,
        &["JOB_KEY=ffffffffffffffffffffffffffffffff"],
    );
    // They are there before the link is.
    stranger.run(&format!("pester {card}"));
    for _ in 0..4 {
        ranks
            .iter_mut()
            .for_each(|rank| rank.start("both 64; wait"));
        let error = stranger.fail(&format!("pester {card}; peer-by-key {card}; connect"));
        assert!(error.contains("another job key"), "{error}");
        assert!(ranks[1].sockets() <= sockets + 20);
        ranks.iter_mut().for_each(|rank| _ = rank.finish());
    }
    // The silent ones are still connected, until their time is up.
    promptly(|| {
        let start = Instant::now();
        while ranks[1].sockets() > sockets + 2 && start.elapsed() < PROMPT {
            sleep(Duration::from_millis(100));
        }
    });
}

fn closing_at_once_after_a_send(device: &str) {
    let hosts = Host::wired();
    hosts[1].drop_input("numgen random mod 100 lt 5");
    for count in [1, 3, 8] {
        let [mut a, mut b] = Rank::pair(&hosts, device, &[]);
        // Otherwise `a` could be gone before `b` has read its orders.
        b.run("compute");
        // What `a` never receives must not make its close a reset.
        b.start(&format!("recv {count}; send 1; wait {count}"));
        a.run(&format!("send {count}; close"));
        drop(a);
        b.finish();
    }
}

fn a_killed_peer(device: &str) {
    notice_a_kill(&Host::wired(), device, &[]);
}

fn a_killed_peer_on_rails(device: &str) {
    notice_a_kill(&two_rails(), device, &["RAILS=auto"]);
}

fn notice_a_kill(hosts: &[Host; 2], device: &str, settings: &[&str]) {
    let mut ranks = Rank::pair(hosts, device, settings);
    together(&mut ranks, "both 16; wait");
    let [mut survivor, victim] = ranks;
    survivor.run("recv 1");
    drop(victim);
    let error = promptly(|| survivor.fail("wait"));
    assert!(error.contains(".0.2"), "{error}");
}

/// The limit that applies to a host that has gone silent.
fn host_timeout(device: &str) -> &'static str {
    match device {
        "tcp" => "TCP_HOST_TIMEOUT=2s",
        _ => "SILENCE_TIMEOUT=2s",
    }
}

fn a_dead_host(device: &str) {
    for orders in ["recv 1; wait", "send 8; wait"] {
        let hosts = Host::wired();
        let mut ranks = Rank::pair(&hosts, device, &[host_timeout(device)]);
        together(&mut ranks, "both 8; wait");
        sleep(Duration::from_millis(300));
        hosts[1].drop_input("iifname eth0");
        promptly(|| ranks[0].fail(orders));
    }
}

fn a_peer_that_only_computes(device: &str) {
    let hosts = Host::wired();
    let [mut a, mut b] = Rank::pair(&hosts, device, &["TCP_HOST_TIMEOUT=1s"]);
    // Its receives have asked for far more than the network holds.
    b.start("recv 400; wait 16; compute");
    a.start("send 400; wait");
    b.finish();
    sleep(Duration::from_secs(7));
    b.run("wait");
    a.finish();
}

fn a_server_restarted_on_the_same_port(device: &str) {
    let hosts = Host::wired();
    let mut client = Rank::open(&hosts[0], device, &[]);
    let mut server = Rank::open(&hosts[1], device, &["PORTS=5000"]);
    client.meet(&mut server);
    client.run("send 8");
    server.run("recv 8; wait");
    client.run("wait");
    drop(server);

    let mut server = Rank::open(&hosts[1], device, &["PORTS=5000"]);
    assert!(server.run("card").contains(":5000/"));
    promptly(|| client.fail("recv 1; wait"));
    let error = promptly(|| client.fail("connect"));
    assert!(error.contains("another endpoint answers"), "{error}");
    client.meet(&mut server);
    client.run("renumber; send 8");
    server.run("recv 8; wait");
    client.run("wait");
}

fn a_cut_rail(device: &str) {
    // The first carried the handshake.
    for (cut, kept, subnet) in [
        ("eth1", "eth0", "10.1.0.0/24"),
        ("eth0", "eth1", "10.2.0.0/24"),
    ] {
        let hosts = two_rails();
        let mut ranks = Rank::pair(&hosts, device, &["RAILS=auto"]);
        // A rail that is late to join, or to answer, is left out for a while.
        let carries_bulk = |ranks: &mut [Rank; 2], interface| {
            let in_one_round = |_| {
                let before = hosts[1].received(interface);
                together(ranks, "both 64; wait");
                hosts[1].received(interface) > before + (1 << 20)
            };
            promptly(|| (0..200).any(in_one_round))
        };
        together(&mut ranks, "both 8; wait");
        assert!(carries_bulk(&mut ranks, cut) && carries_bulk(&mut ranks, kept));

        ranks[0].start("both 128; wait");
        ranks[1].run("both 128; wait 32; compute");
        hosts
            .iter()
            .for_each(|host| host.drop_input(&format!("ip saddr {subnet}")));
        promptly(|| ranks[1].run("wait"));
        ranks[0].finish();
        together(&mut ranks, "both 32; wait");
        assert!(hosts[0].heal() + hosts[1].heal() > 0);
        assert!(carries_bulk(&mut ranks, cut), "the rail must come back");

        hosts[0].run(&format!("ip link delete {cut}"));
        promptly(|| together(&mut ranks, "both 32; wait"));
    }
}

fn rail_settings_that_differ(device: &str) {
    let hosts = two_rails();
    for theirs in ["RAILS=off", "RAILS=eth0", "RAILS=eth0,eth1"] {
        for caller in 0..2 {
            let mut ranks = [(0, "RAILS=auto"), (1, theirs)]
                .map(|(at, rails)| Rank::open(&hosts[at], device, &[rails]));
            ranks.rotate_left(caller);
            let [a, b] = &mut ranks;
            a.meet(b);
            a.run("send 1");
            b.run("recv 1; wait");
            together(&mut ranks, "both 16; wait");
        }
    }
}

fn a_server_out_of_descriptors(device: &str) {
    let hosts = Host::wired();
    let [mut client, mut server] = hosts.each_ref().map(|host| Rank::open(host, device, &[]));
    client.meet(&mut server);
    server.run("hoard");
    for _ in 0..3 {
        let error = promptly(|| client.fail("connect"));
        assert!(error.contains("descriptors (ulimit -n)"), "{error}");
    }
    server.meet(&mut client);
    let error = promptly(|| server.fail("connect"));
    assert!(error.contains("ulimit -n"), "{error}");
    server.run("release");
    client.run("connect; send 8");
    server.run("recv 8; wait");
}
