//! The platform and the devices of Linux.

use tagwire_core::datagram;
use tagwire_core::rings::Generation::{Arbel, Hermon, Tavor};
use tagwire_devices::{hfi1, ip, ivshmem, mellanox, rdma, shm, tcp, udp, xdp};
use tagwire_os_linux as os;

use crate::catalog::{DeviceInfo, Opener};

pub use os::{Linux as System, LinuxPlatform as HostPlatform, affinity};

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
    DeviceInfo {
        name: "xdp",
        summary: "udp past the kernel's network stack, by AF_XDP; used only when listed",
        settings: &[
            ip::SETTINGS,
            udp::SETTINGS,
            xdp::SETTINGS,
            datagram::SETTINGS,
        ],
        model: false,
        open: Opener::Checked(os::xdp::check, os::xdp::open),
    },
    DeviceInfo {
        name: "ivshmem",
        summary: "memory shared with virtual machines; used only when listed",
        settings: &[
            os::ivshmem::SETTINGS,
            ivshmem::SETTINGS,
            &[&shm::MEMORY, &shm::RING],
        ],
        model: false,
        open: Opener::Boxed(|settings, platform| {
            Ok(Box::new(os::ivshmem::open(settings, platform)?))
        }),
    },
    DeviceInfo {
        name: "hfi1",
        summary: "Omni-Path cards; this driver has not run on silicon",
        settings: &[hfi1::SETTINGS, datagram::SETTINGS],
        model: false,
        open: Opener::Boxed(os::hfi1::open),
    },
    DeviceInfo {
        name: "verbs",
        summary: "InfiniBand and RoCE cards, through libibverbs; has not run on silicon",
        settings: &[
            rdma::SETTINGS,
            ip::SETTINGS,
            udp::SETTINGS,
            datagram::SETTINGS,
        ],
        model: false,
        open: Opener::Boxed(os::rdma::open_verbs),
    },
    DeviceInfo {
        name: "mellanox",
        summary: "ConnectX to ConnectX-3 cards; used only when listed; has not run on silicon",
        settings: &[
            rdma::SETTINGS,
            mellanox::SETTINGS,
            ip::SETTINGS,
            udp::SETTINGS,
            datagram::SETTINGS,
        ],
        model: false,
        open: Opener::Boxed(os::rdma::open_mellanox),
    },
    DeviceInfo {
        name: "hfi1-model",
        summary: "the hfi1 driver on a software card",
        settings: &[hfi1::SETTINGS, hfi1::model::SETTINGS, datagram::SETTINGS],
        model: true,
        open: Opener::Boxed(os::hfi1::model::open),
    },
    DeviceInfo {
        name: "hermon-model",
        summary: "the mellanox driver on a software Hermon",
        settings: &[
            rdma::SETTINGS,
            mellanox::SETTINGS,
            mellanox::model::SETTINGS,
            ip::SETTINGS,
            udp::SETTINGS,
            datagram::SETTINGS,
        ],
        model: true,
        open: Opener::Boxed(|settings, platform| os::rdma::open_model(Hermon, settings, platform)),
    },
    DeviceInfo {
        name: "arbel-model",
        summary: "the mellanox driver on a software Arbel",
        settings: &[rdma::SETTINGS],
        model: true,
        open: Opener::Boxed(|settings, platform| os::rdma::open_model(Arbel, settings, platform)),
    },
    DeviceInfo {
        name: "tavor-model",
        summary: "the mellanox driver on a software Tavor",
        settings: &[rdma::SETTINGS],
        model: true,
        open: Opener::Boxed(|settings, platform| os::rdma::open_model(Tavor, settings, platform)),
    },
];
