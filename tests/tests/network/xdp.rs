//! The xdp device. BPF needs real root, so these hosts are in no user namespace.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use crate::cluster::{Host, wire};
use crate::promptly;
use crate::rank::{Rank, together};

const PORT: &str = "PORTS=5000";
const TRIPS: u64 = 300;

macro_rules! cases {
    ($($case:ident),+ $(,)?) => {
        mod as_root {$(
            #[test]
            #[ignore = "needs root, ip and nft; run by make xdp"]
            fn $case() {
                super::$case();
            }
        )+}
    };
}

cases!(
    short_messages_bypass_the_kernel,
    over_ipv6,
    with_jumbo_frames,
    through_a_router,
    a_peer_on_udp,
    runs_that_nobody_cut_apart,
    any_queue_delivers,
    the_same_port_at_another_address_is_left_alone,
    a_stream_of_long_messages_detaches_the_program,
    five_percent_loss,
    a_link_flap,
    a_neighbour_that_changes_its_address,
    a_killed_rank_leaves_nothing,
    a_second_rank_goes_on_as_udp,
    the_capabilities_are_the_ones_named,
);

fn wired(subnet: &str) -> [Host; 2] {
    let hosts = [(); 2].map(|()| Host::privileged());
    wire(&hosts, ["eth0"; 2], subnet);
    hosts
}

/// Two hosts on subnets of their own, and the router between them. Each cable has four queues.
fn routed() -> ([Host; 2], Host) {
    let (hosts, router) = ([(); 2].map(|()| Host::privileged()), Host::privileged());
    router.run("echo 1 >/proc/sys/net/ipv4/ip_forward");
    for (host, n) in hosts.iter().zip(1..) {
        let (queues, far) = ("numtxqueues 4 numrxqueues 4", host.id());
        router.run(&format!(
            "ip link add to{n} {queues} type veth peer name eth0 {queues} netns {far}; \
             ip address add 10.{n}.0.254/24 dev to{n}; ip link set to{n} up"
        ));
        host.run(&format!(
            "ip address add 10.{n}.0.1/24 dev eth0; ip link set eth0 up; \
             ip route add default via 10.{n}.0.254"
        ));
        host.await_link("eth0");
    }
    (hosts, router)
}

/// Runs `story` while ranks on tcp and udp keep up an exchange over the same interfaces.
fn beside_other_traffic(hosts: &[Host; 2], story: impl FnOnce()) {
    struct Ending<'a>(&'a AtomicBool);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let mut others = ["tcp", "udp"].map(|device| Rank::pair(hosts, device, &[]));
    let is_over = &AtomicBool::new(false);
    scope(|threads| {
        threads.spawn(move || {
            while !is_over.load(Ordering::Relaxed) {
                sleep(Duration::from_millis(20));
                (others.iter_mut()).for_each(|ranks| together(ranks, "both 2; wait"));
            }
        });
        let _ending = Ending(is_over);
        story();
    });
}

/// Two ranks on `xdp`, with a link that has carried messages of every length.
fn linked(hosts: &[Host; 2], settings: &[&str]) -> [Rank; 2] {
    let mut ranks = Rank::pair(hosts, "xdp", settings);
    together(&mut ranks, "both 16; wait");
    assert_eq!(ranks.each_mut().map(|it| it.run("device")), ["xdp"; 2]);
    ranks
}

/// How many packets for port 5000 the firewall of `host` sees in each direction during a ping-pong.
fn seen_by_firewall(host: &Host, ranks: &mut [Rank; 2]) -> [u64; 2] {
    // By then the ranks have asked again for a neighbour that had not resolved.
    together(ranks, "idle 150");
    for hook in ["input", "output"] {
        host.run(&format!(
            "nft 'add table inet {hook}s; add chain inet {hook}s watch {{ type filter hook {hook} priority 0; }}; \
             add rule inet {hook}s watch udp dport 5000 counter'"
        ));
    }
    ranks[0].start(&format!("ping {TRIPS}"));
    ranks[1].run(&format!("pong {TRIPS}"));
    ranks[0].finish();
    ["inputs", "outputs"].map(|table| host.take_count(table))
}

/// Pings and repeats take the socket, and a busy machine causes some in any round.
#[track_caller]
fn assert_bypass(hosts: &[Host; 2], ranks: &mut [Rank; 2]) {
    for host in hosts {
        let mut seen = Vec::new();
        let is_bypassed = (0..20).any(|_| {
            seen = seen_by_firewall(host, ranks).into();
            seen.iter().all(|count| *count < TRIPS / 2)
        });
        assert!(is_bypassed, "the kernel saw {seen:?} packets");
    }
}

fn program_on(host: &Host) -> Option<String> {
    let link = host.run("ip link show eth0");
    let (_, rest) = link.split_once("prog/xdp id ")?;
    Some(rest.split_whitespace().next()?.into())
}

