//! Pausing and restarting, at the same addresses and at new ones.

use std::thread::sleep;
use std::time::Duration;

use crate::cluster::{Host, wire};
use crate::rank::{Rank, together};
use crate::{promptly, two_rails};

pub fn a_lone_restart_before_first_contact(device: &str) {
    let hosts = Host::wired();
    let [mut a, mut b] = Rank::pair(&hosts, device, &[]);
    let before = b.run("card");
    b.run("pause; restart; resume");
    assert_ne!(b.run("card"), before);
    // Unlike tcp, udp tries a closed port only once, so the new address must have come first.
    let has_heard = |_| device != "udp" || a.run("idle 10; device") == device;
    assert!((0..3000).any(has_heard));
    promptly(|| a.run("send 1; wait"));
    b.run("recv 1; wait");
}

pub fn a_checkpoint_pause_and_continue(device: &str) {
    let hosts = Host::wired();
    hosts[1].drop_input("numgen random mod 100 lt 5");
    let mut ranks = Rank::pair(&hosts, device, &[]);
    for _ in 0..3 {
        together(&mut ranks, "both 32; wait 8");
        ranks[0].run("pause");
        let before = hosts.each_ref().map(|host| host.received("eth0"));
        together(&mut ranks, "both 16");
        sleep(Duration::from_millis(200));
        for (host, before) in hosts.iter().zip(before) {
            assert!(host.received("eth0") < before + 60_000, "data was not held");
        }
        together(&mut ranks, "resume; wait");
    }
}

pub fn a_checkpoint_restart_of_one_side_on_rails(device: &str) {
    let hosts = two_rails();
    let mut ranks = Rank::pair(&hosts, device, &["RAILS=auto"]);
    for side in [0, 1, 1] {
        together(&mut ranks, "both 32; wait 8");
        ranks[side].run("pause; restart; resume");
        promptly(|| together(&mut ranks, "both 8; wait"));
    }
}

pub fn a_checkpoint_restart_whose_old_address_is_silent(device: &str) {
    let hosts = Host::wired();
    let mut ranks = Rank::pair(&hosts, device, &[]);
    // Crossed calls are decided by id, so each side takes a turn.
    for side in 0..2 {
        together(&mut ranks, "both 16; wait 4");
        let card = ranks[side].run("card");
        let (_, rest) = card.split_once(&format!("/{device}:")).unwrap();
        let (port, _) = rest.split_once('/').unwrap();
        ranks[side].run("pause; shed; compute");
        // The hang-up is heard, but no call after it.
        let calls = match device {
            "tcp" => format!("tcp dport {port} tcp flags syn"),
            _ => format!("udp dport {port}"),
        };
        hosts[side].drop_input(&calls);
        sleep(Duration::from_millis(400));
        ranks[side].run("restart; resume");
        promptly(|| together(&mut ranks, "both 8; wait"));
        hosts[side].heal();
    }
}

pub fn a_checkpoint_restart_at_new_addresses(device: &str) {
    let hosts = Host::wired();
    let mut ranks = Rank::pair(&hosts, device, &[]);
    restart_both(&mut ranks, || {
        hosts[0].run("ip link delete eth0");
        wire(&hosts, ["eth5"; 2], "10.9.0.?/24");
    });
    assert!(ranks[0].run("card").contains("ip:10.9.0.1"));
}

pub fn checkpoints_on_one_host(device: &str) {
    let [host, _] = Host::pair();
    let mut ranks = Rank::pair_on([&host; 2], device, &[]);
    restart_both(&mut ranks, || {});
    for orders in ["pause; both 8; resume", "pause; both 8; restart; resume"] {
        for side in 0..2 {
            together(&mut ranks, "both 16; wait 4");
            ranks[side].run(orders);
            ranks[1 - side].run("both 8");
            promptly(|| together(&mut ranks, "wait"));
        }
    }
}

/// `meanwhile` runs while neither has a device.
fn restart_both(ranks: &mut [Rank; 2], meanwhile: impl FnOnce()) {
    // Posted receives, unexpected messages and held sends are all there during the restart.
    ranks[0].run("recv 24; send 16");
    ranks[1].run("send 16; wait 1");
    together(ranks, "pause");
    for rank in &mut *ranks {
        assert_ne!(rank.holdings(), [""; 0]);
        rank.run("send 8; shed; compute");
        assert_eq!(rank.holdings(), [""; 0]);
    }
    meanwhile();
    together(ranks, "restart");
    let [a, b] = ranks;
    a.meet(b);
    b.meet(a);
    a.start("resume; wait");
    b.run("resume; recv 24; wait");
    a.finish();
}
