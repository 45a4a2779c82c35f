//! Strict models of Tavor, Arbel and Hermon.
//!
//! A [`Card`] does no I/O. It sees each fence and each store to its pages, reads the rings with
//! code that shares nothing with the driver's, and stops at the first [`Violation`] of a rule that
//! a real card would punish only now and then. A [`Chassis`] carries its packets to other cards,
//! and [`Model`] is the kernel that a driver sees. Like any card, it has memory of its own: the
//! model allocates freely.

mod calls;
mod card;
mod completion;
mod hermon;
mod infinihost;
mod kernel;
mod pair;
mod placement;
mod receive;
mod request;
mod ring;
#[cfg(test)]
mod tests;
mod transport;
mod violation;

use tagwire_core::rings::Generation;
use tagwire_core::settings::{Kind, Setting, Settings, parse_number};
use tagwire_core::{Descriptor, Result};

pub use card::{Card, Counts};
pub use kernel::{Model, ModelBus};
pub use placement::Placement;
pub use transport::LARGEST_REQUEST;
pub use violation::Violation;

use super::BLUEFLAME;

static COMPLETION_SIZE: Setting = Setting {
    name: "TAGWIRE_HERMON_MODEL_CQE",
    kind: Kind::Text("32 or 64"),
    default: "64",
    help: "The bytes in each completion of the hermon-model card.",
};

/// The settings of the Hermon model. Those of the [driver](super::SETTINGS) apply too.
pub static SETTINGS: &[&Setting] = &[&COMPLETION_SIZE];

/// What kind of card to model.
#[derive(Clone, Copy, Debug)]
pub struct Design {
    /// Its family.
    pub generation: Generation,
    /// The size of a slot of its completion queue: 32, or on Hermon 64.
    pub completion_stride: usize,
    /// The size of each BlueFlame buffer, or 0 for none.
    pub blueflame_len: usize,
}

impl Design {
    /// The commonest card of a generation.
    pub const fn of(generation: Generation) -> Self {
        let is_hermon = matches!(generation, Generation::Hermon);
        Self {
            generation,
            completion_stride: if is_hermon { 64 } else { 32 },
            blueflame_len: if is_hermon { 256 } else { 0 },
        }
    }

    /// The card of a generation that the settings describe.
    pub fn read(generation: Generation, settings: &Settings) -> Result<Self> {
        let mut design = Self::of(generation);
        if generation == Generation::Hermon {
            let size = settings.text(&COMPLETION_SIZE);
            design.completion_stride = match parse_number(size) {
                Some(size @ (32 | 64)) => size as usize,
                _ => return Err(COMPLETION_SIZE.reject(size)),
            };
        }
        if !settings.switch(&BLUEFLAME)? {
            design.blueflame_len = 0;
        }
        Ok(design)
    }
}

/// Holds a card, and wires it to others. The wire loses nothing and keeps the order; a packet that
/// it cannot deliver ends in [`Card::unreachable`].
pub trait Chassis: Clone + Send + Sync {
    /// Runs `action` alone with the card, then sends what [`Card::next_packet`] gives.
    fn with<T>(&self, action: impl FnOnce(&mut Card) -> T) -> T;

    /// What is readable while [`Card::is_interrupting`].
    fn descriptor(&self) -> Option<Descriptor>;
}
