//! Asks Linux which interfaces lead to other hosts. An address has room for only a few, and a host
//! with containers or virtual machines may have dozens that do not.

use std::io::{self, Read};

use socket2::{Domain, Socket, Type};
use tagwire_devices::ip::Reach;

use crate::errno::retry;

/// The lengths of `nlmsghdr`, `ifinfomsg` and `rtattr`.
const MESSAGE_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;
/// The kernel fills no more than this with one part of its answer.
const LONGEST_ANSWER: usize = 32 << 10;

/// The interfaces that are less than [`Reach::Outward`], by name.
pub struct Survey(Vec<(Vec<u8>, Reach)>);

impl Survey {
    /// What the kernel will not tell is left out, and those interfaces keep their usual order.
    pub fn take() -> Self {
        let mut found = Vec::new();
        if let Err(cause) = each_link(|link| found.extend(judge(link))) {
            log::debug!("cannot ask for the kinds of the network interfaces: {cause}");
        }
        for line in std::fs::read_to_string("/proc/net/route")
            .unwrap_or_default()
            .lines()
        {
            let fields: Vec<_> = line.split_whitespace().collect();
            // The default route has no destination and no mask.
            if let [name, "00000000", _, _, _, _, _, "00000000", ..] = fields[..] {
                found.retain(|(other, _)| other != name.as_bytes());
            }
        }
        Self(found)
    }

    /// `label` is the name of an interface, or of an alias such as `eth0:1`.
    pub fn reach(&self, label: &str) -> Reach {
        let name = label.split(':').next().unwrap_or(label).as_bytes();
        let found = self.0.iter().find(|(other, _)| other == name);
        found.map_or(Reach::Outward, |(_, reach)| *reach)
    }
}

/// The name and reach of a link with these attributes, unless it leads outward.
fn judge(link: &[u8]) -> Option<(Vec<u8>, Reach)> {
    let text = |bytes, kind| attribute(bytes, kind)?.strip_suffix(b"\0");
    let reach = match text(attribute(link, libc::IFLA_LINKINFO)?, libc::IFLA_INFO_KIND)? {
        b"dummy" => Reach::DeadEnd,
        b"veth" if attribute(link, libc::IFLA_LINK_NETNSID).is_none() => Reach::DeadEnd,
        b"veth" | b"bridge" | b"tun" => Reach::Virtual,
        _ => return None,
    };
    Some((text(link, libc::IFLA_IFNAME)?.to_vec(), reach))
}

/// The value of the first attribute of a kind.
fn attribute(mut bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(ATTRIBUTE_HEADER..len)?;
        if u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        bytes = bytes.get(len.next_multiple_of(4)..)?;
    }
}

/// Gives `visit` the attributes of each link of our network namespace.
fn each_link(mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    let route = Some(libc::NETLINK_ROUTE.into());
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, route)?;
    let mut request = [0; MESSAGE_HEADER + LINK_HEADER];
    let (len, flags) = (
        request.len() as u32,
        (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16,
    );
    request[..4].copy_from_slice(&len.to_ne_bytes());
    request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
    request[6..8].copy_from_slice(&flags.to_ne_bytes());
    retry(|| socket.send(&request))?;
    let mut answer = vec![0; LONGEST_ANSWER];
    loop {
        let len = retry(|| socket.read(&mut answer))?;
        let mut rest = &answer[..len];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            // Anything else says that the list is over, or that it failed.
            if u16::from_ne_bytes([e, f]) != libc::RTM_NEWLINK {
                return Ok(());
            }
            let len = u32::from_ne_bytes([a, b, c, d]) as usize;
            let attributes = rest.get(MESSAGE_HEADER + LINK_HEADER..len);
            visit(attributes.ok_or(io::ErrorKind::InvalidData)?);
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
