//! Settings. Each is defined once, as a [`Setting`] beside the code that reads it.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use crate::{Error, Result, error};

/// The definition of a setting.
#[derive(Debug)]
pub struct Setting {
    /// The name of its environment variable.
    pub name: &'static str,
    /// What it accepts.
    pub kind: Kind,
    /// Its value when it is not set, as a user would type it.
    pub default: &'static str,
    /// What it does, in a sentence.
    pub help: &'static str,
}

/// What a setting accepts. Space around a value and the case of its letters do not matter.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// A whole number from the first to the second, in decimal or after `0x`.
    Number(u64, u64),
    /// A count of bytes from the first to the second; `K`, `M` and `G` are powers of 1024.
    Bytes(u64, u64),
    /// A time from the first to the second, in `us`, `ms`, `s`, `min` or `h`; seconds if bare.
    Time(Duration, Duration),
    /// On or off.
    Switch,
    /// Text of the form described, which its reader parses and, if bad, [rejects](Setting::reject).
    Text(&'static str),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(least, most) => write!(f, "a whole number from {least} to {most}"),
            Self::Bytes(least, most) => {
                write!(f, "{} to {} bytes", ByteCount(*least), ByteCount(*most))
            }
            Self::Time(least, most) => {
                write!(
                    f,
                    "a time from {least:?} to {most:?}, in us, ms, s, min or h"
                )
            }
            Self::Switch => f.write_str("on or off"),
            Self::Text(form) => f.write_str(form),
        }
    }
}

struct ByteCount(u64);

impl fmt::Display for ByteCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.trailing_zeros() % 64 / 10).min(3);
        write!(
            f,
            "{}{}",
            self.0 >> (10 * power),
            ["", "K", "M", "G"][power as usize]
        )
    }
}

impl Setting {
    /// The error for a `value` that this setting does not accept.
    pub fn reject(&self, value: &str) -> Error {
        error!(
            Invalid,
            "{}={value:?} is not valid: it takes {}", self.name, self.kind
        )
    }
}

/// The values chosen for some settings; the others keep their defaults.
#[derive(Clone, Default)]
pub struct Settings {
    chosen: Vec<(String, String)>,
}

impl Settings {
    /// Chooses a value, which is checked when it is read. An empty one restores the default.
    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.chosen.retain(|(chosen, _)| chosen != name);
        if !value.trim().is_empty() {
            self.chosen.push((name.into(), value.trim().into()));
        }
        self
    }

    /// [`set`](Self::set) that reports a lack of memory, and then changes nothing.
    pub fn try_set(&mut self, name: &str, value: &str) -> Result<()> {
        let own = |text: &str| {
            let mut owned = String::new();
            owned.try_reserve_exact(text.len()).map(|()| owned + text)
        };
        let entry = (own(name)?, own(value.trim())?);
        self.chosen.try_reserve(1)?;
        self.set(name, "");
        if !entry.1.is_empty() {
            self.chosen.push(entry);
        }
        Ok(())
    }

    /// The names that were given a value.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.chosen.iter().map(|(name, _)| name.as_str())
    }

    /// The value that was chosen, if any.
    pub fn chosen(&self, setting: &Setting) -> Option<&str> {
        let (_, value) = self.chosen.iter().find(|(name, _)| name == setting.name)?;
        Some(value)
    }

    /// The value as text.
    pub fn text(&self, setting: &Setting) -> &str {
        self.chosen(setting).unwrap_or(setting.default)
    }

    /// The items of a value that commas or spaces divide.
    pub fn list(&self, setting: &Setting) -> impl Iterator<Item = &str> + Clone + use<'_> {
        let items = self
            .text(setting)
            .split(|c: char| c == ',' || c.is_whitespace());
        items.filter(|item| !item.is_empty())
    }

    /// The value of a [`Kind::Number`] or [`Kind::Bytes`].
    pub fn number(&self, setting: &Setting) -> Result<u64> {
        let text = self.text(setting);
        let number = match setting.kind {
            Kind::Number(least, most) => parse_number(text).filter(|n| (least..=most).contains(n)),
            Kind::Bytes(least, most) => parse_bytes(text).filter(|n| (least..=most).contains(n)),
            _ => None,
        };
        number.ok_or_else(|| setting.reject(text))
    }

    /// [`number`](Self::number), capped at what this machine can address.
    pub fn size(&self, setting: &Setting) -> Result<usize> {
        Ok(usize::try_from(self.number(setting)?).unwrap_or(usize::MAX))
    }

    /// The value of a [`Kind::Time`].
    pub fn time(&self, setting: &Setting) -> Result<Duration> {
        let text = self.text(setting);
        let time = match setting.kind {
            Kind::Time(least, most) => parse_time(text).filter(|t| (least..=most).contains(t)),
            _ => None,
        };
        time.ok_or_else(|| setting.reject(text))
    }

    /// The value of a [`Kind::Switch`].
    pub fn switch(&self, setting: &Setting) -> Result<bool> {
        let text = self.text(setting);
        let among = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
        match () {
            () if among(["on", "1", "yes", "y", "true"]) => Ok(true),
            () if among(["off", "0", "no", "n", "false"]) => Ok(false),
            () => Err(setting.reject(text)),
        }
    }

    /// Checks the value against its kind, whether or not anything will read it.
    pub fn check(&self, setting: &Setting) -> Result<()> {
        match setting.kind {
            _ if self.text(setting).is_empty() => Ok(()),
            Kind::Number(..) | Kind::Bytes(..) => self.number(setting).map(drop),
            Kind::Time(..) => self.time(setting).map(drop),
            Kind::Switch => self.switch(setting).map(drop),
            Kind::Text(_) => Ok(()),
        }
    }
}

