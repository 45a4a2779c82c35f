//! Hosts that are network namespaces, inside one user namespace, so no root is needed.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// A network namespace. It lasts as long as its keeper, which ends when its input does.
pub struct Host(Child);

impl Host {
    /// Two hosts with nothing but loopback.
    pub fn pair() -> [Self; 2] {
        let first = Self::keep(Command::new("unshare").args(["--user", "--map-root-user"]));
        let second = Self::keep(&mut first.command("unshare"));
        [first, second]
    }

    /// Two hosts on one wire: `eth0`, with 10.1.0.1 and 10.1.0.2.
    pub fn wired() -> [Self; 2] {
        let hosts = Self::pair();
        wire(&hosts, ["eth0"; 2], "10.1.0.?/24");
        hosts
    }

    fn keep(unshare: &mut Command) -> Self {
        let keeper = unshare.args(["--net", "sh", "-c", "echo ready && exec cat"]);
        let keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut host = Self(keeper.expect("these tests need unshare"));
        let mut line = String::new();
        BufReader::new(host.0.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert_eq!(
            line, "ready\n",
            "these tests need user namespaces, which this system forbids"
        );
        host.run("ip link set lo up");
        host
    }

    /// `program`, to be run on this host.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--user", "--net", "--preserve-credentials", "--target"]);
        command.arg(self.0.id().to_string()).arg(program);
        command
    }

    /// Runs a shell script, and returns what it printed.
    pub fn run(&self, script: &str) -> String {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
        let output = self.command("sh").args(["-ec", &script]).output().unwrap();
        assert!(
            output.status.success(),
            "{script}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// Drops the arriving packets that an nftables expression matches, until [`heal`](Self::heal).
    pub fn drop_input(&self, matching: &str) {
        self.run(&format!(
            "nft 'add table inet faults; add chain inet faults input {{ type filter hook input priority 0; }}; \
             add rule inet faults input {matching} counter drop'"
        ));
    }

    /// Answers every arriving packet as a closed port would, until [`heal`](Self::heal).
    pub fn reject_input(&self) {
        self.run(
            "nft 'add table inet faults; add chain inet faults input { type filter hook input priority 0; }; \
             add rule inet faults input meta l4proto tcp reject with tcp reset; \
             add rule inet faults input meta l4proto udp reject'",
        );
    }

    /// Stops dropping packets, and returns how many were dropped.
    pub fn heal(&self) -> u64 {
        let rules = self.run("nft list table inet faults; nft delete table inet faults");
        let counts = rules.split("packets ").skip(1);
        counts
            .map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap())
            .sum()
    }

    /// How many bytes `interface` has received.
    pub fn received(&self, interface: &str) -> u64 {
        let table = self.run("cat /proc/net/dev");
        let (_, counts) = table.split_once(&format!("{interface}:")).unwrap();
        counts.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Joins two hosts by a veth pair. In `subnet`, `?` stands for 1 on the first and 2 on the second.
pub fn wire(hosts: &[Host; 2], names: [&str; 2], subnet: &str) {
    let ([near, far], other) = (names, hosts[1].0.id());
    hosts[0].run(&format!(
        "ip link add {near} type veth peer name {far} netns {other}"
    ));
    for ((host, name), number) in hosts.iter().zip(names).zip(["1", "2"]) {
        // Otherwise an IPv6 address is unusable for its first second.
        let flag = if subnet.contains(':') { "nodad" } else { "" };
        let address = subnet.replace('?', number);
        host.run(&format!(
            "ip address add {address} dev {name} {flag}; ip link set {name} up"
        ));
    }
    for (host, name) in hosts.iter().zip(names) {
        host.run(&format!(
            "for _ in $(seq 200); do ip link show {name} | grep -q 'state UP' && exit; sleep 0.05; done; false"
        ));
    }
}
