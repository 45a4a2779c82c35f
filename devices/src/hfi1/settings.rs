//! Which units to open, and how.

use tagwire_core::settings::{Kind, Setting, Settings, parse_number};
use tagwire_core::{Result, error};

use super::MOST_SHARERS;

/// The most units that one endpoint uses.
pub const MAX_RAILS: usize = 4;

static UNIT: Setting = Setting {
    name: "TAGWIRE_HFI1_UNIT",
    kind: Kind::Text("any, or the number of a unit"),
    default: "any",
    help: "The Omni-Path card to use; by default those on this NUMA node take turns.",
};
static PORT: Setting = Setting {
    name: "TAGWIRE_HFI1_PORT",
    kind: Kind::Number(0, 1),
    default: "0",
    help: "The port of the Omni-Path card, which has only port 1; 0 means any.",
};
static LEVEL: Setting = Setting {
    name: "TAGWIRE_HFI1_SL",
    kind: Kind::Number(0, 31),
    default: "0",
    help: "The Omni-Path service level.",
};
static PARTITION_KEY: Setting = Setting {
    name: "TAGWIRE_HFI1_PKEY",
    kind: Kind::Number(0, 0xffff),
    default: "0x8001",
    help: "The Omni-Path partition key: one from the port's table, and not a management key.",
};
static RAILS: Setting = Setting {
    name: "TAGWIRE_HFI1_RAILS",
    kind: Kind::Text("off, all, or up to four different unit:port pairs such as 0:1,1:1"),
    default: "off",
    help: "Omni-Path cards to use together, in place of one; all orders them by subnet prefix.",
};
static SHARING: Setting = Setting {
    name: "TAGWIRE_HFI1_SHARING",
    kind: Kind::Number(1, MOST_SHARERS as u64),
    default: "",
    help: "How many endpoints share each Omni-Path context. Unset, as few as give one to every rank \
           that the launcher has put on this host.",
};

/// The settings of this device.
pub static SETTINGS: &[&Setting] = &[&UNIT, &PORT, &LEVEL, &PARTITION_KEY, &RAILS, &SHARING];

/// How many endpoints are to share a context, if the settings say.
pub fn chosen_sharers(settings: &Settings) -> Result<Option<u8>> {
    let number = settings.chosen(&SHARING).map(|_| settings.number(&SHARING));
    Ok(number.transpose()?.map(|number| number as u8))
}

/// Which units to open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Units {
    /// The best single one.
    Any,
    /// Every usable one, as rails.
    All,
    /// These, in this order.
    Listed(heapless::Vec<u32, MAX_RAILS>),
}

/// The values of the [`SETTINGS`].
#[derive(Clone, Debug)]
pub struct Options {
    /// Which units to open.
    pub units: Units,
    /// The service level.
    pub level: u8,
    /// The partition key, which is not a management key.
    pub partition_key: u16,
    /// Whether both of those are the defaults.
    pub is_default_path: bool,
}

impl Options {
    /// Reads and checks them.
    pub fn read(settings: &Settings) -> Result<Self> {
        settings.check(&PORT)?;
        let unit = match settings.text(&UNIT) {
            any if any.eq_ignore_ascii_case("any") => Units::Any,
            text => list([text].into_iter())
                .filter(|_| !text.contains(':'))
                .ok_or_else(|| UNIT.reject(text))?,
        };
        let units = match settings.text(&RAILS) {
            off if off.eq_ignore_ascii_case("off") => unit,
            all if all.eq_ignore_ascii_case("all") => Units::All,
            text => list(settings.list(&RAILS)).ok_or_else(|| RAILS.reject(text))?,
        };
        let partition_key = settings.number(&PARTITION_KEY)? as u16;
        // The top bit tells full members from limited ones.
        let unfit = match partition_key & 0x7fff {
            0 => "names no partition",
            0x7fff => "is a management key",
            _ => {
                return Ok(Self {
                    units,
                    level: settings.number(&LEVEL)? as u8,
                    partition_key,
                    is_default_path: settings
                        .chosen(&LEVEL)
                        .or(settings.chosen(&PARTITION_KEY))
                        .is_none(),
                });
            }
        };
        let Setting { name, default, .. } = PARTITION_KEY;
        Err(error!(
            Invalid,
            "{name}={partition_key:#06x} {unfit}: use an application's key, such as {default}"
        ))
    }
}

fn list<'a>(items: impl Iterator<Item = &'a str>) -> Option<Units> {
    let mut units = heapless::Vec::new();
    for item in items {
        let (unit, port) = item.split_once(':').unwrap_or((item, "1"));
        let unit = u32::try_from(parse_number(unit)?).ok()?;
        if parse_number(port)? > 1 || units.contains(&unit) {
            return None;
        }
        units.push(unit).ok()?;
    }
    (!units.is_empty()).then_some(Units::Listed(units))
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    fn read(setting: &Setting, value: &str) -> Result<Options> {
        Options::read(Settings::default().set(setting.name, value))
    }

    #[test]
    fn units_are_chosen_by_number_or_as_rails() {
        let listed = |units: &[u32]| Units::Listed(units.try_into().unwrap());
        assert_eq!(read(&UNIT, "").unwrap().units, Units::Any);
        assert_eq!(read(&UNIT, "2").unwrap().units, listed(&[2]));
        assert_eq!(read(&RAILS, "All").unwrap().units, Units::All);
        assert_eq!(read(&RAILS, "1:1, 0:1").unwrap().units, listed(&[1, 0]));
    }

    #[test]
    fn a_bad_value_names_its_setting() {
        let cases: [(&Setting, &[&str]); 5] = [
            (&UNIT, &["-1", "0:1", "first"]),
            (&PORT, &["2"]),
            (&LEVEL, &["32"]),
            (
                &PARTITION_KEY,
                &["0", "0x8000", "0x7fff", "0xffff", "0x18001"],
            ),
            (&RAILS, &["0:2", "0:1,0:1", "0,1,2,3,4", ",", "0:"]),
        ];
        for (setting, values) in cases {
            for value in values {
                let error = read(setting, value).unwrap_err().to_string();
                assert!(error.starts_with(setting.name), "{error}");
            }
        }
    }
}
