//! Prints the library's log on stderr, for programs that have no logger of their own.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use log::{Level, LevelFilter, Log, Metadata, Record};
use tagwire_core::Result;
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_os_posix::stderr;

use crate::diagnosis::Dialect;

pub static LOG: Setting = Setting {
    name: "TAGWIRE_LOG",
    kind: Kind::Text("off, error, warn, info, debug or trace"),
    default: "warn",
    help: "How much of the library's log to print on stderr, unless the program has installed a \
           logger of its own.",
};

static LEVEL: AtomicUsize = AtomicUsize::new(LevelFilter::Warn as usize);

pub fn level(settings: &Settings) -> Result<LevelFilter> {
    let text = settings.text(&LOG);
    match &*text.to_ascii_lowercase() {
        "warning" | "warnings" => Ok(LevelFilter::Warn),
        "errors" => Ok(LevelFilter::Error),
        "none" => Ok(LevelFilter::Off),
        name => name.parse().map_err(|_| LOG.reject(text)),
    }
}

/// Has warnings and errors printed for as long as there is no logger.
pub fn show_warnings() {
    tagwire_core::warning::set_printer(print);
}

/// A Rust program may yet install its own logger, so we take that place only if the user asks for
/// more than warnings.
pub fn install(settings: &Settings) -> Result<()> {
    let level = level(settings)?;
    if settings.chosen(&LOG).is_some() {
        LEVEL.store(level as usize, Relaxed);
    }
    show_warnings();
    let is_wanted = level > LevelFilter::Warn || Dialect::chosen().is_some();
    if is_wanted && level != LevelFilter::Off && log::set_logger(&Stderr).is_ok() {
        log::set_max_level(level);
    }
    Ok(())
}

fn print(level: Level, message: Arguments<'_>) {
    match level {
        _ if level as usize > LEVEL.load(Relaxed) => {}
        Level::Error | Level::Warn => stderr::print_folded(message),
        _ => stderr::print(format_args!("{level}: {message}")),
    }
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("tagwire")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            print(record.level(), *record.args());
        }
    }

    fn flush(&self) {}
}
