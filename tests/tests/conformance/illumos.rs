//! The devices as illumos has them: the portable POSIX paths, and `daplt` on a stand-in kernel.

use std::sync::Arc;

use tagwire::raw::Platform;
use tagwire::settings::Settings;
use tagwire::{Devices, Result};
use tagwire_core::device::Device;
use tagwire_devices::shm::Shm;
use tagwire_os_illumos::Illumos;
use tagwire_os_illumos::mellanox::Cards;
use tagwire_os_posix as posix;
use tagwire_tests::illumos::StandIn;

use crate::rig::{Parts, Rig};

type Os = Illumos<StandIn>;

fn open(name: &str, settings: &Settings) -> Result<Parts> {
    let platform: Arc<dyn Platform> = Arc::new(posix::platform::Host::<Os>::new()?);
    let host = platform.clone();
    let opened: Vec<Box<dyn Device>> = match name {
        // SAFETY: `Sockets` has sound memory, and illumos has no single copy.
        "shm" => vec![Box::new(unsafe {
            Shm::new_trusted(posix::shm::Sockets::<Os>::new()?, settings, host)
        }?)],
        "tcp" => posix::tcp::open::<Os>(settings, host)?,
        "udp" => vec![Box::new(posix::udp::open(settings, host)?)],
        _ => vec![Cards::new(StandIn::new("hermon")).device(settings, host)?],
    };
    let mut devices = Devices::default();
    devices.push(Box::new(tagwire_devices::loopback::Loopback::new()))?;
    for device in opened {
        // SAFETY: our own devices keep the contract.
        unsafe { devices.push_trusted(device)? };
    }
    Ok((platform, devices))
}

fn rig(device: &'static str) -> Rig {
    Rig::new(device).opened_by(open)
}

device!(shm: rig("shm"));
device!(tcp: rig("tcp"));
device!(udp: rig("udp"));
device!(mellanox: rig("mellanox"));
