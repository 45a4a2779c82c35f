//! Chooses a port, its address and its partition from what sysfs says.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use tagwire_core::settings::{Settings, parse_number};
use tagwire_core::{Result, error};
use tagwire_devices::rdma::path::{Fabric, Port};
use tagwire_devices::rdma::settings::{GID, PKEY, PORT};

/// The bit of a partition key that tells full members from limited ones.
const FULL_MEMBER: u64 = 0x8000;

/// Which cards will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// Any whose reliable connections we can set up ourselves, which iWARP and EFA cards are not.
    AnyCard,
    /// Those of the `mlx4` driver.
    Hermon,
}

/// An active port.
#[derive(Debug)]
pub struct Choice {
    /// The name of its card, such as `mlx5_0`.
    pub card: String,
    /// The card's device file.
    pub node: PathBuf,
    /// The version of the interface to the card's own driver.
    pub driver_version: u64,
    /// The port, without what only an open card tells.
    pub port: Port,
}

struct Wishes<'a> {
    card: Option<&'a str>,
    port: Option<u8>,
    gid: Option<u8>,
    pkey: u64,
}

impl<'a> Wishes<'a> {
    fn read(settings: &'a Settings) -> Result<Self> {
        let (place, gid) = (settings.text(&PORT), settings.text(&GID));
        let byte = |text| parse_number(text).and_then(|number| u8::try_from(number).ok());
        let (card, port) = match place.split_once(':') {
            None => ((!place.eq_ignore_ascii_case("any")).then_some(place), None),
            Some((card, port)) => {
                let port = byte(port).filter(|port| *port > 0 && !card.is_empty());
                (Some(card), Some(port.ok_or_else(|| PORT.reject(place))?))
            }
        };
        let is_auto = gid.eq_ignore_ascii_case("auto");
        let gid = (!is_auto).then(|| byte(gid).ok_or_else(|| GID.reject(gid)));
        Ok(Self {
            card,
            port,
            gid: gid.transpose()?,
            pkey: settings.number(&PKEY)?,
        })
    }
}

/// The contents of a file, or nothing: sysfs fails the read of an unused table entry.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).map_or(String::new(), |text| text.trim().into())
}

/// The numbers of the entries of `folder` that are called `prefix` and a number, in order.
fn numbered(folder: &Path, prefix: &str) -> Vec<u16> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let number = |entry: fs::DirEntry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix(prefix)?
            .parse()
            .ok()
    };
    let mut numbers: Vec<u16> = entries.filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

/// `classes` is `/sys/class`.
pub(super) fn choose(classes: &Path, settings: &Settings, wanted: Wanted) -> Result<Choice> {
    let (wishes, nodes) = (Wishes::read(settings)?, classes.join("infiniband_verbs"));
    let mut reasons = Vec::new();
    for node in numbered(&nodes, "uverbs")
        .iter()
        .map(|number| format!("uverbs{number}"))
    {
        let card = read(nodes.join(&node).join("ibdev"));
        let folder = classes.join("infiniband").join(&card);
        if let Err(reason) = check_card(&folder, &card, &wishes, wanted) {
            reasons.push(format!("{card} {reason}"));
            continue;
        }
        for number in numbered(&folder.join("ports"), "") {
            match describe_port(
                &folder.join(format!("ports/{number}")),
                number as u8,
                &wishes,
            ) {
                Ok(port) => {
                    return Ok(Choice {
                        card,
                        driver_version: parse_number(&read(nodes.join(&node).join("abi_version")))
                            .unwrap_or(0),
                        node: Path::new("/dev/infiniband").join(node),
                        port,
                    });
                }
                Err(reason) => reasons.push(format!("{card}:{number} {reason}")),
            }
        }
    }
    Err(match reasons.is_empty() {
        true => error!(
            Unsupported,
            "this machine has no RDMA card, or ib_uverbs is not loaded"
        ),
        false => error!(Unsupported, "no RDMA port will do: {}", reasons.join("; ")),
    })
}

fn not_chosen() -> String {
    format!("is not what {} names", PORT.name)
}

fn check_card(
    folder: &Path,
    card: &str,
    wishes: &Wishes<'_>,
    wanted: Wanted,
) -> Result<(), String> {
    let driver = fs::read_link(folder.join("device/driver")).unwrap_or_default();
    if wishes.card.is_some_and(|chosen| chosen != card) {
        Err(not_chosen())
    } else if !read(folder.join("node_type")).starts_with("1:") {
        Err("is not an InfiniBand or RoCE card".into())
    } else if wanted == Wanted::Hermon && !driver.ends_with("mlx4_core") {
        Err("is not a Hermon (ConnectX to ConnectX-3), so use the verbs device".into())
    } else {
        Ok(())
    }
}

