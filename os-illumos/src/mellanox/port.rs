//! From the name of a partition link, or of an entry in `ibhosts`, to a port of a card.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tagwire_core::settings::Settings;
use tagwire_core::{Error, Result, error};
use tagwire_devices::mellanox::ibhosts;
use tagwire_devices::rdma::settings::{PKEY, PORT};
use tagwire_os_posix::errno::{OrExplain, explain};
use zerocopy::FromZeros;

use super::file::{File, Request};
use super::nexus::{CardFacts, Nexus, PortFacts};
use crate::{Calls, Links, Partition};

const IBHOSTS: &str = "/etc/dapl/ibhosts";
const DEFAULT_KEY: u16 = 0xffff;
/// The bit of a partition key that tells full members from limited ones.
const FULL_MEMBER: u16 = 0x8000;

/// A port that is ready for use.
pub struct Port {
    pub partition: Partition,
    pub card: CardFacts,
    pub facts: PortFacts,
    /// The address of the partition link. A port from `ibhosts` has none.
    pub address: Option<IpAddr>,
}

struct Candidate {
    name: String,
    partition: Partition,
    /// What `ibhosts` gives as the port's prefix and GUID, if the name is from there.
    listed_gid: Option<(u64, u64)>,
}

/// The first working port that the settings allow: a partition link's, or else one in `ibhosts`.
pub fn choose<C: Calls>(calls: &C, settings: &Settings) -> Result<Port> {
    let wanted = Some(settings.text(&PORT)).filter(|name| !name.eq_ignore_ascii_case("any"));
    let key = Some(settings.number(&PKEY)? as u16).filter(|key| *key != 0);
    let mut candidates = partition_links(calls, wanted, key)?;
    if candidates.is_empty() {
        candidates = listed_ports(calls, wanted, key)?;
    }
    let mut first_failure = None;
    for candidate in candidates {
        match examine(calls, &candidate) {
            Ok(port) => return Ok(port),
            Err(error) => {
                let text = format_args!("{}: {error}", candidate.name);
                first_failure.get_or_insert(Error::format(error.kind(), text));
            }
        }
    }
    Err(first_failure.unwrap_or_else(|| match (wanted, key) {
        (None, None) => error!(
            Unsupported,
            "no InfiniBand partition link is up with an IP address, and {IBHOSTS} lists no port \
             of this host; see `dladm create-part` and `ipadm create-addr`"
        ),
        _ => error!(
            Invalid,
            "neither a partition link (see `dladm show-part`) nor a port of this host in \
             {IBHOSTS} matches {}={} and {}={}",
            PORT.name,
            settings.text(&PORT),
            PKEY.name,
            settings.text(&PKEY)
        ),
    }))
}

fn partition_links<C: Calls>(
    calls: &C,
    wanted: Option<&str>,
    key: Option<u16>,
) -> Result<Vec<Candidate>> {
    let mut names = match wanted {
        Some(name) => vec![name.into()],
        None => calls.interfaces()?,
    };
    names.sort_unstable();
    names.dedup();
    let links = calls.links().or_explain("list the data links")?;
    let mut candidates = Vec::new();
    for name in names {
        let partition = links
            .partition(&name)
            .or_explain(format_args!("ask about the link {name}"))?;
        let has_key = |it: &Partition| key.is_none_or(|key| (key ^ it.key) & !FULL_MEMBER == 0);
        candidates.extend(partition.filter(has_key).map(|partition| Candidate {
            name,
            partition,
            listed_gid: None,
        }));
    }
    Ok(candidates)
}

fn listed_ports<C: Calls>(
    calls: &C,
    wanted: Option<&str>,
    key: Option<u16>,
) -> Result<Vec<Candidate>> {
    let file = match calls.read(IBHOSTS) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        file => file.or_explain(format_args!("read {IBHOSTS}"))?,
    };
    let host = calls.host_name().or_explain("get this host's name")?;
    let mut candidates = Vec::new();
    for entry in ibhosts::parse(&file) {
        let entry = entry?;
        if let Some(port) = entry.port_of(&host)
            && wanted.is_none_or(|name| name == entry.name)
        {
            candidates.push(Candidate {
                name: entry.name.into(),
                partition: Partition {
                    card: entry.card_guid(),
                    port: port.into(),
                    key: key.map_or(DEFAULT_KEY, |key| key | FULL_MEMBER),
                },
                listed_gid: Some((entry.prefix, entry.port_guid)),
            });
        }
    }
    Ok(candidates)
}

fn examine<C: Calls>(calls: &C, candidate: &Candidate) -> Result<Port> {
    let partition = candidate.partition;
    if partition.card == 0 || partition.port == 0 || partition.key == 0 {
        return Err(error!(Invalid, "its card, port or partition key is 0"));
    }
    let nexus = Nexus::open(calls)?;
    let (card, facts) = (nexus.card(partition.card)?, nexus.port(partition)?);
    let (prefix, guid) = (facts.prefix, facts.guid);
    let address = match candidate.listed_gid {
        None => Some(link_address(calls, &candidate.name)?),
        Some(listed) if listed == (prefix, guid) => None,
        Some(_) => {
            return Err(error!(
                Invalid,
                "{IBHOSTS} should give this port as {prefix:016x} {guid:016x}"
            ));
        }
    };
    Ok(Port {
        partition,
        card,
        facts,
        address,
    })
}

/// `SIOCGLIFADDR`, with a `lifreq` whose socket address is of either family.
#[derive(FromZeros)]
#[repr(C, align(8))]
struct QueryAddress {
    name: [u8; 32],
    unused: [u32; 2],
    family_and_port: u32,
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    rest: [u8; 312],
}

const _: () = assert!(size_of::<QueryAddress>() == 376);

// SAFETY: the size is the kernel's, and it holds only integers.
unsafe impl Request for QueryAddress {
    const NUMBER: u32 = 0xc078_6971;
    const PURPOSE: &str = "get its IP address";
}

/// The link's IPv4 address, or else its IPv6 one.
fn link_address<C: Calls>(calls: &C, name: &str) -> Result<IpAddr> {
    for ipv6 in [false, true] {
        let mut query = QueryAddress::new_zeroed();
        if name.len() >= query.name.len() {
            return Err(error!(Invalid, "its name is too long for an interface"));
        }
        query.name[..name.len()].copy_from_slice(name.as_bytes());
        let asked = File::socket(calls, ipv6).and_then(|socket| socket.try_control(&mut query));
        let address = match ipv6 {
            false => IpAddr::V4(Ipv4Addr::from(query.ipv4)),
            true => IpAddr::V6(Ipv6Addr::from(query.ipv6)),
        };
        match asked {
            Ok(()) if !address.is_unspecified() => return Ok(address),
            Err(cause)
                if !matches!(cause.raw_os_error(), Some(libc::ENXIO | libc::EAFNOSUPPORT)) =>
            {
                return Err(explain(QueryAddress::PURPOSE, cause));
            }
            _ => {}
        }
    }
    Err(error!(
        Unreachable,
        "it has no IP address; see `ipadm create-addr`"
    ))
}
