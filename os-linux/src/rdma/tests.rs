//! The choice of a port, on a made-up sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use tagwire_devices::rdma::path::Fabric;
use tagwire_devices::rdma::settings::{GID, PKEY, PORT};

use super::discovery::{Candidate, find};
use super::ranking::rank;
use super::*;

struct Machine(PathBuf);

impl Machine {
    /// An iWARP card, a RoCE card whose first port is down, and a Hermon on InfiniBand.
    fn new(name: &str) -> Self {
        let root = std::env::temp_dir().join(format!("tagwire-{name}-{}", std::process::id()));
        let files = "
            infiniband_verbs/uverbs0/ibdev siw0
            infiniband_verbs/uverbs2/ibdev mlx5_0
            infiniband_verbs/uverbs10/ibdev mlx4_0
            infiniband_verbs/uverbs10/abi_version 4
            infiniband/siw0/node_type 4: RNIC
            infiniband/mlx5_0/node_type 1: CA
            infiniband/mlx5_0/ports/1/state 1: DOWN
            infiniband/mlx5_0/ports/2/state 4: ACTIVE
            infiniband/mlx5_0/ports/2/link_layer Ethernet
            infiniband/mlx5_0/ports/2/gids/1 fe80:0000:0000:0000:0202:c9ff:fe00:0001
            infiniband/mlx5_0/ports/2/gids/2 0000:0000:0000:0000:0000:ffff:c000:0201
            infiniband/mlx5_0/ports/2/gids/3 0000:0000:0000:0000:0000:ffff:c000:0201
            infiniband/mlx5_0/ports/2/gids/4 0000:0000:0000:0000:0000:0000:0000:0000
            infiniband/mlx5_0/ports/2/gid_attrs/types/1 RoCE v2
            infiniband/mlx5_0/ports/2/gid_attrs/types/2 IB/RoCE v1
            infiniband/mlx5_0/ports/2/gid_attrs/types/3 RoCE v2
            infiniband/mlx4_0/node_type 1: CA
            infiniband/mlx4_0/device/numa_node 0
            infiniband/mlx4_0/ports/1/state 4: ACTIVE
            infiniband/mlx4_0/ports/1/link_layer InfiniBand
            infiniband/mlx4_0/ports/1/gids/0 fe80:0000:0000:0000:0002:c903:0000:0001
            infiniband/mlx4_0/ports/1/pkeys/0 0xffff
            infiniband/mlx4_0/ports/1/pkeys/1 0x0002
            infiniband/mlx4_0/ports/1/pkeys/2 0x8002";
        for (path, text) in files.lines().filter_map(|line| line.trim().split_once(' ')) {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), format!("{text}\n")).unwrap();
        }
        let driver = root.join("infiniband/mlx4_0/device/driver");
        std::os::unix::fs::symlink("../../drivers/mlx4_core", driver).unwrap();
        Self(root)
    }

    fn choose(&self, wanted: Wanted, name: &str, value: &str) -> Result<Choice> {
        let mut ports = find(&self.0, Settings::default().set(name, value), wanted)?;
        rank(&mut ports, None);
        Ok(ports.remove(0).choice)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

#[test]
fn infiniband_comes_first_and_roce_takes_its_best_address() {
    let machine = Machine::new("ports");
    let Choice { card, port, .. } = machine
        .choose(Wanted::AnyCard, PORT.name, "mlx5_0")
        .unwrap();
    assert_eq!((&*card, port.number, port.gid_index), ("mlx5_0", 2, 3));
    assert_eq!(
        (port.fabric, &port.gid[12..]),
        (Fabric::Roce, &[192, 0, 2, 1][..])
    );
    for (wanted, name, value, pkey_index) in [
        (Wanted::AnyCard, PORT.name, "", 0),
        (Wanted::Hermon, PORT.name, "ANY", 0),
        (Wanted::AnyCard, PORT.name, "mlx4_0:1", 0),
        (Wanted::AnyCard, PKEY.name, "2", 2),
    ] {
        let choice = machine.choose(wanted, name, value).unwrap();
        assert_eq!(choice.node, Path::new("/dev/infiniband/uverbs10"));
        assert_eq!(
            (choice.driver_version, choice.port.pkey_index),
            (4, pkey_index)
        );
    }
}

#[test]
fn a_refusal_says_what_is_wrong_with_each_port() {
    let machine = Machine::new("refusals");
    for (name, value, reason) in [
        (PORT.name, "mlx5_0:1", "mlx5_0:1 is not active (1: DOWN)"),
        (PORT.name, "siw0", "siw0 is not an InfiniBand or RoCE card"),
        (
            PORT.name,
            "mlx5_0:x",
            "TAGWIRE_RDMA_PORT=\"mlx5_0:x\" is not valid",
        ),
        (GID.name, "4", "mlx5_0:2 has no GID 4 (TAGWIRE_RDMA_GID)"),
        (GID.name, "256", "TAGWIRE_RDMA_GID=\"256\" is not valid"),
        (PKEY.name, "7", "mlx4_0:1 is not in partition 0x0007"),
    ] {
        let error = machine.choose(Wanted::AnyCard, name, value).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
    let bare = find(
        &machine.0.join("absent"),
        &Settings::default(),
        Wanted::AnyCard,
    );
    assert!(bare.unwrap_err().to_string().contains("no RDMA card"));
}

#[test]
fn equals_take_turns_within_one_subnet_and_the_nearest_go_first() {
    let machine = Machine::new("turns");
    // Its rate, its subnet and its NUMA node.
    let ports = [
        (100, 1, 1),
        (200, 2, 1),
        (200, 1, 0),
        (200, 1, 1),
        (200, 1, 1),
    ];
    let order = |placement| {
        let make = |(number, (gigabits, subnet, node)): (u8, (u32, u8, u32))| {
            let mut port = find(&machine.0, &Settings::default(), Wanted::Hermon)
                .unwrap()
                .remove(0);
            (port.choice.port.number, port.choice.port.gid[7]) = (number, subnet);
            Candidate {
                megabits: gigabits * 1000,
                numa_node: Some(node),
                ..port
            }
        };
        let mut ports: Vec<_> = (0..).zip(ports).map(make).collect();
        rank(&mut ports, placement);
        ports
            .iter()
            .map(|it| it.choice.port.number)
            .collect::<Vec<_>>()
    };
    let on = |node, turn| {
        Some(Placement {
            numa_node: Some(node),
            turn,
        })
    };
    assert_eq!(order(None), [2, 3, 4, 1, 0]);
    assert_eq!(order(on(0, 0)), [2, 3, 4, 1, 0]);
    assert_eq!(order(on(1, 0)), [3, 4, 2, 1, 0]);
    assert_eq!(order(on(1, 1)), [4, 3, 2, 1, 0]);
}