fn bypasses_in_each_mode(hosts: &[Host; 2]) {
    beside_other_traffic(hosts, || {
        for (mode, shown) in [("Generic", " xdpgeneric "), ("driver", " xdp ")] {
            let mut ranks = linked(hosts, &[PORT, &format!("XDP_MODE={mode}")]);
            assert!(hosts[0].run("ip link show eth0").contains(shown));
            assert_bypass(hosts, &mut ranks);
        }
    });
}

fn short_messages_bypass_the_kernel() {
    bypasses_in_each_mode(&wired("10.1.0.?/24"));
}

fn over_ipv6() {
    bypasses_in_each_mode(&wired("fd00:1::?/64"));
}

fn with_jumbo_frames() {
    for subnet in ["10.1.0.?/24", "fd00:1::?/64"] {
        let hosts = wired(subnet);
        hosts
            .iter()
            .for_each(|host| _ = host.run("ip link set eth0 mtu 9000"));
        bypasses_in_each_mode(&hosts);
    }
}

fn through_a_router() {
    let (hosts, _router) = routed();
    bypasses_in_each_mode(&hosts);
}

fn a_peer_on_udp() {
    let hosts = wired("10.1.0.?/24");
    beside_other_traffic(&hosts, || {
        let [mut a, mut b] =
            [(0, "xdp"), (1, "udp")].map(|(at, it)| Rank::open(&hosts[at], it, &[PORT]));
        a.meet(&mut b);
        b.meet(&mut a);
        let mut ranks = [a, b];
        together(&mut ranks, "both 32; wait");
        assert_eq!(ranks.each_mut().map(|it| it.run("device")), ["xdp", "udp"]);
        // Its kernel takes the frames that we make. This also shows that the count can be high.
        assert!(
            seen_by_firewall(&hosts[1], &mut ranks)
                .iter()
                .all(|count| *count >= TRIPS)
        );
    });
}

/// Over veth, a run of short packets arrives as one datagram that would fit a frame.
fn runs_that_nobody_cut_apart() {
    let hosts = wired("10.1.0.?/24");
    let mut ranks = linked(&hosts, &["UDP_MAX_PACKET=512", "DATAGRAM_BUFFERS=32K"]);
    together(&mut ranks, "both 16; wait");
}

fn any_queue_delivers() {
    let (hosts, router) = routed();
    // The queue that a veth receives on is the one that its peer sent on.
    for (queue, held, is_bypassed) in [(3, 4, true), (3, 2, false), (1, 2, true)] {
        for n in 0..4 {
            let cpus = if n == queue {
                "$(cat /proc/irq/default_smp_affinity)"
            } else {
                "0"
            };
            router.run(&format!(
                "unshare --mount sh -ec 'mount -t sysfs none /sys; \
                 echo {cpus} | tee /sys/class/net/to[12]/queues/tx-{n}/xps_cpus'"
            ));
        }
        let mut ranks = linked(
            &hosts,
            &[PORT, "XDP_MODE=driver", &format!("XDP_QUEUES={held}")],
        );
        match is_bypassed {
            true => assert_bypass(&hosts, &mut ranks),
            false => assert!(seen_by_firewall(&hosts[0], &mut ranks)[0] >= TRIPS),
        }
    }
}

fn the_same_port_at_another_address_is_left_alone() {
    let hosts = wired("10.1.0.?/24");
    hosts[0].run("ip address add 10.1.0.3/24 dev eth0");
    let _holder = Rank::open(&hosts[0], "xdp", &[PORT, "INTERFACES=10.1.0.1"]);
    assert!(program_on(&hosts[0]).is_some());
    // A sender on xdp completes its checksums, so only the address tells these packets apart.
    let mut a = Rank::open(&hosts[0], "udp", &[PORT, "INTERFACES=10.1.0.3"]);
    let mut b = Rank::open(&hosts[1], "xdp", &[PORT]);
    a.meet(&mut b);
    b.meet(&mut a);
    let mut ranks = [a, b];
    together(&mut ranks, "both 8; wait");
    let [arrived, _] = seen_by_firewall(&hosts[0], &mut ranks);
    assert!(arrived >= TRIPS);
    assert_bypass_of_sends(&hosts[1], &mut ranks);
}

/// Were they lost, their repeats would take the socket.
#[track_caller]
fn assert_bypass_of_sends(host: &Host, ranks: &mut [Rank; 2]) {
    assert!((0..20).any(|_| seen_by_firewall(host, ranks)[1] < TRIPS / 2));
}

