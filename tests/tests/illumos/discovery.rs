//! From a name to a port.

use std::net::{IpAddr, Ipv6Addr};

use tagwire_os_illumos::Partition;
use tagwire_tests::illumos::{HOST, LINK, Machine, PREFIX};

use crate::host::Host;

const IPV6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 7);
const IPV4: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 192, 0, 2, 7];

/// The partition key and the address that the kernel is given.
fn adapter(host: Host) -> (u32, [u8; 16]) {
    drop(host.port().unwrap());
    host.assert_holds_nothing();
    host.calls.kernel().last_adapter.unwrap()
}

fn add_link(machine: &mut Machine, name: &'static str, port: u32, key: u16) {
    let card = machine.partitions[0].1.card;
    machine
        .partitions
        .push((name, Partition { card, port, key }));
}

#[test]
fn the_first_working_link_is_taken_unless_a_name_or_key_chooses() {
    let host = || {
        Host::with(|machine| {
            add_link(machine, "a_cable_is_loose0", 2, 0x8003);
            add_link(machine, "p8002.ibp0", 1, 0x8002);
        })
    };
    assert_eq!(adapter(host()).0, 0x8001);
    assert_eq!(adapter(host().set("RDMA_PORT", "p8002.ibp0")).0, 0x8002);
    assert_eq!(adapter(host().set("RDMA_PKEY", "2")).0, 0x8002);
    (host().set("RDMA_PKEY", "3")).assert_refuses("a_cable_is_loose0: its port is not active");
    (host().set("RDMA_PORT", "net0")).assert_refuses("TAGWIRE_RDMA_PORT=net0");
    (host().set("RDMA_PORT", LINK).set("RDMA_PKEY", "2")).assert_refuses("TAGWIRE_RDMA_PKEY=2");
}

#[test]
fn ipv4_comes_before_ipv6() {
    let address =
        |addresses: &[IpAddr]| adapter(Host::with(|it| it.addresses = addresses.into())).1;
    assert_eq!(address(&[IPV6.into(), [192, 0, 2, 7].into()]), IPV4);
    assert_eq!(address(&[IPV6.into()]), IPV6.octets());
    assert_eq!(address(&[[0; 4].into(), IPV6.into()]), IPV6.octets());
    Host::with(|it| it.addresses.clear()).assert_refuses("it has no IP address");
}

#[test]
fn what_cannot_be_used_is_named() {
    Host::new("mlxcx").assert_refuses("its driver is mlxcx");
    Host::with(|it| it.partitions.clear()).assert_refuses("dladm create-part");
    Host::with(|it| it.partitions[0].1.card = 0).assert_refuses("is 0");
    Host::with(|it| it.partitions[0].1.port = 0).assert_refuses("is 0");
    Host::with(|it| it.partitions[0].1.key = 0).assert_refuses("is 0");
    Host::with(|it| it.partitions[0].1.card ^= 0x10).assert_refuses("nexus about the card");
    Host::with(|it| it.partitions[0].0 = "a_name_of_thirty_two_characters0")
        .assert_refuses("too long");
    Host::with(|it| it.revision = 3).assert_refuses("revision 3");
    (Host::new("hermon").set("RDMA_LINKS", "9000")).assert_refuses("lower TAGWIRE_RDMA_LINKS");
}

#[test]
fn ibhosts_serves_where_no_link_does() {
    let listing = |prefix: u64, more: &'static str| {
        Host::with(|machine| {
            let guid = machine.port_guid;
            machine.partitions.clear();
            machine.ibhosts = Some(format!(
                "{HOST}0-ib1 1 1\n{HOST}-ib2 {PREFIX:x} {:x}\n{HOST}-ib1 {prefix:x} {guid:x}\n{more}",
                guid + 1
            ));
        })
    };
    let host = || listing(PREFIX, "");
    assert_eq!(adapter(host()), (0xffff, [0; 16]));
    assert_eq!(adapter(host().set("RDMA_PKEY", "5")).0, 0x8005);
    (host().set("RDMA_PORT", "node7-ib2")).assert_refuses("not active");
    (host().set("RDMA_PORT", "node70-ib1")).assert_refuses("TAGWIRE_RDMA_PORT=node70-ib1");
    (listing(1, "").set("RDMA_PORT", "node7-ib1")).assert_refuses("should give this port as fe80");
    listing(PREFIX, "nonsense").assert_refuses("line 4 of ibhosts");
    assert_eq!(
        adapter(Host::with(|it| it.ibhosts = Some("nonsense".into()))),
        (0x8001, IPV4)
    );
}
