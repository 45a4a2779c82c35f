//! The site file, whose values lie below those of the environment and the program.

use std::fs;
use std::ops::Range;
use std::path::Path;

use tagwire_core::settings::{Kind, Setting};
use tagwire_core::{Result, error};
use tagwire_os_posix::errno::OrExplain;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub static CONFIG: Setting = Setting {
    name: "TAGWIRE_CONFIG",
    kind: Kind::Text("a path"),
    default: "/etc/tagwire.toml",
    help: "The site file, whose values hold where the environment gives none. Only the default \
           one may be missing.",
};

/// One value of the file.
pub struct Entry {
    /// The name of its variable.
    pub name: String,
    pub value: String,
    /// The file and the line.
    pub place: String,
}

/// Reads the file that was `chosen`, or else the default one if that exists.
pub fn read(chosen: Option<&str>) -> Result<Vec<Entry>> {
    let path = chosen.unwrap_or(CONFIG.default);
    if chosen.is_none() && !Path::new(path).exists() {
        return Ok(Vec::new());
    }
    let text = fs::read_to_string(path);
    let text = text.or_explain(format_args!("read the site file {path} ({})", CONFIG.name))?;
    Source { path, text: &text }.entries()
}

struct Source<'a> {
    path: &'a str,
    text: &'a str,
}

impl Source<'_> {
    fn entries(&self) -> Result<Vec<Entry>> {
        let table = DeTable::parse(self.text).map_err(|cause| {
            // The line itself may hold the job key, so only its name is repeated.
            let span = cause.span().unwrap_or_default();
            let line = self
                .text
                .lines()
                .nth(self.line_of(&span) - 1)
                .unwrap_or_default();
            let (place, cause) = (self.place_of(&span), cause.message());
            let is_word = |(name, _): &(&str, _)| !name.trim().contains(char::is_whitespace);
            match line.split_once('=').filter(is_word) {
                Some((name, _)) => {
                    let (name, form) = (name.trim(), "name = \"value\"");
                    error!(
                        Invalid,
                        "{place}: {name}: {cause}; write each setting once, as {form}"
                    )
                }
                None => error!(Invalid, "{place}: {cause}"),
            }
        })?;
        let mut entries = Vec::new();
        self.gather("", table.get_ref(), &mut entries)?;
        Ok(entries)
    }

    /// The name of a table goes before those of its keys: `retries` under `[tcp]` is `tcp_retries`.
    fn gather(&self, prefix: &str, table: &DeTable<'_>, entries: &mut Vec<Entry>) -> Result<()> {
        for (key, value) in table {
            let key_path = format!("{prefix}{}", key.get_ref().replace('-', "_"));
            if let DeValue::Table(inner) = value.get_ref() {
                self.gather(&format!("{key_path}_"), inner, entries)?;
                continue;
            }
            let (name, place) = (super::full_name(&key_path), self.place_of(&key.span()));
            if let Some(other) = entries.iter().find(|it| it.name == name) {
                return Err(error!(
                    Invalid,
                    "{place}: {name} is also set at {}", other.place
                ));
            }
            if name == CONFIG.name {
                return Err(error!(Invalid, "{place}: a site file cannot set {name}"));
            }
            let value = self.text_of(value);
            entries.push(Entry { name, value, place });
        }
        Ok(())
    }

    /// A value as it would stand in the environment.
    fn text_of(&self, value: &Spanned<DeValue<'_>>) -> String {
        match value.get_ref() {
            DeValue::String(text) => text.to_string(),
            DeValue::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| self.text_of(item)).collect();
                items.join(",")
            }
            _ => self.text[value.span()].replace('_', ""),
        }
    }

    fn line_of(&self, span: &Range<usize>) -> usize {
        1 + self
            .text
            .bytes()
            .take(span.start)
            .filter(|byte| *byte == b'\n')
            .count()
    }

    fn place_of(&self, span: &Range<usize>) -> String {
        format!("{}:{}", self.path, self.line_of(span))
    }
}
