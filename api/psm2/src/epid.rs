//! Endpoint ids: one route in 64 bits. The id is also the endpoint's incarnation, so the job key
//! yields its secret, and shared memory needs nothing more.
//!
//! | Bits | 63 to 60 | 59 to 28 | 27 to 12 | 11 to 0 |
//! |---|---|---|---|---|
//! | A port | the route's kind | IPv4 address | port | random |
//! | hfi1 | the route's kind | subnet, LID | random (8), context (8) | random |
//! | hfi1, from subcontext 1 | 14 | subnet, LID | random (5), subcontext (3), context (8) | random |
//! | No route | 15 | random | random | random |

use tagwire::Address;
use tagwire::raw::address::{RouteKind, Routes, Secret};

const SUBCONTEXT: RouteKind = RouteKind(14);
const NO_ROUTE: RouteKind = RouteKind(15);

fn pack(kind: RouteKind, network: u32, port: u16, random: u64) -> u64 {
    u64::from(kind.0) << 60 | u64::from(network) << 28 | u64::from(port) << 12 | random & 0xfff
}

fn unpack(id: u64) -> (RouteKind, u32, u16) {
    (
        RouteKind((id >> 60) as u8),
        (id >> 28) as u32,
        (id >> 12) as u16,
    )
}

/// The id for the first of `routes` that fits.
pub(crate) fn choose(routes: &Routes, random: u64) -> u64 {
    let mut addresses = routes.of(RouteKind::IP);
    let ip = addresses.find_map(|bytes| bytes.try_into().ok().map(u32::from_be_bytes));
    let fitting = routes.iter().find_map(|(kind, bytes)| match (kind, bytes) {
        (
            RouteKind::HFI1,
            &[
                lid_high,
                lid_low,
                context,
                subnet_high,
                subnet_low,
                ref rest @ ..,
            ],
        ) => {
            let network = u32::from_be_bytes([subnet_high, subnet_low, lid_high, lid_low]);
            let (kind, high) = match (rest, (random >> 12) as u8) {
                ([subcontext], high) => (SUBCONTEXT, high << 3 | subcontext),
                (_, high) => (kind, high),
            };
            Some(pack(
                kind,
                network,
                u16::from_be_bytes([high, context]),
                random,
            ))
        }
        (_, &[high, low]) => Some(pack(kind, ip?, u16::from_be_bytes([high, low]), random)),
        _ => None,
    });
    fitting.unwrap_or(pack(NO_ROUTE, 0, 0, 0) | random)
}

pub(crate) fn has_route(id: u64) -> bool {
    unpack(id).0 != NO_ROUTE
}

/// The LID of an id that names an Omni-Path context.
pub(crate) fn lid_of(id: u64) -> Option<u16> {
    let (kind, network, _) = unpack(id);
    matches!(kind, RouteKind::HFI1 | SUBCONTEXT).then_some(network as u16)
}

/// As much of an address as the id tells. The host stays unknown, so shared memory is tried.
pub(crate) fn address_of(id: u64) -> Address {
    let (kind, network, port) = unpack(id);
    let (network, port) = (network.to_be_bytes(), port.to_be_bytes());
    let mut routes = Routes::default();
    match kind {
        NO_ROUTE => {}
        RouteKind::HFI1 | SUBCONTEXT => {
            let route = [
                network[2],
                network[3],
                port[1],
                network[0],
                network[1],
                port[0] & 7,
            ];
            routes.push(
                RouteKind::HFI1,
                &route[..5 + usize::from(kind == SUBCONTEXT)],
            );
        }
        _ => {
            routes.push(kind, &port);
            routes.push(RouteKind::IP, &network);
        }
    }
    Address::new(id, 0, Secret::NONE, routes)
}

/// The LID or the IPv4 address in an id, or 0 if it has neither.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_epid_nid(id: u64) -> u64 {
    match unpack(id) {
        (NO_ROUTE, ..) => 0,
        (_, network, _) => lid_of(id).map_or(network.into(), u64::from),
    }
}

/// What tells apart the endpoints of one network id: a context, a port or a random number.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_epid_context(id: u64) -> u64 {
    match unpack(id) {
        (NO_ROUTE, random, _) => random.into(),
        (RouteKind::HFI1, _, port) => (port & 0xff).into(),
        (SUBCONTEXT, _, port) => (port & 0x7ff).into(),
        (.., port) => port.into(),
    }
}

/// The older name of [`psm2_epid_context`].
#[unsafe(no_mangle)]
pub extern "C" fn psm2_epid_port(id: u64) -> u64 {
    psm2_epid_context(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    const IPV6: (RouteKind, &[u8]) = (RouteKind::IP, &[0xfd; 16]);
    const IPV4: (RouteKind, &[u8]) = (RouteKind::IP, &[10, 1, 2, 3]);
    const TCP: (RouteKind, &[u8]) = (RouteKind::TCP, &[0x12, 0x34]);
    const HFI1: (RouteKind, &[u8]) = (RouteKind::HFI1, &[1, 2, 3, 4, 5]);
    const SHARED: (RouteKind, &[u8]) = (RouteKind::HFI1, &[1, 2, 3, 4, 5, 6]);

    fn routes(entries: &[(RouteKind, &[u8])]) -> Routes {
        let mut routes = Routes::default();
        assert!(entries.iter().all(|entry| routes.push(entry.0, entry.1)));
        routes
    }

    #[test]
    fn an_id_carries_the_first_route_that_fits() {
        for (all, kept, nid, context) in [
            (
                &[TCP, IPV6, IPV4, HFI1][..],
                &[TCP, IPV4][..],
                0x0a01_0203,
                0x1234,
            ),
            (&[HFI1, TCP, IPV4], &[HFI1], 0x0102, 3),
            (&[TCP, IPV6, HFI1], &[HFI1], 0x0102, 3),
            (&[SHARED], &[SHARED], 0x0102, 0x603),
            (&[TCP, IPV6], &[], 0, u32::MAX.into()),
        ] {
            let id = choose(&routes(all), u64::MAX);
            assert_eq!(*address_of(id).routes(), routes(kept));
            assert_eq!((psm2_epid_nid(id), psm2_epid_context(id)), (nid, context));
            assert_eq!(has_route(id), !kept.is_empty());
            assert_ne!(id, choose(&routes(all), 0));
        }
    }
}
