//! Asks Linux which interfaces lead to other hosts. An address has room for only a few, and a host
//! with containers or virtual machines may have dozens that do not.

use std::io;

use tagwire_devices::ip::Reach;

use crate::netlink::{LINK_HEADER, Netlink, attribute};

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

/// Gives `visit` the attributes of each link of our network namespace.
fn each_link(mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    Netlink::open()?.list(libc::RTM_GETLINK, &[0; LINK_HEADER], |link| {
        visit(link.get(LINK_HEADER..).unwrap_or_default());
    })
}
