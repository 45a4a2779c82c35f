//! What the tcp and udp devices share: which interfaces and ports to use, what to tell peers, and
//! in which order to try what they tell us.

mod interface;
mod network;
mod ports;
#[cfg(test)]
mod tests;

pub use interface::{Interface, Reach};
pub(crate) use network::port_of;
pub use network::{MAX_ROUTES, Network, Route, RouteList};
pub use ports::Ports;
use tagwire_core::settings::{Kind, Setting};

/// The interfaces to use.
pub static INTERFACES: Setting = Setting {
    name: "TAGWIRE_INTERFACES",
    kind: Kind::Text(
        "`auto`, or a list of interface names (`eth0`, `ib*`), addresses and subnets (`10.1.0.0/16`)",
    ),
    default: "auto",
    help: "The network interfaces that tcp and udp use, best first. `auto` takes all that are up, \
           and loopback if there is no other.",
};

/// The ports to listen on.
pub static PORTS: Setting = Setting {
    name: "TAGWIRE_PORTS",
    kind: Kind::Text("`any`, or a list of ports and ranges from 1 to 65535 (`5000-5099,6000`)"),
    default: "any",
    help: "The ports that tcp and udp may listen on. Each endpoint takes the first that is free.",
};

/// The interfaces to use at once.
pub static RAILS: Setting = Setting {
    name: "TAGWIRE_RAILS",
    kind: Kind::Text("`off`, `auto`, or a list of up to 5 interface names, addresses and subnets"),
    default: "off",
    help: "The interfaces that tcp and udp use at once, for bandwidth and fail-over. `auto` takes \
           one address of each interface, in the order of their subnets.",
};

/// The settings of this module.
pub static SETTINGS: &[&Setting] = &[&INTERFACES, &PORTS, &RAILS];
