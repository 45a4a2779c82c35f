//! Prints the library's log on stderr, for programs that have no logger of their own.

use std::io::{self, Write};
use std::process;

use log::{LevelFilter, Log, Metadata, Record};
use tagwire_core::Result;
use tagwire_core::settings::{Kind, Setting, Settings};

pub static LOG: Setting = Setting {
    name: "TAGWIRE_LOG",
    kind: Kind::Text("off, error, warn, info, debug or trace"),
    default: "off",
    help: "How much of the library's log to print on stderr, unless the program has installed a \
           logger of its own.",
};

pub fn level(settings: &Settings) -> Result<LevelFilter> {
    let text = settings.text(&LOG);
    text.parse().map_err(|_| LOG.reject(text))
}

pub fn install(settings: &Settings) -> Result<()> {
    let level = level(settings)?;
    if level != LevelFilter::Off && log::set_logger(&Stderr).is_ok() {
        log::set_max_level(level);
    }
    Ok(())
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("tagwire")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let (id, level) = (process::id(), record.level());
            let line = format!("tagwire[{id}] {level}: {}\n", record.args());
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}
