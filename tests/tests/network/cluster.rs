//! Hosts that are network namespaces, mostly inside one user namespace, so no root is needed.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// A network namespace. It lasts as long as its keeper, which ends when its input does.
pub struct Host {
    keeper: Child,
    /// The options by which `nsenter` enters its other namespaces.
    entry: &'static [&'static str],
}

impl Host {
    /// Two hosts with nothing but loopback.
    pub fn pair() -> [Self; 2] {
        let entry = &["--user", "--preserve-credentials"];
        let first = Self::keep(
            Command::new("unshare").args(["--user", "--map-root-user"]),
            entry,
        );
        let second = Self::keep(&mut first.command("unshare"), entry);
        [first, second]
    }

    /// A host with nothing but loopback, whose root is the real one.
    pub fn privileged() -> Self {
        Self::keep(&mut Command::new("unshare"), &[])
    }

    /// Two hosts on one wire: `eth0`, with 10.1.0.1 and 10.1.0.2.
    pub fn wired() -> [Self; 2] {
        let hosts = Self::pair();
        wire(&hosts, ["eth0"; 2], "10.1.0.?/24");
        hosts
    }

    fn keep(unshare: &mut Command, entry: &'static [&str]) -> Self {
        let keeper = unshare.args(["--net", "sh", "-c", "echo ready && exec cat"]);
        let keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let keeper = keeper.expect("these tests need unshare");
        let mut host = Self { keeper, entry };
        let mut line = String::new();
        BufReader::new(host.keeper.stdout.as_mut().unwrap())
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
        command.args(self.entry).args(["--net", "--target"]);
        command.arg(self.id().to_string()).arg(program);
        command
    }

    /// The process that stands for its namespace.
    pub fn id(&self) -> u32 {
        self.keeper.id()
    }

    /// Waits until the interface `name` carries packets.
    pub fn await_link(&self, name: &str) {
        self.run(&format!(
            "for _ in $(seq 200); do ip link show {name} | grep -q 'state UP' && exit; sleep 0.05; done; false"
        ));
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
        self.take_count("faults")
    }

    /// Removes an nftables table, and returns how many packets it counted.
    pub fn take_count(&self, table: &str) -> u64 {
        let rules = self.run(&format!(
            "nft list table inet {table}; nft delete table inet {table}"
        ));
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
        let _ = self.keeper.kill();
        let _ = self.keeper.wait();
    }
}

/// Joins two hosts by a veth pair. In `subnet`, `?` stands for 1 on the first and 2 on the second.
pub fn wire(hosts: &[Host; 2], names: [&str; 2], subnet: &str) {
    let ([near, far], other) = (names, hosts[1].id());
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
        host.await_link(name);
    }
}