fn a_stream_of_long_messages_detaches_the_program() {
    let hosts = wired("10.1.0.?/24");
    let mut ranks = linked(&hosts, &[PORT]);
    let is_detached = (0..20).any(|_| {
        together(&mut ranks, "both 256; wait");
        program_on(&hosts[0]).is_none()
    });
    assert!(is_detached);
    // The queue is still held, so a newcomer cannot keep the interface.
    let mut second = Rank::pair(&hosts, "xdp", &[]);
    together(&mut second, "both 16; wait");
    assert_eq!(second[0].run("device"), "udp");
    assert_bypass(&hosts, &mut ranks);
}

fn five_percent_loss() {
    let (hosts, router) = routed();
    // Otherwise the filter sees, and drops, 64 KiB at a time.
    hosts
        .iter()
        .for_each(|host| _ = host.run("ip link set eth0 gso_max_segs 1"));
    router.run(
        "nft 'add table inet faults; add chain inet faults forward { type filter hook forward priority 0; }; \
         add rule inet faults forward numgen random mod 100 lt 5 counter drop'",
    );
    beside_other_traffic(&hosts, || {
        assert_bypass(&hosts, &mut linked(&hosts, &[PORT]));
    });
    assert!(router.heal() > 20);
}

fn a_link_flap() {
    let hosts = wired("10.1.0.?/24");
    beside_other_traffic(&hosts, || {
        for mode in ["XDP_MODE=generic", "XDP_MODE=driver"] {
            let mut ranks = linked(&hosts, &[PORT, mode]);
            hosts[0].run("ip link set eth0 down");
            ranks
                .iter_mut()
                .for_each(|rank| rank.start("both 16; wait"));
            sleep(Duration::from_millis(500));
            hosts[0].run("ip link set eth0 up");
            promptly(|| ranks.each_mut().map(Rank::finish));
            assert_bypass(&hosts, &mut ranks);
        }
    });
}

fn a_neighbour_that_changes_its_address() {
    let (hosts, router) = routed();
    let mut ranks = linked(&hosts, &[PORT]);
    assert_bypass(&hosts, &mut ranks);
    router.run("ip link set to1 address 02:00:00:00:00:77");
    hosts[0].run("ip neighbour flush dev eth0");
    promptly(|| together(&mut ranks, "both 16; wait"));
    together(&mut ranks, "idle 2000");
    assert_bypass(&hosts, &mut ranks);
}

fn a_killed_rank_leaves_nothing() {
    let hosts = wired("10.1.0.?/24");
    beside_other_traffic(&hosts, || {
        let [mut survivor, victim] = linked(&hosts, &[PORT]);
        assert!(program_on(&hosts[1]).is_some());
        survivor.run("recv 1");
        drop(victim);
        assert_eq!(program_on(&hosts[1]), None);
        let error = promptly(|| survivor.fail("wait"));
        assert!(error.contains("10.1.0.2"), "{error}");
        drop(survivor);
        assert_bypass(&hosts, &mut linked(&hosts, &[PORT]));
    });
}

fn a_second_rank_goes_on_as_udp() {
    let hosts = wired("10.1.0.?/24");
    let mut first = linked(&hosts, &[PORT]);
    let program = program_on(&hosts[0]);
    for mode in ["XDP_MODE=generic", "XDP_MODE=driver"] {
        let mut second = Rank::pair(&hosts, "xdp", &[mode]);
        together(&mut second, "both 16; wait");
        assert_eq!(second[0].run("device"), "udp");
    }
    assert_eq!(program_on(&hosts[0]), program);
    assert_bypass(&hosts, &mut first);
}

fn the_capabilities_are_the_ones_named() {
    let [host, _other] = wired("10.1.0.?/24");
    let open_with = |capabilities: &str, memory: u32| {
        let rank = env!("CARGO_BIN_EXE_network-rank");
        host.run(&format!(
            "(echo open; sleep 1) | TAGWIRE_DEVICES=xdp TAGWIRE_LOG=info prlimit --memlock={memory} \
             setpriv --bounding-set=-all{capabilities} {rank} 2>&1 | sed -n '/xdp/p; /^ok/{{p;q}}'"
        ))
    };
    let all = ",+net_raw,+net_admin,+bpf";
    for (capabilities, memory, expected) in [
        (
            "",
            1 << 20,
            "as udp: the process lacks CAP_NET_RAW, CAP_NET_ADMIN, CAP_BPF",
        ),
        (
            ",+net_raw,+net_admin",
            1 << 20,
            "as udp: the process lacks CAP_BPF,",
        ),
        (all, 1 << 20, "as udp: cannot lock 4608 KiB"),
        (all, 8 << 20, "xdp holds 1 queues of eth0"),
    ] {
        let said = open_with(capabilities, memory);
        let is_said_once = said.matches(expected).count() == 1;
        assert!(is_said_once && said.ends_with("ok \n"), "{said}");
    }
}
