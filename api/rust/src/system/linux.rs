//! The platform and the devices of Linux.

use tagwire_core::datagram;
use tagwire_devices::{ip, shm, tcp, udp};
use tagwire_os_linux as os;

use crate::catalog::{DeviceInfo, Opener};

pub use os::{LinuxPlatform as HostPlatform, affinity};

/// The device that an endpoint calls without indirection.
pub type Primary = os::shm::Shm;

pub static DEVICES: &[DeviceInfo] = &[
    DeviceInfo {
        name: "shm",
        summary: "shared memory between the processes of one host",
        settings: &[shm::SETTINGS],
        model: false,
        open: Opener::Primary(os::shm::open),
    },
    DeviceInfo {
        name: "tcp",
        summary: "TCP over IPv4 or IPv6",
        settings: &[ip::SETTINGS, tcp::SETTINGS, datagram::SETTINGS],
        model: false,
        open: Opener::Several(os::tcp::open),
    },
    DeviceInfo {
        name: "udp",
        summary: "reliable UDP over IPv4 or IPv6; used only when listed",
        settings: &[ip::SETTINGS, udp::SETTINGS, datagram::SETTINGS],
        model: false,
        open: Opener::Boxed(|settings, platform| Ok(Box::new(os::udp::open(settings, platform)?))),
    },
];
