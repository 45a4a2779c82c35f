//! The platform and the devices of illumos.

#![allow(unsafe_code)]

use tagwire_core::datagram;
use tagwire_devices::{ip, mellanox, rdma, shm, tcp, udp};
use tagwire_os_illumos::mellanox::Cards;
use tagwire_os_illumos::{Illumos, Native};
use tagwire_os_posix as posix;

use crate::catalog::{DeviceInfo, Opener};

pub use tagwire_os_illumos::affinity;

pub type System = Illumos<Native>;
pub type HostPlatform = posix::platform::Host<System>;

/// The device that an endpoint calls without indirection.
pub type Primary = shm::Shm<posix::shm::Sockets<System>>;

static CARDS: Cards<Native> = Cards::new(Native);

pub static DEVICES: &[DeviceInfo] = &[
    DeviceInfo {
        name: "shm",
        summary: "shared memory between the processes of one host",
        settings: &[shm::SETTINGS],
        model: false,
        open: Opener::Primary(|settings, platform| {
            // SAFETY: `Sockets` has sound memory, and illumos has no single copy.
            unsafe { Primary::new_trusted(posix::shm::Sockets::new()?, settings, platform) }
        }),
    },
    DeviceInfo {
        name: "mellanox",
        summary: "Tavor, Arbel and Hermon cards; used only when listed; has not run on silicon",
        settings: &[rdma::SETTINGS, mellanox::SETTINGS],
        model: false,
        open: Opener::Boxed(|settings, platform| CARDS.device(settings, platform)),
    },
    DeviceInfo {
        name: "tcp",
        summary: "TCP over IPv4 or IPv6",
        settings: &[ip::SETTINGS, tcp::SETTINGS, datagram::SETTINGS],
        model: false,
        open: Opener::Several(posix::tcp::open::<System>),
    },
    DeviceInfo {
        name: "udp",
        summary: "reliable UDP over IPv4 or IPv6; used only when listed",
        settings: &[ip::SETTINGS, udp::SETTINGS, datagram::SETTINGS],
        model: false,
        open: Opener::Boxed(|settings, platform| {
            Ok(Box::new(posix::udp::open(settings, platform)?))
        }),
    },
];
