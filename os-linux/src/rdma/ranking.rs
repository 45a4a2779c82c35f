//! The order in which ports are tried.

use std::cmp::Reverse;

use tagwire_devices::rdma::path::{FULL_MEMBER, Fabric};

use super::discovery::Candidate;
use crate::placement::Placement;

impl Candidate {
    /// Ports of the same class are equally good, and a lower class is better.
    pub(super) fn class(&self) -> impl Ord + use<> {
        let port = &self.choice.port;
        let is_roce = port.fabric == Fabric::Roce;
        let has_no_address = is_roce && std::net::Ipv6Addr::from(port.gid).is_unicast_link_local();
        let is_limited = self.partition & FULL_MEMBER == 0;
        (
            has_no_address || is_limited,
            is_roce,
            Reverse(self.megabits),
        )
    }

    /// What ports that surely reach each other share. IPv4 is taken to have 24 bits of that.
    fn subnet(&self) -> ([u8; 16], u16) {
        let mut prefix = self.choice.port.gid;
        let is_ipv4 = std::net::Ipv6Addr::from(prefix).to_ipv4_mapped().is_some();
        prefix[if is_ipv4 { 15 } else { 8 }..].fill(0);
        (prefix, self.partition)
    }
}

/// Puts the best first. Hosts that are alike all start with the same subnet, and with a `placement`
/// they spread over its best ports.
pub(super) fn rank(ports: &mut [Candidate], placement: Option<Placement>) {
    ports.sort_by_key(|port| (port.class(), port.subnet()));
    let Some(Placement { numa_node, turn }) = placement else {
        return;
    };
    let is_far = |port: &Candidate| port.numa_node != numa_node;
    for equals in ports.chunk_by_mut(|a, b| a.class() == b.class() && a.subnet() == b.subnet()) {
        equals.sort_by_key(is_far);
        for group in equals.chunk_by_mut(|a, b| is_far(a) == is_far(b)) {
            group.rotate_left(turn as usize % group.len());
        }
    }
}