/// Reads a whole number, in decimal or after `0x`.
pub fn parse_number(text: &str) -> Option<u64> {
    let text = text.trim();
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Reads a count of bytes such as `4096`, `64K` or `1.5 GiB`.
pub fn parse_bytes(text: &str) -> Option<u64> {
    const UNITS: [(&[&str], u64); 4] = [
        (&["", "b"], 1),
        (&["k", "kb", "kib"], 1 << 10),
        (&["m", "mb", "mib"], 1 << 20),
        (&["g", "gb", "gib"], 1 << 30),
    ];
    parse_number(text).or_else(|| parse_scaled(text, &UNITS))
}

/// Reads a time such as `30`, `500ms` or `1.5 min`.
pub fn parse_time(text: &str) -> Option<Duration> {
    const UNITS: [(&[&str], u64); 6] = [
        (&["ns"], 1),
        (&["us", "µs"], 1_000),
        (&["ms"], 1_000_000),
        (
            &["", "s", "sec", "secs", "second", "seconds"],
            1_000_000_000,
        ),
        (&["m", "min", "mins", "minute", "minutes"], 60_000_000_000),
        (&["h", "hour", "hours"], 3_600_000_000_000),
    ];
    parse_scaled(text, &UNITS).map(Duration::from_nanos)
}

/// Reads a decimal and a unit. A part of a byte or a nanosecond is dropped, but is a mistake if
/// it was typed as such.
fn parse_scaled(text: &str, units: &[(&[&str], u64)]) -> Option<u64> {
    let text = text.trim();
    let end = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    let (number, unit) = text.split_at(end);
    let named = |names: &[&str]| {
        names
            .iter()
            .any(|name| name.eq_ignore_ascii_case(unit.trim()))
    };
    let scale = units.iter().find(|(names, _)| named(names))?.1;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let whole = match whole {
        "" if !fraction.is_empty() => 0,
        digits => digits.parse::<u64>().ok()?,
    };
    let mut part = 0;
    for digit in fraction.bytes().rev() {
        let digit = digit.checked_sub(b'0').filter(|it| *it == 0 || scale > 1)?;
        part = (part + u64::from(digit) * scale) / 10;
    }
    whole.checked_mul(scale)?.checked_add(part)
}

/// How long a peer may say nothing, in a handshake or later, before it counts as lost.
pub static SILENCE_TIMEOUT: Setting = Setting {
    name: "TAGWIRE_SILENCE_TIMEOUT",
    kind: Kind::Time(
        Duration::from_millis(10),
        Duration::from_secs(30 * 24 * 3600),
    ),
    default: "1h",
    help: "How long a peer may leave us unanswered before it counts as lost.",
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("0", 0),
            (" 64k ", 65536),
            ("1.5 GiB", 3 << 29),
            ("0x1B", 27),
            ("0.1G", 107_374_182),
            (".5G", 1 << 29),
            ("4.0", 4),
        ] {
            assert_eq!(parse_bytes(text), Some(bytes), "{text}");
        }
        for text in [
            "",
            "-1",
            "1.5",
            "K",
            "1e3",
            ".M",
            "1,000",
            "1.2.3M",
            "99999999999G",
        ] {
            assert_eq!(parse_bytes(text), None, "{text}");
        }
    }

    #[test]
    fn a_bad_value_names_the_variable_and_what_it_takes() {
        let mut settings = Settings::default();
        settings.set(SILENCE_TIMEOUT.name, "1ms");
        let message = alloc::format!("{}", settings.time(&SILENCE_TIMEOUT).unwrap_err());
        assert!(message.contains("TAGWIRE_SILENCE_TIMEOUT=\"1ms\"") && message.contains("10ms"));
        settings.set(SILENCE_TIMEOUT.name, "1.5 MIN");
        assert_eq!(settings.time(&SILENCE_TIMEOUT), Ok(Duration::from_secs(90)));
        assert_eq!(parse_time("0ns"), Some(Duration::ZERO));
        assert_eq!(parse_time("2 Hours"), parse_time("120 mins"));
        assert_eq!(parse_time("30 seconds"), Some(Duration::from_secs(30)));
        settings.set(SILENCE_TIMEOUT.name, "");
        assert_eq!(
            settings.time(&SILENCE_TIMEOUT),
            Ok(Duration::from_secs(3600))
        );
    }
}
