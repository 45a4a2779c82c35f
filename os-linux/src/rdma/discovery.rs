//! Finds the active ports, each with its address and its partition, from what sysfs says.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use tagwire_core::settings::{Settings, parse_number};
use tagwire_core::{Result, error};
use tagwire_devices::rdma::path::{FULL_MEMBER, Fabric, Port};
use tagwire_devices::rdma::settings::{GID, PKEY, PORT};

/// DSCP 26 with ECN, which RoCE networks usually make lossless.
const USUAL_TRAFFIC_CLASS: u8 = 106;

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

/// A port, with what it is ranked and connected by.
#[derive(Debug)]
pub(super) struct Candidate {
    pub choice: Choice,
    /// The key at its `pkey_index`.
    pub partition: u16,
    pub traffic_class: u8,
    pub megabits: u32,
    pub numa_node: Option<u32>,
}

struct Wishes<'a> {
    card: Option<&'a str>,
    port: Option<u8>,
    gid: Option<u8>,
    pkey: u16,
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
            pkey: settings.number(&PKEY)? as u16,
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

/// The ports that will do, of which there is at least one. `classes` is `/sys/class`.
pub(super) fn find(classes: &Path, settings: &Settings, wanted: Wanted) -> Result<Vec<Candidate>> {
    let (wishes, nodes) = (Wishes::read(settings)?, classes.join("infiniband_verbs"));
    let (mut found, mut reasons) = (Vec::new(), Vec::new());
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
            let port_folder = folder.join(format!("ports/{number}"));
            match describe_port(&port_folder, number as u8, &wishes) {
                Ok((port, partition)) => found.push(Candidate {
                    choice: Choice {
                        card: card.clone(),
                        driver_version: parse_number(&read(nodes.join(&node).join("abi_version")))
                            .unwrap_or(0),
                        node: Path::new("/dev/infiniband").join(&node),
                        port,
                    },
                    partition,
                    traffic_class: traffic_class(&folder, &port),
                    megabits: megabits(&read(port_folder.join("rate"))).unwrap_or(0),
                    numa_node: read(folder.join("device/numa_node")).parse().ok(),
                }),
                Err(reason) => reasons.push(format!("{card}:{number} {reason}")),
            }
        }
    }
    if !found.is_empty() {
        return Ok(found);
    }
    Err(match reasons.is_empty() {
        true => error!(
            Unsupported,
            "this machine has no RDMA card, or ib_uverbs is not loaded"
        ),
        false => error!(Unsupported, "no RDMA port will do: {}", reasons.join("; ")),
    })
}

/// Reads a rate such as `2.5 Gb/sec (1X SDR)`.
fn megabits(rate: &str) -> Option<u32> {
    Some((rate.split(' ').next()?.parse::<f32>().ok()? * 1000.0) as u32)
}

/// The vendor's driver lets an administrator name a class for the whole port.
fn traffic_class(card: &Path, port: &Port) -> u8 {
    let rules = read(card.join(format!("tc/{}/traffic_class", port.number)));
    let global = (rules.lines()).find_map(|line| line.strip_prefix("Global tclass=")?.parse().ok());
    match port.fabric {
        Fabric::Roce => global.unwrap_or(USUAL_TRAFFIC_CLASS),
        _ => 0,
    }
}

/// The index and the value of the first key in the `wanted` partition, or with 0 in any. A full
/// membership comes before a limited one, since two limited members cannot talk.
fn partition(folder: &Path, wanted: u16) -> Option<(u16, u16)> {
    let mut limited = None;
    for index in numbered(&folder.join("pkeys"), "") {
        let key = parse_number(&read(folder.join(format!("pkeys/{index}")))).unwrap_or(0) as u16;
        match key & !FULL_MEMBER {
            0 => {}
            name if wanted != 0 && name != wanted & !FULL_MEMBER => {}
            _ if key & FULL_MEMBER != 0 => return Some((index, key)),
            _ => _ = limited.get_or_insert((index, key)),
        }
    }
    // A RoCE port may show no table, and is then in the default partition.
    limited.or((wanted == 0).then_some((0, 0xffff)))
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

fn describe_port(folder: &Path, number: u8, wishes: &Wishes<'_>) -> Result<(Port, u16), String> {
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
    let (pkey_index, key) = partition(folder, wishes.pkey).ok_or(format!(
        "is not in partition {:#06x} ({})",
        wishes.pkey, PKEY.name
    ))?;
    let port = Port {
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
    };
    Ok((port, key))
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
