//! The devices and the settings that this build knows.

use std::sync::Arc;

use tagwire_core::device::Device;
use tagwire_core::settings::{Setting, Settings};
use tagwire_core::{Platform, Result};
use tagwire_devices::loopback::Loopback;

use crate::system::{self, Primary};
use crate::{job, names, options};

/// One row of the device table.
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name in `TAGWIRE_DEVICES`.
    pub name: &'static str,
    /// What it is, in a few words.
    pub summary: &'static str,
    /// The groups of settings that it reads, some of them shared with other devices.
    pub settings: &'static [&'static [&'static Setting]],
    /// Whether it is a software model of a card, whose timings say nothing about the card.
    pub model: bool,
    pub(crate) open: Opener,
}

impl DeviceInfo {
    /// Finds out whether the device opens, mostly by trying. The error says why it is not usable here.
    pub fn probe(&self, settings: &Settings) -> Result<()> {
        let platform = Arc::new(system::HostPlatform::new()?);
        match self.open {
            Opener::Primary(open) => open(settings, platform).map(drop),
            Opener::Boxed(open) => open(settings, platform).map(drop),
            Opener::Several(open) => open(settings, platform).map(drop),
            #[cfg(target_os = "linux")]
            Opener::Checked(check, _) => check(settings),
        }
    }
}

/// Opens a device. `ErrorKind::Invalid` means a bad setting, and fails the whole endpoint; any
/// other error means that the device is not usable here, and says why and what to do.
pub(crate) enum Opener {
    /// The one device that the endpoint calls without indirection.
    Primary(Open<Primary>),
    Boxed(Open<Box<dyn Device>>),
    /// Devices of one name, in order of preference.
    Several(Open<Vec<Box<dyn Device>>>),
    /// One whose opening the rest of the host would notice, and so has a check for probes.
    #[cfg(target_os = "linux")]
    Checked(fn(&Settings) -> Result<()>, Open<Box<dyn Device>>),
}

type Open<D> = fn(&Settings, Arc<dyn Platform>) -> Result<D>;

pub(crate) static SELF: DeviceInfo = DeviceInfo {
    name: "self",
    summary: "messages from an endpoint to itself",
    settings: &[],
    model: false,
    open: Opener::Boxed(|_, _| Ok(Box::new(Loopback::new()))),
};

/// Every device, whether or not it is usable on this host.
pub fn devices() -> impl Iterator<Item = &'static DeviceInfo> + Clone {
    [&SELF].into_iter().chain(system::DEVICES)
}

/// The device called `name`, in any letter case.
pub fn device(name: &str) -> Option<&'static DeviceInfo> {
    devices().find(|device| device.name.eq_ignore_ascii_case(name))
}

/// Every setting, once: first the general ones, then those of each device.
pub fn settings() -> Vec<&'static Setting> {
    let general = [
        options::SETTINGS,
        crate::diagnosis::SETTINGS,
        tagwire_core::SETTINGS,
        job::SETTINGS,
        names::SETTINGS,
        crate::raw::host::SETTINGS,
    ];
    let groups = general.iter().chain(devices().flat_map(|row| row.settings));
    let mut settings: Vec<&Setting> = Vec::new();
    for setting in groups.copied().flatten() {
        if settings.iter().all(|known| known.name != setting.name) {
            settings.push(setting);
        }
    }
    settings
}

/// `; did you mean NAME?` if one of `names` is close to `typed`, else nothing.
pub(crate) fn suggestion<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> String {
    let plain = |name: &str| name.to_lowercase().replace("tagwire_", "");
    let distance = |name| strsim::damerau_levenshtein(&plain(typed), &plain(name));
    let close = |name: &&'a str| distance(name) <= plain(name).len().div_ceil(2);
    let nearest = names.filter(close).min_by_key(|name| distance(name));
    nearest.map_or_else(String::new, |name| format!("; did you mean {name}?"))
}
