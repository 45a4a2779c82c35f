//! The `udp` device without an OS, on a virtio-net card. Peers cannot tell it from a host's.
//!
//! It uses smoltcp's packet formats and not its sockets, which would copy each packet twice more,
//! and hold up every peer behind one whose address does not resolve.

#[allow(unsafe_code)]
mod card;
mod neighbours;
mod socket;
mod station;
#[cfg(test)]
mod tests;

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::Ipv4Addr;

use card::NetCard;
use smoltcp::wire::Ipv4Cidr;
use socket::{Card, CardSocket};
use station::Station;
use tagwire_core::memory::try_push;
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Platform, Result, error};
use virtio_drivers::Hal;
use virtio_drivers::transport::Transport;

use crate::ethernet::is_remote;
use crate::ip::{Interface, Network, Ports};
use crate::udp::{self, Udp};

/// The card's address.
pub static ADDRESS: Setting = Setting {
    name: "TAGWIRE_VIRTIO_ADDRESS",
    kind: Kind::Text("an IPv4 address and the length of its prefix, as in `10.0.0.2/24`"),
    default: "",
    help: "The address of the virtio-net card.",
};

/// The way to other subnets.
pub static GATEWAY: Setting = Setting {
    name: "TAGWIRE_VIRTIO_GATEWAY",
    kind: Kind::Text("an IPv4 address on the subnet of TAGWIRE_VIRTIO_ADDRESS"),
    default: "",
    help: "The router that leads from the virtio-net card to other subnets.",
};

/// The longest IP packet.
pub static MTU: Setting = Setting {
    name: "TAGWIRE_VIRTIO_MTU",
    kind: Kind::Bytes(576, 9216),
    default: "1500",
    help: "The MTU of the virtio-net card's network.",
};

/// The settings of this module. The device also reads those of [`udp`] and [`ip`](crate::ip).
pub static SETTINGS: &[&Setting] = &[&ADDRESS, &GATEWAY, &MTU];

/// The udp device on a card that `T` reaches, with memory from `H`.
pub type Virtio<H, T> = Udp<CardSocket<NetCard<H, T>>>;

/// Takes a card for one endpoint.
pub fn open<H: Hal, T: Transport + Send>(
    transport: T,
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Virtio<H, T>> {
    let card = NetCard::new(transport, settings.size(&MTU)?, platform.clone())?;
    open_on(card, settings, platform)
}

fn open_on<C: Card>(
    card: C,
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Udp<CardSocket<C>>> {
    let subnet = subnet(settings)?;
    let any_port = 0xc000 | platform.random()? as u16;
    let port = Ports::from_settings(settings)?.listed().next();
    let station = Station {
        mac: card.mac(),
        subnet,
        gateway: gateway(settings, subnet)?,
        port: port.unwrap_or(any_port),
    };
    let mut socket = CardSocket::new(card, station, settings.size(&MTU)?, platform.now());
    socket.announce();
    udp::open(socket, network(settings, subnet)?, settings, platform)
}

fn subnet(settings: &Settings) -> Result<Ipv4Cidr> {
    let Some(text) = settings.chosen(&ADDRESS) else {
        let Setting { name, kind, .. } = &ADDRESS;
        return Err(error!(Invalid, "a virtio-net card needs {name}: {kind}"));
    };
    let parsed = text.split_once('/').and_then(|(address, prefix)| {
        let (address, prefix) = (address.parse::<Ipv4Addr>().ok()?, prefix.parse().ok()?);
        let usable = is_remote(address.into()) && prefix <= 32;
        usable.then(|| Ipv4Cidr::new(address, prefix))
    });
    parsed.ok_or_else(|| ADDRESS.reject(text))
}

fn gateway(settings: &Settings, subnet: Ipv4Cidr) -> Result<Option<Ipv4Addr>> {
    let parse = |text: &str| {
        let address = text.parse().ok().filter(|it| subnet.contains_addr(it));
        address.ok_or_else(|| GATEWAY.reject(text))
    };
    settings.chosen(&GATEWAY).map(parse).transpose()
}

fn network(settings: &Settings, subnet: Ipv4Cidr) -> Result<Network> {
    const NAME: &str = "virtio";
    let (mut name, mut interfaces) = (String::new(), Vec::new());
    name.try_reserve_exact(NAME.len())?;
    let interface = Interface {
        name: name + NAME,
        address: subnet.address().into(),
        prefix: subnet.prefix_len(),
        running: true,
    };
    try_push(&mut interfaces, interface)?;
    Network::choose(settings, interfaces)
}