fn describe_port(folder: &Path, number: u8, wishes: &Wishes<'_>) -> Result<Port, String> {
    if wishes.port.is_some_and(|chosen| chosen != number) {
        return Err(not_chosen());
    }
    let state = read(folder.join("state"));
    if !state.starts_with("4:") {
        return Err(format!("is not active ({state})"));
    }
    let is_roce = read(folder.join("link_layer")) == "Ethernet";
    let gid_index = match wishes.gid {
        None if is_roce => best_gid(folder).ok_or("has no address")?,
        chosen => chosen.unwrap_or(0),
    };
    let gid = gid(folder, gid_index).ok_or(format!("has no GID {gid_index} ({})", GID.name))?;
    let is_chosen = |index: &u16| {
        let key = parse_number(&read(folder.join(format!("pkeys/{index}"))));
        key.is_some_and(|key| key | FULL_MEMBER == wishes.pkey | FULL_MEMBER)
    };
    let pkey_index = match wishes.pkey {
        0 => 0,
        pkey => (numbered(&folder.join("pkeys"), "")
            .into_iter()
            .find(is_chosen))
        .ok_or(format!("is not in partition {pkey:#06x} ({})", PKEY.name))?,
    };
    Ok(Port {
        fabric: if is_roce {
            Fabric::Roce
        } else {
            Fabric::InfiniBand
        },
        number,
        gid: gid.octets(),
        gid_index,
        pkey_index,
        lid: 0,
        always_global: false,
        mtu: 0,
        reads: 0,
    })
}

fn gid(folder: &Path, index: u8) -> Option<Ipv6Addr> {
    let gid: Ipv6Addr = read(folder.join(format!("gids/{index}"))).parse().ok()?;
    // An unused entry has a prefix at most.
    (gid.to_bits() as u64 != 0).then_some(gid)
}

/// Only RoCE v2 crosses routers, and only with an address that is not link-local.
fn best_gid(folder: &Path) -> Option<u8> {
    let rank = |index: u16| {
        let index = u8::try_from(index).ok()?;
        let gid = gid(folder, index)?;
        let is_v1 = read(folder.join(format!("gid_attrs/types/{index}"))) != "RoCE v2";
        let is_local = gid.is_unicast_link_local();
        Some(((is_v1, gid.to_ipv4_mapped().is_none(), is_local), index))
    };
    let ranked = numbered(&folder.join("gids"), "")
        .into_iter()
        .filter_map(rank);
    ranked.min().map(|(_, index)| index)
}

#[cfg(test)]
mod tests {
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
                infiniband/mlx4_0/ports/1/pkeys/1 0x8002";
            for (path, text) in files.lines().filter_map(|line| line.trim().split_once(' ')) {
                fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
                fs::write(root.join(path), format!("{text}\n")).unwrap();
            }
            let driver = root.join("infiniband/mlx4_0/device/driver");
            std::os::unix::fs::symlink("../../drivers/mlx4_core", driver).unwrap();
            Self(root)
        }

        fn choose(&self, wanted: Wanted, name: &str, value: &str) -> Result<Choice> {
            choose(&self.0, Settings::default().set(name, value), wanted)
        }
    }

    impl Drop for Machine {
        fn drop(&mut self) {
            fs::remove_dir_all(&self.0).unwrap();
        }
    }

    #[test]
    fn the_first_port_that_will_do_is_chosen() {
        let machine = Machine::new("ports");
        let Choice { card, port, .. } = machine.choose(Wanted::AnyCard, PORT.name, "").unwrap();
        assert_eq!((&*card, port.number, port.gid_index), ("mlx5_0", 2, 3));
        assert_eq!(
            (port.fabric, &port.gid[12..]),
            (Fabric::Roce, &[192, 0, 2, 1][..])
        );
        for (wanted, name, value, pkey_index) in [
            (Wanted::Hermon, PORT.name, "ANY", 0),
            (Wanted::AnyCard, PORT.name, "mlx4_0:1", 0),
            (Wanted::AnyCard, PKEY.name, "2", 1),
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
        let bare = choose(
            &machine.0.join("absent"),
            &Settings::default(),
            Wanted::AnyCard,
        );
        assert!(bare.unwrap_err().to_string().contains("no RDMA card"));
    }
}
