//! Warnings that reach the user even in a program that has no logger.
//!
//! A library may not install a logger unasked: the program's own would then be refused. So while
//! logging is off, warnings go to a printer of the hosting layer's instead.

use core::fmt::Arguments;

use log::LevelFilter;
pub use log::{Level, log};
use spin::RwLock;

use crate::memory::HAS_ROOM_FOR_CODE;

/// Shows a warning or an error to the user.
pub type Printer = fn(Level, Arguments<'_>);

static PRINTER: RwLock<Option<Printer>> = RwLock::new(None);

/// Chooses what prints while logging is off.
pub fn set_printer(printer: Printer) {
    // A forked child may find the lock taken. The printer is then set already.
    if let Some(mut slot) = PRINTER.try_write() {
        *slot = Some(printer);
    }
}

/// The printer, while logging is off.
#[inline(always)]
pub fn printer() -> Option<Printer> {
    let is_needed = HAS_ROOM_FOR_CODE && log::max_level() == LevelFilter::Off;
    is_needed.then(|| *PRINTER.try_read()?)?
}

/// Gives a message to the printer, or else to the log.
#[doc(hidden)]
#[macro_export]
macro_rules! tell {
    ($level:expr, $($message:tt)+) => {
        match $crate::warning::printer() {
            Some(printer) => printer($level, format_args!($($message)+)),
            None => $crate::warning::log!($level, $($message)+),
        }
    };
}

/// `log::warn!`, which is printed even if the program has no logger.
#[doc(hidden)]
#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => {
        $crate::tell!($crate::warning::Level::Warn, $($message)+)
    };
}

/// The same for `log::error!`.
#[doc(hidden)]
#[macro_export]
macro_rules! alert {
    ($($message:tt)+) => {
        $crate::tell!($crate::warning::Level::Error, $($message)+)
    };
}
