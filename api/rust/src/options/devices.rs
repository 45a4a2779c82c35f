//! From `TAGWIRE_DEVICES` to open devices.

#![allow(unsafe_code)]

use std::sync::Arc;

use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{ErrorKind, Platform, Result, error};

use crate::Devices;
use crate::catalog::{self, DeviceInfo, Opener, SELF};

pub static DEVICES: Setting = Setting {
    name: "TAGWIRE_DEVICES",
    kind: Kind::Text("device names, divided by commas"),
    default: "self,shm,hfi1,verbs,tcp",
    help: "The devices to open, in order of preference: a peer is reached by the first that can. \
           One that is not usable is skipped, and self is always there.",
};

/// The rows that the settings name, each once, after `self`.
pub fn listed(settings: &Settings) -> Result<Vec<&'static DeviceInfo>> {
    let chosen = settings.chosen(&DEVICES);
    if settings.list(&DEVICES).next().is_none() {
        return Err(DEVICES.reject(settings.text(&DEVICES)));
    }
    let mut rows = vec![&SELF];
    for name in settings.list(&DEVICES) {
        match catalog::device(name) {
            Some(row) if rows.iter().any(|listed| listed.name == row.name) => {}
            Some(row) => rows.push(row),
            // The default names devices that not every system has.
            None if chosen.is_none() => {}
            None => {
                let names = catalog::devices().map(|row| row.name);
                return Err(error!(
                    Invalid,
                    "{} names {name:?}, which is not one of {}{}",
                    DEVICES.name,
                    names.clone().collect::<Vec<_>>().join(", "),
                    catalog::suggestion(name, names)
                ));
            }
        }
    }
    Ok(rows)
}

pub fn open(settings: &Settings, platform: &Arc<dyn Platform>) -> Result<Devices> {
    // The default list names cards that are absent or unplugged on most machines.
    let level_of = |kind| match (settings.chosen(&DEVICES), kind) {
        (None, ErrorKind::Unsupported | ErrorKind::Unreachable) => log::Level::Info,
        _ => log::Level::Warn,
    };
    let rows = listed(settings)?;
    let mut devices = Devices::default();
    // SAFETY: the one caller has just opened our own platform, which compares process ids.
    unsafe { devices.set_opener(platform.clone()) };
    let mut reasons = Vec::new();
    let mut first_kind = None;
    for row in &rows {
        match open_row(row, settings, platform.clone(), &mut devices) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Invalid => return Err(error),
            Err(error) => {
                let level = level_of(error.kind());
                tagwire_core::tell!(level, "skipping the device {}: {error}", row.name);
                reasons.push(format!("{} is not usable: {error}", row.name));
                first_kind.get_or_insert(error.kind());
            }
        }
    }
    match first_kind {
        Some(kind) if reasons.len() >= rows.len() - 1 => {
            let (reasons, name) = (reasons.join(". "), DEVICES.name);
            let advice = "`tagwire info` lists the devices that are";
            let message = format_args!("{reasons}. {advice}; name one in {name}");
            Err(tagwire_core::Error::format(kind, message))
        }
        _ => Ok(devices),
    }
}

fn open_row(
    row: &DeviceInfo,
    settings: &Settings,
    platform: Arc<dyn Platform>,
    devices: &mut Devices,
) -> Result<()> {
    // SAFETY: the catalog lists only our own devices, which keep the contract.
    unsafe {
        match row.open {
            Opener::Primary(open) => devices.push_primary_trusted(open(settings, platform)?),
            Opener::Boxed(open) => devices.push_trusted(open(settings, platform)?),
            #[cfg(target_os = "linux")]
            Opener::Checked(_, open) => devices.push_trusted(open(settings, platform)?),
            Opener::Several(open) => open(settings, platform)?
                .into_iter()
                .try_for_each(|device| devices.push_trusted(device)),
        }
    }
}
