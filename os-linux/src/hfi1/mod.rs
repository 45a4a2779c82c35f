//! Finding and opening Omni-Path cards, or their model.

#[doc(hidden)]
pub mod abi;
mod choice;
mod context;
mod discovery;
mod machine;
mod mapping;
pub mod model;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use discovery::Unit;
pub use machine::{Machine, Node};
use tagwire_core::datagram::{Lossy, Reliable};
use tagwire_core::device::Device;
use tagwire_core::memory::try_box;
use tagwire_core::settings::Settings;
use tagwire_core::{ErrorKind, Platform, Result};
use tagwire_devices::hfi1::{Hfi1, MAX_RAILS, Options, Units};
use tagwire_os_posix::readiness::{Interest, Readiness};

use self::choice::Placement;
use crate::Epoll;

/// The cards of this machine.
pub fn units() -> Vec<Unit> {
    discovery::units(&machine::Installed)
}

/// Opens the `hfi1` device.
pub fn open(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Box<dyn Device>> {
    open_on(Arc::new(machine::Installed), settings, platform)
}

/// [`open`], on the cards of `machine`.
pub fn open_on(
    machine: Arc<dyn Machine>,
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Box<dyn Device>> {
    let carrier = Lossy::new(open_rails(machine, settings)?, settings, platform.random()?)?;
    Ok(try_box(Reliable::new(carrier, settings, platform)?)?)
}

/// Opens a context on each card that the settings choose.
pub fn open_rails(machine: Arc<dyn Machine>, settings: &Settings) -> Result<Hfi1> {
    let options = Options::read(settings)?;
    let present = discovery::units(&*machine);
    let candidates = choice::candidates(&present, &options.units, Placement::current())?;
    let wanted = if options.units == Units::Any {
        1
    } else {
        MAX_RAILS
    };

    let mut waiter = Epoll::new()?;
    let (mut rails, mut failure) = (Vec::new(), None);
    for unit in &candidates {
        match context::open(&machine, unit, &options) {
            Ok((context, descriptor)) => {
                waiter.add(descriptor, 0, Interest::READ)?;
                rails.push(context);
            }
            Err(error) if matches!(options.units, Units::Listed(_)) => return Err(error),
            // Another process may have taken the last context since we looked.
            Err(error) => {
                log::info!(
                    "{} passes over unit {}: {error}",
                    machine.name(),
                    unit.number
                );
                failure.get_or_insert(error);
            }
        }
        if rails.len() == wanted {
            break;
        }
    }
    match waiter.descriptor().filter(|_| !rails.is_empty()) {
        Some(descriptor) => Ok(Hfi1::new(
            machine.name(),
            rails,
            descriptor,
            Arc::new(waiter),
        )),
        None => Err(failure.unwrap_or(ErrorKind::Unsupported.into())),
    }
}
