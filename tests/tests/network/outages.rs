//! Connecting through outages, absences and limits, and noticing a host that has gone.

use std::thread::sleep;
use std::time::Duration;

use crate::cluster::{Host, wire};
use crate::rank::{Rank, together};
use crate::{promptly, two_rails};

pub fn a_caller_that_computes_for_longer_than_the_timeout(device: &str) {
    let hosts = Host::wired();
    let settings = ["SILENCE_TIMEOUT=2s", "TCP_HOST_TIMEOUT=2s", "TCP_RETRIES=0"];
    let [mut a, mut b] = Rank::pair(&hosts, device, &settings);
    // Each side in turn is away while the other's next greeting waits for it.
    b.run("compute");
    a.run("send 1; compute");
    b.run("idle 100; compute");
    sleep(Duration::from_secs(3));
    b.run("idle 100; compute");
    a.run("idle 100; compute");
    sleep(Duration::from_secs(3));
    a.start("wait");
    b.run("recv 1; wait");
    a.finish();
}

pub fn an_interface_that_is_down_at_the_first_send(device: &str) {
    let hosts = Host::wired();
    let [mut a, mut b] = Rank::pair(&hosts, device, &[]);
    hosts[0].run("ip link set eth0 down");
    a.run("send 1; idle 700; compute");
    hosts[0].run("ip link set eth0 up");
    b.run("recv 1");
    promptly(|| a.run("wait"));
    b.run("wait");
}

pub fn a_new_call_while_the_peer_believes_in_the_old_link(device: &str) {
    let hosts = Host::wired();
    let mut ranks = Rank::pair(&hosts, device, &[]);
    together(&mut ranks, "both 8; wait");
    let [mut a, mut b] = ranks;
    b.run("idle 300; compute");
    // Only `a` hears that the link is over.
    hosts[1].reject_input();
    promptly(|| a.fail("both 1; wait"));
    hosts[1].heal();
    b.run("forget; idle 0");
    promptly(|| a.run("forget; connect; send 8"));
    b.run("recv 8; wait");
    a.run("wait");
}

pub fn many_links_that_end_on_the_host(device: &str) {
    let hosts = Host::pair();
    wire(&hosts, ["eth0"; 2], "192.168.0.?/24");
    for host in &hosts {
        host.run(
            "for n in $(seq 6); do ip link add near$n type veth peer name far$n; \
             ip address add 10.$n.0.1/24 dev near$n; ip link set near$n up; ip link set far$n up; done; \
             for _ in $(seq 200); do ip link | grep -q 'near.*NO-CARRIER' || break; sleep 0.05; done",
        );
    }
    let mut ranks = Rank::pair(&hosts, device, &[]);
    let card = ranks[0].run("card");
    let (_, first) = card.split_once("ip:").unwrap();
    assert!(first.starts_with("192.168.0.1"), "{card}");
    promptly(|| together(&mut ranks, "both 8; wait"));
}

pub fn a_host_that_vanishes_during_a_call(device: &str) {
    let hosts = Host::wired();
    let [mut a, mut b] = Rank::pair(&hosts, device, &["TCP_HOST_TIMEOUT=2s"]);
    b.run("compute");
    // The peer's kernel holds the call for as long as it lives.
    a.run("send 1; idle 4000");
    assert!(hosts[0].run("ss -Hnt").contains("ESTAB"));
    hosts[1].drop_input("iifname eth0");
    let error = promptly(|| a.fail("wait"));
    assert!(error.contains("TAGWIRE_TCP_HOST_TIMEOUT"), "{error}");
}

pub fn a_host_that_vanishes_behind_a_shut_window(device: &str) {
    let hosts = Host::wired();
    let [mut a, mut b] = Rank::pair(&hosts, device, &["TCP_HOST_TIMEOUT=2s"]);
    b.start("recv 400; wait 16; compute");
    a.start("send 400; wait");
    b.finish();
    // The kernel's next three probes of the window now take over 20 s.
    sleep(Duration::from_secs(5));
    assert!(hosts[0].run("ss -Hnto").contains("persist"));
    hosts[0].drop_input("iifname eth0");
    let error = promptly(|| a.failure());
    assert!(error.contains("its host was silent"), "{error}");
}

pub fn more_callers_than_the_backlog_holds(device: &str) {
    const CALLERS: usize = 6;
    let hosts = Host::wired();
    hosts[1].run("echo 1 >/proc/sys/net/core/somaxconn");
    let mut root = Rank::open(&hosts[1], device, &[]);
    let card = root.run("card; compute");
    let mut callers =
        [(); CALLERS].map(|()| Rank::open(&hosts[0], device, &["TCP_HOST_TIMEOUT=2s"]));
    for caller in &mut callers {
        caller.start(&format!("peer {card}; burst 1"));
    }
    sleep(Duration::from_secs(5));
    assert!(hosts[1].run("ss -Hnt").matches("ESTAB").count() < CALLERS);
    root.start(&format!("drain {CALLERS}"));
    for caller in &mut callers {
        caller.finish();
    }
    root.finish();
}

pub fn rails_share_their_local_ports(device: &str) {
    const SERVERS: usize = 4;
    let hosts = two_rails();
    hosts[0].run("echo 40000 40001 >/proc/sys/net/ipv4/ip_local_port_range");
    let mut client = Rank::open(&hosts[0], device, &["RAILS=auto", "PORTS=5000"]);
    let mut servers = [(); SERVERS].map(|()| Rank::open(&hosts[1], device, &["RAILS=auto"]));
    for server in &mut servers {
        client.meet(server);
        client.run("renumber; send 8");
        server.run("recv 8; wait");
        client.run("wait");
    }
    let connections = hosts[0].run("ss -Hnt");
    assert!(
        connections.matches("ESTAB").count() > SERVERS,
        "{connections}"
    );
}
