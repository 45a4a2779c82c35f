//! The ports that a device may listen on.

use alloc::vec::Vec;
use core::fmt;
use core::ops::RangeInclusive;

use tagwire_core::memory::try_push;
use tagwire_core::settings::{Setting, Settings};
use tagwire_core::{Result, error};

use super::PORTS;

/// The value of `TAGWIRE_PORTS`.
#[derive(Clone, Debug)]
pub struct Ports(Vec<RangeInclusive<u16>>);

impl Ports {
    /// Reads the setting. A range is written `5000-5099` or `5000:5099`.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        Self::read(settings, &PORTS)
    }

    /// Reads another setting of the same form.
    pub fn read(settings: &Settings, setting: &Setting) -> Result<Self> {
        let text = settings.text(setting);
        let mut ranges = Vec::new();
        if text.eq_ignore_ascii_case("any") || text == "0" {
            return Ok(Self(ranges));
        }
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            let port = |text: &str| text.trim().parse().ok().filter(|port| *port != 0u16);
            let (first, last) = item.split_once(['-', ':']).unwrap_or((item, item));
            let range = port(first)
                .zip(port(last))
                .filter(|(first, last)| first <= last);
            let (first, last) = range.ok_or_else(|| setting.reject(text))?;
            try_push(&mut ranges, first..=last)?;
        }
        if ranges.is_empty() {
            return Err(setting.reject(text));
        }
        Ok(Self(ranges))
    }

    /// Each port in order; none if any will do.
    pub fn listed(&self) -> impl Iterator<Item = u16> {
        self.0.iter().cloned().flatten()
    }

    /// Offers `bind` each port until it returns something; `None` means that the port is taken.
    /// Port 0 leaves the choice to the system. It is offered a few times, since the port that
    /// the system picks for one address may be taken on the next.
    pub fn bind<T>(&self, mut bind: impl FnMut(u16) -> Result<Option<T>>) -> Result<T> {
        let any = core::iter::repeat_n(0, if self.0.is_empty() { 8 } else { 0 });
        let mut ports = any.chain(self.listed());
        let bound = ports.find_map(|port| bind(port).transpose());
        bound.unwrap_or_else(|| {
            Err(error!(
                Exhausted,
                "every port of {}={self} is in use", PORTS.name
            ))
        })
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("any");
        }
        for (at, range) in self.0.iter().enumerate() {
            write!(f, "{}{}", if at == 0 { "" } else { "," }, range.start())?;
            if range.start() != range.end() {
                write!(f, "-{}", range.end())?;
            }
        }
        Ok(())
    }
}
