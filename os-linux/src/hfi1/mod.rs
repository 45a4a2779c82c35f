//! Finding and opening Omni-Path cards, or their model.

#[doc(hidden)]
pub mod abi;
mod choice;
mod context;
mod discovery;
mod machine;
mod mapping;
pub mod model;
mod sharing;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

pub use discovery::Unit;
pub use machine::{Machine, Node};
use tagwire_core::datagram::{Lossy, Reliable};
use tagwire_core::device::Device;
use tagwire_core::memory::try_box;
use tagwire_core::settings::Settings;
use tagwire_core::{ErrorKind, Platform, Result};
use tagwire_devices::hfi1::{Hfi1, MAX_RAILS, Options, Units, chosen_sharers};
use tagwire_os_posix::readiness::{Interest, Readiness};

use crate::Epoll;
use crate::placement::Placement;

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

/// How many endpoints can have contexts to themselves. Every rank must find the same number, so
/// those in use count too.
fn contexts_for_all(present: &[Unit], wanted: &Units) -> u32 {
    let is_wanted = |unit: &&Unit| match wanted {
        Units::Listed(numbers) => numbers.contains(&unit.number),
        _ => unit.link_is_up,
    };
    let each = present.iter().filter(is_wanted).map(|unit| unit.contexts);
    match wanted {
        Units::Any => each.sum(),
        _ => each.min().unwrap_or(0),
    }
}

/// Opens a context on each card that the settings choose.
pub fn open_rails(machine: Arc<dyn Machine>, settings: &Settings) -> Result<Hfi1> {
    static OPENED: AtomicU32 = AtomicU32::new(0);
    let options = Options::read(settings)?;
    let mut present = discovery::units(&*machine);
    let sharers = chosen_sharers(settings)?.unwrap_or_else(|| {
        let contexts = contexts_for_all(&present, &options.units);
        sharing::sharers_for(contexts, |name| std::env::var(name).ok())
    });
    if sharers > 1 {
        // A context that is in use may have room.
        present.iter_mut().for_each(|unit| unit.free_contexts += 1);
    }
    let candidates = choice::candidates(&present, &options.units, Placement::current(&OPENED))?;
    let wanted = if options.units == Units::Any {
        1
    } else {
        MAX_RAILS
    };

    let mut waiter = Epoll::new()?;
    let (mut rails, mut failure) = (Vec::new(), None);
    for unit in &candidates {
        match context::open(&machine, unit, &options, sharers) {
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
