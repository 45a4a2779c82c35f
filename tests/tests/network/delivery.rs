//! What was reported as sent arrives, or the link fails with the cause.

use std::thread::sleep;
use std::time::Duration;

use crate::cluster::Host;
use crate::rank::{Rank, together};
use crate::{promptly, two_rails};

pub fn a_reader_that_comes_long_after_the_close(device: &str) {
    read_late(&Host::wired(), device, &[]);
}

pub fn a_reader_that_comes_long_after_the_close_on_rails(device: &str) {
    read_late(&two_rails(), device, &["RAILS=auto"]);
}

fn read_late(hosts: &[Host; 2], device: &str, settings: &[&str]) {
    // Most of the burst must stay with the sender.
    hosts[1].run("echo 4096 32768 32768 >/proc/sys/net/ipv4/tcp_rmem");
    let mut ranks = Rank::pair(hosts, device, settings);
    together(&mut ranks, "both 8; wait");
    let [mut a, mut b] = ranks;
    b.run("compute");
    a.start("burst 50; leave");
    // Longer than a close waits for operations that are not complete.
    sleep(Duration::from_secs(12));
    b.run("send 1; drain 50");
    assert!(a.exits_well());
}

pub fn a_reader_whose_write_draws_a_reset(device: &str) {
    let hosts = Host::wired();
    let mut ranks = Rank::pair(&hosts, device, &[]);
    together(&mut ranks, "both 8; wait");
    let [mut a, mut b] = ranks;
    b.run("compute");
    a.start("burst 4; leave");
    assert!(a.exits_well());
    b.run("send 1; compute");
    promptly(|| while_within_prompt(|| !hosts[1].run("ss -Hnt").is_empty()));
    b.run("drain 4");
}

fn while_within_prompt(mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while holds() && start.elapsed() < crate::PROMPT {
        sleep(Duration::from_millis(20));
    }
}

pub fn unequal_mtus(device: &str) {
    let hosts = Host::wired();
    hosts[0].run("ip link set eth0 mtu 9000");
    for offload in ["UDP_OFFLOAD=on", "UDP_OFFLOAD=off"] {
        promptly(|| together(&mut Rank::pair(&hosts, device, &[offload]), "both 24; wait"));
    }
}

/// Two hosts, of which the second drops packets of more than `longest` bytes without a word.
fn narrow_path(longest: usize) -> [Host; 2] {
    let hosts = Host::wired();
    // Otherwise the filter sees 64 KiB at a time.
    hosts[0].run("ip link set eth0 gso_max_segs 1");
    hosts[1].drop_input(&format!("meta length gt {longest}"));
    hosts
}

pub fn a_path_that_drops_long_packets(device: &str) {
    for longest in [1200, 600] {
        let hosts = narrow_path(longest);
        let mut ranks = Rank::pair(&hosts, device, &["UDP_OFFLOAD=off"]);
        promptly(|| together(&mut ranks, "both 16; wait"));
        assert!(hosts[1].heal() > 0);
    }
}

pub fn a_path_that_drops_all_but_pings(device: &str) {
    let error = fail_to_cross(&narrow_path(300), device, "UDP_OFFLOAD=off");
    assert!(error.contains("512 bytes; check the MTUs"), "{error}");
}

pub fn a_path_that_drops_long_segments(device: &str) {
    let error = fail_to_cross(&narrow_path(1200), device, "TCP_HOST_TIMEOUT=2s");
    assert!(error.contains("MTU"), "{error}");
}

fn fail_to_cross(hosts: &[Host; 2], device: &str, setting: &str) -> String {
    let [mut a, mut b] = Rank::pair(hosts, device, &[setting]);
    b.run("recv 8");
    a.fail("send 8; wait")
}
